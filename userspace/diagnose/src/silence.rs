//! Ranks that never joined or stopped answering, and failures that nothing else explains.

use std::collections::{BTreeMap, BTreeSet};

use braid_observe::record::{Reason, Record};
use braid_observe::status::{Peer, PeerState};
use braid_text::show::{count, ranks};

use super::finding::{Cause, Finding};
use super::run::Run;
use crate::tuning::silence::SUSPENDED_US;
use braid_text::show::time;

const SEE_ITS_LOG: &str = "Read its log. If it was killed, `dmesg` on its host shows whether memory ran out; if its \
                           host is down or cut off, `ping` shows that.";

/// Each distinct first failure, with who had it.
fn quotes<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<String> {
    let mut by_cause: BTreeMap<&str, Vec<&Record>> = BTreeMap::new();
    for record in records {
        record.failure.iter().for_each(|cause| by_cause.entry(cause).or_default().push(record));
    }
    by_cause.into_iter().map(|(cause, records)| format!("{} failed with: {cause}", names(&records))).collect()
}

fn names(records: &[&Record]) -> String {
    match records.iter().map(|record| record.status.endpoint.rank).collect::<Option<Vec<_>>>() {
        Some(known) => ranks(known),
        None => records.iter().map(|record| record.status.endpoint.name()).collect::<Vec<_>>().join(", "),
    }
}

pub fn never_joined(run: &Run) -> Vec<Finding> {
    let is_joining = |record: &Record| record.status.endpoint.job.is_none() && record.failure.is_none();
    let named: BTreeSet<usize> = run.records.iter().flat_map(|record| record.never_joined.iter().copied()).collect();
    let next = "Check that it was started, with the same master and world size, and read its log. If it runs, it \
                cannot reach the master: `braid doctor` tests that.";
    let absent = run.ranks_without_record();
    if !named.is_empty() {
        let summary = format!("{} never joined the job", ranks(named.clone()));
        vec![Finding::new(Cause::MissingRank, summary, quotes(&run.records), next).blaming(named)]
    } else if !absent.is_empty() && run.records.iter().all(is_joining) {
        let waited = run.records.iter().map(|record| record.status.uptime_us).max().unwrap_or(0);
        let evidence = [format!("{} had waited up to {} for the others", ranks(run.ranks()), time(waited as f64))];
        let summary = format!("the job has not formed, and there is no record of {}", ranks(absent.clone()));
        vec![Finding::new(Cause::MissingRank, summary, evidence, next).blaming(absent)]
    } else {
        Vec::new()
    }
}

fn longest_pause(record: &Record) -> u64 {
    record.samples.iter().map(|sample| sample.paused_us).max().unwrap_or(0)
}

fn is_lost(peer: &Peer) -> bool {
    matches!(peer.state, PeerState::Silent | PeerState::Unreachable | PeerState::Gone)
}

/// A peer that was given up, and the records of those who gave it up.
struct Lost<'a> {
    peer: &'a Peer,
    own: Option<&'a Record>,
    witnesses: Vec<&'a Record>,
}

impl Lost<'_> {
    fn name(&self, run: &Run) -> String {
        // Its number may have gone to another since.
        let rank =
            self.peer.rank.filter(|&rank| run.of_rank(rank).is_some_and(|it| it.status.endpoint.id == self.peer.id));
        let name = self.peer.rank.map_or(self.peer.name.clone(), |rank| format!("rank {rank}"));
        rank.map_or_else(|| format!("{name} ({})", self.peer.address), |rank| run.locate(rank))
    }

    /// Its own record shows that it ran all along, and failed because of its peers.
    fn was_alive(&self) -> bool {
        self.own.is_some_and(|own| {
            let lost_touch = own.status.peers.iter().any(|peer| is_lost(peer) || peer.state == PeerState::Aborted);
            self.peer.state != PeerState::Gone
                && own.failure.is_some()
                && lost_touch
                && longest_pause(own) < SUSPENDED_US
        })
    }

    fn seen(&self) -> String {
        let how = if self.peer.state == PeerState::Unreachable { "never heard from" } else { "stopped hearing from" };
        format!("{} {how} {} at {}", names(&self.witnesses), self.peer.name, self.peer.address)
    }

    fn missing(&self, run: &Run) -> Finding {
        let (what, own, next) = match self.own {
            Some(own) if longest_pause(own) >= SUSPENDED_US => (
                "was suspended, and the others gave it up",
                format!("its own record shows that it did not run for {}", time(longest_pause(own) as f64)),
                "Find what stopped it (a debugger, a frozen container, swapping), or raise BRAID_PEER_TIMEOUT.",
            ),
            Some(own) if own.reason == Reason::Exit || own.failure.is_some() => (
                "left while the others still needed it",
                quotes([own]).pop().unwrap_or_else(|| "its own record was written as it exited".into()),
                "Read the end of its log.",
            ),
            _ if self.peer.state == PeerState::Unreachable => (
                "joined, and then never answered",
                "there is no record of its end".into(),
                "Read its log. If it was running, UDP does not reach it: `braid doctor` across the ranks shows where.",
            ),
            _ if self.peer.state == PeerState::Gone => (
                "is gone",
                "its host said so, and there is no record of its end, as with a killed process".into(),
                SEE_ITS_LOG,
            ),
            _ => ("stopped answering", "there is no record of its end, as with a killed process".into(), SEE_ITS_LOG),
        };
        let evidence = [self.seen(), own].into_iter().chain(quotes(self.witnesses.iter().copied()));
        Finding::new(Cause::MissingRank, format!("{} {what}", self.name(run)), evidence, next).blaming(self.peer.rank)
    }
}

