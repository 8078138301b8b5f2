//! Which thread runs an engine, and who wakes whom.
//!
//! A caller that waits runs it itself, which saves two hand-offs a message; it is the *lead*. Other waiters follow: they
//! sleep until the lead has news or leaves. A background thread runs it when nobody waits, so that transfers and
//! keep-alives go on while the application computes.
//!
//! A thread that is about to sleep says so, fences, and looks for work. One that makes work fences, and looks for sleepers.
//! So one of the two sees the other. `tests/handover.rs` checks that with loom.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::sync::{AtomicBool, AtomicU64, AtomicUsize, Condvar, Mutex, Thread, fence, park};

/// Ends its thread's sleep on the links, or the next if none has begun.
pub(super) trait Waker {
    fn wake(&self);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Lead,
    Background,
}

/// What the background thread should do next.
pub(super) enum Duty {
    /// Look again in a tick.
    Rest,
    /// Run the engine until it [is relieved](Handover::is_relieved). The last lead left at this time.
    Run(u64),
}

struct Followers {
    count: AtomicUsize,
    /// Counts what they should look at: progress, and leads leaving.
    news: Mutex<u64>,
    news_arrived: Condvar,
}

pub(super) struct Handover<W> {
    has_lead: AtomicBool,
    /// When the last lead left, on its driver's clock.
    lead_left: AtomicU64,
    followers: Followers,
    /// By role, with whether that thread is asleep.
    wakers: [(W, AtomicBool); 2],
    pub background: OnceLock<Thread>,
    /// The background thread has stopped ticking, and the lead must wake it on leaving.
    background_is_parked: AtomicBool,
}

impl<W: Waker> Handover<W> {
    /// `wakers` are by role.
    pub fn new(wakers: [W; 2]) -> Self {
        Self {
            has_lead: AtomicBool::new(false),
            lead_left: AtomicU64::new(0),
            followers: Followers { count: AtomicUsize::new(0), news: Mutex::new(0), news_arrived: Condvar::new() },
            wakers: wakers.map(|waker| (waker, AtomicBool::new(false))),
            background: OnceLock::new(),
            background_is_parked: AtomicBool::new(false),
        }
    }

    /// Tells every thread that waits that something changed, but for the one in the `own` role.
    pub fn announce(&self, own: Option<Role>) {
        fence(SeqCst);
        for role in [Role::Lead, Role::Background].into_iter().filter(|&role| Some(role) != own) {
            let (waker, sleeps) = &self.wakers[role as usize];
            if sleeps.load(Relaxed) && sleeps.swap(false, AcqRel) {
                waker.wake();
            }
        }
        self.tell_followers();
    }

    /// `sleep` must take a last look for work, and then sleep on the role's waker. Whatever comes after that look wakes it.
    pub fn sleep(&self, role: Role, sleep: impl FnOnce()) {
        let (_, sleeps) = &self.wakers[role as usize];
        sleeps.swap(true, AcqRel);
        fence(SeqCst);
        sleep();
        sleeps.swap(false, AcqRel);
    }

    /// Calls `run` as the lead, unless there is one. It returns the time.
    pub fn lead(&self, run: impl FnOnce() -> u64) -> bool {
        if self.has_lead.swap(true, Acquire) {
            return false;
        }
        self.lead_left.store(run(), Relaxed);
        self.has_lead.swap(false, Release);
        fence(SeqCst);
        self.tell_followers();
        if self.background_is_parked.load(Relaxed) && self.background_is_parked.swap(false, AcqRel) {
            self.unpark_background();
        }
        true
    }

    /// Leads or follows until `done`. False if `deadline` comes first.
    pub fn wait(&self, done: &dyn Fn() -> bool, deadline: Option<Instant>, run: impl Fn() -> u64) -> bool {
        while !done() {
            if !self.lead(&run) {
                self.follow(done, deadline);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return done();
            }
        }
        true
    }

    fn follow(&self, done: &dyn Fn() -> bool, deadline: Option<Instant>) {
        let Followers { count, news, news_arrived } = &self.followers;
        let news = || news.lock().unwrap_or_else(PoisonError::into_inner);
        count.fetch_add(1, Relaxed);
        fence(SeqCst);
        let seen = *news();
        if !done()
            && self.has_lead.load(Acquire)
            && let Some(unchanged) = Some(news()).filter(|news| **news == seen)
        {
            let limit = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            drop(news_arrived.wait_timeout(unchanged, limit));
        }
        count.fetch_sub(1, Relaxed);
    }

    fn tell_followers(&self) {
        if self.followers.count.load(Relaxed) > 0 {
            *self.followers.news.lock().unwrap_or_else(PoisonError::into_inner) += 1;
            self.followers.news_arrived.notify_all();
        }
    }

    pub fn unpark_background(&self) {
        self.background.get().into_iter().for_each(Thread::unpark);
    }

    /// For the background thread, which keeps `last_seen` between calls. A wait that has lasted from one call to the next
    /// may last hours, so this then parks until it ends, and returns `None`.
    pub fn duty(&self, last_seen: &mut Option<u64>) -> Option<Duty> {
        let (has_lead, left) = (self.has_lead.load(Acquire), self.lead_left.load(Relaxed));
        if !has_lead {
            return Some(Duty::Run(left));
        } else if last_seen.replace(left) != Some(left) {
            return Some(Duty::Rest);
        }
        self.background_is_parked.swap(true, AcqRel);
        fence(SeqCst);
        if self.has_lead.load(Relaxed) {
            park();
        }
        None
    }

    /// Whether a caller has led since one `left`.
    pub fn is_relieved(&self, left: u64) -> bool {
        self.has_lead.load(Acquire) || self.lead_left.load(Relaxed) != left
    }
}
