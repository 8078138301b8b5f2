//! TCP, as the engine uses it: sockets within a budget, and datagrams in records for peers that UDP does not reach.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use braid_link::{Outlet, Tcp};
use braid_observe::stats;
use braid_proto::PathReport;
use braid_proto::limits::{CHUNK_MAX, SOCKETS_MAX};
use braid_proto::wire::{self, CHUNK_BIT, Outline};
use braid_proto::{Arrival, BulkLink, ConnectionId, PeerReport, SocketId, Transmit};

use super::{DatagramLink, LinkEvent, PlacementLink};
use crate::engine::presence::{Call, Dialled, Notice};
use crate::engine::state::State;
use crate::engine::tuning::tcp::{COPIED_BELOW, GIVEN_UP_MAX, REDIAL_AFTER, TUNNELS};
use crate::{LinkKind, PathState, PathStats, PeerStats, Stats};

/// A chunk with its headers and tag.
const PACKET_MAX: usize = CHUNK_MAX as usize + 256;

/// What every route carries. TCP finds a hop that drops more only by ICMP, and a peer's datagrams have no other way.
const TUNNEL_SEGMENT: u32 = braid_proto::limits::DATAGRAM_MIN as u32;

pub(super) struct Streams {
    tcp: Tcp,
    link: BulkLink,
    nics: usize,
    /// Those that are open or being dialled.
    outlets: HashSet<Outlet>,
    /// The most that are opened for speed. Peers with no other way may take three times it, and so many are accepted.
    budget: usize,
    /// The connections whose datagrams go by TCP, and when each of their sockets may next be dialled.
    tunnels: HashMap<ConnectionId, [Instant; TUNNELS as usize]>,
    /// The latest first.
    given_up: HashMap<ConnectionId, VecDeque<PathStats>>,
    /// Where a chunk is put together, if it must be encrypted or fetched from a device.
    scratch: Vec<u8>,
}

fn outlet(id: ConnectionId, socket: SocketId) -> Outlet {
    Outlet { peer: id.0, number: socket.0 }
}

fn tunnel(id: ConnectionId, index: u8) -> Outlet {
    Outlet { peer: id.0, number: SOCKETS_MAX as u8 + index }
}

fn is_tunnel(outlet: Outlet) -> bool {
    usize::from(outlet.number) >= SOCKETS_MAX
}

impl Streams {
    pub fn new(link: BulkLink, budget: usize, nics: usize) -> io::Result<Self> {
        let (outlets, tunnels, given_up, scratch) = Default::default();
        Ok(Self { tcp: Tcp::new(PACKET_MAX)?, link, nics, outlets, budget, tunnels, given_up, scratch })
    }

    /// False if the connection has one already, or this end must keep to another link.
    fn begin_tunnel(&mut self, id: ConnectionId) -> bool {
        let begins = self.link != BulkLink::Datagrams && !self.is_tunnelled(id);
        self.tunnels.extend(begins.then(|| (id, [Instant::now(); TUNNELS as usize])));
        begins
    }

    #[inline]
    fn is_tunnelled(&self, id: ConnectionId) -> bool {
        !self.tunnels.is_empty() && self.tunnels.contains_key(&id)
    }

    fn on_blocked(&mut self, state: &mut State, id: ConnectionId, why: &str) {
        if self.begin_tunnel(id) {
            state.transport.keep_to_sockets(id);
            if state.is_first() {
                let (name, address) = (state.peers.name_of(id), state.peers.address(id).socket_addr());
                tracing::warn!("{name} ({address}) is reached by TCP alone, which slows small messages: {why}");
            }
        }
    }

    /// A peer's sockets are dealt out to the NICs that both ends have.
    fn nic_of(&self, state: &State, outlet: Outlet) -> usize {
        usize::from(outlet.number) % state.transport.rails(ConnectionId(outlet.peer)).len().clamp(1, self.nics)
    }

    /// False if that is past the budget.
    fn reserve(&mut self, outlet: Outlet) -> bool {
        let kin = if is_tunnel(outlet) { SOCKETS_MAX as u8..SOCKETS_MAX as u8 + TUNNELS } else { 0..SOCKETS_MAX as u8 };
        let is_first = !kin.into_iter().any(|number| self.outlets.contains(&Outlet { number, ..outlet }));
        let limit = match is_first {
            true if self.is_tunnelled(ConnectionId(outlet.peer)) => 3 * self.budget,
            true => self.budget,
            false => self.budget / 2,
        };
        self.outlets.len() < limit && self.outlets.insert(outlet)
    }

