//! `braid sched status`: what a running scheduler has measured and decided.

use anyhow::{Context, Result, anyhow};
use braid_sched_client::explain;
use braid_sched_server::status::{Row, Status, ask};
use braid_text::printable;
use braid_text::show::change;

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

pub fn run(args: &Args) -> Result<()> {
    let keyring = crate::settings::keyring(args.open)?;
    let scheduler = args.scheduler.trim();
    let plan = ask(scheduler, keyring.keys())
        .map_err(|error| anyhow!("the scheduler at {scheduler} {}", explain(&error, &keyring)))?;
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
    let headings =
        ["job", "class", "routes", "GPUs", "period ms", "compute ms", "sent MiB", "priority"].map(String::from);
    let figure = |value: Option<f64>, scale: f64| value.map_or("-".into(), |value| format!("{:.1}", value * scale));
    let row = |job: &Row| {
        [
            job.name.clone(),
            job.class.clone().unwrap_or("its own".into()),
            if job.routes == 0 { "unseen".into() } else { format!("{} of {}", job.routes_used, job.routes) },
            job.gpus.to_string(),
            figure(job.period_s, 1e3),
            figure(job.compute_s, 1e3),
            figure(Some(job.bytes as f64), 1.0 / f64::from(1 << 20)),
            figure(job.priority, 1.0),
        ]
    };
    lines.extend(braid_text::table([headings].into_iter().chain(status.jobs.iter().map(row)), 1..8));
    lines.push(String::new());
    lines.extend(status.jobs.iter().map(|job| format!("{}: {}", job.name, job.reason)));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
