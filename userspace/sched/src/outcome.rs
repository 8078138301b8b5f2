//! What a set of jobs achieves under one ranking.

use crate::demand::Demand;
use crate::fluid;
use crate::fluid::Service;
use crate::fluid::Simulator;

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

/// Runs from different phases that one outcome averages. Jobs of like periods keep the phase that they start in.
const RUNS: u64 = 4;
