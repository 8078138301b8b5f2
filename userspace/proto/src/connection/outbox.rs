//! Messages on their way out: matching with the peer's receives, credit, and what to send next.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::queues::Queues;
use crate::ids::{MessageId, Sequence};
use crate::limits::{EAGER_MAX, EAGER_OVERHEAD, MESSAGE_MAX, STREAMS_MAX};
use crate::piece::{Handle, Piece, Purpose};
use crate::ranges::{ByteRanges, SpareRanges};
use crate::tuning::outbox::{COPIED_MAX, COPIES_MAX, COPY_SHARE};
use crate::wire::{Control, Data};
use crate::{Division, Failure, OpId, PathId, Payload, Stream};

#[derive(Debug)]
struct Message {
    serial: u32,
    id: MessageId,
    op: OpId,
    len: u64,
    eager: bool,
    /// A carrier can read it where it lies.
    registered: bool,
    /// Bytes that are cleared to go and have not gone once.
    unsent: Range<u64>,
    acked: ByteRanges,
}

/// A send as the driver posts it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Send {
    pub stream: Stream,
    pub len: u64,
    pub op: OpId,
    pub registered: bool,
    pub division: Option<Division>,
}

#[derive(Debug)]
struct Counters {
    next: Sequence,
    /// Messages before this need not wait: they have a receive, or have already gone.
    posted: Sequence,
    waiting: u32,
    /// What its eager messages have cost.
    spent: u64,
}

#[derive(Debug)]
pub(super) struct Outbox {
    messages: Slab<Message>,
    serial: u32,
    streams: FxHashMap<Stream, Counters>,
    first_sequence: Sequence,
    /// Messages that were only announced.
    waiting: FxHashMap<MessageId, Handle>,
    /// Divided messages that have yet to be accepted.
    divided: FxHashMap<MessageId, (Handle, Division)>,
    queues: Queues,
    spare: SpareRanges,
    repairs: VecDeque<Piece>,
    copies: VecDeque<(Piece, PathId)>,
    copy_allowance: u64,
    backlog: u64,
    credit: u64,
    /// The part of the credit that is kept for small messages.
    reserved: u64,
    credit_spent: u64,
}

