//! Schedules of about log₂(ranks) rounds, in which the distance to the partner doubles or halves.

use super::span::{lap_room, laps_of};
use super::{Action, Span, Steps, Team};
use crate::reduce::Counts;

/// 1, 2, 4 and so on, below `size`.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

/// The ranks in this member's partial result and in its partner's, when each has met all that are nearer than `distance`.
fn counts_at(team: Team, distance: usize) -> Counts {
    [team.own, team.own ^ distance].map(|place| (0..distance).map(|near| team.count(place ^ near)).sum())
}

/// Runs an all-reduce that needs a power of two of ranks. Each rank too many works through its neighbour.
fn folded(steps: &mut Steps, team: Team, span: Span, all_reduce: impl FnOnce(&mut Steps, Team)) {
    let paired = 2 * (team.size() - (1 << team.size().ilog2()));
    let is_extra = |place: usize| place < paired && place % 2 == 1;
    let neighbour = (team.own < paired).then(|| team.ranks[team.own ^ 1]);
    if let Some(neighbour) = neighbour.filter(|_| is_extra(team.own)) {
        steps.add(Action::Send(neighbour), span);
        return steps.add(Action::Receive(neighbour), span);
    }
    let member =
        |place| (team.ranks[place], team.count(place) + if place < paired { team.count(place + 1) } else { 0 });
    let (core, counts): (Vec<_>, Vec<_>) = (0..team.size()).filter(|&place| !is_extra(place)).map(member).unzip();
    neighbour.into_iter().for_each(|extra| steps.add(Action::Reduce(extra, counts_at(team, 1)), span));
    all_reduce(steps, Team { counts: &counts, ..Team::new(&core, team.ranks[team.own]) });
    neighbour.into_iter().for_each(|extra| steps.add(Action::Send(extra), span));
}

pub(super) fn all_reduce(steps: &mut Steps, team: Team, span: Span) {
    folded(steps, team, span, |steps, core| {
        for lap in span.laps(1) {
            for distance in distances(core.size()) {
                let partner = core.ranks[core.own ^ distance];
                // What is being sent must not change, and the partner's sum is arriving at the same time.
                let copy = lap.in_slot(0, 0);
                steps.copy(lap, copy);
                steps.add(Action::Send(partner), copy);
                steps.add(Action::Reduce(partner, counts_at(core, distance)), lap);
            }
        }
    });
}

/// The largest halves go to the nearest partners.
pub(super) fn halving_all_reduce(steps: &mut Steps, team: Team, span: Span) {
    folded(steps, team, span, |steps, core| {
        let (mut kept, mut rounds) = (span, Vec::new());
        for distance in distances(core.size()) {
            let (partner, side) = (core.ranks[core.own ^ distance], usize::from(core.own & distance != 0));
            let given = kept.part(1 - side, 2);
            kept = kept.part(side, 2);
            steps.add(Action::Send(partner), given);
            steps.add(Action::Reduce(partner, counts_at(core, distance)), kept);
            rounds.push((partner, kept, given));
        }
        for (partner, kept, given) in rounds.into_iter().rev() {
            steps.add(Action::Send(partner), kept);
            steps.add(Action::Receive(partner), given);
        }
    });
}

/// A rank that has the blocks of the next `distance` ranks gets as many more from the rank after those.
pub(super) fn all_gather(steps: &mut Steps, team: Team, blocks: &[Span]) {
    for distance in distances(team.size()) {
        for offset in 0..distance.min(team.size() - distance) {
            steps.add(Action::Send(team.ranks[team.behind(distance)]), blocks[team.ahead(offset)]);
            steps.add(Action::Receive(team.ranks[team.ahead(distance)]), blocks[team.ahead(distance + offset)]);
        }
    }
}

/// [`all_gather`] backwards.
pub(super) fn reduce_scatter(steps: &mut Steps, team: Team, inputs: &[Span], output: Span) {
    let room = lap_room(inputs);
    for (mut sums, cut) in laps_of(inputs) {
        steps.copy(sums[team.own], cut(output));
        sums[team.own] = cut(output);
        // The ranks in each sum, by how far ahead its owner is. It is the same list on every rank.
        let mut held = vec![1; team.size()];
        for distance in distances(team.size()).rev() {
            for offset in 0..distance.min(team.size() - distance) {
                steps.add(Action::Send(team.ranks[team.ahead(distance)]), sums[team.ahead(distance + offset)]);
                let sum = &mut sums[team.ahead(offset)];
                let writable = if offset == 0 { *sum } else { sum.in_slot(offset - 1, room) };
                steps.copy(std::mem::replace(sum, writable), writable);
                let counts = [held[offset], held[distance + offset]];
                steps.add(Action::Reduce(team.ranks[team.behind(distance)], counts), writable);
                held[offset] += counts[1];
            }
        }
    }
}
