//! A communicator and its settings.

mod blocking;
mod regions;
mod started;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use braid::{Allocation, Group, Rank};
use braid_fork::lock;

use crate::algorithm::Algorithm;
use crate::call::{Call, Settings};
use crate::error::Error;
use crate::members::{AbortHandle, Members, Scope};
use crate::messenger::Messenger;
use crate::model::Model;
use crate::planner::Planner;
use crate::run::{self, Shared};
use crate::signature::{Kind, Origin, digest_of_name};
use crate::tuning::queue::TINY;

/// The channel of [`Communicator::new`]: "coll" in ASCII.
const DEFAULT_CHANNEL: u32 = 0x636f_6c6c;

/// Runs collectives among the ranks of a group.
///
/// Every rank must make the same calls in the same order, and a call ends only once every rank has made it. Ranks
/// that disagree get an error that shows both sides. A call that fails ends the communicator on every rank, with the
/// first cause; what its outputs then hold is unspecified. Buffers are used in place, and only until the call ends.
///
/// Dropping it waits for the collectives that were [started](Self::start).
pub struct Communicator {
    shared: Arc<Shared>,
    planner: Arc<Planner>,
    messenger: Messenger,
    settings: Settings,
    /// Runs started collectives while nobody waits for one.
    thread: OnceLock<Option<JoinHandle<()>>>,
    /// False for one that [`reserve`](Self::reserve) made.
    is_original: bool,
    /// The call of which the blocking ones are parts.
    reserved: Option<Call>,
    /// Set inside [`in_parts`](Self::in_parts).
    whole_len: Option<usize>,
    /// Set inside [`within`](Self::within).
    allocations: Vec<Allocation>,
    /// As of the last blocking call.
    measured: Option<Arc<Model>>,
    last_algorithm: Option<Algorithm>,
}

impl Communicator {
    /// A communicator that has the endpoint to itself: a call that fails aborts the endpoint, so that no rank is left
    /// waiting. Channel `0x636f6c6c` of each connection is the communicator's, and the others are free for messages of
    /// your own.
    ///
    /// Sends nothing: connections are made as collectives need them.
    pub fn new(group: Group) -> Self {
        Self::of(Members::new(group, DEFAULT_CHANNEL, Scope::Endpoint), Algorithm::from_env())
    }

    /// One of any number of communicators on an endpoint, which different threads may use at once. A failure closes
    /// only `channel`, and so does dropping the communicator and its messengers.
    ///
    /// Every member must give the same `channel`, and no two of them may have used it with each other before. Sends
    /// nothing, and fails only if `BRAID_ALGO` names no algorithm.
    pub fn on_channel(group: Group, channel: u32) -> Result<Self, Error> {
        let forced = Algorithm::from_env()?;
        Ok(Self::of(Members::new(group, channel, Scope::Channel), Ok(forced)))
    }

    fn of(members: Members, forced: Result<Option<Algorithm>, Error>) -> Self {
        let members = Arc::new(members);
        let (planner, messenger) = (Arc::new(Planner::new(members.group.world())), Messenger::new(members.clone()));
        let settings = Settings { timeout: None, forced, deterministic: false, origin: Origin::default() };
        Self::sharing(Arc::new(Shared::new(members)), planner, messenger, settings)
    }

    fn sharing(shared: Arc<Shared>, planner: Arc<Planner>, messenger: Messenger, settings: Settings) -> Self {
        let (thread, reserved, whole_len, allocations, measured, last_algorithm) = Default::default();
        Self {
            shared,
            planner,
            messenger,
            settings,
            thread,
            is_original: true,
            reserved,
            whole_len,
            allocations,
            measured,
            last_algorithm,
        }
    }

    /// The group, for its rank, world, endpoint and connections.
    pub fn group(&self) -> &Group {
        &self.shared.members.group
    }

    /// Names the group in errors.
    pub fn set_name(&mut self, name: &str) {
        *lock(&self.shared.members.name) = name.into();
    }

