//! Reads what was saved: a harness's run, or the lines of `braid bench --json`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::{FORMAT, Run, Sample, Series, VERSION, merge};

/// A full run saves under 1 MiB.
const MAX_BYTES: u64 = 16 << 20;
/// Series are compared each with each. A full run has under 1,000.
const MAX_SERIES: usize = 10_000;

/// The text that [`parse`] and [`parse_run`] take.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over {} MiB, which no saved run is", MAX_BYTES >> 20);
    Ok(braid_text::decode(&bytes))
}

/// Either kind of file. Lines become a run with no machine, in which each line is a sample.
pub fn parse(text: &str) -> Result<Run> {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty()).context("it is empty")?;
    if first == "{" || (first.starts_with('{') && first.contains("\"format\"")) {
        parse_run(text)
    } else {
        parse_lines(text)
    }
}

/// What the harness saved.
pub fn parse_run(text: &str) -> Result<Run> {
    let heading: Value = serde_json::from_str(text).map_err(|error| at_line(&error, error.line()))?;
    ensure!(
        heading["format"] == FORMAT,
        "it is neither a run of `cargo xtask bench` nor lines of `braid bench --json`"
    );
    let version = &heading["version"];
    ensure!(*version == VERSION, "it has version {version}, and this braid reads version {VERSION}; use a newer braid");
    let run: Run = serde_json::from_str(text).map_err(|error| at_line(&error, error.line()))?;
    ensure!(run.series.len() + run.trials.len() <= MAX_SERIES, "it has over {MAX_SERIES} series");
    for series @ Series { contender, op, bytes, samples, .. } in run.series.iter().chain(&run.trials) {
        let is_timed = !samples.is_empty() && series.time_us().least > 0.0;
        ensure!(is_timed, "{contender} has no positive time for {op} of {bytes} bytes");
    }
    Ok(run)
}

/// What `braid bench` and every peer print.
#[derive(Deserialize)]
struct Line {
    op: String,
    world: usize,
    bytes: u64,
    iters: u64,
    p50_us: f64,
    wrong: u64,
    #[serde(alias = "backend")]
    link: String,
    p99_us: Option<f64>,
    mean_us: Option<f64>,
    cpu_us: Option<f64>,
    xdp_share: Option<f64>,
    #[serde(default)]
    shm_share: f64,
    #[serde(default)]
    rdma_share: f64,
    #[serde(default)]
    tcp_share: f64,
    #[serde(default)]
    link_bytes: BTreeMap<String, f64>,
}

fn parse_lines(text: &str) -> Result<Run> {
    let mut run = Run { format: FORMAT.into(), version: VERSION, complete: true, ..Run::default() };
    for (text, number) in text.lines().zip(1..) {
        // `braid launch` puts "[RANK HOST]" before each line.
        let text = text.trim();
        let text = text.strip_prefix('[').and_then(|rest| rest.split_once("] ")).map_or(text, |(_, rest)| rest);
        if text.is_empty() {
            continue;
        }
        ensure!(text.starts_with('{'), "line {number} is not JSON; save the standard output of `braid bench --json`");
        let line: Line = serde_json::from_str(text).map_err(|error| at_line(&error, number))?;
        merge(&mut run.series, line.into_series().with_context(|| format!("line {number}"))?);
        ensure!(run.series.len() <= MAX_SERIES, "it has over {MAX_SERIES} series");
    }
    Ok(run)
}

impl Line {
    fn into_series(self) -> Result<Series> {
        let Line { op, world, bytes, iters, wrong, link, p99_us, cpu_us, shm_share, rdma_share, tcp_share, .. } = self;
        if wrong > 0 {
            bail!("{wrong} elements arrived wrong, so its time means nothing");
        }
        // A stream's messages complete in bursts, so only their mean says how fast it is.
        let time_us = self.mean_us.filter(|_| op == "stream").unwrap_or(self.p50_us);
        ensure!(time_us > 0.0, "its time is not positive");
        let counted: f64 = self.link_bytes.values().sum();
        let mut carried_by: BTreeMap<String, f64> = match self.xdp_share {
            Some(of_network) => {
                let xdp = of_network * (1.0 - shm_share);
                let udp = 1.0 - xdp - shm_share - rdma_share - tcp_share;
                [("xdp", xdp), ("udp", udp), ("tcp", tcp_share), ("shm", shm_share), ("rdma", rdma_share)]
                    .map(|(link, share)| (link.into(), share))
                    .into()
            }
            None if counted > 0.0 => self.link_bytes.into_iter().map(|(link, sent)| (link, sent / counted)).collect(),
            None => [(link.clone(), 1.0)].into(),
        };
        carried_by.retain(|_, share| *share > 1e-9);
        let samples = vec![Sample { time_us, p99_us, iters, cpu_us, carried_by, spine_bytes: Vec::new() }];
        Ok(Series { network: String::new(), op, world, bytes, contender: link, variant: String::new(), samples })
    }
}

fn at_line(error: &serde_json::Error, number: usize) -> anyhow::Error {
    let text = error.to_string();
    anyhow!("line {number}: {}", text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause))
}
