//! The `[[workload]]` tables.

use braid_proto::Class;
use braid_proto::limits::MESSAGE_MAX;
use braid_proto::policy::Congestion;

use super::file::{Problem, Section};
use super::values;
use crate::network::{HostId, NetworkSpec, Priority};
use crate::units::Time;

/// Each workload costs one more run, for its lone flow.
const WORKLOADS_MAX: usize = 256;

/// An all-to-all among 256 hosts. With the operations below, this keeps a run within a few GiB.
const FLOWS_MAX: u64 = 65_536;
const OPERATIONS_MAX: u64 = 1 << 20;

/// A run of this many packets takes most of an hour.
const PACKETS_MAX: u64 = 1_000_000_000;

/// The eight classes of IEEE 802.1p.
const PRIORITY_MAX: u64 = 7;

#[derive(Clone, Debug)]
pub(crate) enum Pattern {
    Permutation(Vec<HostId>),
    AllToAll(Vec<HostId>),
    Ring(Vec<HostId>),
    /// Sender and receiver of each flow.
    Pairs(Vec<(HostId, HostId)>),
}

#[derive(Clone, Debug)]
pub(crate) struct Workload {
    pub name: String,
    pub pattern: Pattern,
    /// Each flow sends `messages` of `size` bytes, `in_flight` at a time.
    pub size: u64,
    pub messages: u64,
    pub in_flight: u64,
    pub start: Time,
    /// Between the end of one message and the start of its successor.
    pub pause: Time,
    pub priority: Priority,
    /// The transport's, which switches do not see.
    pub class: Class,
    pub bystander: bool,
    /// Its senders stand for other traffic: each uses this controller on one path, whatever the run's policy is.
    pub cc: Option<Congestion>,
}

pub(super) fn workloads(
    sections: impl Iterator<Item = Section>,
    network: &NetworkSpec,
    time_limit: Time,
) -> Result<Vec<Workload>, Problem> {
    let (mut workloads, mut flows, mut operations, mut packets) = (Vec::new(), 0, 0, 0);
    for section in sections {
        let workload = workload(&section, network.topology.hosts(), time_limit)?;
        let count = match &workload.pattern {
            Pattern::Permutation(hosts) | Pattern::Ring(hosts) => hosts.len(),
            Pattern::AllToAll(hosts) => hosts.len() * (hosts.len() - 1),
            Pattern::Pairs(pairs) => pairs.len(),
        } as u64;
        let each = workload.size.div_ceil(network.host_links.mtu).saturating_mul(workload.messages);
        flows += count;
        operations += count * workload.in_flight;
        packets = each.saturating_mul(count).saturating_add(packets);
        workloads.push(workload);
        for (total, limit, what) in [
            (workloads.len() as u64, WORKLOADS_MAX as u64, "workloads"),
            (flows, FLOWS_MAX, "flows"),
            (operations, OPERATIONS_MAX, "messages in flight"),
            (packets, PACKETS_MAX, "packets"),
        ] {
            if total > limit {
                return Err(section.problem("", format!("this makes {total} {what}; keep to at most {limit}")));
            }
        }
    }
    if workloads.is_empty() {
        return Err(Problem { span: None, message: "there is no traffic; add a [[workload]] table".into() });
    }
    Ok(workloads)
}

fn workload(section: &Section, all: usize, time_limit: Time) -> Result<Workload, Problem> {
    let allow = |own: &[&str]| {
        section.allow(&[&["kind", "name", "size", "start", "priority", "class", "bystander", "cc"], own].concat())
    };
    let group = || {
        let hosts = section.get("hosts", |text| values::hosts(text, all))?.unwrap_or_else(|| (0..all).collect());
        if hosts.len() < 2 { Err(section.problem("hosts", "list at least two hosts")) } else { Ok(hosts) }
    };
    let kind = section.require("kind", |text| Ok(text.to_lowercase()))?;
    let pattern = match kind.replace(['-', '_', ' '], "").as_str() {
        "permutation" => {
            allow(&["hosts", "messages", "in_flight", "pause"]).and_then(|()| group()).map(Pattern::Permutation)?
        }
        "alltoall" => {
            allow(&["hosts", "messages", "in_flight", "pause"]).and_then(|()| group()).map(Pattern::AllToAll)?
        }
        "ring" => allow(&["hosts"]).and_then(|()| group()).map(Pattern::Ring)?,
        name @ ("incast" | "flows") => {
            allow(&["from", "to", "messages", "in_flight", "pause"])?;
            Pattern::Pairs(pairs(section, all, name == "incast")?)
        }
        _ => return Err(section.problem("kind", "write permutation, incast, all-to-all, ring or flows")),
    };
    let mut size = section.require("size", |text| values::size(text, 1, MESSAGE_MAX))?;
    let mut messages = section.get("messages", |text| values::count(text, 1, PACKETS_MAX))?.unwrap_or(1);
    if let Pattern::Ring(hosts) = &pattern {
        (size, messages) = (size.div_ceil(hosts.len() as u64), 2 * (hosts.len() as u64 - 1));
    }
    let start =
        |text: &str| values::time(text, Time::ZERO, time_limit).map_err(|fix| format!("{fix}, within time_limit"));
    Ok(Workload {
        name: section.get("name", |text| Ok(text.replace(char::is_control, " ")))?.unwrap_or(kind),
        pattern,
        size,
        messages,
        in_flight: section.get("in_flight", |text| values::count(text, 1, OPERATIONS_MAX))?.unwrap_or(1).min(messages),
        start: section.get("start", start)?.unwrap_or_default(),
        pause: section.get("pause", |text| values::time(text, Time::ZERO, time_limit))?.unwrap_or_default(),
        priority: section.get("priority", |text| values::count(text, 0, PRIORITY_MAX))?.unwrap_or(0) as Priority,
        class: section
            .get("class", |text| text.parse().map_err(|_| "write high, normal, low or background".into()))?
            .unwrap_or_default(),
        bystander: section.get("bystander", values::flag)?.unwrap_or(false),
        cc: section.get("cc", values::policy)?,
    })
}

fn pairs(section: &Section, all: usize, incast: bool) -> Result<Vec<(HostId, HostId)>, Problem> {
    let from = section.require("from", |text| values::hosts(text, all))?;
    let to = section.require("to", |text| values::hosts(text, all))?;
    let wanted = if incast { 1 } else { from.len() };
    if to.len() != wanted {
        return Err(section.problem("to", format!("this lists {} receivers; list {wanted}", to.len())));
    }
    let pairs: Vec<_> = from.into_iter().zip(to.into_iter().cycle()).collect();
    match pairs.iter().find(|(from, to)| from == to) {
        Some((host, _)) => Err(section.problem("from", format!("host {host} would send to itself; leave it out"))),
        None => Ok(pairs),
    }
}
