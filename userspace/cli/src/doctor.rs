//! `braid doctor`.

use anyhow::{Context, Result};
use braid::{ConfigError, Membership};
use braid_doctor::{Check, Doctor, Report, Status};
use clap::builder::BoolishValueParser;

use crate::settings::Settings;

/// The exit code when the checks ran and one failed. 1 is for checks that could not run, and 2 for the command line.
const UNHEALTHY: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "\
Alone, it reads this host and sends no packet. As the ranks of a job, it also measures between every pair:
  braid launch --hosts node1,node2,node3 doctor

Exit codes: 0 if braid will work, 3 if a check failed, and 1 if the checks could not be made.")]
pub struct Args {
    /// Run the commands that fix this host without interrupting its traffic, after asking
    #[arg(long, env = "BRAID_FIX", value_parser = BoolishValueParser::new())]
    fix: bool,
    /// With --fix, do not ask
    #[arg(short, long, env = "BRAID_YES", value_parser = BoolishValueParser::new())]
    yes: bool,
    /// Report and fix only these checks
    #[arg(long, env = "BRAID_ONLY", value_name = "CHECKS", value_delimiter = ',', ignore_case = true)]
    only: Vec<Check>,
    /// Count a warning as a failure
    #[arg(long, env = "BRAID_STRICT", value_parser = BoolishValueParser::new())]
    strict: bool,
    /// Check only this host, even under a launcher
    #[arg(long, env = "BRAID_LOCAL", value_parser = BoolishValueParser::new())]
    local: bool,
    /// Print one JSON object, in place of the text
    #[arg(long, env = "BRAID_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: &Args) -> Result<()> {
    let print = |report: &Report| {
        let text = if args.json { serde_json::to_string(report)? + "\n" } else { report.to_string() };
        crate::process::print(text).context("cannot write the report")
    };
    let doctor = Doctor { only: &args.only, fix: args.fix, yes: args.yes, print: &print };
    let status = doctor.run(args.settings.config()?, args.membership()?)?;
    if status == Status::Failure || (args.strict && status == Status::Warning) {
        std::process::exit(UNHEALTHY.into());
    }
    Ok(())
}

impl Args {
    /// `None` outside a job.
    fn membership(&self) -> Result<Option<Membership>, ConfigError> {
        match self.settings.keyless_membership() {
            _ if self.local => Ok(None),
            Err(ConfigError::Missing { variable: "BRAID_RANK", .. }) if !self.settings.names_a_job() => Ok(None),
            membership => membership.map(Some),
        }
    }
}
