//! `cargo xtask test`: builds every test as the user, runs those that need root through sudo, and names the skipped.
//!
//! A test that needs more than a compiler is marked `#[ignore = "needs ..."]`, so a plain `cargo test` shows it as ignored.
//! This runs each one whose need is met.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, Output};
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, statfs};
use xtask::cargo::{self, Programs};
use xtask::process::{find_program, output_of};

use crate::packages;
use crate::privilege::{Privilege, become_command};

/// The packages with tests that make namespaces or load XDP programs.
const NEED_ROOT: [&str; 7] =
    ["braid", "braid-harness", "braid-link", "braid-peers", "braid-shm", "braid-tests", "xtask"];

/// `cargo xtask gpu` runs the tests of the first, and the RDMA test runs those of the second in its guest.
const HARDWARE: [&str; 2] = ["a GPU", "an RDMA device"];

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
    let (braid, direct) = (programs.path("braid")?, programs.test("direct")?);
    // Not `current_exe`, which the build has just replaced. A JSON array of strings is also a TOML one.
    let runner =
        format!("target.'cfg(all())'.runner = {}", serde_json::to_string(&(programs.path("xtask")?, "test-runner"))?);
    let cargo = |options: &[&str]| {
        let mut cargo = cargo::command();
        cargo.env("BRAID_TEST_PROGRAM", braid).env("BRAID_TEST_DIRECT", direct);
        cargo.args(["test", "--no-fail-fast"]).args(targets).args(options).arg("--");
        cargo
    };
    let only_tests: &[&str] = if targets.contains(&"--test") { &[] } else { &["--tests"] };
    let listed = output_of(cargo(only_tests).args(["--list", "--ignored"]).args(filters), "")?;
    let names: Vec<_> = listed.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    // Only a run says why a test is ignored. The empty name keeps it from running all.
    let ignored = output_of(cargo(only_tests).args(["--exact", ""]).args(names), "")?;
    let unmet: Vec<_> =
        ignored.lines().filter_map(parse_ignored).filter(|(_, need)| !is_met(need, privilege)).collect();

    let mut tests = cargo(&if privilege == Privilege::Sudo { vec!["--config", &runner] } else { Vec::new() });
    tests.arg("--include-ignored").args(filters).args(unmet.iter().flat_map(|(name, _)| ["--skip", name]));
    let status = tests.status().context("cannot run cargo")?;
    unmet.iter().for_each(|(name, need)| println!("test {name} ... ignored, needs {need}"));
    let is_ci = env::var("CI").is_ok_and(|ci| ci == "true");
    ensure!(
        !is_ci || unmet.iter().all(|(_, need)| HARDWARE.contains(need)),
        "in CI only missing hardware may skip a test"
    );
    ensure!(status.success(), FAILED);
    Ok(())
}

/// A test's name, and what follows "needs" in its `#[ignore]`.
fn parse_ignored(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix("test ")?.split_once(" ... ignored, needs ")
}

/// With root, the packages that tests need have been installed.
fn is_met(need: &str, privilege: Privilege) -> bool {
    let has_root = privilege != Privilege::Unavailable;
    match need {
        "root and sshd" => has_root && find_program("sshd").is_some(),
        "root, and QEMU on x86-64" => has_root && cfg!(target_arch = "x86_64"),
        "root and Linux 6.6" => has_root && kernel_version() >= vec![6, 6],
        "TMPDIR on ext4 or XFS" => {
            statfs(&env::temp_dir()).is_ok_and(|it| [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC].contains(&it.filesystem_type()))
        }
        _ => has_root && !HARDWARE.contains(&need),
    }
}

fn kernel_version() -> Vec<u32> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|number| number.trim().parse().ok()).collect()
}

/// Cargo calls this in place of each test binary.
pub fn run_one_binary(command: &[OsString]) -> Result<()> {
    let needs_root = env::var("CARGO_PKG_NAME").is_ok_and(|package| NEED_ROOT.contains(&package.as_str()));
    let privilege = if needs_root { Privilege::Sudo } else { Privilege::Unavailable };
    become_command(privilege.command(&command[0]).args(&command[1..]))
}
