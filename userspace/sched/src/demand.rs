//! A job on chosen paths, reduced to the time that it needs of each link.

use crate::model::{Choice, Fabric, Job, LinkId};

/// Less time than this on a link is no traffic. It keeps intensities finite.
const LINK_TIME_MIN: f64 = 1e-12;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Demand {
    pub gpus: f64,
    pub compute: f64,
    pub overlap: f64,
    /// Seconds an iteration, in the order of the links.
    pub links: Vec<(LinkId, f64)>,
    /// The most of those: Crux's t.
    pub link_time: f64,
    /// Bytes a second of its largest flow when nothing is in its way. Links are fair to flows, not to jobs.
    pub flow_rate: f64,
}

impl Demand {
    /// A flow spreads over its paths in proportion to their capacities.
    pub fn new(fabric: &Fabric, job: &Job, choice: &Choice) -> Self {
        let width = |path: &[LinkId]| path.iter().map(|&link| fabric.capacity(link)).fold(f64::INFINITY, f64::min);
        let mut parts = Vec::new();
        for (flow, chosen) in job.flows.iter().zip(choice) {
            let paths = || chosen.iter().map(|&path| &flow.paths[path]);
            let total: f64 = paths().map(|path| width(path)).sum();
            for path in paths() {
                let bytes = flow.bytes * width(path) / total;
                parts.extend(path.iter().map(|&link| (link, bytes / fabric.capacity(link))));
            }
        }
        parts.sort_by_key(|&(link, _)| link);
        let sums = parts.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same.iter().map(|part| part.1).sum()));
        let links: Vec<(LinkId, f64)> = sums.filter(|&(_, seconds)| seconds >= LINK_TIME_MIN).collect();
        let link_time = links.iter().map(|&(_, seconds)| seconds).fold(0.0, f64::max);
        let largest = job.flows.iter().map(|flow| flow.bytes).fold(0.0, f64::max);
        let flow_rate = if links.is_empty() { 0.0 } else { largest / link_time };
        Self { gpus: job.gpus.into(), compute: job.compute, overlap: job.overlap, links, link_time, flow_rate }
    }

    pub fn of_all<'a>(fabric: &Fabric, jobs: &[Job], choices: impl IntoIterator<Item = &'a Choice>) -> Vec<Self> {
        jobs.iter().zip(choices).map(|(job, choice)| Self::new(fabric, job, choice)).collect()
    }

    pub fn sprayed(fabric: &Fabric, job: &Job) -> Self {
        Self::new(fabric, job, &job.all_paths())
    }

    pub fn all_sprayed(fabric: &Fabric, jobs: &[Job]) -> Vec<Self> {
        jobs.iter().map(|job| Self::sprayed(fabric, job)).collect()
    }

    /// Seconds from the start of an iteration to the start of its traffic.
    pub fn lead(&self) -> f64 {
        self.compute * (1.0 - self.overlap)
    }

    /// Seconds an iteration when it runs alone.
    pub fn period(&self) -> f64 {
        self.compute.max(self.lead() + self.link_time)
    }

    /// Crux's I = W / t: the GPU-seconds that a second of its busiest link unblocks.
    pub fn intensity(&self) -> f64 {
        if self.links.is_empty() { 0.0 } else { self.gpus * self.compute / self.link_time }
    }

    /// How many of its GPUs compute, on average, if an iteration takes `period`.
    pub fn busy_gpus(&self, period: f64) -> f64 {
        if self.compute > 0.0 { self.gpus * self.compute / period } else { 0.0 }
    }
}

/// The indices of `figures`, largest figure first, and the earlier of equals first.
pub(crate) fn falling(figures: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..figures.len()).collect();
    order.sort_by(|&a, &b| figures[b].total_cmp(&figures[a]));
    order
}

/// Where each index stands in `order`.
pub(crate) fn ranks(order: &[usize]) -> Vec<usize> {
    let mut ranks = vec![0; order.len()];
    order.iter().enumerate().for_each(|(rank, &job)| ranks[job] = rank);
    ranks
}
