//! Carries out any plan: start every step that may start, take back those that have ended, repeat.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use braid::EAGER_MAX;
use braid::{LinkKind, Region, Transfer};

use super::memory::Memory;
use super::offload::Offload;
use super::pool::Pool;
use crate::error::{Error, is_orderly_close, whole};
use crate::members::{Members, tag};
use crate::reduce::{Kernel, Reduction};
use crate::schedule::{Action, Plan, Step};
use crate::tuning::compression::LENGTHS;
use crate::tuning::executor::{WATCHED, WINDOW};

/// A send up to this size goes from a copy: a microsecond of copying saves the round trip of its acknowledgement.
const COPIED_MAX: usize = EAGER_MAX / 2;

#[derive(Default)]
struct Route {
    started: usize,
    in_flight: VecDeque<InFlight>,
    /// How many of those, from the oldest, are known to be the message itself or its coded bytes.
    sorted: usize,
}

struct InFlight {
    index: usize,
    /// `None` once a receive has all its bytes.
    transfer: Option<Transfer>,
    /// Where the coded bytes belong, if the transfer is of those.
    destination: Option<Region>,
}

impl InFlight {
    fn is_done(&self) -> bool {
        self.transfer.as_ref().is_none_or(Transfer::is_done)
    }
}

pub(super) struct Execution<'a, 'd> {
    members: &'a Members,
    plan: &'a Plan,
    memory: Memory<'a>,
    lane: u32,
    /// The size of an element, if messages may be compressed.
    element: Option<usize>,
    /// On the wire.
    pub bytes_sent: usize,
    reduction: Option<Reduction>,
    offload: Option<Offload<'d>>,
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

impl<'a, 'd> Execution<'a, 'd> {
    pub fn new(
        members: &'a Members,
        (lane, element): (u32, Option<usize>),
        plan: &'a Plan,
        memory: Memory<'a>,
        reduction: Option<Reduction>,
        mut offload: Option<Offload<'d>>,
    ) -> Self {
        if let Some(offload) = &mut offload {
            offload.ready.extend(plan.routes[Plan::LOCAL].iter().filter(|&&index| plan.blockers[index] == 0));
        }
        let (blockers, unfinished) = (plan.blockers.clone(), plan.steps.len());
        let routes = plan.routes.iter().map(|_| Route::default()).collect();
        let (stirred, busy) = ((0..plan.routes.len()).collect(), VecDeque::new());
        let (bytes_sent, bytes_left) = (0, plan.steps.iter().map(Step::bytes_moved).sum());
        Self {
            members,
            plan,
            memory,
            lane,
            element,
            bytes_sent,
            reduction,
            offload,
            bytes_left,
            blockers,
            unfinished,
            routes,
            stirred,
            busy,
        }
    }

    pub fn can_advance(&self) -> bool {
        // A device tells nobody when it is done, and its jobs take microseconds.
        self.offload.as_ref().is_some_and(Offload::is_busy)
            || self.next_of(Plan::LOCAL).is_some()
            || self.busy.iter().take(WATCHED).any(|&route| self.has_news(route))
    }

