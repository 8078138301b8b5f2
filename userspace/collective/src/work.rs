//! A collective in progress.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use braid_fork::lock;

use crate::error::{Error, Failure};
use crate::members::TICK;
use crate::operation::Operation;
use crate::run::{Runner, Shared, State};

/// Follows a collective from any thread. It keeps neither the buffers nor the communicator alive.
#[derive(Clone)]
pub struct Progress {
    state: Arc<State>,
    shared: Weak<Shared>,
}

impl Progress {
    pub(crate) fn of(runner: &Runner) -> Self {
        Self { state: runner.state.clone(), shared: Arc::downgrade(&runner.shared) }
    }

    /// Whether it has ended, and let go of its buffers.
    pub fn is_done(&self) -> bool {
        self.state.outcome().is_some()
    }

    /// Why it failed, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.state.outcome()?.clone().err()
    }

    /// Waits at most `timeout`, and returns [`is_done`](Self::is_done). The collective goes on either way.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let mut now = Instant::now();
        let deadline = now.checked_add(timeout);
        while let Some(shared) = self.shared.upgrade().filter(|_| !self.is_done()) {
            shared.tasks.wait(&shared.members, &self.state, deadline.map_or(now + TICK, |it| it.min(now + TICK)));
            now = Instant::now();
            if self.is_done() || deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            shared.members.heed_interrupt();
        }
        self.is_done()
    }

    /// Calls `hook` when it has ended, or now. That may be on a thread that runs collectives, so it must not block.
    pub fn on_done(&self, hook: impl FnOnce() + Send + 'static) {
        self.state.on_end(hook);
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("done", &self.is_done()).finish()
    }
}

/// A collective that has its buffers, and its [`Progress`]. If this is dropped, the collective runs on.
#[derive(Debug)]
#[must_use = "only waiting tells whether the collective succeeded"]
pub struct Work {
    progress: Progress,
    returned: Arc<Mutex<Option<Operation>>>,
}

impl Work {
    pub(crate) fn new(progress: Progress, returned: Arc<Mutex<Option<Operation>>>) -> Self {
        Self { progress, returned }
    }

    /// Waits for the end, and gives the buffers back.
    pub fn wait(self) -> Result<Operation, Failure<Operation>> {
        self.wait_for(Duration::MAX);
        let buffers = lock(&self.returned).take();
        match self.failure() {
            None => Ok(buffers.expect("a collective returns its buffers before it ends")),
            Some(error) => Err(Failure { error, buffers }),
        }
    }
}

impl Deref for Work {
    type Target = Progress;

    fn deref(&self) -> &Progress {
        &self.progress
    }
}
