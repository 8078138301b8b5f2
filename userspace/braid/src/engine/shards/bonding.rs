//! One connection as all shards know it, and dealing its large sends out to them.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use braid_fork::lock;
use braid_proto::{Address, Bond, ConnectionId, Division};
use slab::Slab;

use super::Shard;
pub(crate) use crate::engine::tuning::bonding::DEALT_MIN;
use crate::engine::tuning::bonding::RANGE_MIN;

pub(crate) struct Bonding {
    pub bond: Bond,
    pub peer: Address,
    /// On the first shard.
    pub connection: ConnectionId,
    /// How many both ends have.
    pub shards: usize,
    /// A bit for each shard whose connection is open.
    open: AtomicU32,
    /// Those in use, by channel.
    tickets: Mutex<HashMap<u32, Slab<()>>>,
}

/// A send's ticket and its part of the shards' loads, which it gives back when dropped.
pub(crate) struct Claim {
    pub division: Division,
    channel: u32,
    bonding: Arc<Bonding>,
    shard: Shard,
}

impl Bonding {
    pub fn new(bond: Bond, peer: Address, connection: ConnectionId, shards: usize) -> Self {
        Self { bond, peer, connection, shards, open: AtomicU32::new(1), tickets: Mutex::default() }
    }

    pub fn set_open(&self, shard: usize, is_open: bool) {
        if is_open {
            self.open.fetch_or(1 << shard, Relaxed)
        } else {
            self.open.fetch_and(!(1 << shard), Relaxed)
        };
    }

    fn tickets(&self) -> MutexGuard<'_, HashMap<u32, Slab<()>>> {
        lock(&self.tickets)
    }

    /// Gives a send of `len` bytes to the shards that have least to do.
    pub fn deal(self: &Arc<Self>, shard: &Shard, channel: u32, len: u64) -> Claim {
        let shards =
            least_loaded(self.open.load(Relaxed), len, |index| shard.common.mailboxes[index].load.load(Relaxed));
        let ticket = self.tickets().entry(channel).or_default().insert(()) as u32;
        let claim =
            Claim { division: Division { len, shards, ticket }, channel, bonding: self.clone(), shard: shard.clone() };
        claim.loads().for_each(|(load, bytes)| _ = load.fetch_add(bytes, Relaxed));
        claim
    }
}

fn least_loaded(open: u32, len: u64, load: impl Fn(usize) -> u64) -> u32 {
    (0..(len / RANGE_MIN).clamp(1, open.count_ones().into())).fold(0, |chosen, _| {
        let left = (0..u32::BITS as usize).filter(|shard| (open & !chosen) >> shard & 1 == 1);
        chosen | left.min_by_key(|&shard| load(shard) + if shard == 0 { 0 } else { RANGE_MIN }).map_or(0, |it| 1 << it)
    })
}

impl Claim {
    fn loads(&self) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let further = self.division.further().map(|(shard, range)| (shard, range.end - range.start));
        let ranges = further.chain([(0, self.division.first_len())]);
        ranges.map(|(shard, bytes)| (&self.shard.common.mailboxes[shard].load, bytes))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.loads().for_each(|(load, bytes)| _ = load.fetch_sub(bytes, Relaxed));
        let mut tickets = self.bonding.tickets();
        let of_channel = tickets.entry(self.channel).or_default();
        of_channel.remove(self.division.ticket as usize);
        if of_channel.is_empty() {
            tickets.remove(&self.channel);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_segment_stays_a_pipelines_are_dealt_out_and_a_long_message_takes_every_open_shard() {
        let deal = |len, loads: [u64; 4]| least_loaded(0b1011, len, |shard| loads[shard]);
        assert_eq!(deal(RANGE_MIN, [RANGE_MIN, 0, 0, 0]), 0b0001);
        assert_eq!(deal(RANGE_MIN, [2 * RANGE_MIN, 1, 0, 0]), 0b1000);
        assert_eq!(deal(2 * RANGE_MIN, [9 * RANGE_MIN, 0, 0, 0]), 0b1010);
        assert_eq!(deal(1 << 30, [9 * RANGE_MIN, 0, 0, 0]), 0b1011);
    }
}
