//! Choosing and writing a connection's next packet.

use braid_counters::Stats;

use super::ending::{CLOSE_INTERVAL_MAX, CLOSE_INTERVAL_MIN};
use super::handshake::HELLO_INTERVAL_MAX;
use super::{Connection, Context, State};
use crate::ids::Token;
use crate::lane::Contents;
use crate::piece::{Piece, Purpose};
use crate::policy::{Permit, Policy};
use crate::tuning::transmit::{BULK_PACKETS, RIDING_CONTROLS_MAX, RUN_MAX, TRAILED_ABOVE};
use crate::wire::{self, CONTROL_MAX, Control, DATA_HEADER, Demand, Header, Kind, TRAILER, Writer};
use crate::{BulkLink, Ecn, Failure, Instant, PathId, Payload, Transmit};

/// Controls fill a packet without data only this far, which every IPv4 route carries. Only lost data puts the path MTU
/// in doubt, so a larger packet of controls could be lost for ever.
const SIGNALS_MAX: usize = 576 - 28;

/// Where the datagram lane stands in its sending.
#[derive(Debug, Default)]
pub(super) struct Run {
    pub chunk: Option<Chunk>,
    /// The last packet ended a bulk chunk on this path, and signals are to follow it there.
    bulk_ended_on: Option<PathId>,
    pub paced_until: Option<Instant>,
}

/// What is left of a run of packets on one path.
#[derive(Debug)]
pub(super) struct Chunk {
    pub rest: Piece,
    pub path: PathId,
    purpose: Purpose,
    started: bool,
    bulk: bool,
    /// Signals wait for its end.
    is_trailed: bool,
}

impl Chunk {
    /// Takes the next `limit` bytes, or all that are left.
    #[inline]
    pub fn cut(&mut self, limit: u64) -> Piece {
        let piece = self.rest.split_to(limit);
        Piece { redundant: matches!(self.purpose, Purpose::Copy(_)), ends_chunk: self.rest.len == 0, ..piece }
    }

    #[inline]
    pub fn count(&self, sent: Piece, stats: &mut Stats) {
        stats.bytes_sent += u64::from(sent.len);
        if self.purpose != Purpose::First {
            stats.bytes_retransmitted += u64::from(sent.len);
        }
    }
}

impl<P: Policy> Connection<P> {
    pub fn poll_transmit(&mut self, now: Instant, buffer: &mut [u8], context: &mut Context) -> Option<Transmit> {
        let out = &mut Writer::new(buffer);
        match &mut self.state {
            State::Greeting { next_hello, interval } if *next_hello <= now => {
                *next_hello = now + *interval;
                *interval = (2 * *interval).min(HELLO_INTERVAL_MAX);
                Some(self.write_hello(out, context))
            }
            _ if self.handshake.hello_owed => Some(self.write_hello(out, context)),
            State::Greeting { .. } => None,
            State::Open => self.write_next(now, out, context),
            State::Closing { .. } => self.write_close(now, out, context),
            State::Closed { .. } => self.lane.acks.is_pending().then(|| self.write_signals(now, out, None, context)),
        }
    }

    /// Whether the connection is between two chunks, where another may take its turn.
    pub fn is_between_chunks(&self) -> bool {
        self.run.chunk.is_none() && (self.run.bulk_ended_on.is_none() || !matches!(self.state, State::Open))
    }

    /// Whether it has nothing to send now, but perhaps a probe.
    pub fn is_quiet(&mut self, now: Instant) -> bool {
        let owes_signals = self.handshake.hello_owed
            || self.signals.ping_owed
            || !self.signals.controls.is_empty()
            || self.lane.acks.is_due(now)
            || self.tcp.receipts.deadline().is_some_and(|deadline| deadline <= now);
        matches!(self.state, State::Open)
            && self.is_between_chunks()
            && !owes_signals
            && !self.messages.outbox.has_work()
    }

