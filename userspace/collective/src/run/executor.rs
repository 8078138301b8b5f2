//! Carries out any plan: start every step that may start, take back those that have ended, repeat.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use braid::EAGER_MAX;
use braid::{Region, Transfer};

use super::memory::Memory;
use super::pool::Pool;
use crate::error::{Error, filled, is_orderly_close};
use crate::members::{Members, tag};
use crate::reduce::{Kernel, Reduction};
use crate::schedule::{Action, Plan, Step};
use crate::tuning::executor::{WATCHED, WINDOW};

/// A send up to this size goes from a copy: a microsecond of copying saves the round trip of its acknowledgement.
const COPIED_MAX: usize = EAGER_MAX / 2;

#[derive(Default)]
struct Route {
    started: usize,
    in_flight: VecDeque<(usize, Transfer)>,
}

pub(super) struct Execution<'a> {
    members: &'a Members,
    plan: &'a Plan,
    memory: Memory<'a>,
    tag: u32,
    reduction: Option<Reduction>,
    /// Of the sends and receives that have not ended.
    pub bytes_left: usize,

    blockers: Vec<usize>,
    unfinished: usize,
    routes: Vec<Route>,
    /// Routes whose next step may have become free to start.
    stirred: VecDeque<usize>,
    /// Routes with steps in flight.
    busy: VecDeque<usize>,
}

impl<'a> Execution<'a> {
    pub fn new(
        members: &'a Members,
        lane: u32,
        plan: &'a Plan,
        memory: Memory<'a>,
        reduction: Option<Reduction>,
    ) -> Self {
        let (blockers, unfinished) = (plan.blockers.clone(), plan.steps.len());
        let routes = plan.routes.iter().map(|_| Route::default()).collect();
        let (stirred, busy) = ((0..plan.routes.len()).collect(), VecDeque::new());
        let (tag, bytes_left) = (tag::DATA + lane, plan.steps.iter().map(Step::bytes_moved).sum());
        Self { members, plan, memory, tag, reduction, bytes_left, blockers, unfinished, routes, stirred, busy }
    }

    pub fn can_advance(&self) -> bool {
        self.next_of(Plan::LOCAL).is_some() || self.busy.iter().take(WATCHED).any(|&route| self.has_news(route))
    }

    /// Does what needs no waiting, but at most one copy, so that transfers go on between copies. True at the end.
    pub fn advance(&mut self, pool: &mut Pool, thorough: bool) -> Result<bool, Error> {
        self.retire(if thorough { usize::MAX } else { WATCHED })?;
        self.post(pool)?;
        if let Some(index) = self.next_of(Plan::LOCAL) {
            let len = self.copy(index);
            self.post(pool)?;
            if len > EAGER_MAX {
                self.members.endpoint().poll();
            }
        }
        Ok(self.unfinished == 0)
    }

    /// The route's next step, if nothing blocks it.
    fn next_of(&self, route: usize) -> Option<usize> {
        let Route { started, in_flight } = &self.routes[route];
        self.plan.routes[route]
            .get(*started)
            .copied()
            .filter(|&next| self.blockers[next] == 0 && in_flight.len() < WINDOW)
    }

    /// Watching a route's oldest step is enough: what a later one frees could not start before what the oldest frees.
    fn has_news(&self, route: usize) -> bool {
        self.routes[route].in_flight.front().is_some_and(|(_, transfer)| transfer.is_done())
    }

    /// Starts a step that [`next_of`](Self::next_of) gave, and returns a region for each of its accesses.
    fn start(&mut self, index: usize) -> impl Iterator<Item = Region> {
        assert_eq!(self.blockers[index], 0, "a blocked step was started");
        self.routes[self.plan.route_of[index]].started += 1;
        // SAFETY: the plan blocks a step until every earlier one that conflicts with it has been `end`ed, and a step is
        // ended only when its regions are out of use. `drop` waits for those that are still in flight.
        self.plan.steps[index].accesses().map(|(span, writes)| unsafe { self.memory.lend(span, writes) })
    }

