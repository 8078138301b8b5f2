//! All that is known of one endpoint, as a status or a record.

use std::cmp::Reverse;
use std::env;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use braid_counters::Stats;
use nix::time::ClockId;

use crate::Source;
use crate::history::History;
use crate::record::{Reason, Record};
use crate::recorder::Shared;
use crate::redact;
use crate::stats::PeerStats;
use crate::status::{Identity, Path, PathState, Peer, Status, VERSION, micros};
use crate::tuning::sampler::{PEERS_WITH_PATHS, REQUEST_SPACING, SAMPLE_SPACING};

pub(crate) struct Sampler {
    pub shared: Arc<Shared>,
    source: Arc<dyn Source>,
    identity: Identity,
    opened: SystemTime,
    history: History,
    totals: Stats,
    /// Kept only while clients ask, since the paths are large.
    peers: Vec<PeerStats>,
    read_at: Option<Duration>,
    read_cost: Duration,
    pub paused: Duration,
    /// The time paused, the time starved and the operations begun, at the last sample.
    sampled: (Duration, Duration, u64),
}

/// How long the main thread has waited for a core, on a kernel that counts it.
fn starved() -> Duration {
    let counters = fs::read_to_string("/proc/self/schedstat").unwrap_or_default();
    Duration::from_nanos(counters.split(' ').nth(1).and_then(|nanos| nanos.parse().ok()).unwrap_or(0))
}

/// torchrun's run id is "none" unless the user gives one, but each agent has a random directory, with one for each attempt in it.
fn launcher() -> Option<String> {
    Some(redact::fingerprint([env::var("TORCHELASTIC_ERROR_FILE").ok()?.rsplit_once("/attempt_")?.0]))
}

impl Sampler {
    pub fn new(shared: Arc<Shared>, source: Arc<dyn Source>, metrics: Option<SocketAddr>) -> Self {
        let identity = Identity {
            id: redact::fingerprint([&source.address()]),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            origin: launcher(),
            restarts: env::var("TORCHELASTIC_RESTART_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0),
            pid: std::process::id(),
            program: fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().into(),
            address: source.address().socket_addr().to_string(),
            link: source.link().to_string(),
            interface: source.interface().into(),
            metrics: metrics.map(|address| address.to_string()),
            ..Identity::default()
        };
        let (history, totals, peers, read_at, read_cost, paused) = Default::default();
        let (opened, sampled) = (SystemTime::now(), (Duration::ZERO, starved(), 0));
        Self { shared, source, identity, opened, history, totals, peers, read_at, read_cost, paused, sampled }
    }

    fn read(&mut self) -> Duration {
        // Time on the wall would also count waiting for the engine or a core, which costs the engine nothing.
        let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
        let before = used();
        (self.totals, self.peers) = (self.source.stats(), self.source.peers());
        self.read_cost = used().saturating_sub(before);
        *self.read_at.insert(self.shared.uptime())
    }

    /// The least time until the next sample.
    pub fn sample_spacing(&self) -> Duration {
        self.read_cost * SAMPLE_SPACING
    }

    /// Returns whether the endpoint was busy since the last sample.
    pub fn sample(&mut self) -> bool {
        let busy = self.read_into_history();
        (self.peers, self.read_at) = (Vec::new(), None);
        busy
    }

    fn read_into_history(&mut self) -> bool {
        let now = self.read();
        let sampled = (self.paused, starved(), self.shared.journal().begun());
        let before = std::mem::replace(&mut self.sampled, sampled);
        let lost = [sampled.0 - before.0, sampled.1.saturating_sub(before.1)];
        self.history.sample(now, &self.peers, lost, sampled.2 != before.2)
    }

    /// Without the paths.
    pub fn status(&mut self) -> Status {
        let recent = self.read_at.filter(|&at| self.shared.uptime() < at + self.read_cost * REQUEST_SPACING);
        let at = recent.unwrap_or_else(|| self.read());
        self.describe(at)
    }

    fn describe(&self, at: Duration) -> Status {
        let inbox = self.shared.inbox();
        let endpoint = Identity {
            origin: self.identity.origin.clone().or(inbox.origin.clone()),
            job: inbox.job.clone(),
            is_elastic: inbox.is_elastic,
            rank: inbox.rank,
            world: inbox.world,
            ..self.identity.clone()
        };
        let ranks = inbox.ranks.clone();
        drop(inbox);
        let operations = self.shared.journal().summary(self.shared.now_ns());
        Status {
            version: VERSION,
            endpoint,
            uptime_us: micros(at),
            paused_us: micros(self.paused),
            totals: self.totals,
            operations,
            peers: self.peers.iter().map(|peer| Peer::of(peer, &ranks)).collect(),
        }
    }

    fn paths(&self, peer: usize) -> Vec<Path> {
        let paths = self.peers[peer].paths.iter().enumerate().map(|(index, path)| Path::of(index, path));
        paths.filter(|path| path.state != PathState::Untried || path.bytes_sent > 0).collect()
    }

    /// Of the peers that are called `wanted`, or of all if that is empty; those that were sent most have their paths.
    pub fn status_with_paths(&mut self, wanted: &str) -> Status {
        let mut status = self.status();
        let is_wanted = |peer: &Peer| wanted.is_empty() || peer.is_called(wanted);
        let mut listed: Vec<_> = status.peers.iter_mut().enumerate().filter(|(_, peer)| is_wanted(peer)).collect();
        listed.sort_by_key(|(_, peer)| Reverse(peer.bytes_sent));
        listed.into_iter().take(PEERS_WITH_PATHS).for_each(|(index, peer)| peer.paths = self.paths(index));
        status.peers.retain(is_wanted);
        status
    }

    pub fn record(&mut self, reason: Reason) -> Record {
        self.read_into_history();
        let mut status = self.describe(self.shared.uptime());
        for (index, peer) in status.peers.iter_mut().enumerate().filter(|&(index, _)| self.history.follows(index)) {
            peer.paths = self.paths(index);
        }
        // Only the copy keeps a collective waiting.
        let live = self.shared.journal();
        let (journal, counts) = (live.clone(), live.counts());
        drop(live);
        let (groups, recent) = journal.export(counts, self.shared.now_ns());
        let (mut samples, mut path_histories) = self.history.export();
        // An engine that has stopped lists no peers.
        samples.iter_mut().for_each(|sample| sample.peers.retain(|moved| moved.peer < status.peers.len()));
        path_histories.retain(|history| history.peer < status.peers.len());
        let opened_unix_us = micros(self.opened.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let inbox = self.shared.inbox();
        let (failure, never_joined) = (inbox.failure.clone(), inbox.never_joined.clone());
        Record { status, reason, opened_unix_us, failure, never_joined, groups, recent, samples, path_histories }
    }
}