    fn write_close(&mut self, now: Instant, out: &mut Writer, context: &mut Context) -> Option<Transmit> {
        let State::Closing { cause, next_close, attempts_left, first_close, may_remind } = &mut self.state else {
            return None;
        };
        if now < *next_close {
            return None;
        }
        let abandons = self.failure.as_ref().is_some_and(|failure| failure.is_transient() || *failure == Failure::Gone);
        if *attempts_left == 0 {
            self.state = State::Closed { reminder: may_remind.then(|| std::mem::take(cause)) };
            return None;
        }
        *attempts_left -= 1;
        *next_close = now + self.lane.probe_timeout().clamp(CLOSE_INTERVAL_MIN, CLOSE_INTERVAL_MAX);
        if self.handshake.peer_token == Token(0) {
            return Some(self.write_hello(out, context));
        }
        first_close.get_or_insert(self.lane.next_number().0);
        let cause = cause.clone();
        // The peer's sends fail when it reads this, so first it must learn of all that did arrive.
        self.write_header(out, true);
        self.lane.acks.repeat_everything(now);
        self.write_ack(now, out, context);
        self.tcp.receipts.all().for_each(|receipt| Control::Receipt(receipt).write(out, &[]));
        wire::write_close(out, &cause, abandons);
        let path = self.lane.paths.random();
        Some(self.finish(now, out, path, Contents::Signal, None))
    }

    fn write_next(&mut self, now: Instant, out: &mut Writer, context: &mut Context) -> Option<Transmit> {
        // As the last segment of a bulk send, signals cost no system call.
        if let Some(path) = self.run.bulk_ended_on.take() {
            return Some(self.write_signals(now, out, Some(path), context));
        }
        // A duplicate's acknowledgement may have ended the message in the middle of a chunk.
        self.run.chunk.take_if(|chunk| self.messages.outbox.describe(chunk.rest).is_none());
        if self.run.chunk.is_none() {
            if let Some(path) = self.rdma.writes.next_fence(now, || self.lane.probe_timeout()) {
                self.write_header(out, true);
                return Some(self.finish(now, out, path, Contents::Signal, None));
            }
            if let Some(probe) = self.lane.next_probe(now) {
                self.write_header(out, true);
                wire::write_padding(out, usize::from(probe.datagram).saturating_sub(TRAILER));
                return Some(self.finish(now, out, probe.path, probe.contents, None));
            }
            (self.lane.send_cost, self.lane.crowded) = (context.send_cost, context.crowded);
            if self.tcp.link == BulkLink::Datagrams || !self.next_is_for_sockets(now, context) {
                self.start_chunk(now);
                self.report_demand();
            } else if self.signals.controls.is_empty() && !self.signals.ping_owed && !self.lane.acks.is_due(now) {
                self.run.paced_until = None;
                if let Some(chunk) = self.write_chunk(now, out, context) {
                    return Some(chunk);
                }
            }
        }
        if self.tcp.receipts.deadline().is_some_and(|deadline| deadline <= now || self.run.chunk.is_some()) {
            self.queue_receipts();
        }
        let has_room = (self.run.chunk.as_ref()).is_some_and(|chunk| {
            (!chunk.started || chunk.is_trailed) && self.signals_fit_beside(chunk.rest.len.into())
        });
        let signals_due = self.lane.acks.is_due(now) || !self.signals.controls.is_empty();
        let may_wait =
            self.run.chunk.as_ref().is_some_and(|chunk| chunk.started || (chunk.is_trailed && !self.signals.ping_owed));
        if (self.signals.ping_owed || (signals_due && !has_room)) && !may_wait {
            return Some(self.write_signals(now, out, None, context));
        }
        self.write_data(now, out, has_room, context)
    }

    /// Whether a packet with this much payload has room for all the signals that are waiting.
    #[inline]
    fn signals_fit_beside(&self, payload: u64) -> bool {
        let controls =
            || self.signals.controls.iter().map(|&control| CONTROL_MAX + self.tail_of(control).len()).sum::<usize>();
        // A grant may follow the acknowledgement, and is no longer than a control.
        let signals = || (self.lane.acks.longest() + CONTROL_MAX + controls()) as u64;
        payload < self.lane.payload()
            && self.signals.controls.len() <= RIDING_CONTROLS_MAX
            && payload + signals() <= self.lane.payload()
    }

    fn tail_of(&self, control: Control) -> &[u8] {
        match control {
            Control::Reset { channel, .. } => self.messages.closed_channels.cause_to_tell(channel).as_bytes(),
            Control::Note { .. } => &self.rdma.notes.own,
            _ => &[],
        }
    }

