//! The hand-over between callers and the background thread, in every order that loom can find. A lost wake-up leaves a
//! thread asleep for ever, which loom reports as a deadlock.

#[path = "../src/engine/handover.rs"]
mod handover;
#[path = "../src/engine/queue.rs"]
mod queue;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
    pub(super) use loom::sync::{Condvar, Mutex};
    pub(super) use loom::thread::{Thread, park};
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use handover::{Duty, Handover, Role};
use loom::thread::{self, JoinHandle};
use queue::Queue;
use sync::{AtomicBool, AtomicU64, Condvar, Mutex};

/// Like an eventfd, it stays set until a sleep has ended on it.
#[derive(Clone, Default)]
struct Signal(Arc<(Mutex<bool>, Condvar)>);

impl Signal {
    fn sleep(&self) {
        let mut is_set = self.0.0.lock().unwrap();
        while !std::mem::take(&mut *is_set) {
            is_set = self.0.1.wait(is_set).unwrap();
        }
    }
}

impl handover::Waker for Signal {
    fn wake(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }
}

/// A driver whose engine finishes each transfer as soon as it takes it.
struct Driver {
    handover: Handover<Signal>,
    signals: [Signal; 2],
    posted: Queue<usize>,
    done: [AtomicBool; 2],
    clock: AtomicU64,
}

impl Driver {
    fn new() -> Arc<Self> {
        let signals = <[Signal; 2]>::default();
        let (done, clock) = Default::default();
        Arc::new(Self { handover: Handover::new(signals.clone()), signals, posted: Queue::new(), done, clock })
    }

    fn is_done(&self, transfer: usize) -> bool {
        self.done[transfer].load(Acquire)
    }

    fn post(&self, transfer: usize) {
        self.posted.push(transfer).unwrap();
        self.handover.announce(None);
    }

    fn pass(&self, role: Role) -> bool {
        let finish = |&transfer: &usize| {
            self.done[transfer].store(true, Release);
            self.handover.announce(Some(role));
        };
        self.posted.pop().inspect(finish).is_some()
    }

    /// Returns the time.
    fn run(&self, role: Role, done: &dyn Fn() -> bool) -> u64 {
        while !done() {
            self.handover.sleep(role, || {
                if !self.pass(role) && !done() {
                    self.signals[role as usize].sleep();
                }
            });
        }
        self.clock.fetch_add(1, Relaxed) + 1
    }

    fn wait(&self, transfer: usize) {
        let done = || self.is_done(transfer);
        assert!(self.handover.wait(&done, None, || self.run(Role::Lead, &done)));
    }

    /// Until the first transfer is done.
    fn run_in_background(&self) {
        let mut last_seen = None;
        while !self.is_done(0) {
            match self.handover.duty(&mut last_seen) {
                Some(Duty::Run(left)) => {
                    self.run(Role::Background, &|| self.handover.is_relieved(left) || self.is_done(0));
                }
                Some(Duty::Rest) | None => thread::yield_now(),
            }
        }
    }

    fn spawn(self: &Arc<Self>, act: fn(&Self)) -> JoinHandle<()> {
        let driver = self.clone();
        thread::spawn(move || act(&driver))
    }

    fn spawn_background(self: &Arc<Self>) -> JoinHandle<()> {
        let background = self.spawn(Self::run_in_background);
        self.handover.background.get_or_init(|| background.thread().clone());
        background
    }
}

fn check(preemptions: usize, case: fn(Arc<Driver>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || case(Driver::new()));
}

#[test]
fn a_post_that_nobody_waits_for_wakes_the_background_thread() {
    check(4, |driver| {
        let background = driver.spawn_background();
        driver.post(0);
        background.join().unwrap();
    });
}

#[test]
fn the_background_thread_takes_over_from_a_lead_however_long_that_stayed() {
    check(3, |driver| {
        let background = driver.spawn_background();
        assert!(driver.handover.lead(|| {
            driver.posted.push(0).unwrap();
            driver.handover.announce(None);
            thread::yield_now();
            1
        }));
        background.join().unwrap();
    });
}

#[test]
fn of_two_callers_neither_sleeps_on_after_the_other_has_finished_its_transfer_or_left() {
    check(3, |driver| {
        let other = driver.spawn(|driver| {
            driver.post(1);
            driver.wait(1);
        });
        driver.post(0);
        driver.wait(0);
        other.join().unwrap();
    });
}

#[test]
fn a_range_that_ends_on_another_shard_wakes_the_lead_and_its_follower() {
    check(2, |driver| {
        let waiters = [driver.spawn(|driver| driver.wait(0)), driver.spawn(|driver| driver.wait(0))];
        driver.done[0].store(true, Release);
        driver.handover.announce(None);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_post_that_races_with_a_stop_is_refused_or_drained_and_not_both() {
    check(4, |driver| {
        let other = driver.clone();
        let poster = thread::spawn(move || other.posted.push(0).is_err());
        let drained = driver.posted.close().len();
        assert_eq!((drained + usize::from(poster.join().unwrap()), driver.posted.len()), (1, 0));
    });
}
