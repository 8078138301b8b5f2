//! What can go wrong. Each message names the cause and, where there is one, the fix.

use std::fmt;
use std::time::Duration;

use braid_link::LinkError;
use braid_observe::record::IS_GONE;
use braid_proto::limits::{CONNECTIONS_MAX, MESSAGE_MAX, STREAMS_MAX};
use braid_proto::wire::VERSION;
use braid_proto::{Failure, PeerFailure};

use crate::{Address, ConfigError, RdmaError, RendezvousError};

/// The result of most calls in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or a transfer failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The ranks did not meet.
    #[error(transparent)]
    Rendezvous(#[from] RendezvousError),
    /// The link could not be opened, or broke.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// RDMA was asked for and cannot be had.
    #[error(transparent)]
    Rdma(#[from] RdmaError),
    /// The connection to one peer is over, or the peer closed this channel of it. The endpoint's other connections go on.
    #[error("{name} ({}) {}", address.socket_addr(), Explained(failure, *presence, address))]
    #[non_exhaustive]
    Peer {
        /// The name given to [`Endpoint::connect_named`](crate::Endpoint::connect_named), or "the peer".
        name: String,
        /// Where it listens.
        address: Address,
        /// What happened.
        failure: PeerFailure,
        /// What its host last said of it.
        presence: Presence,
    },
    /// A message was longer than the receive that matched it. None of it was placed, and the channel goes on.
    #[error("a message of {message} bytes met a receive of {capacity} bytes; post a receive at least as large")]
    #[non_exhaustive]
    TooLong {
        /// The message's length.
        message: u64,
        /// The receive's.
        capacity: u64,
    },
    /// The call is past one of braid's limits, or makes no sense.
    #[error("{0}")]
    Refused(String),
    /// This endpoint was aborted, with this cause.
    #[error("{0}")]
    Aborted(String),
    /// This end closed the channel, with this cause.
    #[error("{}", if .0.is_empty() { "the channel is closed; use another number" } else { .0 })]
    ChannelClosed(String),
    /// This endpoint was dropped.
    #[error("the endpoint is closed; keep it alive until its transfers have finished")]
    Closed,
    /// No peer connected in this time.
    #[error("no peer connected in {0:.1?}; check that it was given this endpoint's address and that UDP gets through")]
    AcceptTimedOut(Duration),
    /// A region could not be allocated.
    #[error("cannot allocate {len} bytes; use a smaller buffer or free some memory")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size that was asked for.
        len: usize,
    },
    /// The engine could not start, or has stopped.
    #[error("{0}")]
    Engine(String),
}

/// What a peer's host says of its process, when the peer itself does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// Nothing.
    Unknown,
    /// The process answers over TCP.
    Running,
    /// The kernel answers for it, as when a signal or a debugger has stopped it.
    Stopped,
    /// The host refuses connections to it.
    Gone,
}

struct Explained<'a>(&'a PeerFailure, Presence, &'a Address);

impl Explained<'_> {
    /// Says only what the host's answers show.
    fn silence(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(failure, presence, address) = *self;
        let (main, plain) = (address.socket_addr().port(), address.plain_port());
        let ports = if main == plain { format!("port {main}") } else { format!("ports {main} and {plain}") };
        let nat = "if it is behind NAT, publish its ports and set its BRAID_ADVERTISE";
        let open =
            format!("allow UDP to its {ports}, and this end's, from any source port (BRAID_PORTS sets the range)");
        match (presence, failure) {
            (Presence::Stopped, _) => {
                f.write_str(": its process is stopped, as by a signal or a debugger; unset BRAID_PEER_TIMEOUT to wait")
            }
            (Presence::Running, _) => write!(f, ", although it answers over TCP, so UDP is blocked: {open}; {nat}"),
            (Presence::Gone, _) => write!(
                f,
                ": nothing listens there, so its process has ended, unless a firewall rejects its ports; see its log; {nat}"
            ),
            (Presence::Unknown, PeerFailure::Unreachable(_)) => {
                write!(f, ", and nor did its host; if that is up, {open}, and TCP too; {nat}")
            }
            (Presence::Unknown, _) => f.write_str(
                ", and its host did not say why; see its log and check the network, or raise BRAID_PEER_TIMEOUT",
            ),
        }
    }
}

