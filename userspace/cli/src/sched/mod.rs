//! `braid sched`: scheduling between jobs.

mod output;
mod plan;
mod serve;
mod simulate;
mod status;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give each job of a described cluster its paths and its class, and predict the gain
    Plan(plan::Args),
    /// Schedule the running jobs that name this address in BRAID_SCHEDULER
    Serve(serve::Args),
    /// Show the present plan of a running scheduler
    Status(status::Args),
    /// Replay a trace of jobs under each scheduler, and compare them
    Simulate(simulate::Args),
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if matches!(args.command, Command::Plan(_) | Command::Simulate(_)) {
        crate::memory::limit_simulation("give a part of the cluster or of the trace, or more memory")?;
    }
    match &args.command {
        Command::Plan(args) => plan::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Simulate(args) => simulate::run(args),
    }
}
