//! The most recent operations, in a ring of fixed size.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::record::{Group, Operation, Outcome};
use crate::status::{Operations, Running};
use crate::tuning::journal::{ENTRIES, GROUPS, STRAGGLERS};

pub(crate) struct Members {
    channel: u32,
    ranks: Vec<usize>,
    /// Collectives begun. Changed only with the journal in hand.
    begun: AtomicU64,
}

#[derive(Clone, Copy)]
enum Place {
    /// Its place among the group's collectives.
    Collective(u64),
    /// The one peer that it involves.
    Peer(usize),
}

#[derive(Clone)]
struct Entry {
    number: u64,
    group: Arc<Members>,
    name: &'static str,
    place: Place,
    bytes: u64,
    begin_ns: u64,
    end_ns: u64,
    outcome: Outcome,
}

#[derive(Clone, Default)]
pub(crate) struct Journal {
    ring: Vec<Entry>,
    stragglers: Vec<Entry>,
    groups: VecDeque<Arc<Members>>,
    totals: Operations,
}

impl Journal {
    /// A group that is made again goes on counting, so that a number means one collective.
    pub fn group(&mut self, channel: u32, ranks: Vec<usize>) -> Arc<Members> {
        self.ring.reserve_exact(ENTRIES - self.ring.len());
        self.stragglers.reserve_exact(STRAGGLERS - self.stragglers.len());
        if let Some(known) = self.groups.iter().find(|group| group.channel == channel && group.ranks == ranks) {
            return known.clone();
        }
        if self.groups.len() == GROUPS {
            self.groups.pop_front();
        }
        let group = Arc::new(Members { channel, ranks, begun: AtomicU64::new(0) });
        self.groups.push_back(group.clone());
        group
    }

    pub fn begin(&mut self, group: &Arc<Members>, name: &'static str, peer: Option<usize>, bytes: u64, at: u64) -> u64 {
        let number = self.totals.begun;
        self.totals.begun += 1;
        self.totals.bytes = self.totals.bytes.wrapping_add(bytes);
        let place = peer.map_or_else(|| Place::Collective(group.begun.fetch_add(1, Relaxed)), Place::Peer);
        let outcome = Outcome::Running;
        let entry = Entry { number, group: group.clone(), name, place, bytes, begin_ns: at, end_ns: at, outcome };
        match self.ring.get_mut(number as usize % ENTRIES) {
            None => self.ring.push(entry),
            Some(slot) => {
                let oldest = std::mem::replace(slot, entry);
                if oldest.outcome == Outcome::Running {
                    self.keep_straggler(oldest);
                }
            }
        }
        number
    }

    /// One that has failed since makes room for one that still runs.
    fn keep_straggler(&mut self, entry: Entry) {
        if self.stragglers.len() == STRAGGLERS {
            let Some(ended) = self.stragglers.iter().rposition(|kept| kept.outcome != Outcome::Running) else { return };
            self.stragglers.remove(ended);
        }
        self.stragglers.push(entry);
    }

    pub fn end(&mut self, number: u64, outcome: Outcome, at: u64) {
        self.totals.failed += u64::from(outcome == Outcome::Failed);
        let in_ring = self.ring.get_mut(number as usize % ENTRIES).filter(|entry| entry.number == number);
        if let Some(entry) = in_ring.or_else(|| self.stragglers.iter_mut().find(|entry| entry.number == number)) {
            (entry.outcome, entry.end_ns) = (outcome, at);
            self.totals.time_us += at.saturating_sub(entry.begin_ns) as f64 / 1e3;
        }
        self.stragglers.retain(|entry| entry.outcome != Outcome::Done);
    }

    pub fn begun(&self) -> u64 {
        self.totals.begun
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        let (newer, older) = self.ring.split_at(self.totals.begun as usize % ENTRIES);
        self.stragglers.iter().chain(older).chain(newer)
    }

    /// The totals, with the operation that has run longest.
    pub fn summary(&self, now_ns: u64) -> Operations {
        let running = self.entries().find(|entry| entry.outcome == Outcome::Running).map(|entry| Running {
            number: entry.number,
            name: entry.name.into(),
            bytes: entry.bytes,
            for_us: now_ns.saturating_sub(entry.begin_ns) / 1000,
        });
        Operations { running, ..self.totals.clone() }
    }

    /// Each group with its count of collectives, to be read with the journal in hand.
    pub fn counts(&self) -> Vec<(Arc<Members>, u64)> {
        self.groups.iter().map(|group| (group.clone(), group.begun.load(Relaxed))).collect()
    }

