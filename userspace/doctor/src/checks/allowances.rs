//! Limits on flows and packets, which spraying over many source ports meets sooner than TCP does.

use super::{Judge, raising};
use crate::facts::{Cloud, Nic};
use crate::finding::{Check, Finding, Status};

/// The flows beyond which an engine uses fewer paths for each peer (the protocol's `Settings::flow_budget`).
const FLOW_BUDGET: u64 = 16_384;
/// Azure documents full speed up to this many flows on a VM of eight or more cores.
const AZURE_FLOWS: u64 = 250_000;

const FEWER_PATHS: &str = "export BRAID_PATHS=32";
const LARGER_INSTANCE: &str = "use an instance type with more bandwidth";
/// ENA's counters of packets that EC2 queued or dropped (ena_ethtool.c), with what each means and its remedy.
const EXCEEDED: [(&str, &str, &str); 4] = [
    ("conntrack_allowance_exceeded", "tracked flows", FEWER_PATHS),
    (
        "pps_allowance_exceeded",
        "packets a second",
        "use the largest MTU that the mtu check allows, or a larger instance",
    ),
    ("bw_in_allowance_exceeded", "inbound bandwidth", LARGER_INSTANCE),
    ("bw_out_allowance_exceeded", "outbound bandwidth", LARGER_INSTANCE),
];

impl Judge<'_> {
    pub(super) fn allowances(&mut self, nic: &Nic) {
        // Each direction has source ports of its own, so it is a flow of its own.
        let flows = 2 * FLOW_BUDGET * self.facts.job.engines;
        let large_job = format!("a large job makes up to {flows} on this host");
        let counter = |name: &str| nic.counters.iter().find(|counter| counter.0 == name).map(|counter| counter.1);
        let mut findings = Vec::new();
        for (name, what, remedy) in EXCEEDED {
            if let Some(count @ 1..) = counter(name) {
                let summary = format!("EC2's allowance of {what} has held back {count} packets ({name})");
                findings.push(Check::Allowances.finds(Status::Warning, summary).advising(remedy));
            }
        }
        if let Some(available) = counter("conntrack_allowance_available").filter(|&available| available < flows) {
            let summary = format!("EC2 can track {available} more flows, and {large_job}");
            findings.push(Check::Allowances.finds(Status::Warning, summary).advising(FEWER_PATHS));
        }
        if self.facts.cloud == Some(Cloud::Azure) && flows > AZURE_FLOWS {
            let summary = format!("Azure slows a VM of over {AZURE_FLOWS} flows, and {large_job}");
            findings.push(
                Check::Allowances.finds(Status::Note, summary).advising(format!("beyond 64 ranks: {FEWER_PATHS}")),
            );
        }
        // A table that holds nothing belongs to a firewall that tracks nothing.
        if let Some((tracked @ 1.., most)) = self.facts.tracked_flows
            && tracked + flows > most.value
        {
            let summary = format!("this host's firewall can track {} flows, and {large_job}", most.value);
            let finding = Check::Allowances.finds(Status::Warning, summary);
            findings.push(raising(
                finding,
                "net.netfilter.nf_conntrack_max",
                most,
                (tracked + flows).next_power_of_two(),
            ));
        }
        if findings.is_empty() {
            findings.push(no_sign(self.facts.cloud, counter(EXCEEDED[0].0).is_some()));
        }
        self.findings.extend(findings);
    }
}

fn no_sign(cloud: Option<Cloud>, has_counters: bool) -> Finding {
    let (status, summary) = match cloud {
        _ if has_counters => (Status::Ok, "EC2 has held back no packet"),
        Some(Cloud::Aws) => {
            (Status::Note, "EC2 limits flows and packets, and this interface does not show its counters")
        }
        Some(Cloud::Gcp) => {
            (Status::Note, "Google Cloud limits bandwidth and tracked flows, and shows the guest no counter")
        }
        Some(Cloud::Azure) => {
            (Status::Note, "Azure limits outbound bandwidth and flows, and shows the guest no counter")
        }
        None => (Status::Ok, "no cloud is recognised, so none is known"),
    };
    Check::Allowances.finds(status, summary)
}
