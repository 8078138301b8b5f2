//! Starts braid and its peers in turn, and saves and reports what they print: `braid evaluate`, and `cargo xtask bench`.
//!
//! It times nothing itself, and links none of braid's transport. `docs/contributing/benchmarks.md` has the method.

mod contender;
mod files;
mod finalists;
pub mod flags;
pub mod job;
pub mod kit;
mod machine;
pub mod plan;
mod report;
mod rounds;
pub mod site;
mod targets;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use braid_process::output_of;
use braid_results::{Absence, FORMAT, Run, VERSION};

use crate::flags::{Contender, Flags};
use crate::kit::Kit;
pub use crate::rounds::Contest;

/// In the error of every contender whose data fails its check.
const WRONG_DATA: &str = "arrived wrong";

/// Of an evaluation's ten minutes, what the rounds may take.
const EVALUATION_TIME: Duration = Duration::from_secs(8 * 60);
/// What an evaluation leaves out: programs that only a checkout has, and floods that would harm a shared network.
const LAB_ONLY: [Contender; 4] = [Contender::Mpi, Contender::Memcpy, Contender::RawXdp, Contender::RawUdp];

/// Compares on the listed hosts, with nothing but the program `braid`.
pub fn evaluate(flags: &Flags, braid: &Path) -> Result<()> {
    ensure!(
        flags.has_hosts() || flags.report.is_some(),
        "name two hosts or more, with --hosts node1,node2 or --hostfile FILE"
    );
    let unknown = flags.only.iter().find(|contender| LAB_ONLY.contains(contender));
    unknown
        .map_or(Ok(()), |&it| Err(anyhow!("{} runs only from a checkout, by `cargo xtask bench`", flags::name(it))))?;
    // In a virtual environment, the interpreter that has braid's wheel lies beside the command.
    let beside = Some(braid.with_file_name("python3")).filter(|python| python.exists());
    let flags =
        &Flags { python: flags.python.clone().or(beside.map(|it| it.to_string_lossy().into())), ..flags.clone() };
    compare(
        flags,
        |started| format!("braid-report-{started}").into(),
        || Kit::new(flags, braid),
        |contest| {
            (contest.time_allowed, contest.left_out) = (Some(EVALUATION_TIME), &LAB_ONLY);
            contest.hold_on_hosts()
        },
    )
}

/// Runs `measure`, and saves and reports what it found; or with `--report`, reports on a saved run. `default_out` is given
/// the time of the start.
pub fn compare(
    flags: &Flags,
    default_out: impl FnOnce(&str) -> PathBuf,
    assemble: impl FnOnce() -> Result<Kit>,
    measure: impl FnOnce(&mut Contest) -> Result<()>,
) -> Result<()> {
    let outcome = match &flags.report {
        Some(saved) => report_again(saved, flags.out.as_deref()),
        None => run(flags, default_out, assemble, measure),
    };
    // It may quote what a host printed.
    outcome.map_err(|error| anyhow!(braid_text::printable(&format!("{error:#}"))))
}

fn report_again(saved: &Path, out: Option<&Path>) -> Result<()> {
    let run = braid_results::read_text(saved).and_then(|text| braid_results::parse_run(&text));
    let run = run.with_context(|| format!("cannot read {}", saved.display()))?;
    files::publish(&run, out.or(saved.parent()).unwrap_or(Path::new(".")))
}

fn run(
    flags: &Flags,
    default_out: impl FnOnce(&str) -> PathBuf,
    assemble: impl FnOnce() -> Result<Kit>,
    measure: impl FnOnce(&mut Contest) -> Result<()>,
) -> Result<()> {
    job::catch_signals()?;
    let started = output_of(Command::new("date").args(["-u", "+%Y-%m-%dT%H:%M:%SZ"]), "")?.trim().to_owned();
    let out = flags.out.clone().unwrap_or_else(|| default_out(&started.replace(':', "")));
    ensure!(!out.join("results.json").exists(), "{} has results already; choose another --out", out.display());
    files::make_directory(&out)?;
    let (kit, clock) = (assemble()?, Instant::now());
    let arguments = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let mut run = Run { format: FORMAT.into(), version: VERSION, started, arguments, ..Run::default() };

    // It adds to `run` as it goes, so that an interruption loses nothing.
    let outcome = measure(&mut Contest::new(flags, &kit, &mut run));
    (run.seconds, run.complete) = (clock.elapsed().as_secs_f64(), outcome.is_ok());
    let is_empty = run.series.is_empty() && run.protocol.is_empty();
    if is_empty && run.absences.is_empty() {
        // Only the directory that was made for it, and only while empty.
        flags.out.is_none().then(|| std::fs::remove_dir(&out));
        return outcome.and(Err(anyhow!("these flags leave nothing to run; see --ops and --only")));
    }
    let path = files::write(&out, "results.json", &serde_json::to_string_pretty(&run)?)?;
    files::publish(&run, &out)?;
    eprintln!("Saved {}", path.display());
    outcome?;
    ensure!(!is_empty, "nothing was measured; the reasons are above");
    let is_fatal = |absence: &&Absence| {
        absence.failed && (absence.contender.starts_with("braid") || absence.reason.contains(WRONG_DATA))
    };
    let fatal = run.absences.iter().filter(is_fatal).count();
    ensure!(fatal == 0, "braid failed, or data arrived wrong, in {fatal} of the jobs above");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_peer_reports_wrong_data_in_the_words_that_fail_the_run() {
        for program in ["mpi/peer.c", "src/memcpy.rs", "tcp/src/lib.rs", "torch/collectives.py"] {
            let source =
                std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(program)).unwrap();
            assert!(source.contains(WRONG_DATA), "{program}");
        }
    }
}