    fn end(&mut self, index: usize) {
        self.unfinished -= 1;
        self.bytes_left -= self.plan.steps[index].bytes_moved();
        for &dependent in &self.plan.dependents[index] {
            self.blockers[dependent] -= 1;
            if self.blockers[dependent] == 0 {
                self.stirred.push_back(self.plan.route_of[dependent]);
            }
        }
    }

    fn copy(&mut self, index: usize) -> usize {
        let (action, reduction) = (self.plan.steps[index].action, self.reduction);
        let mut regions = self.start(index);
        let (from, mut to) = regions.next().zip(regions.next()).expect("a copy reads and writes");
        match action {
            Action::Fold(_) => reduction.expect("given to reduce").fold_into(&mut to, &from),
            _ => to.copy_from_slice(&from),
        }
        drop(regions);
        self.end(index);
        from.len()
    }

    fn post(&mut self, pool: &mut Pool) -> Result<(), Error> {
        while let Some(route) = self.stirred.pop_front() {
            while let Some(index) = self.next_of(route) {
                let Step { action, span } = self.plan.steps[index];
                let (Action::Send(peer) | Action::Receive(peer) | Action::Reduce(peer, _)) = action else { break };
                let channel = self.members.channel(peer)?;
                let region = self.start(index).next().expect("every step has a span");
                let transfer = match action {
                    Action::Send(_) if span.len <= COPIED_MAX && pool.has_room() => {
                        pool.send(self.members, peer, self.tag, &[&region])?;
                        self.end(index);
                        continue;
                    }
                    Action::Send(_) => channel.send(self.tag, region),
                    Action::Reduce(_, counts) => match self.reduction.expect("given to reduce").kernel {
                        Kernel::Plain(combine) => channel.recv_with(self.tag, region, combine),
                        Kernel::Weighted(combine) => channel.recv_weighted(self.tag, region, combine, counts),
                    },
                    _ => channel.recv(self.tag, region),
                };
                if self.routes[route].in_flight.is_empty() {
                    self.busy.push_back(route);
                }
                self.routes[route].in_flight.push_back((index, transfer));
            }
        }
        Ok(())
    }

    /// Ends the finished steps of the first `limit` routes that stay busy, and of any before them that do not.
    fn retire(&mut self, limit: usize) -> Result<(), Error> {
        let mut at = 0;
        while let Some(&route) = self.busy.get(at).filter(|_| at < limit) {
            while let Some((index, transfer)) = self.routes[route].in_flight.pop_front_if(|(_, it)| it.is_done()) {
                self.conclude(self.plan.steps[index].action, transfer)?;
                self.end(index);
                self.stirred.push_back(route);
            }
            if self.routes[route].in_flight.is_empty() {
                self.busy.swap_remove_back(at);
            } else {
                at += 1;
            }
        }
        Ok(())
    }

    fn conclude(&self, action: Action, transfer: Transfer) -> Result<(), Error> {
        if let Action::Receive(peer) | Action::Reduce(peer, _) = action {
            return filled(transfer, self.members.job_rank(peer)).map(drop);
        }
        match transfer.wait().map_err(braid::Error::from) {
            // The receiver reports a wrong length. And a peer that has closed in good order either finished this call,
            // or never began it, which fails the agreement.
            Ok(_) | Err(braid::Error::TooLong { .. }) => Ok(()),
            Err(error) if is_orderly_close(&error) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Execution<'_> {
    /// The borrow of the buffers ends here, so the transport must let go of them, even in a panic.
    fn drop(&mut self) {
        for (_, transfer) in self.routes.iter_mut().flat_map(|route| route.in_flight.drain(..)) {
            if !self.members.has_failed() {
                self.members.fail(Error::cut_short());
            }
            drop(transfer.wait());
        }
    }
}
