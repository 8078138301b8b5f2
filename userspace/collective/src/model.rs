//! Picks an algorithm by the α–β model: a message of `n` bytes takes α + nβ.

use crate::algorithm::Algorithm::{self, *};
use crate::run::CARGO_LIMIT;
use crate::schedule::{Layout, SEGMENT};
use crate::signature::Kind;
use crate::tuning::model::{COPY, DIRECT_RANKS_MAX, MESSAGE_SHARE, SWAPPED_MAX, TIE};

/// α in seconds, and β in seconds a byte while every rank is sending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Costs {
    pub alpha: f64,
    /// To a neighbour.
    pub near: f64,
    /// Round the ring, which leaves each cluster once.
    pub ring: f64,
    /// To another cluster.
    pub far: f64,
}

impl Costs {
    /// Until the network is measured, and in deterministic mode: a cloud's 25 Gb/s NICs, through the kernel.
    pub const ASSUMED: Self = Self { alpha: 20e-6, near: 0.32e-9, ring: 0.32e-9, far: 0.4e-9 };
}

pub(crate) struct Model {
    pub layout: Layout,
    costs: Costs,
    smallest_cluster: usize,
    largest_cluster: usize,
}

pub(crate) fn algorithms(collective: Kind) -> &'static [Algorithm] {
    match collective {
        Kind::AllReduce => Algorithm::FOR_ALL_REDUCE,
        Kind::Reduce | Kind::Broadcast => Algorithm::FOR_BROADCAST_AND_REDUCE,
        Kind::AllGather => Algorithm::FOR_ALL_GATHER,
        Kind::ReduceScatter => Algorithm::FOR_REDUCE_SCATTER,
        Kind::AllToAll | Kind::Gather | Kind::Scatter => &[Direct],
        Kind::Barrier | Kind::Survey => &[RecursiveDoubling],
    }
}

/// The messages that follow one another in recursive doubling.
pub(crate) fn doubling_rounds(world: usize) -> u32 {
    world.ilog2() + if world.is_power_of_two() { 0 } else { 2 }
}

impl Model {
    pub fn new(layout: Layout, costs: Costs) -> Self {
        let sizes = layout.clusters.iter().map(Vec::len);
        let (smallest_cluster, largest_cluster) = (sizes.clone().min().unwrap_or(1), sizes.max().unwrap_or(1));
        Self { layout, costs, smallest_cluster, largest_cluster }
    }

    /// `len` is the whole buffer's, or that of all blocks together. If a reduction `rounds` at each step, the direct one wins a tie.
    pub fn choose(&self, collective: Kind, len: usize, rounds: bool) -> Algorithm {
        if collective == Kind::AllReduce && self.layout.order.len() == 2 {
            return if len <= SWAPPED_MAX { RecursiveDoubling } else { Ring };
        } else if collective == Kind::AllReduce && self.layout.is_far() && self.largest_cluster > 1 && len > CARGO_LIMIT
        {
            // Each byte then crosses once each way, and every rank carries its share.
            return Hierarchical;
        }
        let stepwise = algorithms(collective).iter().filter(|&&algorithm| algorithm != Direct);
        let timed = stepwise.map(|&algorithm| (algorithm, self.time(collective, algorithm, len)));
        let Some((best, time)) = timed.min_by(|a, b| a.1.total_cmp(&b.1)) else { return Direct };
        let may_be_direct = rounds && (3..=DIRECT_RANKS_MAX).contains(&self.layout.order.len());
        if may_be_direct && self.time(collective, Direct, len) <= TIE * time { Direct } else { best }
    }

    fn time(&self, collective: Kind, algorithm: Algorithm, len: usize) -> f64 {
        let Costs { alpha, ring, far, .. } = self.costs;
        let (world, bytes, segment) = (self.layout.order.len(), len as f64, len.min(SEGMENT) as f64);
        let (rounds, depth) = (f64::from(doubling_rounds(world)), f64::from(world.ilog2()));
        let others_share = bytes * (world - 1) as f64 / world as f64;
        let moving = match (collective, algorithm) {
            (Kind::AllReduce, RecursiveDoubling) if len <= CARGO_LIMIT => return rounds * (alpha + bytes * far),
            (Kind::AllReduce, RecursiveDoubling) => rounds * (alpha + bytes * far) + depth * bytes * COPY,
            (Kind::AllReduce, Ring) => 2.0 * self.ring_pass(world, bytes, ring),
            (Kind::AllReduce, HalvingDoubling) => self.halving_doubling(bytes),
            (Kind::AllReduce, Hierarchical) => self.hierarchical(bytes),
            (Kind::AllReduce, Direct) => 2.0 * self.direct_pass(others_share),
            (_, Direct) => self.direct_pass(others_share),
            // A rank in the middle of a tree sends to its parent and to both children.
            (Kind::AllReduce, _) => 2.0 * depth * (alpha + segment * far) + 3.0 * bytes * ring,
            (Kind::Reduce | Kind::Broadcast, Ring) => {
                (world - 1) as f64 * (alpha + segment * ring) + (bytes - segment) * ring
            }
            (Kind::Reduce | Kind::Broadcast, _) => {
                depth * (alpha + 2.0 * segment * ring) + 2.0 * (bytes - segment) * ring
            }
            (_, Ring) => self.ring_pass(world, bytes, ring),
            _ => f64::from(world.next_power_of_two().ilog2()) * alpha + others_share * far,
        };
        // The ranks' agreement runs beside the data, and the last message waits for its acknowledgement.
        moving.max(rounds * alpha) + alpha
    }