impl Outbox {
    pub fn new(first_sequence: Sequence) -> Self {
        Self {
            messages: Slab::new(),
            serial: 0,
            streams: FxHashMap::default(),
            first_sequence,
            waiting: FxHashMap::default(),
            divided: FxHashMap::default(),
            queues: Queues::default(),
            spare: SpareRanges::default(),
            repairs: VecDeque::new(),
            copies: VecDeque::new(),
            copy_allowance: 0,
            backlog: 0,
            credit: 0,
            reserved: 0,
            credit_spent: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    pub fn on_first_credit(&mut self, credit: u64) {
        (self.credit, self.reserved) = (credit, credit);
    }

    pub fn on_credit(&mut self, credit: u64) {
        self.credit = self.credit.max(credit);
    }

    /// Returns the announcement to make, if the message must wait for its receive.
    pub fn submit(&mut self, Send { stream, len, op, registered, division }: Send) -> Result<Option<Control>, Failure> {
        if len > MESSAGE_MAX {
            return Err(Failure::MessageTooLarge { len });
        }
        let counters = counters(&mut self.streams, stream, self.first_sequence).ok_or(Failure::TooManyStreams)?;
        let id = MessageId { stream, sequence: counters.next };
        counters.next = id.sequence.next();
        let posted = id.sequence.precedes(counters.posted);
        let (len, registered) = (division.map_or(len, Division::first_len), registered && len > 0);
        let eager = !posted
            && division.is_none()
            && !registered
            && self.credit_spent + len + EAGER_OVERHEAD + if len > EAGER_MAX { self.reserved } else { 0 }
                <= self.credit;

        self.serial = self.serial.wrapping_add(1);
        let acked = ByteRanges::default();
        let message = Message { serial: self.serial, id, op, len, eager, registered, unsent: 0..0, acked };
        let handle = Handle { slot: self.messages.insert(message) as u32, serial: self.serial };
        if let Some(division) = division {
            self.divided.insert(id, (handle, division));
            return Ok(Some(Control::Divide(id, division)));
        } else if !posted && !eager {
            counters.waiting += 1;
            self.waiting.insert(id, handle);
            return Ok(Some(Control::Announce(MessageId { stream, sequence: counters.next })));
        }
        if eager {
            self.credit_spent += len + EAGER_OVERHEAD;
            counters.spent += len + EAGER_OVERHEAD;
            // A stream that only ever goes eagerly must not leave `posted` half the sequence space behind.
            if counters.waiting == 0 {
                counters.posted = counters.next;
            }
        }
        self.clear_to_go(handle);
        Ok(None)
    }

    pub fn on_posted(&mut self, upto: MessageId) {
        let stream = upto.stream;
        // Past the limit no send on this stream is accepted, so there is nothing to remember.
        while let Some(counters) = counters(&mut self.streams, stream, self.first_sequence) {
            if !counters.posted.precedes(upto.sequence) {
                break;
            }
            let id = MessageId { stream, sequence: counters.posted };
            counters.posted = if counters.waiting == 0 { upto.sequence } else { id.sequence.next() };
            if let Some(handle) = self.waiting.remove(&id) {
                counters.waiting -= 1;
                self.clear_to_go(handle);
            }
        }
    }

    pub fn on_accept(&mut self, id: MessageId) -> Option<(OpId, Division)> {
        let (handle, division) = self.divided.remove(&id)?;
        self.on_received_through(id);
        self.clear_to_go(handle);
        Some((self.messages[handle.slot as usize].op, division))
    }

    /// The answer to a division goes in place of the word that its receive is posted, and those before it.
    fn on_received_through(&mut self, id: MessageId) {
        self.on_posted(MessageId { sequence: id.sequence.next(), ..id });
    }

    fn clear_to_go(&mut self, handle: Handle) {
        let message = &mut self.messages[handle.slot as usize];
        message.unsent = 0..message.len;
        self.backlog += message.len;
        self.queues.push(handle, message.id.stream, message.len);
    }

    /// Withdraws a message that the peer refused, and returns its operation and length.
    pub fn on_cancel(&mut self, id: MessageId) -> Option<(OpId, u64)> {
        let (slot, _) =
            self.messages.iter().find(|(_, message)| message.id == id && !self.waiting.contains_key(&id))?;
        let message = self.remove(slot);
        let Some((_, division)) = self.divided.remove(&id) else { return Some((message.op, message.len)) };
        self.on_received_through(id);
        Some((message.op, division.len))
    }

    fn remove(&mut self, slot: usize) -> Message {
        let mut message = self.messages.remove(slot);
        self.spare.keep(std::mem::take(&mut message.acked));
        self.backlog -= message.unsent.end - message.unsent.start;
        message
    }

    /// Empties the outbox, and returns the unfinished operations.
    pub fn abandon(&mut self) -> impl Iterator<Item = OpId> + use<> {
        std::mem::replace(self, Self::new(self.first_sequence)).messages.into_iter().map(|(_, message)| message.op)
    }

    /// Forgets a channel. Returns its unfinished operations, and the credit that it ever spent.
    pub fn abandon_channel(&mut self, channel: u32) -> (Vec<OpId>, u64) {
        let of_channel = self.messages.iter().filter(|(_, message)| message.id.stream.channel == channel);
        let slots: Vec<usize> = of_channel.map(|(slot, _)| slot).collect();
        self.waiting.retain(|id, _| id.stream.channel != channel);
        self.divided.retain(|id, _| id.stream.channel != channel);
        let streams = self.streams.extract_if(|stream, _| stream.channel == channel);
        let spent = streams.map(|(_, counters)| counters.spent).sum();
        (slots.into_iter().map(|slot| self.remove(slot).op).collect(), spent)
    }

    #[inline]
    fn get(&self, handle: Handle) -> Option<&Message> {
        self.messages.get(handle.slot as usize).filter(|message| message.serial == handle.serial)
    }

    /// The first part of `piece` that is still unacknowledged.
    pub fn unacked(&self, piece: Piece) -> Option<Piece> {
        let message = self.get(piece.message)?;
        if message.len == 0 {
            return Some(piece);
        }
        message.acked.first_gap(piece.range()).map(|gap| Piece::of(piece.message, gap))
    }

    /// The frame and the payload that carry `piece`, unless its message is over.
    #[inline]
    pub fn describe(&self, piece: Piece) -> Option<(Data, Payload)> {
        let message = self.get(piece.message)?;
        let data = Data {
            id: message.id,
            eager: message.eager,
            writable: message.registered,
            offset: piece.offset,
            total: message.len,
        };
        Some((data, Payload { op: message.op, offset: piece.offset, len: piece.len as usize }))
    }

    /// The name and length of the piece's message, if a carrier could write it.
    pub fn writable(&self, piece: Piece) -> Option<(MessageId, u64)> {
        self.get(piece.message).filter(|message| message.registered).map(|message| (message.id, message.len))
    }

    /// Whether the message has been submitted and is over.
    pub fn is_over(&self, id: MessageId) -> bool {
        self.streams.get(&id.stream).is_some_and(|counters| id.sequence.precedes(counters.next))
            && !self.waiting.contains_key(&id)
            && self.messages.iter().all(|(_, message)| message.id != id)
    }

    /// Returns the message, its operation and its length if this completes it.
    pub fn on_delivered(&mut self, piece: Piece) -> Option<(MessageId, OpId, u64)> {
        self.get(piece.message)?;
        let message = &mut self.messages[piece.message.slot as usize];
        self.spare.provide(&mut message.acked, piece.offset);
        message.acked.insert(piece.range(), |_| {});
        message
            .acked
            .covers(message.len)
            .then(|| self.remove(piece.message.slot as usize))
            .map(|done| (done.id, done.op, done.len))
    }

    pub fn on_lost(&mut self, piece: Piece) {
        self.backlog += u64::from(piece.len);
        self.repairs.push_back(piece);
    }

    /// Queues a second copy of what was just sent on `path`, if a loss of it would cost a timer.
    pub fn offer_copy(&mut self, piece: Piece, purpose: Purpose, path: PathId) {
        let worthwhile = match purpose {
            Purpose::First => self.is_small(piece),
            Purpose::Repair => true,
            Purpose::Copy(_) => false,
        };
        if worthwhile {
            if self.copies.len() == COPIES_MAX {
                self.copies.pop_front();
            }
            self.copies.push_back((piece, path));
        }
    }

    fn is_small(&self, piece: Piece) -> bool {
        self.get(piece.message).is_some_and(|message| message.len <= COPIED_MAX)
    }

    /// Whether [`Self::take`] has something. It drops what has been overtaken by acknowledgements.
    pub fn has_work(&mut self) -> bool {
        while let Some(&piece) = self.repairs.front().filter(|&&piece| self.unacked(piece).is_none()) {
            self.backlog -= u64::from(piece.len);
            self.repairs.pop_front();
        }
        while self.copies.back().is_some_and(|&(piece, _)| self.unacked(piece).is_none()) {
            self.copies.pop_back();
        }
        while self.queues.front().is_some_and(|handle| self.get(handle).is_none()) {
            self.queues.advance(0, true);
        }
        !self.repairs.is_empty() || !self.copies.is_empty() || self.queues.front().is_some()
    }

    /// The length of the message that [`Self::take`] would cut next. A copy does not count.
    pub fn next_message_len(&mut self) -> Option<u64> {
        self.has_work().then_some(())?;
        let handle = self.repairs.front().map(|piece| piece.message).or(self.queues.front())?;
        self.get(handle).map(|message| message.len)
    }

    /// How many messages of up to [`EAGER_MAX`] are ready to go.
    pub fn small_count(&self) -> usize {
        self.queues.small_count()
    }

    /// Copies make up for lost datagrams, and a socket has no use for them.
    pub fn drop_copies(&mut self) {
        self.copies.clear();
    }

    /// The next chunk, of at most `limit` bytes: repairs, then new data, with copies where they are affordable.
    pub fn take(&mut self, limit: u64) -> Option<(Piece, Purpose)> {
        if let Some(lost) = self.repairs.pop_front() {
            let (piece, rest) = self.cut(lost, limit)?;
            self.backlog -= u64::from(lost.len - rest.map_or(0, |rest| rest.len));
            rest.into_iter().for_each(|rest| self.repairs.push_front(rest));
            return Some((piece, Purpose::Repair));
        }
        let fresh = self.queues.front();
        let affordable =
            |&(piece, _): &(Piece, PathId)| self.copy_allowance >= piece.len.into() && self.is_small(piece);
        if fresh.is_none() || (!self.queues.has_small() && self.copies.back().is_some_and(affordable)) {
            let (original, path) = self.copies.pop_back()?;
            let (piece, rest) = self.cut(original, limit)?;
            self.copies.extend(rest.map(|rest| (rest, path)));
            self.copy_allowance = self.copy_allowance.saturating_sub(piece.len.into());
            return Some((piece, Purpose::Copy(path)));
        }
        let handle = fresh?;
        let unsent = &mut self.messages[handle.slot as usize].unsent;
        let range = unsent.start..unsent.end.min(unsent.start + limit);
        unsent.start = range.end;
        let len = range.end - range.start;
        self.queues.advance(len, unsent.is_empty());
        self.backlog -= len;
        self.copy_allowance = (self.copy_allowance + len / COPY_SHARE).min(EAGER_MAX);
        Some((Piece::of(handle, range), Purpose::First))
    }

    /// Up to `limit` unacknowledged bytes from the front of `whole`, and whatever follows them.
    fn cut(&self, whole: Piece, limit: u64) -> Option<(Piece, Option<Piece>)> {
        let piece = self.unacked(whole)?.split_to(limit);
        let rest = piece.range().end..whole.range().end;
        Some((piece, (!rest.is_empty()).then(|| Piece::of(whole.message, rest))))
    }
}

fn counters(streams: &mut FxHashMap<Stream, Counters>, stream: Stream, first: Sequence) -> Option<&mut Counters> {
    if streams.len() >= STREAMS_MAX {
        return streams.get_mut(&stream);
    }
    Some(streams.entry(stream).or_insert(Counters { next: first, posted: first, waiting: 0, spent: 0 }))
}
