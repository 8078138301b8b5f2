//! One engine's links, one for each NIC, and which of them a path takes.
//!
//! Paths are dealt out to the NICs in turn, so a NIC that fails, at either end or between, is only a set of dead paths
//! to the protocol: it quarantines them, and probes them back.

use std::collections::HashSet;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use braid_link::{Arrival, Counters, Envelope, Link, LinkError, LinkKind, Route};
use braid_proto::{Address, ConnectionId, PathId, Rail};

/// A link that stays full this long is down, not busy, and no longer holds up the others. A full ring of the slowest
/// cloud NIC drains in a few milliseconds.
const STALL: Duration = Duration::from_millis(10);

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

    pub fn kind(&self) -> LinkKind {
        self.0[0].link.info().kind
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        self.0.iter().flat_map(|nic| nic.link.descriptors()).collect()
    }

    pub fn counters(&self) -> impl Iterator<Item = Counters> {
        self.0.iter().map(|nic| nic.link.counters())
    }

    /// The NIC that carries `path` to a peer with this many, and the path's number among that NIC's.
    fn deal(&self, path: u8, rails: usize) -> (usize, u8) {
        match self.0.len().min(rails) as u8 {
            1 => (0, path),
            count => ((path % count).into(), path / count),
        }
    }

    /// A path's NIC and source port.
    pub fn source_of(&self, path: u8, rails: usize) -> (usize, u16) {
        let (nic, path) = self.deal(path, rails);
        (nic, self.0[nic].link.source_port(path))
    }

    /// Fails if there is no way to `peer`. With several NICs only the handshake can tell.
    pub fn check_route(&mut self, peer: &Address) -> Result<(), LinkError> {
        let [only] = &mut self.0[..] else { return Ok(()) };
        only.link.route(peer.socket_addr().ip(), peer.socket_addr().port(), peer.plain_port()).map(drop)
    }

    /// Whether the next packet can be taken, whichever NIC it is for.
    #[inline]
    pub fn has_room(&mut self, now: Instant) -> bool {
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

    /// `write` fills a slot and returns the datagram's length. A packet with no route or no room is lost, as the network
    /// might lose it.
    #[inline]
    pub fn send(
        &mut self,
        id: ConnectionId,
        rails: &[Rail],
        path: PathId,
        tos: u8,
        bulk: bool,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) {
        let (index, path) = self.deal(path.0, rails.len());
        let nic = &mut self.0[index];
        if let Some(route) = nic.route(id, rails[index]) {
            nic.link.send(Envelope { route, path, tos }, bulk, write);
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.0.iter().any(|nic| !nic.broken && nic.link.has_unsent())
    }

    pub fn on_other_bulk(&mut self, now: Instant, bytes: usize) {
        self.0.iter_mut().for_each(|nic| nic.link.on_other_bulk(now, bytes));
    }

    pub fn ends_in_long_burst(&self) -> bool {
        self.0.iter().any(|nic| !nic.broken && nic.link.ends_in_long_burst())
    }

    #[inline]
    pub fn flush(&mut self) -> Result<usize, LinkError> {
        self.on_each(|link| link.flush().map(|()| 0))
    }

    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        thorough: bool,
        mut each: impl FnMut(&[u8], Arrival),
    ) -> Result<usize, LinkError> {
        self.on_each(|link| link.receive(now, thorough, &mut each))
    }

    /// Sums what `act` returns. Only the failure of the last working link is an error.
    #[inline]
    fn on_each(&mut self, mut act: impl FnMut(&mut Link) -> Result<usize, LinkError>) -> Result<usize, LinkError> {
        let mut total = 0;
        for index in 0..self.0.len() {
            if !self.0[index].broken {
                total += act(&mut self.0[index].link).or_else(|error| self.give_up(index, error))?;
            }
        }
        Ok(total)
    }

    #[cold]
    fn give_up(&mut self, index: usize, error: LinkError) -> Result<usize, LinkError> {
        if self.0.iter().filter(|nic| !nic.broken).count() == 1 {
            return Err(error);
        }
        tracing::warn!("going on without {}: {error}", self.0[index].link.info().interface);
        self.0[index].broken = true;
        Ok(0)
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