    fn start_chunk(&mut self, now: Instant) {
        self.run.paced_until = None;
        if self.rdma.is_awaited || !self.messages.outbox.has_work() {
            return;
        }
        let packet = self.lane.payload();
        let limit = match self.lane.permit(now, self.messages.outbox.backlog()) {
            Permit::Send(bytes) => (bytes.min(RUN_MAX) / packet).max(1) * packet,
            Permit::At(release) => {
                return self.run.paced_until = Some(release.max(Instant::from_nanos(now.as_nanos() + 1)));
            }
            Permit::Blocked => return,
        };
        let Some((piece, purpose)) = self.messages.outbox.take(limit) else { return };
        let total = self.messages.outbox.describe(piece).map_or(0, |(data, _)| data.total);
        self.lane.paths.prepare_for(total >= BULK_PACKETS * packet);
        let path = match purpose {
            Purpose::Copy(original) => self.lane.paths.other_than(original),
            Purpose::First | Purpose::Repair => {
                let chosen = self.lane.policy.choose_path(&mut self.lane.paths);
                self.lane.paths.bounded(chosen)
            }
        };
        if self.lane.sees_loss(now) && !self.lane.paths.is_single {
            self.messages.outbox.offer_copy(piece, purpose, path);
        }
        let len = u64::from(piece.len);
        let bulk = self.rdma.carrier.is_none() && len >= BULK_PACKETS * packet;
        // The segments of one send have one size, but for the last: signals make that one, or ride in it.
        let is_trailed = match len % packet {
            0 => bulk && len > TRAILED_ABOVE,
            last => self.rdma.carrier.is_none() && self.lane.is_quick() && self.signals_fit_beside(last),
        };
        self.run.chunk = Some(Chunk { rest: piece, path, purpose, started: false, bulk, is_trailed });
    }

    /// Repeats the oldest unacknowledged packet on another path, outside the window. If even that goes unanswered, a
    /// small ping goes too, in case it is the size that fails.
    pub(super) fn start_tail_probe(&mut self) {
        let oldest =
            self.lane.pieces_in_flight().find_map(|(piece, path)| Some((self.messages.outbox.unacked(piece)?, path)));
        // A reliable carrier repeats its own writes, and a copy would have to be fetched from the GPU.
        let is_reliable = self.rdma.carrier.is_some_and(|(carrier, _)| carrier.reliable);
        let oldest = oldest.filter(|&(piece, _)| !is_reliable || self.place_for(piece).is_none());
        self.signals.ping_owed = oldest.is_none() || self.lane.is_silent();
        if let (Some((mut piece, original)), None) = (oldest, &self.run.chunk) {
            let (rest, path) = (piece.split_to(self.lane.payload()), self.lane.paths.other_than(original));
            self.run.chunk = Some(Chunk {
                rest,
                path,
                purpose: Purpose::Copy(original),
                started: false,
                bulk: false,
                is_trailed: false,
            });
        }
    }

    fn report_demand(&mut self) {
        if !self.lane.policy.wants_credit() {
            return;
        }
        let unsent = self.messages.outbox.backlog() + self.run.chunk.as_ref().map_or(0, |chunk| chunk.rest.len.into());
        let (sent, lost) = (self.lane.sent, self.lane.lost);
        let demand = Demand { wanted: sent + unsent, sent, settled: sent - self.lane.in_flight(), lost };
        // An empty message waits for credit too, though it adds nothing to the backlog.
        if self.grants.is_news(demand, || self.run.chunk.is_none() && self.messages.outbox.has_work()) {
            self.signals.controls.retain(|control| !matches!(control, Control::Demand(_)));
            self.signals.controls.push_back(Control::Demand(demand));
        }
    }

