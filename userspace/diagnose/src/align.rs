//! One time line for ranks whose clocks disagree.

use std::collections::BTreeMap;

use braid_observe::record::Outcome;

use super::finding::quantile;
use super::run::{Member, Run};
use crate::tuning::align::COMPARED;

/// Collectives that no rank leaves before all have come, so that they end at about one time everywhere.
const MEETINGS: [&str; 4] = ["all_reduce", "all_gather", "all_to_all_v", "barrier"];

/// How far `other`'s clock is behind `placed`'s.
fn lag(placed: &Member, other: &Member) -> Option<f64> {
    let lags = placed.collectives.iter().rev().filter_map(|(sequence, ours)| {
        let theirs = other.collectives.get(sequence)?;
        let met = MEETINGS.contains(&&*ours.name) && [ours, theirs].iter().all(|end| end.outcome == Outcome::Done);
        met.then_some(ours.end_us - theirs.end_us)
    });
    let lags: Vec<_> = lags.take(COMPARED).collect();
    (!lags.is_empty()).then(|| quantile(lags, 0.5))
}

/// The microseconds to add to each record's times.
pub fn offsets(run: &Run, notes: &mut Vec<String>) -> Vec<f64> {
    let groups = run.groups();
    let mut by_rank: BTreeMap<usize, f64> = BTreeMap::new();
    let (mut offsets, mut by_wall_clock) = (Vec::new(), 0);
    for record in &run.records {
        let rank = record.status.endpoint.rank;
        let offset = rank.and_then(|rank| by_rank.get(&rank).copied()).unwrap_or_else(|| {
            by_wall_clock += 1;
            record.opened_unix_us as f64 - run.records[0].opened_unix_us as f64
        });
        offsets.push(offset);
        let mut placed: Vec<_> = rank.filter(|rank| !by_rank.contains_key(rank)).into_iter().collect();
        by_rank.extend(placed.iter().map(|&rank| (rank, offset)));
        while let Some(rank) = placed.pop() {
            for members in groups.values() {
                let Some(own) = members.iter().find(|member| member.rank == rank) else { continue };
                for other in members {
                    if let Some(lag) = (!by_rank.contains_key(&other.rank)).then(|| lag(own, other)).flatten() {
                        by_rank.insert(other.rank, by_rank[&rank] + lag);
                        placed.push(other.rank);
                    }
                }
            }
        }
    }
    if by_wall_clock > 1 {
        notes.push("Some ranks share no finished collective, so the trace places them by their hosts' clocks.".into());
    }
    let earliest = offsets.iter().copied().fold(0.0, f64::min);
    offsets.into_iter().map(|offset| offset - earliest).collect()
}
