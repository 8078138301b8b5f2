//! An endpoint's counters, and what it knows of its peers.

use std::time::Duration;

use braid_proto::PathReport;

use crate::{Address, LinkKind, PathState, PeerFailure, PeerState};

/// Totals since the endpoint opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes of messages sent, repeats included.
    pub bytes_sent: u64,
    /// The repeats: retransmissions, tail probes and redundant copies.
    pub bytes_retransmitted: u64,
    /// Packets of every kind.
    pub packets_sent: u64,
    /// Packets that passed their checksum.
    pub packets_received: u64,
    /// Datagrams that failed it, or under encryption could not be opened.
    pub packets_corrupt: u64,
    /// Packets that passed it and were dropped: malformed, duplicated, or of no live connection.
    pub packets_stray: u64,
    /// UDP payload sent by AF_XDP.
    pub xdp_bytes_sent: u64,
    /// UDP payload sent through the kernel.
    pub kernel_bytes_sent: u64,
    /// UDP payload received by AF_XDP.
    pub xdp_bytes_received: u64,
    /// UDP payload received through the kernel.
    pub kernel_bytes_received: u64,
    /// Packets' bytes sent by TCP.
    pub tcp_bytes_sent: u64,
    /// Packets' bytes received by it.
    pub tcp_bytes_received: u64,
    /// Datagrams' bytes sent through shared memory.
    pub shm_bytes_sent: u64,
    /// Datagrams' bytes received through it.
    pub shm_bytes_received: u64,
    /// Bytes sent by RDMA.
    pub rdma_bytes_sent: u64,
    /// Bytes received by it.
    pub rdma_bytes_received: u64,
    /// The part of those that the NIC wrote to a receive, or to the buffer from which a receive is combined.
    pub rdma_bytes_placed: u64,
    /// Packets that the XDP program steered to the AF_XDP socket, by its own count.
    pub xdp_redirected: u64,
    /// braid's packets that it left to the kernel, because they landed on another queue.
    pub xdp_other_queue: u64,
    /// Other traffic, which it passed.
    pub xdp_passed: u64,
}

impl Stats {
    pub(crate) fn add_link(&mut self, link: braid_link::Counters) {
        self.xdp_bytes_sent += link.xdp_bytes_sent;
        self.kernel_bytes_sent += link.kernel_bytes_sent;
        self.xdp_bytes_received += link.xdp_bytes_received;
        self.kernel_bytes_received += link.kernel_bytes_received;
        self.xdp_redirected += link.xdp_redirected;
        self.xdp_other_queue += link.xdp_other_queue;
        self.xdp_passed += link.xdp_passed;
    }
}

/// One connection, as this end sees it. Sizes are bytes of messages, repeats included.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStats {
    /// The name given to [`Endpoint::connect_named`](crate::Endpoint::connect_named), or "the peer".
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

impl PeerStats {
    /// Says that it is reached by a link whose paths have no ports.
    pub(crate) fn set_portless(&mut self, link: LinkKind) {
        self.link = link;
        self.paths
            .iter_mut()
            .filter(|path| !path.is_tcp)
            .zip(0..)
            .for_each(|(path, at)| (path.nic, path.port) = (0, at));
    }

    /// Adds what a further shard has done. Shards have the same source ports, and sockets of their own.
    pub(crate) fn add_shard(&mut self, shard: &Self) {
        self.bytes_sent += shard.bytes_sent;
        self.bytes_received += shard.bytes_received;
        self.bytes_lost += shard.bytes_lost;
        self.in_flight += shard.in_flight;
        self.backlog += shard.backlog;
        for (at, path) in shard.paths.iter().enumerate() {
            match self.paths.get_mut(at).filter(|own| !own.is_tcp && !path.is_tcp) {
                Some(own) => own.add_shard(path),
                None => self.paths.push(*path),
            }
        }
    }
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

impl PathStats {
    pub(crate) fn of(&PathReport { state, rtt, bytes_sent, bytes_lost }: &PathReport) -> Self {
        Self { nic: 0, port: 0, is_tcp: false, state, rtt, bytes_sent, bytes_lost }
    }

    /// The shard that has used it more knows it better.
    fn add_shard(&mut self, shard: &Self) {
        let (bytes_sent, bytes_lost) = (self.bytes_sent + shard.bytes_sent, self.bytes_lost + shard.bytes_lost);
        *self = Self { bytes_sent, bytes_lost, ..if shard.bytes_sent > self.bytes_sent { *shard } else { *self } };
    }
}
