//! Measures the network once, and gives every rank the same picture of it.
//!
//! Round trips on an idle network differ by microseconds, and one flow alone gets its NIC's rate on any route. What
//! tells near from far is load: in a *probe* every host sends to another at once, and the flows that share an uplink
//! slow each other down. `probes` says who sends to whom, `timing` runs them, and `locality` reads the results.

mod locality;
mod probes;
#[cfg(test)]
mod tests;
mod timing;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use braid::{Address, Group, Rank};
use braid_fork::lock;

use self::locality::Edge;
use self::probes::Hosts;
use self::timing::Timings;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::model::{Costs, Model};
use crate::reduce::Reduction;
use crate::run::{Payload, Runner};
use crate::schedule::Layout;
use crate::signature::{Kind, Signature, digest};

/// The surveys that this process's communicators hold. A subgroup of one that was surveyed needs none of its own.
static SURVEYS: Mutex<Vec<Weak<Survey>>> = Mutex::new(Vec::new());

pub(crate) struct Survey {
    /// The same on every rank that took part, and never 0.
    id: u64,
    /// Each endpoint's cluster, and its place in the ring.
    places: HashMap<Address, (usize, usize)>,
    costs: Costs,
    /// The longest, if the clusters are sites.
    round_trip: Duration,
    pub is_doubtful: bool,
}

fn addresses(group: &Group) -> impl Iterator<Item = Address> {
    (0..group.world()).filter_map(|rank| group.address(Rank(rank)))
}

/// A survey that covers the group: one that every rank has already, or else a new one.
pub(crate) async fn obtain(runner: &mut Runner, accepts_doubt: bool) -> Result<Arc<Survey>, Error> {
    let group = runner.members().group.clone();
    let covers = |survey: &Arc<Survey>| addresses(&group).all(|address| survey.places.contains_key(&address));
    let is_usable = |survey: &Arc<Survey>| (accepts_doubt || !survey.is_doubtful) && covers(survey);
    let merit = |survey: &Arc<Survey>| (!survey.is_doubtful, survey.places.len(), survey.id);
    let held = lock(&SURVEYS).iter().filter_map(Weak::upgrade).filter(is_usable).max_by_key(merit);
    let id = held.as_ref().map_or(0, |survey| survey.id);
    let mut extremes = [id, !id];
    maximise(runner, &mut extremes).await?;
    if let Some(survey) = held.filter(|_| extremes[0] == !extremes[1]) {
        return Ok(survey);
    }
    let hosts = Hosts::of(addresses(&group).map(|address| address.socket_addr().ip()));
    let (timings, (clusters, costs)) = if group.world() == 2 {
        // Two ranks have one ring, so only their distance matters.
        (timing::distance(runner).await?, (vec![vec![Rank(0), Rank(1)]], Costs::ASSUMED))
    } else {
        let timings = timing::run(runner, &hosts).await?;
        let interpreted = interpret(&hosts, &timings);
        (timings, interpreted)
    };
    let sites = sites(&hosts, &timings, &clusters.concat());
    // A queue can pass for distance, and is gone by the next measurement.
    let is_doubtful = timings.is_doubtful || (sites.is_some() && group.world() == 2);
    let (clusters, round_trip) = sites.unwrap_or((clusters, Duration::ZERO));
    tracing::debug!("measured {costs:?}, and the clusters {clusters:?}");
    let ranks = clusters.iter().enumerate().flat_map(|(cluster, ranks)| ranks.iter().map(move |&rank| (cluster, rank)));
    let places =
        ranks.enumerate().filter_map(|(place, (cluster, rank))| Some((group.address(rank)?, (cluster, place))));
    let id = digest(timings.samples.iter().flatten().map(|&word| word as usize)) | 1;
    let survey = Arc::new(Survey { id, places: places.collect(), costs, round_trip, is_doubtful });
    let mut surveys = lock(&SURVEYS);
    surveys.retain(|survey| survey.strong_count() > 0);
    surveys.push(Arc::downgrade(&survey));
    Ok(survey)
}

