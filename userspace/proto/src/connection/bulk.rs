//! A connection's use of the placement lane: which messages take it, and its chunks both ways.

use super::{Connection, Context, State};
use crate::lane::Outcome;
use crate::limits::BULK_MIN;
use crate::piece::{Piece, Purpose};
use crate::policy::Policy;
use crate::sockets::{Choice, Receipts, Request, Route, Sockets};
use crate::tuning::bulk::BATCH_MIN;
use crate::wire::{ChunkHeader, Control, Header, Receipt, Writer};
use crate::{BulkLink, Class, Discard, Ecn, Event, Instant, PathId, SocketId, Transmit};

/// The sockets' lane, each way.
#[derive(Debug)]
pub(crate) struct Tcp {
    pub link: BulkLink,
    pub(super) bulk: Option<Box<Bulk>>,
    pub(super) receipts: Receipts,
}

impl Tcp {
    pub(super) fn new(link: BulkLink) -> Self {
        Self { link, bulk: None, receipts: Receipts::default() }
    }
}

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
        let (gives_way, is_high) = (self.gives_way(), self.lane.class == Class::High);
        Route { min_rtt: self.lane.min_rtt(), gives_way, is_high, paths: context.paths_per_peer }
    }

    fn gives_way(&self) -> bool {
        self.lane.class < if self.lane.scheduled { Class::High } else { Class::Normal }
    }

    /// The datagram lane gives way to other jobs more finely, and it is its paths that a scheduler was told of.
    fn may_use_sockets(&self) -> bool {
        let is_ordered = self.lane.scheduled || self.gives_way();
        let is_allowed = self.tcp.link == BulkLink::Sockets || (self.tcp.link == BulkLink::Measured && !is_ordered);
        is_allowed && !self.lane.is_local() && self.rdma.carrier.is_none() && !self.rdma.is_awaited
    }

    pub(super) fn sends_by_sockets(&self) -> bool {
        let is_chosen = |bulk: &Bulk| self.tcp.link == BulkLink::Sockets || bulk.choice.uses_sockets();
        self.tcp.bulk.as_ref().is_some_and(|bulk| is_chosen(bulk) && bulk.sockets.has_usable())
            && self.may_use_sockets()
    }

    /// Whether the outbox's next piece is for the sockets. Until one is open, datagrams take it.
    pub(super) fn next_is_for_sockets(&mut self, now: Instant, context: &mut Context) -> bool {
        let (next, small) = (self.messages.outbox.next_message_len(), self.messages.outbox.small_count());
        let in_batch = small >= BATCH_MIN || self.tcp.bulk.as_ref().is_some_and(|bulk| bulk.is_in_batch && small > 0);
        self.tcp.bulk.iter_mut().for_each(|bulk| bulk.is_in_batch = in_batch);
        if next.is_none_or(|len| len < BULK_MIN && !in_batch) || !self.may_use_sockets() {
            return false;
        }
        let route = self.route(context);
        let Bulk { sockets, choice, .. } = &mut **self.tcp.bulk.get_or_insert_default();
        choice.on_sent(now, next.unwrap_or(0));
        let wants_trial = self.tcp.link == BulkLink::Measured && choice.wants_trial();
        if wants_trial && (choice.uses_sockets() || sockets.has_usable()) {
            choice.begin_trial();
        } else if !sockets.has_usable() && (self.tcp.link == BulkLink::Sockets || wants_trial || choice.uses_sockets())
        {
            sockets.dial(now, route);
            self.pass_on_requests(context);
        }
        self.sends_by_sockets()
    }

    /// `None` while the sockets are full.
    pub(super) fn write_chunk(&mut self, now: Instant, out: &mut Writer, context: &mut Context) -> Option<Transmit> {
        let route = self.route(context);
        let chosen = self.tcp.bulk.as_mut()?.sockets.choose(now, route);
        self.pass_on_requests(context);
        let (socket, limit) = chosen?;
        self.messages.outbox.drop_copies();
        let (piece, purpose) = self.messages.outbox.take(limit)?;
        let (data, payload) = self.messages.outbox.describe(piece)?;
        let header = self.tcp.bulk.as_mut()?.sockets.on_sent(now, socket, piece);
        let class = self.lane.class;
        ChunkHeader { receipt: self.tcp.receipts.take(), ..header }.write(
            out,
            self.handshake.peer_token,
            class.to_wire(),
            self.handshake.lane,
        );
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
        } else if !self.tcp.receipts.on_chunk(now, &chunk, data.eager) {
            return Err(Discard::Duplicate);
        }
        self.confirm(now, context);
        self.liveness.on_heard(now);
        self.grants.peer_class = Class::from_wire(header.class);
        chunk.receipt.into_iter().for_each(|receipt| self.on_receipt(now, receipt, context));
        self.messages.received += payload.len() as u64;
        self.on_data(now, &data, payload, false, context);
        self.count_as_sender(context);
        Ok(())
    }

    pub(super) fn on_receipt(&mut self, now: Instant, Receipt { socket, number }: Receipt, context: &mut Context) {
        let route = self.route(context);
        if let Some(bulk) = &mut self.tcp.bulk {
            bulk.sockets.on_receipt(now, socket, number, route, &mut context.scratch.outcomes);
            self.apply_chunk_outcomes(now, context);
        }
    }

    /// Receipts that found no chunk to ride on go as controls.
    pub(super) fn queue_receipts(&mut self) {
        while let Some(receipt) = self.tcp.receipts.take() {
            self.queue_control(Control::Receipt(receipt));
        }
    }

    pub fn on_socket(&mut self, now: Instant, id: SocketId, is_open: bool, context: &mut Context) {
        match &mut self.tcp.bulk {
            Some(bulk) if self.failure.is_none() && is_open => bulk.sockets.on_opened(id),
            Some(bulk) if self.failure.is_none() => bulk.sockets.on_closed(now, id, &mut context.scratch.outcomes),
            _ => {}
        }
        self.apply_chunk_outcomes(now, context);
    }

    pub(super) fn sockets_deadline(&self, context: &Context) -> Option<Instant> {
        self.tcp.bulk.as_ref()?.sockets.deadline(self.route(context))
    }

    pub(super) fn watch_sockets(&mut self, now: Instant, context: &mut Context) {
        let (route, answered) = (self.route(context), self.liveness.answered);
        if let (Some(bulk), State::Open) = (&mut self.tcp.bulk, &self.state) {
            self.signals.ping_owed |= bulk.sockets.on_timeout(now, answered, route, &mut context.scratch.outcomes);
            self.apply_chunk_outcomes(now, context);
            self.pass_on_requests(context);
        }
    }

    fn apply_chunk_outcomes(&mut self, now: Instant, context: &mut Context) {
        for outcome in context.scratch.outcomes.drain(..) {
            match outcome {
                Outcome::Delivered(piece) => {
                    self.on_delivered(now, piece, &mut context.events);
                    self.liveness.unstick(|stuck| self.messages.outbox.unacked(stuck).is_none());
                }
                Outcome::Lost(piece) if self.messages.outbox.unacked(piece).is_some() => {
                    self.messages.outbox.on_lost(piece)
                }
                Outcome::Lost(_) | Outcome::Resend(_) => {}
            }
        }
    }

    /// Call it before the outbox hears of the piece.
    pub(super) fn time_delivery(&mut self, now: Instant, piece: Piece) {
        if let Some(bulk) = &mut self.tcp.bulk {
            let bytes = self.messages.outbox.unacked(piece).map_or(0, |_| piece.len.into());
            bulk.choice.on_delivered(
                now,
                bytes,
                self.messages.outbox.backlog() + self.lane.in_flight() + bulk.sockets.in_flight() > 0,
                self.lane.min_rtt(),
            );
        }
    }

    fn pass_on_requests(&mut self, context: &mut Context) {
        let connection = self.id;
        let requests = self.tcp.bulk.iter_mut().flat_map(|bulk| bulk.sockets.requests.drain(..));
        context.events.extend(requests.map(|request| match request {
            Request::Dial(socket) => Event::Dial { connection, socket },
            Request::Close(socket) => Event::HangUp { connection, socket },
        }));
    }
}
