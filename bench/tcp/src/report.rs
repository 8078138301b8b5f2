//! Turns times into the table and the JSON lines of `braid bench`.

use std::io::{self, Write};
use std::time::Duration;

use crate::options::{Op, Options};

/// The result for one size.
pub struct Measurement {
    pub bytes: usize,
    /// One entry an iteration, each the slowest rank's: a round trip for `pingpong`, one message for `stream`.
    pub times: Vec<Duration>,
    /// Elements that differed from what was expected, on all ranks.
    pub wrong: u64,
    /// What all ranks used in the timed iterations.
    pub cpu: Duration,
}

/// Prints measurements on rank 0, and nothing on the others.
pub struct Report<'a> {
    options: &'a Options,
    link: &'static str,
}

impl<'a> Report<'a> {
    /// Prints the table's heading, unless the output is JSON.
    pub fn start(options: &'a Options, link: &'static str) -> io::Result<Self> {
        if options.rank == 0 && !options.json {
            let mut out = io::stdout();
            writeln!(out, "# {} over {link}, {} ranks", options.op.name(), options.world)?;
            writeln!(out, "#       size      p50 (us)      p99 (us)  algbw (Gb/s)  busbw (Gb/s)  #wrong")?;
        }
        Ok(Report { options, link })
    }

    pub fn print(&self, measurement: &Measurement) -> io::Result<()> {
        let Options { op, rank, world, json, .. } = *self.options;
        let Measurement { bytes, wrong, .. } = *measurement;
        if rank != 0 || measurement.times.is_empty() {
            return Ok(());
        }
        let mut micros: Vec<f64> = measurement.times.iter().map(|time| time.as_secs_f64() * 1e6).collect();
        micros.sort_by(f64::total_cmp);
        let mean = micros.iter().sum::<f64>() / micros.len() as f64;
        let (p50, p99) = (percentile(&micros, 50), percentile(&micros, 99));
        let (algbw, busbw) = gigabits_per_second(op, world, bytes, mean);
        if !json {
            return writeln!(io::stdout(), "{bytes:12}{p50:14.2}{p99:14.2}{algbw:14.4}{busbw:14.4}{wrong:8}");
        }
        let line = serde_json::json!({
            "op": op.name(), "link": self.link, "world": world, "bytes": bytes, "iters": micros.len(),
            "p50_us": p50, "p99_us": p99, "mean_us": mean, "max_us": percentile(&micros, 100),
            "algbw_gbit": algbw, "busbw_gbit": busbw, "wrong": wrong,
            "cpu_us": measurement.cpu.as_secs_f64() * 1e6 / micros.len() as f64,
        });
        writeln!(io::stdout(), "{line}")
    }
}

/// By nearest rank, so that the result is a time that was measured.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// `algbw` and `busbw`. The collectives' factors are those of nccl-tests (doc/PERFORMANCE.md).
fn gigabits_per_second(op: Op, world: usize, bytes: usize, micros: f64) -> (f64, f64) {
    let ranks = world as f64;
    let rate = bytes as f64 * 8.0 / (micros * 1e3);
    match op {
        // A round trip carries the message twice.
        Op::Pingpong => (2.0 * rate, 2.0 * rate),
        Op::Stream => (rate, rate),
        Op::Incast => (rate * (ranks - 1.0), rate * (ranks - 1.0)),
        Op::Allreduce => (rate, rate * 2.0 * (ranks - 1.0) / ranks),
        Op::Alltoall => (rate, rate * (ranks - 1.0) / ranks),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_bandwidth_follows_nccl_tests() {
        assert_eq!(gigabits_per_second(Op::Allreduce, 4, 1_000_000, 1000.0), (8.0, 12.0));
        assert_eq!(gigabits_per_second(Op::Alltoall, 4, 1_000_000, 1000.0), (8.0, 6.0));
    }

    #[test]
    fn percentiles_are_measured_times() {
        let times: Vec<f64> = (1..=200).map(f64::from).collect();
        assert_eq!([50, 99, 100].map(|percent| percentile(&times, percent)), [100.0, 198.0, 200.0]);
        assert_eq!(percentile(&[7.0], 50), 7.0);
    }
}
