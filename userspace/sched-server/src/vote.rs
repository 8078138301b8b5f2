//! Keeps only the part of a plan that does not hang on the exact figures.
//!
//! The correction k comes from simulating exact periods, and for jobs in step it leaps with the last millisecond. Real
//! iterations jitter, and a class costs its job something. So the jobs are planned again with their figures a little
//! off, and a job gets a class only if most of those plans agree on it.

use braid_sched::{Decision, Fabric, Flow, Job, Options, PlanError};
use braid_sched_client::message::Priority;

use crate::levels::{CLASSES, class_of};
use crate::tuning::vote::{JITTER, JOBS_MAX, TO_GET, TO_KEEP, TRIALS};

/// A job's part of the plan. Its correction and priority are the medians of the trials.
pub struct Outcome {
    pub decision: Decision,
    pub class: Option<Priority>,
    /// It has rivals, and no order among them is clearly better.
    pub is_tied: bool,
}

/// `held` has each job's present class.
pub fn confirm(
    fabric: &Fabric,
    jobs: &[Job],
    decisions: Vec<Decision>,
    held: &[Option<Priority>],
) -> Result<Vec<Outcome>, PlanError> {
    let plain = |decision: Decision| Outcome { class: decision.level.map(class_of), decision, is_tied: false };
    let mut outcomes: Vec<Outcome> = decisions.into_iter().map(plain).collect();
    if jobs.len() > JOBS_MAX || outcomes.iter().all(|outcome| outcome.class.is_none()) {
        return Ok(outcomes);
    }
    let trial = |number: usize| {
        let (mut rng, sign) = (fastrand::Rng::with_seed(number as u64 / 2), [1.0, -1.0][number % 2]);
        let vary = |(job, outcome): (&Job, &Outcome)| Job {
            compute: job.compute * (1.0 + sign * JITTER * (2.0 * rng.f64() - 1.0)),
            flows: job.flows.iter().zip(&outcome.decision.paths).map(on_chosen_paths).collect(),
            ..*job
        };
        braid_sched::plan(fabric, &jobs.iter().zip(&outcomes).map(vary).collect::<Vec<_>>(), &Options::default())
    };
    let trials = (0..TRIALS).map(trial).collect::<Result<Vec<_>, _>>()?;
    for (job, outcome) in outcomes.iter_mut().enumerate().filter(|(_, outcome)| outcome.class.is_some()) {
        let votes = |wanted| trials.iter().filter(|plan| plan.jobs[job].level.map(class_of) == Some(wanted)).count();
        let wins = |&class: &Priority| votes(class) >= if held[job] == Some(class) { TO_KEEP } else { TO_GET };
        outcome.class = CLASSES.into_iter().find(wins);
        outcome.is_tied = outcome.class.is_none();
        let mut corrections: Vec<f64> = trials.iter().map(|plan| plan.jobs[job].correction).collect();
        corrections.sort_by(f64::total_cmp);
        outcome.decision.correction = corrections[TRIALS / 2];
        outcome.decision.priority = outcome.decision.correction * outcome.decision.intensity;
    }
    // Beside jobs that have a class, those that are tied go in the middle.
    if outcomes.iter().any(|outcome| outcome.class.is_some_and(|class| class != Priority::Normal)) {
        outcomes.iter_mut().filter(|outcome| outcome.is_tied).for_each(|tied| tied.class = Some(Priority::Normal));
    }
    Ok(outcomes)
}

fn on_chosen_paths((flow, chosen): (&Flow, &Vec<usize>)) -> Flow {
    Flow { bytes: flow.bytes, paths: chosen.iter().map(|&path| flow.paths[path].clone()).collect() }
}
