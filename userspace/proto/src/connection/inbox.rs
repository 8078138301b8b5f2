//! Messages on their way in: matching with receives, placing each byte once, and returning credit.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ids::{MessageId, Sequence};
use crate::limits::{CONNECTIONS_MAX, EAGER_MAX, EAGER_OVERHEAD, STREAMS_MAX};
use crate::ranges::{ByteRanges, SpareRanges};
use crate::wire::{Control, Data};
use crate::{ConnectionId, Division, Event, Failure, OpId, StashId, Stream};

#[derive(Debug, Clone, Copy)]
enum Target {
    Receive { op: OpId, capacity: u64 },
    Stash(StashId),
}

#[derive(Debug)]
struct Message {
    target: Target,
    /// Known from the first packet.
    total: Option<u64>,
    arrived: ByteRanges,
    /// The sender was given its buffer to write to, and has not yet said that it is done with it.
    exposed: bool,
    /// It is the first range of a divided message, and as long as its receive.
    is_range: bool,
}

impl Message {
    fn new(target: Target) -> Self {
        Self { target, total: None, arrived: ByteRanges::default(), exposed: false, is_range: false }
    }

    /// Its length, if every byte is here.
    fn whole(&self) -> Option<u64> {
        self.total.filter(|&total| self.arrived.covers(total))
    }

    fn is_partial(&self) -> bool {
        self.total.is_some_and(|total| !self.arrived.covers(total))
    }
}

#[derive(Debug)]
struct Counters {
    /// The message that the next receive will match. Earlier ones that are not in the table are finished.
    next: Sequence,
    /// The sender waits to hear of receives for the messages before this.
    announced: Option<Sequence>,
    /// The sender has been told of the latest receive, and controls are repeated until they arrive.
    told: bool,
}

#[derive(Debug)]
pub(super) struct Inbox {
    connection: ConnectionId,
    /// Posted receives and unmatched messages.
    messages: FxHashMap<MessageId, Message>,
    /// Divided messages that wait for their receives.
    divided: FxHashMap<MessageId, Division>,
    streams: FxHashMap<Stream, Counters>,
    first_sequence: Sequence,
    partial: usize,
    spare: SpareRanges,
    stashes_made: u64,
    /// Credit in all, the part that stashes hold, and what has been given back since the connection began.
    allowance: u64,
    stashed: u64,
    released: u64,
    /// By channel, the cost of the eager messages of which a packet has come.
    charged: FxHashMap<u32, u64>,
}

impl Inbox {
    pub fn new(connection: ConnectionId, first_sequence: Sequence, allowance: u64) -> Self {
        Self {
            connection,
            messages: FxHashMap::default(),
            divided: FxHashMap::default(),
            streams: FxHashMap::default(),
            first_sequence,
            partial: 0,
            spare: SpareRanges::default(),
            stashes_made: 0,
            allowance,
            stashed: 0,
            released: 0,
            charged: FxHashMap::default(),
        }
    }

    pub fn credit(&self) -> u64 {
        self.allowance + self.released
    }

    pub fn allow(&mut self, more: u64) {
        self.allowance += more;
    }

    pub fn stashed(&self) -> u64 {
        self.stashed
    }

    /// Whether the peer is part-way through a message.
    pub fn is_receiving(&self) -> bool {
        self.partial > 0
    }

    fn next_of(&self, stream: Stream) -> Sequence {
        self.streams.get(&stream).map_or(self.first_sequence, |counters| counters.next)
    }

    /// Whether the message that a receive on `stream` would match is already here in full.
    pub fn has_whole(&self, stream: Stream) -> bool {
        self.messages
            .get(&MessageId { stream, sequence: self.next_of(stream) })
            .is_some_and(|early| !early.is_partial())
    }

