//! A communicator, its settings, and what every call does: record itself, pick a plan, run it, and spread a failure.

mod moving;
mod reducing;
mod regions;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use braid::EAGER_MAX;
use braid::{Group, Rank};

use crate::algorithm::Algorithm;
use crate::element::DataType;
use crate::error::Error;
use crate::members::{AbortHandle, Members, Scope, lock};
use crate::messenger::Messenger;
use crate::model::{self, Costs, Model};
use crate::run::{Buffers, Payload, Runner};
use crate::schedule::{self, Layout, Plan, Task};
use crate::signature::{Collective, Origin, Signature, digest};
use crate::survey::{self, Survey};

/// The channel of [`Communicator::new`]: "coll" in ASCII.
const DEFAULT_CHANNEL: u32 = 0x636f_6c6c;
/// The cache of plans is emptied past this weight: about 10 MiB, and room for every bucket of a large model.
const CACHED_STEPS: usize = 1 << 16;

/// Runs collectives among the ranks of a group.
///
/// Every rank must make the same calls in the same order, and a call returns only once every rank has made it. Ranks
/// that disagree get an error that shows both sides. A call that fails ends the communicator on every rank, with the
/// first cause; what its outputs then hold is unspecified. Buffers are used in place, and only until the call returns.
pub struct Communicator {
    runner: Runner,
    messenger: Messenger,
    forced: Result<Option<Algorithm>, Error>,
    deterministic: bool,
    assumed: Model,
    measured: Option<(Model, Arc<Survey>)>,
    /// The calls that have asked for a measurement.
    uses: u64,
    /// By task, algorithm and the layout's digest.
    plans: HashMap<(Task, Algorithm, u64), Plan>,
    cached_steps: usize,
    last_algorithm: Option<Algorithm>,
    /// Set inside [`in_parts`](Self::in_parts).
    whole: Option<Whole>,
}