    fn dial(&mut self, state: &mut State, outlet: Outlet) {
        let (id, nic) = (ConnectionId(outlet.peer), self.nic_of(state, outlet));
        if self.outlets.contains(&outlet) {
            return;
        }
        let Some(rail) = state.transport.rails(id).get(nic).filter(|_| self.reserve(outlet)) else {
            return report(state, outlet, false);
        };
        let (segment, ports) =
            if is_tunnel(outlet) { (Some(TUNNEL_SEGMENT), None) } else { (None, state.peers[id].ports.clone()) };
        let (shard, peer) = (state.shard.index, *state.peers.address(id));
        state.monitor.send(Notice::Dial(Call { shard, outlet, peer, nic, ip: rail.ip, segment, ports }));
    }

    /// Whether a socket takes a route that its peer's scheduler has not chosen.
    fn strays(&self, state: &State, outlet: Outlet) -> bool {
        let chosen = state.peers[ConnectionId(outlet.peer)].ports.as_deref().filter(|_| !is_tunnel(outlet));
        chosen.zip(self.tcp.source_port(outlet)).is_some_and(|(chosen, port)| !chosen.contains(&port))
    }

    fn on_dialled(&mut self, state: &mut State, outlet: Outlet, dialled: Dialled) {
        let is_open = match dialled {
            _ if !self.outlets.contains(&outlet) => return,
            Dialled::Open(socket) => self.tcp.add_outgoing(outlet, socket).is_ok() && !self.strays(state, outlet),
            Dialled::Unanswered(port) => {
                self.note_given_up(state, outlet, port, None);
                false
            }
            Dialled::Failed => false,
        };
        if is_open { report(state, outlet, true) } else { self.break_off(state, outlet) }
    }

    fn hang_up(&mut self, state: &State, outlet: Outlet) {
        if let Some(port) = self.tcp.source_port(outlet) {
            self.note_given_up(state, outlet, port, self.tcp.rtt(outlet));
        }
        self.close(outlet);
    }

    fn note_given_up(&mut self, state: &State, outlet: Outlet, port: u16, rtt: Option<Duration>) {
        let (nic, given_up) = (self.nic_of(state, outlet), self.given_up.entry(ConnectionId(outlet.peer)).or_default());
        given_up.truncate(GIVEN_UP_MAX - 1);
        let state = PathState::Quarantined;
        given_up.push_front(stats::socket(nic, port, &PathReport { state, rtt, bytes_sent: 0, bytes_lost: 0 }));
    }

    fn close(&mut self, outlet: Outlet) {
        self.outlets.remove(&outlet);
        self.tcp.close(outlet);
        if let Some(dial_at) = self.tunnels.get_mut(&ConnectionId(outlet.peer)).filter(|_| is_tunnel(outlet)) {
            dial_at[usize::from(outlet.number) - SOCKETS_MAX] = Instant::now() + REDIAL_AFTER;
        }
    }

    /// Closes a socket that the protocol still counts on.
    fn break_off(&mut self, state: &mut State, outlet: Outlet) {
        self.close(outlet);
        report(state, outlet, false);
    }

    fn close_broken(&mut self, state: &mut State) {
        while let Some(outlet) = self.tcp.take_broken() {
            self.break_off(state, outlet);
        }
    }

    fn close_all(&mut self, id: ConnectionId) {
        self.tunnels.remove(&id);
        (0..SOCKETS_MAX as u8 + TUNNELS).for_each(|number| self.close(Outlet { peer: id.0, number }));
    }
}

fn report(state: &mut State, outlet: Outlet, is_open: bool) {
    if !is_tunnel(outlet) {
        state.transport.on_socket(state.now, ConnectionId(outlet.peer), SocketId(outlet.number), is_open);
    }
}

/// Returns whether its socket may go on. A chunk that is dropped ends it, since a receipt speaks for all before it.
fn on_record(state: &mut State, packet: &[u8]) -> bool {
    let is_taken = state.on_datagram(packet, Arrival::default());
    match wire::outline(packet) {
        Some(Outline::Frames { number, .. }) if number & CHUNK_BIT != 0 => {
            state.moved += packet.len();
            is_taken
        }
        Some(Outline::Frames { token, .. }) if is_taken => {
            // If UDP fails one way only, the end that still hears has no other sign of it.
            state.transport.connection_of(token).into_iter().for_each(|id| state.on_blocked(id, "it sends by TCP"));
            true
        }
        outline => outline.is_some(),
    }
}

