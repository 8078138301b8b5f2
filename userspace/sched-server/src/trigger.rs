//! When to plan again, and from which figures.
//!
//! A plan changes the times that the jobs measure. So that it cannot feed on itself, a plan rests on figures that
//! contention leaves alone, and a job's figures are held until they have moved far, and stayed there.

use std::collections::BTreeMap;
use std::time::Instant;

use super::job::{Job, Load, Visibility};
use crate::tuning::trigger::{CAUSES_MAX, DRIFT, DRIFT_SETTLING, SAME_SECONDS, SETTLING};

/// Bytes a second. Nobody tells the scheduler, so each is the most that any job has been seen to get.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Speeds {
    pub host: f64,
    pub switch: f64,
}

/// What a plan is made from.
#[derive(Clone, Debug)]
pub struct PlanInput {
    pub cause: String,
    pub jobs: Vec<Job>,
    pub speeds: Speeds,
}

#[derive(Default)]
pub struct Trigger {
    /// What the present plan was made from.
    held: BTreeMap<String, Job>,
    held_speeds: Speeds,
    speeds: Speeds,
    changed_since: Option<Instant>,
    /// Since when the figures of a job, or with no name the speeds, have been off.
    drifting: BTreeMap<Option<String>, Instant>,
}

impl Trigger {
    /// What to plan from, if the jobs call for a new plan.
    pub fn review(&mut self, jobs: &[Job], now: Instant) -> Option<PlanInput> {
        self.measure_speeds(jobs);
        let present: BTreeMap<&str, &Job> = jobs.iter().map(|job| (job.name.as_str(), job)).collect();
        let gone = self.held.keys().filter(|name| !present.contains_key(name.as_str()));
        let mut causes: Vec<String> = gone.map(|name| format!("{name} left")).collect();
        let (mut fresh, mut drifts) = (Vec::new(), Vec::new());
        for job in jobs {
            let held = self.held.get(&job.name);
            if let Some(change) = held.map_or(Some("came"), |held| change(held, job)) {
                causes.push(format!("{} {change}", job.name));
                fresh.push(job);
            } else if let Some(figure) = held.and_then(|held| drift(held, job)) {
                drifts.push((Some(job), format!("the {figure} of {} changed", job.name)));
            }
        }
        let (held, seen) = (self.held_speeds, self.speeds);
        if !jobs.is_empty() && (differs(held.host, seen.host) || differs(held.switch, seen.switch)) {
            drifts.push((None, "the links are faster than they seemed".into()));
        }
        self.changed_since = self.changed_since.or(Some(now)).filter(|_| !causes.is_empty());
        let mut is_due = self.changed_since.is_some_and(|since| now >= since + SETTLING);
        let was_drifting = std::mem::take(&mut self.drifting);
        for (job, cause) in drifts {
            let name = job.map(|job| job.name.clone());
            let since = was_drifting.get(&name).copied().unwrap_or(now);
            if now >= since + DRIFT_SETTLING {
                is_due = true;
                causes.push(cause);
                fresh.extend(job);
            } else {
                self.drifting.insert(name, since);
            }
        }
        if !is_due {
            return None;
        }
        self.held.retain(|name, _| present.contains_key(name.as_str()));
        self.held.extend(fresh.into_iter().map(|job| (job.name.clone(), job.clone())));
        (self.held_speeds, self.changed_since) = (self.speeds, None);
        Some(PlanInput { cause: summary(&causes), jobs: self.held.values().cloned().collect(), speeds: self.speeds })
    }

    /// A job that keeps to some of its routes seems slower than its links are, never faster.
    fn measure_speeds(&mut self, jobs: &[Job]) {
        if jobs.is_empty() {
            self.speeds = Speeds::default();
        }
        for (job, load) in jobs.iter().filter_map(|job| Some((job, job.load?))) {
            self.speeds.host = self.speeds.host.max(job.host_bytes() / load.quickest);
            if job.visibility() == Visibility::Seen {
                self.speeds.switch = self.speeds.switch.max(job.switch_bytes() / load.quickest);
            }
        }
    }
}

fn change(held: &Job, now: &Job) -> Option<&'static str> {
    let routes = |job: &'_ Job| {
        let traced = job.flows.iter().filter(|flow| flow.routes.is_some());
        traced.map(|flow| (flow.sender, flow.receiver, flow.routes.clone())).collect::<Vec<_>>()
    };
    if held.is_background != now.is_background {
        Some("changed its class")
    } else if held.load.is_some() != now.load.is_some() {
        Some(if now.load.is_some() { "was measured" } else { "fell idle" })
    } else if (held.gpus, held.endpoints.len()) != (now.gpus, now.endpoints.len()) {
        Some("changed its size")
    } else if held.visibility() != now.visibility()
        || (now.visibility() == Visibility::Seen && routes(held) != routes(now))
    {
        Some("traced its routes")
    } else {
        None
    }
}

fn drift(held: &Job, now: &Job) -> Option<&'static str> {
    let (Load { compute: before, .. }, Load { compute: after, .. }) = held.load.zip(now.load)?;
    if differs(before, after) && (before - after).abs() > SAME_SECONDS {
        Some("computation")
    } else {
        differs(held.bytes(), now.bytes()).then_some("traffic")
    }
}

fn differs(a: f64, b: f64) -> bool {
    a.max(b) > DRIFT * a.min(b)
}

fn summary(causes: &[String]) -> String {
    match causes.split_at_checked(CAUSES_MAX) {
        Some((named, rest)) if !rest.is_empty() => format!("{}, and {} more", named.join(", "), rest.len()),
        _ => causes.join(", "),
    }
}
