//! Pipelined trees. A chain is the tree whose ranks have one child each.

use braid::Rank;

use super::span::{CUT, LAP};
use super::{Action, SEGMENT, Span, Steps, Team};

pub(super) struct Family {
    parent: Option<Rank>,
    /// Each with the number of ranks in its subtree.
    children: Vec<(Rank, u32)>,
}

impl Team<'_> {
    /// Each subtree is a run of neighbours headed by its first, so few edges leave a cluster.
    pub(super) fn family(self, root: Rank, fan_out: usize) -> Family {
        let from_root = Team::new(self.ranks, root);
        let rank_at = |place: usize| self.ranks[from_root.ahead(place)];
        let own = self.behind(from_root.own);
        let (mut parent, mut subtree) = (None, 0..self.size());
        loop {
            let (head, end) = (subtree.start, subtree.end);
            let width = (end - head - 1).div_ceil(fan_out).max(1);
            if head == own {
                let child = |start: usize| (rank_at(start), width.min(end - start) as u32);
                return Family { parent, children: (head + 1..end).step_by(width).map(child).collect() };
            }
            let start = own - (own - head - 1) % width;
            (parent, subtree) = (Some(rank_at(head)), start..end.min(start + width));
        }
    }
}

pub(super) fn all_reduce(steps: &mut Steps, team: Team, span: Span) {
    let family = team.family(team.ranks[0], 2);
    sum_upwards(steps, &family, span);
    broadcast(steps, &family, span);
}

pub(super) fn reduce(steps: &mut Steps, family: &Family, span: Span) {
    if family.parent.is_none() || family.children.is_empty() {
        return sum_upwards(steps, family, span);
    }
    // A rank in the middle must leave its buffer as it is. Its sums take turns in scratch memory.
    let room = 2 * SEGMENT + CUT;
    for (index, segment) in span.segments().enumerate() {
        let sum = segment.in_slot(index % (LAP / SEGMENT), room);
        steps.list.push(super::Step { action: Action::Copy(segment), span: sum });
        steps.list.extend(upwards(family).map(|action| super::Step { action, span: sum }));
    }
}

fn upwards(family: &Family) -> impl Iterator<Item = Action> {
    let reduce =
        |held: &mut u32, &(child, count)| Some(Action::Reduce(child, [std::mem::replace(held, *held + count), count]));
    family.children.iter().scan(1, reduce).chain(family.parent.map(Action::Send))
}

fn sum_upwards(steps: &mut Steps, family: &Family, span: Span) {
    upwards(family).for_each(|action| steps.add(action, span));
}

pub(super) fn broadcast(steps: &mut Steps, family: &Family, span: Span) {
    family.parent.into_iter().for_each(|parent| steps.add(Action::Receive(parent), span));
    family.children.iter().for_each(|&(child, _)| steps.add(Action::Send(child), span));
}
