//! Pausing when all data is lost while small packets still get through, as behind an empty policer or a small MTU.
//!
//! Each loss frees window or credit, so without this a lane would repeat its data at full speed for nothing.

use super::{Feedback, Instant, Lane};
use crate::tuning::backoff::{GRACE, PAUSE_MAX};

#[derive(Debug, Default)]
pub(super) struct Backoff {
    fruitless_rounds: u32,
    round_start: Instant,
    resume: Instant,
}

impl Backoff {
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        (now < self.resume).then_some(self.resume)
    }

    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        if feedback.acked > 0 {
            *self = Self { round_start: lane.now, ..Self::default() };
        } else if feedback.losses.iter().any(|loss| loss.sent >= self.round_start) {
            (self.fruitless_rounds, self.round_start) = (self.fruitless_rounds.saturating_add(1), lane.now);
            if let Some(doublings) = self.fruitless_rounds.checked_sub(GRACE) {
                self.resume = lane.now + lane.smoothed_rtt.saturating_mul(1 << doublings.min(24)).min(PAUSE_MAX);
            }
        }
    }
}
