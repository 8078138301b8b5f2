//! How many shards an endpoint has by default.

use braid_link::{LinkInfo, LinkKind};
use braid_proto::limits::SHARDS_MAX;

use crate::engine::tuning::count::{ASSUMED_MAX, CORE_SPEED, CORES_A_SHARD, SPEED_A_CORE};

/// `ranks` share the NICs and the cores that this process may use.
pub(in crate::engine) fn default_count(nics: &[LinkInfo], ranks: usize) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let queues = nics.iter().filter(|nic| nic.kind == LinkKind::Xdp).map(|nic| nic.queues as usize).min();
    count(nics.iter().map(|nic| nic.speed), cores, queues, ranks.max(1))
}

fn count(speeds: impl Iterator<Item = Option<u32>>, cores: usize, queues: Option<usize>, ranks: usize) -> usize {
    let speed: usize =
        speeds.map(|speed| speed.map_or((cores * SPEED_A_CORE).min(ASSUMED_MAX), |it| it as usize)).sum();
    let allowed = (cores / CORES_A_SHARD).min(queues.unwrap_or(usize::MAX)) / ranks;
    speed.div_ceil(CORE_SPEED * ranks).min(allowed).clamp(1, SHARDS_MAX)
}

#[cfg(test)]
mod tests {
    #[test]
    fn shards_follow_the_speed_within_the_cores_and_queues_that_a_rank_has() {
        for (speeds, cores, queues, ranks, expected) in [
            (&[Some(25_000)][..], 96, None, 1, 1),
            (&[Some(100_000)], 96, None, 1, 4),
            (&[Some(100_000); 2], 96, None, 2, 4),
            (&[Some(100_000)], 96, None, 8, 1),
            (&[Some(100_000)], 8, None, 1, 2),
            (&[Some(100_000)], 2, None, 1, 1),
            (&[Some(100_000)], 96, Some(3), 1, 3),
            (&[None], 16, None, 1, 1),
            (&[None], 192, None, 1, 4),
        ] {
            assert_eq!(super::count(speeds.iter().copied(), cores, queues, ranks), expected, "{speeds:?} {cores}");
        }
    }
}
