//! Numbers a communicator's calls, and says when each may start.
//!
//! A call only ever waits for older ones. So the oldest can always run on every rank, and the ranks need not agree on
//! anything here but the numbers.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Instant;

use braid_fork::lock;

use crate::error::Error;
use crate::members::LANES;
use crate::tuning::queue::{OVERTAKING, TAIL, TINY};

/// What a call's handles see of it.
#[derive(Default)]
pub(crate) struct State {
    may_start: AtomicBool,
    outcome: OnceLock<Result<(), Error>>,
    watchers: Mutex<Watchers>,
    ended: Condvar,
}

#[derive(Default)]
struct Watchers {
    sleepers: usize,
    hooks: Vec<Box<dyn FnOnce() + Send>>,
}

impl State {
    pub fn may_start(&self) -> bool {
        self.may_start.load(Acquire)
    }

    pub fn outcome(&self) -> Option<&Result<(), Error>> {
        self.outcome.get()
    }

    pub fn settle(&self, outcome: Result<(), Error>) {
        self.outcome.get_or_init(|| outcome);
    }

    /// Tells whoever waits that it has its outcome.
    pub fn announce(&self) {
        let Watchers { sleepers, hooks } = std::mem::take(&mut *lock(&self.watchers));
        if sleepers > 0 {
            self.ended.notify_all();
        }
        hooks.into_iter().for_each(|hook| hook());
    }

    pub fn on_end(&self, hook: impl FnOnce() + Send + 'static) {
        let mut watchers = lock(&self.watchers);
        if self.outcome().is_none() {
            return watchers.hooks.push(Box::new(hook));
        }
        drop(watchers);
        hook();
    }

    pub fn sleep_until(&self, deadline: Instant) {
        let (mut watchers, limit) = (lock(&self.watchers), deadline.saturating_duration_since(Instant::now()));
        watchers.sleepers += 1;
        drop(self.ended.wait_timeout_while(watchers, limit, |_| self.outcome().is_none()));
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub len: usize,
    /// It starts only when all older calls have ended.
    pub is_fence: bool,
    /// It may measure the network, and so change the schedules of the calls after it.
    pub measures: bool,
}

struct Entry {
    number: u64,
    needs: Needs,
    /// Roughly the bytes that it has yet to move.
    left: usize,
    thread: u64,
    state: Arc<State>,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// The number of the newest call; the first is 1.
    pub last: u64,
    unfinished: VecDeque<Entry>,
}

impl Queue {
    pub fn add(&mut self, needs: Needs, thread: u64) -> (u64, Arc<State>) {
        self.last += 1;
        let state = Arc::<State>::default();
        self.unfinished.push_back(Entry { number: self.last, needs, left: needs.len, thread, state: state.clone() });
        self.admit(self.unfinished.len() - 1);
        (self.last, state)
    }

    /// This and the next two return whether another call may now start.
    pub fn on_measured(&mut self, number: u64) -> bool {
        self.change(number, |entries, at| entries[at].needs.measures = false)
    }

    pub fn on_tail(&mut self, number: u64) -> bool {
        self.change(number, |entries, at| entries[at].left = TAIL / 2)
    }

    pub fn remove(&mut self, number: u64) -> bool {
        self.change(number, |entries, at| drop(entries.remove(at)))
    }

    fn change(&mut self, number: u64, change: impl FnOnce(&mut VecDeque<Entry>, usize)) -> bool {
        let Ok(at) = self.unfinished.binary_search_by_key(&number, |entry| entry.number) else { return false };
        change(&mut self.unfinished, at);
        self.admit(at)
    }

    fn admit(&self, from: usize) -> bool {
        let Some(oldest) = self.unfinished.front() else { return false };
        let in_window = |(_, entry): &(usize, &Entry)| entry.number < oldest.number + u64::from(LANES);
        let waiting = self.unfinished.iter().enumerate().skip(from).take_while(in_window);
        let admitted = waiting.filter(|&(at, entry)| !entry.state.may_start() && self.has_turn(at, entry.needs));
        admitted.map(|(_, entry)| entry.state.may_start.store(true, Release)).count() > 0
    }

    /// Calls of like size go one after another, with a tail's overlap, since the first is wanted first.
    fn has_turn(&self, at: usize, needs: Needs) -> bool {
        let older = self.unfinished.range(..at);
        let alike = older.clone().filter(|entry| entry.needs.len / OVERTAKING < needs.len);
        match needs {
            Needs { is_fence: true, .. } | Needs { measures: true, .. } => at == 0,
            Needs { len: ..=TINY, .. } => true,
            _ => {
                older.clone().all(|entry| !entry.needs.measures) && alike.map(|entry| entry.left).sum::<usize>() <= TAIL
            }
        }
    }

    /// Those that made the unfinished calls.
    pub fn threads(&self) -> impl Iterator<Item = u64> {
        self.unfinished.iter().map(|entry| entry.thread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue_of(needs: &[Needs]) -> (Queue, impl Fn() -> Vec<usize> + use<>) {
        let mut queue = Queue::default();
        let states: Vec<_> = needs.iter().map(|&needs| queue.add(needs, 0).1).collect();
        (queue, move || (1..=states.len()).filter(|number| states[number - 1].may_start()).collect())
    }

    fn sized(len: usize) -> Needs {
        Needs { len, ..Needs::default() }
    }

    #[test]
    fn a_bucket_waits_for_the_tail_of_the_last_while_smaller_calls_overtake() {
        let (mut queue, started) = queue_of(&[32 << 20, 32 << 20, 32 << 20, 1 << 20, 64].map(sized));
        assert_eq!(started(), [1, 4, 5]);
        assert!(queue.on_tail(1));
        assert_eq!(started(), [1, 2, 4, 5]);
        assert!(!queue.remove(1));
    }

    #[test]
    fn a_call_waits_for_its_lane_a_fence_for_all_and_only_tiny_ones_pass_a_measurement() {
        let (mut queue, started) = queue_of(&[sized(8); LANES as usize + 1]);
        assert!(!queue.remove(2) && started().len() == LANES as usize);
        assert!(queue.remove(1) && started().len() == LANES as usize + 1);

        let (measuring, fence) = (Needs { measures: true, ..sized(1 << 20) }, Needs { is_fence: true, ..sized(0) });
        let (mut queue, started) = queue_of(&[sized(8), measuring, sized(TINY + 1), fence, sized(TINY)]);
        assert_eq!(started(), [1, 5]);
        assert!(queue.remove(1) && started() == [1, 2, 5]);
        assert!(queue.on_measured(2) && started() == [1, 2, 3, 5]);
        assert!(!queue.remove(2) && queue.remove(3) && started().len() == 5);
    }
}
