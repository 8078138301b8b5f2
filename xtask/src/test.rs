//! `cargo xtask test`: builds every test as the user, runs those that need root through sudo, and names the skipped.

use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Output};
use std::thread;

use anyhow::{Context, Result, ensure};
use xtask::cargo::{self, Programs};

use crate::packages;
use crate::privilege::{Privilege, become_command};

/// The packages with tests that make namespaces or load XDP programs.
const NEED_ROOT: [&str; 7] =
    ["braid", "braid-harness", "braid-link", "braid-peers", "braid-shm", "braid-tests", "xtask"];

const FAILED: &str = "some tests failed; their output is above";

/// The one test that `--rdma` runs.
const RDMA_TEST: &str = "rdma_carries_every_workload_and_survives_every_fault";

/// Every test. Those in the lab mostly wait for its slow links, so the RDMA and Python suites run beside them.
/// Those two take turns, since each keeps a core busy.
pub fn all(filters: &[String]) -> Result<()> {
    let (programs, privilege) = prepare()?;
    let suite = |flag: &str| {
        let mut suite = Command::new(programs.path("xtask")?);
        suite.args(["test", flag]).args(filters).output().with_context(|| format!("cannot run the tests of {flag}"))
    };
    thread::scope(|scope| {
        let beside = scope.spawn(|| ["--rdma", "--python"].map(suite));
        let arguments = [filters, &["--skip".into(), RDMA_TEST.into()]].concat();
        let mut outcome = run(&programs, privilege, &["--workspace"], &arguments);
        eprintln!("Waiting for the Python and RDMA tests.");
        for suite in beside.join().expect("running a command does not panic") {
            let Output { status, stdout, stderr } = suite?;
            io::stdout().write_all(&[stdout, stderr].concat())?;
            outcome = outcome.and_then(|()| status.success().then_some(()).context(FAILED));
        }
        outcome
    })
}

/// The tests of the RDMA link alone.
pub fn rdma(filters: &[String]) -> Result<()> {
    let (programs, privilege) = prepare()?;
    run(&programs, privilege, &["--workspace", "--test", "rdma"], filters)
}

fn prepare() -> Result<(Programs, Privilege)> {
    packages::ensure_installed(packages::BUILD)?;
    let programs = cargo::build(&["--workspace", "--lib", "--bins", "--tests"])?;
    let privilege = Privilege::acquire("run the tests that need network namespaces and XDP");
    if privilege != Privilege::Unavailable {
        packages::ensure_installed(&[packages::LAB, packages::TESTS, packages::GUEST].concat())?;
    }
    Ok((programs, privilege))
}

fn run(programs: &Programs, privilege: Privilege, targets: &[&str], filters: &[String]) -> Result<()> {
    let mut cargo = cargo::command();
    cargo.args(["test", "--no-fail-fast"]).args(targets);
    cargo.env("BRAID_TEST_PROGRAM", programs.path("braid")?).env("BRAID_TEST_DIRECT", programs.test("direct")?);
    if privilege == Privilege::Sudo {
        // Not `current_exe`, which the build has just replaced. A JSON array of strings is also a TOML one.
        let runner = serde_json::to_string(&(programs.path("xtask")?, "test-runner"))?;
        cargo.args(["--config", &format!("target.'cfg(all())'.runner = {runner}")]);
    }
    // A test that cannot run says so and passes, and the harness hides what passing tests say unless asked.
    cargo.args(["--", "--show-output"]).args(filters);
    let (passed, skipped) = follow(cargo)?;

    let mut out = io::stdout();
    if skipped.is_empty() {
        writeln!(out, "No test was skipped.")?;
    } else {
        writeln!(out, "Skipped ({}):\n  {}", skipped.len(), skipped.join("\n  "))?;
    }
    ensure!(passed, FAILED);
    Ok(())
}

/// Cargo calls this in place of each test binary.
pub fn run_one_binary(command: &[OsString]) -> Result<()> {
    let needs_root = env::var("CARGO_PKG_NAME").is_ok_and(|package| NEED_ROOT.contains(&package.as_str()));
    let privilege = if needs_root { Privilege::Sudo } else { Privilege::Unavailable };
    become_command(privilege.command(&command[0]).args(&command[1..]))
}

/// Relays cargo's output. Returns whether it succeeded, and the tests that it skipped.
fn follow(mut cargo: Command) -> Result<(bool, Vec<String>)> {
    let (reader, writer) = io::pipe()?;
    let mut child = cargo.stdout(writer.try_clone()?).stderr(writer).spawn().context("cannot run cargo")?;
    // The command still holds the pipe's writing end.
    drop(cargo);
    let mut transcript = Transcript::default();
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if transcript.read(&line) {
            writeln!(io::stdout(), "{line}")?;
        }
    }
    Ok((child.wait()?.success(), transcript.skipped))
}

/// Picks the skipped tests out of the harness's output.
#[derive(Default)]
struct Transcript {
    in_successes: bool,
    /// The passing test whose output is going by.
    speaker: Option<String>,
    skipped: Vec<String>,
}

impl Transcript {
    /// Returns whether the line is worth showing.
    fn read(&mut self, line: &str) -> bool {
        let line = line.trim_end();
        if line == "successes:" {
            self.in_successes = true;
        } else if line == "failures:" || line.starts_with("test result:") {
            (self.in_successes, self.speaker) = (false, None);
        } else if let Some(test) = line.strip_prefix("---- ").and_then(|rest| rest.strip_suffix(" stdout ----")) {
            self.speaker = Some(test.to_owned());
        } else if let Some((test, why)) = line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... ignored")) {
            self.skipped.push(format!("{test}: ignored{why}"));
        } else if let Some(notice) = skip_notice(line) {
            let unnamed = self.speaker.as_ref().filter(|&test| !notice.contains(test));
            self.skipped.push(unnamed.map_or_else(|| notice.to_owned(), |test| format!("{test}: {notice}")));
        }
        !self.in_successes
    }
}

/// What follows "skipped" or "skipping" at the start of a line, or of a test's result.
fn skip_notice(line: &str) -> Option<&str> {
    let said = line.rsplit(" ... ").next()?;
    let (word, rest) = said.split_once([' ', ':'])?;
    ["skipped", "skipping", "skip"].iter().any(|known| word.eq_ignore_ascii_case(known)).then(|| rest.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipped_tests_are_named_and_failures_stay_visible() {
        let output = "test slow ... ignored, takes an hour\n\
                      test skipped_frames_are_counted ... ok\n\
                      successes:\n\
                      ---- attaches stdout ----\n\
                      skipped: needs root\n\
                      ---- detaches stdout ----\n\
                      skipped detaches: needs root\n\
                      failures:\n\
                      ---- breaks stdout ----\n\
                      assertion failed";
        let mut transcript = Transcript::default();
        let shown: Vec<&str> = output.lines().filter(|line| transcript.read(line)).collect();
        assert_eq!(
            transcript.skipped,
            ["slow: ignored, takes an hour", "attaches: needs root", "detaches: needs root"]
        );
        assert_eq!(shown[2..], ["failures:", "---- breaks stdout ----", "assertion failed"]);
    }
}
