//! The engine: one run-to-completion pass between the links, the protocol and the users' memory.
//!
//! An endpoint's engines each have a queue of every NIC, and share one [`State`]. They make their system calls, which
//! are most of a packet's cost, outside its lock. Which thread runs a pass, and when it sleeps, is the [`Driver`]'s
//! business.

mod affinity;
mod batch;
mod clock;
mod crew;
mod driver;
mod lease;
mod local;
mod memory;
mod nics;
mod offload;
mod peers;
mod prefetch;
mod presence;
mod seal;
mod sleeper;
mod spin;
mod standby;
mod state;
mod streams;
mod submissions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_link::LinkError;
use braid_proto::policy::Policy;
use braid_proto::{Address, Arrival, Class, ConnectionId, Stream, Traffic};
use braid_rdma::Registration;
pub(crate) use crew::Crew;
pub(crate) use driver::Driver;
pub(crate) use lease::Lease;
pub(crate) use memory::{Action, Combine, Operation};
pub(crate) use state::Sharing;

use self::nics::Nics;
use self::presence::Report;
use self::state::{Shared, State};
use crate::direct::DeviceMemory;
use crate::{Error, PeerStats, Result, Stats};

/// Packets sent between two looks at the receive ring: about 100 µs of a copy-mode link.
const SEND_BATCH: usize = 40;

/// A batch ends at this many bytes too, which only shared memory's datagrams and RDMA's writes reach.
const SEND_BATCH_BYTES: usize = 384 << 10;

/// GSO makes packets cheap, so a batch of long sends goes on to this many bytes: three sends, as at MTU 3498. At 1500 one
/// would fill it, and a pass for each costs about 4%.
const GSO_BATCH_BYTES: usize = 128 << 10;

/// A batch of at least one full packet says what bulk costs to send; an acknowledgement or a small message does not.
const TIMED_BYTES: usize = 1024;

/// Batches received before timers fire all the same, so that a flood cannot postpone them.
const DRAIN_BATCHES: usize = 32;

/// A pause between passes that would distort a delay sample. A wake-up on a VM takes a fraction of this.
const POLLING_GAP: Duration = Duration::from_micros(400);

/// When to flush again after the link was full; no descriptor signals that it has room.
const FLUSH_RETRY: Duration = Duration::from_micros(50);

pub(crate) struct Submission {
    pub connection: ConnectionId,
    pub stream: Stream,
    pub operation: Operation,
}

/// What the threads of an endpoint's other engines should hear of.
#[derive(Clone, Copy, Default)]
pub(crate) struct News {
    /// A transfer ended, or a connection began or ended.
    pub outcome: bool,
    /// There is more to send than one batch.
    pub backlog: bool,
}

/// An [`Engine`] with its policy's type erased: one dynamic call a pass, none a packet.
pub(crate) trait Drive: Send {
    fn submit(&mut self, submission: Submission);
    /// Receives a batch and fires timers. Returns whether anything happened.
    fn receive(&mut self, now: Instant, thorough: bool) -> bool;
    /// Sends a batch. Returns whether there was anything to send.
    fn transmit(&mut self) -> bool;
    /// Follows a pass that found nothing. Returns whether it sent an acknowledgement that had waited for a reply.
    fn on_idle(&mut self, now: Instant) -> bool;
    /// Bytes that have crossed the network either way since the last call.
    fn take_moved(&mut self) -> usize;
    /// What has happened since the last call.
    fn take_news(&mut self) -> News;
    /// When the next pass is due. Time until then does not count as a polling gap.
    fn prepare_to_sleep(&mut self) -> Option<Instant>;
    fn connect(&mut self, peer: &Address, name: Option<&str>) -> Result<ConnectionId>;
    /// Lets go of what was left unreceived on ended connections to these peers.
    fn move_on(&mut self, peers: &mut dyn Iterator<Item = &Address>);
    fn on_report(&mut self, report: Report);
    fn can_accept(&self) -> bool;
    fn accept(&mut self) -> Result<Option<(ConnectionId, Address)>>;
    fn close_channel(&mut self, connection: ConnectionId, channel: u32, cause: &str);
    fn close(&mut self, error: Error);
    /// False if the change could not be made.
    fn share(&mut self, change: Sharing) -> bool;
    fn class(&self) -> Class;
    fn traffic(&self) -> Traffic;
    fn register_device(&self, memory: &dyn DeviceMemory) -> Result<Registration>;
    fn is_placing(&self, connection: ConnectionId) -> bool;
    fn has_unfinished_sends(&self) -> bool;
    fn is_closed(&self) -> bool;
    /// Gives every region back without the protocol's help, before the engine is dropped.
    fn fail_all(&mut self, error: &Error);
    /// Adds this engine's own counters, and sets those that all share.
    fn count(&self, stats: &mut Stats);
    /// The connections from the `first`th on, a few at a time, so that looking never holds up packets for long.
    fn peers(&self, first: usize) -> Vec<PeerStats>;
}

