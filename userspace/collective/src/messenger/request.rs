//! A send or a receive in progress.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use braid::Ticket;
use braid::{Rank, Region, Transfer};
use braid_fork::lock;

use super::Shared;
use crate::error::{Error, filled};
use crate::run::WaitTimer;

/// A finished send or receive.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The region that was posted.
    pub region: Region,
    /// The rank, in the group, at the other end.
    pub peer: Rank,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Receive,
}

#[derive(Default)]
pub(super) enum Progress {
    #[default]
    Unmatched,
    Posted(Rank, Transfer),
    Delivered(Delivery),
}

#[derive(Default)]
pub(super) struct Slot(Mutex<Progress>);

impl Slot {
    pub fn set(&self, progress: Progress) {
        *lock(&self.0) = progress;
    }

    fn take(&self) -> Progress {
        std::mem::take(&mut lock(&self.0))
    }

    fn is_done(&self) -> bool {
        match &*lock(&self.0) {
            Progress::Unmatched => false,
            Progress::Posted(_, transfer) => transfer.is_done(),
            Progress::Delivered(_) => true,
        }
    }
}

/// A send or a receive of a [`Messenger`](super::Messenger). If it is dropped, the operation runs on.
#[must_use = "only waiting tells whether the message arrived"]
pub struct Request {
    slot: Arc<Slot>,
    kind: Kind,
    peer: Option<Rank>,
    tag: u32,
    /// Until the outcome is recorded.
    ticket: Option<Ticket>,
    shared: Arc<Shared>,
}

impl Request {
    pub(super) fn new(shared: Arc<Shared>, kind: Kind, peer: Option<Rank>, tag: u32, len: usize) -> Self {
        let (members, name) = (&shared.members, if kind == Kind::Send { "send" } else { "recv" });
        // The record has no way to say "any rank".
        let ticket = peer.map(|peer| members.log.begin_with(name, members.job_rank(peer), len as u64));
        Self { slot: Arc::default(), kind, peer, tag, ticket, shared }
    }

    pub(super) fn slot(&self) -> &Arc<Slot> {
        &self.slot
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.is_done() || self.shared.members.has_failed()
    }

    /// Waits for the end. A message cannot be taken back, so a time-out fails the communicator. Either way the
    /// transport has let go of the region when this returns.
    pub fn wait(self, timeout: Option<Duration>) -> Result<Delivery, Error> {
        Ok(Self::wait_all(vec![self], timeout)?.remove(0))
    }

    /// Waits for all of `requests`, and gives their deliveries in the same order. The first to fail ends the wait, and
    /// fails the communicators of all that are unfinished.
    pub fn wait_all(requests: Vec<Self>, timeout: Option<Duration>) -> Result<Vec<Delivery>, Error> {
        let mut deliveries: Vec<_> = requests.iter().map(|_| None).collect();
        let mut pending: Vec<_> = requests.into_iter().enumerate().rev().collect();
        if let Err(error) = Self::deliver(&mut pending, &mut deliveries, WaitTimer::new(timeout)) {
            let first = pending.last().map(|(_, request)| request.shared.members.fail(error.clone()));
            for (_, mut request) in pending {
                request.shared.members.fail(error.clone());
                drop(request.conclude());
            }
            return Err(first.unwrap_or(error));
        }
        Ok(deliveries.into_iter().flatten().collect())
    }

    /// Watches one request at a time, and looks at the others once a tick in case one has failed.
    fn deliver(
        pending: &mut Vec<(usize, Self)>,
        deliveries: &mut [Option<Delivery>],
        mut patience: WaitTimer,
    ) -> Result<(), Error> {
        while let Some((_, watched)) = pending.last() {
            let ticks = patience.wait(&watched.shared.members, || watched.slot.is_done());
            let looked_at = if ticks { 0 } else { pending.len() - 1 };
            for (index, mut request) in pending.extract_if(looked_at.., |(_, request)| request.is_done()) {
                deliveries[index] = Some(request.conclude()?);
            }
            if let Some((_, watched)) = pending.last().filter(|_| ticks) {
                watched.shared.members.ensure_uninterrupted()?;
                if let Some(timeout) = patience.expired() {
                    return Err(watched.timed_out(timeout, pending));
                }
            }
        }
        Ok(())
    }

    /// The request must be done, or its communicator have failed.
    fn conclude(&mut self) -> Result<Delivery, Error> {
        let members = &self.shared.members;
        if members.has_failed() {
            lock(&self.shared.matcher).clear();
        }
        let outcome = match self.slot.take() {
            Progress::Delivered(delivery) => Ok(delivery),
            Progress::Posted(peer, transfer) => match self.kind {
                Kind::Send => transfer.wait().map(|sent| sent.region).map_err(|failed| failed.error.into()),
                Kind::Receive => filled(transfer, members.job_rank(peer)),
            }
            .map(|region| Delivery { region, peer }),
            Progress::Unmatched => Err(members.ensure_open().expect_err("only a failure ends an unmatched request")),
        };
        let outcome = outcome.map_err(|error| members.fail(error));
        self.ticket.take().into_iter().for_each(|ticket| members.record(ticket, &outcome));
        outcome
    }

    fn timed_out(&self, timeout: Duration, pending: &[(usize, Self)]) -> Error {
        let members = &self.shared.members;
        let awaited = |(_, request): &(usize, Self)| {
            let members = &request.shared.members;
            let peers = request.peer.map_or_else(|| members.others().collect(), |peer| vec![peer]);
            peers.into_iter().map(|peer| members.job_rank(peer)).collect::<Vec<_>>()
        };
        let mut missing: Vec<_> = pending.iter().flat_map(awaited).collect();
        missing.sort_unstable();
        missing.dedup();
        let what = if self.kind == Kind::Send { "send" } else { "receive" };
        let call = format!("a {what} with tag {}{}", self.tag, members.of_group());
        Error::TimedOut { call, timeout, missing, silent: Vec::new() }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let members = &self.shared.members;
        if members.is_forked() {
            return;
        }
        self.ticket.take().into_iter().for_each(|ticket| members.log.end(ticket));
        if self.kind == Kind::Send
            && let Progress::Posted(_, transfer) = self.slot.take()
        {
            let mut abandoned = lock(&members.abandoned_sends);
            abandoned.retain(|transfer| !transfer.is_done());
            abandoned.push(transfer);
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("peer", &self.peer).field("tag", &self.tag).finish_non_exhaustive()
    }
}
