//! The packets in the middle of a chunk, which need no decision.
//!
//! Once one has been sent or taken in the ordinary way, those that follow it at the same moment differ only in number
//! and offset. A packet train makes or recognises them without touching the connection, and is booked as a whole before
//! anything else does touch it. A chunk's last packet always goes the ordinary way.

use super::{Connection, Context};
use crate::ids::MessageId;
use crate::lane::Contents;
use crate::policy::Policy;
use crate::tuning::train::ARRIVALS_MAX;
use crate::wire::{DATA_OVERHEAD, Data, Header, Template};
use crate::{Arrival, ConnectionId, Instant, Payload, Placement, Transmit};

#[derive(Debug)]
struct Cursor {
    now: Instant,
    next_head: Template,
    next: Payload,
    /// Packets since the one that went the ordinary way, and the most that there may be.
    count: u32,
    limit: u32,
}

impl Cursor {
    fn new(now: Instant, head: &[u8], payload: Payload, limit: u64) -> Option<Self> {
        let mut next_head = Template::of(head).filter(|_| limit > 0)?;
        next_head.advance(payload.len);
        let next = Payload { offset: payload.offset + payload.len as u64, ..payload };
        Some(Self { now, next_head, next, count: 0, limit: limit as u32 })
    }

    #[inline]
    fn may_advance(&self, now: Instant) -> bool {
        self.count < self.limit && self.now == now
    }

    /// Returns the payload that it moves past.
    #[inline]
    fn advance(&mut self) -> Payload {
        let Payload { op, offset, len } = self.next;
        self.next_head.advance(len);
        (self.next.offset, self.count) = (offset + len as u64, self.count + 1);
        Payload { op, offset, len }
    }

    fn bytes(&self) -> u64 {
        u64::from(self.count) * self.next.len as u64
    }
}

#[derive(Debug)]
pub(crate) struct Sending {
    cursor: Cursor,
    first: Transmit,
}

impl Sending {
    pub fn connection(&self) -> ConnectionId {
        self.first.connection
    }

    #[inline]
    pub fn next(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        let cursor = Some(&mut self.cursor).filter(|cursor| cursor.may_advance(now))?;
        cursor.next_head.write(buffer);
        Some(Transmit { payload: Some(cursor.advance()), ..self.first })
    }

    /// The length of the packets that it has made, without their trailers.
    pub fn body_len(&self) -> u64 {
        self.cursor.bytes() + u64::from(self.cursor.count) * Template::LEN as u64
    }
}

#[derive(Debug)]
pub(crate) struct Receiving {
    cursor: Cursor,
    pub connection: ConnectionId,
    message: MessageId,
}

impl Receiving {
    /// Where the packet's payload goes, if it is the next of the train.
    #[inline]
    pub fn take(&mut self, now: Instant, head: &[u8], len: usize, arrival: Arrival) -> Option<Placement> {
        let cursor = &mut self.cursor;
        let is_next = len == Template::LEN + cursor.next.len && cursor.next_head.begins(head);
        if !is_next || !cursor.may_advance(now) || arrival.congestion_experienced || arrival.placed {
            return None;
        }
        let Payload { op, offset, .. } = cursor.advance();
        Some(Placement { op, offset, packet: Template::LEN..len })
    }
}

impl<P: Policy> Connection<P> {
    /// Follows `first`, the packet that was just written to `buffer`.
    #[inline]
    pub fn begin_sending(&self, now: Instant, first: &Transmit, buffer: &[u8]) -> Option<Sending> {
        let (chunk, payload) = self.run.chunk.as_ref().zip(first.payload.clone())?;
        // A carrier's packets each have an address of their own.
        if first.carried || first.head != Template::LEN {
            return None;
        }
        let before_last = (chunk.rest.len - 1).checked_div(payload.len as u32)?;
        Some(Sending { cursor: Cursor::new(now, buffer, payload, before_last.into())?, first: first.clone() })
    }

    pub fn book_sent(&mut self, Sending { cursor, .. }: &Sending, context: &mut Context) {
        let Some(chunk) = self.run.chunk.as_mut().filter(|_| cursor.count > 0) else { return };
        let (piece, datagram) = (chunk.cut(cursor.bytes()), cursor.next.len + DATA_OVERHEAD);
        context.stats.packets_sent += u64::from(cursor.count);
        chunk.count(piece, &mut context.stats);
        self.lane.on_sent(cursor.now, chunk.path, datagram, cursor.count, Contents::Data(piece));
    }

    /// Follows a packet that was just taken, and held only `data` with `len` bytes.
    #[inline]
    pub(super) fn begin_receiving(
        &self,
        now: Instant,
        header: Header,
        head: &[u8],
        data: &Data,
        len: usize,
    ) -> Option<Receiving> {
        if header.ack_now || self.failure.is_some() || !self.lane.acks.is_highest(header.number) {
            return None;
        }
        let (op, missing) = self.messages.inbox.missing_from(data, data.offset + len as u64)?;
        // The packet that fills the gap may complete the message.
        let limit = (missing - 1).checked_div(len as u64)?.min(ARRIVALS_MAX).min(header.number.successors());
        let cursor = Cursor::new(now, head, Payload { op, offset: data.offset, len }, limit)?;
        Some(Receiving { cursor, connection: self.id, message: data.id })
    }

    pub fn book_received(&mut self, Receiving { cursor, message, .. }: &Receiving, context: &mut Context) {
        if cursor.count > 0 {
            let end = cursor.next.offset;
            self.lane.acks.on_successors(cursor.now, cursor.count);
            self.count_arrivals(cursor.count, cursor.bytes(), context);
            self.messages.inbox.on_placed(*message, end - cursor.bytes()..end);
            self.count_as_sender(context);
        }
    }
}
