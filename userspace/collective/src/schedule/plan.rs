//! A schedule with its two orders worked out, ready to be run any number of times.

use std::collections::HashMap;

use super::{Action, Buffer, Span, Step};

pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// For each step, how many others must end before it starts.
    pub blockers: Vec<usize>,
    /// For each step, those that it blocks.
    pub dependents: Vec<Vec<usize>>,
    /// The steps of each route, in order.
    pub routes: Vec<Vec<usize>>,
    pub route_of: Vec<usize>,
    pub scratch_len: usize,
}

/// The steps so far on a range that no span begins or ends inside.
#[derive(Clone, Default)]
struct History {
    writer: Option<usize>,
    readers_since: Vec<usize>,
}

impl Step {
    pub fn bytes_moved(&self) -> usize {
        if self.source().is_some() { 0 } else { self.span.len }
    }

    /// What a local step reads.
    pub fn source(&self) -> Option<Span> {
        if let Action::Copy(from) | Action::Fold(from) | Action::Combine(from, _) = self.action {
            Some(from)
        } else {
            None
        }
    }

    /// The spans that it touches, each with whether it writes there.
    pub fn accesses(&self) -> impl Iterator<Item = (Span, bool)> {
        self.source()
            .map(|from| (from, false))
            .into_iter()
            .chain([(self.span, !matches!(self.action, Action::Send(_)))])
    }
}

impl Plan {
    /// The route of the local copies.
    pub const LOCAL: usize = 0;

    pub fn new(steps: Vec<Step>) -> Self {
        let spans = || steps.iter().flat_map(Step::accesses).map(|(span, _)| span);
        let mut cuts: Vec<_> =
            spans().flat_map(|span| [(span.buffer, span.start), (span.buffer, span.end())]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let cut_at = |buffer, offset| cuts.partition_point(|&cut| cut < (buffer, offset));

        let mut histories = vec![History::default(); cuts.len()];
        let (mut blockers, mut dependents) = (Vec::new(), vec![Vec::new(); steps.len()]);
        for (index, step) in steps.iter().enumerate() {
            let mut earlier = Vec::new();
            for (span, writes) in step.accesses() {
                for history in &mut histories[cut_at(span.buffer, span.start)..cut_at(span.buffer, span.end())] {
                    earlier.extend(history.writer);
                    if writes {
                        earlier.append(&mut history.readers_since);
                        history.writer = Some(index);
                    } else {
                        history.readers_since.push(index);
                    }
                }
            }
            earlier.sort_unstable();
            earlier.dedup();
            assert!(!earlier.contains(&index), "a copy overlaps itself");
            earlier.iter().for_each(|&earlier| dependents[earlier].push(index));
            blockers.push(earlier.len());
        }

        let scratch_len = spans()
            .filter(|span| matches!(span.buffer, Buffer::Scratch | Buffer::DeviceScratch))
            .map(Span::end)
            .max()
            .unwrap_or(0);
        let (routes, route_of) = routes(&steps);
        Self { steps, blockers, dependents, routes, route_of, scratch_len }
    }
}

fn routes(steps: &[Step]) -> (Vec<Vec<usize>>, Vec<usize>) {
    let (mut routes, mut numbers) = (vec![Vec::new()], HashMap::from([(None, Plan::LOCAL)]));
    let route_of = |(index, step): (usize, &Step)| {
        let direction = match step.action {
            Action::Send(peer) => Some((peer, true)),
            Action::Receive(peer) | Action::Reduce(peer, _) => Some((peer, false)),
            Action::Copy(_) | Action::Fold(_) | Action::Combine(..) => None,
        };
        let route = *numbers.entry(direction).or_insert(routes.len());
        routes.resize_with(numbers.len(), Vec::new);
        routes[route].push(index);
        route
    };
    let route_of = steps.iter().enumerate().map(route_of).collect();
    (routes, route_of)
}
