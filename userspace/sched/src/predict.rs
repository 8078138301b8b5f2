//! What a plan gains, by simulation.

use crate::crux::Plan;
use crate::demand::Demand;
use crate::fluid::{self, Service, Simulator};
use crate::model::{Fabric, Job};

/// Runs from different phases that one outcome averages. Jobs of like periods keep the phase that they start in.
const RUNS: u64 = 4;

/// How jobs fare together.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The share of the jobs' GPU time that is spent computing.
    pub utilisation: f64,
    /// Each job's seconds an iteration.
    pub periods: Vec<f64>,
}

impl Outcome {
    pub(crate) fn new(demands: &[Demand], periods: Vec<f64>) -> Self {
        let busy: f64 = demands.iter().zip(&periods).map(|(demand, &period)| demand.busy_gpus(period)).sum();
        let gpus: f64 = demands.iter().map(|demand| demand.gpus).sum();
        Self { utilisation: if gpus > 0.0 { busy / gpus } else { 0.0 }, periods }
    }

    pub(crate) fn simulate(demands: &[Demand], ranks: &[usize]) -> Self {
        let simulator = Simulator::new(demands);
        let mut frequencies = vec![0.0; demands.len()];
        for seed in 0..RUNS {
            let periods = simulator.periods(Service::Ranked(ranks), &fluid::random_phases(demands.len(), seed));
            frequencies.iter_mut().zip(periods).for_each(|(sum, period)| *sum += 1.0 / period);
        }
        Self::new(demands, frequencies.iter().map(|sum| RUNS as f64 / sum).collect())
    }
}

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
