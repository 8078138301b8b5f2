//! Which thread runs the engine.
//!
//! A caller that waits runs it itself, which saves two hand-offs a message; it is the *lead*. Other waiters sleep until
//! the lead has news or leaves. A background thread runs it when nobody waits, so that transfers and keep-alives go on
//! while the application computes. Nobody sleeps holding the engine, and whoever changes it rings the others' alarms.

use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::affinity::Placement;
use super::batch::Batch;
use super::sleeper::{self, Alarm, Sleeper};
use super::spin::Spin;
use super::standby::Standby;
use super::submissions::Submissions;
use super::{Drive, News, Submission};
use crate::transfer::SpareSlots;
use crate::{Error, Result};

/// A caller that left a wait this recently is probably about to begin the next.
const BETWEEN_WAITS: Duration = Duration::from_micros(100);

thread_local! {
    /// The driver whose [`Driver::together`] this thread is in.
    static GATHERING: Cell<*const Driver> = const { Cell::new(std::ptr::null()) };
}

/// The engine, or why it is gone.
type Core = std::result::Result<Box<dyn Drive>, Error>;

/// What a thread needs in order to run the engine for a while.
struct Runner {
    sleeper: Sleeper,
    spin: Spin,
}

pub(crate) struct Driver {
    core: Mutex<Core>,
    submissions: Submissions,
    batch: Batch,
    pub spare_slots: SpareSlots,
    /// Threads queueing for `core`. A spinning thread gives way to them, since the lock is not fair.
    contenders: AtomicUsize,

    lead: Mutex<Runner>,
    lead_alarm: Alarm,
    has_lead: AtomicBool,
    /// When the last lead left, in nanoseconds since `started`.
    lead_left: AtomicU64,
    started: Instant,

    followers: AtomicUsize,
    /// Counts what followers should look at: progress, and leads leaving.
    news: Mutex<u64>,
    news_arrived: Condvar,

    background: OnceLock<Thread>,
    background_alarm: Alarm,
    standby: Standby,
    /// The background thread has stopped ticking, and the lead must wake it on leaving.
    background_dozes: AtomicBool,
    stopped: AtomicBool,

    /// If the endpoint has several engines, the drivers of them all. Callers wait on the first.
    crew: OnceLock<Vec<Weak<Driver>>>,
}

