//! Values as people write them. Each reader returns the value, or the fix.

use std::collections::BTreeSet;

/// Ten years, in seconds.
const SECONDS_MAX: f64 = 3.2e8;

/// A number that is not negative, and the unit after it.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let number = text.trim().trim_end_matches(|c: char| !c.is_ascii_digit());
    let value: f64 = number.replace('_', "").parse().ok()?;
    (value >= 0.0).then(|| (value.abs(), text.trim()[number.len()..].trim()))
}

fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = quantity(text)?;
    let scale = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|&(_, scale)| scale);
    Some(number * scale.or((number == 0.0 && unit.is_empty()).then_some(0.0))?)
}

pub(super) fn count(min: usize, max: usize) -> impl Fn(&str) -> Result<usize, String> {
    move |text| {
        let number =
            scaled(text, &[("", 1.0)]).filter(|it| it.fract() == 0.0 && (min as f64..=max as f64).contains(it));
        number.map(|number| number as usize).ok_or_else(|| format!("write a whole number from {min} to {max}"))
    }
}

pub(super) fn flag(text: &str) -> Result<bool, String> {
    text.to_lowercase().parse().map_err(|_| "write true or false".into())
}

/// Reads a time such as `250ms`, `90s`, `15min`, `2h` or `3d`.
pub fn seconds(text: &str) -> Result<f64, String> {
    let units =
        [("us", 1e-6), ("\u{b5}s", 1e-6), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("h", 3600.0), ("d", 86_400.0)];
    let seconds = scaled(text, &units).filter(|&seconds| seconds <= SECONDS_MAX);
    seconds.ok_or_else(|| r#"write a time of up to ten years in us, ms, s, min, h or d, such as "1.5s""#.into())
}

/// A time that something takes.
pub(super) fn duration(text: &str) -> Result<f64, String> {
    Some(seconds(text)?).filter(|&seconds| seconds >= 1e-6).ok_or_else(|| "write a time of 1us or more".into())
}

pub(super) fn bytes(text: &str) -> Result<f64, String> {
    let decimal = [("", 1.0), ("b", 1.0), ("kb", 1e3), ("mb", 1e6), ("gb", 1e9), ("tb", 1e12)];
    let binary = [("kib", 1), ("mib", 2), ("gib", 3), ("tib", 4)].map(|(unit, power)| (unit, 1024f64.powi(power)));
    // A bare 1.5 is surely not bytes.
    let is_whole = quantity(text).is_some_and(|(number, unit)| !unit.is_empty() || number.fract() == 0.0);
    let bytes = scaled(text, &decimal).or(scaled(text, &binary)).filter(|&bytes| is_whole && bytes <= 1e15);
    bytes.ok_or_else(|| r#"write a size of up to 1000TB, such as "1.5GB" or "256MiB""#.into())
}

/// In bytes a second.
pub(super) fn rate(text: &str) -> Result<f64, String> {
    if text.ends_with("B/s") || text.ends_with("Bps") {
        return Err(r#"that is bytes a second; write bits, as in "100Gb/s""#.into());
    }
    let lower = text.to_lowercase();
    let amount = ["bit/s", "b/s", "bps", "bit"].iter().find_map(|suffix| lower.strip_suffix(suffix));
    let bits = amount.and_then(|amount| scaled(amount, &[("k", 1e3), ("m", 1e6), ("g", 1e9), ("t", 1e12)]));
    let bits = bits.filter(|bits| (1e5..=1e15).contains(bits));
    bits.map(|bits| bits / 8.0).ok_or_else(|| r#"write a rate from "100kb/s" to "1000Tb/s", such as "400Gb/s""#.into())
}

/// A bare number could be a fraction or a percentage, so it is refused.
pub(super) fn share(text: &str) -> Result<f64, String> {
    let percent = scaled(text, &[("%", 1.0)]).filter(|&percent| percent <= 100.0);
    percent.map(|percent| percent / 100.0).ok_or_else(|| r#"write a percentage up to 100, such as "30%""#.into())
}

pub(super) fn hosts(text: &str, all: usize) -> Result<Vec<usize>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok((0..all).collect());
    }
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&host| host < all);
    let (mut hosts, mut seen) = (Vec::new(), BTreeSet::new());
    for part in text.split(',') {
        let ends: Option<Vec<usize>> = part.split(['-', '\u{2013}']).map(number).collect();
        match ends.as_deref() {
            Some(&[host]) => hosts.push(host),
            Some(&[first, last]) if first <= last => hosts.extend(first..=last),
            _ => return Err(format!(r#"the hosts are 0 to {}; write a list such as "0, 2-5", or "all""#, all - 1)),
        }
        if let Some(twice) = hosts[seen.len()..].iter().find(|&&host| !seen.insert(host)) {
            return Err(format!("host {twice} is listed twice; list it once"));
        }
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_scale_their_numbers() {
        assert_eq!(
            [seconds("250 ms"), seconds("2H"), seconds("0"), seconds("1e1s")],
            [0.25, 7200.0, 0.0, 10.0].map(Ok)
        );
        assert_eq!([bytes("1.5GB"), bytes("2KiB"), bytes("4_096")], [1.5e9, 2048.0, 4096.0].map(Ok));
        assert_eq!([rate("400Gb/s"), rate("8 Mbps"), share("30%")], [5e10, 1e6, 0.3].map(Ok));
        assert_eq!(hosts("4, 0-2", 5), Ok(vec![4, 0, 1, 2]));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        let readings = [seconds("5"), seconds("-1s"), seconds("1,5s"), bytes("1.5"), rate("50GB/s"), share("0.3")];
        assert!(readings.iter().all(Result::is_err), "{readings:?}");
    }
}
