//! DCTCP (RFC 8257): cut in proportion to the share of bytes that switches mark, and by half on loss.

use super::Controller;
use super::{Feedback, Instant, Lane, Permit, window};

/// The RFC's weight for a new round's share of marks.
const GAIN: f64 = 1.0 / 16.0;

#[derive(Debug)]
pub(super) struct Dctcp {
    window: f64,
    slow_start: bool,
    /// The moving average of the marked share.
    alpha: f64,
    round_start: Instant,
    round_acked: u64,
    round_marked: u64,
    /// The last cut. Packets sent before it cause no further one.
    cut: Instant,
    gate: window::Gate,
}

impl Default for Dctcp {
    fn default() -> Self {
        let never = Instant::default();
        Self {
            window: window::INITIAL,
            slow_start: true,
            alpha: 1.0,
            round_start: never,
            round_acked: 0,
            round_marked: 0,
            cut: never,
            gate: window::Gate::default(),
        }
    }
}

impl Controller for Dctcp {
    fn permit(&mut self, lane: &Lane) -> Permit {
        self.gate.permit(self.window, lane)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.round_acked += feedback.acked;
        self.round_marked += feedback.marked;
        if self.round_acked > 0 && lane.now - self.round_start >= lane.smoothed_rtt {
            let share = (self.round_marked as f64 / self.round_acked as f64).min(1.0);
            self.alpha += GAIN * (share - self.alpha);
            (self.round_start, self.round_acked, self.round_marked) = (lane.now, 0, 0);
        }

        let packet = lane.packet as f64;
        let lost = feedback.losses.iter().any(|loss| loss.sent >= self.cut);
        if lost || (feedback.marked > 0 && feedback.newest_acked >= self.cut) {
            let kept = if lost { 0.5 } else { 1.0 - self.alpha / 2.0 };
            self.window = (self.window * kept).max(2.0 * packet);
            (self.cut, self.slow_start) = (lane.now, false);
        } else if feedback.marked == 0 && self.gate.is_limiting(lane) {
            let per_byte = if self.slow_start { 1.0 } else { packet / self.window };
            self.window = (self.window + feedback.acked as f64 * per_byte).min(window::MAX);
        }
    }

    fn wants_ecn(&self) -> bool {
        true
    }
}
