//! A run as text, as a page, and as the README's plot. All three come from the saved samples alone.

mod figures;
mod page;
mod plot;
mod tables;

use braid_results::{Absence, Machine, Run};
use braid_text::printable;

pub use self::figures::headline;
pub use self::page::page;
use self::tables::Table;

/// Safe between tags and in a quoted attribute.
fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn describe_absence(Absence { contender, place, reason, failed }: &Absence) -> String {
    let place = if place.is_empty() { String::new() } else { format!(" ({place})") };
    format!("{contender}{place}{}: {reason}", if *failed { " FAILED" } else { "" })
}

fn describe_machine(Machine { cpu, cores, memory_gib, kernel, system, nics, gpus }: &Machine) -> String {
    let nics: String = nics.iter().map(|nic| format!("; NIC {nic}")).collect();
    format!("{cores} cores of {cpu}, {memory_gib} GiB, {gpus} GPUs; {system}, Linux {kernel}{nics}")
}

/// When, where and with what it ran.
fn circumstances(run: &Run) -> Vec<String> {
    let ending = if run.complete { "" } else { ", and was CUT SHORT" };
    let mut lines = vec![format!("Started {}; took {:.0} s{ending}.", run.started, run.seconds)];
    lines.extend(run.machines.iter().map(describe_machine));
    lines.extend((!run.versions.is_empty()).then(|| run.versions.values().cloned().collect::<Vec<_>>().join(", ")));
    lines
}

pub fn text(run: &Run) -> String {
    let lines = |lines: Vec<String>| lines.iter().map(|line| printable(line) + "\n").collect::<String>();
    let table = |table: &Table| {
        format!("\n== {}\n{}", printable(&table.title), lines(braid_text::table(&table.rows, table.numbers.clone())))
    };
    let mut text = lines(circumstances(run));
    text.extend(tables::results(run).iter().map(table));
    if !run.absences.is_empty() {
        text += &format!("\n== Not measured\n{}", lines(run.absences.iter().map(describe_absence).collect()));
    }
    text.extend(tables::targets(run).iter().chain(&tables::verdict(run)).map(table));
    text
}
