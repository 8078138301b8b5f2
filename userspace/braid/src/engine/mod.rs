//! The engine: one run-to-completion pass between the links, the protocol and the users' memory.
//!
//! An endpoint has one for each of its [shards](shards). Which thread runs a pass, and when it sleeps, is the
//! [`Driver`]'s business.

mod affinity;
mod batch;
mod clock;
mod driver;
mod handover;
mod lease;
mod links;
mod memory;
mod peers;
mod prefetch;
mod presence;
mod queue;
mod report;
mod runtime;
mod seal;
mod shards;
mod sleeper;
mod spin;
mod standby;
mod state;
mod sync;
mod tuning;

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use braid_proto::{Address, ConnectionId, Stream};
use braid_rdma::{RdmaError, Registration};
pub(crate) use driver::Driver;
pub use lease::DeviceMemory;
pub(crate) use lease::Lease;
pub(crate) use memory::{Action, Combine, Operation, Owner};
pub(crate) use runtime::Runtime;
pub(crate) use shards::Task;

use self::links::{Batch, Links, PlacementLink, is_chunk};
use self::shards::Order;
use self::state::{Deferred, State};
use crate::engine::tuning::engine::{DRAIN_BATCHES, FLUSH_RETRY, POLLING_GAP, TIMED_BYTES};
use crate::{Error, Result};

pub(crate) struct Submission {
    pub connection: ConnectionId,
    pub stream: Stream,
    pub operation: Operation,
}

pub(crate) struct Engine {
    /// Before the state, so that the NIC lets go of its memory first.
    links: Links,
    pub state: State,
    /// Nothing has been received since the protocol was told so.
    is_idle: bool,
    /// Until when the links are known to have been watched, by polling or by a sleeper; `None` for no limit.
    watched_until: Option<Instant>,
}

impl Engine {
    fn new(links: Links, state: State) -> Self {
        Self { links, state, is_idle: true, watched_until: None }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.links.iter().flat_map(|link| link.descriptors()).collect()
    }

