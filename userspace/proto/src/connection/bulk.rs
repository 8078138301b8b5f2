//! A connection's use of the placement lane: which messages take it, and its chunks both ways.

use super::piece::{Piece, Purpose};
use super::{Connection, Context, State};
use crate::lane::Outcome;
use crate::limits::BULK_MIN;
use crate::policy::Policy;
use crate::sockets::{Choice, Request, Route, Sockets};
use crate::wire::{ChunkHeader, Control, Header, Receipt, Writer};
use crate::{BulkLink, Class, Discard, Ecn, Event, Instant, PathId, SocketId, Transmit};

/// So many small messages that are ready together count as bulk.
const BATCH_MIN: usize = 8;

/// Made for the first message that could go by sockets.
#[derive(Debug, Default)]
pub(super) struct Bulk {
    pub sockets: Sockets,
    choice: Choice,
    /// Small messages were queued as a batch, and some still are.
    is_in_batch: bool,
}

impl<P: Policy> Connection<P> {
    fn route(&self, context: &Context) -> Route {
        Route { min_rtt: self.lane.min_rtt(), class: self.lane.class, paths: context.paths_per_peer }
    }

    /// The datagram lane is what gives way to other jobs and keeps to a scheduler's paths.
    fn may_use_sockets(&self) -> bool {
        let is_ordered = self.lane.scheduled || matches!(self.lane.class, Class::Low | Class::Background);
        let is_allowed = self.bulk_link == BulkLink::Sockets || (self.bulk_link == BulkLink::Measured && !is_ordered);
        is_allowed && !self.lane.is_local() && self.carrier.is_none() && !self.awaits_carrier
    }

    pub(super) fn sends_by_sockets(&self) -> bool {
        let is_chosen = |bulk: &Bulk| self.bulk_link == BulkLink::Sockets || bulk.choice.uses_sockets();
        self.bulk.as_ref().is_some_and(|bulk| is_chosen(bulk) && bulk.sockets.has_usable()) && self.may_use_sockets()
    }

    /// Whether the outbox's next piece is for the sockets. Until one is open, datagrams take it.
    pub(super) fn next_is_for_sockets(&mut self, now: Instant, context: &mut Context) -> bool {
        let (next, small) = (self.outbox.next_message_len(), self.outbox.small_count());
        let in_batch = small >= BATCH_MIN || self.bulk.as_ref().is_some_and(|bulk| bulk.is_in_batch && small > 0);
        self.bulk.iter_mut().for_each(|bulk| bulk.is_in_batch = in_batch);
        if next.is_none_or(|len| len < BULK_MIN && !in_batch) || !self.may_use_sockets() {
            return false;
        }
        let route = self.route(context);
        let Bulk { sockets, choice, .. } = &mut **self.bulk.get_or_insert_default();
        choice.on_sent(now, next.unwrap_or(0));
        let wants_trial = self.bulk_link == BulkLink::Measured && choice.wants_trial();
        if wants_trial && (choice.uses_sockets() || sockets.has_usable()) {
            choice.begin_trial();
        } else if !sockets.has_usable() && (self.bulk_link == BulkLink::Sockets || wants_trial || choice.uses_sockets())
        {
            sockets.dial(now, route);
            self.pass_on_requests(context);
        }
        self.sends_by_sockets()
    }

    /// `None` while the sockets are full.
    pub(super) fn write_chunk(&mut self, now: Instant, out: &mut Writer, context: &mut Context) -> Option<Transmit> {
        let route = self.route(context);
        let chosen = self.bulk.as_mut()?.sockets.choose(now, route);
        self.pass_on_requests(context);
        let (socket, limit) = chosen?;
        self.outbox.drop_copies();
        let (piece, purpose) = self.outbox.take(limit)?;
        let (data, payload) = self.outbox.describe(piece)?;
        let header = self.bulk.as_mut()?.sockets.on_sent(now, socket, piece);
        let class = self.lane.class;
        ChunkHeader { receipt: self.receipts.take(), ..header }.write(out, self.peer_token, class.to_wire());
        data.write(out);
        context.stats.bytes_sent += u64::from(piece.len);
        context.stats.bytes_retransmitted += if purpose == Purpose::First { 0 } else { piece.len.into() };
        Some(Transmit {
            connection: self.id,
            path: PathId(0),
            ecn: Ecn::NotCapable,
            class,
            head: out.len(),
            payload: Some(payload),
            bulk: false,
            carried: false,
            write: None,
            socket: Some(socket),
        })
    }

