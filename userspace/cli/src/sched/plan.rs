//! `braid sched plan`: paths and classes for the jobs of a described cluster.

use std::path::PathBuf;

use braid::Class;
use braid_sched::{JobPlan, LEVELS_MAX, Options, PlanReport, Routing, Trace, Utilisations};
use braid_sched_client::message::Priority;
use clap::builder::BoolishValueParser;
use clap::value_parser;

use super::output;
use braid_sched_server::{CLASSES, class_of};
use braid_text::show::count;
use braid_text::show::{change, percent};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file; or topo.csv, job.csv and worker.csv, or their directory; or both
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Plan the jobs that run this long into the trace, such as 90min [default: when the most GPUs are in use]
    #[arg(long, env = "BRAID_SCHED_AT", value_name = "TIME", value_parser = braid_sched::parse_seconds)]
    at: Option<f64>,
    /// Give each flow one path, as for a transport that does not spray
    #[arg(long, env = "BRAID_SCHED_SINGLE_PATH", value_parser = BoolishValueParser::new())]
    single_path: bool,
    #[command(flatten)]
    common: Common,
}

/// The flags that `simulate` has too.
#[derive(clap::Args)]
pub struct Common {
    /// Priority levels of the fabric; 3 are braid's classes high, normal and low
    #[arg(long, env = "BRAID_SCHED_LEVELS", value_name = "N", default_value_t = CLASSES.len() as u8)]
    #[arg(value_parser = value_parser!(u8).range(1..=LEVELS_MAX as i64))]
    pub levels: u8,
    /// Decides every random choice
    #[arg(long, env = "BRAID_SCHED_SEED", value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// Print one JSON object
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let Common { levels, seed, json } = args.common;
    let routing = if args.single_path { Routing::SinglePath } else { Routing::Spray };
    let mut report = Trace::load(&args.files)?.plan(args.at, &Options { levels: levels.into(), routing, seed })?;
    if usize::from(levels) == CLASSES.len() {
        for job in &mut report.jobs {
            job.class = Some(Class::from(job.level.map_or(Priority::Normal, class_of)).to_string());
        }
    }
    if json { output::print_json(&report, seed, levels) } else { output::print(&text(&report, routing)) }
}

fn text(report: &PlanReport, routing: Routing) -> Vec<String> {
    let mut lines = output::origin(&report.trace);
    let reference = report.reference.as_ref().map_or(String::new(), |name| format!("; k is relative to {name}"));
    lines.push(format!("Plan for {} running at {} s{reference}", count(report.jobs.len(), "job"), report.at_seconds));
    lines.push(String::new());
    let mut jobs: Vec<_> = report.jobs.iter().collect();
    jobs.sort_by(|a, b| b.priority.total_cmp(&a.priority));
    let headings = ["class", "GPUs", "compute", "link time", "intensity", "k", "priority", "slowdown", "was", "job"];
    lines.extend(output::table(headings, jobs.iter().map(|job| row(job))));
    for job in jobs {
        let assumed = job.assumed.map_or(String::new(), |model| format!(" (assumed to be {model})"));
        lines.extend([String::new(), format!("{}{assumed}", job.name), format!("  class: {}", job.level_reason)]);
        lines.push(format!("  paths: {}", job.path_reason));
        for flow in job.flows.iter().filter(|flow| flow.paths.len() < flow.candidates) {
            let ends = format!("host {} NIC {} to host {}", flow.from_host, flow.from_nic, flow.to_host);
            let paths: Vec<_> = flow.paths.iter().map(usize::to_string).collect();
            let via = if paths.len() == 1 { flow.via.trim_end_matches('s') } else { flow.via };
            lines.push(format!("    {ends}: {via} {}", paths.join(", ")));
        }
    }
    if let Some((Utilisations { ecmp, spray, planned, alone }, gain)) = report.utilisation.as_ref().zip(report.gain) {
        let [ecmp, spray, planned, alone] = [*ecmp, *spray, *planned, *alone].map(percent);
        let before = if routing == Routing::Spray { "spraying" } else { "ECMP" };
        lines.push(String::new());
        lines.push(format!(
            "Simulated GPU utilisation: ECMP {ecmp}, spraying {spray}, planned {planned}, each job alone {alone}"
        ));
        lines.push(format!("Predicted gain over {before}: {}", change(gain)));
    }
    lines
}

fn row(job: &JobPlan) -> [String; 10] {
    let slowdown = |slowdown: Option<f64>| slowdown.map_or("-".into(), |slowdown| format!("{slowdown:.2}x"));
    [
        job.class.clone().or(job.level.map(|level| format!("level {level}"))).unwrap_or("any".into()),
        job.gpus.to_string(),
        format!("{:.3} s", job.compute_seconds),
        format!("{:.3} s", job.link_seconds),
        format!("{:.1}", job.intensity),
        format!("{:.2}", job.correction),
        format!("{:.1}", job.priority),
        slowdown(job.slowdown),
        slowdown(job.slowdown_before),
        job.name.clone(),
    ]
}
