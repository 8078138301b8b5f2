//! Opening sockets for the TCP link, to the same port that shows a peer's presence.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use braid_link::{Descriptor, Outlet};
use braid_proto::{Address, Rail, public_name, socket_pass};
use mio::Token;
use mio::unix::SourceFd;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockType, recv, send};
use slab::Slab;

use super::DIALLER;
use super::socket::{Counted, Sockets};
use crate::engine::streams::is_tunnel;

/// A connection that the peer's kernel has not accepted by then may be on a dead path. TCP's own repeat would take the same.
const CONNECT_LIMIT: Duration = Duration::from_millis(900);

/// What every route carries. TCP finds a hop that drops more only by ICMP, and a peer's datagrams have no other way.
const TUNNEL_SEGMENT: u32 = braid_proto::limits::DATAGRAM_MIN as u32;

struct Dial {
    outlet: Outlet,
    peer: Address,
    stream: Counted,
    /// None once it is accepted. A stopped peer is waited for, since more calls would fill its backlog.
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Dialler {
    dials: Slab<Dial>,
    /// With the socket, unless it could not be opened.
    pub ended: Vec<(Outlet, Option<Descriptor>)>,
}

impl Dialler {
    /// A peer's sockets are dealt out to the NICs that both ends have.
    pub fn dial(&mut self, now: Instant, outlet: Outlet, peer: Address, rails: &[Rail], sockets: &Sockets) {
        let nic = usize::from(outlet.number) % rails.len().min(sockets.nics.len()).max(1);
        let to = rails.get(nic).zip(peer.presence_port()).map(|(rail, port)| SocketAddr::new(rail.ip, port));
        let token = Token(DIALLER + self.dials.vacant_key());
        let segment = is_tunnel(outlet).then_some(TUNNEL_SEGMENT);
        match to.and_then(|to| sockets.connect(SockType::Stream, segment, nic, to, token).ok()) {
            Some(stream) => _ = self.dials.insert(Dial { outlet, peer, stream, deadline: Some(now + CONNECT_LIMIT) }),
            None => self.ended.push((outlet, None)),
        }
    }

    pub fn on_ready(&mut self, token: Token, sockets: &Sockets) {
        let Some(dial) = self.dials.get(token.0 - DIALLER) else { return };
        let (descriptor, mut name) = (dial.stream.socket.as_raw_fd(), [0; 8]);
        let is_peer = match recv(descriptor, &mut name, MsgFlags::empty()) {
            Err(Errno::EAGAIN) => return,
            count => count == Ok(name.len()) && u64::from_le_bytes(name) == public_name(&dial.peer),
        };
        let is_open = is_peer
            && send(descriptor, &socket_pass(&dial.peer), MsgFlags::MSG_NOSIGNAL).is_ok()
            && sockets.registry.deregister(&mut SourceFd(&descriptor)).is_ok();
        let Dial { outlet, stream, .. } = self.dials.remove(token.0 - DIALLER);
        self.ended.push((outlet, is_open.then_some(stream.socket)));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.dials.iter().filter_map(|(_, dial)| dial.deadline).min()
    }

    pub fn on_timeout(&mut self, now: Instant) {
        self.dials.retain(|_, dial| {
            let goes_on = dial.deadline.take_if(|deadline| *deadline <= now).is_none() || dial.stream.is_accepted();
            self.ended.extend((!goes_on).then_some((dial.outlet, None)));
            goes_on
        });
    }

    pub fn forget(&mut self, peer: u32) {
        self.dials.retain(|_, dial| dial.outlet.peer != peer);
    }
}
