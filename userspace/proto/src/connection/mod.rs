//! One connection: its life from handshake to close, and the operations on it.

mod bulk;
mod carrier;
mod channels;
mod context;
mod ending;
mod grants;
mod handshake;
mod inbox;
mod liveness;
mod messages;
mod outbox;

mod queues;
mod receive;
mod signals;
mod train;
mod transmit;
mod writes;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use crate::limits::UNSCHEDULED;
use crate::piece::Piece;
pub(crate) use context::Context;
pub(crate) use handshake::Handshake;
pub(crate) use liveness::ping_interval;
pub(crate) use outbox::Send;
pub(crate) use train::{Receiving, Sending};

use self::bulk::Tcp;
use self::carrier::Rdma;
use self::grants::Grants;
use self::handshake::HELLO_INTERVAL_MIN;
use self::liveness::Liveness;
use self::messages::Messages;
use self::signals::Signals;
use self::transmit::Run;
use self::writes::Arrived;
use crate::lane::{Lane, Outcome};
use crate::paths::Paths;
use crate::policy::Policy;
use crate::sockets::Sockets;
use crate::{Address, Class, ConnectionId, Event, Failure, Instant, PathId, PeerReport, PeerState};

#[derive(Debug)]
enum State {
    /// The peer has not yet shown that it knows our token.
    Greeting {
        next_hello: Instant,
        interval: Duration,
    },
    Open,
    /// Every operation has failed, and the peer is being told why.
    Closing {
        cause: String,
        next_close: Instant,
        attempts_left: u32,
        first_close: Option<u64>,
        /// The peer is silent, and is to be told again if that changes.
        may_remind: bool,
    },
    Closed {
        /// What to tell a peer that was given up, if it is heard again.
        reminder: Option<String>,
    },
}

#[derive(Debug)]
pub(crate) struct Connection<P> {
    id: ConnectionId,
    pub handshake: Handshake,
    state: State,
    /// Why new operations fail, once they do.
    failure: Option<Failure>,
    liveness: Liveness,
    messages: Messages,
    signals: Signals,
    /// The datagram lane, the chunk that it is sending, and the credit that it grants.
    lane: Lane<P>,
    run: Run,
    grants: Grants,
    /// The placement lane, on sockets or on a carrier.
    pub tcp: Tcp,
    pub rdma: Rdma,
}

impl<P: Policy> Connection<P> {
    pub fn new(now: Instant, id: ConnectionId, handshake: Handshake, policy: P, context: &Context) -> Self {
        let (settings, peer) = (&context.settings, handshake.peer);
        let prefers_steered = settings.sends_steered && peer.main().steered_port != peer.main().plain_port;
        let seed = handshake.token.0.rotate_left(32) ^ peer.identity.endpoint;
        let paths = Paths::new(context.paths_per_peer, prefers_steered, seed);
        let mut lane = Lane::new(policy, paths, settings.first_packet);
        (lane.class, lane.scheduled) = (context.class, context.scheduled);
        Self {
            id,
            handshake,
            state: State::Greeting { next_hello: now, interval: HELLO_INTERVAL_MIN },
            failure: None,
            liveness: Liveness::new(now),
            messages: Messages::new(id, settings),
            signals: Signals::default(),
            lane,
            run: Run::default(),
            grants: Grants::default(),
            tcp: Tcp::new(settings.bulk_link),
            rdma: Rdma::default(),
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed { .. })
    }

    /// Why it ended, once nothing else about it matters.
    pub fn outcome(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|_| self.is_closed() && self.stashed() == 0)
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn owes_ack(&self) -> bool {
        self.lane.acks.is_pending()
    }

    /// Whether an acknowledgement waits for a reply, while the peer may be doing the same with this end's.
    pub fn withholds_ack(&self) -> bool {
        (self.lane.acks.awaits_reply() || self.tcp.receipts.deadline().is_some()) && self.in_flight() > 0
    }

    pub fn release_ack(&mut self, now: Instant) {
        self.lane.acks.make_due(now);
        self.tcp.receipts.release(now);
    }

    #[inline]
    fn of_sockets(&self, count: impl FnOnce(&Sockets) -> u64) -> u64 {
        self.tcp.bulk.as_ref().map_or(0, |bulk| count(&bulk.sockets))
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.lane.in_flight() + self.of_sockets(Sockets::in_flight)
    }