    /// Returns what to tell the sender, if anything.
    pub fn post(
        &mut self,
        stream: Stream,
        capacity: u64,
        op: OpId,
        has_target: bool,
        events: &mut VecDeque<Event>,
    ) -> Result<Option<Control>, Failure> {
        let counters = counters(&mut self.streams, stream, self.first_sequence).ok_or(Failure::TooManyStreams)?;
        let id = MessageId { stream, sequence: counters.next };
        let early = self.messages.remove(&id);
        counters.next = id.sequence.next();
        let upto = MessageId { stream, sequence: counters.next };
        let awaited = counters.announced.is_some();
        counters.announced.take_if(|announced| *announced == upto.sequence);
        // A small message comes eagerly unless it was announced, so telling would only cost a packet.
        let tells = early.is_none() && (awaited || has_target || capacity > EAGER_MAX);
        counters.told = tells;

        let target = Target::Receive { op, capacity };
        let Some(early) = early else {
            self.messages.insert(id, Message::new(target));
            if !self.divided.is_empty()
                && let Some(division) = self.divided.remove(&id)
            {
                return self.on_divide(id, division, events);
            }
            return Ok(tells.then_some(Control::Posted(upto)));
        };
        let (Target::Stash(stash), Some(total)) = (early.target, early.total) else { return Ok(None) };
        self.stashed -= total + EAGER_OVERHEAD;
        self.released += total + EAGER_OVERHEAD;
        if total > capacity {
            self.partial -= usize::from(early.is_partial());
            events.push_back(Event::Release { stash });
            return Ok(Some(self.refuse(id, op, total, capacity, events)));
        }
        events.extend(early.arrived.iter().map(|range| Event::Unstash { stash, op, range }));
        events.push_back(Event::Release { stash });
        if early.is_partial() {
            self.messages.insert(id, Message { target, ..early });
        } else {
            self.spare.keep(early.arrived);
            events.push_back(Event::Done { op, len: total });
        }
        Ok(None)
    }

    /// Returns what to tell the sender, if anything.
    pub fn on_divide(
        &mut self,
        id: MessageId,
        division: Division,
        events: &mut VecDeque<Event>,
    ) -> Result<Option<Control>, Failure> {
        let has_had_receive = id.sequence.precedes(self.next_of(id.stream));
        match self.messages.get_mut(&id) {
            None if has_had_receive => Ok(None),
            None if self.divided.len() >= STREAMS_MAX => {
                Err(Failure::Violation { rule: "it divided too many messages" })
            }
            None => {
                self.divided.insert(id, division);
                Ok(None)
            }
            Some(Message { is_range: true, .. }) => Ok(None),
            Some(Message { target: Target::Receive { op, capacity }, total: None, is_range, .. }) => {
                let (op, whole) = (*op, std::mem::replace(capacity, division.first_len()));
                if division.len > whole {
                    self.messages.remove(&id);
                    return Ok(Some(self.refuse(id, op, division.len, whole, events)));
                }
                *is_range = true;
                events.push_back(Event::Divided { op, connection: self.connection, stream: id.stream, division });
                Ok(Some(Control::Accept(id)))
            }
            Some(_) => Err(Failure::Violation { rule: "it divided a message that it had begun" }),
        }
    }

    /// Marks the stream's latest receive as open to writes, unless its message has begun to arrive. Returns its name.
    pub fn expose_latest(&mut self, stream: Stream) -> Option<MessageId> {
        let id = MessageId { stream, sequence: Sequence(self.next_of(stream).0.wrapping_sub(1)) };
        self.messages.get_mut(&id).filter(|message| message.total.is_none())?.exposed = true;
        Some(id)
    }

    pub fn exposes(&self, channel: u32) -> bool {
        self.messages.iter().any(|(id, message)| message.exposed && id.stream.channel == channel)
    }

    pub fn on_settled(&mut self, id: MessageId, events: &mut VecDeque<Event>) {
        if let Entry::Occupied(entry) = self.messages.entry(id)
            && let (Target::Receive { op, .. }, Some(len)) = (entry.get().target, entry.get().whole())
        {
            entry.remove();
            events.push_back(Event::Done { op, len });
        }
    }

