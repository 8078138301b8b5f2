//! Loss that sending less does not cure: a bad cable's, or that of a queue which BBR keeps overflowing.
//!
//! A lane's own overflow ends once its window is what got through. If loss goes on well below that, further cuts would only
//! starve the lane.

use super::measures::Tally;
use crate::policy::Lane;
use crate::tuning::long_haul::{BACKGROUND_KEPT, BACKGROUND_MARGIN, BACKGROUND_MAX, CURED_BELOW, HEAVY_LOSS};

#[derive(Debug, Default)]
pub(super) struct Background {
    /// Of the bytes sent.
    pub share: f64,
    /// The part of the window that got through when the present run of lossy rounds began.
    through: Option<f64>,
}

impl Background {
    /// The share of loss that calls for no cut, where `tolerance` would without any background.
    fn tolerated(&self, tolerance: f64) -> f64 {
        tolerance.max(BACKGROUND_MARGIN * self.share)
    }

    pub fn is_heavy(&self, tally: Tally, lane: &Lane) -> bool {
        tally.exceeds(self.tolerated(HEAVY_LOSS), lane)
    }

    /// Takes the end of a round at `window`, and says whether its loss calls for a cut.
    pub fn is_exceeded(&mut self, tally: Tally, tolerance: f64, window: f64, lane: &Lane) -> bool {
        self.share *= BACKGROUND_KEPT;
        if !tally.exceeds(self.tolerated(tolerance), lane) {
            self.through = self.through.filter(|_| tally.share() > self.share.max(tolerance));
            return false;
        }
        if window < CURED_BELOW * *self.through.get_or_insert(window * (1.0 - tally.share())) {
            (self.share, self.through) = (tally.share().min(BACKGROUND_MAX), None);
        }
        tally.exceeds(self.tolerated(tolerance), lane)
    }
}
