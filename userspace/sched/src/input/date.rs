//! The dates of a recorded trace.

use jiff::civil::Time;
use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::Offset;

/// The year comes first, because 01/02/2023 could be either of two days.
const DAYS: [&str; 3] = ["%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
const ZONES: [&str; 2] = ["%:::z", "%z"];

/// Reads the dates of one file.
#[derive(Default)]
pub(super) struct Dates {
    has_no_zone: bool,
    has_offset: bool,
}

impl Dates {
    /// Whole seconds since 1970, or the fix. Only differences count, so a file without zones may be in any one.
    pub fn read(&mut self, text: &str) -> Result<f64, String> {
        let fix = "write the year first and a day that exists, as in 2023/08/01 14:05 or 2023-08-01T14:05:00+08:00";
        let (seconds, offset) = parse(&text.to_uppercase()).ok_or(fix)?;
        self.has_no_zone |= offset.is_none();
        self.has_offset |= offset.is_some_and(|offset| !offset.is_zero());
        if self.has_no_zone && self.has_offset {
            return Err("some times up to here have a zone and some have none; give all of them one, or none".into());
        }
        Ok(seconds as f64)
    }
}

fn parse(text: &str) -> Option<(i64, Option<Offset>)> {
    let (day, rest) = take(&DAYS, text)?;
    let day = day.to_date().ok().filter(|day| (1970..=2999).contains(&day.year()))?;
    let (time, zone) = match rest.trim_start_matches([' ', 'T']) {
        "" => (Time::midnight(), ""),
        rest => take(&TIMES, rest).and_then(|(time, zone)| Some((time.to_time().ok()?, zone.trim())))?,
    };
    let offset = match zone {
        "" => None,
        "Z" | "UTC" | "GMT" => Some(Offset::UTC),
        _ => Some(ZONES.iter().find_map(|format| strtime::parse(format, zone).ok()?.offset())?),
    };
    Some((offset.unwrap_or(Offset::UTC).to_timestamp(day.to_datetime(time)).ok()?.as_second(), offset))
}

/// What the first of `formats` that fits reads at the start of `text`, and the rest.
fn take<'a>(formats: &[&str], text: &'a str) -> Option<(BrokenDownTime, &'a str)> {
    let (fields, len) = formats.iter().find_map(|format| BrokenDownTime::parse_prefix(format, text).ok())?;
    Some((fields, text.get(len..)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alone(text: &str) -> Result<f64, String> {
        Dates::default().read(text)
    }

    #[test]
    fn every_spelling_of_a_moment_reads_the_same() {
        for text in [
            "2023/08/01 14:05",
            "2023.8.1  14:5:0",
            "2023/8/1 2:05 PM",
            "2023-08-01 02:05:00 pm",
            "2023-08-01T14:05:00.999Z",
            "2023-08-01 14:05:00 UTC",
            "2023-08-01T22:05:00.5+08:00",
            "2023-08-01 22:05:00+08",
            "2023/08/01 08:35 -0530",
            "2023-08-02T00:05+10:00",
        ] {
            assert_eq!(alone(text), Ok(1_690_898_700.0), "{text}");
        }
        assert_eq!(alone("2024-03-01").unwrap() - alone("2024/2/28 23:59").unwrap(), 86_460.0);
    }

    #[test]
    fn what_could_mean_two_things_or_none_is_refused() {
        for text in ["01/02/2023 10:00", "23/08/01", "2023/02/29 10:00", "2023/08/01 24:30", "2023/08/01 10:00 CST"] {
            assert!(alone(text).is_err(), "{text}");
        }
        let mut dates = Dates::default();
        assert!(dates.read("2023/08/01 10:00").and(dates.read("2023/08/01 10:00Z")).is_ok());
        assert!(dates.read("2023/08/01 10:00+08:00").unwrap_err().contains("some have none"));
    }
}
