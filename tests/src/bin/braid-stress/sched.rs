//! Two jobs that cross the same spines, without the scheduler and with it.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use xtask::lab::{Lab, Settings};
use xtask::process::{Background, LAB_KEY};

use crate::train::Tally;

const NAMES: [&str; 2] = ["first", "second"];
/// Seconds for the jobs to be measured and traced, and for the plan to reach them. Runs without the scheduler wait too.
const WARMUP: u64 = 8;
/// The seconds of warm-up and of measurement of a job alone, whose iterations are all alike.
const ALONE: (u64, u64) = (1, 2);
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The job on hosts 0 and 1: its GPUs in all, its computation in ms, and its all-reduce in MiB
    #[arg(long, value_name = "GPUS,MS,MIB", default_value = "32,300,8")]
    first: Shape,
    /// The job on hosts 2 and 3
    #[arg(long, value_name = "GPUS,MS,MIB", default_value = "8,100,16")]
    second: Shape,
    /// Seconds of measurement in each run
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u64).range(2..=3600))]
    seconds: u64,
    /// Pairs of runs, without the scheduler and with it
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=100))]
    repeats: u64,
    /// Seeds the jitter of the computation
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Use this lab, which is up, in place of a new one
    #[arg(long, value_name = "NAME")]
    lab: Option<String>,
    /// Show the scheduler's log
    #[arg(long)]
    log: bool,
    #[arg(long, hide = true)]
    braid: PathBuf,
}

#[derive(Clone, Copy)]
struct Shape {
    gpus: u32,
    compute_ms: u32,
    mib: u32,
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(',').map(|part| part.trim().parse()).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[gpus @ 2..=65_536, compute_ms @ 1..=10_000, mib @ 1..=256]) if gpus % 2 == 0 => {
                Ok(Self { gpus, compute_ms, mib })
            }
            _ => Err("expected an even number of GPUs, 1 to 10000 ms and 1 to 256 MiB, such as 32,300,8"),
        }
    }
}

struct Rig<'a> {
    lab: &'a Lab,
    args: &'a Args,
    shapes: [Shape; 2],
}

pub fn run(args: &Args) -> Result<()> {
    Lab::check_available()?;
    match &args.lab {
        Some(name) => compare(&Lab::open(name)?, args),
        None => compare(&*Lab::temporary(Settings::fabric())?, args),
    }
}

fn compare(lab: &Lab, args: &Args) -> Result<()> {
    let rig = Rig { lab, args, shapes: [args.first, args.second] };
    for (name, Shape { gpus, compute_ms, mib }) in NAMES.iter().zip(rig.shapes) {
        println!(
            "The {name} job has {gpus} GPUs on two hosts, computes for {compute_ms} ms and all-reduces {mib} MiB."
        );
    }
    println!("\n{:<20}{:>12}{:>12}{:>12}", "", "utilisation", "first ms", "second ms");
    let alone = |job| finish(rig.start(job, ALONE, 0, None)?, ALONE);
    rig.print("each alone", [alone(0)?, alone(1)?]);
    let (mut totals, mut gains) = ([[Tally::default(); 2]; 2], Vec::new());
    for repeat in 0..args.repeats {
        let mut utilisations = [0.0; 2];
        for (is_scheduled, label) in [(false, "without"), (true, "with")] {
            let tallies = rig.together(is_scheduled, u64::from(args.seed) + repeat)?;
            utilisations[usize::from(is_scheduled)] = rig.print(&format!("{label}, run {}", repeat + 1), tallies);
            for (total, tally) in totals[usize::from(is_scheduled)].iter_mut().zip(tallies) {
                total.iterations += tally.iterations;
                total.seconds += tally.seconds;
                total.computing += tally.computing;
            }
        }
        gains.push(format!("{:+.1}%", percent(utilisations[1], utilisations[0])));
    }
    let [without, with] = totals;
    let (before, after) = (rig.print("without, in all", without), rig.print("with, in all", with));
    println!("\nThe scheduler gains {:+.1}% in utilisation (by run: {}).", percent(after, before), gains.join(", "));
    for (job, name) in NAMES.iter().enumerate() {
        println!("An iteration of the {name} job takes {:+.1}%.", percent(period(with[job]), period(without[job])));
    }
    Ok(())
}

