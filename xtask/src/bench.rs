//! `cargo xtask bench`: builds and installs as the user, then hands over to the harness in `bench/harness`.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid_comparison::flags::Contender;
use xtask::bench_flags::LabFlags;
use xtask::cargo;

use crate::privilege::{Privilege, become_command};
use crate::{packages, python};

pub fn run(flags: &LabFlags) -> Result<()> {
    // The harness only waits for what it measures, so it needs no optimising.
    let harness = cargo::build(&["--package", "braid-harness"])?;
    let added = if flags.common.report.is_some() { Vec::new() } else { prepare(flags)? };
    let mut privilege = Privilege::Unavailable;
    if flags.uses_lab() && flags.common.report.is_none() {
        privilege = Privilege::acquire("build labs of network namespaces and attach XDP programs in them");
        ensure!(privilege != Privilege::Unavailable, "the lab needs root; use sudo, --hosts or --suites protocol");
        packages::ensure_installed(packages::LAB)?;
    }
    become_command(privilege.command(harness.path("braid-harness")?).args(env::args_os().skip(2)).args(added))
}

/// Returns the flags that tell the harness where things are. A peer that cannot be had is the harness's to report.
fn prepare(flags: &LabFlags) -> Result<Vec<OsString>> {
    let warn = |error: anyhow::Error| eprintln!("warning: {error:#}");
    let mut added = Vec::new();
    if flags.programs.is_none() {
        packages::ensure_installed(packages::BUILD)?;
        let mut arguments = vec!["--profile=dist", "--package", "braid-cli", "--package", "braid-peers"];
        if flags.uses_torch() && flags.common.wants(Contender::BraidTorch) {
            arguments.extend(["--package", "braid-python"]);
        }
        let programs = cargo::build(&arguments)?;
        added.extend(["--programs".into(), programs.path("braid")?.parent().context("braid has no directory")?.into()]);
    }
    if flags.common.wants(Contender::Mpi) && (flags.uses_lab() || flags.common.has_hosts()) {
        packages::ensure_installed(packages::MPI).unwrap_or_else(warn);
    }
    if flags.uses_torch() && flags.common.python.is_none() && !flags.common.has_hosts() {
        match python::with_torch() {
            Ok(python) => {
                // Root may not write bytecode among the user's files, and without it every rank would start slowly.
                let _ = Command::new(&python).args(["-c", "import torch.distributed"]).output();
                added.extend(["--python".into(), python.into()]);
            }
            Err(error) => warn(error),
        }
    }
    Ok(added)
}
