//! What a connection knows of its peer and its paths, for people to look at.

use std::time::Duration;

use crate::Bond;

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// The handshake is not over.
    Connecting,
    /// It carries messages.
    Open,
    /// It failed or was closed.
    Ended,
}

/// What a sender thinks of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// No round trip has been measured on it.
    Untried,
    /// It delivers.
    Usable,
    /// It delivers, but to a queue of the peer's NIC that the peer does not own.
    MissesXdp,
    /// It lost a packet, and carries only probes until one gets through.
    Quarantined,
}

/// Sizes are bytes of payload, repeats included.
#[derive(Clone, Debug)]
pub struct PeerReport {
    pub state: PeerState,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub bytes_lost: u64,
    /// Zero before the first sample.
    pub rtt: Duration,
    pub min_rtt: Duration,
    pub datagram: usize,
    pub in_flight: u64,
    /// Its large messages go by TCP sockets.
    pub by_sockets: bool,
    pub backlog: u64,
    pub bond: Option<Bond>,
    /// By path number.
    pub paths: Vec<PathReport>,
    /// By socket id, each with those that it replaced.
    pub sockets: Vec<PathReport>,
}

#[derive(Clone, Copy, Debug)]
pub struct PathReport {
    pub state: PathState,
    pub rtt: Option<Duration>,
    pub bytes_sent: u64,
    pub bytes_lost: u64,
}

/// How a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerFailure {
    /// The handshake got no answer in this time.
    Unreachable(Duration),
    /// The peer answered once, and then not for this long.
    Silent(Duration),
    /// The peer's process has ended without closing its endpoint.
    Gone,
    /// The peer dropped its endpoint.
    Closed,
    /// The peer gave up, with this cause, which may be another peer's death.
    Aborted(String),
    /// The peer closed this channel, with this cause; empty for an ordinary end. The connection goes on.
    ChannelClosed(String),
    /// The two ends cannot work together, for this reason.
    Incompatible(String),
}
