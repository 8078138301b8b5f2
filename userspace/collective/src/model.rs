//! Picks an algorithm by the α–β model: a message of `n` bytes takes α + nβ.

use crate::algorithm::Algorithm::{self, *};
use crate::run::CARGO_LIMIT;
use crate::schedule::{Layout, SEGMENT};
use crate::signature::Collective;
use crate::tuning::model::{COPY, SWAPPED_MAX};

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

pub(crate) fn algorithms(collective: Collective) -> &'static [Algorithm] {
    match collective {
        Collective::AllReduce => Algorithm::FOR_ALL_REDUCE,
        Collective::Reduce | Collective::Broadcast => Algorithm::FOR_BROADCAST_AND_REDUCE,
        Collective::AllGather => Algorithm::FOR_ALL_GATHER,
        Collective::ReduceScatter => Algorithm::FOR_REDUCE_SCATTER,
        Collective::AllToAll | Collective::Gather | Collective::Scatter => &[Direct],
        Collective::Barrier | Collective::Survey => &[RecursiveDoubling],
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

    /// `len` is the whole buffer's, or that of all blocks together.
    pub fn choose(&self, collective: Collective, len: usize) -> Algorithm {
        if collective == Collective::AllReduce && self.layout.order.len() == 2 {
            return if len <= SWAPPED_MAX { RecursiveDoubling } else { Ring };
        }
        let timed = algorithms(collective).iter().map(|&algorithm| (algorithm, self.time(collective, algorithm, len)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Direct, |(algorithm, _)| algorithm)
    }

    fn time(&self, collective: Collective, algorithm: Algorithm, len: usize) -> f64 {
        let Costs { alpha, ring, far, .. } = self.costs;
        let (world, bytes, segment) = (self.layout.order.len(), len as f64, len.min(SEGMENT) as f64);
        let (rounds, depth) = (f64::from(doubling_rounds(world)), f64::from(world.ilog2()));
        let others_share = bytes * (world - 1) as f64 / world as f64;
        let moving = match (collective, algorithm) {
            (Collective::AllReduce, RecursiveDoubling) if len <= CARGO_LIMIT => return rounds * (alpha + bytes * far),
            (Collective::AllReduce, RecursiveDoubling) => rounds * (alpha + bytes * far) + depth * bytes * COPY,
            (Collective::AllReduce, Ring) => 2.0 * self.ring_pass(world, bytes, ring),
            (Collective::AllReduce, HalvingDoubling) => self.halving_doubling(bytes),
            (Collective::AllReduce, Hierarchical) => self.hierarchical(bytes),
            // A rank in the middle of a tree sends to its parent and to both children.
            (Collective::AllReduce, _) => 2.0 * depth * (alpha + segment * far) + 3.0 * bytes * ring,
            (Collective::Reduce | Collective::Broadcast, Ring) => {
                (world - 1) as f64 * (alpha + segment * ring) + (bytes - segment) * ring
            }
            (Collective::Reduce | Collective::Broadcast, _) => {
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
            assert_eq!(model.choose(Collective::AllReduce, 1024), RecursiveDoubling, "{world}");
            assert_eq!(model.choose(Collective::AllReduce, 1 << 30), Ring, "{world}");
            assert_eq!(model.choose(Collective::Broadcast, 1 << 30), Ring, "{world}");
        }
        let model = clustered(1, 64, Costs::ASSUMED);
        assert_eq!(model.choose(Collective::AllReduce, 1 << 20), HalvingDoubling);
        assert_eq!(model.choose(Collective::Broadcast, 1024), Tree);
        assert_eq!(model.choose(Collective::AllGather, 1024), RecursiveDoubling);
        assert_eq!(model.choose(Collective::ReduceScatter, 1024), HalvingDoubling);
    }

    #[test]
    fn two_ranks_swap_what_a_cache_holds_and_take_a_ring_above_that() {
        let choose = |len| clustered(1, 2, Costs::ASSUMED).choose(Collective::AllReduce, len);
        assert_eq!([256 << 10, 1 << 20, 2 << 20].map(choose), [RecursiveDoubling, RecursiveDoubling, Ring]);
    }

    #[test]
    fn the_same_size_takes_another_algorithm_on_another_network() {
        let thin_spines = Costs { alpha: 100e-6, near: 20e-9, ring: 20e-9, far: 40e-9 };
        assert_eq!(clustered(2, 2, thin_spines).choose(Collective::AllReduce, 4 << 20), Ring);
        let distant = Costs { alpha: 50e-3, ..Costs::ASSUMED };
        assert_eq!(clustered(2, 2, distant).choose(Collective::AllReduce, 4 << 20), RecursiveDoubling);
    }

    #[test]
    fn many_hosts_of_six_ranks_reduce_within_each_first() {
        let shared_nics = Costs { alpha: 20e-6, near: 0.1e-9, ring: 0.32e-9, far: 6.0 * 0.32e-9 };
        assert_eq!(clustered(32, 6, shared_nics).choose(Collective::AllReduce, 4 << 20), Hierarchical);
    }
}