    /// The groups, and the operations from the oldest on. Those that still run end at `now_ns`.
    pub fn export(&self, mut counts: Vec<(Arc<Members>, u64)>, now_ns: u64) -> (Vec<Group>, Vec<Operation>) {
        let export = |entry: &Entry| {
            let group = counts.iter().position(|(group, _)| Arc::ptr_eq(group, &entry.group)).unwrap_or_else(|| {
                counts.push((entry.group.clone(), 0));
                counts.len() - 1
            });
            let (sequence, peer) = match entry.place {
                Place::Collective(sequence) => (Some(sequence), None),
                Place::Peer(peer) => (None, Some(peer)),
            };
            counts[group].1 = counts[group].1.max(sequence.map_or(0, |sequence| sequence + 1));
            let end_ns = if entry.outcome == Outcome::Running { now_ns } else { entry.end_ns };
            Operation {
                group,
                name: entry.name.into(),
                sequence,
                peer,
                bytes: entry.bytes,
                begin_us: entry.begin_ns as f64 / 1e3,
                end_us: end_ns.max(entry.begin_ns) as f64 / 1e3,
                outcome: entry.outcome,
            }
        };
        let operations = self.entries().map(export).collect();
        let describe =
            |(group, begun): (Arc<Members>, u64)| Group { channel: group.channel, members: group.ranks.clone(), begun };
        (counts.into_iter().map(describe).collect(), operations)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_keeps_the_newest_in_order_and_never_grows() {
        let mut journal = Journal::default();
        let group = journal.group(1, vec![0, 1]);
        let storage = journal.ring.as_ptr();
        for at in 0..3 * ENTRIES as u64 + 5 {
            let number = journal.begin(&group, "barrier", None, 0, at);
            journal.end(number, Outcome::Done, at);
        }
        assert_eq!((journal.ring.as_ptr(), journal.ring.capacity()), (storage, ENTRIES));
        let (groups, operations) = journal.export(journal.counts(), 0);
        let sequences: Vec<u64> = operations.iter().filter_map(|operation| operation.sequence).collect();
        assert_eq!(sequences, (2 * ENTRIES as u64 + 5..groups[0].begun).collect::<Vec<_>>());
    }

    #[test]
    fn a_hung_operation_outlives_the_ring_until_it_ends() {
        let mut journal = Journal::default();
        let (hung, busy) = (journal.group(1, vec![0, 1]), journal.group(2, vec![0, 2]));
        let stuck = journal.begin(&hung, "all_reduce", None, 8, 0);
        for at in 0..2 * ENTRIES as u64 {
            let number = journal.begin(&busy, "send", Some(2), 0, at);
            journal.end(number, Outcome::Done, at);
        }
        assert_eq!(journal.summary(9000).running.map(|running| running.for_us), Some(9));
        let (groups, operations) = journal.export(journal.counts(), 9000);
        assert_eq!((operations[0].outcome, operations[0].end_us), (Outcome::Running, 9.0));
        assert_eq!((groups[0].begun, groups[1].begun), (1, 0));
        journal.end(stuck, Outcome::Done, 9000);
        assert!(journal.summary(9000).running.is_none() && journal.stragglers.is_empty());
    }

    #[test]
    fn failed_operations_do_not_crowd_out_a_hung_one() {
        let mut journal = Journal::default();
        let group = journal.group(1, vec![0, 1]);
        let begin_and_lap = |journal: &mut Journal| {
            let number = journal.begin(&group, "recv", Some(1), 0, 0);
            for _ in 0..ENTRIES {
                let other = journal.begin(&group, "barrier", None, 0, 0);
                journal.end(other, Outcome::Done, 0);
            }
            number
        };
        for _ in 0..STRAGGLERS {
            let number = begin_and_lap(&mut journal);
            journal.end(number, Outcome::Failed, 0);
        }
        let hung = begin_and_lap(&mut journal);
        assert_eq!(journal.summary(0).running.map(|running| running.number), Some(hung));
    }

    #[test]
    fn groups_without_end_take_bounded_memory() {
        let mut journal = Journal::default();
        let first = journal.group(0, vec![0, 1]);
        assert!(Arc::ptr_eq(&first, &journal.group(0, vec![0, 1])));
        journal.begin(&first, "barrier", None, 0, 0);
        (1..1000).for_each(|channel| drop(journal.group(channel, vec![0, 1])));
        let (groups, operations) = journal.export(journal.counts(), 0);
        assert_eq!((groups.len(), groups[operations[0].group].channel), (GROUPS + 1, 0));
    }
}
