//! The thread of a rank in the chain that has the network. It moves each batch through these queues, in order:
//! offered, checked, asked for, received, written, passed on.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender};

use braid::{Region, Transfer};

use super::failure::{Failure, stopped};
use super::hop::{self, DEPTH, Downstream, Upstream, Wants};
use super::inventory::Step;
use super::offer::{Decoder, Item};
use super::sender::WINDOW_MAX;
use crate::error::Result;
use crate::waker::Waker;

/// Batches in memory: those that are being received, those that are being sent, and as many that wait for the disk.
const BUFFERS: usize = 3 * DEPTH;

/// What is to be done with one batch.
pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub lens: Vec<usize>,
    /// By this rank, and once the next has answered, by that one too.
    pub wanted: Wants,
    pub wanted_further: Wants,
}

/// The queues to and from the threads that have the disk.
pub(super) struct Disk {
    pub to_check: Sender<Vec<Item>>,
    pub checked: Receiver<Plan>,
    pub to_write: Sender<(Region, Plan)>,
    /// What the next rank wants of each batch.
    pub written: Receiver<Region>,
}

pub(super) struct Relay<'a> {
    previous: &'a Upstream,
    next: Option<&'a Downstream>,
    disk: Disk,
    decoder: Decoder,
    offer: Option<Transfer>,
    asking: VecDeque<(Transfer, Plan)>,
    asked: VecDeque<Plan>,
    receiving: VecDeque<(Transfer, Plan)>,
    sending: VecDeque<Transfer>,
    /// Batches that have been offered and are not through yet, and those of them that have a buffer.
    open: usize,
    buffered: usize,
}

impl<'a> Relay<'a> {
    pub fn new(previous: &'a Upstream, next: Option<&'a Downstream>, disk: Disk) -> Self {
        let (asking, asked, receiving, sending) = Default::default();
        let decoder = Decoder::default();
        Self { previous, next, disk, decoder, offer: None, asking, asked, receiving, sending, open: 0, buffered: 0 }
    }

    pub fn run(&mut self, waker: &Waker, failure: &Failure) -> Result<()> {
        loop {
            failure.check()?;
            // From the end of the pipeline backwards, so that the room which one step makes is used by the next.
            self.pass_on()?;
            self.ask()?;
            self.receive()?;
            self.take_offer()?;
            if self.decoder.has_ended && self.open == 0 {
                return Ok(());
            }
            let [asking, receiving] =
                [&self.asking, &self.receiving].map(|queue| queue.front().map(|(first, _)| first));
            let awaited = [self.offer.as_ref(), asking, receiving, self.sending.front()];
            waker.wait(|| awaited.into_iter().flatten().any(Transfer::is_done) || failure.has_happened(), None);
        }
    }

    fn take_offer(&mut self) -> Result<()> {
        if let Some(transfer) = self.offer.take_if(|offer| offer.is_done()) {
            let received = transfer.wait()?;
            let offer = &received.region[..received.len];
            let items = self.decoder.decode(offer)?;
            self.next.map_or(Ok(()), |next| next.offer(offer))?;
            self.disk.to_check.send(items).or(Err(stopped()))?;
            self.open += 1;
        }
        if self.offer.is_none() && !self.decoder.has_ended && self.open < WINDOW_MAX {
            self.offer = Some(self.previous.offer()?);
        }
        Ok(())
    }

    fn ask(&mut self) -> Result<()> {
        while let Ok(plan) = self.disk.checked.try_recv() {
            match self.next {
                Some(next) => self.asking.push_back((next.wants(plan.lens.len())?, plan)),
                None => self.want(plan)?,
            }
        }
        while let Some((transfer, mut plan)) = self.asking.pop_front_if(|(transfer, _)| transfer.is_done()) {
            plan.wanted_further = hop::read_wants(transfer)?;
            plan.wanted.iter_mut().zip(&plan.wanted_further).for_each(|(wanted, further)| *wanted |= further);
            self.want(plan)?;
        }
        Ok(())
    }

    fn want(&mut self, plan: Plan) -> Result<()> {
        self.previous.want(&plan.wanted)?;
        self.asked.push_back(plan);
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        while let Some((transfer, plan)) = self.receiving.pop_front_if(|(transfer, _)| transfer.is_done()) {
            self.disk.to_write.send((hop::in_full(transfer)?, plan)).or(Err(stopped()))?;
        }
        while let Some(plan) = self.asked.pop_front_if(|_| self.receiving.len() < DEPTH && self.buffered < BUFFERS) {
            let len = plan.lens.iter().zip(&plan.wanted).filter_map(|(len, &wanted)| wanted.then_some(len)).sum();
            self.receiving.push_back((self.previous.data(len)?, plan));
            self.buffered += 1;
        }
        Ok(())
    }

    fn pass_on(&mut self) -> Result<()> {
        let mut through = 0;
        for data in self.disk.written.try_iter() {
            match self.next {
                Some(next) => self.sending.push_back(next.data(data)),
                None => through += 1,
            }
        }
        while let Some(transfer) = self.sending.pop_front_if(|transfer| transfer.is_done()) {
            transfer.wait()?;
            through += 1;
        }
        (self.open, self.buffered) = (self.open - through, self.buffered - through);
        Ok(())
    }
}
