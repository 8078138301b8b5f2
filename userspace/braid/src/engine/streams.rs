//! TCP, as the engine uses it: sockets within a budget, and datagrams in records for peers that UDP does not reach.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use braid_link::{Descriptor, Outlet, Tcp};
use braid_proto::limits::{CHUNK_MAX, SOCKETS_MAX};
use braid_proto::{BulkLink, ConnectionId, PathId};

use super::presence;

/// A chunk with its headers and tag.
pub(super) const PACKET_MAX: usize = CHUNK_MAX as usize + 256;

/// A peer's datagrams have sockets of their own, where they wait behind no chunk. One of so many avoids a dead path.
const TUNNELS: u8 = 4;

/// Between two attempts to open one of them.
const REDIAL_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Streams {
    /// Absent while its packets are being applied.
    pub tcp: Option<Box<Tcp>>,
    link: BulkLink,
    /// Those that are open or being dialled.
    outlets: HashSet<Outlet>,
    /// The most that are opened for speed. Peers with no other way may take three times it, and so many are accepted.
    budget: usize,
    /// The connections whose datagrams go by TCP, and when each of their sockets may next be dialled.
    tunnels: HashMap<ConnectionId, [Instant; TUNNELS as usize]>,
    pub to_dial: Vec<Outlet>,
    /// Where a chunk is put together, if it must be encrypted or fetched from a device.
    pub scratch: Vec<u8>,
    /// Bytes of chunks, either way, since the engine last asked.
    pub moved: usize,
}

fn tunnel(id: ConnectionId, index: u8) -> Outlet {
    Outlet { peer: id.0, number: SOCKETS_MAX as u8 + index }
}

pub(super) fn is_tunnel(outlet: Outlet) -> bool {
    usize::from(outlet.number) >= SOCKETS_MAX
}

impl Streams {
    pub fn new(link: BulkLink) -> io::Result<Self> {
        Ok(Self {
            tcp: Some(Box::new(Tcp::new(PACKET_MAX)?)),
            link,
            outlets: HashSet::new(),
            budget: presence::budget(),
            tunnels: HashMap::new(),
            to_dial: Vec::new(),
            scratch: Vec::new(),
            moved: 0,
        })
    }

    pub fn on_opened(&mut self, id: ConnectionId) {
        if self.link == BulkLink::Sockets {
            self.begin_tunnel(id);
        }
    }

    /// False if the connection has one already, or this end must keep to another link.
    pub fn begin_tunnel(&mut self, id: ConnectionId) -> bool {
        let begins = self.link != BulkLink::Datagrams && !self.is_tunnelled(id);
        self.tunnels.extend(begins.then(|| (id, [Instant::now(); TUNNELS as usize])));
        begins
    }

    #[inline]
    pub fn is_tunnelled(&self, id: ConnectionId) -> bool {
        !self.tunnels.is_empty() && self.tunnels.contains_key(&id)
    }

    /// A datagram that finds no socket open is lost, and the protocol repeats it.
    pub fn send_datagram(
        &mut self,
        id: ConnectionId,
        path: PathId,
        tos: u8,
        room: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) {
        let (own, now) = (path.0 % TUNNELS, Instant::now());
        if self.tunnels.get(&id).is_some_and(|dial_at| dial_at[usize::from(own)] <= now) {
            self.dial(tunnel(id, own));
        }
        let Some(tcp) = &mut self.tcp else { return };
        if let Some(open) = (own..own + TUNNELS).map(|index| tunnel(id, index % TUNNELS)).find(|&it| tcp.is_open(it)) {
            tcp.queue(open, tos, room, fill);
        }
    }

    /// False if that is past the budget.
    pub fn dial(&mut self, outlet: Outlet) -> bool {
        if self.outlets.contains(&outlet) {
            return true;
        }
        let kin = if is_tunnel(outlet) { SOCKETS_MAX as u8..SOCKETS_MAX as u8 + TUNNELS } else { 0..SOCKETS_MAX as u8 };
        let is_first = !kin.into_iter().any(|number| self.outlets.contains(&Outlet { number, ..outlet }));
        let may = self.outlets.len()
            < match is_first {
                true if self.is_tunnelled(ConnectionId(outlet.peer)) => 3 * self.budget,
                true => self.budget,
                false => self.budget / 2,
            };
        if may {
            self.outlets.insert(outlet);
            self.to_dial.push(outlet);
        }
        may
    }

    /// Returns whether the socket is now open, unless it is no longer wanted.
    pub fn on_dialled(&mut self, outlet: Outlet, socket: Option<Descriptor>) -> Option<bool> {
        let tcp = self.tcp.as_mut().filter(|_| self.outlets.contains(&outlet))?;
        let is_open = socket.is_some_and(|socket| tcp.add_outgoing(outlet, socket).is_ok());
        if !is_open {
            self.close(outlet);
        }
        Some(is_open)
    }

    pub fn on_accepted(&mut self, socket: Descriptor) {
        if let Some(tcp) = self.tcp.as_mut().filter(|tcp| tcp.incoming() < 3 * self.budget) {
            // If it cannot be watched it is closed, which its sender sees.
            let _ = tcp.add_incoming(socket);
        }
    }

    pub fn close(&mut self, outlet: Outlet) {
        self.outlets.remove(&outlet);
        self.tcp.iter_mut().for_each(|tcp| tcp.close(outlet));
        if let Some(dial_at) = self.tunnels.get_mut(&ConnectionId(outlet.peer)).filter(|_| is_tunnel(outlet)) {
            dial_at[usize::from(outlet.number) - SOCKETS_MAX] = Instant::now() + REDIAL_AFTER;
        }
    }

    pub fn close_all(&mut self, id: ConnectionId) {
        self.tunnels.remove(&id);
        (0..SOCKETS_MAX as u8 + TUNNELS).for_each(|number| self.close(Outlet { peer: id.0, number }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_sockets_outlast_further_ones_and_those_of_peers_with_no_other_way_outlast_both() {
        let mut streams = Streams { budget: 8, ..Streams::new(BulkLink::Measured).unwrap() };
        assert_eq!((0..20).filter(|&number| streams.dial(Outlet { peer: 0, number })).count(), 4);
        assert_eq!((1..20).filter(|&peer| streams.dial(Outlet { peer, number: 0 })).count(), 4);
        let tunnelled = |&id: &ConnectionId| streams.begin_tunnel(id) && streams.dial(tunnel(id, 0));
        assert_eq!((20..99).map(ConnectionId).filter(tunnelled).count(), 16);
        (20..99).for_each(|peer| streams.close_all(ConnectionId(peer)));
        streams.close_all(ConnectionId(1));
        assert!(streams.dial(Outlet { peer: 19, number: 0 }));
    }
}
