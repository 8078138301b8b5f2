//! The schedulers that are compared, and where each departs from its paper.
//!
//! A job's flows advance together, as a ring's do. Sincronia and Varys were designed for flows that advance separately, and
//! can fall below ECMP here. With `Spray` in its name, a scheduler keeps its order and uses all paths.

use std::cmp::Reverse;
use std::str::FromStr;

use super::{ReplayOptions, cassini};
use crate::crux::{self, Options, Routing};
use crate::demand::{self, Demand};
use crate::fluid::{self, GROUP_MAX, Service, Simulator};
use crate::model::{Choice, Fabric, Job, PlanError};
use crate::sharing::{self, SharedLink};
use crate::trace::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    /// Hashed paths, and no order.
    Ecmp,
    /// braid without a scheduler.
    Spray,
    /// Orders whole iterations, by the links on which jobs contend and not the hosts' ports. A job weighs its GPUs.
    Sincronia,
    /// Reorders at every event, at no cost. A job that got nothing for 2 s goes first for 0.2 s.
    Varys,
    /// Shifts jobs in time, by a greedy search over pairs. It does not choose placements, which the trace fixes.
    Cassini,
    /// Keeps only TACCL's routing by load and its order by distance, and sees other jobs' load.
    Taccl,
    Crux,
    SincroniaSpray,
    VarysSpray,
    CassiniSpray,
    /// What `plan` and `serve` do.
    CruxSpray,
}

impl Scheduler {
    pub const ALL: [Self; 11] = [
        Self::Ecmp,
        Self::Spray,
        Self::Sincronia,
        Self::Varys,
        Self::Cassini,
        Self::Taccl,
        Self::Crux,
        Self::SincroniaSpray,
        Self::VarysSpray,
        Self::CassiniSpray,
        Self::CruxSpray,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ecmp => "ecmp",
            Self::Spray => "spray",
            Self::Sincronia => "sincronia",
            Self::Varys => "varys",
            Self::Cassini => "cassini",
            Self::Taccl => "taccl",
            Self::Crux => "crux",
            Self::SincroniaSpray => "sincronia-spray",
            Self::VarysSpray => "varys-spray",
            Self::CassiniSpray => "cassini-spray",
            Self::CruxSpray => "crux-spray",
        }
    }

    /// Each job's seconds an iteration. At one moment, all schedulers get the same hashes and phases.
    pub(super) fn periods(
        self,
        fabric: &Fabric,
        moment: &Moment,
        options: &ReplayOptions,
        number: u64,
    ) -> Result<Vec<f64>, PlanError> {
        let Moment { jobs, hops, .. } = moment;
        let mut ranks = vec![0; jobs.len()];
        let choices = match self {
            Self::Ecmp | Self::Sincronia | Self::Varys | Self::Cassini => hashed(moment, options.seed),
            Self::Spray | Self::SincroniaSpray | Self::VarysSpray | Self::CassiniSpray => {
                jobs.iter().map(Job::all_paths).collect()
            }
            Self::Taccl => {
                let distance = |job: usize| hops[job].iter().map(|hop| hop.via).max();
                let mut order: Vec<usize> = (0..jobs.len()).collect();
                order.sort_by_key(|&job| Reverse(distance(job)));
                ranks = demand::ranks(&order);
                crux::paths::least_loaded(fabric, jobs, &order)
            }
            Self::Crux | Self::CruxSpray => {
                let routing = if self == Self::Crux { Routing::SinglePath } else { Routing::Spray };
                let plan = crux::plan(fabric, jobs, &Options { levels: options.levels, routing, seed: options.seed })?;
                ranks = plan.ranks();
                plan.jobs.into_iter().map(|decision| decision.paths).collect()
            }
        };
        let demands = Demand::of_all(fabric, jobs, &choices);
        let simulator = Simulator::new(&demands);
        if simulator.largest_group() > GROUP_MAX {
            return Err(PlanError::TooMuchContention { jobs: simulator.largest_group(), limit: GROUP_MAX });
        }
        let mut phases = fluid::random_phases(jobs.len(), options.seed.rotate_left(32) ^ number);
        match self {
            Self::Sincronia | Self::SincroniaSpray => ranks = sincronia_ranks(&demands),
            Self::Cassini | Self::CassiniSpray => cassini::interleave(&demands, &mut phases),
            Self::Varys | Self::VarysSpray => return Ok(simulator.periods(Service::ShortestFirst, &phases)),
            _ => {}
        }
        Ok(simulator.periods(Service::Ranked(&ranks), &phases))
    }
}

impl FromStr for Scheduler {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|scheduler| scheduler.name().eq_ignore_ascii_case(text.trim()));
        known.ok_or_else(|| format!("choose from {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// ECMP: one path for each flow, by chance, and the same for as long as its job runs.
pub(crate) fn hashed(moment: &Moment, seed: u64) -> Vec<Choice> {
    let choose = |(job, &id): (&Job, &usize)| {
        let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ id as u64).fork();
        job.flows.iter().map(|flow| vec![random.usize(..flow.paths.len())]).collect()
    };
    moment.jobs.iter().zip(&moment.ids).map(choose).collect()
}

/// Bottleneck, select, scale, iterate: on the most loaded link, the job with the most traffic for its weight goes last,
/// and the weights of the others there shrink by what it was worth. A job weighs as much as it has GPUs.
///
/// Only links on which jobs still contend count: otherwise a job whose own flows collide goes last for no one's good.
pub(super) fn sincronia_ranks(demands: &[Demand]) -> Vec<usize> {
    let mut links = sharing::contended_links(demands);
    let mut weights: Vec<f64> = demands.iter().map(|demand| demand.gpus).collect();
    let mut ranks = vec![0; demands.len()];
    let seconds = |&(job, share): &(usize, f64)| share * demands[job].link_time;
    let load = |link: &SharedLink| link.users.iter().map(seconds).sum::<f64>();
    for rank in (0..demands.len()).rev() {
        let Some(bottleneck) = links.iter().max_by(|a, b| load(a).total_cmp(&load(b))) else { break };
        let worths = bottleneck.users.iter().map(|user| (weights[user.0] / seconds(user), user.0));
        let Some((worth, last)) = worths.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
        bottleneck.users.iter().for_each(|user| weights[user.0] -= worth * seconds(user));
        ranks[last] = rank;
        links.iter_mut().for_each(|link| link.users.retain(|&(job, _)| job != last));
        links.retain(SharedLink::can_fill);
    }
    ranks
}
