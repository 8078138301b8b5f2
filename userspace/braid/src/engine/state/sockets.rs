//! Packets and sockets between the protocol and the TCP link.

use std::time::Instant;

use braid_link::{Descriptor, Outlet};
use braid_proto::policy::Policy;
use braid_proto::wire::{self, CHUNK_BIT, Outline};
use braid_proto::{Arrival, ConnectionId, SocketId, Transmit};

use super::State;
use crate::engine::presence::Notice;
use crate::engine::streams::{PACKET_MAX, is_tunnel};

/// A shorter chunk is cheaper to copy than to give a system call of its own.
const COPIED_BELOW: usize = 16 << 10;

/// What the protocol has asked of the link, which waits while that is handing out packets.
pub(super) enum Request {
    Dial(Outlet),
    HangUp(Outlet),
}

pub(super) fn outlet(connection: ConnectionId, socket: SocketId) -> Outlet {
    Outlet { peer: connection.0, number: socket.0 }
}

impl<P: Policy> State<P> {
    pub(super) fn read_sockets(&mut self, now: Instant, thorough: bool) -> bool {
        let Some(mut tcp) = self.streams.tcp.take() else { return false };
        let worked = tcp.receive(now, thorough, |packet| self.on_record(packet));
        self.streams.tcp = Some(tcp);
        if worked {
            self.tend_sockets();
        }
        worked
    }

    /// Returns whether its socket may go on. A chunk that is dropped ends it, since a receipt speaks for all before it.
    fn on_record(&mut self, packet: &[u8]) -> bool {
        let is_taken = self.on_datagram(packet, Arrival::default());
        match wire::outline(packet) {
            Some(Outline::Frames { number, .. }) if number & CHUNK_BIT != 0 => {
                self.streams.moved += packet.len();
                is_taken
            }
            Some(Outline::Frames { token, .. }) if is_taken => {
                // If UDP fails one way only, the end that still hears has no other sign of it.
                self.transport.connection_of(token).into_iter().for_each(|id| self.go_by_tcp(id, "it sends by TCP"));
                true
            }
            outline => outline.is_some(),
        }
    }

    pub(super) fn go_by_tcp(&mut self, id: ConnectionId, why: &str) {
        if !self.local.carries(id) && self.streams.begin_tunnel(id) {
            let (name, address) = (self.peers.name_of(id), self.peers.address(id).socket_addr());
            tracing::warn!("{name} ({address}) is reached by TCP alone, which slows small messages: {why}");
            self.transport.keep_to_sockets(id);
        }
    }

    /// The payload goes from where it lies, unless it must be encrypted or is on a device.
    pub(super) fn send_chunk(&mut self, transmit: &Transmit, socket: SocketId, tos: u8) -> Option<()> {
        let (connection, head, payload) =
            (transmit.connection, &self.head[..transmit.head], transmit.payload.as_ref()?);
        let (tcp, seal, outlet) = (self.streams.tcp.as_mut()?, self.seal.as_mut()?, outlet(connection, socket));
        self.streams.moved += payload.len;
        let mut send = |parts: [&[u8]; 3]| {
            if payload.len < COPIED_BELOW {
                return tcp.send_later(outlet, tos, parts);
            }
            // What waits there must not wait for this too.
            tcp.flush();
            tcp.send(outlet, tos, parts);
        };
        if let Some(bytes) = self.memory.on_host(payload).filter(|_| !seal.encrypts()) {
            send([head, bytes, &wire::trailer(head, bytes)]);
        } else {
            let (packet, len) = (&mut self.streams.scratch, transmit.body_len());
            packet.resize(PACKET_MAX, 0);
            packet[..head.len()].copy_from_slice(head);
            self.memory.read(payload, &mut packet[head.len()..len]);
            let len = seal.close(packet, len, connection, |epoch| self.transport.packet_key(connection, true, epoch));
            send([&packet[..len], &[], &[]]);
        }
        Some(())
    }

    /// Passes on what the protocol and the link have to tell each other.
    pub(super) fn tend_sockets(&mut self) {
        loop {
            self.apply_events(&[]);
            match self.socket_requests.pop_front() {
                Some(Request::Dial(outlet)) if !self.streams.dial(outlet) => self.report_socket(outlet, false),
                Some(Request::Dial(_)) => {}
                Some(Request::HangUp(outlet)) => self.streams.close(outlet),
                None => {
                    let Some(outlet) = self.streams.tcp.as_mut().and_then(|tcp| tcp.take_broken()) else { break };
                    self.streams.close(outlet);
                    self.report_socket(outlet, false);
                }
            }
        }
        for outlet in self.streams.to_dial.drain(..) {
            let id = ConnectionId(outlet.peer);
            self.monitor.send(Notice::Dial(outlet, *self.peers.address(id), self.transport.rails(id).into()));
        }
    }

    fn report_socket(&mut self, outlet: Outlet, is_open: bool) {
        if !is_tunnel(outlet) {
            self.transport.on_socket(self.now, ConnectionId(outlet.peer), SocketId(outlet.number), is_open);
        }
    }

    pub fn on_dialled(&mut self, outlet: Outlet, socket: Option<Descriptor>) {
        self.advance(Instant::now());
        if let Some(is_open) = self.streams.on_dialled(outlet, socket) {
            self.report_socket(outlet, is_open);
            self.tend_sockets();
        }
    }

    /// A connection that is over needs its sockets until it has told its peer.
    pub(super) fn release_sockets(&mut self) {
        for id in self.ending.extract_if(.., |&mut id| self.transport.is_finished(id)) {
            self.streams.close_all(id);
            self.monitor.send(Notice::Finished(id));
        }
    }
}
