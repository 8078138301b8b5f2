//! The diagnosis, as JSON and as text.

use std::time::{SystemTime, UNIX_EPOCH};

use braid_observe::status::VERSION;
use braid_text::printable;
use braid_text::show::ranks;
use serde::Serialize;

use super::finding::{Cause, Finding};
use super::run::Run;
use braid_text::show::count;

/// Of the findings, the notes and the other runs, the text gives this many each.
pub const LISTED: usize = 8;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    /// The first finding's.
    cause: Cause,
    run: Summary,
    findings: Vec<Finding>,
    notes: Vec<String>,
    other_runs: Vec<Summary>,
}

#[derive(Serialize)]
struct Summary {
    id: String,
    program: String,
    world: Option<usize>,
    records: usize,
    ranks: Vec<usize>,
    written_unix_s: u64,
    /// The ids of the groups that the job had before.
    earlier: Vec<String>,
}

impl Summary {
    fn of(run: &Run) -> Self {
        Self {
            id: run.id.clone(),
            program: run.records[0].status.endpoint.program.clone(),
            world: run.world(),
            records: run.records.len(),
            ranks: run.ranks().collect(),
            earlier: run.earlier.iter().map(|group| group.id.clone()).collect(),
            written_unix_s: run.written_unix_us() / 1_000_000,
        }
    }

    fn text(&self) -> String {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let age = match now.saturating_sub(self.written_unix_s) {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds / 60),
            seconds => format!("{} h", seconds / 3600),
        };
        let whose = match self.world {
            Some(world) => format!("{} of {world}", ranks(self.ranks.iter().copied())),
            None => count(self.records, "endpoint"),
        };
        let earlier = if self.earlier.is_empty() {
            String::new()
        } else {
            format!(", after {}", count(self.earlier.len(), "earlier group"))
        };
        format!("{} ({}), {whose}, recorded {age} ago{earlier}", self.id, self.program)
    }
}

/// The first few of `items`, and a line for the rest.
fn abridged<T>(items: &[T], lines: impl Fn(&T) -> Vec<String>) -> Vec<String> {
    let more = (items.len() > LISTED).then(|| format!("... and {} more; --json has all", items.len() - LISTED));
    items.iter().take(LISTED).flat_map(lines).chain(more).collect()
}

impl Report {
    pub fn new(run: &Run, others: &[Run], findings: Vec<Finding>, mut notes: Vec<String>) -> Self {
        let unseen: Vec<_> = run.ranks_without_record();
        if unseen.iter().any(|rank| !findings.iter().any(|finding| finding.ranks.contains(rank))) {
            notes.insert(0, format!("There is no record of {}; add those of the other hosts.", ranks(unseen)));
        }
        let cause = findings.first().map_or(Cause::Healthy, |finding| finding.cause);
        let other_runs = others.iter().map(Summary::of).collect();
        Self { version: VERSION, cause, run: Summary::of(run), findings, notes, other_runs }
    }

    /// Nothing that a record holds can move the cursor.
    pub fn text(&self) -> String {
        let mut lines = vec![format!("Run {}", self.run.text())];
        if self.findings.is_empty() {
            lines.extend([String::new(), format!("{}: these records show no bad rank or path", self.cause.title())]);
        }
        lines.extend(abridged(&self.findings, |finding| {
            let head = [String::new(), format!("{}: {}", finding.cause.title(), finding.summary)];
            let evidence = finding.evidence.iter().map(|line| format!("  - {line}"));
            head.into_iter().chain(evidence).chain([format!("  Next: {}", finding.next)]).collect()
        }));
        lines.extend((!self.notes.is_empty() || !self.other_runs.is_empty()).then(String::new));
        lines.extend(abridged(&self.notes, |note| vec![note.clone()]));
        lines.extend(abridged(&self.other_runs, |run| vec![format!("Another run: --run {}", run.text())]));
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }
}
