//! Quantities as people write them, in files and on command lines. Each error says what to write instead.
//!
//! `bytesize` and `humantime` say what a unit is worth. The number is read here, since it may have an exponent, or a
//! fraction of a nanosecond.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use bytesize::ByteSize;

/// A number that is not negative, and the unit after it in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let number = text.trim().trim_end_matches(|c: char| !c.is_ascii_digit());
    let value: f64 = number.replace('_', "").parse().ok()?;
    (value >= 0.0).then(|| (value.abs(), text.trim()[number.len()..].trim_start_matches('.').trim().to_lowercase()))
}

fn bytes_in(unit: &str) -> Option<f64> {
    Some(format!("1{unit}").parse::<ByteSize>().ok()?.as_u64() as f64)
}

/// Bytes. K, M and G alone are powers of 1,024, as in nccl-tests; kB, MB and GB are powers of 1,000.
pub fn size(text: &str, allowed: RangeInclusive<u64>) -> Result<u64, String> {
    let bytes = quantity(text).and_then(|(number, unit)| match unit.as_str() {
        "" => (number.fract() == 0.0).then_some(number),
        "k" | "m" | "g" | "t" => Some(number * bytes_in(&(unit + "ib"))?),
        _ => Some(number * bytes_in(&unit)?),
    });
    let bytes = bytes.ok_or(r#"write a size in bytes, such as 4096, "256KiB" or "1.5MB""#)?.round() as u64;
    let fix = || format!("write a size from {} to {} bytes", allowed.start(), allowed.end());
    allowed.contains(&bytes).then_some(bytes).ok_or_else(fix)
}

/// Bits a second.
pub fn rate(text: &str, allowed: RangeInclusive<f64>) -> Result<f64, String> {
    if text.ends_with("B/s") || text.ends_with("Bps") {
        return Err(r#"that is bytes a second; write bits, as in "100Gb/s""#.into());
    }
    let bits = quantity(text).and_then(|(number, unit)| {
        let prefix = ["bit/s", "b/s", "bps", "bit"].iter().find_map(|suffix| unit.strip_suffix(suffix))?;
        Some(number * bytes_in(&format!("{prefix}b"))?)
    });
    let (least, most) = (allowed.start() / 1e3, allowed.end() / 1e12);
    let fix = || format!(r#"write a rate from "{least}kb/s" to "{most}Tb/s", such as "2.5Gb/s""#);
    bits.filter(|bits| allowed.contains(bits)).ok_or_else(fix)
}

/// Seconds. Only 0 may go without a unit.
pub fn time(text: &str) -> Result<f64, String> {
    let seconds = quantity(text).and_then(|(number, unit)| {
        if unit.is_empty() {
            return (number == 0.0).then_some(0.0);
        }
        // The micro sign, and the Greek letter.
        let one = humantime::parse_duration(&format!("1{}", unit.replace(['\u{b5}', '\u{3bc}'], "u"))).ok()?;
        Some(number * one.as_secs_f64())
    });
    seconds.ok_or_else(|| r#"write a time in ns, us, ms, s, min, h or d, such as "1.5ms""#.into())
}

/// Seconds, for a setting whose bare number is seconds.
pub fn seconds(text: &str, allowed: RangeInclusive<f64>) -> Result<std::time::Duration, String> {
    let seconds = text.trim().parse().or_else(|_| time(text)).ok().filter(|seconds| allowed.contains(seconds));
    let fix = || format!("expected seconds, from {} to {}", allowed.start(), allowed.end());
    seconds.map(std::time::Duration::from_secs_f64).ok_or_else(fix)
}

/// A share from 0 to 1. A bare number could be a fraction or a percentage, so only 0 may go without its sign.
pub fn share(text: &str) -> Result<f64, String> {
    let percent = quantity(text).filter(|(number, unit)| (unit == "%" && *number <= 100.0) || *number == 0.0);
    percent.map(|(number, _)| number / 100.0).ok_or_else(|| r#"write a percentage up to 100, such as "0.5%""#.into())
}

/// A whole number, which a spreadsheet may have saved as `8.0`.
pub fn count<T: FromStr + PartialOrd + Display>(text: &str, allowed: RangeInclusive<T>) -> Result<T, String> {
    let whole = || quantity(text).filter(|(_, unit)| unit.is_empty())?.0.to_string().parse().ok();
    let number = text.trim().parse().ok().or_else(whole).filter(|number| allowed.contains(number));
    number.ok_or_else(|| format!("write a whole number from {} to {}", allowed.start(), allowed.end()))
}

pub fn flag(text: &str) -> Result<bool, String> {
    text.to_lowercase().parse().map_err(|_| "write true or false".into())
}

/// A list such as `0, 2-5`, or `all`, of hosts that are numbered below `all`.
pub fn hosts(text: &str, all: usize) -> Result<Vec<usize>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok((0..all).collect());
    }
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&host| host < all);
    let (mut hosts, mut seen) = (Vec::new(), BTreeSet::new());
    for part in text.split(',') {
        let (first, last) = part.split_once(['-', '\u{2013}']).unwrap_or((part, part));
        let (first, last) = number(first).zip(number(last)).filter(|(first, last)| first <= last).ok_or_else(|| {
            format!(r#"the hosts are 0 to {}; write a number, a list such as "0, 2-5", or "all""#, all - 1)
        })?;
        if let Some(twice) = (first..=last).find(|&host| !seen.insert(host)) {
            return Err(format!("host {twice} is listed twice; list it once"));
        }
        hosts.extend(first..=last);
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_size(text: &str) -> Result<u64, String> {
        size(text, 0..=1 << 50)
    }

    fn any_rate(text: &str) -> Result<f64, String> {
        rate(text, 1e5..=1e15)
    }

    #[test]
    fn units_scale_their_numbers() {
        assert_eq!(["0", "4_096", "4K", "1m", "5G"].map(any_size), [0, 4096, 4096, 1 << 20, 5 << 30].map(Ok));
        assert_eq!(["1.5 GB", "2KiB", "1e3kb", "7B"].map(any_size), [1_500_000_000, 2048, 1_000_000, 7].map(Ok));
        assert_eq!(["250 ms", "2H", "0", "1e1s", "15min"].map(time), [0.25, 7200.0, 0.0, 10.0, 900.0].map(Ok));
        assert_eq!(["1\u{b5}s", "1\u{3bc}s", "0.5ns", "3d"].map(time), [1e-6, 1e-6, 0.5e-9, 259_200.0].map(Ok));
        assert_eq!(["400Gb/s", "8 Mbps", "1tbit", "200000bit/s"].map(any_rate), [4e11, 8e6, 1e12, 2e5].map(Ok));
        assert_eq!(["90", "1.5min"].map(|text| seconds(text, 0.0..=100.0).unwrap().as_secs()), [90, 90]);
        assert_eq!((share("30%"), count("8.0", 1..=8), hosts("4, 0-2", 5)), (Ok(0.3), Ok(8), Ok(vec![4, 0, 1, 2])));
    }

    #[test]
    fn what_could_mean_two_things_or_is_out_of_range_is_refused() {
        for text in ["", "K", "-1", "1.5", "1,5K", "٣", "4é", "17179869184G", "99999999999999999999", "1e999K"] {
            assert!(any_size(text).is_err(), "{text}");
        }
        let readings = [time("5"), time("-1s"), time("1,5s"), any_rate("50GB/s"), any_rate("1kb/s"), share("0.3")];
        assert!(readings.iter().all(Result::is_err), "{readings:?}");
        assert!(count("1.5", 0..=9).is_err() && seconds("nan", 0.0..=9.0).is_err() && hosts("1, 0-2", 3).is_err());
    }

    #[test]
    fn seeded_junk_is_refused_or_within_its_range() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["1", "0", "99999", ".", "e", "-", "_", " ", "k", "M", "iB", "b/s", "s", "\u{b5}", "%", ",", "y"];
        for _ in 0..20_000 {
            let text: String = (0..random.u8(..6)).filter_map(|_| random.choice(pieces)).collect();
            assert!(size(&text, 1..=9).iter().all(|bytes| (1..=9).contains(bytes)), "{text}");
            assert!([time(&text), any_rate(&text), share(&text)].iter().flatten().all(|&value| value >= 0.0), "{text}");
            assert!(seconds(&text, 0.0..=9.0).iter().all(|time| time.as_secs() <= 9), "{text}");
            assert!(hosts(&text, 2).iter().all(|hosts| hosts.len() <= 2), "{text}");
        }
    }
}
