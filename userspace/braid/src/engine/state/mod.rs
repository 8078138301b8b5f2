//! What an endpoint's engines share: the protocol, the users' memory and the peers.

mod events;
mod packets;
mod report;
mod sharing;
mod silence;
mod sockets;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use braid_proto::policy::Policy;
use braid_proto::{Address, ConnectionId, Target, Transport};
use braid_rdma::{RdmaError, Registration};

use self::events::Errand;
pub(crate) use self::sharing::Sharing;
pub(super) use self::silence::Silence;
use super::clock::Clock;
use super::local::Local;
use super::memory::Memory;
use super::nics::Nics;
use super::offload::Offload;
use super::peers::Peers;
use super::presence::Notices;
use super::seal::Seal;
use super::streams::Streams;
use super::{Action, Submission};
use crate::direct::DeviceMemory;
use crate::endpoint::UNNAMED_PEER;
use crate::{Config, Error, Presence, Result};

/// Room for a probe of the largest datagram of any link. Only the pages that are written cost memory.
const HEAD_MAX: usize = 64 << 10;

pub(super) struct Shared<P>(Mutex<State<P>>);

impl<P: Policy> Shared<P> {
    pub fn new(state: State<P>) -> Self {
        Self(Mutex::new(state))
    }

    /// A panic may have cut a placement short, so after one no engine may go on.
    pub fn lock(&self) -> Result<MutexGuard<'_, State<P>>> {
        let (state, poisoned) = self.0.lock().map_or_else(|poison| (poison.into_inner(), true), |state| (state, false));
        match &state.stopped {
            Some(error) => Err(error.clone()),
            None if poisoned => Err(Error::Engine("an engine stopped on a panic".into())),
            None => Ok(state),
        }
    }

    pub fn lock_at(&self, now: Instant) -> Result<MutexGuard<'_, State<P>>> {
        let mut state = self.lock()?;
        state.advance(now);
        Ok(state)
    }

    pub fn fail_all(&self, error: &Error) {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The NIC must let go first.
        state.offload = Offload::default();
        state.memory.fail_all(state.stopped.get_or_insert_with(|| error.clone()));
    }
}

pub(super) struct State<P> {
    pub transport: Transport<P>,
    pub peers: Peers,
    monitor: Notices,
    /// The user's own limit on silence, which holds whatever the cause.
    peer_timeout: Option<Duration>,
    /// The mark that the user chose, in place of the classes' own.
    dscp: Option<u8>,
    /// Before the memory, so that the NIC lets go of it first.
    offload: Offload,
    errands: VecDeque<Errand>,
    memory: Memory,
    /// Lent out while a packet that it holds is applied.
    seal: Option<Box<Seal>>,
    local: Local,
    pub streams: Streams,
    socket_requests: VecDeque<sockets::Request>,
    /// Connections that have ended, and may still be telling their peers.
    ending: Vec<ConnectionId>,
    clock: Clock,
    /// The latest time that an engine has brought. Each reads the clock before it gets the lock.
    now: braid_proto::Instant,
    /// The next packet's head, until its link is known.
    head: Box<[u8]>,
    corrupt: u64,
    has_outcome: bool,
    stopped: Option<Error>,
}

impl<P: Policy> State<P> {
    pub fn new(
        transport: Transport<P>,
        seal: Seal,
        local: Local,
        streams: Streams,
        offload: Offload,
        monitor: Notices,
        config: &Config,
    ) -> Self {
        let clock = Clock::new();
        let mut state = Self {
            transport,
            peers: Peers::default(),
            monitor,
            peer_timeout: config.chosen_peer_timeout(),
            dscp: None,
            offload,
            errands: VecDeque::new(),
            memory: Memory::default(),
            seal: Some(Box::new(seal)),
            local,
            streams,
            socket_requests: VecDeque::new(),
            ending: Vec::new(),
            now: clock.now(),
            clock,
            head: vec![0; HEAD_MAX].into(),
            corrupt: 0,
            has_outcome: false,
            stopped: None,
        };
        state.mark_rdma();
        state
    }

