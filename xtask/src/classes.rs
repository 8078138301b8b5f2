//! `cargo xtask lab classes`: what a bulk copy costs the collectives beside it, by `braid stage` and by TCP.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde_json::Value;
use tempfile::TempDir;
use xtask::cargo;
use xtask::lab::{Fault, Lab, Settings, TemporaryLab};
use xtask::process::{Background, LAB_KEY, POLL_INTERVAL, clear_braid_variables};

use crate::privilege::{Privilege, become_command};
use crate::{interruption, packages};

const WORLD: usize = 4;
const BULK_PORT: u16 = 29500;
const FOREGROUND_PORT: u16 = 29501;

/// Five seconds of the fabric for the copy that is timed, and more than any foreground run lasts for the others.
const TIMED_COPY: u64 = 256 << 20;
const ENDLESS_COPY: u64 = 2 << 30;

/// More than the survey that `braid stage` begins with, so the copy itself is under way when this has crossed.
const UNDER_WAY: u64 = 32 << 20;

const RUN_LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// The collectives' link; staging takes kernel UDP, as the background class does by default
    #[arg(long, default_value = "xdp", value_parser = ["xdp", "udp"])]
    link: String,
    /// What to run the collectives beside [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Use `braid` and `braid-peers` from this directory instead of building them
    #[arg(long, value_name = "DIRECTORY")]
    programs: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Alone,
    Stage,
    Stage3,
    Tcp,
    Tcp16,
    Loss,
    LossStage,
}

impl Case {
    fn label(self) -> &'static str {
        match self {
            Self::Alone => "nothing",
            Self::Stage => "braid stage",
            Self::Stage3 => "braid stage, to three",
            Self::Tcp => "a TCP copy",
            Self::Tcp16 => "16 TCP copies",
            Self::Loss => "1% loss",
            Self::LossStage => "1% loss, braid stage",
        }
    }
}

struct Experiment {
    lab: TemporaryLab,
    programs: PathBuf,
    link: String,
}

pub fn run(Args { link, cases, programs }: Args) -> Result<()> {
    let privilege = Privilege::acquire("build a lab of network namespaces and attach XDP programs in it");
    ensure!(privilege != Privilege::Unavailable, "the lab is made of network namespaces, which need root or sudo");
    let mut again = privilege.command(env::current_exe()?);
    again.args(env::args_os().skip(1));
    let Some(programs) = programs else {
        packages::ensure_installed(&[packages::BUILD, packages::LAB].concat())?;
        let built = cargo::build(&["--profile=dist", "--package", "braid-cli", "--package", "braid-peers"])?;
        return become_command(again.arg("--programs").args(built.path("braid")?.parent()));
    };
    if privilege == Privilege::Sudo {
        return become_command(&mut again);
    }
    interruption::catch()?;
    let experiment = Experiment { lab: Lab::temporary(Settings::fabric())?, programs, link };
    experiment.report(if cases.is_empty() { Case::value_variants() } else { &cases })
}

impl Experiment {
    fn report(&self, cases: &[Case]) -> Result<()> {
        let mut out = io::stdout();
        writeln!(out, "Four hosts on four paths of 100 Mb/s, collectives on {}. Times are in ms.\n", self.link)?;
        writeln!(out, "                      4 MiB all-reduce     16 KiB all-to-all")?;
        writeln!(out, "beside                 median  slowdown      median       p99")?;
        let mut alone = None;
        for &case in cases {
            let [reduce, median, tail] = self.measure(case).with_context(|| format!("beside {}", case.label()))?;
            alone = alone.or((case == Case::Alone).then_some(reduce));
            let slowdown = alone.map_or("-".into(), |alone| format!("{:.2}x", reduce / alone));
            writeln!(out, "{:21}{reduce:8.1}{slowdown:>10}{median:12.2}{tail:10.2}", case.label())?;
        }
        self.lab.heal()?;
        writeln!(out)?;
        for (case, world, to) in [(Case::Stage, 2, "one host"), (Case::Stage3, WORLD, "three hosts")] {
            if !cases.contains(&case) {
                continue;
            }
            let (ranks, _scratch) = self.start_stage(world, TIMED_COPY)?;
            let mbit = figure(&self.finish(ranks).context("braid stage")?, "gbit")? * 1e3;
            writeln!(out, "Alone, braid stage copies to {to} at {mbit:.0} Mb/s.")?;
        }
        Ok(())
    }

