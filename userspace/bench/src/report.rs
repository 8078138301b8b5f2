//! The results, as a table after nccl-tests' or as JSON lines.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

/// One size's results. The names are the JSON fields, and part of the public contract.
#[derive(Serialize)]
pub struct Row {
    pub op: &'static str,
    pub link: String,
    pub world: usize,
    pub bytes: usize,
    pub iters: usize,
    #[serde(flatten)]
    pub times: Times,
    pub algbw_gbit: f64,
    pub busbw_gbit: f64,
    pub wrong: u64,
    pub cpu_us: f64,
    pub retransmitted: f64,
    pub xdp_share: f64,
    pub xdp_redirected: u64,
    pub shm_share: f64,
    pub rdma_share: f64,
    pub tcp_share: f64,
    pub device: &'static str,
    #[serde(flatten)]
    pub collective: Option<Collective>,
}

/// The fields that only a collective has.
#[derive(Serialize)]
pub struct Collective {
    pub algo: &'static str,
    pub dtype: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub redop: Option<&'static str>,
    /// The ranks in the order of their measured locality.
    pub ring: Vec<usize>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Times {
    pub p50_us: f64,
    pub p99_us: f64,
    pub mean_us: f64,
    pub max_us: f64,
}

impl Times {
    /// Percentiles are by nearest rank. There must be at least one sample.
    pub fn of(samples: &mut [Duration]) -> Self {
        samples.sort_unstable();
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let percentile = |percent: usize| micros(samples[(samples.len() * percent).div_ceil(100) - 1]);
        let mean_us = micros(samples.iter().sum()) / samples.len() as f64;
        Self { p50_us: percentile(50), p99_us: percentile(99), mean_us, max_us: percentile(100) }
    }
}

const COLUMNS: &str = "\
#       size     iters         p50         p99        mean         max     algbw     busbw  #wrong  resent     xdp  algo
#        (B)                  (us)        (us)        (us)        (us)    (Gb/s)    (Gb/s)             (%)     (%)";

pub struct Printer {
    json: bool,
    headed: bool,
}

impl Printer {
    pub fn new(json: bool) -> Self {
        Self { json, headed: false }
    }

    pub fn print(&mut self, out: &mut impl Write, row: &Row) -> io::Result<()> {
        if self.json {
            return writeln!(out, "{}", serde_json::to_string(row)?);
        }
        let Row { op, link, world, bytes, iters, times, algbw_gbit, busbw_gbit, wrong, .. } = row;
        if !std::mem::replace(&mut self.headed, true) {
            let elements = row.collective.iter().flat_map(|it| [Some(it.dtype.as_str()), it.redop]).flatten();
            let how = elements.fold(String::from(row.device), |how, word| how + " " + word);
            writeln!(out, "# braid {op}: world {world}, link {link}, {how}\n#\n{COLUMNS}")?;
        }
        let Times { p50_us, p99_us, mean_us, max_us } = times;
        let algo = row.collective.as_ref().map_or("-", |collective| collective.algo);
        let (resent, xdp) = (100.0 * row.retransmitted, 100.0 * row.xdp_share);
        writeln!(
            out,
            "{bytes:12} {iters:9} {p50_us:11.2} {p99_us:11.2} {mean_us:11.2} {max_us:11.2} \
             {algbw_gbit:9.4} {busbw_gbit:9.4} {wrong:7} {resent:7.2} {xdp:7.1}  {algo}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let mut samples: Vec<_> = (1..=200).rev().map(Duration::from_micros).collect();
        assert_eq!(Times::of(&mut samples), Times { p50_us: 100.0, p99_us: 198.0, mean_us: 100.5, max_us: 200.0 });
        let one = Times::of(&mut [Duration::from_micros(7)]);
        assert_eq!(one, Times { p50_us: 7.0, p99_us: 7.0, mean_us: 7.0, max_us: 7.0 });
    }
}