    fn write_data(&mut self, now: Instant, out: &mut Writer, riders: bool, context: &mut Context) -> Option<Transmit> {
        let mut chunk = self.run.chunk.take()?;
        let redundant = matches!(chunk.purpose, Purpose::Copy(_));
        // Only a write on one of the carrier's own paths can be settled, and a copy that is seldom needed is not worth it.
        let write =
            self.place_for(chunk.rest).filter(|_| !redundant && self.lane.paths.bounded(chunk.path) == chunk.path);
        let limit =
            if write.is_some() { self.rdma.writes.size.at_least(self.lane.payload()) } else { self.lane.payload() };
        let piece = chunk.cut(limit);
        let (data, payload) = self.messages.outbox.describe(piece)?;
        if write.is_some() {
            self.rdma.writes.on_written(data.id, chunk.path, self.lane.next_number());
        }
        self.write_header(out, piece.ends_chunk);
        if riders {
            self.write_riders(now, out, self.lane.datagram() - DATA_HEADER - payload.len, context);
        }
        data.write(out);
        chunk.count(piece, &mut context.stats);
        let Chunk { path, bulk, .. } = chunk;
        let has_signals = || self.lane.acks.is_pending() || !self.signals.controls.is_empty();
        if chunk.is_trailed && bulk && chunk.rest.len == 0 && has_signals() {
            self.run.bulk_ended_on = Some(path);
        }
        self.run.chunk = (chunk.rest.len > 0).then_some(Chunk { started: true, ..chunk });
        Some(Transmit { write, ..self.finish(now, out, path, Contents::Data(piece), Some(payload)) })
    }

    /// A packet with no data. These are sprayed too, or one dead link would silence the connection.
    fn write_signals(
        &mut self,
        now: Instant,
        out: &mut Writer,
        path: Option<PathId>,
        context: &mut Context,
    ) -> Transmit {
        let ping = std::mem::take(&mut self.signals.ping_owed);
        let eliciting = !self.is_closed() && (ping || !self.signals.controls.is_empty() || self.lane.ack_wants_ping());
        self.write_header(out, eliciting);
        self.write_riders(now, out, SIGNALS_MAX, context);
        let path = match path {
            Some(path) => path,
            None if ping && self.lane.is_silent() => self.lane.paths.any(),
            None => self.lane.paths.not_slow(),
        };
        self.finish(now, out, path, if eliciting { Contents::Signal } else { Contents::Ack }, None)
    }

    fn write_header(&self, out: &mut Writer, ack_now: bool) {
        let header = Header::new(Kind::Frames, self.handshake.peer_token, self.lane.next_number(), ack_now);
        Header { class: self.lane.class.to_wire(), lane: self.handshake.lane, ..header }.write(out);
    }

    /// Writes the pending acknowledgement and as many controls as fit in `room`, header and trailer included.
    fn write_riders(&mut self, now: Instant, out: &mut Writer, room: usize, context: &mut Context) {
        if self.lane.acks.is_pending() {
            self.write_ack(now, out, context);
        }
        while let Some(&control) = self.signals.controls.front() {
            let tail = self.tail_of(control);
            if out.len() + CONTROL_MAX + tail.len() + TRAILER > room {
                break;
            }
            control.write(out, tail);
            self.signals.controls.pop_front();
            self.lane.carry(control);
        }
    }

    fn write_ack(&mut self, now: Instant, out: &mut Writer, context: &mut Context) {
        if self.lane.is_very_long() {
            self.extend_credit(now, context);
        }
        let senders = context.rivals(self.grants.peer_class);
        self.lane.acks.write(now, out, self.messages.inbox.credit(), u16::try_from(senders).unwrap_or(u16::MAX));
        let share = || {
            let budget = context.budget.total(now, self.lane.min_rtt(), context.settings.receive_buffer as u64);
            (budget / senders as u64).max(self.lane.payload())
        };
        if let Some(granted) = self.grants.account.grant(share) {
            wire::write_grant(out, granted);
        }
    }

    fn finish(
        &mut self,
        now: Instant,
        out: &Writer,
        path: PathId,
        contents: Contents,
        payload: Option<Payload>,
    ) -> Transmit {
        let ecn = if payload.is_some() && self.lane.policy.wants_ecn() { Ecn::Capable } else { Ecn::NotCapable };
        let (carried, class) = (self.rdma.carrier.is_some(), self.lane.class);
        let transmit = Transmit {
            connection: self.id,
            path,
            ecn,
            class,
            head: out.len(),
            payload,
            carried,
            write: None,
            socket: None,
        };
        if !matches!(contents, Contents::Ack) {
            self.liveness.on_asked(now, self.lane.next_number());
        }
        // A write is many packets on the wire, none larger than the lane's datagram.
        let datagram = (transmit.body_len() + TRAILER).min(if carried { self.lane.datagram() } else { usize::MAX });
        self.lane.on_sent(now, path, datagram, 1, contents);
        transmit
    }
}
