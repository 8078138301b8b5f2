//! Packets that were sent and whose fate is not known.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::sent::Sent;
use crate::Instant;
use crate::ids::PacketNumber;
use crate::limits::PATHS_MAX;
use crate::tuning::flight::LOST_MAX;
use crate::wire::Control;

/// A chunk's packets share a slot for as long as they share their fate, so that one acknowledgement settles them at once.
#[derive(Debug)]
struct Slot {
    sent: Sent,
    /// How many packets before its first the previous one on this path is; 0 if there is none in reach.
    behind: u32,
    settled: bool,
}

#[derive(Debug)]
pub(super) struct Flight {
    /// The numbers in the slots.
    numbers: Range<u64>,
    slots: VecDeque<Slot>,
    /// One more than the last number sent on each path.
    path_ends: Box<[u64; PATHS_MAX]>,
    /// One more than the largest number acknowledged.
    acked_end: u64,
    controls: VecDeque<(PacketNumber, Control)>,
    lost: VecDeque<Sent>,
    /// Unsettled packets that a later one on the same path has overtaken. Each is the last of its slot.
    overtaken: Vec<u64>,
    pub payload: u64,
    /// The same, with tiny packets counted for more, so that a window bounds their number too.
    pub weight: u64,
    pub eliciting: usize,
}

impl Flight {
    pub fn new(first: u64) -> Self {
        Self {
            numbers: first..first,
            slots: VecDeque::new(),
            path_ends: Box::new([0; PATHS_MAX]),
            acked_end: 0,
            controls: VecDeque::new(),
            lost: VecDeque::new(),
            overtaken: Vec::new(),
            payload: 0,
            weight: 0,
            eliciting: 0,
        }
    }

    pub fn next_number(&self) -> PacketNumber {
        PacketNumber(self.numbers.end)
    }

    #[inline]
    pub fn push(&mut self, sent: Sent) {
        self.numbers.end = sent.end();
        let previous_end = std::mem::replace(&mut self.path_ends[sent.path.index()], sent.end());
        self.payload += sent.payload();
        self.weight += sent.weight();
        self.eliciting += sent.eliciting();
        if !self.slots.back_mut().is_some_and(|last| !last.settled && last.sent.extend(&sent)) {
            let behind = if previous_end > self.numbers.start { (sent.number.0 + 1 - previous_end) as u32 } else { 0 };
            self.slots.push_back(Slot { sent, behind, settled: false });
        }
    }

    /// Notes a control in the packet that is about to be pushed.
    pub fn carry(&mut self, control: Control) {
        self.controls.push_back((self.next_number(), control));
    }

    /// Takes a packet's controls out, to be sent again. Each is thus in one packet's care only, and cannot multiply.
    pub fn take_controls(&mut self, number: PacketNumber) -> impl Iterator<Item = Control> {
        let first = self.controls.partition_point(|&(carrier, _)| carrier < number);
        let end = self.controls.partition_point(|&(carrier, _)| carrier <= number);
        self.controls.drain(first..end).map(|(_, control)| control)
    }

    /// The oldest unsettled packet that has controls in its care.
    pub fn oldest_carrier(&self) -> Option<PacketNumber> {
        let mut carriers = self.controls.iter().map(|&(carrier, _)| carrier);
        carriers.find(|carrier| self.slot(carrier.0).is_some_and(|slot| !slot.settled))
    }

    fn slot(&self, number: u64) -> Option<&Slot> {
        self.numbers.contains(&number).then(|| &self.slots[self.index_of(number)])
    }

    /// That of the first slot that reaches past `number`.
    fn index_of(&self, number: u64) -> usize {
        self.slots.partition_point(|slot| slot.sent.end() <= number)
    }

    /// The packet's record, if it is unsettled (false) or was lately given up for lost (true).
    pub fn find(&self, number: PacketNumber) -> Option<(Sent, bool)> {
        let unsettled = self.slot(number.0).filter(|slot| !slot.settled).map(|slot| (slot.sent, false));
        unsettled.or_else(|| self.lost.iter().rev().find(|sent| sent.number == number).map(|&sent| (sent, true)))
    }

