//! The clock of one wait.

use std::time::{Duration, Instant};

use super::tasks::until;
use crate::members::{Members, TICK};

pub(crate) struct WaitTimer {
    pub started: Instant,
    timeout: Option<Duration>,
    next_tick: Instant,
}

impl WaitTimer {
    pub fn new(timeout: Option<Duration>) -> Self {
        let started = Instant::now();
        Self { started, timeout, next_tick: started + TICK.min(timeout.unwrap_or(TICK)) }
    }

    /// Blocks until `ready` or the next tick, and returns whether a tick is due.
    pub fn wait(&mut self, members: &Members, ready: impl Fn() -> bool) -> bool {
        members.endpoint().wait_until(|| ready() || members.has_failed(), Some(self.next_tick));
        self.take_tick(members)
    }

    /// The same, in a call.
    pub async fn until(&mut self, members: &Members, ready: impl Fn() -> bool + Sync) -> bool {
        until(|| ready() || members.has_failed() || Instant::now() >= self.next_tick).await;
        self.take_tick(members)
    }

    fn take_tick(&mut self, members: &Members) -> bool {
        let now = Instant::now();
        let is_due = now >= self.next_tick || members.has_failed();
        if is_due {
            self.next_tick = now + TICK;
        }
        is_due
    }

    /// The time-out, once it has passed.
    pub fn expired(&self) -> Option<Duration> {
        self.timeout.filter(|&timeout| self.started.elapsed() >= timeout)
    }
}
