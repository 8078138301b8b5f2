//! The live scheduler. It keeps nothing that the jobs do not tell it again after a restart.
//!
//! Reports go into the [`Members`], which makes jobs of them. The [`Trigger`] says when those call for a new plan, and
//! `decide` makes one, on a thread of its own so that heartbeats go on.

mod decide;
mod job;
mod levels;
mod members;
mod sessions;
pub mod status;
#[cfg(test)]
mod tests;
mod trigger;
mod tuning;
mod vote;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use self::decide::Decisions;
use self::job::Job;
pub use self::levels::{CLASSES, class_of};
use self::members::Members;
pub use self::sessions::{Event, Sessions};
use self::trigger::Trigger;

/// How often the loop looks for a finished plan or a signal.
const TICK: Duration = Duration::from_millis(50);
/// How often the jobs are gone over: twice in each of their reports.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// A review is followed by this many times its length, so that in a large cluster reviews take a fifth of the time.
const REVIEW_REST: u32 = 4;

/// Schedules the jobs that join until `stop` is set. With `classes_only`, every job stays on all its paths.
pub fn serve(sessions: Sessions, classes_only: bool, stop: &AtomicBool) -> Result<()> {
    let mut server = Server {
        sessions,
        classes_only,
        members: Members::default(),
        trigger: Trigger::default(),
        jobs: Vec::new(),
        decisions: Decisions::default(),
        planning: None,
        review_at: Instant::now(),
    };
    while !stop.load(Ordering::Relaxed) {
        server.step()?;
    }

    Ok(())
}

struct Server {
    sessions: Sessions,
    classes_only: bool,
    members: Members,
    trigger: Trigger,
    /// As of the last review.
    jobs: Vec<Job>,
    decisions: Decisions,
    planning: Option<JoinHandle<Decisions>>,
    review_at: Instant,
}

impl Server {
    fn step(&mut self) -> Result<()> {
        for (client, event) in self.sessions.wait(TICK).context("cannot wait for the jobs")? {
            match event {
                Event::Asked => self.sessions.answer(client, status::describe(&self.jobs, &self.decisions)),
                event => self.members.note(client, event),
            }
        }
        let now = Instant::now();
        if let Some(planning) = self.planning.take_if(|planning| planning.is_finished()) {
            let decisions = planning.join().map_err(|_| anyhow!("the planner failed"))?;
            decisions.log(&self.decisions);
            (self.decisions, self.review_at) = (decisions, now);
        }
        if now >= self.review_at {
            self.review(now)?;
            self.review_at = Instant::now() + REVIEW_INTERVAL.max(REVIEW_REST * now.elapsed());
        }
        Ok(())
    }

    fn review(&mut self, now: Instant) -> Result<()> {
        self.jobs = self.members.jobs();
        if self.planning.is_none()
            && let Some(input) = self.trigger.review(&self.jobs, now)
        {
            let (before, classes_only) = (self.decisions.clone(), self.classes_only);
            let planning = thread::Builder::new().spawn(move || decide::decide(input, &before, classes_only));
            self.planning = Some(planning.context("cannot start a thread")?);
        }
        for job in &self.jobs {
            // A job that no plan has seen keeps what orders it has, which may be those from before a restart.
            let Some(job_plan) = self.decisions.plans.get(&job.name) else { continue };
            for (client, orders) in self.members.new_orders(job, job_plan) {
                self.sessions.order(client, orders);
            }
        }
        Ok(())
    }
}
