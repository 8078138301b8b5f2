//! One endpoint's connections, their turns and their timers.

mod links;
mod opening;
mod packets;
mod sharing;
mod table;
mod turns;

use std::collections::BTreeSet;
use std::time::Duration;

use braid_counters::Stats;
use rustc_hash::FxHashMap;

use self::opening::Latest;
use self::packets::Prediction;
use self::sharing::Activity;
pub use self::sharing::Traffic;
use self::table::Table;
use self::turns::Turns;
use crate::address::Identity;
use crate::connection::{self, Connection, Context, ping_interval};
use crate::ids::Token;
use crate::key::key_check;
use crate::limits::{DATAGRAM_MIN, PATHS_MAX};
use crate::policy::Policy;
use crate::tuning::transport::SUSPENSION;
use crate::{
    Address, Bond, ConnectionId, Division, Event, Failure, Instant, Key, OpId, PeerReport, Rail, Settings, Stream,
};

/// The largest UDP payload.
const DATAGRAM_MAX: usize = 65_507;

/// The protocol state of one endpoint.
///
/// After each call that takes `&mut self`, the driver empties [`poll_event`](Self::poll_event). After a batch of calls
/// it empties [`poll_transmit`](Self::poll_transmit), and then sleeps no later than [`deadline`](Self::deadline).
pub struct Transport<P> {
    context: Context,
    seed: Key,
    make_policy: Box<dyn FnMut() -> P + Send>,
    entries: Table<P>,
    by_token: FxHashMap<Token, ConnectionId>,
    /// By the peer's endpoint id, and on a further shard by the bond too.
    by_endpoint: FxHashMap<(u64, Option<Bond>), Latest>,
    turns: Turns,
    timers: BTreeSet<(Instant, ConnectionId)>,
    activity: Activity,
    /// The latest connection to end a turn with an acknowledgement withheld. Earlier ones are left to their timers.
    withholding: Option<ConnectionId>,
    /// The middle of a chunk, which its connection has yet to book.
    train: Prediction,
    /// Set by `close`: the cause to give to peers that connect later.
    closed: Option<String>,
}

impl<P: Policy> Transport<P> {
    /// `make_policy` is called once for each lane.
    pub fn new(mut settings: Settings, make_policy: impl FnMut() -> P + Send + 'static) -> Self {
        settings.paths = settings.paths.clamp(1, PATHS_MAX);
        settings.max_datagram = settings.max_datagram.clamp(DATAGRAM_MIN, DATAGRAM_MAX);
        let seed = Key::new(&settings.seed);
        let (endpoint, secret) = (seed.derive(b"endpoint", 0), seed.sign(b"secret", &[]));
        let identity = Identity { endpoint, secret, key_check: key_check(settings.key.as_ref(), &secret) };
        let main = Rail { ip: settings.ip, steered_port: settings.steered_port, plain_port: settings.plain_port };
        let address = Address::new(main, &settings.further_rails, settings.presence_port, identity);
        Self {
            context: Context::new(settings, address),
            seed,
            make_policy: Box::new(make_policy),
            entries: Table::default(),
            by_token: FxHashMap::default(),
            by_endpoint: FxHashMap::default(),
            turns: Turns::default(),
            timers: BTreeSet::new(),
            activity: Activity::default(),
            withholding: None,
            train: Prediction::None,
            closed: None,
        }
    }

    pub fn address(&self) -> Address {
        self.context.address
    }

    pub fn stats(&self) -> Stats {
        self.context.stats
    }

    /// Bytes of credit that unmatched messages hold now.
    pub fn stashed(&self) -> u64 {
        self.entries.iter().map(|entry| entry.connection.stashed()).sum()
    }

    pub fn report(&self, id: ConnectionId) -> PeerReport {
        self.entries.get(id).map_or_else(|tombstone| tombstone.report.clone(), |entry| entry.connection.report())
    }

    /// The connection whose packets bear `token`.
    pub fn connection_of(&self, token: u64) -> Option<ConnectionId> {
        self.by_token.get(&Token(token)).copied()
    }

    /// The cipher's key for one `epoch` of the packets that this end sends on a connection, or else receives.
    pub fn packet_key(&self, id: ConnectionId, sending: bool, epoch: u64) -> Option<[u8; 32]> {
        self.entries.get(id).ok()?.connection.handshake.packet_key(sending, epoch, &self.context)
    }