    /// Does what needs no waiting, but at most one copy, so that transfers go on between copies. True at the end.
    pub fn advance(&mut self, pool: &mut Pool, thorough: bool) -> Result<bool, Error> {
        self.retire(if thorough { usize::MAX } else { WATCHED }, pool)?;
        while let Some(index) = self.offload.as_mut().map_or(Ok(None), Offload::next_ended)? {
            self.end(index);
        }
        self.post(pool)?;
        if let Some(offload) = self.offload.as_mut().filter(|offload| offload.is_busy()) {
            offload.start(&self.plan.steps, &self.memory);
            self.members.endpoint().poll();
            std::thread::yield_now();
        } else if let Some(index) = self.next_of(Plan::LOCAL) {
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
        let Route { started, in_flight, .. } = &self.routes[route];
        self.plan.routes[route]
            .get(*started)
            .copied()
            .filter(|&next| self.blockers[next] == 0 && in_flight.len() < WINDOW)
            .filter(|_| route != Plan::LOCAL || self.offload.is_none())
    }

    /// Watching a route's oldest step is enough: what a later one frees could not start before what the oldest frees.
    /// But coded bytes must be asked for as soon as they are announced.
    fn has_news(&self, route: usize) -> bool {
        let Route { in_flight, sorted, .. } = &self.routes[route];
        [0, *sorted].into_iter().any(|at| in_flight.get(at).is_some_and(InFlight::is_done))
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
            match (self.blockers[dependent], self.plan.route_of[dependent], &mut self.offload) {
                (0, Plan::LOCAL, Some(offload)) => offload.ready.push_back(dependent),
                (0, route, _) => self.stirred.push_back(route),
                _ => {}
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
                let (tag, mut coded) = (tag::DATA + self.lane, None);
                if let Action::Send(_) = action {
                    if let Some(size) = self.element.filter(|_| LENGTHS.contains(&span.len)) {
                        let endpoint = self.members.endpoint();
                        // An RDMA NIC is faster than the codec, and would have to register each coded message.
                        let forced =
                            endpoint.config().compress.or((endpoint.link() == LinkKind::Rdma).then_some(false));
                        coded = pool.compression.encode(&region, size, forced)?;
                    }
                    self.bytes_sent += coded.as_ref().map_or(span.len, |coded| coded.len());
                }
                let transfer = match action {
                    _ if let Some(coded) = coded => {
                        // A failure of this is the next one's too.
                        drop(channel.send(tag, Region::default()));
                        channel.send(tag::CODED + self.lane, coded)
                    }
                    Action::Send(_) if span.len <= COPIED_MAX && pool.has_room() => {
                        pool.send(self.members, peer, tag, &[&region])?;
                        self.end(index);
                        continue;
                    }
                    Action::Send(_) => channel.send(tag, region),
                    Action::Reduce(_, counts) => match self.reduction.expect("given to reduce").kernel {
                        Kernel::Plain(combine) => channel.recv_with(tag, region, combine),
                        Kernel::Weighted(combine) => channel.recv_weighted(tag, region, combine, counts),
                    },
                    _ => channel.recv(tag, region),
                };
                if self.routes[route].in_flight.is_empty() {
                    self.busy.push_back(route);
                }
                let Route { in_flight, sorted, .. } = &mut self.routes[route];
                in_flight.push_back(InFlight { index, transfer: Some(transfer), destination: None });
                *sorted += usize::from(matches!(action, Action::Send(_)));
            }
        }
        Ok(())
    }

    /// Ends the finished steps of the first `limit` routes that stay busy, and of any before them that do not.
    fn retire(&mut self, limit: usize, pool: &mut Pool) -> Result<(), Error> {
        let mut at = 0;
        while let Some(&route) = self.busy.get(at).filter(|_| at < limit) {
            self.sort(route)?;
            while self.routes[route].sorted > 0
                && let Some(ended) = self.routes[route].in_flight.pop_front_if(|oldest| oldest.is_done())
            {
                let index = ended.index;
                self.routes[route].sorted -= 1;
                self.conclude(ended, pool)?;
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

    /// Looks at the receives that have ended, in order. An empty message says that coded bytes follow.
    fn sort(&mut self, route: usize) -> Result<(), Error> {
        let Route { in_flight, sorted, .. } = &mut self.routes[route];
        while let Some(next) = in_flight.get_mut(*sorted).filter(|next| next.is_done()) {
            *sorted += 1;
            let (Action::Receive(peer) | Action::Reduce(peer, _), Some(transfer)) =
                (self.plan.steps[next.index].action, next.transfer.take())
            else {
                unreachable!("a send is sorted from the start")
            };
            match transfer.wait() {
                Ok(done) if done.len == 0 && self.element.is_some() && LENGTHS.contains(&done.region.len()) => {
                    let room = Region::zeroed(done.region.len())?;
                    next.transfer = Some(self.members.channel(peer)?.recv(tag::CODED + self.lane, room));
                    next.destination = Some(done.region);
                }
                outcome => drop(whole(outcome.map_err(Into::into), self.members.job_rank(peer))?),
            }
        }
        Ok(())
    }

    fn conclude(&self, InFlight { index, transfer, destination }: InFlight, pool: &mut Pool) -> Result<(), Error> {
        let Some(outcome) = transfer.map(|transfer| transfer.wait().map_err(braid::Error::from)) else { return Ok(()) };
        if let Some(mut destination) = destination {
            let coded = outcome?;
            let arrived = pool.compression.decode(&coded.region[..coded.len], destination.len())?;
            match (self.plan.steps[index].action, self.reduction) {
                (Action::Reduce(_, counts), Some(reduction)) => {
                    reduction.kernel.apply(&mut destination, arrived, counts)
                }
                _ => destination.copy_from_slice(arrived),
            }
            return Ok(());
        }
        match outcome {
            // The receiver reports a wrong length. And a peer that has closed in good order either finished this call,
            // or never began it, which fails the agreement.
            Ok(_) | Err(braid::Error::TooLong { .. }) => Ok(()),
            Err(error) if is_orderly_close(&error) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Execution<'_, '_> {
    /// The borrow of the buffers ends here, so the transport must let go of them, even in a panic.
    fn drop(&mut self) {
        for transfer in self.routes.iter_mut().flat_map(|route| route.in_flight.drain(..)).filter_map(|it| it.transfer)
        {
            if !self.members.has_failed() {
                self.members.fail(Error::cut_short());
            }
            drop(transfer.wait());
        }
    }
}
