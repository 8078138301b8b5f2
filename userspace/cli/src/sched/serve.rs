//! `braid sched serve`: the live scheduler.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use braid_sched_server::Sessions;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::{process, settings};

#[derive(clap::Args)]
#[command(after_help = "\
Only jobs and operators with the same key are heard: BRAID_KEY, or else ~/.config/braid/key, which is made on first use.")]
pub struct Args {
    /// Where to listen, over TCP
    #[arg(long, env = "BRAID_SCHED_LISTEN", value_name = "IP:PORT", default_value = "0.0.0.0:29700")]
    listen: SocketAddr,
    /// Give classes only, and leave every job on all its paths
    #[arg(long, env = "BRAID_SCHED_CLASSES_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    classes_only: bool,
    /// Use no key, so that whoever reaches the port can sway the plan [env: BRAID_OPEN]
    #[arg(long)]
    open: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let keyring = settings::keyring(args.open)?;
    // Each endpoint takes a descriptor.
    process::raise_limit_on_open_files()?;
    // As a container's first process, it would otherwise ignore them.
    let stop = process::flag_set_by(&[SIGINT, SIGTERM]).context("cannot handle signals")?;
    let sessions = Sessions::listen(args.listen, keyring.keys()).map_err(|cause| {
        anyhow!("cannot listen on {}: {cause}; give --listen an address of this host and a free port", args.listen)
    })?;
    tracing::info!("listening at {}", sessions.address()?);
    if keyring.keys().is_empty() {
        tracing::warn!("BRAID_OPEN is set, so anyone who reaches this port can sway the plan");
    }
    braid_sched_server::serve(sessions, args.classes_only, &stop)?;
    tracing::info!("stopping; the jobs run on");
    Ok(())
}
