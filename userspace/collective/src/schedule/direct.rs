//! Schedules in which nothing is forwarded: each block goes straight to the rank that it is for.

use super::span::{LAP, SEGMENT};
use super::{Action, Buffer, Span, Step, Steps, Team};

/// Neither end knows the other's length, so a block goes whole, even an empty one, and a difference shows.
pub(super) fn exchange(steps: &mut Steps, team: Team, sends: &[Option<usize>], receives: &[Option<usize>]) {
    let input = |rank: usize| sends[rank].map(|len| Span::whole(Buffer::Input(rank), len));
    let output = |rank: usize| receives[rank].map(|len| Span::whole(Buffer::Output(rank), len));
    // Each rank starts with its neighbour, so that no rank is everybody's first.
    let peers = (1..team.size()).map(|distance| team.ranks[team.ahead(distance)]);
    steps
        .list
        .extend(peers.clone().rev().filter_map(|at| Some(Step { action: Action::Receive(at), span: output(at.0)? })));
    steps.list.extend(peers.filter_map(|at| Some(Step { action: Action::Send(at), span: input(at.0)? })));
    let own = team.ranks[team.own].0;
    if let Some((from, to)) = input(own).zip(output(own)) {
        steps.copy(from, to);
    }
}

pub(super) fn all_reduce(steps: &mut Steps, team: Team, span: Span) {
    let shares: Vec<_> = span.parts(team.size()).collect();
    reduce(steps, team, &shares, shares[team.own], true);
}

/// Each rank collects every rank's data for its own block, a piece at a time, and combines them all at once. That is as
/// many bytes as a ring sends, and no partial sum is rounded for the wire. If it `spreads`, it then sends all the result.
pub(super) fn reduce(steps: &mut Steps, team: Team, blocks: &[Span], output: Span, spreads: bool) {
    let (others, longest) = (team.size() - 1, blocks.iter().map(|block| block.len).max().unwrap_or(0));
    let pieces = (longest / SEGMENT).max(1);
    // Pieces are under two segments long, and take turns in scratch memory.
    let (room, slots) = (others * longest.min(2 * SEGMENT), (2 * LAP / (SEGMENT * others.max(1))).clamp(2, 16));
    let peers = || (1..team.size()).map(|distance| (team.ahead(distance), team.behind(distance)));
    let mut add = |action, span: Span| steps.list.extend((span.len > 0).then_some(Step { action, span }));
    for piece in 0..pieces + slots {
        // A result is listed well after its piece, so that waiting for it holds up none of the next.
        if let Some(done) = piece.checked_sub(slots).filter(|_| spreads) {
            for (to, from) in peers() {
                add(Action::Send(team.ranks[to]), output.part(done, pieces));
                add(Action::Receive(team.ranks[from]), blocks[from].part(done, pieces));
            }
        }
        if piece < pieces {
            let (own, sum) = (blocks[team.own].part(piece, pieces), output.part(piece, pieces));
            let arrived = Span { len: others * sum.len, ..sum.in_slot(piece % slots, room) };
            for (index, (to, from)) in peers().enumerate() {
                add(Action::Send(team.ranks[to]), blocks[to].part(piece, pieces));
                add(
                    Action::Receive(team.ranks[from]),
                    Span { start: arrived.start + index * sum.len, len: sum.len, ..arrived },
                );
            }
            if own != sum {
                add(Action::Copy(own), sum);
            }
            if others > 0 {
                add(Action::Fold(arrived), sum);
            }
        }
    }
}
