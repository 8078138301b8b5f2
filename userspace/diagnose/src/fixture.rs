//! Made-up records, for cases that are hard to bring about.

use braid_observe::record::{Group, Operation, Outcome, PathHistory, PathUse, Record, Sample};
use braid_observe::status::{Path, PathState, Peer, PeerState, VERSION};

/// The records of ranks whose clocks are hours apart, and that have done nothing yet.
pub fn job(world: usize) -> Vec<Record> {
    let record = |rank: usize| {
        let mut record = Record { opened_unix_us: (7 * rank as u64 % 5) << 32, ..Record::default() };
        let peer = |other: usize| Peer {
            id: format!("id{other}"),
            name: format!("rank {other}"),
            rank: Some(other),
            address: format!("10.0.0.{other}:7"),
            state: PeerState::Open,
            ..Peer::default()
        };
        record.status.peers = (0..world).filter(|&other| other != rank).map(peer).collect();
        (record.status.version, record.status.uptime_us) = (VERSION, rank as u64 * 3_000_000);
        let own = &mut record.status.endpoint;
        (own.id, own.job, own.rank, own.world) = (format!("id{rank}"), Some("job".into()), Some(rank), Some(world));
        record
    };
    (0..world).map(record).collect()
}

/// Moves `record`'s clock on by `before_ms`, and then makes a collective of `members` that lasts `lasts_ms`.
pub fn call(record: &mut Record, members: &[usize], before_ms: u64, lasts_ms: u64, outcome: Outcome) {
    let group = record.groups.iter().position(|group| group.members == members).unwrap_or_else(|| {
        record.groups.push(Group { channel: 1, members: members.into(), begun: 0 });
        record.groups.len() - 1
    });
    let begin = record.status.uptime_us + before_ms * 1000;
    record.status.uptime_us = begin + lasts_ms * 1000;
    let (begin_us, end_us) = (begin as f64, record.status.uptime_us as f64);
    let sequence = Some(record.groups[group].begun);
    record.groups[group].begun += 1;
    record.recent.push(Operation {
        group,
        name: "all_reduce".into(),
        sequence,
        peer: None,
        bytes: 8,
        begin_us,
        end_us,
        outcome,
    });
}

/// `members` come to a collective after `after_ms(rank)`, and it ends 5 ms after the last has come.
pub fn meet(records: &mut [Record], members: &[usize], mut after_ms: impl FnMut(usize) -> u64) {
    let true_ms = |record: &Record, rank: usize| record.status.uptime_us / 1000 - rank as u64 * 3000;
    let delays: Vec<_> = members.iter().map(|&rank| (rank, after_ms(rank))).collect();
    let end = delays.iter().map(|&(rank, delay)| true_ms(&records[rank], rank) + delay).max().unwrap() + 5;
    for (rank, delay) in delays {
        let lasts = end - true_ms(&records[rank], rank) - delay;
        call(&mut records[rank], members, delay, lasts, Outcome::Done);
    }
}

pub fn lose(record: &mut Record, rank: usize, state: PeerState) {
    record.failure = Some(format!("lost rank {rank}"));
    record.status.peers.iter_mut().find(|peer| peer.rank == Some(rank)).unwrap().state = state;
}

pub fn pause(record: &mut Record, paused_us: u64) {
    record.samples.push(Sample { end_us: 10_000_000, paused_us, ..Sample::default() });
}

/// Uses 256 paths to the first peer eight times each; `outcome(path)` is a use's round trip and whether it was lost.
pub fn spray(record: &mut Record, mut outcome: impl FnMut(usize) -> (u32, bool)) {
    for index in 0..256 {
        let uses = (0..8).map(|second| {
            let (rtt_us, lost) = outcome(index);
            PathUse { second, rtt_us, sent: 30_000, lost: if lost { 30_000 } else { 0 } }
        });
        record.path_histories.push(PathHistory { peer: 0, path: index, uses: uses.collect() });
        let path = Path { index, port: 1000 + index as u16, state: PathState::Usable, ..Path::default() };
        record.status.peers[0].paths.push(path);
    }
}