    /// Whether any connection has been encrypted, which is quicker to ask than which.
    #[inline]
    pub fn encrypts_any(&self) -> bool {
        self.context.encrypts
    }

    /// Whether the driver must encrypt the connection's packets on a network, and refuse those that are not.
    #[inline]
    pub fn encrypts(&self, id: ConnectionId) -> bool {
        self.encrypts_any() && self.entries.get(id).is_ok_and(|entry| entry.connection.handshake.is_encrypted)
    }

    /// Whether messages have come on the connection that no receive has taken.
    pub fn holds_messages(&self, id: ConnectionId) -> bool {
        self.entries.get(id).is_ok_and(|entry| entry.connection.stashed() > 0)
    }

    /// Acts on a connection, which may then have something to send. `None` if it has been buried.
    fn with<T>(&mut self, id: ConnectionId, act: impl FnOnce(&mut Connection<P>, &mut Context) -> T) -> Option<T> {
        self.book_train();
        let entry = self.entries.get_mut(id)?;
        if !std::mem::replace(&mut entry.in_turn, true) {
            self.turns.push(id, entry.connection.class());
        }
        Some(act(&mut entry.connection, &mut self.context))
    }

    /// Posts an operation, which fails if the connection has been buried.
    fn post(&mut self, id: ConnectionId, op: OpId, act: impl FnOnce(&mut Connection<P>, &mut Context)) {
        if self.with(id, act).is_none()
            && let Err(tombstone) = self.entries.get(id)
        {
            self.context.events.push_back(Event::Failed { op, connection: id, failure: tombstone.failure.clone() });
        }
    }

    /// Sends `len` bytes. They must not change until `op` is done or has failed.
    pub fn send(&mut self, id: ConnectionId, stream: Stream, len: u64, op: OpId) {
        self.post_send(id, connection::Send { stream, len, op, registered: false, division: None });
    }

    /// Like [`send`](Self::send), among shards whose connections for this one's bond are open.
    pub fn send_divided(&mut self, id: ConnectionId, stream: Stream, division: Division, op: OpId) {
        self.post_send(
            id,
            connection::Send { stream, len: division.len, op, registered: false, division: Some(division) },
        );
    }

    fn post_send(&mut self, id: ConnectionId, send: connection::Send) {
        self.post(id, send.op, |connection, context| connection.send(send, context));
    }

    /// Posts a receive for the stream's next message, of up to `capacity` bytes.
    pub fn recv(&mut self, id: ConnectionId, stream: Stream, capacity: u64, op: OpId) {
        self.post(id, op, |connection, context| connection.recv(stream, capacity, op, None, context));
    }

    /// Fails the channel's operations at both ends, now and later, with `cause`.
    pub fn close_channel(&mut self, id: ConnectionId, channel: u32, cause: &str) {
        self.with(id, |connection, context| connection.close_channel(channel, cause, context));
    }

    /// Says that the driver has nothing to do but wait, so no reply is about to carry an acknowledgement. Two ends that
    /// each wait for their own sends would otherwise wait out a timer. Returns whether there is now something to send.
    pub fn on_idle(&mut self, now: Instant) -> bool {
        let withholds = |id: &ConnectionId| self.entries.get(*id).is_ok_and(|entry| entry.connection.withholds_ack());
        let id = self.withholding.take().filter(withholds);
        id.and_then(|id| self.with(id, |connection, _| connection.release_ack(now))).is_some()
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) may have something.
    pub fn may_transmit(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Whether polling would only set timers, or send a probe, and so can wait a moment.
    #[inline]
    pub fn is_quiet(&mut self, now: Instant) -> bool {
        matches!(self.train, Prediction::None)
            && self.turns.only().and_then(|id| self.entries.get_mut(id)).is_some_and(|it| it.connection.is_quiet(now))
    }

    /// Whether the next packet continues a run on one path, which is kept in order only if one sender sends it all.
    pub fn is_mid_chunk(&self) -> bool {
        let is_mid_chunk = |id| self.entries.get(id).is_ok_and(|entry| !entry.connection.is_between_chunks());
        matches!(self.train, Prediction::Sending(_)) || self.turns.current().is_some_and(is_mid_chunk)
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.context.events.pop_front()
    }

    fn arm(&mut self, id: ConnectionId) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        let Some(deadline) = entry.connection.deadline(&self.context) else { return };
        if entry.armed.is_none_or(|armed| deadline < armed) {
            if let Some(armed) = entry.armed.replace(deadline) {
                self.timers.remove(&(armed, id));
            }
            self.timers.insert((deadline, id));
        }
    }