/// The engine's panics are caught inside its lock, so poison means nothing here.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Driver {
    pub(super) fn start(
        engine: Box<dyn Drive>,
        descriptors: &[RawFd],
        placement: Placement,
    ) -> io::Result<(Arc<Self>, JoinHandle<()>)> {
        let (lead_sleeper, lead_alarm) = sleeper::pair(descriptors)?;
        let (sleeper, background_alarm) = sleeper::pair(descriptors)?;
        let driver = Arc::new(Self {
            core: Mutex::new(Ok(engine)),
            submissions: Submissions::default(),
            batch: Batch::default(),
            spare_slots: SpareSlots::new(),
            contenders: AtomicUsize::new(0),
            lead: Mutex::new(Runner { sleeper: lead_sleeper, spin: Spin::new() }),
            lead_alarm,
            has_lead: AtomicBool::new(false),
            lead_left: AtomicU64::new(0),
            started: Instant::now(),
            followers: AtomicUsize::new(0),
            news: Mutex::new(0),
            news_arrived: Condvar::new(),
            background: OnceLock::new(),
            background_alarm,
            standby: Standby::default(),
            background_dozes: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            crew: OnceLock::new(),
        });
        let shared = driver.clone();
        let run = move || {
            placement.apply();
            shared.run_in_background(Runner { sleeper, spin: Spin::new() });
        };
        let handle = thread::Builder::new().name("braid-engine".into()).spawn(run)?;
        driver.background.get_or_init(|| handle.thread().clone());
        Ok((driver, handle))
    }

    pub(super) fn introduce(&self, crew: &[Arc<Self>]) {
        self.crew.get_or_init(|| crew.iter().map(Arc::downgrade).collect());
    }

    /// Wakes the callers for an outcome, and every engine for a backlog.
    fn tell_crew(&self, news: News) {
        let concerned = if news.backlog { usize::MAX } else { news.outcome.into() };
        let crew = self.crew.get().into_iter().flatten().take(concerned).filter_map(Weak::upgrade);
        crew.filter(|other| !std::ptr::eq(&**other, self)).for_each(|other| other.wake());
    }

    /// Posts an operation, and sends what it can at once unless another thread has the engine, or more are likely to follow.
    pub fn submit(&self, submission: Submission) {
        let len = submission.operation.len();
        self.submissions.push(submission);
        if GATHERING.get() == self {
            return self.standby.on_attended_post();
        }
        let is_held = self.batch.holds(self.nanos(), len) && !self.stopped.load(SeqCst);
        if is_held {
            self.announce(None)
        } else {
            self.send_submitted()
        }
        if self.standby.must_wake_for(len, is_held) {
            self.background.get().into_iter().for_each(Thread::unpark);
        }
        self.batch.on_posted(self.nanos());
    }

    fn nanos(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }

    /// Runs `post`, and only then sends what it submitted, so that it shares packets and system calls. The caller must
    /// go on to wait for it.
    pub fn together<T>(&self, post: impl FnOnce() -> T) -> T {
        struct Gathering<'a>(&'a Driver, *const Driver);
        impl Drop for Gathering<'_> {
            fn drop(&mut self) {
                GATHERING.set(self.1);
                if !self.0.submissions.is_empty() {
                    self.0.send_submitted();
                }
            }
        }
        let _until_return = Gathering(self, GATHERING.replace(self));
        post()
    }

    fn send_submitted(&self) {
        if self.stopped.load(SeqCst) {
            let _ = self.with_engine(|_| ());
        } else {
            if let Ok(mut core) = self.core.try_lock() {
                let _ = self.act(&mut core, |engine| engine.transmit());
            }
            self.announce(None);
        }
    }

    /// Changes the engine, waiting for at most the pass in progress.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut dyn Drive) -> T) -> Result<T> {
        let outcome = self.act(&mut self.contend(), |engine| {
            let outcome = change(engine);
            engine.transmit();
            outcome
        });
        self.announce(None);
        outcome
    }

    /// Reads the engine, unless it has stopped.
    pub fn inspect<T>(&self, read: impl FnOnce(&dyn Drive) -> T) -> Option<T> {
        let mut core = self.contend();
        let admitted = !self.submissions.is_empty();
        let outcome = self.act(&mut core, |engine| read(engine)).ok();
        drop(core);
        if admitted {
            self.announce(None);
        }
        outcome
    }

    /// Drops the engine and its link, and ends the background thread.
    pub fn stop(&self) {
        self.halt(&mut self.contend(), Error::Closed);
    }

    fn contend(&self) -> MutexGuard<'_, Core> {
        self.contenders.fetch_add(1, Relaxed);
        let core = lock(&self.core);
        self.contenders.fetch_sub(1, Relaxed);
        core
    }

    /// Admits what was submitted, then acts. A panic, which a user's policy or `combine` may cause, fails the endpoint.
    fn act<T>(&self, core: &mut Core, action: impl FnOnce(&mut dyn Drive) -> T) -> Result<T> {
        let attempt = core.as_mut().map_err(|error| error.clone()).and_then(|engine| {
            let run = AssertUnwindSafe(|| {
                while let Some(submission) = self.submissions.pop() {
                    engine.submit(submission);
                }
                let outcome = action(&mut **engine);
                if self.crew.get().is_some() {
                    self.tell_crew(engine.take_news());
                }
                outcome
            });
            catch_unwind(run).map_err(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Error::Engine(format!("the engine stopped on a panic: {}", text.unwrap_or("no message")))
            })
        });
        attempt.inspect_err(|error| self.halt(core, error.clone()))
    }

    fn halt(&self, core: &mut Core, error: Error) {
        if let Ok(engine) = core {
            engine.fail_all(&error);
            *core = Err(error.clone());
        }
        self.stopped.store(true, SeqCst);
        while let Some(submission) = self.submissions.pop() {
            submission.operation.finish(Err(error.clone()));
        }
        self.announce(None);
        self.tell_crew(News { outcome: true, backlog: false });
        self.background.get().into_iter().for_each(Thread::unpark);
    }

    /// Tells every other thread that waits that something changed.
    fn announce(&self, own: Option<&Alarm>) {
        fence(SeqCst);
        for alarm in [&self.lead_alarm, &self.background_alarm] {
            if !own.is_some_and(|own| std::ptr::eq(own, alarm)) {
                alarm.ring();
            }
        }
        self.tell_followers();
    }

    fn tell_followers(&self) {
        if self.followers.load(SeqCst) > 0 {
            *lock(&self.news) += 1;
            self.news_arrived.notify_all();
        }
    }

    /// Waits until `done`, which is true once the engine has stopped. False if `deadline` comes first.
    pub fn wait(&self, done: &dyn Fn() -> bool, deadline: Option<Instant>) -> bool {
        while !done() {
            if self.has_lead.swap(true, SeqCst) {
                self.follow(done, deadline);
            } else {
                self.run(&mut lock(&self.lead), &self.lead_alarm, done, deadline);
                self.leave_lead();
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return done();
            }
        }
        true
    }

    /// Runs one pass, unless a waiter is running them. The background thread stands back while this is called often.
    pub fn poll(&self) {
        if !self.has_lead.swap(true, SeqCst) {
            self.pass(false, &self.lead_alarm);
            self.leave_lead();
        }
    }

    /// Makes every waiter look at its condition again.
    pub fn wake(&self) {
        self.announce(None);
    }

    fn leave_lead(&self) {
        self.lead_left.store(self.nanos(), Relaxed);
        self.has_lead.store(false, SeqCst);
        self.tell_followers();
        if self.background_dozes.load(SeqCst) && self.background_dozes.swap(false, SeqCst) {
            self.background.get().into_iter().for_each(Thread::unpark);
        }
    }

    fn follow(&self, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        self.followers.fetch_add(1, SeqCst);
        fence(SeqCst);
        let seen = *lock(&self.news);
        if !done() && self.has_lead.load(SeqCst) {
            let limit = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            drop(self.news_arrived.wait_timeout_while(lock(&self.news), limit, |news| *news == seen));
        }
        self.followers.fetch_sub(1, SeqCst);
    }

    /// Runs passes until `done` or `deadline`: spinning at first, then sleeping between them.
    fn run(&self, runner: &mut Runner, alarm: &Alarm, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        runner.spin.restart();
        let mut woken = false;
        loop {
            let (now, moved) = self.pass(std::mem::take(&mut woken), alarm);
            let worked = moved.is_some();
            if let Some(bytes) = moved {
                runner.spin.on_work(now, bytes);
                runner.sleeper.on_busy_pass();
            }
            if done() || deadline.is_some_and(|deadline| now >= deadline) {
                return;
            } else if worked {
                continue;
            } else if runner.spin.goes_on(now) {
                runner.spin.pause(now);
            } else {
                woken = true;
                self.sleep(&mut runner.sleeper, alarm, done, deadline);
            }
        }
    }

    /// Returns when the pass began, and if it found anything to do, the bytes that have moved.
    fn pass(&self, thorough: bool, own: &Alarm) -> (Instant, Option<usize>) {
        while self.contenders.load(Relaxed) > 0 {
            thread::yield_now();
        }
        let mut core = lock(&self.core);
        let (now, submitted) = (Instant::now(), !self.submissions.is_empty());
        let pass = |engine: &mut dyn Drive| {
            let worked = engine.receive(now, thorough) | engine.transmit() | submitted;
            (worked || engine.on_idle(now)).then(|| engine.take_moved())
        };
        let moved = self.act(&mut core, pass).unwrap_or(submitted.then_some(0));
        drop(core);
        if moved.is_some() {
            self.announce(Some(own));
        }
        (now, moved)
    }

    fn sleep(&self, sleeper: &mut Sleeper, alarm: &Alarm, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        alarm.listen(true);
        fence(SeqCst);
        if self.pass(true, alarm).1.is_none() && !done() {
            let due = lock(&self.core).as_mut().ok().map(|engine| sleeper.watch().map(|()| engine.prepare_to_sleep()));
            if let Some(Err(cause)) = due.map(|due| sleeper.sleep(due?.into_iter().chain(deadline).min())) {
                self.halt(&mut self.contend(), Error::Engine(format!("the engine cannot wait for packets: {cause}")));
            }
        }
        alarm.listen(false);
    }

    fn run_in_background(&self, mut runner: Runner) {
        let mut last_left = None;
        while !self.stopped.load(SeqCst) {
            let (has_lead, left) = (self.has_lead.load(SeqCst), self.lead_left.load(Relaxed));
            if has_lead && last_left.replace(left) == Some(left) {
                // One wait has lasted a whole tick, and may last hours.
                self.background_dozes.store(true, SeqCst);
                if self.has_lead.load(SeqCst) {
                    thread::park();
                }
            } else if has_lead || self.started.elapsed() < Duration::from_nanos(left) + BETWEEN_WAITS {
                self.standby.rest();
            } else {
                let relieved = || self.has_lead.load(SeqCst) || self.lead_left.load(Relaxed) != left;
                self.run(&mut runner, &self.background_alarm, &|| relieved() || self.stopped.load(SeqCst), None);
                runner.sleeper.unwatch();
            }
        }
    }
}
