//! `braid sched status`: what a running scheduler has measured and decided.

use anyhow::{Context, Result, anyhow};
use braid::observe::printable;
use serde::{Deserialize, Serialize};

use super::decide::{Decisions, Verdict};
use super::job::Job;
use crate::sched::output::change;

#[derive(clap::Args)]
#[command(after_help = "It needs the scheduler's key, in BRAID_KEY or in ~/.config/braid/key.")]
pub struct Args {
    /// Where the scheduler listens
    #[arg(long, env = "BRAID_SCHEDULER", value_name = "HOST:PORT")]
    scheduler: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Use no key, for a scheduler that has none [env: BRAID_OPEN]
    #[arg(long)]
    open: bool,
}

#[derive(Serialize, Deserialize)]
struct Status {
    plan: u64,
    plan_age_s: Option<f64>,
    cause: String,
    predicted_gain: Option<f64>,
    host_link_gbit: f64,
    switch_link_gbit: f64,
    jobs: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    name: String,
    endpoints: usize,
    gpus: u32,
    period_s: Option<f64>,
    compute_s: Option<f64>,
    bytes: u64,
    /// Of the flow that has most, and of the flow that is left fewest.
    routes: usize,
    routes_used: usize,
    class: Option<String>,
    intensity: Option<f64>,
    correction: Option<f64>,
    priority: Option<f64>,
    reason: String,
}

pub(super) fn describe(jobs: &[Job], decisions: &Decisions) -> serde_json::Value {
    let waiting = Verdict { reason: "it waits for the next plan".into(), ..Verdict::default() };
    let row = |job: &Job| {
        let verdict = decisions.verdicts.get(&job.name).unwrap_or(&waiting);
        let routes = job.flows.iter().filter_map(|flow| flow.routes.as_ref()).map(Vec::len).max().unwrap_or(0);
        Row {
            name: job.name.clone(),
            endpoints: job.endpoints.len(),
            gpus: job.gpus,
            period_s: job.load.map(|load| load.period),
            compute_s: job.load.map(|load| load.compute),
            bytes: job.bytes() as u64,
            routes,
            routes_used: verdict.routes.values().map(Vec::len).min().unwrap_or(routes),
            class: if job.is_background { Some("background".into()) } else { verdict.class_name() },
            intensity: verdict.merit.map(|merit| merit.intensity),
            correction: verdict.merit.map(|merit| merit.correction),
            priority: verdict.merit.map(|merit| merit.priority),
            reason: verdict.reason.clone(),
        }
    };
    let status = Status {
        plan: decisions.number,
        plan_age_s: decisions.made_at.map(|at| at.elapsed().as_secs_f64()),
        cause: decisions.cause.clone(),
        predicted_gain: decisions.gain,
        host_link_gbit: decisions.speeds.host * 8e-9,
        switch_link_gbit: decisions.speeds.switch * 8e-9,
        jobs: jobs.iter().map(row).collect(),
    };
    serde_json::to_value(status).expect("a status holds only what JSON can")
}

pub fn run(args: &Args) -> Result<()> {
    let keyring = crate::settings::keyring(args.open)?;
    let plan = braid::sched::ask(args.scheduler.trim(), &keyring).map_err(|cause| anyhow!(cause))?;
    let text = match args.json {
        true => format!("{plan}\n"),
        false => table(&serde_json::from_value(plan).context("cannot read the plan; run the same braid release")?),
    };
    crate::process::print(text).context("cannot write the plan")
}

fn table(status: &Status) -> String {
    if status.jobs.is_empty() {
        return "No job has joined. Start one with BRAID_SCHEDULER set to this scheduler's address.\n".into();
    }
    let mut lines = Vec::new();
    if let Some(age) = status.plan_age_s {
        let gain = status.predicted_gain.map_or(String::new(), |gain| format!(" Predicted gain: {}.", change(gain)));
        lines.extend([format!("Plan {}, {age:.0} s ago: {}.{gain}", status.plan, status.cause), String::new()]);
    }
    let width = status.jobs.iter().map(|job| job.name.chars().count()).fold("job".len(), usize::max);
    let line =
        |name: &str, cells: [&str; 7]| format!("{name:width$}{}", cells.map(|cell| format!("{cell:>12}")).concat());
    lines.push(line("job", ["class", "routes", "GPUs", "period ms", "compute ms", "sent MiB", "priority"]));
    let figure = |value: Option<f64>, scale: f64| value.map_or("-".into(), |value| format!("{:.1}", value * scale));
    for job in &status.jobs {
        let cells = [
            job.class.clone().unwrap_or("its own".into()),
            if job.routes == 0 { "unseen".into() } else { format!("{} of {}", job.routes_used, job.routes) },
            job.gpus.to_string(),
            figure(job.period_s, 1e3),
            figure(job.compute_s, 1e3),
            figure(Some(job.bytes as f64), 1.0 / f64::from(1 << 20)),
            figure(job.priority, 1.0),
        ];
        lines.push(line(&job.name, cells.each_ref().map(String::as_str)));
    }
    lines.push(String::new());
    lines.extend(status.jobs.iter().map(|job| format!("{}: {}", job.name, job.reason)));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
