//! Ranks that keep the others waiting.

use std::collections::BTreeMap;

use braid_observe::record::{Operation, Outcome, Record, Sample};
use braid_text::show::ranks;

use super::finding::{Cause, Finding, percent, quantile};
use super::run::{Member, Run};
use crate::tuning::slow::{EXCESS_FACTOR, EXCESS_SHARE, EXCESS_US, RECENT_US};
use braid_text::show::time;

/// Time that one rank lost, of the time that was looked at.
#[derive(Clone, Copy, Default)]
struct Loss {
    lost: f64,
    span: f64,
}

impl Loss {
    fn share(self) -> f64 {
        (self.lost / self.span.max(1.0)).min(1.0)
    }
}

/// Which of `losses` stand out, and the share that is usual. That is the lower quartile: a whole host may be slow.
fn outliers(losses: &[Loss]) -> (Vec<usize>, f64) {
    let usual = quantile(losses.iter().map(|loss| loss.share()), 0.25);
    let stands_out = |loss: Loss| {
        let excess = loss.share() - usual;
        excess >= EXCESS_SHARE && loss.share() >= EXCESS_FACTOR * usual && excess * loss.span >= EXCESS_US
    };
    ((0..losses.len()).filter(|&at| stands_out(losses[at])).collect(), usual)
}

/// For each of a record's operations, by its beginning, how long the rank had been in no operation until then.
fn time_outside(record: &Record) -> BTreeMap<u64, f64> {
    let (mut outside, mut busy_until) = (0.0, 0.0_f64);
    let mark = |operation: &Operation| {
        outside += (operation.begin_us - busy_until).max(0.0);
        // A receive that is posted early and ends late says nothing of what the rank did meanwhile.
        busy_until =
            busy_until.max(if operation.outcome == Outcome::Done { operation.end_us } else { operation.begin_us });
        (operation.begin_us.to_bits(), outside)
    };
    record.recent.iter().map(mark).collect()
}

/// One rank at one collective.
struct Arrival {
    /// Since it began the group's previous one: all the time, and that spent in no operation.
    span: f64,
    outside: f64,
    inside: f64,
}

/// The collectives that every member finished, as it did the one before.
fn arrivals(members: &[Member]) -> Vec<Vec<Arrival>> {
    let outside: Vec<_> = members.iter().map(|member| time_outside(member.record)).collect();
    let arrival = |sequence: u64, (member, outside): (&Member, &BTreeMap<u64, f64>)| {
        let done = |sequence| member.collectives.get(&sequence).filter(|operation| operation.outcome == Outcome::Done);
        let (previous, this) = (done(sequence.checked_sub(1)?)?, done(sequence)?);
        Some(Arrival {
            span: this.begin_us - previous.begin_us,
            outside: outside[&this.begin_us.to_bits()] - outside[&previous.begin_us.to_bits()],
            inside: this.end_us - this.begin_us,
        })
    };
    let sequences = members[0].collectives.keys().filter(|_| members.len() > 1);
    sequences.filter_map(|&at| members.iter().zip(&outside).map(|member| arrival(at, member)).collect()).collect()
}

pub fn can_compare(run: &Run) -> bool {
    run.groups().values().any(|members| !arrivals(members).is_empty())
}

/// A rank is late by as much as it both spent longer on its own work than another and waited less than another. A slow
/// network makes some ranks wait less too, but not work longer.
fn late(members: &[Member]) -> Vec<(usize, f64, String)> {
    let arrivals = arrivals(members);
    let mut losses = vec![Loss::default(); members.len()];
    let mut worst = vec![0.0_f64; members.len()];
    for collective in &arrivals {
        let least_outside = collective.iter().map(|arrival| arrival.outside).fold(f64::INFINITY, f64::min);
        let most_inside = collective.iter().map(|arrival| arrival.inside).fold(0.0, f64::max);
        for (at, arrival) in collective.iter().enumerate() {
            let lateness = (arrival.outside - least_outside).min(most_inside - arrival.inside);
            losses[at] = Loss { lost: losses[at].lost + lateness, span: losses[at].span + arrival.span };
            worst[at] = worst[at].max(lateness);
        }
    }
    let (slow, usual) = outliers(&losses);
    let tell = |at: usize| {
        let loss = losses[at];
        let text = format!(
            "over {} collectives of {} it was still at its own work for {} of {} ({}; others {}) while other ranks \
             waited, at worst for {}",
            arrivals.len(),
            ranks(members.iter().map(|member| member.rank)),
            time(loss.lost),
            time(loss.span),
            percent(loss.share()),
            percent(usual),
            time(worst[at]),
        );
        (members[at].rank, loss.share(), text)
    };
    slow.into_iter().map(tell).collect()
}

/// Ranks that lost time by `measure`, which the others did not. This also sees a rank that is held up inside a call.
fn held_up(run: &Run, measure: fn(&Sample) -> u64, how: &str) -> Vec<(usize, String)> {
    let loss = |record: &Record| {
        let since = record.samples.last()?.end_us.saturating_sub(RECENT_US);
        let recent: Vec<_> = record.samples.iter().filter(|sample| sample.end_us >= since).collect();
        let span = recent.last()?.end_us.saturating_sub(recent.first()?.begin_us) as f64;
        Some((
            record.status.endpoint.rank?,
            Loss { lost: recent.iter().map(|&sample| measure(sample) as f64).sum(), span },
        ))
    };
    let (ranks, losses): (Vec<_>, Vec<_>) = run.records.iter().filter_map(loss).unzip();
    let (slow, usual) = outliers(&losses);
    let tell = |at: usize| {
        let (lost, span, share) = (time(losses[at].lost), time(losses[at].span), percent(losses[at].share()));
        (ranks[at], format!("{how} for {lost} of {span} ({share}; others {})", percent(usual)))
    };
    slow.into_iter().map(tell).collect()
}

pub fn examine(run: &Run) -> Vec<Finding> {
    let mut lateness: Vec<_> = run.groups().values().flat_map(|members| late(members)).collect();
    // Of the groups in which a rank is late, the worst is kept.
    lateness.sort_by(|a, b| a.1.total_cmp(&b.1));
    let lateness: BTreeMap<_, _> = lateness.into_iter().map(|(rank, _, text)| (rank, text)).collect();
    let mut held: BTreeMap<usize, Vec<String>> = BTreeMap::new();
    let paused = held_up(run, |sample| sample.paused_us, "its whole process did not run");
    let starved = held_up(run, |sample| sample.starved_us, "its main thread waited for a core");
    paused.into_iter().chain(starved).for_each(|(rank, text)| held.entry(rank).or_default().push(text));

    let finding = |rank: usize| {
        let next = match held.contains_key(&rank) {
            true => {
                "Look on its host for a CPU limit (nr_throttled in the cgroup's cpu.stat), other work on its cores, or \
                     swapping."
            }
            false => {
                "The time goes between its calls, not on the network: profile its data loading and its GPU, and check \
                      that it has no more work than the others."
            }
        };
        let evidence = held.get(&rank).into_iter().flatten().chain(lateness.get(&rank)).cloned();
        Finding::new(Cause::SlowRank, format!("{} holds the others up", run.locate(rank)), evidence, next)
            .blaming([rank])
    };
    run.ranks().filter(|rank| held.contains_key(rank) || lateness.contains_key(rank)).map(finding).collect()
}
