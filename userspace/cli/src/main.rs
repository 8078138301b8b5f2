//! The `braid` command. It owns flags, output and exit codes, and uses only the libraries' public APIs.
//!
//! Results go to stdout, logs to stderr. A failure is one line on stderr: exit code 2 for a command line that does not
//! parse, and 1 for anything else. `doctor` and `launch` also report what they found by their codes.

mod agent;
mod bench;
mod completions;
mod diagnose;
mod doctor;
mod env;

mod launch;
mod memory;
mod process;
mod reference;
mod sched;
mod settings;
mod sim;
mod stage;
mod top;
mod xdp;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A multipath transport for distributed training on ordinary NICs
#[derive(Parser)]
#[command(name = "braid", version, after_help = "BRAID_LOG sets the log level: off, error, warn, info or debug.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time an operation among the ranks of a job, and check its data
    Bench(Box<bench::Args>),
    /// Measure braid on your hosts, on each link beside TCP, Gloo and NCCL, and write a report
    Evaluate(Box<braid_comparison::flags::Flags>),
    /// The TCP that `evaluate` measures against
    #[command(hide = true)]
    TcpPeer(Box<braid_tcp_peer::Args>),
    /// Simulate the protocol on a described network, or test it under random faults
    Sim(sim::Args),
    /// Check this host, or every rank of a job, and say how to fix what is wrong
    Doctor(Box<doctor::Args>),
    /// Start a command on many hosts over SSH, as the ranks of one job
    Launch(Box<launch::Args>),
    /// Share a fabric between jobs: plan, serve or simulate
    Sched(Box<sched::Args>),
    /// Copy a checkpoint or a data set from rank 0 to the other ranks' disks, in the background class
    Stage(Box<stage::Args>),
    /// Watch the peers and paths of the braid processes on this host
    Top(Box<top::Args>),
    /// Read the ranks' flight records and name what held a job up
    Diagnose(Box<diagnose::Args>),
    /// Hand AF_XDP sockets to unprivileged processes
    Agent(Box<agent::Args>),
    /// Attach braid's XDP program to a NIC once, for jobs to use, or detach it
    Xdp(Box<xdp::Args>),
    /// Print the variables that turn on braid's NCCL plugin
    Env(Box<env::Args>),
    /// Print the completion script for a shell
    Completions(Box<completions::Args>),
    /// Print the reference page of flags, variables and counters
    #[command(hide = true)]
    Reference,
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            process::print_error(&describe_usage(&error));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    match start_logging().and_then(|()| run(cli.command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            process::print_error(&describe(&error));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Bench(args) => bench::run(&args),
        Command::Evaluate(flags) => braid_comparison::evaluate(&flags, &std::env::current_exe()?),
        Command::TcpPeer(args) => braid_tcp_peer::run(&args),
        Command::Sim(args) => sim::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Launch(args) => launch::run(&args),
        Command::Sched(args) => sched::run(&args),
        Command::Stage(args) => stage::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Diagnose(args) => diagnose::run(&args),
        Command::Agent(args) => agent::run(&args),
        Command::Xdp(args) => xdp::run(&args),
        Command::Env(args) => env::run(&args),
        Command::Completions(args) => completions::run(&args),
        Command::Reference => Ok(process::print(reference::page(Cli::command()))?),
    }
}

fn start_logging() -> anyhow::Result<()> {
    let asked = std::env::var("BRAID_LOG").ok().filter(|text| !text.is_empty()).unwrap_or("info".into());
    let filter: Targets = asked.parse().context("bad BRAID_LOG; expected a level, such as warn or debug")?;
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_ansi(io::stderr().is_terminal());
    tracing_subscriber::registry().with(filter).with(log.with_target(false).log_internal_errors(false)).init();
    Ok(())
}

/// What is wrong with the command line, without the usage that clap adds.
fn describe_usage(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.split("\n\n").take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    format!("{} (see --help)", cause.collect::<Vec<_>>().join(";").trim_start_matches("error: "))
}

/// The error and its causes, leaving out any cause that is already quoted.
fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}
