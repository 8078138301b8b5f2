//! An endpoint at one moment, as `braid top`, the metrics and the flight record give it.

use std::collections::HashMap;
use std::time::Duration;

use braid_counters::Stats;
use braid_proto::{Address, PeerFailure};
use serde::{Deserialize, Serialize};

use crate::redact;
use crate::stats::{PathStats, PeerStats};

/// Of a status and of a flight record. Fields may be added under one version; a reader ignores those it does not know.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub version: u32,
    pub endpoint: Identity,
    /// When the counters were read. Every time is counted from the endpoint's opening, on its own clock.
    pub uptime_us: u64,
    /// Time in which the whole process did not run, as far as that was seen.
    pub paused_us: u64,
    pub totals: Stats,
    pub operations: Operations,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Identity {
    /// A hash that tells this endpoint from any other. It is not the id that peers connect with.
    pub id: String,
    /// A hash of all the ranks' endpoints, once they have met.
    pub job: Option<String>,
    /// A hash of what outlasts one group of ranks: torchrun's agent, or else a PyTorch process.
    pub origin: Option<String>,
    /// How often torchrun had restarted the job.
    pub restarts: u32,
    /// Whether its group may lose and gain ranks as it runs.
    pub is_elastic: bool,
    pub rank: Option<usize>,
    pub world: Option<usize>,
    pub host: String,
    pub pid: u32,
    pub program: String,
    pub address: String,
    pub link: String,
    pub interface: String,
    /// Where it serves `/metrics`.
    pub metrics: Option<String>,
}

impl Identity {
    /// "rank 3", or "process 4711" outside a job.
    pub fn name(&self) -> String {
        self.rank.map_or_else(|| format!("process {}", self.pid), |rank| format!("rank {rank}"))
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Operations {
    pub begun: u64,
    pub failed: u64,
    pub bytes: u64,
    /// The durations of those that have ended, added up.
    pub time_us: f64,
    /// The oldest that has not ended.
    pub running: Option<Running>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Running {
    /// How many operations began before it.
    pub number: u64,
    pub name: String,
    pub bytes: u64,
    pub for_us: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Peer {
    pub id: String,
    pub name: String,
    pub rank: Option<usize>,
    pub address: String,
    pub link: String,
    pub state: PeerState,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub bytes_lost: u64,
    pub rtt_us: u64,
    pub min_rtt_us: u64,
    pub datagram: usize,
    pub in_flight: u64,
    pub backlog: u64,
    pub path_counts: PathCounts,
    /// The paths that were tried, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<Path>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    Connecting,
    Open,
    /// It never answered.
    Unreachable,
    /// It stopped answering.
    Silent,
    /// Its process ended without a word.
    Gone,
    /// It closed its endpoint.
    Closed,
    /// It gave up, and said why.
    Aborted,
    /// This end closed, or there is another reason.
    #[default]
    #[serde(other)]
    Ended,
}

impl PeerState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Open => "open",
            Self::Unreachable => "unreachable",
            Self::Silent => "silent",
            Self::Gone => "gone",
            Self::Closed => "closed",
            Self::Aborted => "aborted",
            Self::Ended => "ended",
        }
    }

    fn of(peer: &PeerStats) -> Self {
        match (peer.state, &peer.failure) {
            (braid_proto::PeerState::Connecting, _) => Self::Connecting,
            (braid_proto::PeerState::Open, _) => Self::Open,
            (_, Some(PeerFailure::Unreachable(_))) => Self::Unreachable,
            (_, Some(PeerFailure::Silent(_))) => Self::Silent,
            (_, Some(PeerFailure::Gone)) => Self::Gone,
            (_, Some(PeerFailure::Closed)) => Self::Closed,
            (_, Some(PeerFailure::Aborted(_))) => Self::Aborted,
            _ => Self::Ended,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PathCounts {
    pub untried: usize,
    pub usable: usize,
    pub misses_xdp: usize,
    pub quarantined: usize,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Path {
    /// Its place among the peer's paths.
    pub index: usize,
    /// Which of the endpoint's interfaces it leaves by, from 0.
    pub nic: usize,
    pub port: u16,
    /// It is a socket of the TCP link.
    pub tcp: bool,
    pub state: PathState,
    pub rtt_us: Option<u64>,
    pub bytes_sent: u64,
    pub bytes_lost: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PathState {
    Usable,
    MissesXdp,
    Quarantined,
    #[default]
    #[serde(other)]
    Untried,
}

impl PathState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Usable => "usable",
            Self::MissesXdp => "misses_xdp",
            Self::Quarantined => "quarantined",
            Self::Untried => "untried",
        }
    }
}

/// Rounded up, so that a time that was measured is not taken for none.
pub(crate) fn micros(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1000) as u64
}

impl Path {
    pub(crate) fn of(index: usize, path: &PathStats) -> Self {
        let state = match path.state {
            braid_proto::PathState::Usable => PathState::Usable,
            braid_proto::PathState::MissesXdp => PathState::MissesXdp,
            braid_proto::PathState::Quarantined => PathState::Quarantined,
            _ => PathState::Untried,
        };
        let PathStats { nic, port, is_tcp: tcp, bytes_sent, bytes_lost, .. } = *path;
        Self { index, nic, port, tcp, state, rtt_us: path.rtt.map(micros), bytes_sent, bytes_lost }
    }
}

impl Peer {
    /// Without its paths.
    pub(crate) fn of(peer: &PeerStats, ranks: &HashMap<Address, usize>) -> Self {
        let count = |state| peer.paths.iter().filter(|path| path.state == state).count();
        let rank = ranks.get(&peer.address).copied();
        Self {
            id: redact::fingerprint([&peer.address]),
            name: rank.map_or_else(|| redact::without_secrets(&peer.name), |rank| format!("rank {rank}")),
            rank,
            address: peer.address.socket_addr().to_string(),
            link: peer.link.to_string(),
            state: PeerState::of(peer),
            bytes_sent: peer.bytes_sent,
            bytes_received: peer.bytes_received,
            bytes_lost: peer.bytes_lost,
            rtt_us: micros(peer.rtt),
            min_rtt_us: micros(peer.min_rtt),
            datagram: peer.datagram,
            in_flight: peer.in_flight,
            backlog: peer.backlog,
            path_counts: PathCounts {
                untried: count(braid_proto::PathState::Untried),
                usable: count(braid_proto::PathState::Usable),
                misses_xdp: count(braid_proto::PathState::MissesXdp),
                quarantined: count(braid_proto::PathState::Quarantined),
            },
            paths: Vec::new(),
        }
    }

    /// Whether `wanted` is its rank, name, IP address, or address and port.
    pub fn is_called(&self, wanted: &str) -> bool {
        let ip = self.address.rsplit_once(':').map(|(ip, _)| ip.trim_matches(['[', ']']));
        let is_rank = self.rank.is_some_and(|rank| wanted.parse() == Ok(rank));
        is_rank || self.name == wanted || self.address == wanted || ip == Some(wanted)
    }
}
