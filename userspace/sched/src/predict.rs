//! What a plan gains, by simulation.

use crate::crux::Plan;
use crate::demand::Demand;
use crate::outcome::Outcome;

use crate::model::{Fabric, Job};

/// The same jobs without and with a plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// Every job sprays over all its paths, in one class.
    pub unscheduled: Outcome,
    pub planned: Outcome,
}

impl Prediction {
    /// The rise in utilisation: 0.1 is a tenth more computation.
    pub fn gain(&self) -> f64 {
        let before = self.unscheduled.utilisation;
        if before > 0.0 { self.planned.utilisation / before - 1.0 } else { 0.0 }
    }
}

/// Simulates the `plan` that [`plan`](crate::plan) made of this fabric and these jobs.
///
/// Its time grows with the square of the number of jobs that contend with each other.
///
/// # Panics
///
/// It may if the plan was made of other jobs or of another fabric.
pub fn predict(fabric: &Fabric, jobs: &[Job], plan: &Plan) -> Prediction {
    let sprayed = Demand::all_sprayed(fabric, jobs);
    Prediction {
        unscheduled: Outcome::simulate(&sprayed, &vec![0; jobs.len()]),
        planned: Outcome::simulate(&plan.demands(fabric, jobs), &plan.ranks()),
    }
}
