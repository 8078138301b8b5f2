//! A cluster, and the jobs that run on it over time.

mod generate;
mod ring;
mod topology;
mod workload;

use serde::Serialize;

pub use self::generate::Generator;
pub(crate) use self::ring::Hop;
pub(crate) use self::topology::{GBIT, HOSTS_MAX, Host, Network, Topology};
pub(crate) use self::workload::{Model, Workload};
use crate::model::{JOBS_MAX, Job, PlanError};

/// Paths of all flows at one moment: about half a gigabyte.
const PATHS_MAX: usize = 4_000_000;

/// How long a trace goes on after its last start, in seconds, if some job has no end.
const OPEN_END: f64 = 3600.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub(crate) topology: Topology,
    pub(crate) jobs: Vec<TraceJob>,
    pub(crate) generated: bool,
    pub(crate) notes: Vec<String>,
}

/// What a result rests on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Origin {
    /// Whether the trace was made up, not recorded.
    pub generated: bool,
    pub hosts: usize,
    pub gpus: usize,
    pub jobs: usize,
    /// Jobs whose computation or traffic is assumed from the model's name and the number of GPUs.
    pub assumed_jobs: usize,
    /// What else was assumed, or left out.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TraceJob {
    pub name: String,
    /// In the order of its ring.
    pub workers: Vec<Worker>,
    pub workload: Workload,
    /// The model that some of the workload is assumed from.
    pub assumed: Option<&'static str>,
    /// Seconds into the trace. The end may be infinite.
    pub start: f64,
    pub end: f64,
}

/// A job's part of one host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Worker {
    pub host: usize,
    pub gpus: usize,
    /// One bit for each PCIe switch that its GPUs are under, once [`Trace::seat`] has run.
    pub switches: u64,
}

impl Worker {
    pub fn new(host: usize, gpus: usize) -> Self {
        Self { host, gpus, switches: 0 }
    }
}

impl TraceJob {
    pub fn gpus(&self) -> usize {
        self.workers.iter().map(|worker| worker.gpus).sum()
    }
}

/// A time in which the same jobs run.
pub(crate) struct Stretch {
    /// Seconds into the trace.
    pub start: f64,
    pub seconds: f64,
    /// In use.
    pub gpus: usize,
}

/// The jobs that run at one time.
pub(crate) struct Moment {
    /// Indices into the trace's jobs.
    pub ids: Vec<usize>,
    pub jobs: Vec<Job>,
    /// What each flow of each job is.
    pub hops: Vec<Vec<Hop>>,
}

impl Trace {
    pub(crate) fn origin(&self) -> Origin {
        let hosts = self.topology.leaf_of_host.len();
        Origin {
            generated: self.generated,
            hosts,
            gpus: hosts * self.topology.host.gpus,
            jobs: self.jobs.len(),
            assumed_jobs: self.jobs.iter().filter(|job| job.assumed.is_some()).count(),
            notes: self.notes.clone(),
        }
    }

    /// Gives each worker the lowest GPUs that are free at its start. Returns each job that found too few, and the host.
    pub(crate) fn seat(&mut self) -> Vec<(usize, usize)> {
        let Host { gpus, nics, .. } = self.topology.host;
        let mut free_from = vec![0f64; self.topology.leaf_of_host.len() * gpus];
        let mut order: Vec<usize> = (0..self.jobs.len()).collect();
        order.sort_by(|&a, &b| self.jobs[a].start.total_cmp(&self.jobs[b].start));
        let mut overbooked = Vec::new();
        for id in order {
            let TraceJob { workers, start, end, .. } = &mut self.jobs[id];
            let mut full_host = None;
            for worker in workers {
                let free_from = &mut free_from[worker.host * gpus..][..gpus];
                let mut seats: Vec<usize> = (0..gpus).collect();
                seats.sort_by(|&a, &b| free_from[a].max(*start).total_cmp(&free_from[b].max(*start)));
                for &gpu in &seats[..worker.gpus] {
                    full_host = full_host.or((free_from[gpu] > *start).then_some(worker.host));
                    free_from[gpu] = free_from[gpu].max(*end);
                    worker.switches |= 1 << (gpu / (gpus / nics));
                }
            }
            overbooked.extend(full_host.map(|host| (id, host)));
        }
        overbooked
    }

    /// In order, and without the times in which no job runs.
    pub(crate) fn stretches(&self) -> Vec<Stretch> {
        let last =
            |time: fn(&TraceJob) -> f64| self.jobs.iter().map(time).filter(|it| it.is_finite()).fold(0.0, f64::max);
        let close = last(|job| job.end).max(last(|job| job.start) + OPEN_END);
        let changes = |job: &TraceJob| [(job.start, job.gpus() as isize), (job.end.min(close), -(job.gpus() as isize))];
        let mut changes: Vec<_> = self.jobs.iter().flat_map(changes).collect();
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut gpus, mut stretches) = (0, Vec::new());
        for pair in changes.windows(2) {
            let ((start, change), (end, _)) = (pair[0], pair[1]);
            gpus += change;
            if gpus > 0 && end > start {
                stretches.push(Stretch { start, seconds: end - start, gpus: gpus as usize });
            }
        }
        stretches
    }

    pub(crate) fn moment(&self, time: f64) -> Result<Moment, PlanError> {
        let ids: Vec<_> =
            (0..self.jobs.len()).filter(|&id| (self.jobs[id].start..self.jobs[id].end).contains(&time)).collect();
        if ids.is_empty() {
            return Err(PlanError::Idle(time));
        } else if ids.len() > JOBS_MAX {
            return Err(PlanError::TooManyJobs(ids.len()));
        }
        let (mut hops, mut paths) = (Vec::new(), 0);
        for &id in &ids {
            let ring = ring::hops(&self.topology, &self.jobs[id]);
            paths += ring.iter().map(|hop| hop.path_count(&self.topology)).sum::<usize>();
            if paths > PATHS_MAX {
                return Err(PlanError::TooManyPaths(PATHS_MAX));
            }
            hops.push(ring);
        }
        let job = |(&id, hops): (&usize, &Vec<Hop>)| Job {
            gpus: self.jobs[id].gpus() as u32,
            compute: self.jobs[id].workload.compute,
            overlap: self.jobs[id].workload.overlap,
            flows: hops.iter().map(|hop| hop.flow(&self.topology)).collect(),
        };
        Ok(Moment { jobs: ids.iter().zip(&hops).map(job).collect(), ids, hops })
    }
}
