//! Operations that did not finish, and whom they were waiting for.

use std::collections::{BTreeMap, BTreeSet};

use braid_observe::record::{Operation, Outcome, Reason, Record};
use braid_observe::status::PeerState;
use braid_text::show::ranks;

use super::finding::{Cause, Finding};
use super::run::{Member, Run};
use crate::tuning::stuck::{FAILED_US, RECEIVING_US, RUNNING_US};
use braid_text::show::{bytes, time};

/// The collectives to which every rank gives the same size.
const EVEN: [&str; 5] = ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"];

/// An operation that some ranks are in, and others may not have come to.
struct Wait<'a> {
    what: String,
    waiters: Vec<(usize, &'a Operation)>,
    /// Ranks whose records show that they never began it, and ranks without a record.
    behind: Vec<usize>,
    unknown: Vec<usize>,
}

fn lasted(operation: &Operation) -> f64 {
    operation.end_us - operation.begin_us
}

fn has_waited(operation: &Operation) -> bool {
    match operation.outcome {
        Outcome::Done => false,
        Outcome::Failed => lasted(operation) >= FAILED_US,
        Outcome::Running => lasted(operation) >= if operation.peer.is_some() { RECEIVING_US } else { RUNNING_US },
    }
}

fn call(operation: &Operation) -> String {
    match operation.bytes {
        0 => operation.name.to_string(),
        size => format!("{} of {}", operation.name, bytes(size)),
    }
}

fn has_left(run: &Run, rank: usize) -> bool {
    let saw_it_close = |record: &Record| {
        record.status.peers.iter().any(|peer| peer.rank == Some(rank) && peer.state == PeerState::Closed)
    };
    run.of_rank(rank).map_or_else(|| run.records.iter().any(saw_it_close), |own| own.reason == Reason::Exit)
}

impl Wait<'_> {
    fn absent(&self) -> impl Iterator<Item = usize> {
        self.behind.iter().chain(&self.unknown).copied()
    }

    fn evidence(&self) -> String {
        let longest = self.waiters.iter().map(|(_, operation)| lasted(operation)).fold(0.0, f64::max);
        format!("{} waited up to {} in {}", ranks(self.waiters.iter().map(|&(rank, _)| rank)), time(longest), self.what)
    }
}

pub fn examine(run: &Run) -> Vec<Finding> {
    let (mut mismatches, mut waits) = (Vec::new(), Vec::new());
    for ((_, all), members) in run.groups() {
        let unfinished =
            members.iter().flat_map(|member| &member.collectives).filter(|(_, op)| op.outcome != Outcome::Done);
        let Some(sequence) = unfinished.map(|(&sequence, _)| sequence).min() else { continue };
        let calls: Vec<_> = members.iter().filter_map(|m| Some((m.rank, *m.collectives.get(&sequence)?))).collect();
        let place = format!("collective {sequence} of {}", ranks(all.iter().copied()));
        mismatches.extend(mismatch(&calls, &place));
        let waiters: Vec<_> = calls.into_iter().filter(|(_, operation)| operation.outcome != Outcome::Done).collect();
        let has_begun = |member: &&Member| member.begun > sequence;
        let arrived: BTreeSet<_> = members.iter().filter(has_begun).map(|member| member.rank).collect();
        let others = all.iter().filter(|rank| !arrived.contains(rank));
        let (behind, unknown) = others.partition(|&&rank| run.of_rank(rank).is_some());
        waits.push(Wait { what: format!("{}, {place}", call(waiters[0].1)), waiters, behind, unknown });
    }
    for (rank, record) in run.records.iter().filter_map(|record| Some((record.status.endpoint.rank?, record))) {
        let unfinished = record.recent.iter().filter(|operation| operation.outcome != Outcome::Done);
        for (peer, operation) in unfinished.filter_map(|operation| Some((operation.peer?, operation))) {
            let (behind, unknown) = [peer].iter().partition(|&&peer| run.of_rank(peer).is_some());
            let what = format!("{} with rank {peer}", call(operation));
            waits.push(Wait { what, waiters: vec![(rank, operation)], behind, unknown });
        }
    }
    waits.retain(|wait| {
        let has_failed = wait.waiters.iter().any(|(_, operation)| operation.outcome == Outcome::Failed);
        wait.waiters.iter().any(|(_, operation)| has_waited(operation))
            || (has_failed && wait.absent().any(|rank| has_left(run, rank)))
    });
    if mismatches.is_empty() { blame(run, &waits).into_iter().collect() } else { mismatches }
}

