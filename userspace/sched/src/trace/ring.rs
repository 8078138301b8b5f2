//! A job's flows: a ring through its hosts, once for each NIC that it has on all of them.

use super::topology::{Tier, Topology};
use super::{TraceJob, Worker};
use crate::model::Flow;

/// The highest point of a flow's paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Via {
    Pcie,
    Leaf,
    /// Its nth path crosses spine n of the pod.
    Spines,
    /// Its nth path crosses core n.
    Cores,
}

impl Via {
    pub fn name(self) -> &'static str {
        ["pcie", "leaf", "spines", "cores"][self as usize]
    }
}

/// One of a host's PCIe switches, by the number of its NIC.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    pub host: usize,
    pub nic: usize,
}

/// One step of a ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hop {
    pub from: End,
    pub to: End,
    pub via: Via,
    pub bytes: f64,
}

pub(super) fn hops(topology: &Topology, job: &TraceJob) -> Vec<Hop> {
    let switches = |worker: &Worker| -> Vec<End> {
        (0..topology.host.nics)
            .filter(|switch| worker.switches >> switch & 1 == 1)
            .map(|nic| End { host: worker.host, nic })
            .collect()
    };
    let hosts: Vec<_> = job.workers.iter().map(switches).collect();
    let (rings, traffic) = (hosts.iter().map(Vec::len).min().unwrap_or(0), job.workload.traffic);
    let mut hops = Vec::new();
    for (here, next) in cycle(&hosts) {
        let (a, b) = (here[0].host, next[0].host);
        let via = if topology.leaf_of_host[a] == topology.leaf_of_host[b] {
            Via::Leaf
        } else if topology.pod_of_host(a) == topology.pod_of_host(b) {
            Via::Spines
        } else {
            Via::Cores
        };
        hops.extend((0..rings).map(|ring| Hop {
            from: here[ring],
            to: next[ring],
            via,
            bytes: traffic / rings as f64,
        }));
    }
    if !topology.host.nvlink {
        // Every ring visits every GPU, so all of the traffic passes each of the job's switches.
        let inside = hosts.iter().flat_map(|switches| cycle(switches));
        hops.extend(inside.map(|(&from, &to)| Hop { from, to, via: Via::Pcie, bytes: traffic }));
    }
    hops.retain(|hop| hop.bytes > 0.0);
    hops
}

/// Each item with the next, and the last with the first. One item makes no cycle.
fn cycle<T>(items: &[T]) -> impl Iterator<Item = (&T, &T)> {
    items.iter().zip(items.iter().cycle().skip(1)).filter(|_| items.len() > 1)
}

impl Hop {
    pub fn path_count(&self, topology: &Topology) -> usize {
        match self.via {
            Via::Pcie | Via::Leaf => 1,
            Via::Spines => topology.network.spines,
            Via::Cores => topology.network.spines * topology.network.cores_per_spine,
        }
    }

    pub(super) fn flow(&self, topology: &Topology) -> Flow {
        let (network, count) = (&topology.network, self.path_count(topology));
        let path = |index: usize| {
            let climb = |End { host, nic }: End| {
                let (switch, uplinks) = (host * topology.host.nics + nic, topology.leaf_of_host[host] * network.spines);
                match self.via {
                    Via::Pcie => vec![(Tier::Root, switch)],
                    Via::Leaf => vec![(Tier::Nic, switch)],
                    Via::Spines => vec![(Tier::Nic, switch), (Tier::Spine, uplinks + index)],
                    Via::Cores => vec![
                        (Tier::Nic, switch),
                        (Tier::Spine, uplinks + index / network.cores_per_spine),
                        (Tier::Core, topology.pod_of_host(host) * count + index),
                    ],
                }
            };
            let up = climb(self.from).into_iter().map(|(tier, number)| topology.up(tier, number));
            up.chain(climb(self.to).into_iter().rev().map(|(tier, number)| topology.down(tier, number))).collect()
        };
        Flow { bytes: self.bytes, paths: (0..count).map(path).collect() }
    }
}
