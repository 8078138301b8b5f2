//! How many shards an endpoint has by default.

use braid_link::{LinkInfo, LinkKind};
use braid_proto::limits::SHARDS_MAX;

use crate::Config;
use crate::engine::tuning::count::{ASSUMED_MAX, ASSUMED_MIN, CORE_SPEED, CORES_A_SHARD, SPEED_A_CORE};

pub(in crate::engine) fn default_count(nics: &[LinkInfo], config: &Config) -> usize {
    let ranks = config.ranks_on_host.map_or(1, usize::from).max(1);
    let queues = nics.iter().filter(|nic| nic.kind == LinkKind::Xdp).map(|nic| nic.queues as usize / ranks).min();
    count(speed(nics, config) as usize, cores(), queues, if config.carries_host { 1 } else { ranks })
}

/// Of the NICs together, in Mb/s.
pub(in crate::engine) fn speed(nics: &[LinkInfo], config: &Config) -> u32 {
    let assumed = (cores() * SPEED_A_CORE).clamp(ASSUMED_MIN, ASSUMED_MAX) as u32;
    config.speed.unwrap_or_else(|| nics.iter().map(|nic| nic.speed.unwrap_or(assumed)).fold(0, u32::saturating_add))
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// `ranks` share the speed and the cores, and each has so many `queues`.
fn count(speed: usize, cores: usize, queues: Option<usize>, ranks: usize) -> usize {
    let allowed = (cores / CORES_A_SHARD / ranks).min(queues.unwrap_or(usize::MAX));
    speed.div_ceil(CORE_SPEED * ranks).min(allowed).clamp(1, SHARDS_MAX)
}

#[cfg(test)]
mod tests {
    #[test]
    fn shards_follow_the_speed_within_the_cores_and_queues_that_a_rank_has() {
        for (speed, cores, queues, ranks, expected) in [
            (25_000, 96, None, 1, 1),
            (100_000, 96, None, 1, 4),
            (200_000, 96, None, 2, 4),
            (100_000, 96, None, 8, 1),
            (100_000, 8, None, 1, 2),
            (100_000, 2, None, 1, 1),
            (100_000, 96, Some(3), 1, 3),
        ] {
            assert_eq!(super::count(speed, cores, queues, ranks), expected, "{speed} {cores}");
        }
    }
}
