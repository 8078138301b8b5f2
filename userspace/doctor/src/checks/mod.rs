//! Judges a host's facts. No I/O.

mod allowances;
mod drivers;
mod nic;
mod system;
#[cfg(test)]
mod tests;

use braid::LinkChoice;

use super::facts::{Facts, Intent, Nic, Sysctl};
use super::finding::{Check, Finding, Status};

/// IPv6's least, which carries the protocol's smallest datagram over either version of IP.
const LEAST_MTU: usize = 1280;

/// Collects findings, and remembers which of them keep the XDP link from opening.
struct Judge<'a> {
    facts: &'a Facts,
    findings: Vec<Finding>,
    bars: Vec<Check>,
}

/// What holds through every NIC is said once, and the rest under its NIC's name.
pub fn judge_all(by_nic: &[Facts]) -> Vec<Finding> {
    let judged: Vec<_> = by_nic.iter().map(judge).collect();
    let is_common = |finding: &Finding| judged.iter().all(|findings| findings.contains(finding));
    let mut all: Vec<_> = judged[0].iter().filter(|finding| is_common(finding)).cloned().collect();
    for (facts, findings) in by_nic.iter().zip(&judged) {
        for mut finding in findings.iter().filter(|finding| !is_common(finding)).cloned() {
            if let Some(nic) = facts.nic.as_ref().ok().filter(|nic| !finding.summary.starts_with(&nic.name)) {
                finding.summary.insert_str(0, &format!("{}: ", nic.name));
            }
            all.push(finding);
        }
    }
    all.sort_by_key(|finding| finding.check);
    all
}

fn judge(facts: &Facts) -> Vec<Finding> {
    let mut judge = Judge { facts, findings: Vec::new(), bars: Vec::new() };
    match &facts.nic {
        Ok(nic) => judge.network(nic),
        Err(why) => judge.add(Check::Interface.finds(Status::Failure, why)),
    }
    judge.gpus();
    judge.rdma();
    judge.findings.sort_by_key(|finding| finding.check);
    judge.findings
}

impl Intent {
    fn wants_xdp(&self) -> bool {
        matches!(self.link, LinkChoice::Auto | LinkChoice::Xdp)
    }

    fn requires_xdp(&self) -> bool {
        self.link == LinkChoice::Xdp || self.zero_copy
    }
}

impl Judge<'_> {
    fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    /// A finding that keeps XDP off: a failure if XDP was asked for, and a warning if braid would use UDP instead.
    fn bar(&mut self, check: Check, summary: impl Into<String>) -> Finding {
        self.bars.push(check);
        check.finds(if self.facts.job.requires_xdp() { Status::Failure } else { Status::Warning }, summary)
    }

    fn network(&mut self, nic: &Nic) {
        let summary = format!("{} ({}), MTU {}", nic.name, nic.address, nic.mtu);
        let wants_xdp = self.facts.job.wants_xdp();
        let finding = if wants_xdp && (nic.loopback || !nic.ethernet) {
            let kind = if nic.loopback { "loopback reaches no other host, and" } else { "it is not Ethernet, so it" };
            let finding = self.bar(Check::Interface, format!("{summary}; {kind} has no native XDP"));
            finding.advising("name a NIC with --ifname (BRAID_IFNAME)")
        } else {
            Check::Interface.finds(Status::Ok, summary)
        };
        self.add(finding);
        if nic.mtu < LEAST_MTU {
            let summary = format!("{} has MTU {}, and braid needs {LEAST_MTU}", nic.name, nic.mtu);
            self.add(
                Check::Mtu
                    .finds(Status::Failure, summary)
                    .advising_change(&["ip", "link", "set", "dev", &nic.name, "mtu", "1500"]),
            );
        }
        if wants_xdp && self.bars.is_empty() {
            self.kernel();
            self.driver(nic);
            self.program(nic);
            self.privileges();
        }
        self.interrupts(nic);
        self.limits();
        self.allowances(nic);
        self.add(self.link());
    }

    fn link(&self) -> Finding {
        let mut bars = self.bars.clone();
        bars.sort();
        bars.dedup();
        let bars = bars.iter().map(Check::to_string).collect::<Vec<_>>().join(", ");
        let job = &self.facts.job;
        match job.link {
            link if !job.wants_xdp() => Check::Link.finds(Status::Ok, format!("{link}, as asked")),
            _ if bars.is_empty() => Check::Link.finds(Status::Ok, "xdp: nothing above stands in its way"),
            _ if job.requires_xdp() => {
                Check::Link.finds(Status::Failure, format!("xdp is asked for, and barred by: {bars}"))
            }
            _ => Check::Link.finds(Status::Note, format!("udp, since xdp is barred by: {bars}")),
        }
    }
}

/// Gives `finding` the command that sets a sysctl, which in a container only the host can run.
fn raising(finding: Finding, name: &str, sysctl: Sysctl, value: u64) -> Finding {
    let setting = format!("{name}={value}");
    if sysctl.read_only {
        finding.advising(format!("on the host, outside this network namespace: sysctl -w {setting}"))
    } else {
        finding.fixed_by(&["sysctl", "-w", &setting])
    }
}
