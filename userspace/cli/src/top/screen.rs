//! The live view.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use braid_observe::rates::Frames;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::table::{self, Detail};

/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(100);
/// The first frame comes this soon, whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

pub fn show(frames: Frames, interval: Duration, detail: Detail) -> io::Result<()> {
    std::thread::sleep(interval.min(FIRST_INTERVAL));
    let outcome = ratatui::try_init().and_then(|mut terminal| run(&mut terminal, frames, interval, detail));
    // It fails only if the terminal has gone.
    let _ = ratatui::try_restore();
    outcome
}

fn run(terminal: &mut DefaultTerminal, mut frames: Frames, interval: Duration, mut detail: Detail) -> io::Result<()> {
    let stopped = crate::process::flag_set_by(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let (mut frame, mut refreshed) = (frames.refresh(), Instant::now());
    let (mut lines, mut top) = (table::lines(&frame, detail), 0_usize);
    while !stopped.load(Ordering::Relaxed) {
        let page = usize::from(terminal.size()?.height.saturating_sub(1));
        top = top.min(lines.len().saturating_sub(page));
        terminal.draw(|screen| draw(screen, &lines, top..lines.len().min(top + page)))?;
        let key = event::poll(TICK)?.then(event::read).transpose()?.and_then(|event| event.as_key_press_event());
        match key.map(|key| (key.code, key.modifiers)) {
            Some((KeyCode::Char('q'), _) | (KeyCode::Char('c' | 'd'), KeyModifiers::CONTROL)) => break,
            Some((KeyCode::Char('p'), _)) => detail.all_paths ^= true,
            Some((KeyCode::Char('c'), _)) => detail.counters ^= true,
            Some((KeyCode::Char('j') | KeyCode::Down, _)) => top += 1,
            Some((KeyCode::Char('k') | KeyCode::Up, _)) => top = top.saturating_sub(1),
            Some((KeyCode::Char(' ') | KeyCode::PageDown, _)) => top += page,
            Some((KeyCode::Char('b') | KeyCode::PageUp, _)) => top = top.saturating_sub(page),
            _ => {}
        }
        let is_due = refreshed.elapsed() >= interval;
        if is_due {
            (frame, refreshed) = (frames.refresh(), Instant::now());
        }
        if is_due || key.is_some() {
            lines = table::lines(&frame, detail);
        }
    }
    Ok(())
}

fn draw(screen: &mut ratatui::Frame, lines: &[String], shown: std::ops::Range<usize>) {
    let [body, footer] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(screen.area());
    let keys = "q quit   p all paths   c counters   arrows, space, b scroll";
    screen.render_widget(
        Line::from(format!("{keys}   lines {}-{} of {}", shown.start + 1, shown.end, lines.len())).reversed(),
        footer,
    );
    let styled =
        lines[shown].iter().map(|line| if line.starts_with(' ') { Line::raw(line) } else { Line::raw(line).bold() });
    screen.render_widget(Text::from_iter(styled), body);
}
