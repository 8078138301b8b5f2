//! The limits on the values in a trace. Each reader returns the value, or the fix.

use braid_text::parse;
pub(super) use braid_text::parse::{flag, hosts, share};

/// Ten years.
const SECONDS_MAX: f64 = 3.2e8;

pub(super) fn count(min: usize, max: usize) -> impl Fn(&str) -> Result<usize, String> {
    move |text| parse::count(text, min..=max)
}

/// Reads a time such as `250ms`, `90s`, `15min`, `2h` or `3d`.
pub fn seconds(text: &str) -> Result<f64, String> {
    Some(parse::time(text)?).filter(|&seconds| seconds <= SECONDS_MAX).ok_or("write a time of up to ten years".into())
}

/// A time that something takes.
pub(super) fn duration(text: &str) -> Result<f64, String> {
    Some(seconds(text)?).filter(|&seconds| seconds >= 1e-6).ok_or("write a time of 1us or more".into())
}

pub(super) fn bytes(text: &str) -> Result<f64, String> {
    parse::size(text, 0..=10u64.pow(15)).map(|bytes| bytes as f64)
}

/// In bytes a second.
pub(super) fn rate(text: &str) -> Result<f64, String> {
    parse::rate(text, 1e5..=1e15).map(|bits| bits / 8.0)
}