impl DatagramLink for Streams {
    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.tcp.descriptor()]
    }

    fn receive(&mut self, state: &mut State, now: Instant, thorough: bool) -> bool {
        let worked = self.tcp.receive(now, thorough, |packet| on_record(state, packet));
        self.close_broken(state);
        worked
    }

    fn carries(&self, packet: &Transmit) -> bool {
        packet.socket.is_some() || self.is_tunnelled(packet.connection)
    }

    fn send(&mut self, state: &mut State, packet: &Transmit) {
        let (id, own) = (packet.connection, packet.path.0 % TUNNELS);
        if self.tunnels.get(&id).is_some_and(|dial_at| dial_at[usize::from(own)] <= Instant::now()) {
            self.dial(state, tunnel(id, own));
        }
        let (tos, room) =
            (state.dscp_of(packet.class) << 2, packet.body_len() + braid_proto::wire::SEAL_GROWTH + wire::TRAILER);
        if let Some(open) = (own..own + TUNNELS).map(|at| tunnel(id, at % TUNNELS)).find(|&it| self.tcp.is_open(it)) {
            self.tcp.queue(open, tos, room, |slot| state.write_sealed(packet, slot));
        }
    }

    fn flush(&mut self, state: &mut State) {
        self.tcp.flush();
        self.close_broken(state);
    }

    fn on_event(&mut self, state: &mut State, event: LinkEvent) -> Option<LinkEvent> {
        match event {
            LinkEvent::Opened(id) => {
                // Like an ended peer's paths, they last until the next peer comes.
                self.given_up.retain(|&id, _| !state.transport.is_finished(id));
                if self.link == BulkLink::Sockets {
                    self.begin_tunnel(id);
                }
            }
            LinkEvent::Blocked(id, why) => self.on_blocked(state, id, why),
            LinkEvent::Dial(id, socket) => self.dial(state, outlet(id, socket)),
            LinkEvent::HangUp(id, socket) => self.hang_up(state, outlet(id, socket)),
            LinkEvent::Dialled(outlet, socket) => self.on_dialled(state, outlet, socket),
            // One that is not taken is closed, which its sender sees.
            LinkEvent::Accepted(socket) if self.tcp.incoming() < 3 * self.budget => _ = self.tcp.add_incoming(socket),
            LinkEvent::Finished(id) => {
                self.close_all(id);
                state.monitor.send(Notice::Finished(state.shard.index, id));
            }
            // Even those that a wider set allows must go, or they would keep the traffic on the routes of the old one.
            LinkEvent::Restricted(id) => {
                for outlet in (0..SOCKETS_MAX as u8).map(|number| outlet(id, SocketId(number))) {
                    if self.tcp.is_open(outlet) {
                        self.break_off(state, outlet);
                    }
                }
                return Some(event);
            }
            event => return Some(event),
        }
        None
    }

    fn count(&self, stats: &mut Stats) {
        stats.tcp_bytes_sent += self.tcp.bytes_sent;
        stats.tcp_bytes_received += self.tcp.bytes_received;
    }

    fn describe(&self, state: &State, id: ConnectionId, report: &PeerReport, peer: &mut PeerStats) {
        if report.by_sockets || self.is_tunnelled(id) {
            peer.link = LinkKind::Tcp;
        }
        peer.paths.extend(report.sockets.iter().zip(0..).map(|(socket, number)| {
            let outlet = outlet(id, SocketId(number));
            let (nic, port) = (self.nic_of(state, outlet), self.tcp.source_port(outlet).unwrap_or(0));
            stats::socket(nic, port, socket)
        }));
        peer.paths.extend(self.given_up.get(&id).into_iter().flatten());
    }

    fn placement(&mut self) -> Option<&mut dyn PlacementLink> {
        Some(self)
    }
}

impl PlacementLink for Streams {
    fn place(&mut self, state: &mut State, chunk: &Transmit) {
        let Some((socket, payload)) = chunk.socket.zip(chunk.payload.as_ref()) else { return };
        let (outlet, tos) = (outlet(chunk.connection, socket), state.dscp_of(chunk.class) << 2);
        state.moved += payload.len;
        let mut send = |parts: [&[u8]; 3]| {
            if payload.len < COPIED_BELOW {
                return self.tcp.send_later(outlet, tos, parts);
            }
            // What waits there must not wait for this too.
            self.tcp.flush();
            self.tcp.send(outlet, tos, parts);
        };
        if let Some(bytes) = state.plain_payload(chunk) {
            send([state.head(chunk), bytes, &wire::trailer(state.head(chunk), bytes)]);
        } else {
            self.scratch.resize(PACKET_MAX, 0);
            let len = state.write_sealed(chunk, &mut self.scratch);
            send([&self.scratch[..len], &[], &[]]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_sockets_outlast_further_ones_and_those_of_peers_with_no_other_way_outlast_both() {
        let mut streams = Streams::new(BulkLink::Measured, 8, 1).unwrap();
        assert_eq!((0..20).filter(|&number| streams.reserve(Outlet { peer: 0, number })).count(), 4);
        assert_eq!((1..20).filter(|&peer| streams.reserve(Outlet { peer, number: 0 })).count(), 4);
        let tunnelled = |&id: &ConnectionId| streams.begin_tunnel(id) && streams.reserve(tunnel(id, 0));
        assert_eq!((20..99).map(ConnectionId).filter(tunnelled).count(), 16);
        (20..99).for_each(|peer| streams.close_all(ConnectionId(peer)));
        streams.close_all(ConnectionId(1));
        assert!(streams.reserve(Outlet { peer: 19, number: 0 }));
    }
}
