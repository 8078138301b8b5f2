//! Runs every rank's plan on symbols, with no network.

use std::collections::{BTreeMap, HashMap};

use braid::Rank;

use crate::reduce::Counts;
use crate::schedule::{Action, Buffer, Plan, Span};

/// What a run of bytes holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// Whose data is in it, a bit each.
    pub ranks: u64,
    /// Which of their blocks it came from, and where in that it starts.
    pub block: usize,
    pub offset: usize,
    /// A digest of the order of summing.
    pub order: u64,
}

impl Value {
    pub fn of(Rank(rank): Rank, block: usize) -> Self {
        Self { ranks: 1 << rank, block, offset: 0, order: rank as u64 + 1 }
    }

    /// Commutative but not associative, as floating-point addition is.
    fn add(self, other: Self, counts: Counts) -> Self {
        assert_eq!([self.ranks, other.ranks].map(u64::count_ones), counts, "an average would be weighted wrongly");
        assert_eq!(self.ranks & other.ranks, 0, "a rank was counted twice");
        assert_eq!((self.block, self.offset), (other.block, other.offset), "different positions were added");
        let order = self.order.wrapping_add(other.order).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        Self { ranks: self.ranks | other.ranks, order, ..self }
    }

    fn skip(self, len: usize) -> Self {
        Self { offset: self.offset + len, ..self }
    }
}

/// Lengths and values, end to end, with no two that could be one.
pub type Runs = Vec<(usize, Value)>;

/// One rank's buffers, as runs by where they start. Reading a gap is a fault.
#[derive(Default)]
pub struct Memory(BTreeMap<(Buffer, usize), (usize, Value)>);

impl Memory {
    pub fn read(&self, span: Span) -> Runs {
        let (mut runs, mut at) = (Runs::new(), span.start);
        while at < span.end() {
            let (&(buffer, start), &(len, value)) = self.0.range(..=(span.buffer, at)).next_back().expect("a gap");
            assert!(buffer == span.buffer && at < start + len, "{span:?} was never written");
            let (len, value) = (span.end().min(start + len) - at, value.skip(at - start));
            match runs.last_mut() {
                Some((last_len, last)) if last.skip(*last_len) == value => *last_len += len,
                _ => runs.push((len, value)),
            }
            at += len;
        }
        runs
    }

    pub fn write(&mut self, buffer: Buffer, mut at: usize, runs: Runs) {
        for (len, value) in runs.into_iter().filter(|(len, _)| *len > 0) {
            self.cut(buffer, at);
            self.cut(buffer, at + len);
            self.0.extract_if((buffer, at)..(buffer, at + len), |_, _| true).for_each(drop);
            self.0.insert((buffer, at), (len, value));
            at += len;
        }
    }

    fn cut(&mut self, buffer: Buffer, at: usize) {
        let before = self.0.range_mut((buffer, 0)..(buffer, at)).next_back();
        if let Some((&(_, start), (len, value))) = before.filter(|((_, start), (len, _))| at < start + len) {
            let rest = (start + *len - at, value.skip(at - start));
            *len = at - start;
            self.0.insert((buffer, at), rest);
        }
    }

    fn reduce(&mut self, span: Span, arrived: Runs, counts: Counts) {
        let mut start = span.start;
        for (len, mut theirs) in arrived {
            for (len, own) in self.read(Span { start, len, ..span }) {
                self.write(span.buffer, start, vec![(len, own.add(theirs, counts))]);
                (start, theirs) = (start + len, theirs.skip(len));
            }
        }
    }
}

/// Uses the harshest transport: a send ends only when its receive runs, one at a time for each peer, and its bytes are
/// read only then. Routes move in a random order, so steps that conflict and are not ordered give wrong values.
pub fn simulate(plans: &[Plan], memories: &mut [Memory], seed: u64) {
    let mut blockers: Vec<_> = plans.iter().map(|plan| plan.blockers.clone()).collect();
    let mut started: Vec<_> = plans.iter().map(|plan| vec![0; plan.routes.len()]).collect();
    let routes_of = |(rank, plan): (usize, &Plan)| (0..plan.routes.len()).map(move |route| (rank, route));
    let mut routes: Vec<_> = plans.iter().enumerate().flat_map(routes_of).collect();
    // The step of each send in flight, by sender and receiver.
    let (mut wire, mut random) = (HashMap::new(), fastrand::Rng::with_seed(seed));
    while !routes.is_empty() {
        random.shuffle(&mut routes);
        let mut moved = false;
        for &(rank, route) in &routes {
            let next = plans[rank].routes[route].get(started[rank][route]);
            let Some(&index) = next.filter(|&&index| blockers[rank][index] == 0) else { continue };
            let mut end = |rank: usize, index: usize| {
                plans[rank].dependents[index].iter().for_each(|&dependent| blockers[rank][dependent] -= 1);
            };
            let step = plans[rank].steps[index];
            let arrived = match step.action {
                Action::Send(Rank(peer)) if wire.contains_key(&(rank, peer)) => continue,
                Action::Send(Rank(peer)) => {
                    assert_ne!(peer, rank);
                    wire.insert((rank, peer), index).and(None)
                }
                Action::Receive(Rank(peer)) | Action::Reduce(Rank(peer), _) => {
                    let Some(send) = wire.remove(&(peer, rank)) else { continue };
                    end(peer, send);
                    Some(memories[peer].read(plans[peer].steps[send].span))
                }
                Action::Copy(from) => Some(memories[rank].read(from)),
                Action::Combine(..) => unreachable!("only a device combines"),
                Action::Fold(from) => {
                    for (count, start) in (1..).zip((from.start..from.end()).step_by(step.span.len)) {
                        let block = memories[rank].read(Span { start, len: step.span.len, ..from });
                        memories[rank].reduce(step.span, block, [count, 1]);
                    }
                    end(rank, index);
                    None
                }
            };
            if let Some(arrived) = arrived {
                assert!(!matches!(step.span.buffer, Buffer::Input(_)), "an input was written");
                assert_eq!(arrived.iter().map(|(len, _)| len).sum::<usize>(), step.span.len);
                match step.action {
                    Action::Reduce(_, counts) => memories[rank].reduce(step.span, arrived, counts),
                    _ => memories[rank].write(step.span.buffer, step.span.start, arrived),
                }
                end(rank, index);
            }
            started[rank][route] += 1;
            moved = true;
        }
        routes.retain(|&(rank, route)| started[rank][route] < plans[rank].routes[route].len());
        assert!(moved || routes.is_empty(), "world {} deadlocks", plans.len());
    }
    assert!(wire.is_empty(), "a message was never received");
}
