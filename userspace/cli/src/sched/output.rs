//! What the scheduling subcommands print alike.

use anyhow::Context;
use braid_sched::Origin;
use braid_text::printable;
use serde::Serialize;

use crate::process;
use braid_text::show::count;

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    simulated: bool,
    seed: u64,
    levels: u8,
    #[serde(flatten)]
    report: T,
}

pub fn print_json(report: impl Serialize, seed: u64, levels: u8) -> anyhow::Result<()> {
    write(serde_json::to_string(&Versioned { version: 1, simulated: true, seed, levels, report })? + "\n")
}

/// Names in the lines come from files, so they are made safe for a terminal.
pub fn print(lines: &[String]) -> anyhow::Result<()> {
    write(lines.iter().map(|line| printable(line.trim_end()) + "\n").collect())
}

fn write(text: String) -> anyhow::Result<()> {
    process::print(text).context("cannot write the results")
}

/// What the figures rest on.
pub fn origin(origin: &Origin) -> Vec<String> {
    let (jobs, hosts, gpus) = (count(origin.jobs, "job"), count(origin.hosts, "host"), count(origin.gpus, "GPU"));
    let kind = if origin.generated { "Generated trace" } else { "Trace" };
    let mut lines = vec![format!("{kind}: {jobs} on {hosts} with {gpus}")];
    if origin.assumed_jobs > 0 {
        let jobs = count(origin.assumed_jobs, "job");
        lines.push(format!("Assumed: the computation and traffic of {jobs}, by model and size"));
    }
    lines.extend(origin.notes.iter().map(|note| format!("Note: {note}")));
    lines
}

/// The first column and the last hold names, and the rest figures.
pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    braid_text::table(std::iter::once(headings.map(String::from)).chain(rows), 1..N - 1)
}
