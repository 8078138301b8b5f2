//! The comparison behind `cargo xtask bench`: it starts braid and its peers in turn, and saves and reports what they print.
//!
//! It times nothing itself, and links none of braid's transport. `docs/comparison.md` has the method.

mod contender;
mod finalists;
mod job;
mod kit;
mod machine;
mod plan;
mod report;
mod rounds;
mod site;
mod targets;

use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use braid_results::{Absence, FORMAT, Run, VERSION};
use clap::Parser;
use xtask::bench_flags::{Flags, Suite};
use xtask::process::output_of;

use crate::kit::Kit;
use crate::rounds::Contest;
use crate::site::{Hosts, InLab};

/// In the error of every contender whose data fails its check.
const WRONG_DATA: &str = "arrived wrong";

/// Compares braid with its peers. `cargo xtask bench` builds what it needs and starts it.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    let Cli { flags } = Cli::parse();
    let result = match &flags.report {
        Some(saved) => report_again(saved, flags.out.as_deref()),
        None => compare(&flags),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {}", report::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn report_again(saved: &Path, out: Option<&Path>) -> Result<()> {
    let run = braid_results::read_text(saved).and_then(|text| braid_results::parse_run(&text));
    let run = run.with_context(|| format!("cannot read {}", saved.display()))?;
    publish(&run, out.or(saved.parent()).unwrap_or(Path::new(".")))
}

fn compare(flags: &Flags) -> Result<()> {
    job::catch_signals()?;
    let started = output_of(Command::new("date").args(["-u", "+%Y-%m-%dT%H:%M:%SZ"]), "")?.trim().to_owned();
    let out =
        flags.out.clone().unwrap_or_else(|| xtask::cargo::root().join("target/bench").join(started.replace(':', "")));
    ensure!(!out.join("results.json").exists(), "{} has results already; choose another --out", out.display());
    make_directory(&out)?;
    let (kit, clock) = (Kit::assemble(flags)?, Instant::now());
    let arguments = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let mut run = Run { format: FORMAT.into(), version: VERSION, started, arguments, ..Run::default() };

    let outcome = measure(flags, &kit, &mut run);
    (run.seconds, run.complete) = (clock.elapsed().as_secs_f64(), outcome.is_ok());
    let is_empty = run.series.is_empty() && run.protocol.is_empty();
    if is_empty && run.absences.is_empty() {
        return outcome.and(Err(anyhow::anyhow!("these flags leave nothing to run; see --suites, --ops and --only")));
    }
    let path = write(&out, "results.json", &serde_json::to_string_pretty(&run)?)?;
    publish(&run, &out)?;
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

/// Adds to `run` as it goes, so that an interruption loses nothing.
fn measure(flags: &Flags, kit: &Kit, run: &mut Run) -> Result<()> {
    let mut contest = Contest::new(flags, kit, run);
    if flags.has_hosts() {
        let hosts = Hosts::connect(flags, kit)?;
        contest.hold(&hosts, &plan::for_hosts(flags, hosts.count()))?;
    } else if flags.uses_lab() {
        xtask::lab::Lab::check_available()?;
        for (settings, fault, network) in plan::for_lab(flags) {
            contest.hold(&InLab::build(settings, fault, network.facts.pinned, kit)?, &network)?;
        }
    }
    if flags.suites.contains(&Suite::Protocol) && !flags.has_hosts() {
        contest.time_protocol()?;
    }
    Ok(())
}

fn publish(run: &Run, out: &Path) -> Result<()> {
    make_directory(out)?;
    let page = write(out, "report.html", &report::page(run))?;
    if let Some(headline) = report::headline(run) {
        write(out, "headline.svg", &headline)?;
    }
    std::io::Write::write_all(&mut std::io::stdout(), report::text(run).as_bytes())?;
    eprintln!("\nWrote {}", page.display());
    Ok(())
}

fn make_directory(path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.exists() && *it != Path::new("")).collect();
    fs::create_dir_all(path).with_context(|| format!("cannot make {}; choose another --out", path.display()))?;
    missing.into_iter().try_for_each(give_to_user)
}

fn write(directory: &Path, name: &str, text: &str) -> Result<PathBuf> {
    let path = directory.join(name);
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    give_to_user(&path).map(|()| path)
}

/// Under sudo, what is left behind is the user's.
fn give_to_user(path: &Path) -> Result<()> {
    let id = |name| env::var(name).ok()?.parse().ok().filter(|_| nix::unistd::geteuid().is_root());
    chown(path, id("SUDO_UID"), id("SUDO_GID")).with_context(|| format!("cannot give {} to you", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_peer_reports_wrong_data_in_the_words_that_fail_the_run() {
        for program in ["mpi/peer.c", "src/memcpy.rs", "src/tcp/mod.rs", "torch/collectives.py"] {
            let source = fs::read_to_string(xtask::cargo::root().join("bench").join(program)).unwrap();
            assert!(source.contains(WRONG_DATA), "{program}");
        }
    }
}
