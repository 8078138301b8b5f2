//! Carries out one numbered call: the ranks' agreement and the schedule side by side, under one time-out.

mod agreement;
mod compression;
mod executor;
mod memory;
mod offload;
mod pool;
mod queue;
mod roll_call;
mod tasks;
mod threads;
mod timer;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use braid::{Allocation, EAGER_MAX, Region, Ticket, Transfer};
use braid_fork::lock;

use self::agreement::{Agreement, Hop};
pub(crate) use self::agreement::{CARGO_LIMIT, Payload};
use self::executor::Execution;
use self::memory::Memory;
pub(crate) use self::offload::Offload;
use self::pool::Pool;
use self::queue::Queue;
pub(crate) use self::queue::{Needs, State};
use self::roll_call::RollCall;
pub(crate) use self::tasks::{Task, block_on};
use self::tasks::{Tasks, until};
pub(crate) use self::timer::WaitTimer;
use crate::algorithm::Algorithm;
use crate::error::Error;
use crate::members::{LANES, Members};
use crate::reduce::Reduction;
use crate::schedule::{self, Layout, Plan};
use crate::signature::{Kind, Origin, Signature, digest_of_name};
use crate::tuning::queue::{FAR_TAIL, TAIL};
use crate::tuning::run::SCRATCH_KEPT;

/// The buffers that a plan's spans lie in.
pub(crate) struct Buffers<'a, 'b> {
    pub inputs: &'a [&'a [u8]],
    pub outputs: &'a mut [&'b mut [u8]],
    /// Needed if the plan reduces.
    pub reduction: Option<Reduction>,
}

/// What a communicator's calls share.
pub(crate) struct Shared {
    pub tasks: Tasks,
    pub queue: Mutex<Queue>,
    pool: Mutex<Pool>,
    hops: Vec<Hop>,
    roll_call: RollCall,
    scratch: Mutex<Vec<Region>>,
    pub members: Arc<Members>,
}

impl Shared {
    pub fn new(members: Arc<Members>) -> Self {
        let hops = agreement::hops(members.group.rank(), members.group.world());
        let (tasks, queue, pool, roll_call, scratch) = Default::default();
        Self { tasks, queue, pool, hops, roll_call, scratch, members }
    }

    fn take_scratch(&self, len: usize) -> braid::Result<Region> {
        let kept = (len > 0).then(|| lock(&self.scratch).pop()).flatten();
        kept.filter(|kept| kept.len() >= len).map_or_else(|| Region::zeroed(len), Ok)
    }

    fn keep_scratch(&self, scratch: Region) {
        let mut kept = lock(&self.scratch);
        if !scratch.is_empty() && kept.iter().chain([&scratch]).map(|it| it.len()).sum::<usize>() <= SCRATCH_KEPT {
            kept.push(scratch);
        }
    }

    /// Waits until every small send is acknowledged or has failed, since other ranks may still need it.
    pub fn flush(&self, timeout: Option<Duration>) -> Result<(), Error> {
        let (members, mut patience) = (&*self.members, WaitTimer::new(timeout));
        let is_flushed = || lock(&self.pool).awaited().next().is_none();
        while !is_flushed() {
            if patience.wait(members, is_flushed) {
                members.ensure_uninterrupted()?;
                if let Some(timeout) = patience.expired().filter(|_| !is_flushed()) {
                    let (call, silent) =
                        (format!("the close{}", members.of_group()), members.job_ranks(lock(&self.pool).awaited()));
                    return Err(Error::TimedOut { call, timeout, missing: Vec::new(), silent });
                }
            }
        }
        Ok(())
    }
}

/// A call's number and lane. Dropping it ends the call.
pub(crate) struct Runner {
    number: u64,
    timeout: Option<Duration>,
    origin: Origin,
    /// Whether the ranks named different threads in the last agreement.
    threads_differed: bool,
    ticket: Ticket,
    outcome: Option<Result<(), Error>>,
    /// The size of an element, if the next plan's messages may be compressed: both ends know their lengths.
    pub element: Option<usize>,
    /// That between the sites of the next plan, or zero.
    pub round_trip: Duration,
    /// It is measuring, which every rank has begun.
    pub is_measuring: bool,
    /// Memory that the call's buffers may lie in, and that outlasts it.
    pub allocations: Vec<Allocation>,
    pub state: Arc<State>,
    pub shared: Arc<Shared>,
}

