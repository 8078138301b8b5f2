//! What a driver with more than one UDP link says and asks: further NICs, shared memory, TCP and RDMA.

use super::{DATAGRAM_MAX, Transport};
use crate::connection::Send;
use crate::policy::Policy;
use crate::{BulkLink, Carrier, ConnectionId, Failure, Instant, OpId, Rail, SocketId, Stream, Target};

impl<P: Policy> Transport<P> {
    /// The peer's NICs. The list may grow once, at the handshake.
    pub fn rails(&self, id: ConnectionId) -> &[Rail] {
        self.entries.get(id).map_or(&[], |entry| &entry.connection.handshake.rails)
    }

    /// Says that this end's packets go by a ring in shared memory, which takes datagrams of this size and has room for
    /// `window` bytes and a chunk more. Call it when the connection opens.
    pub fn make_local(&mut self, id: ConnectionId, datagram: usize, window: u64) {
        self.with(id, |connection, _| connection.make_local(datagram.min(DATAGRAM_MAX), window));
    }

    /// Says that the connection's datagrams go by TCP too, so its bulk has nothing to gain from them.
    pub fn keep_to_sockets(&mut self, id: ConnectionId) {
        self.with(id, |connection, _| connection.tcp.link = BulkLink::Sockets);
    }

    /// Says that a socket which was asked for has opened, or that it could not or has broken.
    pub fn on_socket(&mut self, now: Instant, id: ConnectionId, socket: SocketId, is_open: bool) {
        self.with(id, |connection, context| connection.on_socket(now, socket, is_open, context));
    }

    /// Gets up to 400 bytes to the peer's driver, unless a later note overtakes them.
    pub fn tell(&mut self, id: ConnectionId, note: Vec<u8>) {
        self.with(id, |connection, _| connection.tell(note));
    }

    /// Holds the connection's data back, or lets it go again.
    pub fn await_carrier(&mut self, id: ConnectionId, awaits: bool) {
        self.with(id, |connection, _| connection.rdma.is_awaited = awaits);
    }

    /// Moves the connection's packets onto a carrier, or back to UDP.
    pub fn set_carrier(&mut self, now: Instant, id: ConnectionId, carrier: Option<Carrier>) {
        self.with(id, |connection, context| connection.set_carrier(now, carrier, context));
    }

    /// Ends a connection that had to have a carrier, and tells the peer.
    pub fn refuse(&mut self, now: Instant, id: ConnectionId, why: &str) {
        self.with(id, |connection, context| {
            connection.close(now, Failure::NoCarrier { why: why.into() }, why, context)
        });
    }

    /// Says that the peer has dropped every carrier before `generation`.
    pub fn void_writes_before(&mut self, id: ConnectionId, generation: u16) {
        self.with(id, |connection, context| connection.void_writes_before(generation, context));
    }

    /// Like [`send`](Self::send), from memory that a carrier can read.
    pub fn send_registered(&mut self, id: ConnectionId, stream: Stream, len: u64, op: OpId) {
        self.post_send(id, Send { stream, len, op, registered: true, division: None });
    }

    /// Like [`recv`](Self::recv), and lets the peer write a large message to `target` until the receive is over.
    pub fn recv_at(&mut self, id: ConnectionId, stream: Stream, target: Target, op: OpId) {
        self.post(id, op, |connection, context| connection.recv(stream, target.capacity, op, Some(target), context));
    }
}
