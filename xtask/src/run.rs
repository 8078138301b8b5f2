//! `cargo xtask run`: builds as the user, then runs with as much privilege as there is.

use std::env;
use std::ffi::OsString;

use anyhow::Result;
use xtask::cargo::{self, Programs};

use crate::packages;
use crate::privilege::{Privilege, become_command};

/// Arguments with which `braid` touches no network interface.
const UNPRIVILEGED: [&str; 6] = ["sim", "help", "--help", "-h", "--version", "-V"];
/// Jobs for which `auto` may attach the XDP program on any NIC.
const ATTACHING: [&str; 2] = ["bench", "stage"];

fn build(profile: &str) -> Result<Programs> {
    cargo::build(&["--profile", profile, "--package", "braid-cli"])
}

/// Compares braid with kernel TCP.
pub fn comparison() -> Result<()> {
    let programs = build("demo")?;
    let privilege = Privilege::acquire("build a lab of network namespaces and attach XDP programs in it");
    if privilege != Privilege::Unavailable {
        packages::ensure_installed(packages::LAB)?;
    }
    let mut demo = privilege.command(env::current_exe()?);
    become_command(demo.arg("demo").arg(programs.path("braid")?))
}

/// Runs `braid` on this host.
pub fn braid(arguments: &[OsString]) -> Result<()> {
    let programs = build("release")?;
    let needs_root = !UNPRIVILEGED.iter().any(|&harmless| arguments[0] == harmless);
    let privilege = if needs_root { Privilege::acquire("attach braid's XDP program") } else { Privilege::Unavailable };
    if needs_root && privilege == Privilege::Unavailable {
        eprintln!("Running without root, so braid cannot use the XDP link.");
    }
    let braid = programs.path("braid")?;
    if !ATTACHING.iter().any(|&job| arguments[0] == job) || env::var_os("BRAID_ATTACH").is_some() {
        return become_command(privilege.command(braid).args(arguments));
    }
    // By `env`, since sudo keeps only the variables that this process has.
    become_command(privilege.command("env").arg("BRAID_ATTACH=1").arg(braid).args(arguments))
}