impl fmt::Display for Explained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            PeerFailure::Unreachable(waited) => {
                write!(f, "did not answer in {waited:.1?}").and_then(|()| self.silence(f))
            }
            PeerFailure::Silent(waited) => {
                write!(f, "stopped answering for {waited:.1?}").and_then(|()| self.silence(f))
            }
            PeerFailure::Gone => write!(f, "{IS_GONE}: its process exited or was killed; see its log"),
            PeerFailure::Closed => f.write_str("closed its endpoint before this transfer finished; see its log"),
            PeerFailure::ChannelClosed(cause) if cause.is_empty() => {
                f.write_str("closed the channel before this transfer finished; see its log")
            }
            PeerFailure::Aborted(cause) | PeerFailure::ChannelClosed(cause) => write!(f, "gave up: {cause}"),
            PeerFailure::Incompatible(reason) => f.write_str(reason),
            other => write!(f, "failed: {other:?}"),
        }
    }
}

impl Error {
    pub(crate) fn cannot_start(cause: std::io::Error) -> Self {
        Self::Engine(format!("cannot start the engine: {cause}; check `ulimit -n` and `ulimit -u`"))
    }

    pub(crate) fn from_failure(failure: Failure, name: &str, address: Address, presence: Presence) -> Self {
        let peer = |failure| Self::Peer { name: name.into(), address, failure, presence };
        let incompatible = |reason| peer(PeerFailure::Incompatible(reason));
        match failure {
            Failure::Unreachable { waited } => peer(PeerFailure::Unreachable(waited)),
            Failure::Silent { waited } => peer(PeerFailure::Silent(waited)),
            Failure::PeerClosed { cause } if cause.is_empty() => peer(PeerFailure::Closed),
            Failure::Gone => peer(PeerFailure::Gone),
            Failure::PeerClosed { cause } | Failure::PeerAbandoned { cause } => peer(PeerFailure::Aborted(cause)),
            Failure::Stalled { datagram } => incompatible(format!(
                "answers small packets, but datagrams of {datagram} bytes do not reach it; braid needs an MTU of at \
                 least 1280 on the whole route"
            )),
            Failure::Version { theirs } => incompatible(format!(
                "speaks braid protocol {theirs} and this build speaks {VERSION}; run the same release on every host"
            )),
            Failure::KeyMismatch => {
                incompatible("has another BRAID_KEY or BRAID_ENCRYPT; set both alike on every rank".into())
            }
            Failure::NoCarrier { why } => incompatible(format!("cannot be reached by RDMA: {why}")),
            Failure::PeerClosedChannel { cause } => peer(PeerFailure::ChannelClosed(cause)),
            Failure::ClosedChannel { cause } => Self::ChannelClosed(cause),
            Failure::Violation { rule } => incompatible(format!("broke the protocol: {rule}; please report this")),
            Failure::Closed { cause } if cause.is_empty() => Self::Closed,
            Failure::Closed { cause } => Self::Aborted(cause),
            Failure::TooLong { message, capacity } => Self::TooLong { message, capacity },
            Failure::TooManyStreams => Self::Refused(format!(
                "a connection can use {STREAMS_MAX} pairs of channel and tag; reuse tags, since each keeps its order"
            )),
            Failure::TooManyConnections => {
                Self::Refused(format!("an endpoint can make {CONNECTIONS_MAX} connections in its life; open another"))
            }
            Failure::MessageTooLarge { len } => {
                Self::Refused(format!("a message of {len} bytes is over the limit of {MESSAGE_MAX}; split it"))
            }
            Failure::OwnAddress => Self::Refused("an endpoint cannot connect to itself; give a peer's address".into()),
        }
    }
}
