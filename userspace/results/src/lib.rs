//! The saved results of `cargo xtask bench`: their format, and how they are read and summed up.
//!
//! The harness writes them, and it and `braid bench compare` read them. This crate starts no process and opens no socket.

mod read;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use read::{parse, parse_run, read_text};

/// Fields may be added under one version; a reader ignores those that it does not know.
pub const VERSION: u32 = 1;
/// The value of [`Run::format`].
pub const FORMAT: &str = "braid-bench";

/// One comparison. It holds samples only: every median, ratio and verdict is worked out from them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub format: String,
    pub version: u32,
    /// In UTC, as RFC 3339 writes it.
    pub started: String,
    pub seconds: f64,
    /// False if the run was cut short.
    pub complete: bool,
    pub arguments: Vec<String>,
    /// Of the programs that ran, by name.
    pub versions: BTreeMap<String, String>,
    pub machines: Vec<Machine>,
    pub networks: Vec<Network>,
    pub series: Vec<Series>,
    /// The first pass, which chose among the peers' variants. It is in no median.
    pub trials: Vec<Series>,
    pub protocol: Vec<ProtocolSample>,
    pub absences: Vec<Absence>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: u32,
    pub memory_gib: f64,
    pub kernel: String,
    pub system: String,
    /// Each as its name, driver, MTU and speed.
    pub nics: Vec<String>,
    pub gpus: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    /// Such as `pair-3498` or `fabric-slow`.
    pub name: String,
    pub description: String,
    pub mtu: Option<u16>,
    /// Whether each rank had cores of its own.
    pub pinned: bool,
    /// The goodput that the links between the leaves allow each way; only a fabric has one.
    pub capacity_mbit: Option<f64>,
    /// The delay that the lab adds; only a cloud has one.
    pub round_trip_us: Option<f64>,
}

/// One contender's samples of one case.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    pub network: String,
    pub op: String,
    pub world: usize,
    pub bytes: u64,
    pub contender: String,
    /// Its settings, if it has several.
    pub variant: String,
    pub samples: Vec<Sample>,
}

/// What one round measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// The median iteration; for `stream`, the mean message.
    pub time_us: f64,
    pub p99_us: Option<f64>,
    pub iters: u64,
    /// The CPU time of an iteration, on all ranks together.
    pub cpu_us: Option<f64>,
    /// The share of the bytes that each of `xdp`, `udp`, `shm`, `rdma` and `tcp` carried.
    pub carried_by: BTreeMap<String, f64>,
    /// What each spine forwarded during the whole job that gave this sample.
    pub spine_bytes: Vec<u64>,
}

/// One line of `braid-peers protocol --json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProtocolSample {
    pub case: String,
    pub peers: u32,
    pub mtu: u32,
    pub gbit: f64,
    pub ns_per_packet: f64,
}

/// Something that was due to be measured and was not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub contender: String,
    /// The network, operation and variant, or empty for all.
    pub place: String,
    pub reason: String,
    /// Whether it ran and failed.
    pub failed: bool,
}

/// The median of some samples, with the least and the greatest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Spread> {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&least, &most) = values.first().zip(values.last())?;
        Some(Spread { median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), least, most })
    }
}

impl Series {
    /// # Panics
    /// If there is no sample. [`parse`] refuses such a series.
    pub fn time_us(&self) -> Spread {
        Spread::of(self.samples.iter().map(|sample| sample.time_us)).expect("a series has a sample")
    }

    /// The bytes that `algbw` counts in an iteration.
    fn counted_bytes(&self) -> f64 {
        let copies = match self.op.as_str() {
            "pingpong" => 2,
            "incast" => self.world.saturating_sub(1),
            _ => 1,
        };
        self.bytes as f64 * copies as f64
    }

    /// `algbw`, in Gb/s.
    pub fn gbit(&self) -> Spread {
        let (time, rate) = (self.time_us(), |micros: f64| self.counted_bytes() * 8e-3 / micros);
        Spread { median: rate(time.median), least: rate(time.most), most: rate(time.least) }
    }

    /// The median, on all ranks together, for each 10⁹ bytes that `algbw` counts.
    pub fn cpu_seconds_per_gigabyte(&self) -> Option<f64> {
        let cpu = Spread::of(self.samples.iter().filter_map(|sample| sample.cpu_us)).filter(|_| self.bytes > 0)?;
        Some(cpu.median * 1e3 / self.counted_bytes())
    }

    /// Such as `xdp`, or `udp 97%, xdp 3%`.
    pub fn carriers(&self) -> String {
        let mut shares = BTreeMap::<&str, f64>::new();
        for (link, share) in self.samples.iter().flat_map(|sample| &sample.carried_by) {
            *shares.entry(link).or_default() += 100.0 * share / self.samples.len() as f64;
        }
        let mut shares: Vec<_> = shares.into_iter().filter(|&(_, percent)| percent >= 0.5).collect();
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        match shares[..] {
            [(link, _)] => link.into(),
            _ => shares.iter().map(|(link, percent)| format!("{link} {percent:.0}%")).collect::<Vec<_>>().join(", "),
        }
    }

    /// What two series must share to be variants of each other.
    pub fn key(&self) -> (&str, &str, usize, u64, &str) {
        (&self.network, &self.op, self.world, self.bytes, &self.contender)
    }
}

/// Adds the samples of `new` to the series of the same case and variant, or else starts one.
pub fn merge(all: &mut Vec<Series>, new: Series) {
    match all.iter_mut().find(|series| series.key() == new.key() && series.variant == new.variant) {
        Some(series) => series.samples.extend(new.samples),
        None => all.push(new),
    }
}

impl Run {
    /// For each contender and case, the variant with the least median time; in the order of their first samples.
    pub fn best(&self) -> Vec<&Series> {
        let mut best: Vec<&Series> = Vec::new();
        for series in &self.series {
            match best.iter_mut().find(|rival| rival.key() == series.key()) {
                Some(rival) if series.time_us().median < rival.time_us().median => *rival = series,
                Some(_) => {}
                None => best.push(series),
            }
        }
        best
    }
}
