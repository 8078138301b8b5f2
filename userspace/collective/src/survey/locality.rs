//! From the probes' times to racks, and a ring that leaves each rack as seldom as it can.

use std::collections::BTreeMap;

use crate::tuning::locality::{CONTRAST, FAR_RTT, LATENCY_WEIGHT};

/// One flow of a probe, between two hosts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub from: usize,
    pub to: usize,
    pub time: f64,
    pub rtt: f64,
}

type Pair = (usize, usize);

fn pair(a: usize, b: usize) -> Pair {
    (a.min(b), a.max(b))
}

/// The hosts by rack. End to end, they are the ring. `edges` has each probe's flows in turn, by their senders.
pub(super) fn arrange(hosts: usize, edges: &[Edge]) -> Vec<Vec<usize>> {
    let least_rtt = edges.iter().map(|edge| edge.rtt).fold(f64::INFINITY, f64::min).max(1.0);
    let cost = |edge: &Edge| edge.time * (1.0 + LATENCY_WEIGHT * (edge.rtt / least_rtt - 1.0).clamp(0.0, 1.0));
    let costs = mean_by_pair(edges, cost);
    let mut sorted: Vec<_> = costs.values().copied().collect();
    sorted.sort_by(f64::total_cmp);
    // Every ring of three hosts has the same edges.
    let Some(near_count) = split(&sorted).filter(|_| hosts > 3) else { return vec![(0..hosts).collect()] };
    let limit = (sorted[near_count - 1] + sorted[near_count]) / 2.0;
    let near = surest_first(hosts, &costs, limit);

    let mut sets = Sets::new(hosts);
    near.iter().for_each(|&(a, b)| _ = sets.join(a, b));
    let rack: Vec<_> = (0..hosts).map(|host| sets.find(host)).collect();
    let mut paths = paths(hosts, near.into_iter());
    paths.sort_by_key(|path| rack[path[0]]);
    let built = paths.concat();
    let is_far = |a: usize, b: usize| costs.get(&pair(a, b)).map_or(rack[a] != rack[b], |&cost| cost > limit);
    let far_hops = (0..hosts).filter(|&at| is_far(built[at], built[(at + 1) % hosts])).count();

    // A probe whose flows form a ring has tried that ring out, so it wins a tie. The first is in rank order.
    let tried = |probe: &[Edge]| Some((as_ring(probe)?, probe.iter().filter(|edge| cost(edge) > limit).count()));
    let rings = edges.chunks(hosts).filter_map(tried).chain([(built, far_hops)]);
    let (mut ring, _) = rings.min_by_key(|&(_, far_hops)| far_hops).expect("there is at least one");
    let first_of_a_rack = (0..hosts).find(|&at| rack[ring[at]] != rack[ring[(at + hosts - 1) % hosts]]);
    ring.rotate_left(first_of_a_rack.unwrap_or(0));
    ring.chunk_by(|&a, &b| rack[a] == rack[b]).map(<[usize]>::to_vec).collect()
}

/// For each host, the first of its site; and the longest round trip.
pub(super) fn sites(hosts: usize, edges: &[Edge]) -> (Vec<usize>, f64) {
    let (longest, mut sets) = (edges.iter().map(|edge| edge.rtt).fold(0.0, f64::max), Sets::new(hosts));
    edges
        .iter()
        .filter(|edge| edge.rtt < (longest / 4.0).max(FAR_RTT as f64))
        .for_each(|edge| _ = sets.join(edge.from, edge.to));
    ((0..hosts).map(|host| sets.find(host)).collect(), longest)
}

fn mean_by_pair(edges: &[Edge], cost: impl Fn(&Edge) -> f64) -> BTreeMap<Pair, f64> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for edge in edges {
        let (sum, count) = sums.entry(pair(edge.from, edge.to)).or_default();
        (*sum, *count) = (*sum + cost(edge), *count + 1.0);
    }
    sums.into_iter().map(|(pair, (sum, count))| (pair, sum / count)).collect()
}

/// The pairs within `limit`. A far flow that had an uplink to itself is among them, but its two ends disagree on which
/// other hosts are near, and that puts it last.
fn surest_first(hosts: usize, costs: &BTreeMap<Pair, f64>, limit: f64) -> Vec<Pair> {
    let mut is_near = vec![BTreeMap::new(); hosts];
    for (&(a, b), &cost) in costs {
        is_near[a].insert(b, cost <= limit);
        is_near[b].insert(a, cost <= limit);
    }
    let disputes = |(a, b): Pair| is_near[a].iter().filter(|&(c, near)| is_near[b].get(c) == Some(&!near)).count();
    let near = costs.iter().filter(|&(_, &cost)| cost <= limit);
    let mut near: Vec<_> = near.map(|(&pair, &cost)| (disputes(pair), cost as u64, pair)).collect();
    near.sort_unstable();
    near.into_iter().map(|(_, _, pair)| pair).collect()
}

/// How many of the sorted costs are near: the cut that sets the two sides furthest apart, if that is far enough.
fn split(sorted: &[f64]) -> Option<usize> {
    // In rates, since a flow that is slow can be very slow, and would otherwise make a class of its own.
    let rates = sorted.iter().map(|cost| 1.0 / cost.max(1.0));
    let (total, mut fast_total, mut best) = (rates.clone().sum::<f64>(), 0.0, None);
    for (count, rate) in (1..sorted.len()).zip(rates) {
        fast_total += rate;
        let (fast, slow) = (count as f64, (sorted.len() - count) as f64);
        let (fast_mean, slow_mean) = (fast_total / fast, (total - fast_total) / slow);
        let spread = fast * slow * (fast_mean - slow_mean) * (fast_mean - slow_mean);
        if best.is_none_or(|(widest, _, _)| spread > widest) {
            best = Some((spread, count, fast_mean >= CONTRAST * slow_mean));
        }
    }
    best.and_then(|(_, count, is_clear)| is_clear.then_some(count))
}

/// Chains the hosts into as few paths as taking each pair in turn gives.
fn paths(hosts: usize, pairs: impl Iterator<Item = Pair>) -> Vec<Vec<usize>> {
    let (mut sets, mut neighbours) = (Sets::new(hosts), vec![Vec::new(); hosts]);
    for (a, b) in pairs {
        if neighbours[a].len() < 2 && neighbours[b].len() < 2 && sets.join(a, b) {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
    }
    let walk = |end: usize| {
        let onwards = |&(before, at): &Pair| Some((at, *neighbours[at].iter().find(|&&next| next != before)?));
        std::iter::successors(Some((end, end)), onwards).map(|(_, at)| at).collect::<Vec<_>>()
    };
    (0..hosts).filter(|&host| neighbours[host].len() < 2).map(walk).filter(|path| path.first() <= path.last()).collect()
}

/// The hosts in the order that a probe's flows visit them, if they visit all.
fn as_ring(probe: &[Edge]) -> Option<Vec<usize>> {
    let ring: Vec<_> = std::iter::successors(Some(0), |&host| Some(probe[host].to).filter(|&host| host != 0)).collect();
    (ring.len() == probe.len()).then_some(ring)
}

/// Disjoint sets, each named by its least member.
struct Sets(Vec<usize>);

impl Sets {
    fn new(count: usize) -> Self {
        Self((0..count).collect())
    }

    fn find(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    /// Returns whether they were apart.
    fn join(&mut self, a: usize, b: usize) -> bool {
        let (least, other) = pair(self.find(a), self.find(b));
        self.0[other] = least;
        least != other
    }
}