    /// When to call [`on_timeout`](Self::on_timeout).
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Fires the timers that are due. Receive what has arrived first, or a late wake-up looks like loss.
    pub fn on_timeout(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|&&(deadline, _)| deadline <= now) {
            self.timers.pop_first();
            self.with(id, |connection, context| connection.on_timeout(now, context));
            // The link may be too full for this connection to get a turn, and it must time out all the same.
            let Some(entry) = self.entries.get_mut(id) else { continue };
            entry.armed = None;
            if !entry.connection.is_closed() {
                let retry = now + ping_interval(self.context.settings.peer_timeout);
                entry.armed = Some(retry);
                self.timers.insert((retry, id));
            }
        }
    }

    /// Says that the driver could not poll for `gap`, ending now. Packets received at this same `now` may have waited
    /// that long, and so may the acknowledgement of anything sent before.
    pub fn on_polling_gap(&mut self, now: Instant, gap: Duration) {
        self.context.stalled_at = now;
        if gap >= SUSPENSION {
            self.entries.iter_mut().for_each(|entry| entry.connection.forgive_silence(gap, now));
        }
    }

    /// Says that putting a batch of `bytes` on the link took the driver this long.
    pub fn on_batch_sent(&mut self, bytes: usize, took: Duration) {
        let (cost, sample) = (&mut self.context.send_cost, took.as_secs_f64() / bytes.max(1) as f64);
        // The bound keeps one preemption from passing for the link's cost.
        *cost = if *cost == 0.0 { sample } else { *cost + (sample.min(2.0 * *cost) - *cost) / 16.0 };
    }

    /// Says that the peer's process is only stopped, so its silence until `now` does not count towards the time-out.
    pub fn restart_timeout(&mut self, now: Instant, id: ConnectionId) {
        self.with(id, |connection, _| connection.restart_timeout(now));
    }

    /// Says whether the peer's process is stopped. It is then probed rarely, until it is heard.
    pub fn set_stopped(&mut self, now: Instant, id: ConnectionId, is_stopped: bool) {
        self.with(id, |connection, _| connection.set_stopped(now, is_stopped));
    }

    /// Says that the peer's host knows of no such process. The connection ends in a moment, unless the peer answers.
    pub fn on_refusal(&mut self, now: Instant, id: ConnectionId) {
        self.with(id, |connection, _| connection.begin_last_call(now));
        self.arm(id);
    }

    /// Gives a peer up before its time-out. It is told if it is heard again.
    pub fn abandon(&mut self, id: ConnectionId, failure: Failure) {
        self.with(id, |connection, context| connection.abandon(failure, context));
    }

    /// Ends a connection without a word to the peer.
    pub fn fail(&mut self, id: ConnectionId, failure: Failure) {
        self.with(id, |connection, context| connection.fail(failure, context));
    }

    /// Fails every operation, now and later, and tells each peer `cause`, which is empty for an ordinary end.
    pub fn close(&mut self, now: Instant, cause: &str) {
        if self.closed.is_none() {
            self.closed = Some(cause.into());
            (0..self.entries.len() as u32).for_each(|id| self.close_connection(now, ConnectionId(id), cause));
        }
    }

    fn close_connection(&mut self, now: Instant, id: ConnectionId, cause: &str) {
        self.with(id, |connection, context| {
            connection.close(now, Failure::Closed { cause: cause.into() }, cause, context)
        });
    }

    /// Whether the connection is over and owes no packet, though a repeated close would still be answered.
    pub fn is_finished(&self, id: ConnectionId) -> bool {
        self.entries.get(id).map_or(true, |entry| entry.connection.is_closed() && !entry.connection.owes_ack())
    }

    /// Whether any send is neither done nor failed, or a peer has yet to hear why a channel was closed.
    pub fn has_unfinished_sends(&self) -> bool {
        self.entries.iter().any(|entry| entry.connection.has_unfinished_sends())
    }

    /// Whether every peer has been told of the close, or given up on.
    pub fn is_closed(&self) -> bool {
        self.closed.is_some() && self.turns.is_empty() && self.entries.iter().all(|entry| entry.connection.is_closed())
    }
}
