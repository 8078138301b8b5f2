//! The round trip with none of braid's own packets queued.
//!
//! Every lane on every host holds back at the same moments of the wall clock, for two round trips. What delay is left
//! then belongs to the route or to other traffic, and cutting the window would not remove it. So a job that starts
//! beside another does not mistake that one's queue for distance, and a queue that TCP fills raises the target instead
//! of starving the lane.

use std::time::Duration;

use super::{Instant, Lane};
use crate::tuning::floor::{DRAIN_MIN, PERIOD_MIN_NANOS, PERIOD_ROUND_TRIPS};

#[derive(Debug)]
pub(super) struct Floor {
    pub rtt: Duration,
    period_min: Duration,
    next_drain: Instant,
    /// When the latest drain ends or ended.
    pub drained: Instant,
    draining: bool,
    round_trips: u64,
}

impl Default for Floor {
    fn default() -> Self {
        Self::every(PERIOD_ROUND_TRIPS)
    }
}

impl Floor {
    /// With drains at least so many round trips apart.
    pub fn every(round_trips: u64) -> Self {
        let never = Instant::default();
        Self {
            rtt: Duration::MAX,
            period_min: Duration::MAX,
            next_drain: never,
            drained: never,
            draining: false,
            round_trips,
        }
    }

    pub fn observe(&mut self, rtt: Duration) {
        self.rtt = self.rtt.min(rtt);
        self.period_min = self.period_min.min(rtt);
    }

    pub fn is_draining(&mut self, lane: &Lane) -> bool {
        if lane.now >= self.next_drain {
            if self.next_drain > Instant::default() {
                self.drained = self.next_drain + (2 * lane.smoothed_rtt).max(DRAIN_MIN);
                self.draining = true;
            }
            let period = (lane.smoothed_rtt.as_nanos() as u64 * self.round_trips).max(PERIOD_MIN_NANOS);
            self.next_drain =
                Instant::from_nanos((lane.now.as_nanos() + 1).next_multiple_of(period.next_power_of_two()));
        }
        // The drain's own samples take one more round trip to return.
        if self.draining && lane.now >= self.drained + lane.smoothed_rtt {
            self.draining = false;
            if self.period_min < Duration::MAX {
                self.rtt = std::mem::replace(&mut self.period_min, Duration::MAX);
            }
        }
        lane.now < self.drained
    }
}
