//! From measured jobs to the planner's model, and from its plan to each job's class, routes and reason.
//!
//! Jobs whose routes are seen are planned on the links that the probes found. If any job's are not, it might meet any
//! other, so a second plan puts them all on one link, and gives a class to each job that the first left without.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use braid_proto::Class;
use braid_sched::{Decision, Fabric, LinkId, Options, PlanError};
use braid_sched_client::message::{Name, Priority};

use super::job::{Hops, Job, Load, Visibility};
use super::trigger::{PlanInput, Speeds};
use super::vote::{self, Outcome};
use crate::levels::level_of;
use crate::tuning::decide::PREDICTED_FLOWS_MAX;
use braid_text::show::change;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPlan {
    /// Absent: the job's own.
    pub class: Option<Priority>,
    /// The routes of each sender and receiver that are not to use all of theirs.
    pub routes: BTreeMap<(Name, Name), Vec<Hops>>,
    /// Absent for a job that was not planned.
    pub score: Option<Score>,
    pub reason: String,
}

/// The figures by which the planner orders jobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    pub intensity: f64,
    pub correction: f64,
    pub priority: f64,
}

#[derive(Clone, Default)]
pub struct Decisions {
    /// Counts the plans since the scheduler started.
    pub number: u64,
    pub made_at: Option<Instant>,
    pub cause: String,
    pub speeds: Speeds,
    pub gain: Option<f64>,
    pub plans: BTreeMap<String, JobPlan>,
}

pub fn decide(PlanInput { cause, jobs, speeds }: PlanInput, before: &Decisions, classes_only: bool) -> Decisions {
    let unplanned = |job: &Job| {
        let reason = if job.is_background { "it stays in the background" } else { "it has no traffic to measure yet" };
        (job.name.clone(), JobPlan { reason: reason.into(), ..JobPlan::default() })
    };
    let mut plans: BTreeMap<String, JobPlan> = jobs.iter().map(unplanned).collect();
    let active: Vec<(&Job, Load)> = jobs.iter().filter_map(|job| Some((job, job.load?))).collect();
    let gain = judge(&active, speeds, before, classes_only, &mut plans).unwrap_or_else(|error| {
        tracing::error!("cannot plan: {error}");
        let reason = format!("there is no plan: {error}");
        plans.values_mut().for_each(|job_plan| *job_plan = JobPlan { reason: reason.clone(), ..JobPlan::default() });
        None
    });
    Decisions { number: before.number + 1, made_at: Some(Instant::now()), cause, speeds, gain, plans }
}

/// Returns the predicted gain, if one model holds all the jobs.
fn judge(
    active: &[(&Job, Load)],
    speeds: Speeds,
    before: &Decisions,
    classes_only: bool,
    plans: &mut BTreeMap<String, JobPlan>,
) -> Result<Option<f64>, PlanError> {
    let seen: Vec<_> =
        active.iter().copied().filter(|(job, _)| !classes_only && job.visibility() == Visibility::Seen).collect();
    let mut links = Links { speeds, ids: HashMap::new(), capacities: Vec::new() };
    let modelled: Vec<_> = seen.iter().map(|&(job, load)| links.model(job, load)).collect();
    let held =
        |jobs: &[(&Job, Load)]| -> Vec<_> { jobs.iter().map(|(job, _)| before.plans.get(&job.name)?.class).collect() };
    let (outcomes, gain) = plan(&Fabric { capacities: links.capacities }, &modelled, &held(&seen))?;
    for (&(job, load), outcome @ Outcome { decision, .. }) in seen.iter().zip(&outcomes) {
        let routes = chosen_routes(job, decision);
        let paths = match routes.len() {
            0 => "it sprays over all its routes".into(),
            count => format!("{count} of its {} flows keep to some of their routes", job.flows.len()),
        };
        let rivals = match decision.rivals {
            0 => "it shares no link".into(),
            1 => "it shares links with 1 job".into(),
            count => format!("it shares links with {count} jobs"),
        };
        let job_plan = job_plan(job, load, outcome, &format!("{rivals}, and {paths}"));
        plans.insert(job.name.clone(), JobPlan { routes, ..job_plan });
    }
    if seen.len() == active.len() {
        return Ok(gain);
    }
    let model = |(job, load): &(&Job, Load)| {
        braid_sched::Job::on_one_link(job.gpus, load.compute, load.overlap, job.host_bytes() / capacity(speeds.host))
    };
    let (outcomes, gain) = plan(&Fabric::one_link(), &active.iter().map(model).collect::<Vec<_>>(), &held(active))?;
    for (&(job, load), outcome) in active.iter().zip(&outcomes) {
        let why = match job.visibility() {
            _ if classes_only => "scheduled by class alone, as asked",
            Visibility::Hidden => "its hops are hidden, so it is scheduled by class alone",
            Visibility::Untraced => "too few of its routes are traced, so it is scheduled by class alone",
            Visibility::Seen if plans[&job.name].class.is_some() => continue,
            Visibility::Seen => "it may share links with a job whose routes are not known",
        };
        let routes = plans.remove(&job.name).unwrap_or_default().routes;
        plans.insert(job.name.clone(), JobPlan { routes, ..job_plan(job, load, outcome, why) });
    }
    Ok(gain.filter(|_| seen.is_empty()))
}