    pub fn advance(&mut self, now: Instant) {
        self.now = self.now.max(self.clock.to_protocol(now));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let protocol = self.transport.deadline().map(|deadline| self.clock.to_host(deadline));
        protocol.into_iter().chain(self.offload.rdma.as_ref().and_then(|rdma| rdma.deadline())).min()
    }

    /// Whether something that a caller may be waiting for has happened since the last call.
    pub fn take_outcome(&mut self) -> bool {
        std::mem::take(&mut self.has_outcome)
    }

    pub fn submit(&mut self, Submission { connection, stream, mut operation }: Submission) {
        let generation = self.offload.lend(connection, &mut operation);
        let (capacity, action) = (operation.len() as u64, operation.action);
        let target = generation.zip(operation.lease.as_ref()).map(|(generation, lease)| Target {
            address: lease.address,
            capacity,
            key: lease.keys.remote_key(),
            generation,
        });
        let op = self.memory.admit(operation);
        match (action, target) {
            (Action::Send, None) => self.transport.send(connection, stream, capacity, op),
            (Action::Send, Some(_)) => self.transport.send_registered(connection, stream, capacity, op),
            (_, None) => self.transport.recv(connection, stream, capacity, op),
            (_, Some(target)) => self.transport.recv_at(connection, stream, target, op),
        }
        self.apply_events(&[]);
    }

    pub fn register_device(&self, memory: &dyn DeviceMemory) -> Result<Registration> {
        let (rdma, addresses) = (self.offload.rdma.as_ref().ok_or(RdmaError::NoDevice)?, memory.addresses());
        Ok(rdma.register_device(addresses.start, (addresses.end - addresses.start) as usize, memory.dmabuf())?)
    }

    pub fn is_placing(&self, connection: ConnectionId) -> bool {
        self.offload.mode(connection).is_some_and(|mode| mode.places())
    }

    pub fn on_polling_gap(&mut self, now: Instant, gap: Duration) {
        self.advance(now);
        self.transport.on_polling_gap(self.now, gap);
    }

    pub fn on_idle(&mut self) -> bool {
        self.transport.on_idle(self.now)
    }

    pub fn on_timeout(&mut self, now: Instant) {
        self.advance(now);
        self.transport.on_timeout(self.now);
        self.offload.rdma.iter_mut().for_each(|rdma| rdma.on_timeout(now));
        self.tend_sockets();
        self.release_sockets();
        self.local.release_finished(&self.transport);
    }

    pub fn connect(&mut self, peer: &Address, name: Option<&str>, nics: &mut Nics) -> Result<ConnectionId> {
        if let Some(error) = &self.peers.closed {
            return Err(error.clone());
        }
        nics.check_route(peer)?;
        self.advance(Instant::now());
        // A caller that has seen no failure must not skip messages that are waiting for it.
        let unread = self.peers.ended_unnoticed(peer).filter(|&id| self.transport.holds_messages(id));
        let id = unread
            .map_or_else(|| self.transport.connect(self.now, peer), Ok)
            .map_err(|failure| Error::from_failure(failure, name.unwrap_or(UNNAMED_PEER), *peer, Presence::Unknown))?;
        self.apply_events(&[]);
        name.into_iter().for_each(|name| self.peers.name(id, name));
        Ok(id)
    }

    pub fn close_channel(&mut self, connection: ConnectionId, channel: u32, cause: &str) {
        self.transport.close_channel(connection, channel, cause);
        self.apply_events(&[]);
    }

    pub fn close(&mut self, error: Error) {
        if self.peers.closed.is_none() {
            self.advance(Instant::now());
            self.transport.close(self.now, &self.peers.cause_to_tell(&error));
            self.peers.closed = Some(error);
            self.has_outcome = true;
            self.apply_events(&[]);
        }
    }
}
