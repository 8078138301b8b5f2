//! Keeps pipes moving while their owner does something else.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use braid::{Channel, Group};
use braid_fork::{Owner, lock};

use super::Pipe;
use crate::Result;
use crate::limits::COPY_POLL;

/// How long the thread stays out of the way of a caller that posts or waits. A window of segments lasts about as long.
const STANDBY: Duration = Duration::from_micros(300);

/// A thread that advances pipes, so that their requests may be waited for in any order, or much later. One is enough for
/// an endpoint. It sleeps while no request is unfinished, and leaves the work to any caller that waits.
///
/// Once it is dropped, its pipes are like those of [`Pipe::new`].
pub struct Pump {
    pumped: Arc<Pumped>,
    thread: Option<JoinHandle<()>>,
    process: Owner,
}

pub(super) struct Pumped {
    group: Group,
    /// Never held while queueing for a pipe.
    busy: Mutex<Vec<Pipe>>,
    waiters: AtomicUsize,
    thread: OnceLock<Thread>,
    is_parked: AtomicBool,
    stopped: AtomicBool,
}

impl Pump {
    /// A pump for channels of `group`'s endpoint, whichever of its groups they belong to.
    pub fn start(group: Group) -> Result<Self> {
        let (busy, waiters, thread, is_parked, stopped) = Default::default();
        let pumped = Arc::new(Pumped { group, busy, waiters, thread, is_parked, stopped });
        let shared = pumped.clone();
        let thread = thread::Builder::new().name("braid-pump".into()).spawn(move || shared.run()).map_err(|cause| {
            braid::Error::Engine(format!("cannot start the thread for device memory: {cause}; check `ulimit -u`"))
        })?;
        pumped.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { pumped, thread: Some(thread), process: Owner::this_process() })
    }

    /// Makes the pipe of a channel. Keep it: a second one would count the messages from 0 again.
    pub fn pipe(&self, channel: Channel) -> Pipe {
        Pipe::pumped_by(channel, Arc::downgrade(&self.pumped))
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if !self.process.is_this_process() {
            // A forked child has no such thread, and may not touch its parent's copies.
            return std::mem::forget(thread);
        }
        self.pumped.stopped.store(true, SeqCst);
        self.pumped.group.endpoint().wake();
        thread.thread().unpark();
        // A panic there has been printed already.
        let _ = thread.join();
    }
}

impl fmt::Debug for Pump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pump").field(&self.pumped.group).finish()
    }
}

impl Pumped {
    /// A pipe has changed, which another thread may be waiting for.
    pub fn notice(&self, pipe: &Pipe, was_idle: bool) {
        if was_idle {
            let mut busy = lock(&self.busy);
            if !busy.iter().any(|known| Arc::ptr_eq(&known.0, &pipe.0)) {
                busy.push(pipe.clone());
            }
            drop(busy);
            self.rouse();
        }
        self.group.endpoint().wake();
    }

    /// Advances every pipe, in the thread's place, until `done`.
    pub fn serve(&self, done: &dyn Fn() -> bool) {
        self.waiters.fetch_add(1, SeqCst);
        self.group.endpoint().wake();
        self.advance_until(done);
        self.waiters.fetch_sub(1, SeqCst);
        self.rouse();
    }

    fn is_needed(&self) -> bool {
        self.waiters.load(SeqCst) == 0 && !lock(&self.busy).is_empty() && !self.stopped.load(SeqCst)
    }

    fn rouse(&self) {
        if self.is_needed() && self.is_parked.swap(false, SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }

    fn advance_until(&self, done: &dyn Fn() -> bool) {
        while !done() {
            let pipes = lock(&self.busy).clone();
            let mut polling = false;
            for pipe in &pipes {
                polling |= pipe.advance().waits_for_device;
            }
            lock(&self.busy).retain(|pipe| !pipe.is_idle());
            let has_work = || done() || lock(&self.busy).iter().any(|pipe| pipe.needs_turn(polling));
            self.group.endpoint().wait_until(has_work, polling.then(|| Instant::now() + COPY_POLL));
        }
    }

    fn run(&self) {
        while !self.stopped.load(SeqCst) {
            self.is_parked.store(true, SeqCst);
            if !self.is_needed() {
                thread::park();
            }
            self.is_parked.store(false, SeqCst);
            thread::sleep(STANDBY);
            self.advance_until(&|| !self.is_needed());
        }
    }
}
