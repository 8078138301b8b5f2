//! The sender's half of receiver-driven credit, after EQDS (Olteanu et al., NSDI 2022).
//!
//! The receiver's half is in `connection/grants.rs`, and runs whatever that endpoint's own policy is.

use super::Controller;
use super::{Lane, Permit, window};
use crate::connection::UNSCHEDULED;

#[derive(Debug)]
pub(super) struct Eqds {
    granted: u64,
}

impl Default for Eqds {
    fn default() -> Self {
        Self { granted: UNSCHEDULED }
    }
}

impl Controller for Eqds {
    fn permit(&mut self, lane: &Lane) -> Permit {
        match self.granted.saturating_sub(lane.sent) {
            0 => Permit::Blocked,
            credit => Permit::Send(window::chunk(credit.saturating_add(lane.in_flight) as f64, lane).min(credit)),
        }
    }

    fn on_credit(&mut self, granted: u64) {
        self.granted = self.granted.max(granted);
    }

    fn wants_credit(&self) -> bool {
        true
    }
}
