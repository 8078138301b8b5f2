//! Showing how far a copy has come, on stderr: a bar on a terminal, and elsewhere a line now and then.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use braid_stage::Progress;
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

const BAR_INTERVAL: Duration = Duration::from_millis(100);
/// The first line comes after this long, and each gap is twice the last, so that a day's log stays short.
const LINE_INTERVAL_FIRST: Duration = Duration::from_secs(1);
const LINE_INTERVAL_MAX: Duration = Duration::from_secs(30);
const TEMPLATE: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// Runs `copy`. Only a rank that `writes_lines` says anything off a terminal, where the ranks may share a log.
pub fn shown<T>(progress: &Progress, writes_lines: bool, copy: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_copying, ended) = mpsc::channel();
        scope.spawn(move || match io::stderr().is_terminal() {
            true => draw_bar(progress, &ended),
            false if writes_lines => write_lines(progress, &ended),
            false => {}
        });
        copy()
    })
}

fn goes_on_for(ended: &Receiver<()>, time: Duration) -> bool {
    ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
}

fn draw_bar(progress: &Progress, ended: &Receiver<()>) {
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is fixed");
    let mut bar = None;
    while goes_on_for(ended, BAR_INTERVAL) {
        if let Some((done, total)) = progress.bytes() {
            bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style.clone())).set_position(done);
        }
    }
    bar.iter().for_each(ProgressBar::finish_and_clear);
}

fn write_lines(progress: &Progress, ended: &Receiver<()>) {
    let (mut interval, mut before) = (LINE_INTERVAL_FIRST, (Instant::now(), 0));
    while goes_on_for(ended, interval) {
        let Some((done, total)) = progress.bytes() else {
            before.0 = Instant::now();
            continue;
        };
        let rate = (done - before.1) as f64 / before.0.elapsed().as_secs_f64();
        let _ = io::stderr().write_all(line(done, total, rate).as_bytes());
        (interval, before) = ((2 * interval).min(LINE_INTERVAL_MAX), (Instant::now(), done));
    }
}

fn line(done: u64, total: u64, rate: f64) -> String {
    let left = Duration::try_from_secs_f64(total.saturating_sub(done) as f64 / rate);
    let left = left.map_or(String::new(), |left| format!(", {} left", HumanDuration(left)));
    format!("{} of {}, {}/s{left}\n", HumanBytes(done), HumanBytes(total), HumanBytes(rate as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_the_time_left_only_while_bytes_move() {
        assert_eq!(line(1 << 20, 11 << 20, 1048576.0), "1.00 MiB of 11.00 MiB, 1.00 MiB/s, 10 seconds left\n");
        assert_eq!(line(0, 1024, 0.0), "0 B of 1.00 KiB, 0 B/s\n");
    }
}