struct Engine<P> {
    nics: Nics,
    shared: Arc<Shared<P>>,
    /// The first engine also reads shared memory, TCP and RDMA.
    reads_shared: bool,
    news: News,
    moved: usize,
    /// Nothing has been received since the protocol was told so.
    is_idle: bool,
    /// Until when the links are known to have been watched, by polling or by a sleeper; `None` for no limit.
    watched_until: Option<Instant>,
}

impl<P: Policy> Engine<P> {
    /// Acts on the state, unless an engine has stopped and failed everything.
    fn with_state<T>(&mut self, act: impl FnOnce(&mut State<P>, &mut Nics) -> T) -> Result<T> {
        let mut state = self.shared.lock()?;
        let outcome = act(&mut state, &mut self.nics);
        self.news.outcome |= state.take_outcome();
        Ok(outcome)
    }

    fn receive_batch(&mut self, now: Instant, thorough: bool) -> bool {
        // The lock is taken at the first datagram, after the system call that fetched the batch.
        let mut held = None;
        let received = self.nics.receive(now, thorough, |datagram, arrival| {
            self.moved += datagram.len();
            if let Ok(state) = held.get_or_insert_with(|| self.shared.lock_at(now)) {
                let braid_link::Arrival { steered, congestion_experienced, .. } = arrival;
                state.on_datagram(datagram, Arrival { steered, congestion_experienced, placed: false });
            }
        });
        self.news.outcome |= held.and_then(Result::ok).is_some_and(|mut state| state.take_outcome());
        self.survive(received).is_some_and(|count| count > 0)
    }

    /// When the last link breaks for good, the endpoint closes with its error.
    fn survive<T>(&mut self, outcome: std::result::Result<T, LinkError>) -> Option<T> {
        outcome.map_err(|error| self.close(error.into())).ok()
    }
}

impl<P: Policy> Drive for Engine<P> {
    fn submit(&mut self, submission: Submission) {
        match self.shared.lock() {
            Ok(mut state) => state.submit(submission),
            Err(error) => submission.operation.finish(Err(error)),
        }
    }

    fn receive(&mut self, now: Instant, thorough: bool) -> bool {
        let gap = self.watched_until.replace(now).map_or(Duration::ZERO, |until| now.saturating_duration_since(until));
        let late = gap >= POLLING_GAP;
        let (thorough, reads_shared) = (thorough || late, self.reads_shared);
        if late {
            let _ = self.with_state(|state, _| state.on_polling_gap(now, gap));
        }
        let mut received = self.receive_batch(now, thorough);
        let mut by_tcp = 0;
        let look = |state: &mut State<P>, _: &mut Nics| {
            received |= reads_shared && state.read_shared_links(now, thorough);
            by_tcp = std::mem::take(&mut state.streams.moved);
            state.deadline().is_some_and(|deadline| deadline <= now)
        };
        let timers_due = self.with_state(look).unwrap_or(false);
        if by_tcp > 0 {
            self.moved += by_tcp;
            self.nics.on_other_bulk(now, by_tcp);
        }
        // An acknowledgement that is already here must not be taken for lost, nor a packet that waited out a gap for slow.
        if received && (timers_due || late) {
            let shared = |state: &mut State<P>, _: &mut Nics| reads_shared && state.read_shared_links(now, false);
            (0..DRAIN_BATCHES).all(|_| self.receive_batch(now, thorough) | self.with_state(shared).unwrap_or(false));
        }
        if timers_due {
            let _ = self.with_state(|state, _| state.on_timeout(now));
        }
        self.is_idle &= !received;
        received || timers_due
    }

