//! Signs of a full queue that need no clean sample, since a busy host may go many round trips without one.
//!
//! Pauses only lengthen round trips, so the shortest of the latest is the best guess at the queue. It may still be all
//! pause. So it counts only beside more loss than a bad cable gives, or random loss would shut a busy host's window.

use std::time::Duration;

use super::{Feedback, Instant, Lane};
use crate::tuning::spill::{HEAVY_PACKETS, HEAVY_SHARE};

#[derive(Debug, Default)]
pub(super) struct Spill {
    /// The shortest sample of the half round trip that began at `half_began`, and of the one before.
    shortest: [Duration; 2],
    half_began: Instant,
    /// When a loss was first found in this round trip, and the bytes found lost since.
    first_loss: Instant,
    lost: f64,
}

impl Spill {
    /// The delay at which `feedback`'s losses came, if they are heavy.
    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback, window: f64) -> Option<Duration> {
        for sample in feedback.samples.iter().filter(|sample| sample.data) {
            if lane.now - self.half_began >= lane.smoothed_rtt / 2 {
                (self.shortest, self.half_began) = ([sample.rtt, self.shortest[0]], lane.now);
            }
            self.shortest[0] = self.shortest[0].min(sample.rtt);
        }
        if feedback.losses.iter().map(|loss| loss.sent).max()? >= self.first_loss {
            (self.first_loss, self.lost) = (lane.now, 0.0);
        }
        self.lost += feedback.losses.iter().map(|loss| loss.bytes as f64).sum::<f64>();
        let heavy = (HEAVY_PACKETS * lane.packet as f64).max(HEAVY_SHARE * window);
        (self.lost >= heavy).then(|| self.shortest[0].min(self.shortest[1]))
    }
}