    fn sent(&self) -> u64 {
        self.lane.sent + self.of_sockets(Sockets::sent)
    }

    pub fn has_unfinished_sends(&self) -> bool {
        let owes_cause = self.failure.is_none() && self.messages.closed_channels.has_untold_cause();
        !self.messages.outbox.is_empty()
            || !self.messages.held.is_empty()
            || self.rdma.writes.has_unsettled()
            || owes_cause
    }

    pub fn stashed(&self) -> u64 {
        self.messages.inbox.stashed()
    }

    pub fn limit_paths(&mut self, count: usize) {
        if self.rdma.carrier.is_none() {
            self.lane.paths.limit(count);
        }
    }

    pub fn class(&self) -> Class {
        self.lane.class
    }

    pub fn set_class(&mut self, class: Class, scheduled: bool) {
        (self.lane.class, self.lane.scheduled) = (class, scheduled);
    }

    /// A carrier's paths are not ports, so they are left alone.
    pub fn restrict_paths(&mut self, is_allowed: impl Fn(PathId) -> bool) {
        if self.rdma.carrier.is_none() {
            self.lane.paths.restrict(is_allowed);
        }
    }

    /// Whether data is ready for the network or in it.
    pub fn loads_network(&self) -> bool {
        self.failure.is_none() && !self.lane.is_local() && self.messages.outbox.backlog() + self.in_flight() > 0
    }

    /// The peer, and the payload that has gone to it over the network.
    pub fn network_bytes(&self) -> Option<(Address, u64)> {
        (!self.lane.is_local()).then_some((self.handshake.peer, self.sent()))
    }

    pub fn make_local(&mut self, datagram: usize, window: u64) {
        self.lane.make_local(datagram, window);
    }

    pub fn report(&self) -> PeerReport {
        let (rtt, min_rtt) = self.lane.measured_rtts().unwrap_or_default();
        PeerReport {
            state: match self.state {
                State::Greeting { .. } => PeerState::Connecting,
                State::Open => PeerState::Open,
                State::Closing { .. } | State::Closed { .. } => PeerState::Ended,
            },
            bytes_sent: self.sent(),
            bytes_received: self.messages.received,
            bytes_lost: self.lane.lost + self.of_sockets(Sockets::lost),
            rtt,
            min_rtt,
            datagram: self.lane.datagram(),
            in_flight: self.in_flight(),
            by_sockets: self.sends_by_sockets(),
            backlog: self.messages.outbox.backlog(),
            bond: self.handshake.bond(),
            paths: self.lane.paths.report(),
            sockets: self.tcp.bulk.as_ref().map_or(Vec::new(), |bulk| bulk.sockets.report()),
        }
    }

    #[inline]
    fn on_delivered(&mut self, now: Instant, piece: Piece, events: &mut VecDeque<Event>) {
        self.time_delivery(now, piece);
        if let Some((id, op, len)) = self.messages.outbox.on_delivered(piece) {
            self.on_arrived(Arrived { id, op, len, at: now }, events);
        }
    }

    /// Acts on what the lane learnt from an acknowledgement or a timer.
    fn apply_outcomes(&mut self, now: Instant, context: &mut Context) {
        for outcome in context.scratch.outcomes.drain(..) {
            match outcome {
                Outcome::Delivered(piece) => {
                    self.on_delivered(now, piece, &mut context.events);
                    self.rdma.writes.size.on_delivered(piece.len.into(), self.lane.payload());
                    // Small messages that get through say nothing of a route that drops full packets.
                    self.liveness.unstick(|stuck| {
                        u64::from(piece.len) >= self.lane.payload().min(stuck.len.into())
                            || self.messages.outbox.unacked(stuck).is_none()
                    });
                }
                Outcome::Lost(piece) if !piece.redundant && self.messages.outbox.unacked(piece).is_some() => {
                    self.liveness.on_lost(now, piece);
                    self.messages.outbox.on_lost(piece);
                    if self.rdma.carrier.is_some() {
                        self.rdma.writes.size.on_lost(piece.len.into());
                    }
                }
                Outcome::Lost(_) => {}
                Outcome::Resend(control) => self.queue_control(control),
            }
        }
        if self.rdma.writes.has_unsettled() {
            self.settle(context);
        }
        self.lane.inform_policy(now, self.messages.outbox.backlog(), &mut context.scratch);
    }
}
