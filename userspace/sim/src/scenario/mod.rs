//! Scenarios: a network, its faults and its traffic, read from TOML. `docs/reference/simulator.md` is the format's reference.

mod fabric;
mod file;
mod traffic;
mod values;

use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use braid_proto::limits::PATHS_MAX;
use braid_proto::policy::{Balancing, Congestion};

use self::file::{File, Problem, Section, Versioned};
pub(crate) use self::traffic::{Pattern, Workload};
use crate::network::NetworkSpec;
use crate::units::Time;

/// Room for thousands of workloads; anything larger is some other file.
const FILE_MAX: u64 = 1 << 20;

/// The latest moment that a scenario may name.
const TIME_MAX: Time = Time::from_secs(3600);

/// Figures in one workload's timeline.
const INTERVALS_MAX: u64 = 10_000;

/// A network, its faults and the traffic to run over it.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Decides every random choice.
    pub seed: u64,
    /// The congestion controller that [`run`](crate::run) gives each lane.
    pub cc: Congestion,
    /// The path choice, likewise.
    pub lb: Balancing,
    pub(crate) network: NetworkSpec,
    pub(crate) workloads: Vec<Workload>,
    pub(crate) paths: usize,
    pub(crate) receive_buffer: Option<u64>,
    pub(crate) control_first: bool,
    /// Classes act as when a scheduler gives them.
    pub(crate) scheduled: bool,
    pub(crate) time_limit: Time,
    pub(crate) interval: Option<Time>,
}

/// Why a scenario cannot be read. Its text gives the line, the value and the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ScenarioError(String);

impl Scenario {
    /// Reads a scenario file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ScenarioError> {
        let fail = |cause: &dyn std::fmt::Display| ScenarioError(format!("{}: {cause}", path.as_ref().display()));
        let mut bytes = Vec::new();
        let file = std::fs::File::open(&path);
        file.and_then(|file| file.take(FILE_MAX + 1).read_to_end(&mut bytes)).map_err(|error| fail(&error))?;
        parse(&bytes).map_err(|error| fail(&error))
    }
}

impl FromStr for Scenario {
    type Err = ScenarioError;

    fn from_str(text: &str) -> Result<Self, ScenarioError> {
        parse(text.as_bytes())
    }
}

fn parse(bytes: &[u8]) -> Result<Scenario, ScenarioError> {
    if bytes.len() as u64 > FILE_MAX {
        return Err(ScenarioError("a scenario is at most 1 MiB of TOML; check that this is the right file".into()));
    }
    let text = braid_text::decode(bytes);
    read(&text).map_err(|Problem { span, message }| {
        let Some(span) = span else { return ScenarioError(message) };
        let number = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        let line = text.lines().nth(number).unwrap_or_default().trim();
        let line: String = line.chars().take(100).collect();
        // The message may quote a key too, with its escapes decoded.
        ScenarioError(format!("line {}, `{line}`: {message}", number + 1).replace(char::is_control, " "))
    })
}

fn check_version(text: &str) -> Result<(), Problem> {
    match toml::from_str::<Versioned>(text)?.version {
        Some(version) if version.get_ref().0 == "1" => Ok(()),
        Some(version) => Err(Problem {
            span: Some(version.span()),
            message: "this build reads version 1; use a newer braid, or write `version = 1`".into(),
        }),
        None => Err(Problem { span: None, message: "a scenario starts with the line `version = 1`; add it".into() }),
    }
}

fn read(text: &str) -> Result<Scenario, Problem> {
    check_version(text)?;
    let file: File = toml::from_str(text)?;
    let (run, hosts) = (Section::new("[run]", file.run), Section::new("[hosts]", file.hosts));
    let shape = Section::new("[network]", file.network);
    run.allow(&["seed", "time_limit", "interval"])?;
    hosts.allow(&["cc", "lb", "paths", "nic_rate", "receive_buffer", "scheduled"])?;
    shape.allow(&["pods", "leaves", "spines", "cores", "hosts_per_leaf", "control_first"])?;

    let topology = fabric::topology(&shape)?;
    let links = fabric::link(&Section::new("[links]", file.links), None)?;
    let host_links = fabric::link(&Section::new("[host_links]", file.host_links), Some(links))?;
    let network = NetworkSpec {
        topology,
        host_links,
        spine_links: fabric::link(&Section::new("[spine_links]", file.spine_links), Some(links))?,
        core_links: fabric::link(&Section::new("[core_links]", file.core_links), Some(links))?,
        nic_rate: hosts.get("nic_rate", values::rate)?.unwrap_or(host_links.rate),
        faults: fabric::faults(file.fault.into_iter().map(|table| Section::new("[[fault]]", Some(table))), &topology)?,
    };

    let time_limit = run.get("time_limit", |text| values::time(text, Time::from_micros(1), TIME_MAX))?;
    let time_limit = time_limit.unwrap_or(Time::from_secs(60));
    let interval = |text: &str| {
        values::time(text, Time(time_limit.0 / INTERVALS_MAX), TIME_MAX)
            .map_err(|fix| format!("{fix}; time_limit may hold at most {INTERVALS_MAX} intervals"))
    };
    let workloads = file.workload.into_iter().map(|table| Section::new("[[workload]]", Some(table)));
    Ok(Scenario {
        seed: run.get("seed", |text| values::count(text, 0, u64::MAX))?.unwrap_or(1),
        cc: hosts.get("cc", values::policy)?.unwrap_or_default(),
        lb: hosts.get("lb", values::policy)?.unwrap_or_default(),
        workloads: traffic::workloads(workloads, &network, time_limit)?,
        network,
        paths: hosts.get("paths", |text| values::count(text, 1, PATHS_MAX as u64))?.map_or(PATHS_MAX, |n| n as usize),
        receive_buffer: hosts.get("receive_buffer", |text| values::size(text, 1 << 16, 1 << 30))?,
        control_first: shape.get("control_first", values::flag)?.unwrap_or(false),
        scheduled: hosts.get("scheduled", values::flag)?.unwrap_or(false),
        time_limit,
        interval: run.get("interval", interval)?,
    })
}