struct Whole {
    len: usize,
    ticket: Option<braid::Ticket>,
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
        Self {
            assumed: Model::new(Layout::in_rank_order(members.group.world()), Costs::ASSUMED),
            messenger: Messenger::new(members.clone()),
            runner: Runner::new(members),
            forced,
            deterministic: false,
            measured: None,
            uses: 0,
            plans: HashMap::new(),
            cached_steps: 0,
            last_algorithm: None,
            whole: None,
        }
    }

    /// The group, for its rank, world, endpoint and connections.
    pub fn group(&self) -> &Group {
        &self.runner.members.group
    }

    /// Names the group in errors.
    pub fn set_name(&mut self, name: &str) {
        *lock(&self.runner.members.name) = name.into();
    }

    /// Limits each later collective, and the wait for the last sends when this is dropped. At first there is no limit: a
    /// dead rank is an error, and a slow one is waited for.
    ///
    /// Finding out which ranks are missing takes up to two seconds more.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.runner.timeout = timeout;
    }

    /// While this or [`braid::Config::deterministic`] is on, no measurement sways a schedule, so that runs give the
    /// same bits. Every rank must set the same.
    pub fn set_deterministic(&mut self, deterministic: bool) {
        self.deterministic = deterministic;
    }

    /// Uses `algorithm` for every collective that has it, in place of `BRAID_ALGO`. `None` leaves the choice to braid.
    /// Every rank must set the same.
    pub fn set_algorithm(&mut self, algorithm: Option<Algorithm>) {
        self.forced = Ok(algorithm);
    }

    /// Says who makes the later calls, for a layer in which several may, so that calls which look alike can be told
    /// apart. Ranks that name different callbacks fail. Different threads only show in
    /// [`threads_differed`](Self::threads_differed), since ranks need not have the same ones.
    pub fn set_origin(&mut self, callback: Option<&str>, thread: &str) {
        let digest = |name: &str| digest(name.bytes().map(usize::from));
        self.runner.origin = Origin { callback: callback.map(digest), thread: digest(thread) };
    }

    /// Whether the ranks named different threads for the last collective. All get the same answer.
    pub fn threads_differed(&self) -> bool {
        self.runner.threads_differed
    }

    /// A thread that waits calls `interrupt` every 50 ms. If that returns true, the communicator fails.
    pub fn set_interrupt(&mut self, interrupt: impl Fn() -> bool + Send + Sync + 'static) {
        *lock(&self.runner.members.interrupt) = Some(Arc::new(interrupt));
    }

    /// The algorithm of the last collective that moved data.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.last_algorithm
    }

    /// The order of the ranks in rings: rank order until the network has been measured.
    pub fn ring_order(&self) -> &[Rank] {
        &self.model().layout.order
    }

    /// Sends and receives among the same ranks, from any thread.
    pub fn messenger(&self) -> Messenger {
        self.messenger.clone()
    }

    /// Lets another thread fail the communicator, even during a call.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.runner.members))
    }

    /// From now on, a failure of either of the two fails the other, with the same error.
    pub fn fail_with(&mut self, other: &mut Self) {
        lock(&self.runner.members.followers).push(Arc::downgrade(&other.runner.members));
        lock(&other.runner.members.followers).push(Arc::downgrade(&self.runner.members));
    }

    /// Fails the communicator on every rank, with `cause`.
    pub fn abort(&self, cause: &str) {
        self.abort_handle().abort(cause);
    }

    /// Measures the network now, and not in the first collective of over 64 KiB. Every rank must call it. It does
    /// nothing if that is done already, in deterministic mode, or between two ranks.
    pub fn measure(&mut self) -> Result<(), Error> {
        self.call(Collective::Survey.name(), 0, |this| {
            let signature = Signature::new(Collective::Survey);
            this.ensure_measured(signature)?;
            this.runner.agree(signature.scheduled(Algorithm::RecursiveDoubling, 0), Payload::None)
        })
    }

    /// Runs one collective of `total_len` bytes as several calls on parts of it. The ranks compare `total_len` in each,
    /// and the flight recorder sees one collective.
    pub fn in_parts<T, E: fmt::Display>(
        &mut self,
        total_len: usize,
        run: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let outer = self.whole.replace(Whole { len: total_len, ticket: None });
        let outcome = run(self);
        if let Some(ticket) = std::mem::replace(&mut self.whole, outer).and_then(|whole| whole.ticket) {
            self.runner.members.record(ticket, &outcome);
        }
        outcome
    }

    /// The frame of every collective.
    fn call(
        &mut self,
        name: &'static str,
        len: usize,
        body: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let log = &self.runner.members.log;
        let ticket = match &mut self.whole {
            Some(Whole { ticket: Some(_), .. }) => None,
            // The first part begins the whole's record, and `in_parts` ends it.
            Some(whole) => {
                whole.ticket = Some(log.begin(name, whole.len as u64));
                None
            }
            None => Some(log.begin(name, len as u64)),
        };
        self.runner.call += 1;
        let outcome = self.runner.members.ensure_open().and_then(|()| body(self));
        let outcome = outcome.map_err(|error| self.runner.members.fail(error));
        ticket.into_iter().for_each(|ticket| self.runner.members.record(ticket, &outcome));
        outcome
    }

    fn signature(&self, collective: Collective, data_type: DataType) -> Signature {
        Signature::new(collective).of(data_type).part_of(self.whole.as_ref().map(|whole| whole.len))
    }

    fn rooted(&self, signature: Signature, root: Rank) -> Result<Signature, Error> {
        self.runner.members.ensure_member(root, "root")?;
        Ok(signature.rooted(self.runner.members.job_rank(root)))
    }

    fn is_deterministic(&self) -> bool {
        self.deterministic || self.group().endpoint().config().deterministic
    }

    fn model(&self) -> &Model {
        self.measured.as_ref().filter(|_| !self.is_deterministic()).map_or(&self.assumed, |(model, _)| model)
    }

    /// Two ranks have one ring, and no choice that a measurement would change by much.
    fn ensure_measured(&mut self, signature: Signature) -> Result<(), Error> {
        if self.group().world() <= 2 || self.is_deterministic() {
            return Ok(());
        }
        self.uses += 1;
        let held = self.measured.as_ref().map(|(_, survey)| survey);
        if held.is_none_or(|held| held.is_due_again(self.uses)) {
            // A rank that makes another call would not join in, and must be told so in that call's terms.
            self.runner.agree(signature, Payload::None)?;
            let survey = survey::obtain(&mut self.runner, held.is_none())?;
            if held.is_none_or(|held| survey.betters(held)) {
                self.measured = Some((survey.model_of(self.group()), survey));
            }
        }
        Ok(())
    }

    /// `len` is the same on every rank.
    fn choose(&mut self, collective: Collective, signature: Signature, len: usize) -> Result<Algorithm, Error> {
        let forced = self.forced.clone()?.filter(|forced| model::algorithms(collective).contains(forced));
        if len > EAGER_MAX {
            self.ensure_measured(signature)?;
        }
        Ok(*self.last_algorithm.insert(forced.unwrap_or_else(|| self.model().choose(collective, len))))
    }

    fn run(
        &mut self,
        signature: Signature,
        (task, algorithm): (Task, Algorithm),
        payload: Payload,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let (rank, world, order) = (self.group().rank(), self.group().world(), self.model().layout.digest);
        let layout = match payload {
            Payload::BlockLens(lens) => order ^ digest(lens.iter().copied()),
            _ if algorithm == Algorithm::Direct => 0,
            _ => order,
        };
        let key = (task, algorithm, order);
        if !self.plans.contains_key(&key) {
            if self.cached_steps > CACHED_STEPS {
                self.plans.clear();
                self.cached_steps = 0;
            }
            let plan = Plan::new(schedule::build(&key.0, algorithm, &self.model().layout, rank));
            self.cached_steps += plan.steps.len() + world;
            self.plans.insert(key.clone(), plan);
        }
        self.runner.run(signature.scheduled(algorithm, layout), payload, &self.plans[&key], buffers)
    }

    /// Each block's length, if there is one for each rank and each holds whole elements.
    fn block_lens(&self, blocks: &[impl AsRef<[u8]>], data_type: DataType) -> Result<Vec<usize>, Error> {
        let (count, world) = (blocks.len(), self.group().world());
        if count != world {
            return Err(Error::Invalid(format!("{count} blocks were given for {world} ranks; give one for each rank")));
        }
        blocks.iter().map(|block| whole_elements(block.as_ref(), data_type)).collect()
    }
}

/// The buffer's length, if it holds whole elements.
fn whole_elements(buffer: &[u8], data_type: DataType) -> Result<usize, Error> {
    let (len, multiple) = (buffer.len(), data_type.size());
    len.is_multiple_of(multiple).then_some(len).ok_or(Error::Indivisible { len, multiple, parts: "whole elements" })
}

fn ensure_equal(source_len: usize, destination_len: usize) -> Result<(), Error> {
    (source_len == destination_len).then_some(()).ok_or(Error::UnequalBuffers { source_len, destination_len })
}

fn total_len(blocks: &[impl AsRef<[u8]>]) -> usize {
    blocks.iter().map(|block| block.as_ref().len()).sum()
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("group", self.group()).finish_non_exhaustive()
    }
}
