//! The comparison behind `cargo xtask bench`: in the lab, or on a host list, and with every peer.

mod kit;
mod lab;
mod networks;

use std::process::ExitCode;

use anyhow::Result;
use braid_comparison::Contest;
use clap::Parser;
use xtask::bench_flags::{LabFlags, Suite};

use crate::lab::InLab;

/// Compares braid with its peers. `cargo xtask bench` builds what it needs and starts it.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: LabFlags,
}

fn main() -> ExitCode {
    let flags = &Cli::parse().flags;
    let out = |started: &str| xtask::cargo::root().join("target/bench").join(started);
    match braid_comparison::compare(&flags.common, out, || kit::assemble(flags), |contest| measure(flags, contest)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn measure(flags: &LabFlags, contest: &mut Contest) -> Result<()> {
    if flags.common.has_hosts() {
        return contest.hold_on_hosts();
    }
    if flags.uses_lab() {
        xtask::lab::Lab::check_available()?;
        for (settings, fault, network) in networks::all(flags) {
            contest.hold(&InLab::build(settings, fault, network.facts.pinned, contest.kit)?, &network)?;
        }
    }
    if flags.suites.contains(&Suite::Protocol) { contest.time_protocol() } else { Ok(()) }
}