    /// The all-reduce's median, and the all-to-all's median and 99th percentile.
    fn measure(&self, case: Case) -> Result<[f64; 3]> {
        self.lab.heal()?;
        if matches!(case, Case::Loss | Case::LossStage) {
            self.lab.inject(Fault::Loss { per_10000: 100 })?;
        }
        // TCP's queues make each iteration many times longer.
        let (reductions, exchanges) = if matches!(case, Case::Tcp | Case::Tcp16) { (5, 100) } else { (11, 1000) };
        let reduce = self.bench_beside(case, &format!("allreduce --sizes 4M --warmup 2 --iters {reductions}"))?;
        let exchange = self.bench_beside(case, &format!("alltoall --sizes 16K --warmup 20 --iters {exchanges}"))?;
        Ok([figure(&reduce, "p50_us")?, figure(&exchange, "p50_us")?, figure(&exchange, "p99_us")?].map(|us| us / 1e3))
    }

    fn bench_beside(&self, case: Case, workload: &str) -> Result<Value> {
        let crossed = || self.lab.spine_bytes().map(|spines| spines.iter().sum::<u64>());
        let (before, deadline) = (crossed()?, Instant::now() + RUN_LIMIT);
        let tcp = |sockets| {
            let arguments = format!("tcp stream --sockets {sockets} --sizes 1M --iters 1 --warmup 1000000");
            self.start("braid-peers", 2, BULK_PORT, |_| words(&arguments))
        };
        let stage = |world| self.start_stage(world, ENDLESS_COPY).map(|(ranks, scratch)| (Some(scratch), ranks));
        let (_scratch, mut bulk) = match case {
            Case::Alone | Case::Loss => (None, Vec::new()),
            Case::Stage | Case::LossStage => stage(2)?,
            Case::Stage3 => stage(WORLD)?,
            Case::Tcp => (None, tcp(1)?),
            Case::Tcp16 => (None, tcp(16)?),
        };
        let under_way = if case == Case::Tcp { UNDER_WAY / 4 } else { UNDER_WAY };
        while !bulk.is_empty() && crossed()? - before < under_way {
            check_running(&mut bulk)?;
            pause(deadline)?;
        }
        let arguments = format!("bench {workload} --link {}", self.link);
        let result = self.finish(self.start("braid", WORLD, FOREGROUND_PORT, |_| words(&arguments))?)?;
        check_running(&mut bulk)?;
        Ok(result)
    }

    /// The source is a hole, which is sent like any data and spares the disk.
    fn start_stage(&self, world: usize, len: u64) -> Result<(Vec<Background>, TempDir)> {
        let scratch = TempDir::with_prefix("braid-classes-").context("cannot make a directory; set TMPDIR")?;
        let source = scratch.path().join("checkpoint");
        File::create(&source)?.set_len(len)?;
        let arguments = |rank| vec!["stage".into(), source.clone(), scratch.path().join(format!("copy{rank}"))];
        Ok((self.start("braid", world, BULK_PORT, arguments)?, scratch))
    }

    fn start(
        &self,
        program: &str,
        world: usize,
        port: u16,
        arguments: impl Fn(usize) -> Vec<PathBuf>,
    ) -> Result<Vec<Background>> {
        let master = self.lab.address(0)?;
        let start = |rank| {
            let mut command = self.lab.command(rank, self.programs.join(program))?;
            clear_braid_variables(&mut command);
            let place = format!("--json --rank {rank} --world {world} --master {master}:{port}");
            Background::start(command.args(arguments(rank)).args(words(&place)).envs([LAB_KEY]))
        };
        (0..world).map(start).collect()
    }

    /// What rank 0 printed. A rank that saw wrong data fails.
    fn finish(&self, mut ranks: Vec<Background>) -> Result<Value> {
        let deadline = Instant::now() + RUN_LIMIT;
        while ranks.iter_mut().any(Background::is_running) {
            pause(deadline)?;
        }
        let ends = ranks.into_iter().map(|rank| rank.finish(deadline)).collect::<Result<Vec<_>>>()?;
        if let Some((rank, end)) = ends.iter().enumerate().find(|(_, end)| !end.status.success()) {
            bail!("rank {rank} ended with {}\n{}", end.status, end.stderr.trim_end());
        }
        serde_json::from_str(&ends[0].stdout).with_context(|| format!("rank 0 printed {:?}", ends[0].stdout))
    }
}

fn pause(deadline: Instant) -> Result<()> {
    interruption::check()?;
    ensure!(Instant::now() < deadline, "it ran for over {RUN_LIMIT:?}");
    thread::sleep(POLL_INTERVAL);
    Ok(())
}

/// A figure taken after the copy had stopped would flatter it.
fn check_running(bulk: &mut Vec<Background>) -> Result<()> {
    let Some(rank) = bulk.iter_mut().position(|rank| !rank.is_running()) else { return Ok(()) };
    let end = bulk.swap_remove(rank).finish(Instant::now())?;
    bail!("rank {rank} of the copy ended early, with {}\n{}", end.status, end.stderr.trim_end())
}

fn words(line: &str) -> Vec<PathBuf> {
    line.split(' ').map(PathBuf::from).collect()
}

fn figure(result: &Value, name: &str) -> Result<f64> {
    result[name].as_f64().with_context(|| format!("there is no {name} in {result}"))
}