impl Runner {
    /// `needs` is called in the order of the numbers.
    pub fn new(
        shared: &Arc<Shared>,
        name: &'static str,
        timeout: Option<Duration>,
        origin: Origin,
        needs: impl FnOnce() -> Needs,
    ) -> Self {
        let mut queue = lock(&shared.queue);
        let needs = needs();
        let ((number, state), ticket) =
            (queue.add(needs, origin.thread), shared.members.log.begin(name, needs.len as u64));
        Self {
            number,
            timeout,
            origin,
            threads_differed: false,
            ticket,
            outcome: None,
            element: None,
            is_measuring: false,
            round_trip: Duration::ZERO,
            allocations: Vec::new(),
            state,
            shared: shared.clone(),
        }
    }

    pub fn members(&self) -> &Members {
        &self.shared.members
    }

    fn lane(&self) -> u32 {
        (self.number % u64::from(LANES)) as u32
    }

    /// The older calls have time-outs, and this one's starts afterwards.
    pub async fn turn(&mut self) -> Result<(), Error> {
        self.outcome = None;
        if !self.state.may_start() {
            until(|| self.state.may_start() || self.members().has_failed()).await;
        }
        self.members().ensure_open()
    }

    pub fn on_measured(&self) {
        self.change_queue(Queue::on_measured);
    }

    fn change_queue(&self, change: fn(&mut Queue, u64) -> bool) {
        let admitted = change(&mut lock(&self.shared.queue), self.number);
        if admitted {
            self.members().endpoint().wake();
        }
    }

    /// Notes how the call has gone so far. A failure is the communicator's, whose first one is returned.
    pub fn conclude(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        let outcome = outcome.map_err(|error| self.members().fail(error));
        self.outcome.insert(outcome).clone()
    }

    /// Returns once every rank has shown the same signature.
    pub async fn agree(&mut self, signature: Signature, payload: Payload<'_>) -> Result<(), Error> {
        self.drive(signature, payload, None).await
    }

    /// Runs `plan` while the ranks agree. The transport has let go of the buffers when this returns.
    pub async fn run(
        &mut self,
        signature: Signature,
        payload: Payload<'_>,
        plan: &Plan,
        buffers: Buffers<'_, '_>,
    ) -> Result<(), Error> {
        let shared = self.shared.clone();
        let mut scratch = shared.take_scratch(plan.scratch_len)?;
        let kept = (scratch.len() > EAGER_MAX).then(|| scratch.allocation()).flatten();
        let outcome = self.run_in(signature, payload, plan, buffers, (&mut scratch, kept), None).await;
        shared.keep_scratch(scratch);
        outcome
    }

    /// The same, with the caller's scratch memory, and perhaps on a device.
    pub async fn run_in(
        &mut self,
        signature: Signature,
        payload: Payload<'_>,
        plan: &Plan,
        buffers: Buffers<'_, '_>,
        (scratch, allocation): (&mut [u8], Option<Allocation>),
        offload: Option<Offload<'_>>,
    ) -> Result<(), Error> {
        let (shared, allocations) = (self.shared.clone(), self.allocations.iter().cloned().chain(allocation).collect());
        let memory = Memory::new(buffers.inputs, buffers.outputs, scratch, allocations);
        let mut execution = Execution::new(
            &shared.members,
            (self.lane(), self.element.take()),
            plan,
            memory,
            buffers.reduction,
            offload,
        );
        let outcome = self.drive(signature, payload, Some(&mut execution)).await;
        outcome.map_err(|error| shared.members.fail(error))
    }

    async fn drive(
        &mut self,
        signature: Signature,
        payload: Payload<'_>,
        mut execution: Option<&mut Execution<'_, '_>>,
    ) -> Result<(), Error> {
        let Shared { members, pool, hops, .. } = &*self.shared;
        let mut agreement = Agreement::new(signature, self.origin, payload, self.number, self.lane());
        let (mut patience, mut ticks) = (WaitTimer::new(self.timeout), false);
        let tail = if self.round_trip.is_zero() { TAIL / 2 } else { FAR_TAIL };
        let mut is_in_bulk =
            signature.name() != Kind::Survey.name() && execution.as_ref().is_some_and(|it| it.bytes_left > TAIL / 2);
        let (mut wrong_length, mut all_here) = (None, None);
        loop {
            let (agreed, executed) = match (&mut execution, &mut *lock(pool)) {
                (None, pool) => (agreement.advance(hops, members, pool)?, Ok(true)),
                (Some(execution), pool) => members.endpoint().together(|| {
                    agreement.advance(hops, members, pool).map(|agreed| (agreed, execution.advance(pool, ticks)))
                })?,
            };
            if agreed && execution.as_ref().is_some_and(|it| it.bytes_left > EAGER_MAX) {
                all_here.get_or_insert_with(Instant::now);
            }
            match executed {
                Ok(false) => {}
                Ok(true) => {
                    if let Some((ended, began)) = execution.take().zip(all_here) {
                        lock(pool)
                            .compression
                            .on_call(ended.bytes_sent, began.elapsed().saturating_sub(2 * self.round_trip));
                    }
                }
                // The signatures will say more about it, if they differ.
                Err(error @ Error::UnexpectedLength { .. }) => (wrong_length, execution) = (Some(error), None),
                Err(error) => return Err(error),
            }
            if agreed && execution.is_none() {
                self.threads_differed = agreement.threads_differ();
                return wrong_length.map_or_else(|| lock(pool).reap(), Err);
            }
            if is_in_bulk && execution.as_ref().is_none_or(|it| it.bytes_left <= tail) {
                is_in_bulk = false;
                self.change_queue(Queue::on_tail);
            }
            if ticks {
                self.tick(&signature, &patience, agreed || self.is_measuring).await?;
            }
            let ready = || agreement.can_advance() || execution.as_ref().is_some_and(|it| it.can_advance());
            ticks = patience.until(members, ready).await;
        }
    }

