//! `braid sched simulate`: a trace under each scheduler.

use std::path::PathBuf;

use anyhow::Context;
use braid_sched::{Generator, Replay, ReplayOptions, Scheduler, Score, Trace};
use clap::value_parser;
use indicatif::ProgressBar;

use super::output;
use super::plan::Common;
use braid_text::show::{change, percent};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file; or topo.csv, job.csv and worker.csv, or their directory; or both [default: a generated trace]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Some of ecmp, spray, taccl, and sincronia, varys, cassini and crux, each also with -spray [default: all]
    #[arg(long, env = "BRAID_SCHED_SCHEDULERS", value_name = "NAME,...", value_delimiter = ',')]
    schedulers: Vec<Scheduler>,
    /// Simulate at most this many moments of the trace, evenly spaced
    #[arg(long, env = "BRAID_SCHED_MOMENTS", value_name = "N", default_value_t = 300)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    moments: u32,
    /// GPUs of the generated cluster, from 512 to 16384
    #[arg(long, env = "BRAID_SCHED_GPUS", value_name = "N", default_value_t = 2048, conflicts_with = "files")]
    gpus: usize,
    /// Spines of the generated cluster; with 16, its leaves are not oversubscribed
    #[arg(long, env = "BRAID_SCHED_SPINES", value_name = "N", default_value_t = 4, conflicts_with = "files")]
    spines: usize,
    /// Jobs of the generated trace, up to 100000
    #[arg(long, env = "BRAID_SCHED_JOBS", value_name = "N", default_value_t = 1000, conflicts_with = "files")]
    jobs: usize,
    /// Also write the generated trace to this TOML file
    #[arg(long, env = "BRAID_SCHED_SAVE", value_name = "FILE", conflicts_with = "files")]
    save: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Common { levels, seed, json } = args.common;
    let generator = Generator { gpus: args.gpus, spines: args.spines, jobs: args.jobs, seed };
    let trace = if args.files.is_empty() { generator.trace()? } else { Trace::load(&args.files)? };
    if let Some(path) = &args.save {
        std::fs::write(path, generator.toml()?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let is_chosen = |scheduler: &Scheduler| args.schedulers.is_empty() || args.schedulers.contains(scheduler);
    let schedulers = Scheduler::ALL.into_iter().filter(is_chosen).collect();
    let options = ReplayOptions { schedulers, levels: levels.into(), moments: args.moments as usize, seed };
    let bar = ProgressBar::no_length();
    let replay = trace.replay(&options, |done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    if json { output::print_json(&replay?, seed, levels) } else { output::print(&text(&replay?, &options)) }
}

fn text(replay: &Replay, options: &ReplayOptions) -> Vec<String> {
    let Replay { moments, stretches, jobs_seen, schedulers, .. } = replay;
    let mut lines = output::origin(&replay.trace);
    let (hours, ReplayOptions { seed, levels, .. }) = (replay.seconds / 3600.0, options);
    let sample = match moments < stretches {
        true => format!("{moments} moments of its {stretches} sets of jobs, in which {jobs_seen} jobs run"),
        false => "every set of jobs in it".into(),
    };
    lines.extend([
        format!("Simulated: {hours:.1} h, by {sample}; seed {seed}, {levels} levels for Crux"),
        String::new(),
    ]);
    let over_first = |utilisation: f64| change(utilisation / schedulers[0].utilisation - 1.0);
    let row = |Score { scheduler, utilisation, worst_slowdown, worst_job }: &Score| {
        let slowdown = format!("{worst_slowdown:.2}x");
        [scheduler.to_string(), percent(*utilisation), over_first(*utilisation), slowdown, worst_job.clone()]
    };
    let alone = replay.utilisation_alone;
    let alone = ["(each job alone)".into(), percent(alone), over_first(alone), String::new(), String::new()];
    let over = format!("over {}", schedulers[0].scheduler);
    let headings = ["scheduler", "GPU utilisation", &over, "worst slowdown", "of job"];
    lines.extend(output::table(headings, schedulers.iter().map(row).chain([alone])));
    lines
}
