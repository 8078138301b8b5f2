//! Rings: at each hop a rank forwards what it took in at the hop before. Blocks are listed in the team's order.

use super::span::{lap_room, laps_of};
use super::{Action, Span, Steps, Team};

/// Partial sums take turns in scratch memory: one arriving, one leaving, and one that waits for its acknowledgement.
const SLOTS: usize = 3;

pub(super) fn all_reduce(steps: &mut Steps, team: Team, span: Span) {
    for lap in steps.laps(span, team.size()) {
        let shares: Vec<_> = lap.parts(team.size()).collect();
        reduce_shares(steps, team, &shares);
        spread_shares(steps, team, &shares);
    }
}

/// Leaves each rank with the whole sum of its own share, and partial sums in the others.
pub(super) fn reduce_shares(steps: &mut Steps, team: Team, shares: &[Span]) {
    let mut arriving = 0;
    for hop in 1..team.size() {
        arriving += team.count(team.behind(hop));
        let counts = [team.count(team.own), arriving];
        steps.add(Action::Send(team.ranks[team.ahead(1)]), shares[team.behind(hop)]);
        steps.add(Action::Reduce(team.ranks[team.behind(1)], counts), shares[team.behind(hop + 1)]);
    }
}

pub(super) fn spread_shares(steps: &mut Steps, team: Team, shares: &[Span]) {
    for hop in 1..team.size() {
        steps.add(Action::Send(team.ranks[team.ahead(1)]), shares[team.behind(hop - 1)]);
        steps.add(Action::Receive(team.ranks[team.behind(1)]), shares[team.behind(hop)]);
    }
}

pub(super) fn all_gather(steps: &mut Steps, team: Team, blocks: &[Span]) {
    if steps.is_far {
        return spread_shares(steps, team, blocks);
    }
    laps_of(blocks).for_each(|(shares, _)| spread_shares(steps, team, &shares));
}

pub(super) fn reduce_scatter(steps: &mut Steps, team: Team, inputs: &[Span], output: Span) {
    if team.size() == 1 {
        return steps.copy(inputs[0], output);
    }
    let (room, mut slot) = (lap_room(inputs), 0);
    for (inputs, cut) in laps_of(inputs) {
        let mut sum = inputs[team.behind(1)];
        for hop in 1..team.size() {
            steps.add(Action::Send(team.ranks[team.ahead(1)]), sum);
            let input = inputs[team.behind(hop + 1)];
            sum = if hop + 1 == team.size() { cut(output) } else { input.in_slot(slot, room) };
            slot = (slot + 1) % SLOTS;
            steps.copy(input, sum);
            steps.add(Action::Reduce(team.ranks[team.behind(1)], [1, hop as u32]), sum);
        }
    }
}
