//! Quantities as people read them.

use std::collections::BTreeSet;

/// Three significant digits, or all that are before the point.
pub fn digits(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - (value.abs() * 1.0005).log10().floor() };
    format!("{value:.0$}", decimals.clamp(0.0, 6.0) as usize)
}

pub fn time(micros: f64) -> String {
    match micros {
        ..999.5 => format!("{} µs", digits(micros)),
        ..999_500.0 => format!("{} ms", digits(micros / 1e3)),
        _ => format!("{} s", digits(micros / 1e6)),
    }
}

pub fn rate(gbit: f64) -> String {
    if gbit < 0.9995 { format!("{} Mb/s", digits(gbit * 1e3)) } else { format!("{} Gb/s", digits(gbit)) }
}

/// Exactly, in the largest unit that divides it.
pub fn size(bytes: u64) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, unit) = units.into_iter().find(|&(_, unit)| bytes > 0 && bytes.is_multiple_of(unit)).unwrap_or(("B", 1));
    format!("{} {name}", bytes / unit)
}

/// Roughly, in binary units.
pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

/// "1 job", or "2 jobs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "rank 2", or "ranks 0, 1, 4-7".
pub fn ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let sorted = Vec::from_iter(BTreeSet::from_iter(ranks));
    let runs = sorted.chunk_by(|a, b| b - a == 1).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        short => short.iter().map(usize::to_string).collect(),
    });
    format!("rank{} {}", if sorted.len() == 1 { "" } else { "s" }, runs.collect::<Vec<_>>().join(", "))
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// A share with its sign, and never as -0.0%.
pub fn change(share: f64) -> String {
    format!("{:+.1}%", (1000.0 * share).round() / 10.0 + 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_listed_in_runs() {
        assert_eq!([ranks([2]), ranks([9, 1, 2, 4, 5, 6, 7])], ["rank 2", "ranks 1, 2, 4-7, 9"]);
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!([6.04, 99.96, 999.7, 2.5e6].map(time), ["6.04 µs", "100 µs", "1.00 ms", "2.50 s"]);
        assert_eq!([0.0, 0.386, 9.7].map(rate), ["0 Mb/s", "386 Mb/s", "9.70 Gb/s"]);
        assert_eq!([0, 1000, 4096, 256 << 20].map(size), ["0 B", "1000 B", "4 KiB", "256 MiB"]);
    }
}