fn percent(after: f64, before: f64) -> f64 {
    100.0 * (after / before - 1.0)
}

fn period(tally: Tally) -> f64 {
    tally.seconds / f64::from(tally.iterations)
}

impl Rig<'_> {
    /// Returns the utilisation: the share of all GPUs' time that goes to computing.
    fn print(&self, label: &str, tallies: [Tally; 2]) -> f64 {
        let gpus = self.shapes.map(|shape| f64::from(shape.gpus));
        let busy: f64 = tallies.iter().zip(gpus).map(|(tally, gpus)| gpus * tally.computing / tally.seconds).sum();
        let ([first, second], utilisation) = (tallies.map(|tally| 1e3 * period(tally)), busy / (gpus[0] + gpus[1]));
        println!("{label:<20}{:>11.1}%{first:>12.0}{second:>12.0}", 100.0 * utilisation);
        utilisation
    }

    fn together(&self, is_scheduled: bool, seed: u64) -> Result<[Tally; 2]> {
        let (address, times) = (format!("{}:29700", self.lab.address(0)?), (WARMUP, self.args.seconds));
        let mut serve = self.lab.command(0, &self.args.braid)?;
        serve.args(["sched", "serve", "--listen", &address]).env("BRAID_LOG", "info").envs([LAB_KEY]);
        let scheduler = is_scheduled.then(|| Background::start(&mut serve)).transpose()?;
        let start = |job| self.start(job, times, seed, is_scheduled.then_some(&address));
        let (first, second) = (start(0)?, start(1)?);
        let tallies = [finish(first, times)?, finish(second, times)?];
        if let Some(scheduler) = scheduler {
            let log = scheduler.finish(Instant::now())?.stderr;
            let is_planned = |name: &&str| log.lines().any(|line| line.contains(name) && line.contains("intensity"));
            ensure!(NAMES.iter().all(is_planned), "the scheduler did not plan both jobs: {log}");
            if self.args.log {
                eprint!("{log}");
            }
        }
        Ok(tallies)
    }

    /// The jobs get no hint: the scheduler learns all but their GPUs by measuring.
    fn start(&self, job: usize, times: (u64, u64), seed: u64, scheduler: Option<&String>) -> Result<Vec<Background>> {
        let (Shape { gpus, compute_ms, mib }, (warmup, seconds)) = (self.shapes[job], times);
        let (kib, seed) = (mib * 1024, 2 * seed + job as u64);
        let flags =
            format!("train --compute-ms {compute_ms} --kib {kib} --warmup {warmup} --seconds {seconds} --seed {seed}");
        let start = |rank: usize| {
            let mut command = self.lab.command(2 * job + rank, env::current_exe()?)?;
            command.args(flags.split(' ')).env("BRAID_RANK", rank.to_string()).env("BRAID_WORLD", "2");
            command.env("BRAID_MASTER", format!("{}:29500", self.lab.address(2 * job)?));
            command.env("BRAID_JOB", NAMES[job]).env("BRAID_GPUS", (gpus / 2).to_string()).envs([LAB_KEY]);
            Background::start(command.env("BRAID_SCHEDULER", scheduler.map_or("", String::as_str)))
        };
        (0..2).map(start).collect()
    }
}

fn finish(ranks: Vec<Background>, (warmup, seconds): (u64, u64)) -> Result<Tally> {
    let (deadline, mut output) = (Instant::now() + Duration::from_secs(warmup + seconds) + PATIENCE, String::new());
    for rank in ranks {
        let end = rank.finish(deadline)?;
        ensure!(end.status.success(), "a rank ended with {}: {}", end.status, end.stderr);
        output += &end.stdout;
    }
    let tally: Tally = serde_json::from_str(&output).context("cannot read a job's figures")?;
    ensure!(tally.iterations > 0, "no iteration began in {seconds} s; give the job less to do");
    Ok(tally)
}
