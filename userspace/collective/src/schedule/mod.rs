//! What one rank sends and receives in one collective, as data.
//!
//! A schedule is a list of steps on spans of the buffers. Only two orders bind. Steps whose spans overlap run one after
//! another, unless both only read. And the steps of a *route* (to one peer, from one peer, or the local copies) start
//! in the order listed. So the nth send to a peer meets its nth receive, and every sum is taken in a fixed order
//! however the packets arrive.

mod direct;
mod doubling;
mod hierarchical;
mod offload;
mod plan;
mod ring;
mod span;
#[cfg(test)]
mod tests;
mod tree;

use std::time::Duration;

use braid::Rank;

pub(crate) use self::offload::offloaded;
pub(crate) use self::plan::Plan;
pub(crate) use self::span::{Buffer, SEGMENT, Span};
use crate::algorithm::Algorithm;
use crate::reduce::Counts;
use crate::signature::digest;
use crate::tuning::executor::WINDOW;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Send(Rank),
    /// Overwrites the span.
    Receive(Rank),
    /// Combines the message into the span. Each holds the data of so many ranks.
    Reduce(Rank, Counts),
    /// Overwrites the span with this one.
    Copy(Span),
    /// Combines into the span every other rank's data for it, which lie end to end in this one.
    Fold(Span),
    /// Like `Reduce`, with a message that has landed in this span.
    Combine(Span, Counts),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub action: Action,
    pub span: Span,
}

/// A collective's buffers. Lists have a length for each rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Task {
    /// In output 0, as for the next two.
    AllReduce {
        len: usize,
    },
    /// Writes only on the root.
    Reduce {
        len: usize,
        root: Rank,
    },
    Broadcast {
        len: usize,
        root: Rank,
    },
    /// Among the outputs.
    AllGather {
        lens: Vec<usize>,
    },
    /// From the inputs to output 0, which holds this rank's own input already if `in_place`.
    ReduceScatter {
        lens: Vec<usize>,
        in_place: bool,
    },
    /// Input `j` goes to rank `j` and output `j` comes from it. `None` is no message.
    Exchange {
        sends: Vec<Option<usize>>,
        receives: Vec<Option<usize>>,
    },
}

/// The ranks in the order of their locality.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// Ranks that are near each other, such as those of a host or a rack.
    pub clusters: Vec<Vec<Rank>>,
    /// The clusters end to end.
    pub order: Vec<Rank>,
    pub digest: u64,
    /// The longest between two clusters, if they are sites far apart. Otherwise zero.
    pub round_trip: Duration,
}

impl Layout {
    pub fn new(clusters: Vec<Vec<Rank>>) -> Self {
        let words = clusters.iter().flat_map(|cluster| cluster.iter().map(|rank| rank.0).chain([usize::MAX]));
        Self { order: clusters.concat(), digest: digest(words), clusters, round_trip: Duration::ZERO }
    }

    pub fn apart(self, round_trip: Duration) -> Self {
        Self { digest: self.digest ^ u64::from(!round_trip.is_zero()), round_trip, ..self }
    }

    pub fn is_far(&self) -> bool {
        !self.round_trip.is_zero()
    }

    pub fn in_rank_order(world: usize) -> Self {
        Self::new(vec![(0..world).map(Rank).collect()])
    }
}