    /// The driver closes the socket of a chunk that is discarded, which tells its sender.
    pub(super) fn on_chunk(
        &mut self,
        now: Instant,
        header: Header,
        head: &[u8],
        len: usize,
        context: &mut Context,
    ) -> Result<(), Discard> {
        let (chunk, data, payload) = ChunkHeader::parse(header, head, len).ok_or(Discard::Malformed)?;
        if self.failure.is_some() {
            return Err(Discard::Stray);
        } else if !self.receipts.on_chunk(now, &chunk, data.eager) {
            return Err(Discard::Duplicate);
        }
        self.confirm(now);
        self.liveness.on_heard(now);
        self.peer_class = Class::from_wire(header.class);
        chunk.receipt.into_iter().for_each(|receipt| self.on_receipt(now, receipt, context));
        self.received += payload.len() as u64;
        self.on_data(now, &data, payload, false, context);
        self.count_as_sender(context);
        Ok(())
    }

    pub(super) fn on_receipt(&mut self, now: Instant, Receipt { socket, number }: Receipt, context: &mut Context) {
        let route = self.route(context);
        if let Some(bulk) = &mut self.bulk {
            bulk.sockets.on_receipt(now, socket, number, route, &mut context.scratch.outcomes);
            self.apply_chunk_outcomes(now, context);
        }
    }

    /// Receipts that found no chunk to ride on go as controls.
    pub(super) fn queue_receipts(&mut self) {
        while let Some(receipt) = self.receipts.take() {
            self.queue_control(Control::Receipt(receipt));
        }
    }

    pub fn on_socket(&mut self, now: Instant, id: SocketId, is_open: bool, context: &mut Context) {
        match &mut self.bulk {
            Some(bulk) if self.failure.is_none() && is_open => bulk.sockets.on_opened(id),
            Some(bulk) if self.failure.is_none() => bulk.sockets.on_closed(now, id, &mut context.scratch.outcomes),
            _ => {}
        }
        self.apply_chunk_outcomes(now, context);
    }

    pub(super) fn sockets_deadline(&self, context: &Context) -> Option<Instant> {
        self.bulk.as_ref()?.sockets.deadline(self.route(context))
    }

    pub(super) fn watch_sockets(&mut self, now: Instant, context: &mut Context) {
        let (route, answered) = (self.route(context), self.liveness.answered);
        if let (Some(bulk), State::Open) = (&mut self.bulk, &self.state) {
            self.ping_owed |= bulk.sockets.on_timeout(now, answered, route, &mut context.scratch.outcomes);
            self.apply_chunk_outcomes(now, context);
            self.pass_on_requests(context);
        }
    }

    fn apply_chunk_outcomes(&mut self, now: Instant, context: &mut Context) {
        for outcome in context.scratch.outcomes.drain(..) {
            match outcome {
                Outcome::Delivered(piece) => {
                    self.on_delivered(now, piece, &mut context.events);
                    self.liveness.unstick(|stuck| self.outbox.unacked(stuck).is_none());
                }
                Outcome::Lost(piece) if self.outbox.unacked(piece).is_some() => self.outbox.on_lost(piece),
                Outcome::Lost(_) | Outcome::Resend(_) => {}
            }
        }
    }

    /// Call it before the outbox hears of the piece.
    pub(super) fn time_delivery(&mut self, now: Instant, piece: Piece) {
        if let Some(bulk) = &mut self.bulk {
            let bytes = self.outbox.unacked(piece).map_or(0, |_| piece.len.into());
            bulk.choice.on_delivered(
                now,
                bytes,
                self.outbox.backlog() + self.lane.in_flight() + bulk.sockets.in_flight() > 0,
            );
        }
    }

    fn pass_on_requests(&mut self, context: &mut Context) {
        let connection = self.id;
        let requests = self.bulk.iter_mut().flat_map(|bulk| bulk.sockets.requests.drain(..));
        context.events.extend(requests.map(|request| match request {
            Request::Dial(socket) => Event::Dial { connection, socket },
            Request::Close(socket) => Event::HangUp { connection, socket },
        }));
    }
}