    fn transmit(&mut self) -> bool {
        let Ok(mut state) = self.shared.lock() else { return false };
        if !state.transport.may_transmit() && !self.nics.has_unsent() {
            return false;
        }
        let started = Instant::now();
        state.advance(started);
        let (mut packets, mut sent, mut on_network) = (0, 0, false);
        // A chunk cut in two would cost two system calls, and another engine would send its rest out of order.
        while ((packets < SEND_BATCH && sent < SEND_BATCH_BYTES)
            || state.transport.is_mid_chunk()
            || (sent < GSO_BATCH_BYTES && self.nics.ends_in_long_burst()))
            && let Some((len, is_remote)) = state.send_one(started, &mut self.nics)
        {
            (packets, sent, on_network) = (packets + 1, sent + len, on_network || is_remote);
        }
        state.flush_shared_links();
        self.news.backlog = packets >= SEND_BATCH && state.transport.may_transmit();
        drop(state);

        let flushed = self.nics.flush();
        self.survive(flushed);
        if sent >= TIMED_BYTES {
            let took = started.elapsed();
            if on_network {
                self.moved += sent;
                let _ = self.with_state(|state, _| state.transport.on_batch_sent(sent, took));
            }
            // Time spent sending is the lane's own queueing, not a pause.
            self.watched_until = self.watched_until.map(|until| until + took);
        }
        sent > 0
    }

    fn on_idle(&mut self, now: Instant) -> bool {
        !std::mem::replace(&mut self.is_idle, true)
            && self.shared.lock_at(now).is_ok_and(|mut state| state.on_idle())
            && self.transmit()
    }

    fn take_moved(&mut self) -> usize {
        std::mem::take(&mut self.moved)
    }

    fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        let mut state = self.shared.lock().ok()?;
        let unsent = self.nics.has_unsent() || state.transport.may_transmit();
        let unread = self.reads_shared && !state.ask_shared_links_to_wake();
        let soon = [unsent.then(|| Instant::now() + FLUSH_RETRY), unread.then(Instant::now)];
        self.watched_until = soon.into_iter().chain([state.deadline()]).flatten().min();
        self.watched_until
    }

    fn connect(&mut self, peer: &Address, name: Option<&str>) -> Result<ConnectionId> {
        self.with_state(|state, nics| state.connect(peer, name, nics))?
    }

    fn move_on(&mut self, peers: &mut dyn Iterator<Item = &Address>) {
        let _ = self.with_state(|state, _| peers.for_each(|peer| state.peers.move_on(peer)));
    }

    fn on_report(&mut self, report: Report) {
        let _ = self.with_state(|state, _| match report {
            Report::Presence(connection, presence) => state.on_presence(connection, presence),
            Report::Dialled(outlet, socket) => state.on_dialled(outlet, socket),
            Report::Accepted(socket) => state.streams.on_accepted(socket),
        });
    }

    fn can_accept(&self) -> bool {
        self.shared.lock().map_or(true, |state| !state.peers.incoming.is_empty() || state.peers.closed.is_some())
    }

    fn accept(&mut self) -> Result<Option<(ConnectionId, Address)>> {
        let peers = &mut self.shared.lock()?.peers;
        peers.closed.clone().map_or_else(|| Ok(peers.incoming.pop_front()), Err)
    }

    fn close_channel(&mut self, connection: ConnectionId, channel: u32, cause: &str) {
        let _ = self.with_state(|state, _| state.close_channel(connection, channel, cause));
    }

    fn close(&mut self, error: Error) {
        let _ = self.with_state(|state, _| state.close(error));
    }

    fn share(&mut self, change: Sharing) -> bool {
        self.with_state(|state, nics| state.share(change, nics)).unwrap_or(false)
    }

    fn class(&self) -> Class {
        self.shared.lock().map(|state| state.transport.class()).unwrap_or_default()
    }

    fn traffic(&self) -> Traffic {
        self.shared.lock().map(|mut state| state.traffic()).unwrap_or_default()
    }

    fn register_device(&self, memory: &dyn DeviceMemory) -> Result<Registration> {
        self.shared.lock()?.register_device(memory)
    }

    fn is_placing(&self, connection: ConnectionId) -> bool {
        self.shared.lock().is_ok_and(|state| state.is_placing(connection))
    }

    fn has_unfinished_sends(&self) -> bool {
        self.shared.lock().is_ok_and(|state| state.transport.has_unfinished_sends())
    }

    fn is_closed(&self) -> bool {
        self.shared.lock().map_or(true, |state| state.transport.is_closed())
    }

    fn fail_all(&mut self, error: &Error) {
        self.shared.fail_all(error);
    }

    fn count(&self, stats: &mut Stats) {
        self.nics.counters().for_each(|link| stats.add_link(link));
        if let Ok(state) = self.shared.lock() {
            state.count(stats);
        }
    }

    fn peers(&self, first: usize) -> Vec<PeerStats> {
        self.shared.lock().map(|state| state.peer_stats(first, &self.nics)).unwrap_or_default()
    }
}
