//! An engine, as statistics.

use braid_observe::stats;
use braid_proto::{Bond, ConnectionId};

use super::Engine;
use crate::engine::tuning::report::PEERS_AT_ONCE;
use crate::{PeerStats, Stats};

impl Engine {
    /// Adds this engine's counters.
    pub(super) fn count(&self, stats: &mut Stats) {
        *stats += self.state.transport.stats();
        *stats += self.state.stats;
        self.links.iter().for_each(|link| link.count(stats));
    }

    /// The connections from the `first`th on, a few at a time, so that looking never holds up packets for long.
    pub(super) fn peers(&self, first: usize) -> Vec<(Option<Bond>, PeerStats)> {
        (first..self.state.peers.len()).take(PEERS_AT_ONCE).map(|id| self.describe(ConnectionId(id as u32))).collect()
    }

    fn describe(&self, id: ConnectionId) -> (Option<Bond>, PeerStats) {
        let (peers, report) = (&self.state.peers, self.state.transport.report(id));
        let mut peer = stats::peer(peers.name_of(id).into(), *peers.address(id), peers.failure(id), &report);
        self.links.iter().rev().for_each(|link| link.describe(&self.state, id, &report, &mut peer));
        (report.bond, peer)
    }
}