    fn refuse(&self, id: MessageId, op: OpId, total: u64, capacity: u64, events: &mut VecDeque<Event>) -> Control {
        let failure = Failure::TooLong { message: total, capacity };
        events.push_back(Event::Failed { op, connection: self.connection, failure });
        Control::Cancel { id, capacity }
    }

    /// Returns what to tell the sender: the receives that are posted already, unless it has been told of them.
    pub fn on_announce(&mut self, upto: MessageId) -> Option<Control> {
        let counters = counters(&mut self.streams, upto.stream, self.first_sequence)?;
        if counters.announced.unwrap_or(counters.next).precedes(upto.sequence) {
            counters.announced = Some(upto.sequence);
        }
        let is_news = !std::mem::replace(&mut counters.told, true);
        is_news.then_some(Control::Posted(MessageId { stream: upto.stream, sequence: counters.next }))
    }

    /// `packet` is the payload's place in its packet, unless the NIC has `placed` it. Returns what to tell the sender, if anything.
    pub fn on_data(
        &mut self,
        data: &Data,
        packet: Range<usize>,
        placed: bool,
        events: &mut VecDeque<Event>,
    ) -> Result<Option<Control>, Failure> {
        let violation = |rule| Err(Failure::Violation { rule });
        let cost = if data.eager { data.total + EAGER_OVERHEAD } else { 0 };
        if cost > self.allowance {
            return violation("it sent a message with neither a receive nor credit");
        }
        let mut entry = match self.messages.entry(data.id) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(vacant) => {
                let next = self.streams.get(&data.id.stream).map_or(self.first_sequence, |counters| counters.next);
                if data.id.sequence.precedes(next) {
                    return Ok(None);
                }
                if !data.eager || placed || self.stashed + cost > self.allowance {
                    return violation("it sent a message with neither a receive nor credit");
                }
                // The count has 48 bits: 32 could wrap within hours, onto a message that is still unmatched.
                self.stashes_made += 1;
                let stash =
                    StashId(self.stashes_made.wrapping_mul(CONNECTIONS_MAX as u64) + u64::from(self.connection.0));
                vacant.insert_entry(Message::new(Target::Stash(stash)))
            }
        };
        let message = entry.get_mut();
        if placed && !(message.exposed && data.writable) {
            return violation("it wrote a message that had no target");
        }
        if message.is_range && !matches!(message.target, Target::Receive { capacity, .. } if capacity == data.total) {
            return violation("it changed the length of a range");
        }
        let was_partial = message.is_partial();
        if message.total.is_none() && data.eager {
            *self.charged.entry(data.id.stream.channel).or_default() += cost;
            match message.target {
                Target::Stash(_) => self.stashed += cost,
                Target::Receive { .. } => self.released += cost,
            }
        }
        if *message.total.get_or_insert(data.total) != data.total {
            return violation("it changed the length of a message");
        }
        let target = message.target;
        if let Target::Receive { op, capacity } = target
            && data.total > capacity
        {
            entry.remove();
            return Ok(Some(self.refuse(data.id, op, data.total, capacity, events)));
        }

