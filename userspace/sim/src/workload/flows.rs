//! Turning a workload's pattern into flows.

use crate::network::HostId;
use crate::scenario::{Pattern, Scenario, Workload};

/// A series of equal messages from one host to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow<'a> {
    pub workload: &'a Workload,
    pub from: HostId,
    pub to: HostId,
    /// In a ring, how far along the list of flows is the one that passes on what this one delivers.
    pub feeds: Option<isize>,
}

/// The flows of each workload.
pub(crate) fn expand(scenario: &Scenario) -> Vec<Vec<Flow<'_>>> {
    let mut rng = fastrand::Rng::with_seed(!scenario.seed);
    scenario.workloads.iter().map(|workload| flows_of(workload, &mut rng)).collect()
}

fn flows_of<'a>(workload: &'a Workload, rng: &mut fastrand::Rng) -> Vec<Flow<'a>> {
    let flow = |from, to| Flow { workload, from, to, feeds: None };
    match &workload.pattern {
        Pattern::Pairs(pairs) => pairs.iter().map(|&(from, to)| flow(from, to)).collect(),
        Pattern::Permutation(hosts) => {
            let mut receivers = hosts.clone();
            while hosts.iter().zip(&receivers).any(|(from, to)| from == to) {
                rng.shuffle(&mut receivers);
            }
            hosts.iter().zip(receivers).map(|(&from, to)| flow(from, to)).collect()
        }
        // Each host starts with its own successor, as collectives do, so that they do not all start with host 0.
        Pattern::AllToAll(hosts) => (1..hosts.len())
            .flat_map(|step| (0..hosts.len()).map(move |rank| flow(hosts[rank], hosts[(rank + step) % hosts.len()])))
            .collect(),
        Pattern::Ring(hosts) => (0..hosts.len())
            .map(|rank| {
                let next = (rank + 1) % hosts.len();
                Flow { feeds: Some(next.cast_signed() - rank.cast_signed()), ..flow(hosts[rank], hosts[next]) }
            })
            .collect(),
    }
}