    pub fn unsettled(&self) -> impl DoubleEndedIterator<Item = &Sent> {
        self.slots.iter().filter(|slot| !slot.settled).map(|slot| &slot.sent)
    }

    #[inline]
    fn settle(&mut self, index: usize) -> Option<Sent> {
        let slot = Some(&mut self.slots[index]).filter(|slot| !slot.settled)?;
        slot.settled = true;
        self.payload -= slot.sent.payload();
        self.weight -= slot.sent.weight();
        self.eliciting -= slot.sent.eliciting();
        let (sent, behind) = (slot.sent, u64::from(slot.behind));
        if behind > 0 && self.slot(sent.number.0 - behind).is_some_and(|slot| !slot.settled) {
            self.overtaken.push(sent.number.0 - behind);
        }
        Some(sent)
    }

    /// Parts a slot's packets before `number` from the rest, if it has both. The earlier ones keep the index.
    #[inline]
    fn split(&mut self, index: usize, number: u64) {
        let slot = &mut self.slots[index];
        if !slot.settled && slot.sent.number.0 < number && number < slot.sent.end() {
            let sent = slot.sent.split_to((number - slot.sent.number.0) as u32);
            let behind = std::mem::replace(&mut slot.behind, 1);
            self.slots.insert(index, Slot { sent, behind, settled: false });
        }
    }

    /// Settles the packets of `range`. Give ranges lowest first, and call `take_lost` after the last.
    pub fn acknowledge(&mut self, range: Range<u64>, acked: &mut Vec<Sent>) {
        let end = range.end.min(self.numbers.end);
        self.acked_end = self.acked_end.max(end);
        let mut index = if range.start <= self.numbers.start { 0 } else { self.index_of(range.start) };
        while let Some(first) = self.slots.get(index).map(|slot| slot.sent.number.0).filter(|&first| first < end) {
            if first < range.start {
                self.split(index, range.start);
            } else {
                self.split(index, end);
                acked.extend(self.settle(index));
            }
            index += 1;
        }
    }

    /// Finds the packets that were given up for lost and that `arrived` says were only late.
    pub fn recover(&mut self, arrived: impl Fn(u64) -> bool, late: &mut Vec<Sent>) {
        self.lost.retain(|sent| {
            let arrived = arrived(sent.number.0);
            if arrived {
                late.push(*sent);
            }
            !arrived
        });
    }

    /// Gives up on packets that were overtaken on their own path, if paths `keep_order`, or by any packet and for longer
    /// than `reordering`.
    pub fn take_lost(&mut self, now: Instant, reordering: Duration, keep_order: bool, lost: &mut Vec<Sent>) {
        while let Some(number) = self.overtaken.pop() {
            if keep_order {
                self.give_up(self.index_of(number), lost);
            }
        }
        for index in 0..self.slots.len() {
            let sent = &self.slots[index].sent;
            if sent.number.0 >= self.acked_end || sent.at + reordering > now {
                break;
            }
            self.give_up(index, lost);
        }
        lost.sort_unstable_by_key(|sent| sent.number);
        self.lost.extend(lost.iter());
        self.lost.drain(..self.lost.len().saturating_sub(LOST_MAX));
    }

    /// Losses are told one packet at a time, since any one of them may turn out to be late.
    fn give_up(&mut self, index: usize, lost: &mut Vec<Sent>) {
        if let Some(sent) = self.settle(index) {
            lost.extend(sent.one_by_one());
        }
    }

    /// Forgets the settled packets at the front.
    pub fn trim(&mut self) {
        while let Some(slot) = self.slots.pop_front_if(|slot| slot.settled) {
            self.numbers.start = slot.sent.end();
        }
        while self.controls.front().is_some_and(|(carrier, _)| carrier.0 < self.numbers.start) {
            self.controls.pop_front();
        }
    }

    /// When the oldest packet was sent, if a later one has been acknowledged.
    pub fn oldest_trailing(&self) -> Option<Instant> {
        self.slots.front().filter(|_| self.numbers.start < self.acked_end).map(|slot| slot.sent.at)
    }
}