    /// A reduce-scatter or an all-gather of `bytes` round a ring.
    fn ring_pass(&self, ranks: usize, bytes: f64, beta: f64) -> f64 {
        (ranks - 1) as f64 * (self.costs.alpha + bytes / ranks as f64 * beta)
    }

    /// Each rank sends `bytes` in all, to every other at once. Only what leaves a cluster is slowed by its uplink.
    fn direct_pass(&self, bytes: f64) -> f64 {
        let (Costs { alpha, ring, far, .. }, world) = (self.costs, self.layout.order.len());
        let leaving = (world - self.smallest_cluster) as f64 / (world - 1) as f64;
        alpha * (1.0 + MESSAGE_SHARE * (world - 2) as f64) + bytes * ring.max(far * leaving)
    }

    fn halving_doubling(&self, bytes: f64) -> f64 {
        let (Costs { alpha, near, far, .. }, world) = (self.costs, self.layout.order.len());
        // In one cluster nothing says which ranks are close, except that the ring's neighbours are.
        let near_ranks = if self.layout.clusters.len() > 1 { self.smallest_cluster } else { 2 };
        let round = |ranks: usize| alpha + bytes / ranks as f64 * if ranks <= near_ranks { near } else { far };
        let fold = if world.is_power_of_two() { 0.0 } else { alpha + bytes * near };
        2.0 * (fold + (1..=world.ilog2()).map(|bits| round(1 << bits)).sum::<f64>())
    }

    fn hierarchical(&self, bytes: f64) -> f64 {
        let (Costs { alpha, near, far, .. }, clusters) = (self.costs, self.layout.clusters.len());
        if clusters == 1 {
            return f64::INFINITY;
        }
        let hops = if clusters.is_power_of_two() { clusters.ilog2() as usize } else { clusters - 1 };
        let share = bytes / self.smallest_cluster as f64;
        let across = hops as f64 * alpha + share * (clusters - 1) as f64 / clusters as f64 * far;
        2.0 * (self.ring_pass(self.largest_cluster, bytes, near) + across)
    }
}

#[cfg(test)]
mod tests {
    use braid::Rank;

    use super::*;

    fn clustered(clusters: usize, size: usize, costs: Costs) -> Model {
        let cluster = |index: usize| (index * size..(index + 1) * size).map(Rank).collect();
        Model::new(Layout::new((0..clusters).map(cluster).collect()), costs)
    }

    #[test]
    fn latency_rules_small_buffers_and_bandwidth_large_ones() {
        for world in 2..=64 {
            let model = clustered(1, world, Costs::ASSUMED);
            assert_eq!(model.choose(Kind::AllReduce, 1024, false), RecursiveDoubling, "{world}");
            assert_eq!(model.choose(Kind::AllReduce, 1 << 30, false), Ring, "{world}");
            assert_eq!(model.choose(Kind::Broadcast, 1 << 30, false), Ring, "{world}");
        }
        let model = clustered(1, 64, Costs::ASSUMED);
        assert_eq!(model.choose(Kind::AllReduce, 1 << 20, false), HalvingDoubling);
        assert_eq!(model.choose(Kind::Broadcast, 1024, false), Tree);
        assert_eq!(model.choose(Kind::AllGather, 1024, false), RecursiveDoubling);
        assert_eq!(model.choose(Kind::ReduceScatter, 1024, false), HalvingDoubling);
    }

    #[test]
    fn a_sum_that_rounds_goes_direct_unless_that_crowds_an_uplink() {
        for (kind, len) in [(Kind::AllReduce, 1 << 20), (Kind::AllReduce, 1 << 30), (Kind::ReduceScatter, 1 << 20)] {
            let flat = clustered(1, 8, Costs::ASSUMED);
            assert!(flat.choose(kind, len, true) == Direct && flat.choose(kind, len, false) != Direct);
            let thin_spines = Costs { alpha: 100e-6, near: 20e-9, ring: 20e-9, far: 80e-9 };
            assert_ne!(clustered(2, 4, thin_spines).choose(kind, len, true), Direct);
        }
    }

    #[test]
    fn two_ranks_swap_what_a_cache_holds_and_take_a_ring_above_that() {
        let choose = |len| clustered(1, 2, Costs::ASSUMED).choose(Kind::AllReduce, len, false);
        assert_eq!([256 << 10, 1 << 20, 2 << 20].map(choose), [RecursiveDoubling, RecursiveDoubling, Ring]);
    }

    #[test]
    fn the_same_size_takes_another_algorithm_on_another_network() {
        let thin_spines = Costs { alpha: 100e-6, near: 20e-9, ring: 20e-9, far: 40e-9 };
        assert_eq!(clustered(2, 2, thin_spines).choose(Kind::AllReduce, 4 << 20, false), Ring);
        let distant = Costs { alpha: 50e-3, ..Costs::ASSUMED };
        assert_eq!(clustered(2, 2, distant).choose(Kind::AllReduce, 4 << 20, false), RecursiveDoubling);
    }

    #[test]
    fn many_hosts_of_six_ranks_reduce_within_each_first() {
        let shared_nics = Costs { alpha: 20e-6, near: 0.1e-9, ring: 0.32e-9, far: 6.0 * 0.32e-9 };
        assert_eq!(clustered(32, 6, shared_nics).choose(Kind::AllReduce, 4 << 20, false), Hierarchical);
    }
}