    fn placements(&mut self) -> impl Iterator<Item = &mut dyn PlacementLink> {
        self.links.iter_mut().filter_map(|link| link.placement())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Post(Submission { connection, stream, mut operation }) => {
                let may_lease = operation.len() > if operation.is_direct { 0 } else { crate::EAGER_MAX };
                let lease = |link: &mut dyn PlacementLink| link.lease(connection, &mut operation);
                let generation = may_lease.then(|| self.placements().find_map(lease)).flatten();
                self.state.post(connection, stream, operation, generation);
            }
            Order::Range(bonding, stream, range) => self.state.post_range(&bonding, stream, range),
            Order::Task(bonding, task) => self.state.perform_for(&bonding, task),
            Order::Datagram(datagram, arrival) => {
                self.state.advance(Instant::now());
                self.state.on_datagram(&datagram, arrival);
                self.is_idle = false;
            }
            Order::Close(error) => self.state.close(error.clone(), &error.to_string()),
        }
        self.settle();
    }

    /// Does what the protocol and the links have asked of each other. Every step ends with this.
    #[inline]
    fn settle(&mut self) {
        self.state.apply_events(&[]);
        while let Some(work) = self.state.deferred.pop_front() {
            self.run_deferred(work);
            self.state.apply_events(&[]);
        }
    }

    fn run_deferred(&mut self, work: Deferred) {
        match work {
            Deferred::Tell(event) => {
                _ = self.links.iter_mut().try_fold(event, |it, link| link.on_event(&mut self.state, it))
            }
            Deferred::Finish(op, result) => {
                let mut lease = self.state.memory.take_lease(op);
                self.placements().for_each(|link| link.end_lease(&mut lease));
                drop(lease);
                self.state.memory.finish(op, result);
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.links.iter().filter_map(|link| link.deadline()).chain(self.state.deadline()).min()
    }

    fn receive_batch(&mut self, now: Instant, thorough: bool) -> bool {
        let received =
            self.links.iter_mut().fold(false, |any, link| any | link.receive(&mut self.state, now, thorough));
        self.settle();
        received
    }

    /// Receives a batch and fires timers. Returns whether anything happened.
    fn receive(&mut self, now: Instant, thorough: bool) -> bool {
        let gap = self.watched_until.replace(now).map_or(Duration::ZERO, |until| now.saturating_duration_since(until));
        let (late, at) = (gap >= POLLING_GAP, self.state.advance(now));
        if late {
            self.state.transport.on_polling_gap(at, gap);
        }
        let received = self.receive_batch(now, thorough || late);
        let timers_due = self.deadline().is_some_and(|deadline| deadline <= now);
        // An acknowledgement that is already here must not be taken for lost, nor a packet that waited out a gap for slow.
        if received && (timers_due || late) {
            (0..DRAIN_BATCHES).all(|_| self.receive_batch(now, thorough || late));
        }
        if timers_due {
            self.state.on_timeout();
            self.links.iter_mut().for_each(|link| link.on_timeout(&mut self.state, now));
            self.settle();
        }
        self.is_idle &= !received;
        received || timers_due
    }

    fn has_unsent(&self) -> bool {
        self.state.transport.may_transmit() || self.links.iter().any(|link| link.has_unsent())
    }

    fn is_quiet(&mut self) -> bool {
        self.state.transport.is_quiet(self.state.now) && !self.links.iter().any(|link| link.has_unsent())
    }

    /// Sends a batch. Returns whether there was anything to send.
    fn transmit(&mut self) -> bool {
        if !self.has_unsent() {
            return false;
        }
        let mut batch = Batch::new(Instant::now());
        self.state.advance(batch.started);
        self.fill(&mut batch);
        self.links.iter_mut().for_each(|link| link.flush(&mut self.state));
        self.settle();
        if batch.bytes >= TIMED_BYTES {
            let took = batch.started.elapsed();
            if batch.on_network {
                self.state.moved += batch.bytes;
                self.state.transport.on_batch_sent(batch.bytes, took);
            }
            // Time spent sending is the lane's own queueing, not a pause.
            self.watched_until = self.watched_until.map(|until| until + took);
        }
        batch.bytes > 0
    }

    fn fill(&mut self, batch: &mut Batch) {
        let (Self { links, state, .. }, mut next) = (self, None);
        loop {
            // Any link may get the next packet, so all need room.
            let mut has_room = || links.iter_mut().all(|link| link.has_room(batch.started));
            if next.is_none() && state.transport.may_transmit() && batch.goes_on(state) && has_room() {
                next = state.next_packet();
            }
            let Some(packet) = next.take() else { return };
            let at = links.iter().position(|link| link.carries(&packet)).expect("the last link carries anything");
            if is_chunk(&packet) {
                // Signals must not wait for the chunk's system call.
                links[at + 1..].iter_mut().filter(|link| link.has_unsent()).for_each(|link| link.flush(state));
                links[at].placement().expect("only such a link is given chunks").place(state, &packet);
                batch.add(&packet);
                batch.on_network |= packet.carried;
            } else {
                next = links[at].send_run(state, packet, batch);
            }
        }
    }

    /// Follows a pass that found nothing. Returns whether it sent an acknowledgement that had waited for a reply.
    fn on_idle(&mut self, now: Instant) -> bool {
        let at = self.state.advance(now);
        !std::mem::replace(&mut self.is_idle, true) && self.state.transport.on_idle(at) && self.transmit()
    }

    /// When the next pass is due. Time until then does not count as a polling gap.
    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        let unread = !self.links.iter_mut().all(|link| link.may_sleep());
        let soon = [self.has_unsent().then(|| Instant::now() + FLUSH_RETRY), unread.then(Instant::now)];
        self.watched_until = soon.into_iter().chain([self.deadline()]).flatten().min();
        self.watched_until
    }

    pub fn connect(&mut self, peer: &Address, name: Option<&str>) -> Result<ConnectionId> {
        self.state.peers.ensure_open()?;
        self.links.iter_mut().try_for_each(|link| link.check_route(peer))?;
        self.state.connect(peer, name)
    }

    pub fn register_device(&mut self, memory: &dyn DeviceMemory) -> Result<Registration> {
        self.placements().find_map(|link| link.register_device(memory)).unwrap_or(Err(RdmaError::NoDevice.into()))
    }

    pub fn is_placing(&mut self, connection: ConnectionId) -> bool {
        self.placements().any(|link| link.writes_to(connection))
    }

    /// Gives every region back without the protocol's help.
    fn fail_all(self, error: &Error) {
        let Self { links, mut state, .. } = self;
        drop(links);
        state.memory.fail_all(error);
    }
}
