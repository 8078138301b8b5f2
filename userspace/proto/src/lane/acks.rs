//! Which packets have arrived, and when to say so.

use std::collections::VecDeque;

use crate::Instant;
use crate::ids::PacketNumber;
use crate::tuning::acks::{DELAY_MAX, HIGHEST_RUNS, LONG_RUNS_MAX, REPEATS, REPLY_WAIT, RUNS_MAX, UNACKED_MAX};
use crate::wire::{Ack, AckFields, AckSample, RANGES_MAX, SAMPLES_MAX, WINDOW, Writer};

#[derive(Debug)]
struct Run {
    start: u64,
    end: u64,
    repeats: u8,
}

/// What decides how soon a packet is acknowledged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Received {
    pub number: PacketNumber,
    pub ack_now: bool,
    /// It holds more than an acknowledgement.
    pub eliciting: bool,
    pub ends_small_message: bool,
    pub steered: bool,
    pub stalled: bool,
    pub marked_bytes: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Acks {
    runs: VecDeque<Run>,
    /// Numbers below this are refused, since they may be duplicates.
    forgotten: u64,
    unacked: u32,
    deadline: Option<Instant>,
    samples: Vec<(Received, Instant)>,
    marked: u32,
    last_small_message: Instant,
    replies_fast: bool,
    awaiting_reply: bool,
    pub is_long: bool,
}

impl Acks {
    /// Records the packet. False if it is a duplicate.
    #[inline]
    pub fn on_packet(&mut self, now: Instant, packet: Received) -> bool {
        if !self.insert(packet.number.0) {
            return false;
        }
        self.marked = self.marked.wrapping_add(packet.marked_bytes);
        if !packet.eliciting {
            return true;
        }
        let mut due = self.owe(now, 1);
        if packet.ends_small_message {
            self.last_small_message = now;
        }
        if packet.ack_now {
            self.awaiting_reply = packet.ends_small_message && self.replies_fast && self.samples.len() < 2;
            due = due.min(if self.awaiting_reply { now + REPLY_WAIT } else { now });
            if self.samples.len() < SAMPLES_MAX {
                self.samples.push((packet, now));
            }
        }
        self.deadline = Some(self.deadline.map_or(due, |earlier| earlier.min(due)));
        true
    }

    pub fn is_highest(&self, number: PacketNumber) -> bool {
        self.runs.back().is_some_and(|last| last.end == number.0 + 1)
    }

    /// Records the `count` packets after the highest, all of data and none in a hurry.
    pub fn on_successors(&mut self, now: Instant, count: u32) {
        if let Some(last) = self.runs.back_mut() {
            last.end += u64::from(count);
        }
        let due = self.owe(now, count);
        self.make_due(due);
    }

    /// When packets that arrived `now` must be acknowledged at the latest.
    #[inline]
    fn owe(&mut self, now: Instant, packets: u32) -> Instant {
        self.unacked = self.unacked.saturating_add(packets);
        if self.unacked >= UNACKED_MAX { now } else { now + DELAY_MAX }
    }

    #[inline]
    fn insert(&mut self, number: u64) -> bool {
        match self.runs.back_mut() {
            // Whatever falls out of the window with it is forgotten at the next gap, or the next acknowledgement.
            Some(last) if last.end == number => (last.end, last.repeats) = (number + 1, REPEATS),
            _ => return self.insert_apart(number),
        }
        true
    }

    /// Forgets what an acknowledgement can no longer describe.
    fn forget_oldest(&mut self) {
        self.forgotten = self.forgotten.max(self.runs.back().map_or(0, |last| last.end.saturating_sub(WINDOW)));
        let most = if self.is_long { LONG_RUNS_MAX } else { RUNS_MAX };
        while self.runs.len() > most || self.runs.front().is_some_and(|first| first.end <= self.forgotten) {
            self.forgotten = self.forgotten.max(self.runs.pop_front().map_or(0, |run| run.end));
        }
    }

    fn insert_apart(&mut self, number: u64) -> bool {
        self.forget_oldest();
        if number < self.forgotten {
            return false;
        }
        let above = self.runs.partition_point(|run| run.start <= number);
        let below_end = above.checked_sub(1).map(|below| self.runs[below].end);
        if below_end.is_some_and(|end| number < end) {
            return false;
        }
        let joins_above = self.runs.get(above).is_some_and(|run| run.start == number + 1);
        let end = if joins_above { self.runs.remove(above).map_or(0, |run| run.end) } else { number + 1 };
        if below_end == Some(number) {
            self.runs[above - 1] = Run { start: self.runs[above - 1].start, end, repeats: REPEATS };
        } else {
            self.runs.insert(above, Run { start: number, end, repeats: REPEATS });
        }
        self.forget_oldest();
        true
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub fn is_pending(&self) -> bool {
        self.deadline.is_some()
    }

    /// Whether the pending acknowledgement is waiting to ride on a reply.
    pub fn awaits_reply(&self) -> bool {
        self.awaiting_reply
    }

    pub fn make_due(&mut self, now: Instant) {
        self.deadline = self.deadline.map(|deadline| deadline.min(now));
    }

    /// Makes the next acknowledgement due at once, with every run that fits.
    pub fn repeat_everything(&mut self, now: Instant) {
        self.runs.iter_mut().for_each(|run| run.repeats = REPEATS);
        self.deadline = self.runs.back().map(|_| now);
    }

    pub fn on_data_sent(&mut self, now: Instant) {
        self.replies_fast = now - self.last_small_message <= REPLY_WAIT;
    }

    /// The most that [`Self::write`] would write now.
    pub fn longest(&self) -> usize {
        Ack::len_with(self.runs.len(), self.samples.len())
    }

    pub fn write(&mut self, now: Instant, out: &mut Writer, credit: u64, senders: u16) {
        let Some(largest) = self.runs.back().map(|run| PacketNumber(run.end - 1)) else { return };
        self.forget_oldest();
        let forgotten = self.forgotten;
        let runs = self.runs.iter_mut().rev().enumerate().filter(|(rank, run)| *rank < HIGHEST_RUNS || run.repeats > 0);
        let ranges = runs.take(RANGES_MAX).map(|(_, run)| {
            run.repeats = run.repeats.saturating_sub(1);
            run.start.max(forgotten)..run.end
        });
        let samples = self.samples.drain(..).filter(|(packet, _)| packet.number.0 >= forgotten).map(|(packet, at)| {
            AckSample { number: packet.number, hold: now - at, steered: packet.steered, stalled: packet.stalled }
        });
        let fields = AckFields { largest, credit, marked: self.marked, senders, clock: now.as_nanos() as u32 };
        Ack::write(out, fields, ranges, samples);
        // If this packet carries the reply, `on_data_sent` follows and sets it again.
        if std::mem::take(&mut self.awaiting_reply) {
            self.replies_fast = false;
        }
        (self.unacked, self.deadline) = (0, None);
    }
}
