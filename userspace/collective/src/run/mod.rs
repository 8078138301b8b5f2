//! Carries out one collective: the ranks' agreement and the schedule side by side, under one time-out.

mod agreement;
mod executor;
mod memory;
mod pool;
mod roll_call;

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid::{Region, Transfer};

use self::agreement::{Agreement, Hop};
pub(crate) use self::agreement::{CARGO_LIMIT, Payload};
use self::executor::Execution;
use self::memory::Memory;
use self::pool::Pool;
use self::roll_call::RollCall;
use crate::error::Error;
use crate::members::{Members, TICK};
use crate::reduce::Kernel;
use crate::schedule::Plan;
use crate::signature::{Origin, Signature};
use crate::tuning::run::SCRATCH_KEPT;

/// The buffers that a plan's spans lie in.
pub(crate) struct Buffers<'a, 'b> {
    pub inputs: &'a [&'a [u8]],
    pub outputs: &'a mut [&'b mut [u8]],
    /// Needed if the plan reduces.
    pub kernel: Option<Kernel>,
}

pub(crate) struct Runner {
    pool: Pool,
    hops: Vec<Hop>,
    roll_call: RollCall,
    scratch: Region,
    pub timeout: Option<Duration>,
    /// The number of the user's call in progress, from 1.
    pub call: u64,
    pub origin: Origin,
    /// Whether the ranks named different threads in the last agreement.
    pub threads_differed: bool,
    pub members: Arc<Members>,
}

/// The clock of one wait.
pub(crate) struct WaitTimer {
    started: Instant,
    timeout: Option<Duration>,
    next_tick: Instant,
}

impl WaitTimer {
    pub fn new(timeout: Option<Duration>) -> Self {
        let started = Instant::now();
        Self { started, timeout, next_tick: started + TICK.min(timeout.unwrap_or(TICK)) }
    }

    /// Waits until `ready` or the next tick, and returns whether a tick is due.
    pub fn wait(&mut self, members: &Members, ready: impl Fn() -> bool) -> bool {
        members.endpoint().wait_until(|| ready() || members.has_failed(), Some(self.next_tick));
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

impl Runner {
    pub fn new(members: Arc<Members>) -> Self {
        let hops = agreement::hops(members.group.rank(), members.group.world());
        let (pool, roll_call, scratch, origin) = Default::default();
        Self { pool, hops, roll_call, scratch, timeout: None, call: 0, origin, threads_differed: false, members }
    }

    /// Returns once every rank has shown the same signature.
    pub fn agree(&mut self, signature: Signature, payload: Payload) -> Result<(), Error> {
        self.drive(signature, payload, None)
    }

    /// Runs `plan` while the ranks agree. The transport has let go of the buffers when this returns.
    pub fn run(&mut self, signature: Signature, payload: Payload, plan: &Plan, buffers: Buffers) -> Result<(), Error> {
        let mut scratch = std::mem::take(&mut self.scratch);
        if scratch.len() < plan.scratch_len {
            scratch = Region::zeroed(plan.scratch_len)?;
        }
        let members = self.members.clone();
        let memory = Memory::new(buffers.inputs, buffers.outputs, &mut scratch);
        let mut execution = Execution::new(&members, plan, memory, buffers.kernel);
        let outcome = self.drive(signature, payload, Some(&mut execution)).map_err(|error| members.fail(error));
        drop(execution);
        if scratch.len() <= SCRATCH_KEPT {
            self.scratch = scratch;
        }
        outcome
    }

    fn drive(
        &mut self,
        signature: Signature,
        payload: Payload,
        mut execution: Option<&mut Execution>,
    ) -> Result<(), Error> {
        let mut agreement = Agreement::new(signature, self.origin, payload, self.call);
        let (mut patience, mut ticks) = (WaitTimer::new(self.timeout), false);
        let mut wrong_length = None;
        loop {
            let (members, pool) = (&*self.members, &mut self.pool);
            let (agreed, executed) = match &mut execution {
                None => (agreement.advance(&self.hops, members, pool)?, Ok(true)),
                Some(execution) => members.endpoint().together(|| {
                    agreement.advance(&self.hops, members, pool).map(|agreed| (agreed, execution.advance(pool, ticks)))
                })?,
            };
            match executed {
                Ok(false) => {}
                Ok(true) => execution = None,
                // The signatures will say more about it, if they differ.
                Err(error @ Error::UnexpectedLength { .. }) => (wrong_length, execution) = (Some(error), None),
                Err(error) => return Err(error),
            }
            if agreed && execution.is_none() {
                self.threads_differed = agreement.threads_differ();
                return wrong_length.map_or_else(|| self.pool.reap(), Err);
            }
            if ticks {
                self.tick(&signature, &patience, agreed)?;
            }
            let ready = || agreement.can_advance() || execution.as_ref().is_some_and(|it| it.can_advance());
            ticks = patience.wait(&self.members, ready);
        }
    }

    /// Waits for a transfer that is no part of a plan, once every rank is known to have arrived.
    pub fn finish(&mut self, signature: &Signature, transfer: &Transfer) -> Result<(), Error> {
        let mut patience = WaitTimer::new(self.timeout);
        while !transfer.is_done() {
            if patience.wait(&self.members, || transfer.is_done()) {
                self.tick(signature, &patience, true)?;
            }
        }
        Ok(())
    }

    fn tick(&mut self, signature: &Signature, patience: &WaitTimer, agreed: bool) -> Result<(), Error> {
        let members = &*self.members;
        members.ensure_uninterrupted()?;
        let heard = self.roll_call.answer(members, self.call, patience.started);
        // Once all have arrived, a rank that is gone may have finished. If this one needs it, a transfer will fail.
        if !agreed {
            heard?;
        }
        let Some(timeout) = patience.expired() else { return Ok(()) };
        let (missing, silent) = if agreed {
            (Vec::new(), self.roll_call.silent(members, self.call, patience.started)?)
        } else {
            (self.roll_call.take(members, self.call, patience.started)?, Vec::new())
        };
        let call = format!("{} (call {}{})", signature.name(), self.call, members.of_group());
        Err(Error::TimedOut { call, timeout, missing, silent })
    }

    /// Waits until every small send is acknowledged or has failed.
    fn flush(&self) -> Result<(), Error> {
        let (members, mut patience) = (&*self.members, WaitTimer::new(self.timeout));
        let is_flushed = || self.pool.awaited().next().is_none();
        while !is_flushed() {
            if patience.wait(members, is_flushed) {
                members.ensure_uninterrupted()?;
                if let Some(timeout) = patience.expired().filter(|_| !is_flushed()) {
                    let (call, silent) = (format!("the close{}", members.of_group()), self.pool.awaited());
                    return Err(Error::TimedOut {
                        call,
                        timeout,
                        missing: Vec::new(),
                        silent: members.job_ranks(silent),
                    });
                }
            }
        }
        Ok(())
    }
}

impl Drop for Runner {
    /// Other ranks may still need this one's last small sends.
    fn drop(&mut self) {
        if !self.members.is_forked()
            && let Err(error) = self.flush()
        {
            tracing::warn!("{}", self.members.fail(error));
        }
    }
}