/// Replaces each of a few words with the greatest that any rank has.
async fn maximise(runner: &mut Runner, words: &mut [u64]) -> Result<(), Error> {
    let kernel = Reduction::of(DataType::U64, ReduceOp::Max)?.kernel;
    runner.agree(Signature::new(Kind::Survey), Payload::Reduced(bytemuck::cast_slice_mut(words), kernel)).await
}

fn edges(hosts: &Hosts, timings: &Timings) -> Vec<Edge> {
    let (count, shifts) = (hosts.ranks.len(), hosts.shifts());
    let edge = |(index, &[nanos, rtt]): (usize, &[u64; 2])| {
        let (probe, from) = (index / count, index % count);
        Edge { from, to: shifts[probe][from], time: nanos as f64, rtt: rtt as f64 }
    };
    timings.samples.iter().enumerate().take(shifts.len() * count).map(edge).collect()
}

/// The ranks of each site in the order of `ring`, and the longest round trip, if there is more than one site.
fn sites(hosts: &Hosts, timings: &Timings, ring: &[Rank]) -> Option<(Vec<Vec<Rank>>, Duration)> {
    let (site_of, longest) = locality::sites(hosts.ranks.len(), &edges(hosts, timings));
    let mut sites = BTreeMap::<_, Vec<_>>::new();
    ring.iter().for_each(|&rank| sites.entry(site_of[hosts.host_of(rank)]).or_default().push(rank));
    (sites.len() > 1).then(|| (sites.into_values().collect(), Duration::from_nanos(longest as u64)))
}

/// Uses only arithmetic that IEEE 754 fixes to the bit, so that every rank comes to the same answer.
fn interpret(hosts: &Hosts, timings: &Timings) -> (Vec<Vec<Rank>>, Costs) {
    let (count, shifts) = (hosts.ranks.len(), hosts.shifts());
    let edges = edges(hosts, timings);
    let racks = locality::arrange(count, &edges);

    let beta = |nanos: &u64| *nanos as f64 * 1e-9 / timings.len as f64;
    let (across, within) = timings.spans.split_at(shifts.len());
    let (fastest, slowest) = (across.iter().min().map_or(0.0, beta), across.iter().max().map_or(0.0, beta));
    // When every probe has far flows in it, only single flows show what near ones get.
    let mut times: Vec<_> = edges.iter().map(|edge| edge.time as u64).collect();
    times.sort_unstable();
    let neighbours = times.get(count / 2).map_or(0.0, beta).min(fastest);
    let largest_rack = racks.iter().map(Vec::len).max().unwrap_or(1);
    // A ring has an uplink to itself, which all of a rack's hosts shared in the slowest probe.
    let ring = neighbours.max(slowest / largest_rack as f64);
    let alpha = timings.hop as f64 * 1e-9;

    let ranks_of = |host: &usize| hosts.ranks[*host].clone();
    match within.first().map(beta) {
        Some(near) => {
            let sharing = hosts.ranks.iter().map(Vec::len).max().unwrap_or(1) as f64;
            let costs = Costs { alpha, near, ring: ring.max(near), far: (slowest * sharing).max(near) };
            (racks.iter().flatten().map(ranks_of).collect(), costs)
        }
        None => {
            let clusters = racks.iter().map(|rack| rack.iter().flat_map(ranks_of).collect()).collect();
            (clusters, Costs { alpha, near: neighbours, ring, far: slowest })
        }
    }
}

impl Survey {
    /// Noise only slows a probe, so of two doubtful surveys the quicker saw less of it.
    pub fn betters(&self, other: &Self) -> bool {
        !self.is_doubtful || self.costs.near + self.costs.far < other.costs.near + other.costs.far
    }

    /// The survey must cover `group`.
    pub fn model_of(&self, group: &Group) -> Model {
        let mut ranks: Vec<_> = addresses(group).map(|address| self.places[&address]).zip((0..).map(Rank)).collect();
        ranks.sort_unstable();
        let clusters = ranks.chunk_by(|((one, _), _), ((other, _), _)| one == other);
        let layout = Layout::new(clusters.map(|it| it.iter().map(|&(_, rank)| rank).collect()).collect());
        let round_trip = if layout.clusters.len() > 1 { self.round_trip } else { Duration::ZERO };
        Model::new(layout.apart(round_trip), self.costs)
    }
}
