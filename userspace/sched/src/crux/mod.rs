//! Crux's three steps: paths, priorities, and their compression to a few levels.

mod compress;
pub(crate) mod paths;
mod priority;
#[cfg(test)]
mod tests;

use crate::demand::Demand;
use crate::fluid::{GROUP_MAX, Simulator};
use crate::model::{self, Choice, Fabric, Job, PlanError};
use crate::outcome::Outcome;
use crate::sharing::{self, Rivals, SharedLink};

/// Fewer paths must gain this share of the narrowed jobs' GPUs in simulation. Less is within the effect of the phases,
/// and not worth the paths that a job then lacks when one fails.
const NARROWING_GAIN_MIN: f64 = 0.02;

/// How a flow uses its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Over a set of them, as braid does.
    Spray,
    /// One of them, as in the paper.
    SinglePath,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// The priority levels that the fabric has.
    pub levels: usize,
    pub routing: Routing,
    /// Decides which orders compression samples.
    pub seed: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { levels: 3, routing: Routing::Spray, seed: 1 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// In the order of the jobs.
    pub jobs: Vec<Decision>,
    /// The job with the most traffic among those that share a link. Corrections are relative to it.
    pub reference: Option<usize>,
}

/// What one job is to do, and the figures that decided it.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    /// Seconds that an iteration's traffic needs on its busiest link.
    pub link_time: f64,
    /// GPU-seconds of computation for each of those seconds; 0 without traffic.
    pub intensity: f64,
    /// The factor k, for the length of its iteration and its overlap.
    pub correction: f64,
    /// Their product.
    pub priority: f64,
    /// Level 0 is served first. `None` if it shares no link.
    pub level: Option<usize>,
    /// For each flow, ascending indices into its paths.
    pub paths: Vec<Vec<usize>>,
    /// Whether some flow has fewer than all its paths.
    pub restricted: bool,
    /// The jobs that it shares a link with.
    pub rivals: usize,
}

impl Plan {
    pub(crate) fn demands(&self, fabric: &Fabric, jobs: &[Job]) -> Vec<Demand> {
        Demand::of_all(fabric, jobs, self.jobs.iter().map(|decision| &decision.paths))
    }

    pub(crate) fn ranks(&self) -> Vec<usize> {
        self.jobs.iter().map(|decision| decision.level.unwrap_or(0)).collect()
    }
}

/// Gives each job the paths and the level that keep the most GPUs busy.
pub fn plan(fabric: &Fabric, jobs: &[Job], options: &Options) -> Result<Plan, PlanError> {
    model::check(fabric, jobs, options.levels)?;
    let sprayed = Demand::all_sprayed(fabric, jobs);
    if options.routing == Routing::SinglePath {
        let choices = paths::least_loaded(fabric, jobs, &paths::by_intensity(&sprayed));
        return Ok(rank(jobs, &Demand::of_all(fabric, jobs, &choices), choices, options));
    }
    let wide = rank(jobs, &sprayed, jobs.iter().map(Job::all_paths).collect(), options);
    let can_simulate = |demands: &[Demand]| Simulator::new(demands).largest_group() <= GROUP_MAX;
    let Some(choices) = can_simulate(&sprayed).then(|| paths::narrowed(fabric, jobs, &sprayed)).flatten() else {
        return Ok(wide);
    };
    let demands = Demand::of_all(fabric, jobs, &choices);
    let narrow = rank(jobs, &demands, choices, options);
    let gpus = |job: &Job| f64::from(job.gpus);
    let at_stake: f64 = jobs.iter().zip(&narrow.jobs).filter(|(_, it)| it.restricted).map(|(job, _)| gpus(job)).sum();
    let busy = |demands: &[Demand], plan: &Plan| {
        Outcome::simulate(demands, &plan.ranks()).utilisation * jobs.iter().map(gpus).sum::<f64>()
    };
    let pays =
        can_simulate(&demands) && busy(&demands, &narrow) - busy(&sprayed, &wide) > NARROWING_GAIN_MIN * at_stake;
    Ok(if pays { narrow } else { wide })
}

/// The second and third steps, on paths that are chosen.
fn rank(jobs: &[Job], demands: &[Demand], choices: Vec<Choice>, options: &Options) -> Plan {
    let shared = sharing::shared_links(demands);
    let rivals = Rivals::new(jobs.len(), &shared);
    let bytes = |job: usize| jobs[job].flows.iter().map(|flow| flow.bytes).sum::<f64>();
    let sharers = (0..jobs.len()).rev().filter(|&job| rivals.count(job) > 0);
    let reference = sharers.max_by(|&a, &b| bytes(a).total_cmp(&bytes(b)));
    let correction = |job: usize| match reference {
        Some(reference) if reference != job && rivals.count(job) > 0 => {
            priority::correction(&demands[job], &demands[reference])
        }
        _ => 1.0,
    };
    let corrections: Vec<f64> = (0..jobs.len()).map(correction).collect();
    let priorities: Vec<f64> = demands.iter().zip(&corrections).map(|(demand, k)| k * demand.intensity()).collect();

    // The levels are spent on links that can fill. A job that shares only others gets a level all the same, because
    // the capacities may be guesses.
    let contended: Vec<_> = shared.iter().filter(|link| link.can_fill()).cloned().collect();
    let compress = |links: &[SharedLink]| compress::levels(demands, &priorities, links, options);
    let mut levels = compress(&contended);
    if (0..jobs.len()).any(|job| levels[job].is_none() && rivals.count(job) > 0) {
        levels.iter_mut().zip(compress(&shared)).for_each(|(level, other)| *level = level.or(other));
    }

    let decide = |(job, paths): (usize, Choice)| Decision {
        link_time: demands[job].link_time,
        intensity: demands[job].intensity(),
        correction: corrections[job],
        priority: priorities[job],
        level: levels[job],
        restricted: jobs[job].flows.iter().zip(&paths).any(|(flow, chosen)| chosen.len() < flow.paths.len()),
        paths,
        rivals: rivals.count(job),
    };
    Plan { jobs: choices.into_iter().enumerate().map(decide).collect(), reference }
}