    /// Limits each later collective, and the wait for the last sends when this is dropped. At first there is no limit: a
    /// dead rank is an error, and a slow one is waited for.
    ///
    /// Finding out which ranks are missing takes up to two seconds more.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.settings.timeout = timeout;
    }

    /// While this or [`braid::Config::deterministic`] is on, no measurement sways a schedule, so that runs give the
    /// same bits. Every rank must set the same.
    pub fn set_deterministic(&mut self, deterministic: bool) {
        self.settings.deterministic = deterministic;
    }

    /// Uses `algorithm` for every collective that has it, in place of `BRAID_ALGO`. `None` leaves the choice to braid.
    /// Every rank must set the same.
    pub fn set_algorithm(&mut self, algorithm: Option<Algorithm>) {
        self.settings.forced = Ok(algorithm);
    }

    /// Says who makes the later calls, for a layer in which several may, so that calls which look alike can be told
    /// apart. Ranks that name different callbacks fail. Ranks that name different threads fail only if each also has
    /// the other's, with an unfinished call or among its [busy threads](Self::set_busy_threads).
    pub fn set_origin(&mut self, callback: Option<&str>, thread: &str) {
        self.settings.origin = Origin { callback: callback.map(digest_of_name), thread: digest_of_name(thread) };
    }

    /// `list` names the threads that might make a call. It is asked only when the ranks have named different ones.
    pub fn set_busy_threads(&mut self, list: impl Fn() -> Vec<String> + Send + Sync + 'static) {
        *lock(&self.shared.members.busy_threads) = Some(Arc::new(list));
    }

    /// A thread that waits calls `interrupt` every 50 ms. If that returns true, the communicator fails.
    pub fn set_interrupt(&mut self, interrupt: impl Fn() -> bool + Send + Sync + 'static) {
        *lock(&self.shared.members.interrupt) = Some(Arc::new(interrupt));
    }

    /// The algorithm of the last blocking collective that moved data.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.last_algorithm
    }

    /// The order of the ranks in rings: rank order until the network has been measured.
    pub fn ring_order(&self) -> &[Rank] {
        let is_deterministic = self.settings.deterministic || self.group().endpoint().config().deterministic;
        &self.measured.as_ref().filter(|_| !is_deterministic).unwrap_or(&self.planner.assumed).layout.order
    }

    /// Sends and receives among the same ranks, from any thread.
    pub fn messenger(&self) -> Messenger {
        self.messenger.clone()
    }

    /// Lets another thread fail the communicator, even during a call.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.shared.members))
    }

    /// From now on, a failure of either of the two fails the other, with the same error.
    pub fn fail_with(&mut self, other: &mut Self) {
        lock(&self.shared.members.followers).push(Arc::downgrade(&other.shared.members));
        lock(&other.shared.members.followers).push(Arc::downgrade(&self.shared.members));
    }

    /// Fails the communicator on every rank, with `cause`.
    pub fn abort(&self, cause: &str) {
        self.abort_handle().abort(cause);
    }

    /// Runs one collective of `total_len` bytes as several calls on parts of it. The ranks compare `total_len` in each,
    /// and the flight recorder sees one collective.
    pub fn in_parts<T, E: fmt::Display>(
        &mut self,
        total_len: usize,
        run: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let (outer, was_reserved) = (self.whole_len.replace(total_len), self.reserved.is_some());
        let outcome = run(self);
        self.whole_len = outer;
        if let Some((call, error)) = self.reserved.as_mut().zip(outcome.as_ref().err()) {
            let _ = call.runner.conclude(Err(Error::Aborted(error.to_string())));
        }
        self.reserved.take_if(|_| !was_reserved);
        outcome
    }

    fn number(&self, kind: Kind, len: usize) -> Call {
        Call::new(&self.shared, &self.planner, &self.settings, kind, len)
    }

    /// The frame of every blocking collective.
    fn block_on(
        &mut self,
        kind: Kind,
        len: usize,
        body: impl AsyncFnOnce(&mut Call) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let is_part = self.reserved.is_some() || self.whole_len.is_some();
        let mut call = self.reserved.take().unwrap_or_else(|| self.number(kind, self.whole_len.unwrap_or(len)));
        call.whole_len = self.whole_len;
        call.runner.allocations.clone_from(&self.allocations);
        let outcome = run::block_on(&self.shared.members, body(&mut call));
        self.last_algorithm = call.algorithm.or(self.last_algorithm);
        if len > TINY || kind == Kind::Survey {
            self.measured = self.planner.measured();
        }
        self.reserved = is_part.then_some(call);
        outcome
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let members = &self.shared.members;
        if members.is_forked() {
            // The child has no thread to join.
            return std::mem::forget(self.thread.take());
        }
        self.reserved = None;
        if !self.is_original {
            // A thread that waits for it may be running the engine.
            return members.endpoint().wake();
        }
        self.shared.tasks.close();
        self.thread.take().flatten().into_iter().for_each(|thread| drop(thread.join()));
        if let Err(error) = self.shared.flush(self.settings.timeout) {
            tracing::warn!("{}", members.fail(error));
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("group", self.group()).finish_non_exhaustive()
    }
}
