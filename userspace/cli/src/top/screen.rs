//! The live view, in plain ANSI.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::frame::Frames;
use super::table;

/// The other screen, with no cursor and no wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
/// How soon a signal or a resized window is noticed, in milliseconds.
const GLANCE_MS: u16 = 100;
/// The first frame comes this soon, whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// Restores the terminal when dropped.
struct Screen {
    /// `None` if the input is no terminal, and there are no keys.
    saved: Option<Termios>,
}

impl Screen {
    fn enter() -> io::Result<Self> {
        let screen = Self { saved: tcgetattr(io::stdin()).ok() };
        if let Some(mut raw) = screen.saved.clone() {
            // Ctrl-C comes as a key, and Ctrl-Z cannot leave the shell on this screen.
            raw.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG);
            tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        }
        put(ENTER).map(|()| screen)
    }

    /// What was typed within a glance; `None` once the terminal has gone.
    fn keys(&self) -> Option<Vec<u8>> {
        let input = io::stdin();
        let mut watched: Vec<_> = self.saved.iter().map(|_| PollFd::new(input.as_fd(), PollFlags::POLLIN)).collect();
        if poll(&mut watched, GLANCE_MS) != Ok(1) {
            return Some(Vec::new());
        }
        let mut keys = [0; 64];
        nix::unistd::read(&input, &mut keys).ok().filter(|&count| count > 0).map(|count| keys[..count].into())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // Both fail only if the terminal has gone.
        let _ = put(LEAVE);
        let _ = self.saved.as_ref().map(|saved| tcsetattr(io::stdin(), SetArg::TCSANOW, saved));
    }
}

fn put(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

/// Rows and columns.
#[allow(unsafe_code)]
fn size() -> (usize, usize) {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, which is what it is given. On failure that stays zero.
    unsafe { libc::ioctl(io::stdout().as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    if size.ws_row < 2 || size.ws_col == 0 { (24, 80) } else { (size.ws_row.into(), size.ws_col.into()) }
}

fn picture(lines: &[String], top: usize, (rows, columns): (usize, usize)) -> String {
    let last = lines.len().min(top + rows - 1);
    let help = format!("q quit   p all paths   arrows, space, b scroll   lines {}-{last} of {}", top + 1, lines.len());
    let row = |line: &String| {
        let weight = if line.starts_with(' ') { "" } else { "\x1b[1m" };
        format!("\x1b[2K{weight}{line:.columns$}\x1b[0m\r\n")
    };
    let body: String = lines[top..last].iter().map(row).collect();
    format!("\x1b[H{body}\x1b[J\x1b[{rows};1H\x1b[7m{help:<columns$.columns$}\x1b[0m")
}

pub fn show(mut frames: Frames, interval: Duration, mut all_paths: bool) -> io::Result<()> {
    let stopped = crate::process::flag_set_by(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    std::thread::sleep(interval.min(FIRST_INTERVAL));
    let (mut frame, mut refreshed) = (frames.next(), Instant::now());
    let (mut lines, mut top, mut shown) = (table::lines(&frame, all_paths), 0_usize, String::new());
    let screen = Screen::enter()?;
    while !stopped.load(Ordering::Relaxed) {
        let (rows, columns) = size();
        top = top.min(lines.len().saturating_sub(rows - 1));
        let picture = picture(&lines, top, (rows, columns));
        if picture != shown {
            put(&picture)?;
            shown = picture;
        }
        let (Some(keys), had_all_paths) = (screen.keys(), all_paths) else { break };
        // Arrows end in A or B, and Page Up and Page Down hold a 5 or a 6.
        for key in keys {
            match key {
                b'q' | b'\x03' | b'\x04' => return Ok(()),
                b'p' => all_paths = !all_paths,
                b'j' | b'B' => top += 1,
                b'k' | b'A' => top = top.saturating_sub(1),
                b' ' | b'6' => top += rows - 1,
                b'b' | b'5' => top = top.saturating_sub(rows - 1),
                _ => {}
            }
        }
        let is_due = refreshed.elapsed() >= interval;
        if is_due {
            (frame, refreshed) = (frames.next(), Instant::now());
        }
        if is_due || all_paths != had_all_paths {
            lines = table::lines(&frame, all_paths);
        }
    }
    Ok(())
}
