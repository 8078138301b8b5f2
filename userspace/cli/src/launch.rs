//! `braid launch`.

use anyhow::{Context, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Each rank gets BRAID_RANK, BRAID_WORLD and BRAID_MASTER, torchrun's variables, and every other BRAID_* of this shell.
Each launch has a fresh key, so no other process can join it.
The exit code is that of the first rank to fail, or 255 if a host could not be reached.

Examples:
  braid launch --hosts node1,node2 bench allreduce
  braid launch --hostfile hosts -x 'NCCL_*' -- python train.py")]
pub struct Args {
    /// Print where each rank would run, and start nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: braid_launch::Options,
}

pub fn run(args: &Args) -> Result<()> {
    if args.dry_run {
        let lines =
            (0..).zip(braid_launch::hosts(&args.options)?).map(|(rank, host)| format!("rank {rank} on {host}\n"));
        return crate::process::print(lines.collect::<String>()).context("cannot write the ranks");
    }
    let Some(failure) = braid_launch::launch(&args.options)? else { return Ok(()) };
    crate::process::print_error(&failure.cause);
    std::process::exit(failure.code.into())
}
