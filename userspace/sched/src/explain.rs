//! The plan for one moment of a trace, with the reason for each decision.

use std::cmp::Ordering;

use serde::Serialize;

use crate::crux::{self, Options, Plan, Routing};
use crate::demand::{self, Demand};
use crate::fluid::{GROUP_MAX, Simulator};
use crate::model::PlanError;
use crate::outcome::Outcome;
use crate::replay;
use crate::sharing::{self, Rivals, SharedLink};
use crate::trace::{Moment, Origin, Trace};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PlanReport {
    pub trace: Origin,
    /// The moment, from the start of the trace.
    pub at_seconds: f64,
    /// The job that corrections are relative to.
    pub reference: Option<String>,
    /// Simulated. `None` if too many jobs contend; a note says so.
    pub utilisation: Option<Utilisations>,
    /// The plan's utilisation over that of the same routing without it, less 1.
    pub gain: Option<f64>,
    pub jobs: Vec<JobPlan>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Utilisations {
    pub ecmp: f64,
    pub spray: f64,
    pub planned: f64,
    /// If each job had the network to itself.
    pub alone: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct JobPlan {
    pub name: String,
    pub gpus: u32,
    /// The model that its computation or traffic is assumed from.
    pub assumed: Option<&'static str>,
    pub compute_seconds: f64,
    pub link_seconds: f64,
    pub intensity: f64,
    pub correction: f64,
    pub priority: f64,
    pub level: Option<usize>,
    /// Left for the caller, which knows what serves each level.
    pub class: Option<String>,
    /// Its iteration over what that takes with the network to itself, without the plan and with it.
    pub slowdown_before: Option<f64>,
    pub slowdown: Option<f64>,
    pub level_reason: String,
    pub path_reason: String,
    pub flows: Vec<FlowPlan>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FlowPlan {
    pub from_host: usize,
    pub from_nic: usize,
    pub to_host: usize,
    pub to_nic: usize,
    pub bytes: f64,
    /// `pcie`, `leaf`, `spines` or `cores`.
    pub via: &'static str,
    /// The spines or cores that it is to use.
    pub paths: Vec<usize>,
    /// How many it could use.
    pub candidates: usize,
}

impl Trace {
    /// Plans the jobs that run `at` seconds into the trace, or else when the most GPUs are in use.
    pub fn plan(&self, at: Option<f64>, options: &Options) -> Result<PlanReport, PlanError> {
        let busiest = || self.stretches().iter().rev().max_by_key(|it| it.gpus).map_or(0.0, |it| it.start);
        let (at_seconds, fabric) = (at.unwrap_or_else(busiest), self.topology.fabric());
        let moment = self.moment(at_seconds)?;
        let plan = crux::plan(&fabric, &moment.jobs, options)?;
        let planned = plan.demands(&fabric, &moment.jobs);
        let sprayed = Demand::all_sprayed(&fabric, &moment.jobs);
        let hashed = Demand::of_all(&fabric, &moment.jobs, &replay::hashed(&moment, options.seed));
        let mut jobs = Explainer::new(self, &moment, &plan, &planned, &sprayed, options.routing).jobs();
        let (mut trace, mut utilisation, mut gain) = (self.origin(), None, None);

        let groups = [&hashed, &sprayed, &planned].map(|demands| Simulator::new(demands).largest_group());
        let contending = groups.into_iter().max().unwrap_or(0);
        if contending > GROUP_MAX {
            trace.notes.push(format!(
                "no prediction: {contending} jobs contend with each other, and the limit is {GROUP_MAX}"
            ));
        } else {
            let [ecmp, spray] = [&hashed, &sprayed].map(|demands| Outcome::simulate(demands, &vec![0; jobs.len()]));
            let after = Outcome::simulate(&planned, &plan.ranks());
            let alone = Outcome::new(&sprayed, sprayed.iter().map(Demand::period).collect());
            let before = if options.routing == Routing::Spray { &spray } else { &ecmp };
            for (index, job) in jobs.iter_mut().enumerate() {
                job.slowdown_before = Some(before.periods[index] / alone.periods[index]);
                job.slowdown = Some(after.periods[index] / alone.periods[index]);
            }
            gain = Some(after.utilisation / before.utilisation - 1.0);
            let [ecmp, spray, planned, alone] = [ecmp, spray, after, alone].map(|outcome| outcome.utilisation);
            utilisation = Some(Utilisations { ecmp, spray, planned, alone });
        }
        let reference = plan.reference.map(|job| jobs[job].name.clone());
        Ok(PlanReport { trace, at_seconds, reference, utilisation, gain, jobs })
    }
}

struct Explainer<'a> {
    trace: &'a Trace,
    moment: &'a Moment,
    plan: &'a Plan,
    routing: Routing,
    contended: Vec<SharedLink>,
    contenders: Rivals,
    /// For each job, its turn at choosing paths.
    turns: Vec<usize>,
}

impl<'a> Explainer<'a> {
    fn new(
        trace: &'a Trace,
        moment: &'a Moment,
        plan: &'a Plan,
        planned: &[Demand],
        sprayed: &[Demand],
        routing: Routing,
    ) -> Self {
        let contended = sharing::contended_links(planned);
        let contenders = Rivals::new(planned.len(), &contended);
        Self {
            trace,
            moment,
            plan,
            routing,
            contended,
            contenders,
            turns: demand::ranks(&crux::paths::by_intensity(sprayed)),
        }
    }

    fn jobs(&self) -> Vec<JobPlan> {
        // For each job, the link of its own that is asked for most, and by how much.
        let mut hottest = vec![None; self.plan.jobs.len()];
        for link in &self.contended {
            for &(job, _) in &link.users {
                hottest[job] = hottest[job].filter(|&(_, asked)| asked >= link.asked()).or(Some((link, link.asked())));
            }
        }
        hottest.iter().enumerate().map(|(job, hottest)| self.job(job, hottest.map(|(link, _)| link))).collect()
    }

    fn name(&self, job: usize) -> &str {
        &self.trace.jobs[self.moment.ids[job]].name
    }

    fn job(&self, job: usize, hottest: Option<&SharedLink>) -> JobPlan {
        let decision = &self.plan.jobs[job];
        let flows = self.moment.hops[job].iter().zip(&decision.paths).map(|(hop, paths)| FlowPlan {
            from_host: hop.from.host,
            from_nic: hop.from.nic,
            to_host: hop.to.host,
            to_nic: hop.to.nic,
            bytes: hop.bytes,
            via: hop.via.name(),
            paths: paths.clone(),
            candidates: hop.path_count(&self.trace.topology),
        });
        JobPlan {
            name: self.name(job).into(),
            gpus: self.moment.jobs[job].gpus,
            assumed: self.trace.jobs[self.moment.ids[job]].assumed,
            compute_seconds: self.moment.jobs[job].compute,
            link_seconds: decision.link_time,
            intensity: decision.intensity,
            correction: decision.correction,
            priority: decision.priority,
            level: decision.level,
            class: None,
            slowdown_before: None,
            slowdown: None,
            level_reason: self.level_reason(job, hottest),
            path_reason: self.path_reason(job),
            flows: flows.collect(),
        }
    }

    fn level_reason(&self, job: usize, hottest: Option<&SharedLink>) -> String {
        let (decisions, topology) = (&self.plan.jobs, &self.trace.topology);
        let Some(link) = hottest else {
            return match decisions[job].rivals {
                0 if self.moment.hops[job].is_empty() => "sends nothing over PCIe or the network",
                0 => "shares no link",
                _ => "shares only links with room for all their jobs, so its level matters only if one is slower than described",
            }
            .into();
        };
        let pcie = if topology.is_pcie(link.link) { " (PCIe: modelled, not enforced)" } else { "" };
        let mut reason =
            format!("{}{pcie} is asked for {:.1} times its rate", topology.describe(link.link), link.asked());
        for (order, relation, cause) in [
            (Ordering::Less, "yields to", "of higher priority"),
            (Ordering::Equal, "shares a level with", "as the levels are too few"),
            (Ordering::Greater, "goes before", "of lower priority"),
        ] {
            let stands_so = |&rival: &usize| decisions[rival].level.cmp(&decisions[job].level) == order;
            let rivals: Vec<_> = self.contenders.of(job).filter(stands_so).collect();
            if let Some(&top) = rivals.iter().max_by(|&&a, &&b| decisions[a].priority.total_cmp(&decisions[b].priority))
            {
                let others = if rivals.len() > 1 { format!(" and {} more", rivals.len() - 1) } else { String::new() };
                reason += &format!("; {relation} {}{others}, {cause}", self.name(top));
            }
        }
        reason
    }

    fn path_reason(&self, job: usize) -> String {
        if self.moment.jobs[job].flows.iter().all(|flow| flow.paths.len() == 1) {
            "has no choice of path".into()
        } else if self.routing == Routing::SinglePath {
            format!("takes the least loaded paths, as number {} by intensity", self.turns[job] + 1)
        } else if self.plan.jobs[job].restricted {
            "keeps off the paths that others load most, which pays in simulation".into()
        } else {
            "sprays over all its paths: no smaller set was found to pay".into()
        }
    }
}
