//! What one shard's links work on: its protocol, the users' memory and the peers.

mod events;
mod packets;
mod silence;
mod tasks;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use braid_config::ConfigExt;
use braid_counters::Stats;
use braid_proto::policy::Policy;
use braid_proto::{Address, Class, ConnectionId, Stream, Target, Traffic, Transport};

pub(super) use self::events::{Deferred, LinkEvent};

use super::clock::Clock;

use super::memory::Memory;
use super::peers::{Peers, UNNAMED_PEER};
use super::presence::{Notices, Report};
use super::seal::Seal;
use super::shards::{Order, Shard};
use super::{Action, Operation};

use crate::{Config, Error, Presence, Result};

/// Room for a probe of the largest datagram of any link. Only the pages that are written cost memory.
const HEAD_MAX: usize = 64 << 10;

pub(crate) struct State {
    pub transport: Transport<Box<dyn Policy>>,
    pub peers: Peers,
    pub(super) memory: Memory,
    pub(super) shard: Shard,
    pub(super) monitor: Notices,
    pub(super) deferred: VecDeque<Deferred>,
    /// The user's own limit on silence, which holds whatever the cause.
    peer_timeout: Option<Duration>,
    /// The mark that the user chose, in place of the classes' own.
    pub(super) dscp: Option<u8>,
    seal: Seal,
    /// The head of the packet that is being sent, and under encryption the one that is being taken.
    head: Box<[u8]>,
    opened: Vec<u8>,
    /// Connections that have ended, and may still be telling their peers.
    ending: Vec<ConnectionId>,
    clock: Clock,
    pub(super) now: braid_proto::Instant,
    pub(super) stats: Stats,
    /// Bytes that have crossed the network either way since the driver last asked.
    pub(super) moved: usize,
}

impl State {
    pub(super) fn new(
        mut transport: Transport<Box<dyn Policy>>,
        shard: Shard,
        monitor: Notices,
        config: &Config,
    ) -> Self {
        transport.set_class(config.class, false);
        let clock = Clock::new();
        Self {
            transport,
            peers: Peers::default(),
            memory: Memory::default(),
            shard,
            monitor,
            deferred: VecDeque::new(),
            peer_timeout: config.chosen_peer_timeout(),
            dscp: None,
            seal: Seal::default(),
            head: vec![0; HEAD_MAX].into(),
            opened: Vec::new(),
            ending: Vec::new(),
            now: clock.now(),
            clock,
            stats: Stats::default(),
            moved: 0,
        }
    }

    pub(super) fn advance(&mut self, now: Instant) -> braid_proto::Instant {
        self.now = self.now.max(self.clock.to_protocol(now));
        self.now
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.transport.deadline().map(|deadline| self.clock.to_host(deadline))
    }

    pub(super) fn dscp_of(&self, class: Class) -> u8 {
        self.dscp.unwrap_or(class.dscp())
    }

    pub(super) fn tell_links(&mut self, event: LinkEvent) {
        self.deferred.push_back(Deferred::Tell(event));
    }

    /// `generation` is that of the carrier to which its memory is leased.
    pub(super) fn post(&mut self, id: ConnectionId, stream: Stream, mut operation: Operation, generation: Option<u16>) {
        let (capacity, action) = (operation.len() as u64, operation.action);
        let target = generation.zip(operation.lease.as_ref()).map(|(generation, lease)| Target {
            address: lease.address,
            capacity,
            key: lease.keys.remote_key(),
            generation,
        });
        let division = self.deal(id, stream, &mut operation);
        let op = self.memory.admit(operation);
        match (action, target, division) {
            (Action::Send, _, Some(division)) => self.transport.send_divided(id, stream, division, op),
            (Action::Send, None, _) => self.transport.send(id, stream, capacity, op),
            (Action::Send, Some(_), _) => self.transport.send_registered(id, stream, capacity, op),
            (_, None, _) => self.transport.recv(id, stream, capacity, op),
            (_, Some(target), _) => self.transport.recv_at(id, stream, target, op),
        }
    }

    pub(super) fn on_timeout(&mut self) {
        self.transport.on_timeout(self.now);
        self.apply_events(&[]);
        let finished = self.ending.extract_if(.., |&mut id| self.transport.is_finished(id));
        self.deferred.extend(finished.map(|id| Deferred::Tell(LinkEvent::Finished(id))));
    }

    pub(super) fn on_report(&mut self, report: Report) {
        self.advance(Instant::now());
        match report {
            Report::Presence(connection, presence) => self.on_presence(connection, presence),
            Report::Dialled(outlet, socket) => self.tell_links(LinkEvent::Dialled(outlet, socket)),
            Report::Accepted(socket) => self.tell_links(LinkEvent::Accepted(socket)),
        }
    }

    pub(super) fn connect(&mut self, peer: &Address, name: Option<&str>) -> Result<ConnectionId> {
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

    pub(super) fn traffic(&self) -> Traffic {
        self.transport.traffic(self.now.max(self.clock.now()))
    }

    /// `cause` is for the peers.
    pub(super) fn close(&mut self, error: Error, cause: &str) {
        if self.peers.closed.is_none() {
            self.advance(Instant::now());
            self.transport.close(self.now, cause);
            self.peers.closed = Some(error);
        }
    }

    /// Closes the whole endpoint, since its last NIC has broken for good.
    #[cold]
    pub(super) fn on_last_link_failed(&mut self, error: &Error) {
        (0..self.shard.count()).for_each(|shard| self.shard.send(shard, Order::Close(error.clone())));
        self.close(error.clone(), &error.to_string());
    }
}
