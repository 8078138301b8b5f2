//! What an endpoint knows of its peers.

use std::time::Duration;

use braid_link::LinkKind;
use braid_proto::{Address, PathReport, PathState, PeerFailure, PeerReport, PeerState};

/// One connection, as this end sees it. Sizes are bytes of messages, repeats included.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStats {
    /// The name given to `Endpoint::connect_named`, or "the peer".
    pub name: String,
    /// Where it listens.
    pub address: Address,
    /// How far the connection has come.
    pub state: PeerState,
    /// Why it ended, unless this end closed it.
    pub failure: Option<PeerFailure>,
    /// The link by which this end sends to it, or sends its large messages.
    pub link: LinkKind,
    /// Sent to it.
    pub bytes_sent: u64,
    /// Received from it.
    pub bytes_received: u64,
    /// Sent, and given up for lost.
    pub bytes_lost: u64,
    /// The moving average of the round trip; zero before the first.
    pub rtt: Duration,
    /// The least round trip.
    pub min_rtt: Duration,
    /// The largest UDP payload that is known to reach it and that braid would send.
    pub datagram: usize,
    /// Sent, and neither acknowledged nor lost.
    pub in_flight: u64,
    /// Ready to send.
    pub backlog: u64,
    /// Its paths. Those of an ended connection are forgotten when the next one opens.
    pub paths: Vec<PathStats>,
}

/// One path to a peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PathStats {
    /// Which of the endpoint's NICs it leaves by, from 0.
    pub nic: usize,
    /// Its source port; on RDMA and in shared memory, which have none to show, its number.
    pub port: u16,
    /// It is a TCP socket, whose round trip is that of a whole chunk. Its port is 0 while it is being replaced. The
    /// last few that were given up are listed too: in quarantine, with no bytes, and with no round trip if never answered.
    pub is_tcp: bool,
    /// What this end thinks of it.
    pub state: PathState,
    /// Its latest round trip.
    pub rtt: Option<Duration>,
    /// Sent on it.
    pub bytes_sent: u64,
    /// Sent on it, and given up for lost.
    pub bytes_lost: u64,
}

// These are functions, and not methods, so that they stay out of the `braid` crate's API.

/// As the protocol sees it. The links fill in which of them carries it, and its paths' ports.
pub fn peer(name: String, address: Address, failure: Option<PeerFailure>, report: &PeerReport) -> PeerStats {
    let &PeerReport {
        state, bytes_sent, bytes_received, bytes_lost, rtt, min_rtt, datagram, in_flight, backlog, ..
    } = report;
    let (link, paths) = (LinkKind::Udp, report.paths.iter().map(path).collect());
    PeerStats {
        name,
        address,
        state,
        failure,
        link,
        bytes_sent,
        bytes_received,
        bytes_lost,
        rtt,
        min_rtt,
        datagram,
        in_flight,
        backlog,
        paths,
    }
}

pub fn path(&PathReport { state, rtt, bytes_sent, bytes_lost }: &PathReport) -> PathStats {
    PathStats { nic: 0, port: 0, is_tcp: false, state, rtt, bytes_sent, bytes_lost }
}

pub fn socket(nic: usize, port: u16, report: &PathReport) -> PathStats {
    PathStats { nic, port, is_tcp: true, ..path(report) }
}

/// Says that it is reached by a link whose paths have no ports.
pub fn set_portless(peer: &mut PeerStats, link: LinkKind) {
    peer.link = link;
    peer.paths.iter_mut().filter(|path| !path.is_tcp).zip(0..).for_each(|(path, at)| (path.nic, path.port) = (0, at));
}

/// Adds what a further shard has done. Shards have the same source ports, and sockets of their own.
pub fn add_shard(peer: &mut PeerStats, shard: &PeerStats) {
    peer.bytes_sent += shard.bytes_sent;
    peer.bytes_received += shard.bytes_received;
    peer.bytes_lost += shard.bytes_lost;
    peer.in_flight += shard.in_flight;
    peer.backlog += shard.backlog;
    for (at, path) in shard.paths.iter().enumerate() {
        match peer.paths.get_mut(at).filter(|own| !own.is_tcp && !path.is_tcp) {
            Some(own) => {
                let (bytes_sent, bytes_lost) = (own.bytes_sent + path.bytes_sent, own.bytes_lost + path.bytes_lost);
                // The shard that has used it more knows it better.
                *own =
                    PathStats { bytes_sent, bytes_lost, ..if path.bytes_sent > own.bytes_sent { *path } else { *own } };
            }
            None => peer.paths.push(*path),
        }
    }
}
