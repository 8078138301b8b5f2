//! `braid diagnose`.

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;

#[derive(clap::Args)]
#[command(
    after_help = "A rank writes its record when it fails, and with BRAID_RECORD_DIR also when it stalls or exits.\n\
                        The exit status is 0 whatever is found."
)]
pub struct Args {
    #[command(flatten)]
    options: braid_diagnose::Options,
    /// Print one JSON object in place of the text
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let report = braid_diagnose::diagnose(&args.options)?;
    let text = if args.json { serde_json::to_string(&report)? } else { report.text() };
    crate::process::print(text + "\n").context("cannot write the diagnosis")
}
