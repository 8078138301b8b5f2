//! Figures as the subcommands show them to people.

/// Three digits, in the largest of `units` that leaves one before the point.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = if unit == 0 || value >= 99.95 { 0 } else { 1 + usize::from(value < 9.995) };
    format!("{value:.decimals$} {}", units[unit])
}

pub fn time(micros: f64) -> String {
    scaled(micros, 1000.0, &["us", "ms", "s"])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn rate(gbit: f64) -> String {
    scaled(gbit * 1e9, 1000.0, &["b/s", "kb/s", "Mb/s", "Gb/s"])
}

/// "1 job", or "2 jobs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_a_unit() {
        assert_eq!([0.0, 999.6, 12_345.0, 4e9].map(time), ["0 us", "1.00 ms", "12.3 ms", "4000 s"]);
        assert_eq!([bytes(1 << 20), rate(0.386), rate(0.0)], ["1.00 MiB", "386 Mb/s", "0 b/s"]);
    }
}
