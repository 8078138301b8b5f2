//! An engine, as statistics.

use braid_proto::{Bond, ConnectionId};

use super::Engine;
use crate::{LinkKind, PathStats, PeerStats, Stats};

/// Peers described under one hold of the lock: about 20 µs of copying.
const PEERS_AT_ONCE: usize = 8;

impl Engine {
    /// Adds this engine's counters.
    pub(super) fn count(&self, stats: &mut Stats) {
        let protocol = self.state.transport.stats();
        stats.bytes_sent += protocol.bytes_sent;
        stats.bytes_retransmitted += protocol.bytes_retransmitted;
        stats.packets_sent += protocol.packets_sent;
        stats.packets_received += protocol.packets_received;
        stats.packets_corrupt += self.state.corrupt;
        stats.packets_stray += protocol.packets_discarded;
        self.links.iter().for_each(|link| link.count(stats));
    }

    /// The connections from the `first`th on, a few at a time, so that looking never holds up packets for long.
    pub(super) fn peers(&self, first: usize) -> Vec<(Option<Bond>, PeerStats)> {
        (first..self.state.peers.len()).take(PEERS_AT_ONCE).map(|id| self.describe(ConnectionId(id as u32))).collect()
    }

    fn describe(&self, id: ConnectionId) -> (Option<Bond>, PeerStats) {
        let (peers, report) = (&self.state.peers, self.state.transport.report(id));
        let mut peer = PeerStats {
            name: peers.name_of(id).into(),
            address: *peers.address(id),
            state: report.state,
            failure: peers.failure(id),
            link: LinkKind::Udp,
            bytes_sent: report.bytes_sent,
            bytes_received: report.bytes_received,
            bytes_lost: report.bytes_lost,
            rtt: report.rtt,
            min_rtt: report.min_rtt,
            datagram: report.datagram,
            in_flight: report.in_flight,
            backlog: report.backlog,
            paths: report.paths.iter().map(PathStats::of).collect(),
        };
        self.links.iter().rev().for_each(|link| link.describe(&self.state, id, &report, &mut peer));
        (report.bond, peer)
    }
}