/// `rank`'s steps. `algorithm` must be one of the task's.
pub(crate) fn build(task: &Task, algorithm: Algorithm, layout: &Layout, rank: Rank) -> Vec<Step> {
    let mut steps = Steps { list: Vec::new(), segment: segment_for(task, algorithm, layout), is_far: layout.is_far() };
    let team = Team::new(&layout.order, rank);
    let whole = |len| Span::whole(Buffer::Output(0), len);
    let blocks = |buffer: fn(usize) -> Buffer, lens: &[usize]| -> Vec<_> {
        layout.order.iter().map(|rank| Span::whole(buffer(rank.0), lens[rank.0])).collect()
    };
    let fan_out = if algorithm == Algorithm::Ring { 1 } else { 2 };
    match task {
        &Task::AllReduce { len } => match algorithm {
            Algorithm::RecursiveDoubling => doubling::all_reduce(&mut steps, team, whole(len)),
            Algorithm::HalvingDoubling => doubling::halving_all_reduce(&mut steps, team, whole(len)),
            Algorithm::Direct => direct::all_reduce(&mut steps, team, whole(len)),
            Algorithm::Tree => tree::all_reduce(&mut steps, team, whole(len)),
            Algorithm::Hierarchical => hierarchical::all_reduce(&mut steps, layout, rank, whole(len)),
            _ => ring::all_reduce(&mut steps, team, whole(len)),
        },
        &Task::Reduce { len, root } => tree::reduce(&mut steps, &team.family(root, fan_out), whole(len)),
        &Task::Broadcast { len, root } => tree::broadcast(&mut steps, &team.family(root, fan_out), whole(len)),
        Task::AllGather { lens } => match algorithm {
            Algorithm::Ring => ring::all_gather(&mut steps, team, &blocks(Buffer::Output, lens)),
            _ => doubling::all_gather(&mut steps, team, &blocks(Buffer::Output, lens)),
        },
        Task::ReduceScatter { lens, in_place } => {
            let (mut inputs, output) = (blocks(Buffer::Input, lens), whole(lens[rank.0]));
            if *in_place {
                inputs[team.own] = output;
            }
            match algorithm {
                Algorithm::Ring => ring::reduce_scatter(&mut steps, team, &inputs, output),
                Algorithm::Direct => direct::reduce(&mut steps, team, &inputs, output, false),
                _ => doubling::reduce_scatter(&mut steps, team, &inputs, output),
            }
        }
        Task::Exchange { sends, receives } => direct::exchange(&mut steps, team, sends, receives),
    }
    steps.list
}

/// Between two ranks nothing is forwarded. Otherwise each rank's share of a lap keeps at least four segments.
fn segment_for(task: &Task, algorithm: Algorithm, layout: &Layout) -> usize {
    let world = layout.order.len();
    match (task, algorithm) {
        // Each is answered as soon as it is whole, and a route's window holds all of a share.
        (Task::AllReduce { len }, _) if layout.is_far() => {
            (len / (WINDOW * world)).clamp(span::SEGMENT, span::LONG_SEGMENT)
        }
        (Task::AllReduce { .. }, _) if world == 2 => span::LONG_SEGMENT,
        (Task::AllReduce { len }, Algorithm::Ring) => (len / (8 * world)).clamp(span::SEGMENT, span::LAP / 4),
        _ => span::SEGMENT,
    }
}

/// Ranks in a circle, and the place of the one whose steps are being listed.
#[derive(Clone, Copy)]
struct Team<'a> {
    ranks: &'a [Rank],
    own: usize,
    /// For each place, the ranks whose data it starts with. Empty if that is one for all.
    counts: &'a [u32],
}

impl<'a> Team<'a> {
    fn new(ranks: &'a [Rank], rank: Rank) -> Self {
        let own = ranks.iter().position(|&member| member == rank).expect("a rank is in its own team");
        Self { ranks, own, counts: &[] }
    }

    fn count(self, place: usize) -> u32 {
        self.counts.get(place).copied().unwrap_or(1)
    }

    fn size(self) -> usize {
        self.ranks.len()
    }

    fn ahead(self, places: usize) -> usize {
        (self.own + places) % self.size()
    }

    fn behind(self, places: usize) -> usize {
        self.ahead(self.size() - places % self.size())
    }
}

/// Both ends know every length, so these cut a span into the same segments, and leave out an empty one.
struct Steps {
    list: Vec<Step>,
    segment: usize,
    is_far: bool,
}

impl Steps {
    /// For a schedule that needs no scratch memory. Far apart, each lap would cost a round trip, so there is one.
    fn laps(&self, span: Span, ranks: usize) -> impl Iterator<Item = Span> + use<> {
        span.laps(if self.is_far { span.len.div_ceil(span::LAP).max(1) } else { ranks })
    }

    fn add(&mut self, action: Action, span: Span) {
        self.list.extend(span.segments_of(self.segment).map(|span| Step { action, span }));
    }

    fn copy(&mut self, from: Span, to: Span) {
        let pairs = from.segments_of(self.segment).zip(to.segments_of(self.segment)).filter(|(from, to)| from != to);
        self.list.extend(pairs.map(|(from, span)| Step { action: Action::Copy(from), span }));
    }
}
