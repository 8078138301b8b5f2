//! How an endpoint's recent bytes divide among its peers.

use std::collections::HashMap;
use std::time::Duration;

use crate::message::{Name, PEERS_MAX, Peer};
use crate::tuning::shares::{SPAN, SPAN_ITERATIONS};

use braid_proto::Address;

/// Whether traffic between them stays off the network.
pub(crate) fn share_a_host(own: &Address, peer: &Address) -> bool {
    let ip = peer.socket_addr().ip();
    ip == own.socket_addr().ip() || ip.is_loopback()
}

#[derive(Default)]
pub(crate) struct Shares {
    /// Each peer's total at the start of the last span, and of this one.
    older: HashMap<Address, u64>,
    newer: HashMap<Address, u64>,
    turned_at: Duration,
}

impl Shares {
    /// The busiest peers first. `sent` has each one's total, and `period` is in seconds.
    pub fn of(&mut self, own: &Address, sent: &[(Address, u64)], now: Duration, period: f64) -> Vec<(Address, Peer)> {
        let since = |earlier: &HashMap<Address, u64>, (peer, total): &(Address, u64)| match share_a_host(own, peer) {
            true => 0,
            false => total.saturating_sub(earlier.get(peer).copied().unwrap_or(0)),
        };
        let span = SPAN.as_secs_f64().max(SPAN_ITERATIONS * period);
        if (now - self.turned_at).as_secs_f64() >= span && sent.iter().any(|peer| since(&self.newer, peer) > 0) {
            self.older = std::mem::replace(&mut self.newer, sent.iter().copied().collect());
            self.turned_at = now;
        }
        let mut recent: Vec<(Address, u64)> = sent.iter().map(|peer| (peer.0, since(&self.older, peer))).collect();
        let total = recent.iter().map(|(_, bytes)| bytes).sum::<u64>().max(1) as f64;
        recent.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let describe = |(address, bytes): (Address, u64)| {
            (address, Peer { name: Name::of(&address), ip: address.socket_addr().ip(), share: bytes as f64 / total })
        };
        recent.into_iter().take(PEERS_MAX).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_recent_traffic_and_leave_out_this_host() {
        let address =
            |host: u8, id: u8| format!("braid4/10.0.0.{host}:5/5/0/{id:016x}/{id:032x}/0").parse::<Address>().unwrap();
        let (own, beside, root, next) = (address(1, 1), address(1, 2), address(2, 3), address(3, 4));
        let mut shares = Shares::default();
        let mut at = |seconds: u64| {
            let sent = [(beside, 900 * seconds), (root, 3000), (next, 100 * seconds)];
            let peers = shares.of(&own, &sent, Duration::from_secs(seconds), 1.0);
            peers.into_iter().map(|(address, peer)| (address, peer.share)).collect::<Vec<_>>()
        };
        assert_eq!(at(10), [(root, 0.75), (next, 0.25), (beside, 0.0)]);
        assert_eq!(at(20), [(next, 1.0), (beside, 0.0), (root, 0.0)]);
    }
}
