//! Reads the ranks' flight records and names what held a job up.
//!
//! No check compares one host's clock with another's. Ranks are compared by sequence numbers, and by durations that
//! each measured on its own.

mod align;
mod chance;
mod finding;
#[cfg(test)]
mod fixture;
mod load;
mod paths;
mod report;
mod run;
mod silence;
mod slow;
mod stuck;
mod tuning;

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use braid_text::printable;
use clap::builder::BoolishValueParser;

use self::finding::Finding;
use self::load::Gathered;
pub use self::report::Report;
use self::run::Run;

#[derive(clap::Args)]
pub struct Options {
    /// Records, or directories of them [default: BRAID_RECORD_DIR or the default directory, and --live]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Ask the processes that are running on this host
    #[arg(long, env = "BRAID_DIAGNOSE_LIVE", value_parser = BoolishValueParser::new())]
    live: bool,
    /// Ask only these processes
    #[arg(long, env = "BRAID_PID", value_name = "LIST", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Also write the running processes' records into this directory
    #[arg(long, env = "BRAID_DIAGNOSE_SAVE", value_name = "DIR")]
    save: Option<PathBuf>,
    /// The run to examine, by the start of its id [default: the newest]
    #[arg(long, env = "BRAID_DIAGNOSE_RUN", value_name = "ID")]
    run: Option<String>,
    /// Also merge the run's records into one trace for Perfetto
    #[arg(long, env = "BRAID_DIAGNOSE_TRACE", value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub fn diagnose(options: &Options) -> Result<Report> {
    let Gathered { records, mut notes } = gather(options)?;
    let mut runs = run::separate(records);
    if runs.is_empty() {
        notes.push("Give the directory of the records, or run the job with BRAID_RECORD_DIR set.".into());
        bail!("no flight record found. {}", printable(&notes.join(" ")));
    }
    // An earlier group can be examined alone.
    let is_wanted = |group: &mut Run| options.run.as_ref().is_some_and(|wanted| group.id.starts_with(wanted));
    let alone: Vec<_> = runs.iter_mut().flat_map(|run| run.earlier.extract_if(.., is_wanted)).collect();
    runs.extend(alone);
    let run = runs.remove(choose(&runs, options.run.as_deref())?);
    if let Some(path) = &options.trace {
        write_trace(&run, path, &mut notes).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let findings = examine(&run, &mut notes);
    Ok(Report::new(&run, &runs, findings, notes))
}

fn gather(options: &Options) -> Result<Gathered> {
    let mut gathered = Gathered::default();
    let asks = options.live || !options.pid.is_empty() || options.save.is_some();
    if asks || options.paths.is_empty() {
        gathered.ask(&options.pid, options.save.as_deref())?;
    }
    if !asks && options.paths.is_empty() {
        gathered.read_usual_directory();
    }
    options.paths.iter().try_for_each(|path| gathered.read(path))?;
    Ok(gathered)
}

fn choose(runs: &[Run], wanted: Option<&str>) -> Result<usize> {
    let Some(wanted) = wanted else { return Ok(0) };
    match (0..runs.len()).filter(|&at| runs[at].id.starts_with(wanted)).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => {
            let ids: Vec<_> = runs.iter().take(report::LISTED).map(|run| printable(&run.id)).collect();
            bail!("--run {wanted} does not pick out one run; the newest are {}", ids.join(", "))
        }
    }
}

fn write_trace(run: &Run, path: &Path, notes: &mut Vec<String>) -> io::Result<()> {
    // It holds what the records do, so it is as private, even in place of an older file.
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    if file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o077 != 0) {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    let mut file = BufWriter::new(file);
    braid_observe::write_trace(&mut file, run.records.iter().zip(align::offsets(run, notes)))?;
    file.flush()
}

/// A rank that is gone also leaves the others stuck and failed, so only the deepest of these is told.
fn stoppages(group: &Run) -> Vec<Finding> {
    let checks = [silence::never_joined, silence::silent, stuck::examine, silence::failures];
    checks.iter().map(|check| check(group)).find(|found| !found.is_empty()).unwrap_or_default()
}

/// What stopped the job comes first, then what ended its earlier groups, and then what slowed it.
fn examine(run: &Run, notes: &mut Vec<String>) -> Vec<Finding> {
    let mut findings = stoppages(run);
    let has_stopped = !findings.is_empty();
    let mut earlier: Vec<_> = run.earlier.iter().flat_map(stoppages).collect();
    earlier.extend(silence::restarts(run).filter(|_| earlier.is_empty()));
    earlier.retain(|old| findings.iter().all(|new| new.summary != old.summary));
    earlier.iter_mut().for_each(|old| old.summary.insert_str(0, "before the last group formed, "));
    let mut slowness = slow::examine(run);
    // The pause of a rank that was given up for dead is not a second fault.
    slowness
        .retain(|slow| !findings.iter().any(|stoppage| slow.ranks.iter().all(|rank| stoppage.ranks.contains(rank))));
    findings.extend(earlier.into_iter().chain(slowness));
    findings.extend(paths::examine(run));
    if findings.is_empty() {
        findings.extend(paths::even_loss(run, notes));
    }
    if !has_stopped && !slow::can_compare(run) {
        notes.push("No two records share a collective, so a rank that is only late would not show.".into());
    }
    findings
}

#[cfg(test)]
mod tests;
