//! One connection: its life from handshake to close, and the operations on it.

mod bulk;
mod carrier;
mod channels;
mod ending;
mod grants;
mod inbox;
mod liveness;
mod outbox;
mod piece;
mod queues;
mod receive;
mod streak;
mod transmit;
mod writes;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use grants::UNSCHEDULED;
pub(crate) use liveness::ping_interval;
pub(crate) use outbox::Send;
pub(crate) use piece::Piece;
pub(crate) use streak::{Receiving, Sending};

use self::bulk::Bulk;
use self::carrier::Notes;
use self::channels::ClosedChannels;
use self::grants::{Account, Budget};
use self::inbox::Inbox;
use self::liveness::Liveness;
use self::outbox::Outbox;
use self::transmit::Chunk;
use self::writes::{Arrived, Writes};
use crate::ids::{Sequence, Token};
use crate::key::Key;
use crate::lane::paths::Paths;
use crate::lane::{Lane, Outcome, Scratch};
use crate::policy::Policy;
use crate::sockets::{Receipts, Sockets};
use crate::wire::{Control, Demand, Hello};
use crate::{
    Address, BulkLink, Carrier, Class, ConnectionId, Event, Failure, Instant, OpId, PathId, PeerReport, PeerState,
    Rail, Settings, Stats, Stream, Target,
};

/// A hello is repeated at intervals that double between these.
const HELLO_INTERVAL_MIN: Duration = Duration::from_millis(2);
const HELLO_INTERVAL_MAX: Duration = Duration::from_millis(100);

/// What all the connections of a transport share.
#[derive(Debug)]
pub(crate) struct Context {
    pub settings: Settings,
    pub address: Address,
    pub events: VecDeque<Event>,
    pub stats: Stats,
    /// When this host last came back from being descheduled.
    pub stalled_at: Instant,
    /// Connections that are part-way through sending to this endpoint, by class.
    senders: [usize; Class::COUNT],
    pub paths_per_peer: usize,
    pub send_cost: f64,
    pub crowded: bool,
    /// That of new connections.
    pub class: Class,
    pub scheduled: bool,
    scratch: Scratch,
    budget: Budget,
}

impl Context {
    pub fn new(settings: Settings, address: Address) -> Self {
        Self {
            paths_per_peer: settings.paths,
            settings,
            address,
            events: VecDeque::new(),
            stats: Stats::default(),
            stalled_at: Instant::default(),
            senders: [0; Class::COUNT],
            send_cost: 0.0,
            crowded: false,
            class: Class::default(),
            scheduled: false,
            scratch: Scratch::default(),
            budget: Budget::default(),
        }
    }

    /// How many senders one of `class` must share this endpoint with. Lower classes give way, so they do not count.
    fn rivals(&self, class: Class) -> usize {
        self.senders[class as usize..].iter().sum::<usize>().max(1)
    }
}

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
    peer: Address,
    /// The peer's NICs, as far as they are known.
    rails: Vec<Rail>,
    token: Token,
    /// Zero until the peer's hello arrives.
    peer_token: Token,
    state: State,
    /// Why new operations fail, once they do.
    failure: Option<Failure>,
    /// Lane 0, which all of an endpoint's engines and NICs share.
    lane: Lane<P>,
    pub bulk_link: BulkLink,
    /// Lane 1, each way.
    bulk: Option<Box<Bulk>>,
    receipts: Receipts,
    outbox: Outbox,
    inbox: Inbox,
    closed_channels: ClosedChannels,
    /// Payload bytes, repeats included.
    received: u64,
    /// Sends that were submitted before the peer's credit was known.
    held: Vec<Send>,
    /// With when it came up.
    carrier: Option<(Carrier, Instant)>,
    /// No data goes until the driver knows whether there will be a carrier.
    pub awaits_carrier: bool,
    notes: Notes,
    writes: Writes,
    controls: VecDeque<Control>,
    chunk: Option<Chunk>,
    /// The last packet ended a bulk chunk on this path, and signals are to follow it there.
    bulk_ended_on: Option<PathId>,
    paced_until: Option<Instant>,
    hello_owed: bool,
    ping_owed: bool,
    liveness: Liveness,
    account: Account,
    /// What the peer was last told of our demand for credit, and whether that must be said again.
    demand: Demand,
    demand_lost: bool,
    /// That of the peer's latest packet.
    peer_class: Class,
    counted_as_sender: Option<Class>,
}

