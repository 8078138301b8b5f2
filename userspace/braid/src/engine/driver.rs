//! Running a shard's engine: on a caller's thread or its own, spinning and then sleeping. Nobody sleeps holding it.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid_fork::lock;
use braid_proto::ConnectionId;

use super::affinity::Placement;
use super::batch::Batch;
use super::handover::{Duty, Role};
use super::shards::{Order, Shard};
use super::sleeper::Sleeper;
use super::spin::Spin;
use super::standby::Standby;
use super::{Engine, Submission, Task};
use crate::completion::SpareSlots;
use crate::engine::tuning::driver::BETWEEN_WAITS;
use crate::{Error, Result};

thread_local! {
    /// The driver whose [`Driver::together`] this thread is in.
    static GATHERING: Cell<*const Driver> = const { Cell::new(std::ptr::null()) };
}

/// What a thread needs in order to run the engine for a while.
struct Runner {
    role: Role,
    sleeper: Sleeper,
    spin: Spin,
}

pub(crate) struct Driver {
    /// `None` once it has stopped.
    engine: Mutex<Option<Engine>>,
    /// Threads queueing for it. A spinning thread gives way to them, since the lock is not fair.
    contenders: AtomicUsize,
    shard: Shard,
    /// On the first shard, which callers post to and wait on: the drivers of the others.
    pub(super) further: Vec<Arc<Driver>>,
    lead: Mutex<Runner>,
    batch: Batch,
    standby: Standby,
    pub spare_slots: SpareSlots,
    started: Instant,
}

impl Driver {
    /// `sleepers` are by role.
    pub(super) fn start(
        engine: Engine,
        [lead, background]: [Sleeper; 2],
        further: Vec<Arc<Driver>>,
        placement: Placement,
    ) -> io::Result<(Arc<Self>, JoinHandle<()>)> {
        let runner =
            |role, sleeper: Sleeper| Runner { role, sleeper: sleeper.on(engine.descriptors()), spin: Spin::new() };
        let (lead, background) = (runner(Role::Lead, lead), runner(Role::Background, background));
        let driver = Arc::new(Self {
            shard: engine.state.shard.clone(),
            engine: Mutex::new(Some(engine)),
            contenders: AtomicUsize::new(0),
            further,
            lead: Mutex::new(lead),
            batch: Batch::default(),
            standby: Standby::default(),
            spare_slots: SpareSlots::new(),
            started: Instant::now(),
        });
        let shared = driver.clone();
        let run = move || {
            placement.apply();
            shared.run_in_background(background);
        };
        let handle = thread::Builder::new().name("braid-engine".into()).spawn(run)?;
        driver.shard.handover().background.get_or_init(|| handle.thread().clone());
        Ok((driver, handle))
    }

