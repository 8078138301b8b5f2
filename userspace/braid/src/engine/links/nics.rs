//! UDP by AF_XDP or through the kernel, on each NIC, and which NIC a path takes.
//!
//! Paths are dealt out to the NICs in turn, so a NIC that fails, at either end or between, is only a set of dead paths
//! to the protocol: it quarantines them, and probes them back.

use std::collections::HashSet;
use std::os::fd::RawFd;
use std::time::Instant;

use braid_link::{Envelope, Link, LinkError, Route};
use braid_proto::{Address, Arrival, ConnectionId, PeerReport, Rail, Transmit, wire};

use super::{DatagramLink, LinkEvent};
use crate::engine::state::State;
use crate::engine::tuning::nics::{GSO_BATCH_BYTES, STALL};
use crate::{PeerStats, Stats};

struct Nic {
    link: Link,
    /// By connection, once it has been used.
    routes: Vec<Option<Route>>,
    /// The connections for which it has had no route, so that each is logged once.
    unrouted: HashSet<usize>,
    full_since: Option<Instant>,
    /// It has failed for good. It stays open, since its descriptors are watched.
    broken: bool,
}

pub(super) struct Nics(Vec<Nic>);

impl Nics {
    pub fn new(links: Vec<Link>) -> Self {
        let nic = |link| Nic { link, routes: Vec::new(), unrouted: HashSet::new(), full_since: None, broken: false };
        Self(links.into_iter().map(nic).collect())
    }

    /// The NIC that carries `path` to a peer with this many, and the path's number among that NIC's.
    fn deal(&self, path: u8, rails: usize) -> (usize, u8) {
        match self.0.len().min(rails) as u8 {
            1 => (0, path),
            count => ((path % count).into(), path / count),
        }
    }

    /// A path's NIC and source port.
    fn source_of(&self, path: u8, rails: usize) -> (usize, u16) {
        let (nic, path) = self.deal(path, rails);
        (nic, self.0[nic].link.source_port(path))
    }

    /// Only the failure of the last working link is the endpoint's.
    #[cold]
    fn give_up(&mut self, state: &mut State, index: usize, error: LinkError) {
        if self.0.iter().filter(|nic| !nic.broken).count() > 1 {
            tracing::warn!("going on without {}: {error}", self.0[index].link.info().interface);
            self.0[index].broken = true;
        } else if state.peers.closed.is_none() {
            state.on_last_link_failed(&error.into());
        }
    }

    #[inline]
    fn on_each(&mut self, state: &mut State, mut act: impl FnMut(&mut Link, &mut State) -> Result<(), LinkError>) {
        for index in 0..self.0.len() {
            if !self.0[index].broken
                && let Err(error) = act(&mut self.0[index].link, state)
            {
                self.give_up(state, index, error);
            }
        }
    }
}

impl DatagramLink for Nics {
    fn descriptors(&self) -> Vec<RawFd> {
        self.0.iter().flat_map(|nic| nic.link.descriptors()).collect()
    }

    fn receive(&mut self, state: &mut State, now: Instant, thorough: bool) -> bool {
        let mut count = 0;
        self.on_each(state, |link, state| {
            let mut is_first = true;
            count += link.receive(
                now,
                thorough,
                |datagram, braid_link::Arrival { steered, congestion_experienced, .. }| {
                    if std::mem::take(&mut is_first) {
                        state.notice_pause();
                    }
                    let (shard, arrival) =
                        (wire::shard_of(datagram), Arrival { steered, congestion_experienced, placed: false });
                    state.moved += datagram.len();
                    if shard == state.shard.index || !state.shard.pass_on(shard, datagram, arrival) {
                        state.on_datagram(datagram, arrival);
                    }
                },
            )?;
            Ok(())
        });
        count > 0
    }

    fn carries(&self, _: &Transmit) -> bool {
        true
    }

    #[inline]
    fn send(&mut self, state: &mut State, packet: &Transmit) {
        let rails = state.transport.rails(packet.connection);
        let (index, path) = self.deal(packet.path.0, rails.len());
        let (nic, tos) = (&mut self.0[index], state.dscp_of(packet.class) << 2 | packet.ecn as u8);
        if let Some(route) = nic.route(packet.connection, rails[index]) {
            nic.link.send(Envelope { route, path, tos }, |slot| state.write_sealed(packet, slot));
        }
    }

    fn flush(&mut self, state: &mut State) {
        self.on_each(state, |link, _| link.flush());
    }

    fn on_event(&mut self, state: &mut State, event: LinkEvent) -> Option<LinkEvent> {
        if let LinkEvent::Restricted(id) = event {
            let (rails, ports) = (state.transport.rails(id).len().max(1), state.peers[id].ports.as_deref());
            let has = |port| ports.is_none_or(|ports| ports.contains(&port));
            state.transport.restrict_paths(id, |path| has(self.source_of(path.0, rails).1));
        }
        None
    }

    fn count(&self, stats: &mut Stats) {
        self.0.iter().for_each(|nic| *stats += nic.link.counters());
    }

    fn describe(&self, state: &State, id: ConnectionId, _: &PeerReport, peer: &mut PeerStats) {
        peer.link = self.0[0].link.info().kind;
        for (path, number) in peer.paths.iter_mut().zip(0..=u8::MAX) {
            (path.nic, path.port) = self.source_of(number, state.transport.rails(id).len());
        }
    }

    /// With several NICs only the handshake can tell.
    fn check_route(&mut self, peer: &Address) -> crate::Result<()> {
        if let [only] = &mut self.0[..] {
            only.link.route(peer.socket_addr().ip(), peer.socket_addr().port(), peer.plain_port())?;
        }
        Ok(())
    }

    /// Whichever NIC the next packet is for.
    #[inline]
    fn has_room(&mut self, now: Instant) -> bool {
        let (mut any, mut all) = (false, true);
        for nic in &mut self.0 {
            if nic.broken || nic.link.slot().is_some() {
                (any, nic.full_since) = (true, None);
            } else {
                all &= now.saturating_duration_since(*nic.full_since.get_or_insert(now)) >= STALL;
            }
        }
        any && all
    }

    fn wants_more(&self, bytes: usize) -> bool {
        bytes < GSO_BATCH_BYTES && self.0.iter().any(|nic| !nic.broken && nic.link.ends_in_long_burst())
    }

    fn has_unsent(&self) -> bool {
        self.0.iter().any(|nic| !nic.broken && nic.link.has_unsent())
    }
}

impl Nic {
    fn route(&mut self, id: ConnectionId, rail: Rail) -> Option<Route> {
        if self.routes.len() <= id.index() {
            self.routes.resize(id.index() + 1, None);
        }
        let route = &mut self.routes[id.index()];
        if route.is_none() {
            match self.link.route(rail.ip, rail.steered_port, rail.plain_port) {
                Ok(found) => *route = Some(found),
                Err(error) if self.unrouted.insert(id.index()) => tracing::warn!("{error}"),
                Err(_) => {}
            }
        }
        route.filter(|_| !self.broken)
    }
}
