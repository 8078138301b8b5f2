//! The policy that joins a built-in congestion controller to a built-in path choice.

use super::backoff::Backoff;
use super::balance::Balancer;
use super::names::{self, Balancing, Congestion};
use super::scavenger::Scavenger;
use super::{Controller, Feedback, Lane, PathId, Paths, Permit, Policy};

/// A built-in congestion controller with a built-in path choice.
#[derive(Debug)]
pub struct Builtin {
    controller: Box<dyn Controller>,
    balancer: Balancer,
    backoff: Backoff,
    scavenger: Scavenger,
}

impl Builtin {
    /// The policy for one new lane.
    pub fn new(congestion: Congestion, balancing: Balancing) -> Self {
        Self {
            controller: names::controller(congestion),
            balancer: Balancer::new(balancing),
            backoff: Backoff::default(),
            scavenger: Scavenger::default(),
        }
    }
}

impl Default for Builtin {
    fn default() -> Self {
        Self::new(Congestion::default(), Balancing::default())
    }
}

impl Policy for Builtin {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        if let Some(resume) = self.backoff.paused_until(lane.now) {
            return Permit::At(resume);
        } else if self.controller.weighs_class() {
            return self.controller.permit(lane);
        }
        self.scavenger.permit(lane, || self.controller.permit(lane))
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.balancer.choose(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.balancer.on_ack(lane, feedback);
        self.backoff.on_ack(lane, feedback);
        self.scavenger.on_ack(lane, feedback);
        self.controller.on_ack(lane, feedback);
    }

    fn on_credit(&mut self, granted: u64) {
        self.controller.on_credit(granted);
    }

    fn wants_ecn(&self) -> bool {
        self.controller.wants_ecn()
    }

    fn wants_credit(&self) -> bool {
        self.controller.wants_credit()
    }
}