    /// Posts an operation, and sends what it can at once unless another thread has the engine, or more are likely to follow.
    pub fn submit(&self, submission: Submission) {
        let len = submission.operation.len();
        self.shard.queue(Order::Post(submission));
        if GATHERING.get() == self {
            return self.standby.on_attended_post();
        }
        let send = |is_held| if is_held { self.wake() } else { self.send_submitted() };
        if self.standby.must_wake_for(len, self.batch.post(len, || self.nanos(), send)) {
            self.shard.handover().unpark_background();
        }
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
                if self.0.shard.has_orders() {
                    self.0.send_submitted();
                }
            }
        }
        let _until_return = Gathering(self, GATHERING.replace(self));
        post()
    }

    fn send_submitted(&self) {
        if let Ok(mut engine) = self.engine.try_lock() {
            let _ = self.act(&mut engine, Engine::transmit);
        }
        self.wake();
    }

    /// Changes the engine, waiting for at most the pass in progress.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let outcome = self.act(&mut self.contend(), |engine| {
            let outcome = change(engine);
            engine.settle();
            engine.transmit();
            outcome
        });
        self.wake();
        outcome
    }

    /// Returns once every shard has done `task` for the connection. One that has stopped has failed everything already.
    pub fn perform(&self, connection: ConnectionId, task: Task) {
        let _ = self.with_engine(|engine| engine.state.perform(connection, task));
        self.further.iter().for_each(|driver| _ = driver.with_engine(|_| ()));
    }

    /// Reads the engine, unless it has stopped.
    pub fn inspect<T>(&self, read: impl FnOnce(&Engine) -> T) -> Option<T> {
        let mut engine = self.contend();
        let admitted = self.shard.has_orders();
        let outcome = self.act(&mut engine, |engine| read(engine)).ok();
        drop(engine);
        if admitted {
            self.wake();
        }
        outcome
    }

    /// Drops the engine and its links, and ends the background thread.
    pub fn stop(&self) {
        self.halt(&mut self.contend(), Error::Closed);
    }

    fn contend(&self) -> MutexGuard<'_, Option<Engine>> {
        self.contenders.fetch_add(1, Relaxed);
        let engine = lock(&self.engine);
        self.contenders.fetch_sub(1, Relaxed);
        engine
    }

    /// Admits what was ordered, then acts. A panic, which a user's policy or `combine` may cause, fails the endpoint.
    fn act<T>(&self, engine: &mut Option<Engine>, action: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let attempt = match (engine.as_mut(), self.shard.fatal()) {
            (Some(engine), None) => catch_unwind(AssertUnwindSafe(|| {
                while let Some(order) = self.shard.next_order() {
                    engine.obey(order);
                }
                action(engine)
            }))
            .map_err(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                Error::Engine(format!("the engine stopped on a panic: {}", text.unwrap_or("no message")))
            }),
            (_, fatal) => Err(fatal.cloned().unwrap_or(Error::Closed)),
        };
        attempt.inspect_err(|error| self.halt(engine, error.clone()))
    }

    fn halt(&self, engine: &mut Option<Engine>, error: Error) {
        if let Some(engine) = engine.take() {
            engine.fail_all(self.shard.stop(error));
            self.shard.wake_all();
        }
    }

    /// Waits until `done`, which is true once the engine has stopped. False if `deadline` comes first.
    pub fn wait(&self, done: &dyn Fn() -> bool, deadline: Option<Instant>) -> bool {
        self.shard.handover().wait(done, deadline, || {
            self.run(&mut lock(&self.lead), done, deadline);
            self.nanos()
        })
    }

    /// Runs one pass, unless a waiter is running them. The background thread stands back while this is called often.
    pub fn poll(&self) {
        self.shard.handover().lead(|| {
            self.pass(false, Role::Lead);
            self.nanos()
        });
    }

    /// Makes every waiter look at its condition again.
    pub fn wake(&self) {
        self.shard.handover().announce(None);
    }

    /// Runs passes until `done` or `deadline`: spinning at first, then sleeping between them.
    fn run(&self, runner: &mut Runner, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        runner.spin.restart();
        let mut woken = false;
        loop {
            let (now, moved) = self.pass(std::mem::take(&mut woken), runner.role);
            if let Some(bytes) = moved {
                runner.spin.on_work(now, bytes);
                runner.sleeper.on_busy_pass();
            }
            if done() || deadline.is_some_and(|deadline| now >= deadline) {
                return;
            } else if moved.is_some() {
                continue;
            } else if runner.spin.goes_on(now) {
                runner.spin.pause(now);
            } else {
                woken = true;
                self.shard.handover().sleep(runner.role, || self.sleep(runner, done, deadline));
            }
        }
    }

    /// Returns when the pass began, and if it found anything to do, the bytes that have moved.
    fn pass(&self, thorough: bool, role: Role) -> (Instant, Option<usize>) {
        while self.contenders.load(Relaxed) > 0 {
            thread::yield_now();
        }
        let mut engine = lock(&self.engine);
        let (now, ordered) = (Instant::now(), self.shard.has_orders());
        let pass = |engine: &mut Engine| {
            let received = engine.receive(now, thorough);
            // A waiter gets its message sooner if setting the timers is left to the next pass.
            let worked = (received && engine.is_quiet()) || (received | engine.transmit() | ordered);
            (worked || engine.on_idle(now)).then(|| std::mem::take(&mut engine.state.moved))
        };
        let moved = self.act(&mut engine, pass).unwrap_or(None);
        drop(engine);
        if moved.is_some() {
            self.shard.handover().announce(Some(role));
        }
        (now, moved)
    }

    fn sleep(&self, Runner { role, sleeper, .. }: &mut Runner, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        if self.pass(true, *role).1.is_some() || done() {
            return;
        }
        let due = match lock(&self.engine).as_mut() {
            Some(engine) => sleeper.watch().map(|()| engine.prepare_to_sleep()),
            None => Ok(None),
        };
        if let Err(cause) = due.and_then(|due| sleeper.sleep(due.into_iter().chain(deadline).min())) {
            self.halt(&mut self.contend(), Error::Engine(format!("the engine cannot wait for packets: {cause}")));
        }
    }

    fn run_in_background(&self, mut runner: Runner) {
        let (handover, mut last_seen) = (self.shard.handover(), None);
        while self.shard.fatal().is_none() {
            match handover.duty(&mut last_seen) {
                Some(Duty::Run(left)) if self.started.elapsed() >= Duration::from_nanos(left) + BETWEEN_WAITS => {
                    self.run(&mut runner, &|| handover.is_relieved(left) || self.shard.fatal().is_some(), None);
                    runner.sleeper.unwatch();
                }
                Some(_) => self.standby.rest(),
                None => {}
            }
        }
        // It may be another shard that has stopped.
        self.stop();
    }
}
