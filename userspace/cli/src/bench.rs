//! `braid bench`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueHint;

use crate::settings::Settings;

#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true,
    after_help = "With BRAID_KEY set, only ranks that know the same key can join."
)]
pub struct Args {
    #[command(subcommand)]
    task: Option<Task>,
    #[command(flatten)]
    options: braid_bench::Options,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Show two saved runs side by side
    Compare {
        /// The results of `cargo xtask bench`, or the lines of `braid bench --json`
        #[arg(value_hint = ValueHint::FilePath)]
        a: PathBuf,
        /// The run to compare with it
        #[arg(value_hint = ValueHint::FilePath)]
        b: PathBuf,
    },
}

pub fn run(args: &Args) -> Result<()> {
    match &args.task {
        Some(Task::Compare { a, b }) => {
            crate::process::print(braid_bench::compare(a, b)?).context("cannot write the comparison")
        }
        None => braid_bench::run(&args.options, &args.settings.config()?, &args.settings.keyless_membership()?),
    }
}