    /// Waits for a transfer that is no part of a plan, once every rank is known to have arrived.
    pub async fn finish(&self, signature: &Signature, transfer: &Transfer) -> Result<(), Error> {
        let mut patience = WaitTimer::new(self.timeout);
        while !transfer.is_done() {
            if patience.until(self.members(), || transfer.is_done()).await {
                self.tick(signature, &patience, true).await?;
            }
        }
        Ok(())
    }

    async fn tick(&self, signature: &Signature, patience: &WaitTimer, agreed: bool) -> Result<(), Error> {
        let Shared { members, roll_call, queue, .. } = &*self.shared;
        members.ensure_open()?;
        let position = (lock(queue).last, patience.started);
        let heard = roll_call.answer(members, position);
        // Once all have arrived, a rank that is gone may have finished. If this one needs it, a transfer will fail.
        if !agreed {
            heard?;
        }
        let Some(timeout) = patience.expired() else { return Ok(()) };
        let (missing, silent) = if agreed {
            (Vec::new(), roll_call.silent(members, position).await?)
        } else {
            (roll_call.take(members, position, self.number).await?, Vec::new())
        };
        let call = format!("{} (call {}{})", signature.name(), self.number, members.of_group());
        Err(Error::TimedOut { call, timeout, missing, silent })
    }

    /// Fails on every rank if the last agreement shows threads that race.
    pub async fn check_threads(&mut self) -> Result<(), Error> {
        if self.threads_differed { Box::pin(self.compare_threads()).await } else { Ok(()) }
    }

    async fn compare_threads(&mut self) -> Result<(), Error> {
        let (group, busy) = (self.members().group.clone(), lock(&self.members().busy_threads).clone());
        let busy = busy.map(|list| list()).unwrap_or_default();
        let others = busy.iter().map(|name| digest_of_name(name));
        let own = threads::names(self.origin.thread, lock(&self.shared.queue).threads().chain(others));
        let (mut table, signature) = (vec![own; group.world()], Signature::new(Kind::AllGather));
        let task = schedule::Task::AllGather { lens: vec![size_of_val(&own); group.world()] };
        let layout = Layout::in_rank_order(group.world());
        let plan = Plan::new(schedule::build(&task, Algorithm::RecursiveDoubling, &layout, group.rank()));
        let mut blocks: Vec<_> = table.iter_mut().map(bytemuck::bytes_of_mut).collect();
        self.run(signature, Payload::None, &plan, Buffers { inputs: &[], outputs: &mut blocks, reduction: None })
            .await?;
        let Some([one, other]) = threads::crossed(&table).map(|ranks| ranks.map(|it| self.members().job_rank(it)))
        else {
            return Ok(());
        };
        Err(Error::Mismatch(format!(
            "ranks {one} and {other} made a collective on different threads, and each also runs the other's thread, so \
             they may not mean the same one; give each thread a group of its own"
        )))
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let members = &self.shared.members;
        if members.is_forked() {
            return;
        }
        // The other ranks must not wait for a call that was given up.
        let given_up = || Err(members.fail(Error::Aborted("a collective was given up before its end".into())));
        let outcome = self.outcome.take().unwrap_or_else(given_up);
        members.record(self.ticket, &outcome);
        // A barrier that this admits must find it done.
        self.state.settle(outcome);
        self.change_queue(Queue::remove);
        self.state.announce();
    }
}
