//! Messages that a carrier writes straight into their receives, and when their buffers are safe again.
//!
//! The NIC places whatever reaches it, so a copy of a chunk that was given up for lost could land after the buffer has
//! been put to other use. A message is therefore *settled* only when, for each write of it, that packet or a later one on
//! the same path has been acknowledged, or the peer has destroyed the path.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::ids::{MessageId, PacketNumber};
use crate::limits::{CUT, STREAMS_MAX};
use crate::paths::Paths;
use crate::tuning::writes::{WRITE_MAX, WRITES_TO_GROW};
use crate::{Failure, Instant, OpId, PathId, Target};

/// How much to write at once. Losing any packet of a write loses it all, so a lossy path needs small ones.
#[derive(Debug)]
pub(super) struct WriteSize {
    bytes: u64,
    /// Delivered since the last loss or doubling.
    clean: u64,
}

impl Default for WriteSize {
    fn default() -> Self {
        Self { bytes: WRITE_MAX, clean: 0 }
    }
}

impl WriteSize {
    pub fn at_least(&self, packet: u64) -> u64 {
        self.bytes.max(packet)
    }

    pub fn on_lost(&mut self, len: u64) {
        (self.bytes, self.clean) = ((self.bytes.min(len) / 2 / CUT).max(1) * CUT, 0);
    }

    pub fn on_delivered(&mut self, len: u64, packet: u64) {
        self.clean += len;
        if self.clean >= WRITES_TO_GROW * self.at_least(packet) {
            (self.bytes, self.clean) = (WRITE_MAX.min(2 * self.at_least(packet)), 0);
        }
    }
}

#[derive(Debug, Default)]
struct Record {
    target: Option<Target>,
    /// The last write on each path, while it may still be on its way.
    writes: Vec<(PathId, PacketNumber)>,
    /// Writes went by this generation of the carrier, which this end has dropped and the peer may not have.
    stranded: Option<u16>,
}

/// A message that has arrived in full.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrived {
    pub id: MessageId,
    pub op: OpId,
    pub len: u64,
    pub at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Writes {
    pub size: WriteSize,
    /// Messages with a target, from when it is known until they are settled.
    records: FxHashMap<MessageId, Record>,
    unsettled: Vec<Arrived>,
    /// Paths that are owed a ping, whose answer will tell the fate of the writes before it, and when to ping again.
    fences: Vec<PathId>,
    fence_at: Option<Instant>,
}

impl Writes {
    pub fn knows(&self, id: MessageId) -> bool {
        !self.records.is_empty() && self.records.contains_key(&id)
    }

    pub fn has_unsettled(&self) -> bool {
        !self.unsettled.is_empty()
    }

    pub fn on_target(&mut self, id: MessageId, target: Target) -> Result<(), Failure> {
        if self.records.len() >= STREAMS_MAX {
            return Err(Failure::Violation { rule: "it posted too many receives" });
        }
        self.records.entry(id).or_default().target = Some(target);
        Ok(())
    }

    pub fn target(&self, id: MessageId) -> Option<Target> {
        self.records.get(&id)?.target
    }

    pub fn on_written(&mut self, id: MessageId, path: PathId, number: PacketNumber) {
        let writes = &mut self.records.entry(id).or_default().writes;
        writes.retain(|&(other, _)| other != path);
        writes.push((path, number));
    }

    pub fn on_arrived(&mut self, arrived: Arrived) {
        self.unsettled.push(arrived);
        self.fence_at.get_or_insert(arrived.at);
    }

    /// For a message that the peer refused, and which so was never written.
    pub fn forget(&mut self, id: MessageId) {
        self.records.remove(&id);
    }

    /// The messages that have become settled.
    pub fn take_settled(&mut self, paths: &Paths) -> impl Iterator<Item = Arrived> {
        let records = &mut self.records;
        self.unsettled.extract_if(.., move |arrived| {
            let is_settled = records.get_mut(&arrived.id).is_none_or(|record| {
                record.writes.retain(|&(path, number)| !paths.has_passed(path, number));
                record.writes.is_empty() && record.stranded.is_none()
            });
            if is_settled {
                records.remove(&arrived.id);
            }
            is_settled
        })
    }

    fn in_doubt(&self) -> impl Iterator<Item = (&Arrived, PathId)> {
        let writes = |arrived: &Arrived| self.records.get(&arrived.id).map_or(&[][..], |record| &record.writes);
        self.unsettled.iter().flat_map(move |arrived| writes(arrived).iter().map(move |&(path, _)| (arrived, path)))
    }

    /// Since when a message that has arrived has been waiting to hear of a write.
    pub fn in_doubt_since(&self) -> Option<Instant> {
        self.in_doubt().next().map(|(arrived, _)| arrived.at)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.fence_at
    }

    /// A path to ping now. They are pinged again after each `interval`.
    #[inline]
    pub fn next_fence(&mut self, now: Instant, interval: impl FnOnce() -> Duration) -> Option<PathId> {
        if self.fence_at? <= now {
            self.fences = self.in_doubt().map(|(_, path)| path).collect();
            self.fences.sort_unstable();
            self.fences.dedup();
            self.fence_at = (!self.fences.is_empty()).then(|| now + interval());
        }
        self.fences.pop()
    }

    /// This end has dropped `generation`, so its paths will tell nothing more.
    pub fn strand(&mut self, generation: u16, paths: &Paths) {
        for record in self.records.values_mut() {
            if record.writes.drain(..).any(|(path, number)| !paths.has_passed(path, number)) {
                record.stranded = Some(generation);
            }
        }
        (self.fences, self.fence_at) = (Vec::new(), None);
    }

    /// The peer has dropped every generation before this one.
    pub fn void_before(&mut self, generation: u16) {
        for record in self.records.values_mut() {
            record.stranded.take_if(|stranded| generation.wrapping_sub(*stranded).cast_signed() > 0);
        }
    }

    /// Whether the NIC may still be reading a message of the channel.
    pub fn is_writing(&self, channel: u32) -> bool {
        self.records.iter().any(|(id, record)| id.stream.channel == channel && !record.writes.is_empty())
    }

    /// Forgets one channel, or all. Returns its messages that had arrived; the peer will stop their writes itself.
    pub fn abandon(&mut self, channel: Option<u32>) -> impl Iterator<Item = Arrived> {
        let is_ending = move |id: &MessageId| channel.is_none_or(|channel| channel == id.stream.channel);
        self.records.retain(|id, _| !is_ending(id));
        self.unsettled.extract_if(.., move |arrived| is_ending(&arrived.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_halve_at_each_loss_and_double_after_a_clean_run() {
        let (mut size, packet) = (WriteSize::default(), 896);
        (0..8).for_each(|_| size.on_lost(WRITE_MAX));
        (1..WRITES_TO_GROW).for_each(|_| size.on_delivered(packet, packet));
        assert_eq!(size.at_least(packet), packet);
        size.on_delivered(packet, packet);
        assert_eq!(size.at_least(packet), 2 * packet);
        (0..9).for_each(|_| size.on_delivered(WRITES_TO_GROW * WRITE_MAX, packet));
        assert_eq!(size.at_least(packet), WRITE_MAX);
    }
}
