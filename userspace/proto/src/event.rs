//! What passes between the protocol and its driver.

use std::ops::Range;
use std::time::Duration;

use crate::{Address, Bond, Class, ConnectionId, Division, Instant, OpId, PathId, SocketId, StashId, Stream};

/// Work for the driver, to be done in order. Ranges named `packet` index the packet that was last received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A connection exists, made by `connect` or by the peer. It precedes the connection's first packet.
    Opened { connection: ConnectionId, peer: Address, accepted: bool },
    /// The handshake is over, between ends with several shards. On the first shard, `shards` is how many both have.
    Bonded { connection: ConnectionId, bond: Bond, shards: u8 },
    /// Both ends have the message's operation. Post its further ranges on their shards; `op` is now only the first range.
    Divided { op: OpId, connection: ConnectionId, stream: Stream, division: Division },
    /// The connection ended; each of its operations gets its own `Failed`.
    Ended { connection: ConnectionId, failure: Failure },
    /// The peer has owed an answer `since` then, and has sent nothing. This is repeated while that lasts.
    Overdue { connection: ConnectionId, since: Instant },
    /// Put these bytes at `offset` in the receive's buffer. Each byte of a message is placed exactly once.
    Place { op: OpId, offset: u64, packet: Range<usize> },
    /// The NIC has written this range to the receive's [`Target`]. It counts as placed, exactly once.
    Placed { op: OpId, range: Range<u64> },
    /// Keep these bytes, part of a message of `total` bytes that has no receive yet.
    Stash { stash: StashId, total: u64, offset: u64, packet: Range<usize> },
    /// Place this range of a stashed message in the receive that now matches it.
    Unstash { stash: StashId, op: OpId, range: Range<u64> },
    /// The stash is of no more use. It may be one that never got a byte.
    Release { stash: StashId },
    /// The peer has acknowledged all of a send, or all of a receive is in place.
    Done { op: OpId, len: u64 },
    /// The peer's driver says this.
    Told { connection: ConnectionId, note: Vec<u8> },
    /// The connection has left its [`Carrier`]. Before any later event is acted on, the NIC must be made to stop reading
    /// and writing for it, for good in this generation. `Ended` demands the same.
    DropCarrier { connection: ConnectionId, why: &'static str },
    /// Open a socket to the peer, and say what came of it with [`Transport::on_socket`](crate::Transport::on_socket).
    Dial { connection: ConnectionId, socket: SocketId },
    /// Close the socket, and drop what it holds. `Ended` demands that of all.
    HangUp { connection: ConnectionId, socket: SocketId },
    /// The operation is over, and the protocol will not refer to its buffer again.
    Failed { op: OpId, connection: ConnectionId, failure: Failure },
}

/// What [`Event::Place`] says, for a packet that brings about nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub op: OpId,
    pub offset: u64,
    pub packet: Range<usize>,
}

/// Why an operation or a connection failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The handshake got no answer.
    Unreachable {
        waited: Duration,
    },
    /// The peer went silent.
    Silent {
        waited: Duration,
    },
    /// The peer's host said that its process is gone, and a last ping got no answer.
    Gone,
    /// The peer answers, but no datagram of this size gets through.
    Stalled {
        datagram: usize,
    },
    /// The peer closed, with the cause that it gave; empty if it just finished.
    PeerClosed {
        cause: String,
    },
    /// The peer gave this connection up, for a cause that may pass.
    PeerAbandoned {
        cause: String,
    },
    /// This endpoint closed, with this cause.
    Closed {
        cause: String,
    },
    /// The peer closed this channel, with the cause that it gave. The connection goes on.
    PeerClosedChannel {
        cause: String,
    },
    /// This end did.
    ClosedChannel {
        cause: String,
    },
    Version {
        theirs: u8,
    },
    KeyMismatch,
    /// The driver needed a carrier and could not have it.
    NoCarrier {
        why: String,
    },
    /// The peer broke a rule of the protocol.
    Violation {
        rule: &'static str,
    },
    /// The message is longer than the receive that matched it.
    TooLong {
        message: u64,
        capacity: u64,
    },
    TooManyStreams,
    TooManyConnections,
    MessageTooLarge {
        len: u64,
    },
    /// The address is this endpoint's own.
    OwnAddress,
}

impl Failure {
    /// Whether another connection to the same peer may do better.
    pub fn is_transient(&self) -> bool {
        use Failure::{PeerAbandoned, Silent, Stalled, Unreachable};
        matches!(self, Unreachable { .. } | Silent { .. } | Stalled { .. } | PeerAbandoned { .. })
    }
}

/// What the link saw of a packet's arrival.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// It came by AF_XDP.
    pub steered: bool,
    /// A switch set ECN's CE mark.
    pub congestion_experienced: bool,
    /// Only its head came. The NIC has written its payload to a [`Target`].
    pub placed: bool,
}

/// An RDMA link that takes over a connection's packets. Each of its paths keeps its packets in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    /// Counts the times that the link to this peer was set up.
    pub generation: u16,
    pub paths: usize,
    pub datagram: usize,
    /// It can write to a [`Target`].
    pub places: bool,
    /// It repeats what is lost by itself.
    pub reliable: bool,
}

/// Why a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discard {
    Malformed,
    /// It belongs to no live connection here.
    Stray,
    /// Its number was seen before, or is too old to tell.
    Duplicate,
}

/// The ECN codepoint for a packet's IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecn {
    NotCapable = 0b00,
    Capable = 0b10,
}

/// A packet to send: `head` bytes already in the buffer, then the payload, then the trailer.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub connection: ConnectionId,
    pub path: PathId,
    pub ecn: Ecn,
    pub class: Class,
    pub head: usize,
    pub payload: Option<Payload>,
    /// It goes by the connection's [`Carrier`].
    pub carried: bool,
    /// The address and key at which to write the payload, which then is no part of the datagram.
    pub write: Option<(u64, u32)>,
    /// It is a chunk for this socket, which must take all of it, and no datagram.
    pub socket: Option<SocketId>,
}

impl Transmit {
    /// The packet's length without its trailer.
    pub fn body_len(&self) -> usize {
        self.head + self.payload.as_ref().map_or(0, |payload| payload.len)
    }
}

/// Bytes of a send's buffer.
#[derive(Clone, Debug)]
pub struct Payload {
    pub op: OpId,
    pub offset: u64,
    pub len: usize,
}