        self.spare.provide(&mut message.arrived, data.offset);
        message.arrived.insert(data.offset..data.offset + packet.len() as u64, |fresh| {
            let start = packet.start + (fresh.start - data.offset) as usize;
            let (offset, packet) = (fresh.start, start..start + (fresh.end - fresh.start) as usize);
            events.push_back(match target {
                Target::Receive { op, .. } if placed => Event::Placed { op, range: fresh },
                Target::Receive { op, .. } => Event::Place { op, offset, packet },
                Target::Stash(stash) => Event::Stash { stash, total: data.total, offset, packet },
            });
        });
        let is_partial = message.is_partial();
        self.partial = self.partial + usize::from(is_partial) - usize::from(was_partial);
        // A second copy of some chunk may yet be written, so such a buffer is not handed back on the last byte.
        let awaits_settling = message.exposed && (data.writable || (data.total > EAGER_MAX && !data.eager));
        if let (Target::Receive { op, .. }, false) = (target, is_partial || awaits_settling) {
            self.spare.keep(entry.remove().arrived);
            events.push_back(Event::Done { op, len: data.total });
        }
        Ok(None)
    }

    /// The receive that `data` is for, and how many bytes it lacks from `offset` on before any that it has.
    pub fn missing_from(&self, data: &Data, offset: u64) -> Option<(OpId, u64)> {
        let message = self.messages.get(&data.id)?;
        let Target::Receive { op, .. } = message.target else { return None };
        let gap = message.arrived.first_gap(offset..message.total?).filter(|gap| gap.start == offset)?;
        Some((op, gap.end - offset))
    }

    /// The driver has been told to place `range`, which was missing and does not complete the message.
    pub fn on_placed(&mut self, id: MessageId, range: Range<u64>) {
        if let Some(message) = self.messages.get_mut(&id) {
            message.arrived.insert(range, |_| {});
        }
    }

    /// Fails the posted receives, of one channel or of all. Messages that are here in full stay, since their sender
    /// was told that they arrived; one that only waited to be settled is done, as the carrier has been dropped.
    pub fn abandon(&mut self, channel: Option<u32>, failure: &Failure, events: &mut VecDeque<Event>) {
        self.divided.retain(|id, _| channel.is_some_and(|channel| channel != id.stream.channel));
        let mut keeps_order = FxHashSet::default();
        self.messages.retain(|id, message| {
            if channel.is_some_and(|channel| channel != id.stream.channel) {
                return true;
            }
            self.partial -= usize::from(message.is_partial());
            events.push_back(match message.target {
                Target::Stash(_) if !message.is_partial() => {
                    keeps_order.insert(id.stream);
                    return true;
                }
                Target::Stash(stash) => {
                    let cost = message.total.unwrap_or(0) + EAGER_OVERHEAD;
                    (self.stashed, self.released) = (self.stashed - cost, self.released + cost);
                    Event::Release { stash }
                }
                Target::Receive { op, .. } => match message.whole() {
                    Some(len) => Event::Done { op, len },
                    None => Event::Failed { op, connection: self.connection, failure: failure.clone() },
                },
            });
            false
        });
        self.streams
            .retain(|stream, _| channel.is_some_and(|ended| ended != stream.channel) || keeps_order.contains(stream));
    }

    /// Drops the whole messages that an abandoned channel still holds.
    pub fn discard_unmatched(&mut self, channel: u32, events: &mut VecDeque<Event>) {
        for (_, message) in self.messages.extract_if(|id, _| id.stream.channel == channel) {
            if let (Target::Stash(stash), Some(total)) = (message.target, message.total) {
                self.stashed -= total + EAGER_OVERHEAD;
                self.released += total + EAGER_OVERHEAD;
                events.push_back(Event::Release { stash });
            }
        }
        self.streams.retain(|stream, _| stream.channel != channel);
    }

    /// Gives back the credit of an abandoned channel's messages that never came. The peer `spent` this much in all.
    pub fn settle(&mut self, channel: u32, spent: u64) {
        let unseen = spent.saturating_sub(self.charged.remove(&channel).unwrap_or(0));
        self.released += unseen.min(self.allowance);
    }
}

fn counters(streams: &mut FxHashMap<Stream, Counters>, stream: Stream, first: Sequence) -> Option<&mut Counters> {
    if streams.len() >= STREAMS_MAX {
        return streams.get_mut(&stream);
    }
    Some(streams.entry(stream).or_insert(Counters { next: first, announced: None, told: true }))
}
