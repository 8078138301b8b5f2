//! The tables that describe the network: its shape, its links and its faults.

use braid_proto::limits::DATAGRAM_MIN;

use super::file::{Problem, Section};
use super::{TIME_MAX, values};
use crate::network::{ETHERNET_HEADER, Effect, Fault, IP_AND_UDP_HEADERS, LinkSpec, Node, Place, Topology};
use crate::units::Time;

/// A three-tier network of 40-port switches has 16,000 hosts and 48,000 links.
const HOSTS_MAX: usize = 16_384;
const LINKS_MAX: usize = 65_536;

/// Each start and end of a fault visits every link.
const FAULTS_MAX: usize = 256;

const QUEUE_MAX: u64 = 1 << 30;

fn mtu(text: &str) -> Result<u64, String> {
    values::size(text, DATAGRAM_MIN as u64 + IP_AND_UDP_HEADERS, u16::MAX.into())
}

pub(super) fn topology(section: &Section) -> Result<Topology, Problem> {
    let count = |min| move |text: &str| values::count(text, min, HOSTS_MAX as u64).map(|count| count as usize);
    let pods = section.get("pods", count(1))?.unwrap_or(1);
    let (leaves_per_pod, spines_per_pod) = (section.require("leaves", count(1))?, section.require("spines", count(1))?);
    let cores = section.get("cores", count(0))?.unwrap_or(0);
    if pods == 1 && cores > 0 {
        return Err(section.problem("cores", "cores only join pods; set pods to 2 or more, or remove cores"));
    } else if pods > 1 && (cores == 0 || !cores.is_multiple_of(spines_per_pod)) {
        let fix = format!("each spine of a pod needs its own cores; set cores to a multiple of {spines_per_pod}");
        return Err(section.problem("cores", fix));
    }
    let hosts_per_leaf = section.require("hosts_per_leaf", count(1))?;
    let topology =
        Topology { pods, leaves_per_pod, spines_per_pod, cores_per_spine: cores / spines_per_pod, hosts_per_leaf };
    let (hosts, links) = (topology.hosts(), topology.links());
    if !(2..=HOSTS_MAX).contains(&hosts) || links > LINKS_MAX {
        let limits = format!("keep to between 2 and {HOSTS_MAX} hosts and at most {LINKS_MAX} links");
        return Err(section.problem("", format!("this makes {hosts} hosts and {links} links; {limits}")));
    }
    Ok(topology)
}

/// A tier's table changes only the keys that it names in `base`.
pub(super) fn link(section: &Section, base: Option<LinkSpec>) -> Result<LinkSpec, Problem> {
    section.allow(&["rate", "delay", "spread", "queue", "ecn", "burst", "mtu"])?;
    let delay = |text: &str| values::time(text, Time::ZERO, Time::from_secs(1));
    let bytes = |text: &str| values::size(text, 0, QUEUE_MAX);
    let base = match base {
        Some(base) => base,
        None => LinkSpec {
            rate: section.require("rate", values::rate)?,
            delay: section.require("delay", delay)?,
            queue: section.require("queue", bytes)?,
            spread: Time::ZERO,
            ecn: None,
            burst: 0,
            mtu: 1500,
        },
    };
    let link = LinkSpec {
        rate: section.get("rate", values::rate)?.unwrap_or(base.rate),
        delay: section.get("delay", delay)?.unwrap_or(base.delay),
        spread: section.get("spread", delay)?.unwrap_or(base.spread),
        queue: section.get("queue", bytes)?.unwrap_or(base.queue),
        ecn: section.get("ecn", bytes)?.or(base.ecn),
        burst: section.get("burst", bytes)?.unwrap_or(base.burst),
        mtu: section.get("mtu", mtu)?.unwrap_or(base.mtu),
    };
    let frame = link.mtu + ETHERNET_HEADER;
    if link.queue < frame {
        return Err(section.problem("queue", format!("a queue must hold one packet; write at least {frame} bytes")));
    }
    Ok(link)
}

pub(super) fn faults(sections: impl Iterator<Item = Section>, topology: &Topology) -> Result<Vec<Fault>, Problem> {
    let read = |(index, section): (usize, Section)| match index {
        FAULTS_MAX.. => Err(section.problem("", format!("a scenario has at most {FAULTS_MAX} faults; remove some"))),
        _ => fault(&section, topology),
    };
    sections.enumerate().map(read).collect()
}

fn fault(section: &Section, topology: &Topology) -> Result<Fault, Problem> {
    let allow = |own: &[&str]| section.allow(&[&["kind", "at", "from", "until"], own].concat());
    let effect = match section.require("kind", |text| Ok(text.to_lowercase()))?.as_str() {
        "slow" => allow(&["rate"]).and_then(|()| section.require("rate", values::rate)).map(Effect::Slow)?,
        "lossy" => allow(&["loss"]).and_then(|()| section.require("loss", values::share)).map(Effect::Lossy)?,
        "dead" => allow(&[]).map(|()| Effect::Dead)?,
        "flapping" => {
            allow(&["period"])?;
            Effect::Flapping(section.require("period", |text| values::time(text, Time::from_micros(1), TIME_MAX))?)
        }
        "policer" => {
            allow(&["rate", "burst"])?;
            let burst = section.require("burst", |text| values::size(text, 1500, QUEUE_MAX))?;
            Effect::Policer { rate: section.require("rate", values::rate)?, burst }
        }
        "mtu" => allow(&["mtu"]).and_then(|()| section.require("mtu", mtu)).map(Effect::Mtu)?,
        _ => return Err(section.problem("kind", "write slow, lossy, dead, flapping, policer or mtu")),
    };
    let place = section.require("at", |text| values::place(text).and_then(|place| locate(place, topology)))?;
    let from = section.get("from", |text| values::time(text, Time::ZERO, TIME_MAX))?;
    let until = section.get("until", |text| values::time(text, Time::ZERO, TIME_MAX))?.unwrap_or(Time::NEVER);
    if from.is_some_and(|from| until <= from) {
        return Err(section.problem("until", "the fault ends before it begins; make until later than from"));
    }
    Ok(Fault { place, effect, from, until })
}

fn locate(place: Place, topology: &Topology) -> Result<Place, String> {
    let exists = |node| {
        let (tier, number, count) = match node {
            Node::Host(host) => ("host", host, topology.hosts()),
            Node::Leaf(leaf) => ("leaf", leaf, topology.leaves()),
            Node::Spine(spine) => ("spine", spine, topology.spines()),
            Node::Core(core) => ("core", core, topology.cores()),
        };
        (number < count)
            .then_some(place)
            .ok_or(format!("there is no {tier} {number}; there are {count}, counted from 0"))
    };
    match place {
        Place::Spines => Ok(place),
        Place::Node(node) => exists(node),
        Place::Link(a, b) => {
            exists(a).and(exists(b))?;
            let joined = (0..2 * topology.links()).any(|port| topology.ends(port) == (a, b));
            joined.then_some(place).ok_or_else(|| "no link joins these two; name the ends of one link".into())
        }
    }
}