impl<P: Policy> Connection<P> {
    pub fn new(now: Instant, id: ConnectionId, peer: Address, token: Token, policy: P, context: &Context) -> Self {
        let settings = &context.settings;
        let prefers_steered = settings.sends_steered && peer.main().steered_port != peer.main().plain_port;
        let paths =
            Paths::new(context.paths_per_peer, prefers_steered, token.0.rotate_left(32) ^ peer.identity.endpoint);
        let first_sequence = Sequence(settings.first_sequence);
        let mut lane = Lane::new(policy, paths, settings.first_packet);
        (lane.class, lane.scheduled) = (context.class, context.scheduled);
        Self {
            id,
            peer,
            rails: peer.rails(),
            token,
            peer_token: Token(0),
            state: State::Greeting { next_hello: now, interval: HELLO_INTERVAL_MIN },
            failure: None,
            lane,
            bulk_link: settings.bulk_link,
            bulk: None,
            receipts: Receipts::default(),
            outbox: Outbox::new(first_sequence),
            inbox: Inbox::new(id, first_sequence, settings.eager_credit.into()),
            closed_channels: ClosedChannels::default(),
            received: 0,
            held: Vec::new(),
            carrier: None,
            awaits_carrier: false,
            notes: Notes::default(),
            writes: Writes::default(),
            controls: VecDeque::new(),
            chunk: None,
            bulk_ended_on: None,
            paced_until: None,
            hello_owed: false,
            ping_owed: false,
            liveness: Liveness::new(now),
            account: Account::default(),
            demand: Demand::default(),
            demand_lost: false,
            peer_class: Class::default(),
            counted_as_sender: None,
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

    pub fn token(&self) -> Token {
        self.token
    }

    pub fn peer_token(&self) -> Token {
        self.peer_token
    }

    /// The cipher's key for one `epoch` of the packets that this end sends, or else receives. The tokens make it this
    /// connection's alone, since a later one between the same endpoints numbers its packets afresh.
    pub fn packet_key(&self, sending: bool, epoch: u64, context: &Context) -> [u8; 32] {
        let (own, peer) = ((context.address.identity.secret, self.token), (self.peer.identity.secret, self.peer_token));
        let ((from, from_token), (to, to_token)) = if sending { (own, peer) } else { (peer, own) };
        let numbers = [from_token.0, to_token.0, epoch].map(u64::to_le_bytes);
        let key = Key::of_endpoint(context.settings.key.as_ref(), &to);
        key.sign(b"braid packet", &[&from, numbers.as_flattened()].concat())
    }

    pub fn owes_ack(&self) -> bool {
        self.lane.acks.is_pending()
    }

    /// Whether an acknowledgement waits for a reply, while the peer may be doing the same with this end's.
    pub fn withholds_ack(&self) -> bool {
        (self.lane.acks.awaits_reply() || self.receipts.deadline().is_some()) && self.in_flight() > 0
    }

    pub fn release_ack(&mut self, now: Instant) {
        self.lane.acks.make_due(now);
        self.receipts.release(now);
    }

    #[inline]
    fn of_sockets(&self, count: impl FnOnce(&Sockets) -> u64) -> u64 {
        self.bulk.as_ref().map_or(0, |bulk| count(&bulk.sockets))
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.lane.in_flight() + self.of_sockets(Sockets::in_flight)
    }

    fn sent(&self) -> u64 {
        self.lane.sent + self.of_sockets(Sockets::sent)
    }

    pub fn has_unfinished_sends(&self) -> bool {
        let owes_cause = self.failure.is_none() && self.closed_channels.has_untold_cause();
        !self.outbox.is_empty() || !self.held.is_empty() || self.writes.has_unsettled() || owes_cause
    }

    pub fn stashed(&self) -> u64 {
        self.inbox.stashed()
    }

    pub fn limit_paths(&mut self, count: usize) {
        if self.carrier.is_none() {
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
        if self.carrier.is_none() {
            self.lane.paths.restrict(is_allowed);
        }
    }

    /// Whether data is ready for the network or in it.
    pub fn loads_network(&self) -> bool {
        self.failure.is_none() && !self.lane.is_local() && self.outbox.backlog() + self.in_flight() > 0
    }

    /// The peer, and the payload that has gone to it over the network.
    pub fn network_bytes(&self) -> Option<(Address, u64)> {
        (!self.lane.is_local()).then_some((self.peer, self.sent()))
    }

    pub fn make_local(&mut self, datagram: usize, window: u64) {
        self.lane.make_local(datagram, window);
    }

    pub fn rails(&self) -> &[Rail] {
        &self.rails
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
            bytes_received: self.received,
            bytes_lost: self.lane.lost + self.of_sockets(Sockets::lost),
            rtt,
            min_rtt,
            datagram: self.lane.datagram(),
            in_flight: self.in_flight(),
            by_sockets: self.sends_by_sockets(),
            backlog: self.outbox.backlog(),
            paths: self.lane.paths.report(),
            sockets: self.bulk.as_ref().map_or(Vec::new(), |bulk| bulk.sockets.report()),
        }
    }

    pub fn send(&mut self, send: Send, context: &mut Context) {
        let submitted = match self.failure_of(send.stream) {
            Some(failure) => Err(failure.clone()),
            None if self.peer_token == Token(0) => return self.held.push(send),
            None => self.outbox.submit(send),
        };
        self.follow_up(send.op, submitted, context);
    }

    pub fn recv(&mut self, stream: Stream, capacity: u64, op: OpId, target: Option<Target>, context: &mut Context) {
        let posted = match self.failure_of(stream) {
            Some(failure) if !self.inbox.has_whole(stream) => Err(failure.clone()),
            _ => self.inbox.post(stream, capacity, op, &mut context.events),
        };
        // Before the word that lets the sender start.
        if let (Some(target), Ok(Some(Control::Posted(_)))) = (target, &posted)
            && let Some(id) = self.inbox.expose_latest(stream)
        {
            self.queue_control(Control::Target(id, target));
        }
        self.follow_up(op, posted, context);
        self.count_as_sender(context);
    }

    /// Why a new operation on `stream` fails, if it does.
    fn failure_of(&self, stream: Stream) -> Option<&Failure> {
        self.closed_channels.failure(stream.channel).or(self.failure.as_ref())
    }

    fn follow_up(&mut self, op: OpId, outcome: Result<Option<Control>, Failure>, context: &mut Context) {
        match outcome {
            Ok(control) => control.into_iter().for_each(|control| self.queue_control(control)),
            Err(failure) => context.events.push_back(Event::Failed { op, connection: self.id, failure }),
        }
    }

    /// Running totals for one stream replace each other, so posting a pipeline's receives costs one frame.
    fn queue_control(&mut self, control: Control) {
        match (self.controls.back_mut(), control) {
            _ if self.failure.is_some() || self.notes.is_outdated(control) => {}
            (_, Control::Demand(_)) => self.demand_lost = true,
            (Some(Control::Posted(last)), Control::Posted(next))
            | (Some(Control::Announce(last)), Control::Announce(next))
                if last.stream == next.stream =>
            {
                if last.sequence.precedes(next.sequence) {
                    *last = next;
                }
            }
            (Some(Control::Receipt(last)), Control::Receipt(next)) if last.socket == next.socket => {
                last.number = last.number.max(next.number);
            }
            _ => self.controls.push_back(control),
        }
    }

    fn count_as_sender(&mut self, context: &mut Context) {
        let sending = self.failure.is_none() && (self.inbox.is_receiving() || self.account.is_hungry());
        let class = sending.then_some(self.peer_class);
        if class != self.counted_as_sender {
            self.counted_as_sender.into_iter().for_each(|was| context.senders[was as usize] -= 1);
            class.into_iter().for_each(|is| context.senders[is as usize] += 1);
            self.counted_as_sender = class;
        }
    }

    pub fn on_hello(&mut self, now: Instant, hello: &Hello, context: &mut Context) {
        if hello.echo == self.token {
            self.remind(now);
        }
        if self.is_closed() {
            return;
        }
        if self.peer_token == Token(0) {
            self.peer_token = hello.token;
            self.rails.truncate(1);
            self.rails.extend(&hello.further_rails);
            self.liveness.on_heard(now);
            self.lane.open(context.settings.max_datagram.min(hello.max_datagram.into()), hello.receive_buffer.into());
            self.outbox.on_credit(hello.credit.into());
            for send in std::mem::take(&mut self.held) {
                self.send(send, context);
            }
        }
        if hello.token == self.peer_token {
            self.hello_owed |= !hello.confirmed;
            if hello.echo == self.token {
                self.confirm(now);
            }
        }
    }

    fn confirm(&mut self, now: Instant) {
        if let State::Greeting { .. } = self.state {
            self.state = State::Open;
            self.liveness = Liveness::new(now);
        }
    }

    #[inline]
    fn on_delivered(&mut self, now: Instant, piece: Piece, events: &mut VecDeque<Event>) {
        self.time_delivery(now, piece);
        if let Some((id, op, len)) = self.outbox.on_delivered(piece) {
            self.on_arrived(Arrived { id, op, len, at: now }, events);
        }
    }

    /// Acts on what the lane learnt from an acknowledgement or a timer.
    fn apply_outcomes(&mut self, now: Instant, context: &mut Context) {
        for outcome in context.scratch.outcomes.drain(..) {
            match outcome {
                Outcome::Delivered(piece) => {
                    self.on_delivered(now, piece, &mut context.events);
                    self.writes.size.on_delivered(piece.len.into(), self.lane.payload());
                    // Small messages that get through say nothing of a route that drops full packets.
                    self.liveness.unstick(|stuck| {
                        u64::from(piece.len) >= self.lane.payload().min(stuck.len.into())
                            || self.outbox.unacked(stuck).is_none()
                    });
                }
                Outcome::Lost(piece) if !piece.redundant && self.outbox.unacked(piece).is_some() => {
                    self.liveness.on_lost(now, piece);
                    self.outbox.on_lost(piece);
                    if self.carrier.is_some() {
                        self.writes.size.on_lost(piece.len.into());
                    }
                }
                Outcome::Lost(_) => {}
                Outcome::Resend(control) => self.queue_control(control),
            }
        }
        if self.writes.has_unsettled() {
            self.settle(context);
        }
        self.lane.inform_policy(now, self.outbox.backlog(), &mut context.scratch);
    }
}
