//! The protocol's names for things.

/// A connection within one [`Transport`](crate::Transport). They count up from zero and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u32);

impl ConnectionId {
    /// Its place in a table of connections.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The driver's name for a send or a receive, given back in events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub u64);

/// A buffer that holds an eager message until its receive is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StashId(pub(crate) u64);

/// One of the source ports that a lane sprays over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(pub u8);

impl PathId {
    /// Its place in a table of paths.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// One of the TCP sockets by which a connection sends chunks. A socket that replaces another has its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SocketId(pub u8);

impl SocketId {
    /// Its place in a table of sockets.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A tag on a channel: the unit of message order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    pub channel: u32,
    pub tag: u32,
}

/// A message's place in its stream. It wraps, so it has no total order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sequence(pub u32);

impl Sequence {
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    pub fn precedes(self, other: Self) -> bool {
        other.0.wrapping_sub(self.0).cast_signed() > 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MessageId {
    pub stream: Stream,
    pub sequence: Sequence,
}

/// A packet's place in its lane. A retransmission gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PacketNumber(pub u64);

impl PacketNumber {
    /// How many numbers are left after it, since the top bit stays clear.
    pub fn successors(self) -> u64 {
        i64::MAX.cast_unsigned() - self.0
    }
}

/// The random number that a receiver demands on every packet of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token(pub u64);

/// A process's number in its group, from 0 to one less than the world size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub usize);

impl std::fmt::Display for Rank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
