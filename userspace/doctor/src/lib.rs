//! Checks a host, or every rank of a job, and says how to fix what is wrong.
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

use anyhow::Result;
use braid::{Config, Membership};

use self::facts::Facts;
use self::finding::Finding;
pub use self::finding::{Check, Status};
use self::report::HostReport;
pub use self::report::Report;

pub struct Doctor<'a> {
    /// The checks to report and fix; with none, all.
    pub only: &'a [Check],
    /// Run the commands that fix this host, after asking unless `yes`.
    pub fix: bool,
    pub yes: bool,
    /// In a job, rank 0 alone calls it, and before any rank returns.
    pub print: &'a dyn Fn(&Report) -> Result<()>,
}

impl Doctor<'_> {
    /// Returns the worst that was found, on any rank.
    pub fn run(&self, mut config: Config, membership: Option<Membership>) -> Result<Status> {
        let master = membership.as_ref().map(|membership| membership.master.ip());
        config.route_to = master.filter(|master| !master.is_unspecified());
        if let Some(membership) = membership.filter(|membership| membership.world > 1 && !self.fix) {
            return job::run(self, &membership, &config);
        }
        let mut host = self.examine(&gather::facts(&config));
        if self.fix && fix::apply(&host.findings, self.yes)? {
            host = self.examine(&gather::facts(&config));
        }
        self.publish(Report::of_one(host))
    }

    fn examine(&self, by_nic: &[Facts]) -> HostReport {
        HostReport::new(&by_nic[0], self.chosen(checks::judge_all(by_nic)))
    }

    fn chosen(&self, mut findings: Vec<Finding>) -> Vec<Finding> {
        findings.retain(|finding| self.only.is_empty() || self.only.contains(&finding.check));
        findings
    }

    fn publish(&self, report: Report) -> Result<Status> {
        (self.print)(&report).map(|()| report.status)
    }
}