fn plan(
    fabric: &Fabric,
    jobs: &[braid_sched::Job],
    held: &[Option<Priority>],
) -> Result<(Vec<Outcome>, Option<f64>), PlanError> {
    let mut plan = braid_sched::plan(fabric, jobs, &Options::default())?;
    let outcomes = vote::confirm(fabric, jobs, plan.jobs.clone(), held)?;
    for (decision, outcome) in plan.jobs.iter_mut().zip(&outcomes) {
        decision.level = Some(level_of(outcome.class.unwrap_or(Priority::Normal)));
    }
    let is_small = jobs.iter().map(|job| job.flows.len()).sum::<usize>() <= PREDICTED_FLOWS_MAX;
    let gain = (jobs.len() > 1 && is_small).then(|| braid_sched::predict(fabric, jobs, &plan).gain());
    Ok((outcomes, gain.filter(|gain| gain.is_finite())))
}

fn job_plan(job: &Job, load: Load, &Outcome { ref decision, class, is_tied }: &Outcome, why: &str) -> JobPlan {
    let tie = if is_tied { "no order is clearly better, " } else { "" };
    let Decision { intensity, correction, priority, link_time, .. } = *decision;
    let reason = format!(
        "priority {priority:.3} = k {correction:.2} x intensity {intensity:.3} ({} GPUs x {:.3} s {} / {link_time:.3} s \
         on its busiest link); {tie}{why}",
        job.gpus,
        load.compute,
        if load.is_hinted { "of computation" } else { "idle" },
    );
    JobPlan { class, routes: BTreeMap::new(), score: Some(Score { intensity, correction, priority }), reason }
}

fn chosen_routes(job: &Job, decision: &Decision) -> BTreeMap<(Name, Name), Vec<Hops>> {
    let restricted = job.flows.iter().zip(&decision.paths).filter_map(|(flow, chosen)| {
        let routes = flow.routes.as_ref().filter(|routes| chosen.len() < routes.len())?;
        Some(((flow.sender, flow.receiver), chosen.iter().map(|&route| routes[route].clone()).collect()))
    });
    restricted.collect()
}

/// Within what the planner takes, whatever an endpoint has claimed.
fn capacity(speed: f64) -> f64 {
    speed.clamp(1e3, 1e15)
}

#[derive(PartialEq, Eq, Hash)]
enum Link {
    FromHost(IpAddr),
    IntoSwitch(IpAddr),
    ToHost(IpAddr),
}

struct Links {
    speeds: Speeds,
    ids: HashMap<Link, LinkId>,
    capacities: Vec<f64>,
}

impl Links {
    fn id(&mut self, link: Link) -> LinkId {
        let Speeds { host, switch } = self.speeds;
        let speed = if matches!(link, Link::IntoSwitch(_)) { switch } else { host.max(switch) };
        *self.ids.entry(link).or_insert_with(|| {
            self.capacities.push(capacity(speed));
            LinkId(self.capacities.len() as u32 - 1)
        })
    }

    /// In a job that sees switches, a flow that sees none stays under its leaf.
    fn model(&mut self, job: &Job, load: Load) -> braid_sched::Job {
        let direct = vec![Hops::new()];
        let flows = job.flows.iter().map(|flow| {
            let path = |hops: &Hops| {
                let links = hops.iter().map(|&hop| Link::IntoSwitch(hop));
                links.chain([Link::FromHost(flow.from), Link::ToHost(flow.to)]).map(|link| self.id(link)).collect()
            };
            let routes = flow.routes.as_ref().filter(|routes| !routes.is_empty()).unwrap_or(&direct);
            braid_sched::Flow { bytes: flow.bytes, paths: routes.iter().map(path).collect() }
        });
        braid_sched::Job { gpus: job.gpus, compute: load.compute, overlap: load.overlap, flows: flows.collect() }
    }
}

impl JobPlan {
    pub fn class_name(&self) -> Option<String> {
        self.class.map(|class| Class::from(class).to_string())
    }
}

impl Decisions {
    /// The plan's cause, and each job's plan that is not what it was. The figures at the start of a reason do not count.
    pub fn log(&self, before: &Self) {
        let gain = self.gain.map_or(String::new(), |gain| format!("; predicted gain {}", change(gain)));
        tracing::info!("plan {}: {}{gain}", self.number, self.cause);
        let gist = |it: &'_ JobPlan| (it.class, it.routes.clone(), it.reason.rsplit("; ").next().map(String::from));
        for (name, job_plan) in &self.plans {
            if before.plans.get(name).map(gist) != Some(gist(job_plan)) {
                let class = job_plan.class_name().map_or("keeps its own class".into(), |class| format!("is {class}"));
                tracing::info!("{name} {class}: {}", job_plan.reason);
            }
        }
    }
}
