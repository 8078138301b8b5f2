//! `braid doctor`: check a host, or every rank of a job, and say how to fix what is wrong.
//!
//! `gather` reads the host into `Facts`, and `checks` judges those with no I/O, so that any host can be described in a
//! test. `job` measures between ranks.

mod checks;
mod facts;
mod finding;
mod fix;
mod gather;
mod job;
mod report;

use anyhow::{Context, Result};
use braid::{ConfigError, Membership};
use clap::builder::BoolishValueParser;

use self::facts::Facts;
use self::finding::{Check, Finding, Status};
use self::report::{HostReport, Report};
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
    let mut config = args.settings.config()?;
    let membership = args.membership()?;
    let master = membership.as_ref().map(|membership| membership.master.ip());
    config.route_to = master.filter(|master| !master.is_unspecified());
    let status = match membership.filter(|membership| membership.world > 1 && !args.fix) {
        Some(membership) => job::run(args, &membership, &config)?,
        None => {
            let mut host = args.examine(&gather::facts(&config));
            if args.fix && fix::apply(&host.findings, args.yes)? {
                host = args.examine(&gather::facts(&config));
            }
            args.publish(Report::of_one(host))?
        }
    };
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

    fn examine(&self, by_nic: &[Facts]) -> HostReport {
        HostReport::new(&by_nic[0], self.chosen(checks::judge_all(by_nic)))
    }

    fn chosen(&self, mut findings: Vec<Finding>) -> Vec<Finding> {
        findings.retain(|finding| self.only.is_empty() || self.only.contains(&finding.check));
        findings
    }

    fn publish(&self, report: Report) -> Result<Status> {
        let text = if self.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
        crate::process::print(text).context("cannot write the report")?;
        Ok(report.status)
    }
}
