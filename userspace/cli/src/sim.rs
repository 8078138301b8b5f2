//! `braid sim`: a scenario under one or more policies, or the seeded fault tests.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use braid_sim::policy::{Balancing, Congestion};
use braid_sim::{FaultSummary, Scenario};
use clap::value_parser;

const SMALLER: &str = "simulate fewer flows, paths or messages in flight, or give it more memory";

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file that describes the network, its faults and the traffic
    #[arg(required_unless_present = "faults", conflicts_with = "faults")]
    scenario: Option<PathBuf>,
    /// Congestion controllers to compare: swift, cubic, dctcp, eqds, or all [default: the scenario's]
    #[arg(long, value_name = "NAME,...", conflicts_with = "faults")]
    cc: Option<String>,
    /// Path choices to compare: recycle, p2c, random, single, or all [default: the scenario's]
    #[arg(long, value_name = "NAME,...", conflicts_with = "faults")]
    lb: Option<String>,
    /// Run this many random fault scenarios instead, and check the protocol's invariants
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    faults: Option<u64>,
    /// The seed of the run, or of the first fault scenario [default: the scenario's, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Threads for --faults [default: one for each core]
    #[arg(long, value_name = "N", conflicts_with = "scenario", value_parser = value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    match &args.scenario {
        Some(path) => compare(args, path),
        None => check_faults(args),
    }
}

fn choices<T>(list: Option<&str>, default: T, all: &[T]) -> Result<Vec<T>, T::Err>
where
    T: FromStr + Copy,
{
    match list {
        None => Ok(vec![default]),
        Some(list) if list.trim().eq_ignore_ascii_case("all") => Ok(all.to_vec()),
        Some(list) => list.split(',').map(str::parse).collect(),
    }
}

fn compare(args: &Args, path: &Path) -> anyhow::Result<()> {
    let available = crate::memory::limit_simulation(SMALLER)?;
    let mut scenario = Scenario::load(path)?;
    scenario.seed = args.seed.unwrap_or(scenario.seed);
    let (needed, available) = (scenario.least_memory() >> 20, available >> 20);
    ensure!(
        needed <= available,
        "the simulation needs at least {needed} MiB of memory, and {available} MiB is available; {SMALLER}"
    );
    let controllers = choices(args.cc.as_deref(), scenario.cc, Congestion::ALL).context("bad --cc")?;
    let balancers = choices(args.lb.as_deref(), scenario.lb, Balancing::ALL).context("bad --lb")?;
    let mut reports = Vec::new();
    for &cc in &controllers {
        for &lb in &balancers {
            (scenario.cc, scenario.lb) = (cc, lb);
            let report = braid_sim::run(&scenario).with_context(|| format!("with {cc} and {lb}"))?;
            if args.json {
                print(&(serde_json::to_string(&report)? + "\n"))?;
            }
            reports.push(report);
        }
    }
    if !args.json {
        print(&braid_sim::table(&reports))?;
    }
    for report in &reports {
        if let Some((workload, cause)) = report.workloads.iter().find_map(|each| Some((each, each.failure.as_ref()?))) {
            let (cc, lb, name) = (&report.cc, &report.lb, &workload.name);
            bail!(
                "with {cc} and {lb}, {} of {} flows of {name} did not finish: {cause}",
                workload.unfinished,
                workload.flows
            );
        }
    }
    Ok(())
}

#[derive(serde::Serialize)]
struct FaultOutput<'a> {
    version: u32,
    simulated: bool,
    first_seed: u64,
    #[serde(flatten)]
    summary: &'a FaultSummary,
}

fn check_faults(args: &Args) -> anyhow::Result<()> {
    let first_seed = args.seed.unwrap_or(0);
    let end = args.faults.and_then(|count| first_seed.checked_add(count));
    let end = end.context("--seed plus --faults must be below 2^64; use a smaller seed")?;
    let jobs = match args.jobs.and_then(|jobs| NonZeroUsize::new(jobs.into())) {
        Some(jobs) => jobs,
        None => std::thread::available_parallelism().context("cannot count the cores; give --jobs")?,
    };
    let summary = &braid_sim::check_faults(first_seed..end, jobs).context("cannot start a thread; lower --jobs")?;
    let FaultSummary { seeds, packets, succeeded, failed, broken, .. } = summary;
    if args.json {
        print(&(serde_json::to_string(&FaultOutput { version: 1, simulated: true, first_seed, summary })? + "\n"))?;
    } else {
        broken.iter().try_for_each(|seed| print(&format!("{seed}\n")))?;
        print(&format!(
            "Simulated: {seeds} fault scenarios from seed {first_seed}, {} broken; {packets} packets, \
             {succeeded} operations succeeded, {failed} failed with cause\n",
            broken.len()
        ))?;
    }
    match broken.first() {
        Some(first) => bail!("an invariant broke; replay it with: braid sim --faults 1 --seed {}", first.seed),
        None => Ok(()),
    }
}

fn print(text: &str) -> anyhow::Result<()> {
    crate::process::print(text).context("cannot write the results")
}
