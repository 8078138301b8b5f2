//! Receiver-driven credit, for senders whose policy asks for it.
//!
//! Grants are clocked by arrivals, not by a configured line rate: each sender may have its share of the receiver's
//! budget on the way. A grant is a running total that rides on every acknowledgement, so a lost one is made good by the
//! next; and a sender reports what it lost, so that credit spent on a lost packet comes back.

use std::time::Duration;

use crate::limits::UNSCHEDULED;
use crate::policy::queue_budget;
use crate::tuning::grants::RATE_ROUND_TRIPS;
use crate::wire::Demand;
use crate::{Class, Instant};

/// One connection's credit, both ways.
#[derive(Debug, Default)]
pub(super) struct Grants {
    pub account: Account,
    /// That of the peer's latest packet.
    pub peer_class: Class,
    counted_as_sender: Option<Class>,
    /// What the peer was last told of this end's demand, and whether that must be said again.
    told: Demand,
    pub demand_lost: bool,
}

impl Grants {
    /// Keeps the endpoint's count of `senders` in each class true of this peer.
    #[inline]
    pub fn count_sender(&mut self, is_sending: bool, senders: &mut [usize; Class::COUNT]) {
        let class = is_sending.then_some(self.peer_class);
        if class != self.counted_as_sender {
            self.counted_as_sender.into_iter().for_each(|was| senders[was as usize] -= 1);
            class.into_iter().for_each(|is| senders[is as usize] += 1);
            self.counted_as_sender = class;
        }
    }

    /// Whether to tell the peer what it cannot see: new data, losses, and that nothing is on the way though a message waits.
    pub fn is_news(&mut self, demand: Demand, is_waiting: impl FnOnce() -> bool) -> bool {
        let (Demand { wanted, sent, settled, lost }, told) = (demand, self.told);
        let starved = settled == sent && told.settled != sent && is_waiting();
        let finished = wanted == sent && told.wanted > sent;
        let is_news = wanted > told.wanted || lost != told.lost || starved || finished || self.demand_lost;
        if is_news {
            (self.told, self.demand_lost) = (demand, false);
        }
        is_news
    }
}

/// The receiver's account of one sender.
#[derive(Debug, Default)]
pub(super) struct Account {
    demand: Option<Demand>,
    /// Payload that is no longer on the way: arrived or lost.
    resolved: u64,
    granted: u64,
}

impl Account {
    pub fn on_arrival(&mut self, bytes: u64) {
        self.resolved += bytes;
    }

    pub fn on_demand(&mut self, demand: Demand) {
        let last = self.demand.unwrap_or_default();
        if demand.sent >= last.sent && demand.settled >= last.settled {
            // A packet given up for lost may arrive after all; the sender's own totals bound the error.
            self.resolved =
                (self.resolved + demand.lost.saturating_sub(last.lost)).min(demand.sent).max(demand.settled);
            self.demand = Some(demand);
        }
    }

    pub fn is_hungry(&self) -> bool {
        self.demand.is_some_and(|demand| demand.wanted > self.resolved)
    }

    /// The total to grant, if this sender asks for grants.
    pub fn grant(&mut self, share: impl FnOnce() -> u64) -> Option<u64> {
        let wanted = self.demand?.wanted.max(self.resolved);
        self.granted = self.granted.max((self.resolved + share()).min(wanted + UNSCHEDULED));
        Some(self.granted)
    }
}

/// What an endpoint lets all its senders together have on the way.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    since: Instant,
    arrived: u64,
    /// What arrives in one of the shortest round trips.
    per_round_trip: u64,
}

impl Budget {
    pub(super) fn on_arrival(&mut self, bytes: u64) {
        self.arrived += bytes;
    }

    pub(super) fn total(&mut self, now: Instant, min_rtt: Duration, receive_buffer: u64) -> u64 {
        let elapsed = now - self.since;
        if elapsed > RATE_ROUND_TRIPS * min_rtt {
            self.per_round_trip = (self.arrived as f64 * min_rtt.div_duration_f64(elapsed)) as u64;
            (self.since, self.arrived) = (now, 0);
        }
        self.per_round_trip + queue_budget(receive_buffer)
    }
}
