//! Where an engine's thread runs: near its NIC, and only on cores that the process was given.

use std::fs;

use braid_link::LinkInfo;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub(super) struct Placement {
    numa_node: Option<u32>,
    /// For one of several engines, a number that differs between them, and as far as possible between processes.
    seat: Option<usize>,
}

impl Placement {
    /// For the `shard`th of `count`, whose first NIC is `nic`.
    pub fn of(nic: &LinkInfo, shard: usize, count: usize) -> Self {
        let seat = nic.queue.map_or(std::process::id() as usize * count + shard, |queue| queue as usize);
        Self { numa_node: nic.numa_node, seat: (count > 1).then_some(seat) }
    }

    /// Moves the calling thread.
    pub fn apply(self) {
        // The main thread's set, since OpenMP narrows that of its workers.
        let Ok(allowed) = sched_getaffinity(Pid::this()) else { return };
        let allowed: Vec<usize> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
        let near = self
            .numa_node
            .and_then(|node| fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok());
        let mut set = CpuSet::new();
        let moved =
            choose(&allowed, near.as_deref().unwrap_or(""), self.seat).into_iter().try_for_each(|core| set.set(core));
        if let Err(cause) = moved.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)) {
            tracing::debug!("the engine's thread stays where it is: {cause}");
        }
    }
}

/// `near` is a list such as `0-3,8`. A lone engine may use any near core, since one of them may be busy computing.
fn choose(allowed: &[usize], near: &str, seat: Option<usize>) -> Vec<usize> {
    let holds = |range: &str, core: usize| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: usize| first <= core) && last.parse().is_ok_and(|last: usize| core <= last)
    };
    let is_near = |&core: &usize| near.trim().split(',').any(|range| holds(range, core));
    let mut cores: Vec<usize> = allowed.iter().copied().filter(is_near).collect();
    if cores.is_empty() {
        cores = allowed.to_vec();
    }
    match seat.and_then(|seat| seat.checked_rem(cores.len())) {
        Some(seat) => vec![cores[seat]],
        None => cores,
    }
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn engines_stay_in_the_cpuset_and_near_the_nic_where_they_can() {
        let allowed = [2, 3, 8, 9, 12];
        assert_eq!(choose(&allowed, "0-2,8-11\n", None), [2, 8, 9]);
        assert_eq!([0, 1, 2, 3].map(|seat| choose(&allowed, "0-2,8-11\n", Some(seat))[0]), [2, 8, 9, 2]);
        assert_eq!(choose(&allowed, "16-31", None), allowed);
        assert_eq!(choose(&allowed, "", Some(6)), [3]);
    }
}
