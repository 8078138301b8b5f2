//! `cargo xtask guard`.

use std::process::Command;

use anyhow::Result;
use xtask::cargo;

use crate::packages::{self, Package, Provides};
use crate::privilege::become_command;

pub fn run() -> Result<()> {
    packages::ensure_installed(&[Package("valgrind", Provides::Program("valgrind"))])?;
    let programs = cargo::build(&["--profile=dist", "--package", "braid-protocol-bench"])?;
    become_command(&mut Command::new(programs.path("braid-guard")?))
}
