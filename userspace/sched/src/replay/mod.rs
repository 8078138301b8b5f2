//! Replays a trace under each scheduler.
//!
//! Jobs hold their GPUs for as long as the trace says, under every scheduler; what differs is how many iterations they
//! get done. While the same jobs run, their speeds are those of one simulated window.

mod cassini;
mod schedulers;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use self::schedulers::Scheduler;
pub(crate) use self::schedulers::hashed;
use crate::demand::Demand;
use crate::model::{self, PlanError};
use crate::trace::{Origin, Stretch, Trace};

#[derive(Clone, Debug)]
pub struct ReplayOptions {
    pub schedulers: Vec<Scheduler>,
    /// The levels that Crux has. The others are not held to any number.
    pub levels: usize,
    /// If the running jobs change more often than this, so many evenly spaced moments stand for the trace.
    pub moments: usize,
    /// Decides the hashes and the phases.
    pub seed: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Replay {
    pub trace: Origin,
    /// The time for which some job runs.
    pub seconds: f64,
    /// Stretches of it in which the same jobs run.
    pub stretches: usize,
    /// Moments simulated: one for each stretch, or fewer.
    pub moments: usize,
    /// Jobs that run at one of those moments.
    pub jobs_seen: usize,
    /// The utilisation if each job had the network to itself. No scheduler can pass it.
    pub utilisation_alone: f64,
    pub schedulers: Vec<Score>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Score {
    pub scheduler: &'static str,
    /// The share of the GPU time held by jobs that is spent computing.
    pub utilisation: f64,
    /// The largest of the jobs' mean iteration times, each over what it is with the network to itself.
    pub worst_slowdown: f64,
    pub worst_job: String,
}

/// Sums over the moments, each weighted by the time that it stands for.
#[derive(Clone)]
struct Totals {
    busy_gpu_seconds: f64,
    /// For each job, the time in which it would have done its iterations alone.
    progress: Vec<f64>,
}

impl Trace {
    /// Calls `done` with the number of moments simulated so far, and of all.
    pub fn replay(&self, options: &ReplayOptions, mut done: impl FnMut(usize, usize)) -> Result<Replay, PlanError> {
        let (fabric, stretches) = (self.topology.fabric(), self.stretches());
        model::check(&fabric, &[], options.levels)?;
        let moments = moments(&stretches, options.moments.max(1));
        let mut alone = Totals { busy_gpu_seconds: 0.0, progress: vec![0.0; self.jobs.len()] };
        let (mut totals, mut gpu_seconds) = (vec![alone.clone(); options.schedulers.len()], 0.0);
        for (number, &(time, seconds)) in moments.iter().enumerate() {
            let moment = self.moment(time)?;
            let sprayed = Demand::all_sprayed(&fabric, &moment.jobs);
            let add = |totals: &mut Totals, periods: Vec<f64>| {
                for ((demand, &id), period) in sprayed.iter().zip(&moment.ids).zip(periods) {
                    totals.busy_gpu_seconds += seconds * demand.busy_gpus(period);
                    totals.progress[id] += seconds * demand.period() / period;
                }
            };
            add(&mut alone, sprayed.iter().map(Demand::period).collect());
            gpu_seconds += seconds * sprayed.iter().map(|demand| demand.gpus).sum::<f64>();
            for (scheduler, totals) in options.schedulers.iter().zip(&mut totals) {
                add(totals, scheduler.periods(&fabric, &moment, options, number as u64)?);
            }
            done(number + 1, moments.len());
        }
        let seen: Vec<_> = (0..self.jobs.len()).filter(|&id| alone.progress[id] > 0.0).collect();
        let score = |(scheduler, totals): (&Scheduler, Totals)| {
            let slowdowns = seen.iter().rev().map(|&id| (alone.progress[id] / totals.progress[id], id));
            let (worst_slowdown, worst) = slowdowns.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((1.0, 0));
            Score {
                scheduler: scheduler.name(),
                utilisation: totals.busy_gpu_seconds / gpu_seconds,
                worst_slowdown,
                worst_job: self.jobs[worst].name.clone(),
            }
        };
        Ok(Replay {
            trace: self.origin(),
            seconds: stretches.iter().map(|stretch| stretch.seconds).sum(),
            stretches: stretches.len(),
            moments: moments.len(),
            jobs_seen: seen.len(),
            utilisation_alone: alone.busy_gpu_seconds / gpu_seconds,
            schedulers: options.schedulers.iter().zip(totals).map(score).collect(),
        })
    }
}

/// Each moment's time, and the seconds that it stands for.
fn moments(stretches: &[Stretch], limit: usize) -> Vec<(f64, f64)> {
    let all = stretches.iter().map(|stretch| (stretch.start, stretch.seconds));
    if stretches.len() <= limit {
        return all.collect();
    }
    let step = all.clone().map(|(_, seconds)| seconds).sum::<f64>() / limit as f64;
    let (mut passed, mut moments) = (0.0, Vec::new());
    for (start, seconds) in all {
        passed += seconds;
        while (moments.len() as f64 + 0.5) * step < passed {
            moments.push((start, step));
        }
    }
    moments
}
