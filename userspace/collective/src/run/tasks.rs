//! Runs calls as futures, on a thread that waits for one or else on a thread of their own.
//!
//! Transfers have no wakers. Instead the engine asks a condition after each pass, and that polls the futures. Such a poll
//! must not post, so [`until`] only reports that it is ready, and goes on at the poll after.

use std::cell::RefCell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use braid_fork::lock;

use super::queue::State;
use crate::error::Error;
use crate::members::{LANES, Members, TICK};

pub(crate) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The only way in which a call waits. `ready` must be quick, and must neither post nor wait.
pub(crate) fn until(ready: impl Fn() -> bool) -> impl Future<Output = ()> {
    let mut was_ready = false;
    poll_fn(move |context| {
        if was_ready {
            return Poll::Ready(());
        } else if ready() {
            was_ready = true;
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
}

#[derive(Default)]
struct Ready(AtomicBool);

impl Wake for Ready {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Calls `poll` until it says to stop, and between calls runs the engine. False if `deadline` comes first. `poll` is told
/// whether it is being asked from inside the engine, where it must start nothing and stop at the first future that is ready.
fn run(members: &Members, deadline: Instant, poll: impl FnMut(&mut Context, Option<&Ready>) -> bool) -> bool {
    let ready = Arc::<Ready>::default();
    let (waker, poll) = (Waker::from(ready.clone()), RefCell::new(poll));
    let poll = |asked| poll.borrow_mut()(&mut Context::from_waker(&waker), asked);
    let is_ready = || ready.0.load(Relaxed) || poll(Some(&*ready)) || ready.0.load(Relaxed);
    while !poll(None) {
        if !ready.0.load(Relaxed) {
            members.endpoint().wait_until(is_ready, Some(deadline));
        }
        ready.0.store(false, Relaxed);
        if Instant::now() >= deadline {
            return poll(None);
        }
    }
    true
}

/// Runs a future that borrows from its caller.
pub(crate) fn block_on<T>(members: &Members, future: impl Future<Output = T>) -> T {
    let (mut future, mut outcome) = (pin!(future), None);
    let mut poll = |context: &mut Context, _: Option<&Ready>| {
        let Poll::Ready(value) = future.as_mut().poll(context) else { return false };
        outcome = Some(value);
        true
    };
    while !run(members, Instant::now() + TICK, &mut poll) {
        members.heed_interrupt();
    }
    outcome.expect("the future has ended")
}

#[derive(Default)]
struct Inbox {
    /// In the order of their numbers.
    new: Vec<Task>,
    /// There are tasks that no waiter may be running.
    needs_thread: bool,
    is_closed: bool,
}

#[derive(Default)]
pub(crate) struct Tasks {
    inbox: Mutex<Inbox>,
    has_new: AtomicBool,
    thread_needed: Condvar,
    /// Held by the thread that is running them.
    running: Mutex<Vec<Task>>,
}

impl Tasks {
    /// `make` numbers the call, under a lock that keeps the tasks in order. Somebody must then wait or [`hand_over`](Self::hand_over).
    pub fn add<T>(&self, members: &Members, make: impl FnOnce() -> (Task, T)) -> T {
        let mut inbox = lock(&self.inbox);
        let (task, made) = make();
        inbox.new.push(task);
        self.has_new.store(true, Release);
        drop(inbox);
        if self.running.try_lock().is_err() {
            members.endpoint().wake();
        }
        made
    }

    pub fn hand_over(&self) {
        lock(&self.inbox).needs_thread = true;
        self.thread_needed.notify_one();
    }

    /// Ends [`serve`](Self::serve), once the tasks have ended.
    pub fn close(&self) {
        lock(&self.inbox).is_closed = true;
        self.hand_over();
    }

    /// The life of the tasks' own thread.
    pub fn serve(&self, members: &Members) {
        let mut is_closed = false;
        while !is_closed {
            let woken = self.thread_needed.wait_while(lock(&self.inbox), |inbox| !inbox.needs_thread);
            let mut inbox = woken.unwrap_or_else(PoisonError::into_inner);
            (inbox.needs_thread, is_closed) = (false, inbox.is_closed);
            drop(inbox);
            let mut running = lock(&self.running);
            while !self.advance(members, &mut running, Instant::now() + TICK, || false) {
                members.heed_interrupt();
            }
        }
    }

    /// Runs the tasks meanwhile if nobody else is, which saves two hand-offs between threads.
    pub fn wait(&self, members: &Members, state: &State, deadline: Instant) {
        let has_ended = || state.outcome().is_some();
        let mut is_idle = false;
        if let Ok(mut running) = self.running.try_lock() {
            self.advance(members, &mut running, deadline, has_ended);
            is_idle = running.is_empty();
        }
        // One that is added from now on is its adder's to see to.
        if !is_idle || self.has_new.load(Acquire) {
            self.hand_over();
        }
        if !has_ended() {
            state.sleep_until(deadline);
        }
    }

    /// True once `done`, or no task is left.
    fn advance(&self, members: &Members, running: &mut Vec<Task>, deadline: Instant, done: impl Fn() -> bool) -> bool {
        run(members, deadline, |context, asked| {
            if let Some(ready) = asked {
                let mut polled = running.iter_mut().take(LANES as usize).map(|task| task.as_mut().poll(context));
                return done() || self.has_new.load(Acquire) || polled.any(|_| ready.0.load(Relaxed));
            }
            if self.has_new.swap(false, Acquire) {
                running.append(&mut lock(&self.inbox).new);
            }
            // Later ones have no lane yet.
            let mut at = 0;
            while at < running.len().min(LANES as usize) {
                match catch_unwind(AssertUnwindSafe(|| running[at].as_mut().poll(context))) {
                    Ok(Poll::Pending) => at += 1,
                    Ok(Poll::Ready(())) => drop(running.remove(at)),
                    Err(_) => drop((members.fail(Error::cut_short()), running.remove(at))),
                }
            }
            running.is_empty() || done()
        })
    }
}
