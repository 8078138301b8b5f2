//! The settings that tell a scheduler about a job.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Config;
use crate::parse::{ConfigError, Vars, invalid, parse_seconds};

pub const GPUS: RangeInclusive<u32> = 1..=1 << 16;
/// Seconds: from a microsecond to a day.
pub const COMPUTE: RangeInclusive<f64> = 1e-6..=86_400.0;

const EXPECTED_GPUS: &str = "expected a number from 1 to 65536";
const EXPECTED_COMPUTE: &str = "expected an iteration's seconds of computation, from 0.000001 to 86400";

pub fn is_job_name(name: &str) -> bool {
    (1..=128).contains(&name.len()) && braid_text::printable(name) == name
}

pub(super) fn parse_gpus(text: &str) -> Result<u32, &'static str> {
    text.parse().or(Err(EXPECTED_GPUS))
}

pub(super) fn parse_compute(text: &str) -> Result<Duration, &'static str> {
    parse_seconds(text).or(Err(EXPECTED_COMPUTE))
}

/// What the launcher gives all ranks alike. Connections alone would not do under NCCL, where the ranks
/// of one host meet over NVLink, so that each rail looks like a job.
pub(super) fn default_job(vars: &Vars) -> Option<String> {
    let get = |name| vars.get(name).map(|text| text.trim().to_owned());
    let slurm = || Some(format!("slurm-{}", get("SLURM_JOB_ID")?));
    let torchrun = || Some(format!("{}:{}", get("MASTER_ADDR")?, get("MASTER_PORT")?));
    // Jobs on different hosts may all call their master `localhost`.
    let is_shared = |master: &String| {
        let host = master.rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
        host != "localhost" && !host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    };
    slurm().or_else(|| torchrun().or_else(|| get("BRAID_MASTER")).filter(is_shared)).filter(|name| is_job_name(name))
}

pub(super) fn validate(config: &Config) -> Result<(), ConfigError> {
    if let Some(scheduler) = config.scheduler.as_deref().filter(|text| !is_host_and_port(text)) {
        let reason = "expected HOST:PORT, such as head:29700 or [2001:db8::1]:29700";
        return Err(invalid("BRAID_SCHEDULER", scheduler, reason));
    }
    if let Some(job) = config.job.as_deref().filter(|job| !is_job_name(job)) {
        return Err(invalid("BRAID_JOB", job, "expected 1 to 128 bytes of printable text"));
    }
    if !GPUS.contains(&config.gpus) {
        return Err(invalid("BRAID_GPUS", config.gpus, EXPECTED_GPUS));
    }
    match config.compute.map(|compute| compute.as_secs_f64()).filter(|seconds| !COMPUTE.contains(seconds)) {
        Some(seconds) => Err(invalid("BRAID_COMPUTE", seconds, EXPECTED_COMPUTE)),
        None => Ok(()),
    }
}

/// A name is not resolved here: a scheduler that is away must not keep a job from starting.
fn is_host_and_port(text: &str) -> bool {
    let Some((host, port)) = text.rsplit_once(':') else { return false };
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    port.parse().is_ok_and(|port: u16| port != 0) && (is_name || text.parse::<SocketAddr>().is_ok())
}
