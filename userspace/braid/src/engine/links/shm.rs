//! Peers on this host, which get their packets through rings in shared memory: no checksum, cipher or system call.

use std::os::fd::RawFd;
use std::time::Instant;

use braid_config::ConfigExt;
use braid_proto::{Address, Arrival, ConnectionId, PeerReport, Transmit, public_name};
use braid_shm::{Ring, Rings};

use super::{DatagramLink, LinkEvent};
use crate::engine::state::State;
use crate::{Config, Error, LinkKind, PeerStats, Result, Stats};

/// A ring must hold the window, the chunk that overshoots it, acknowledgements, and what is skipped where it wraps.
const WINDOW: u64 = braid_shm::CAPACITY as u64 / 2;

pub(super) struct Local {
    rings: Rings,
    /// By connection. A ring stays here after it has been disconnected.
    ways: Vec<Option<Ring>>,
}

fn name(endpoint: &Address, shard: usize) -> u64 {
    public_name(endpoint).wrapping_add(shard as u64)
}

impl Local {
    pub fn open(config: &Config, own: &Address, shard: usize) -> Result<Option<Self>> {
        match config.uses_shm().then(|| Rings::listen(name(own, shard))) {
            Some(Ok(rings)) => return Ok(Some(Self { rings, ways: Vec::new() })),
            Some(Err(cause)) if config.shm == Some(true) => {
                return Err(Error::Engine(format!("cannot use shared memory: {cause}; set BRAID_SHM=0")));
            }
            Some(Err(cause)) => tracing::warn!("peers on this host will be reached by UDP, not shared memory: {cause}"),
            None => {}
        }
        Ok(None)
    }

    fn connect(&mut self, state: &mut State, id: ConnectionId) {
        let peer = *state.peers.address(id);
        let warn = |why: &_| tracing::warn!("{} is on this host, but is reached by UDP: {why}", peer.socket_addr());
        let ring = self.rings.connect(name(&peer, state.shard.index)).inspect_err(warn).unwrap_or(None);
        self.ways.push(ring);
        if ring.is_some() {
            state.transport.make_local(id, braid_shm::DATAGRAM_MAX, WINDOW);
        }
    }
}

impl DatagramLink for Local {
    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.rings.descriptor()]
    }

    fn receive(&mut self, state: &mut State, now: Instant, thorough: bool) -> bool {
        self.rings.receive(now, thorough, |packet| _ = state.on_packet(packet, packet.len(), Arrival::default())) > 0
    }

    fn carries(&self, packet: &Transmit) -> bool {
        self.ways[packet.connection.index()].is_some()
    }

    #[inline]
    fn send(&mut self, state: &mut State, packet: &Transmit) {
        if let Some(ring) = self.ways[packet.connection.index()]
            && let Some(slot) = self.rings.slot(ring, packet.body_len())
        {
            let len = state.write(packet, slot);
            self.rings.commit(ring, len);
        }
    }

    fn flush(&mut self, _: &mut State) {
        self.rings.flush();
    }

    fn on_event(&mut self, state: &mut State, event: LinkEvent) -> Option<LinkEvent> {
        match event {
            LinkEvent::Opened(id) => self.connect(state, id),
            LinkEvent::Finished(id) => self.ways[id.index()].into_iter().for_each(|ring| self.rings.disconnect(ring)),
            _ => {}
        }
        match event {
            LinkEvent::Opened(id) | LinkEvent::Blocked(id, _) if self.ways[id.index()].is_some() => None,
            event => Some(event),
        }
    }

    fn count(&self, stats: &mut Stats) {
        stats.shm_bytes_sent += self.rings.counters().bytes_sent;
        stats.shm_bytes_received += self.rings.counters().bytes_received;
    }

    fn describe(&self, _: &State, id: ConnectionId, _: &PeerReport, peer: &mut PeerStats) {
        if self.ways[id.index()].is_some() {
            braid_observe::stats::set_portless(peer, LinkKind::Shm);
        }
    }

    fn crosses_network(&self) -> bool {
        false
    }

    fn may_sleep(&mut self) -> bool {
        self.rings.prepare_to_sleep()
    }
}
