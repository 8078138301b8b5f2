//! The state, as statistics.

use braid_link::{LinkKind, Outlet};
use braid_proto::ConnectionId;
use braid_proto::policy::Policy;

use super::State;
use crate::engine::nics::Nics;
use crate::{PathStats, PeerStats, Stats};

/// Peers described under one hold of the lock: about 20 µs of copying.
const PEERS_AT_ONCE: usize = 8;

impl<P: Policy> State<P> {
    pub fn count(&self, stats: &mut Stats) {
        let protocol = self.transport.stats();
        (stats.bytes_sent, stats.bytes_retransmitted) = (protocol.bytes_sent, protocol.bytes_retransmitted);
        (stats.packets_sent, stats.packets_received) = (protocol.packets_sent, protocol.packets_received);
        (stats.packets_corrupt, stats.packets_stray) = (self.corrupt, protocol.packets_discarded);
        (stats.shm_bytes_sent, stats.shm_bytes_received) = self.local.bytes();
        let tcp = self.streams.tcp.as_ref().map(|tcp| (tcp.bytes_sent, tcp.bytes_received));
        (stats.tcp_bytes_sent, stats.tcp_bytes_received) = tcp.unwrap_or_default();
        let rdma = self.offload.rdma.as_ref().map(|rdma| rdma.counters()).unwrap_or_default();
        (stats.rdma_bytes_sent, stats.rdma_bytes_received, stats.rdma_bytes_placed) =
            (rdma.sent, rdma.received, rdma.placed);
    }

    pub fn peer_stats(&self, first: usize, nics: &Nics) -> Vec<PeerStats> {
        let describe = |index: usize| {
            let id = ConnectionId(index as u32);
            let (report, rails) = (self.transport.report(id), self.transport.rails(id).len());
            let other_link =
                self.local.carries(id).then_some(LinkKind::Shm).or(self.offload.mode(id).map(|_| LinkKind::Rdma));
            let by_tcp = report.by_sockets || self.streams.is_tunnelled(id);
            let path = |(number, path): (usize, braid_proto::PathReport)| {
                let (nic, port) =
                    if other_link.is_some() { (0, number as u16) } else { nics.source_of(number as u8, rails) };
                let braid_proto::PathReport { state, rtt, bytes_sent, bytes_lost } = path;
                PathStats { nic, port, is_tcp: false, state, rtt, bytes_sent, bytes_lost }
            };
            let socket = |(path, number): (braid_proto::PathReport, u8)| {
                let port = self.streams.tcp.as_ref().and_then(|tcp| tcp.source_port(Outlet { peer: id.0, number }));
                let braid_proto::PathReport { state, rtt, bytes_sent, bytes_lost } = path;
                let (nic, port) = (nics.source_of(number, rails).0, port.unwrap_or(0));
                PathStats { nic, port, is_tcp: true, state, rtt, bytes_sent, bytes_lost }
            };
            let sockets = report.sockets.into_iter().zip(0..).map(socket);
            PeerStats {
                name: self.peers.name_of(id).into(),
                address: *self.peers.address(id),
                state: report.state,
                failure: self.peers.failure(id),
                link: other_link.unwrap_or(if by_tcp { LinkKind::Tcp } else { nics.kind() }),
                bytes_sent: report.bytes_sent,
                bytes_received: report.bytes_received,
                bytes_lost: report.bytes_lost,
                rtt: report.rtt,
                min_rtt: report.min_rtt,
                datagram: report.datagram,
                in_flight: report.in_flight,
                backlog: report.backlog,
                paths: report.paths.into_iter().enumerate().map(path).chain(sockets).collect(),
            }
        };
        (first..self.peers.len()).take(PEERS_AT_ONCE).map(describe).collect()
    }
}