pub fn silent(run: &Run) -> Vec<Finding> {
    let by_id: BTreeMap<_, _> = run.records.iter().map(|record| (&record.status.endpoint.id, record)).collect();
    let mut lost = BTreeMap::new();
    // A peer that is lost once nobody needs it is no fault.
    let is_troubled = |record: &&Record| {
        record.failure.is_some() || record.status.operations.running.is_some() || record.status.endpoint.is_elastic
    };
    for record in run.records.iter().filter(is_troubled) {
        for peer in record.status.peers.iter().filter(|peer| is_lost(peer)) {
            let new = || Lost { peer, own: by_id.get(&peer.id).copied(), witnesses: Vec::new() };
            lost.entry((peer.rank, &peer.id)).or_insert_with(new).witnesses.push(record);
        }
    }
    let (alive, gone): (Vec<_>, Vec<_>) = lost.into_values().partition(Lost::was_alive);
    if !gone.is_empty() || alive.is_empty() {
        return gone.iter().map(|lost| lost.missing(run)).collect();
    }
    let both_ends: Vec<_> = alive.iter().flat_map(|lost| lost.witnesses.iter().copied().chain(lost.own)).collect();
    let summary = format!("{} were running, and their packets did not reach each other", names(&both_ends));
    let next =
        "The network or a firewall drops braid's UDP. `braid doctor` across the ranks shows between which hosts.";
    vec![Finding::new(Cause::Unreachable, summary, alive.iter().map(Lost::seen), next)]
}

/// For when no record of the attempts before says why they ended.
pub fn restarts(run: &Run) -> Option<Finding> {
    let restarts = run.records.iter().map(|record| record.status.endpoint.restarts).max().filter(|&count| count > 0)?;
    let summary = format!("torchrun restarted the job {}", count(restarts as usize, "time"));
    let evidence = ["no rank recorded a failure before that, as when one is killed between collectives".into()];
    Some(Finding::new(Cause::Failure, summary, evidence, "Read torchrun's log, which names the rank that ended first."))
}

pub fn failures(run: &Run) -> Vec<Finding> {
    let failed: Vec<_> = run.records.iter().filter(|record| record.failure.is_some()).collect();
    let was_told = |record: &Record| {
        let cause = record.failure.as_deref().unwrap_or_default();
        let mut peers = record.status.peers.iter();
        peers.any(|peer| peer.state == PeerState::Aborted || cause.contains(&format!("({})", peer.address)))
    };
    let first: Vec<_> = failed.iter().copied().filter(|record| !was_told(record)).collect();
    let finding = match (&failed[..], &first[..]) {
        ([], _) => return Vec::new(),
        (_, []) => Finding::new(
            Cause::Failure,
            format!("{} failed on word from a peer", names(&failed)),
            quotes(failed),
            "Read the log of the rank that the error names.",
        ),
        _ => Finding::new(
            Cause::Failure,
            format!("{} failed first", names(&first)),
            quotes(first.clone()),
            "Read its log.",
        ),
    };
    vec![finding.blaming(first.iter().filter_map(|record| record.status.endpoint.rank))]
}
