//! What endpoints and the scheduler say to each other: JSON, on a control connection.
//!
//! Within a version, fields may be added, and a reader passes over those that it does not know.

use std::net::IpAddr;

use braid_config::{COMPUTE, GPUS, is_job_name};
use braid_control::Protocol;
use braid_proto::limits::PATHS_MAX;
use braid_proto::{Address, Class};
use serde::{Deserialize, Serialize};

/// A request has room for the longest report, or for the longest routes to one peer; a reply, for the plan of the
/// most endpoints, each a job.
pub const PROTOCOL: Protocol =
    Protocol { magic: *b"braid-sc", version: 2, max_request: 128 << 10, max_reply: 16 << 20 };

/// The peers in a report: the busiest.
pub(crate) const PEERS_MAX: usize = 256;
/// The peers whose routes are traced: the busiest. Switches answer too few probes for more.
pub const TRACED_PEERS_MAX: usize = 8;
/// A Clos network of three tiers has five switches on a route; this leaves room for gateways.
pub(crate) const HOPS_MAX: usize = 8;

/// Stands for an endpoint, without giving away the id that lets its holder connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(pub u64);

impl Name {
    pub fn of(address: &Address) -> Self {
        Self(braid_proto::public_name(address))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join(Join),
    Report(Report),
    Routes(Routes),
    /// An operator wants the plan.
    Ask,
}

/// An endpoint's first message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub name: Name,
    /// Random, and the same for all endpoints of a process, which share its GPUs.
    pub process: u64,
    pub ip: IpAddr,
    pub job: Option<String>,
    pub gpus: u32,
    /// The user's hint, in seconds an iteration.
    pub compute: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// It is in the background class, and will stay there.
    pub background: bool,
    /// Absent until it is known, and while the endpoint is idle.
    pub iteration: Option<Iteration>,
    pub peers: Vec<Peer>,
}

/// One endpoint's typical iteration. Times are seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Iteration {
    pub period: f64,
    /// The part of it with nothing to send. Unlike the period, it does not grow with contention.
    pub idle: f64,
    /// The time that the bytes took in the recent iteration that met least contention.
    pub quickest: f64,
    /// Sent to other hosts.
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub name: Name,
    pub ip: IpAddr,
    /// Its part of an iteration's bytes; none for a peer on the same host.
    pub share: f64,
}

/// The routes to one peer, in place of any that were reported before. None at all: no switch between them shows itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub peer: Name,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The addresses from which its switches answered, each of which stands for the link into that switch.
    pub hops: Vec<IpAddr>,
    /// The source ports that are known to take it.
    pub ports: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The last orders still hold.
    Heard,
    Orders(Orders),
    Plan(serde_json::Value),
    /// Why the scheduler closes the connection.
    Refused(String),
}

/// All that the scheduler wants of an endpoint; the default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// Absent: the endpoint's own.
    pub class: Option<Priority>,
    /// The source ports to use for each peer that is listed.
    pub paths: Vec<(Name, Vec<u16>)>,
}

/// The classes that a scheduler gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    Low,
    Normal,
    High,
}

impl From<Priority> for Class {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Low => Self::Low,
            Priority::Normal => Self::Normal,
            Priority::High => Self::High,
        }
    }
}

impl Iteration {
    /// Whether sums and ratios of the numbers stay finite: times up to a year, and bytes up to an exabyte.
    pub(crate) fn is_sane(&self) -> bool {
        let times = 1e-9..=3e7;
        times.contains(&self.period)
            && times.contains(&self.quickest)
            && (0.0..=self.period).contains(&self.idle)
            && (1.0..=1e18).contains(&self.bytes)
    }
}

impl Request {
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Join(join) => {
                join.job.as_deref().is_none_or(is_job_name)
                    && GPUS.contains(&join.gpus)
                    && join.compute.is_none_or(|seconds| COMPUTE.contains(&seconds))
            }
            Self::Report(Report { iteration, peers, .. }) => {
                iteration.iter().all(Iteration::is_sane)
                    && peers.len() <= PEERS_MAX
                    && peers.iter().all(|peer| (0.0..=1.0).contains(&peer.share))
            }
            Self::Routes(Routes { routes, .. }) => {
                routes.iter().map(|route| route.ports.len()).sum::<usize>() <= PATHS_MAX
                    && routes.iter().all(|route| (1..=HOPS_MAX).contains(&route.hops.len()) && !route.ports.is_empty())
            }
            Self::Ask => true,
        }
    }
}

impl Reply {
    pub fn is_valid(&self) -> bool {
        let Self::Orders(Orders { paths, .. }) = self else { return true };
        paths.len() <= PEERS_MAX && paths.iter().all(|(_, ports)| (1..=PATHS_MAX).contains(&ports.len()))
    }
}

/// Reads `bytes` as each kind of message, and checks that what is accepted is accepted again once it is written out.
/// Returns how many kinds that was.
#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) -> usize {
    fn accepts<T: Serialize + serde::de::DeserializeOwned>(bytes: &[u8], is_valid: fn(&T) -> bool) -> usize {
        let read = |bytes: &[u8]| serde_json::from_slice(bytes).ok().filter(is_valid);
        read(bytes).iter().inspect(|it| assert!(read(&serde_json::to_vec(it).unwrap()).is_some())).count()
    }
    accepts(bytes, Request::is_valid) + accepts(bytes, Reply::is_valid)
}

#[cfg(test)]
mod tests;
