//! Opening sockets for the TCP link, to the same port that shows a peer's presence.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use braid_fork::Descriptor;
use braid_link::Outlet;
use braid_proto::{Address, public_name, socket_pass};
use mio::Token;
use mio::unix::SourceFd;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockType, recv, send};
use slab::Slab;

use super::DIALLER;
use super::socket::{Counted, Sockets, port_of};
use crate::engine::tuning::dialler::CONNECT_LIMIT;

/// A socket that a shard wants.
#[derive(Clone)]
pub(in crate::engine) struct Call {
    pub shard: usize,
    pub outlet: Outlet,
    pub peer: Address,
    /// Which of this end's NICs, and the peer's address on it.
    pub nic: usize,
    pub ip: IpAddr,
    /// A limit on the size of TCP's segments.
    pub segment: Option<u32>,
    /// The only source ports that will do.
    pub ports: Option<Arc<[u16]>>,
}

pub(crate) enum Dialled {
    Open(Descriptor),
    /// Nothing came back to this source port.
    Unanswered(u16),
    Failed,
}

struct Dial {
    call: Call,
    stream: Counted,
    /// None once it is accepted. A stopped peer is waited for, since more calls would fill its backlog.
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Dialler {
    dials: Slab<Dial>,
    pub ended: Vec<(Call, Dialled)>,
}

impl Dialler {
    pub fn dial(&mut self, now: Instant, call: Call, sockets: &Sockets) {
        let (token, ports) = (Token(DIALLER + self.dials.vacant_key()), call.ports.as_deref());
        let connect = |port| {
            sockets
                .connect(SockType::Stream, call.segment, (call.nic, ports), SocketAddr::new(call.ip, port), token)
                .ok()
        };
        match call.peer.presence_port().and_then(connect) {
            Some(stream) => _ = self.dials.insert(Dial { call, stream, deadline: Some(now + CONNECT_LIMIT) }),
            None => self.ended.push((call, Dialled::Failed)),
        }
    }

    pub fn on_ready(&mut self, token: Token, sockets: &Sockets) {
        let Some(dial) = self.dials.get(token.0 - DIALLER) else { return };
        let (descriptor, mut name) = (dial.stream.socket.as_raw_fd(), [0; 8]);
        let is_peer = match recv(descriptor, &mut name, MsgFlags::empty()) {
            Err(Errno::EAGAIN) => return,
            count => count == Ok(name.len()) && u64::from_le_bytes(name) == public_name(&dial.call.peer),
        };
        let greeting = [&socket_pass(&dial.call.peer)[..], &[dial.call.shard as u8]].concat();
        let is_open = is_peer
            && send(descriptor, &greeting, MsgFlags::MSG_NOSIGNAL).is_ok()
            && sockets.registry.deregister(&mut SourceFd(&descriptor)).is_ok();
        let Dial { call, stream, .. } = self.dials.remove(token.0 - DIALLER);
        self.ended.push((call, if is_open { Dialled::Open(stream.socket) } else { Dialled::Failed }));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.dials.iter().filter_map(|(_, dial)| dial.deadline).min()
    }

    pub fn on_timeout(&mut self, now: Instant) {
        self.dials.retain(|_, dial| {
            let goes_on = dial.deadline.take_if(|deadline| *deadline <= now).is_none() || dial.stream.is_accepted();
            self.ended.extend(
                (!goes_on).then(|| (dial.call.clone(), Dialled::Unanswered(port_of(&dial.stream.socket).unwrap_or(0)))),
            );
            goes_on
        });
    }

    pub fn forget(&mut self, shard: usize, peer: u32) {
        self.dials.retain(|_, dial| (dial.call.shard, dial.call.outlet.peer) != (shard, peer));
    }
}