fn mismatch(calls: &[(usize, &Operation)], place: &str) -> Option<Finding> {
    let mut sides: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (rank, operation) in calls {
        let size = EVEN.contains(&&*operation.name).then_some(operation.bytes).filter(|&size| size > 0);
        sides.entry((&operation.name, size)).or_default().push(*rank);
    }
    let most = sides.values().map(Vec::len).max().filter(|_| sides.len() > 1)?;
    let evidence = sides.iter().map(|((name, size), side)| {
        format!(
            "{} called {name}{}",
            ranks(side.clone()),
            size.map(|size| format!(" of {size} bytes")).unwrap_or_default()
        )
    });
    let next = "Every rank must make the same calls in the same order: look for a branch or a shape that depends on \
                the rank or its data.";
    let finding = Finding::new(Cause::Mismatch, format!("the ranks made different calls as {place}"), evidence, next);
    Some(finding.blaming(sides.values().filter(|side| side.len() < most).flatten().copied()))
}

/// A rank that is itself waiting elsewhere only passes the delay on.
fn blame(run: &Run, waits: &[Wait]) -> Option<Finding> {
    if waits.is_empty() {
        return None;
    }
    let waiting: BTreeSet<usize> = waits.iter().flat_map(|wait| &wait.waiters).map(|&(rank, _)| rank).collect();
    let behind: BTreeSet<usize> = waits.iter().flat_map(|wait| wait.behind.iter().copied()).collect();
    let unknown: BTreeSet<usize> = waits.iter().flat_map(|wait| wait.unknown.iter().copied()).collect();
    let left: BTreeSet<usize> = behind.union(&unknown).copied().filter(|&rank| has_left(run, rank)).collect();
    let idle: BTreeSet<usize> = behind.difference(&waiting).copied().collect();
    let evidence = waits.iter().map(Wait::evidence);
    let missing = |culprits: BTreeSet<usize>, what: &str, next: &str| {
        let about = culprits.iter().map(|&rank| last_seen(run, rank));
        let wanted = waits.iter().filter(|wait| wait.absent().any(|rank| culprits.contains(&rank)));
        let summary = format!("{} {what}", ranks(culprits.clone()));
        let evidence: Vec<_> = wanted.map(Wait::evidence).take(2).chain(about).collect();
        Finding::new(Cause::MissingRank, summary, evidence, next).blaming(culprits)
    };
    let look = "See where it is: `py-spy dump --pid PID` or `gdb -p PID` on its host. Look for a stuck data loader, or \
                a branch that skips the call.";
    Some(if !left.is_empty() {
        missing(left, "left while the others still needed it", "Read the end of its log, and look for uneven data.")
    } else if !idle.is_empty() {
        missing(idle, "never arrived where the others waited", look)
    } else if !unknown.is_empty() && unknown.len() <= run.records.len() {
        missing(unknown, "left no record, and the others waited for it", look)
    } else if !unknown.is_empty() {
        let summary = format!("the job is stuck, and there is no record of {}", ranks(unknown));
        let next = "Run `braid diagnose --save DIR` on every host, gather the directories, and diagnose them together.";
        Finding::new(Cause::Hang, summary, evidence, next)
    } else if !behind.is_empty() {
        let summary = format!("{} wait for each other in different operations", ranks(behind.clone()));
        let next = "Ranks that share several groups must call them in one order, and each receive needs its send.";
        Finding::new(Cause::Mismatch, summary, evidence, next).blaming(behind)
    } else if run.records.iter().all(|record| record.failure.is_none()) {
        let next = "`braid top` shows whether its bytes still move; if so, it is only large or the network slow.";
        Finding::new(Cause::Hang, "every rank is in an operation that has not finished".into(), evidence, next)
    } else {
        return None;
    })
}

fn last_seen(run: &Run, rank: usize) -> String {
    let story = run.of_rank(rank).map_or("has no record here".into(), |own| match own.recent.last() {
        Some(last) => {
            let since = time((own.status.uptime_us as f64 - last.end_us).max(0.0));
            format!("last called {}, which ended {since} before its record", call(last))
        }
        None => "had made no call".into(),
    });
    format!("{} {story}", run.locate(rank))
}
