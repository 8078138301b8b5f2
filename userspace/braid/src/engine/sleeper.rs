//! Sleeping until a packet, a deadline or another thread.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::engine::tuning::sleeper::BUSY_PASSES;

/// Every pass looks at everything, so it does not matter what caused a wake-up.
const ANYTHING: Token = Token(0);

pub(super) struct Sleeper {
    poll: Poll,
    events: Events,
    /// epoll's own time-out counts in milliseconds, too coarse for pacing and tail probes.
    timer: TimerFd,
    armed: Option<Instant>,
    sockets: Vec<RawFd>,
    watching: bool,
    busy_passes: u32,
}

pub(super) fn pair() -> io::Result<(Sleeper, Waker)> {
    let poll = Poll::new()?;
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
    poll.registry().register(&mut SourceFd(&timer.as_fd().as_raw_fd()), ANYTHING, Interest::READABLE)?;
    let waker = Waker::new(poll.registry(), ANYTHING)?;
    let (events, sockets) = (Events::with_capacity(16), Vec::new());
    Ok((Sleeper { poll, events, timer, armed: None, sockets, watching: false, busy_passes: 0 }, waker))
}

impl Sleeper {
    pub fn on(self, sockets: Vec<RawFd>) -> Self {
        Self { sockets, ..self }
    }

    /// Call this while the sockets are certain to be open. What is readable already ends the next sleep at once.
    pub fn watch(&mut self) -> io::Result<()> {
        self.busy_passes = 0;
        if !std::mem::replace(&mut self.watching, true) {
            for socket in &self.sockets {
                self.poll.registry().register(&mut SourceFd(socket), ANYTHING, Interest::READABLE)?;
            }
        }
        Ok(())
    }

    pub fn unwatch(&mut self) {
        if std::mem::take(&mut self.watching) {
            for socket in &self.sockets {
                // This fails only if the engine has stopped, and closing the socket has removed it.
                let _ = self.poll.registry().deregister(&mut SourceFd(socket));
            }
        }
    }

    pub fn on_busy_pass(&mut self) {
        self.busy_passes = self.busy_passes.saturating_add(1);
        if self.busy_passes == BUSY_PASSES {
            self.unwatch();
        }
    }

    /// May return early, for no reason.
    pub fn sleep(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let now = Instant::now();
        self.armed.take_if(|armed| *armed <= now);
        // Setting a timer is slow on a VM, so one that is due sooner is left to fire.
        if let Some(deadline) = deadline.filter(|&deadline| self.armed.is_none_or(|armed| deadline < armed)) {
            let span = deadline.saturating_duration_since(now);
            if span.is_zero() {
                return Ok(());
            }
            // The kernel refuses absurd spans, and waking once a day costs nothing.
            let span = span.min(Duration::from_secs(86_400));
            self.timer.set(Expiration::OneShot(span.into()), TimerSetTimeFlags::empty())?;
            self.armed = Some(now + span);
        }
        match self.poll.poll(&mut self.events, None) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            outcome => outcome,
        }
    }
}

impl super::handover::Waker for Waker {
    fn wake(&self) {
        // mio resets an eventfd that is full, and nothing else can make this write fail.
        let _ = Waker::wake(self);
    }
}
