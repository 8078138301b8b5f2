//! The batches between this agent and one other, both ways.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use braid::{Connection, Region, Transfer};
use braid_gpu::Pipe;
use zerocopy::{FromBytes, IntoBytes};

use crate::batch::{Batch, Lane, Messages};
use crate::memory::{Grant, Grants, View};
use crate::wire::{Block, Descriptor, LIST, NOTIFICATION_MAX, PeerId, RECEIPT, REQUESTS, Request};
use crate::{Error, Result};

/// A peer's batches that are served at once. Its further requests wait.
const SERVED_MAX: usize = 256;
/// The low two bits of a lane's number tell its pipe's channel from its own, and one end's lanes from the other's.
const LANE_STEP: u32 = 4;

struct Started {
    lane: Lane,
    messages: Messages,
    batch: Batch,
}

struct Served {
    lane: Lane,
    request: Request,
    notification: Vec<u8>,
    /// Until it has come.
    list: Option<Transfer>,
    messages: Messages,
    grants: Vec<Arc<Grant>>,
}

pub(crate) struct Peer {
    pub connection: Connection,
    /// `None` once the connection has failed.
    next_request: Option<Transfer>,
    started: Vec<Started>,
    served: Vec<Served>,
    next_lane: u32,
    idle: Vec<Lane>,
    /// Those of the peer's lanes.
    pipes: HashMap<u32, Pipe>,
}

impl Peer {
    pub fn new(connection: Connection, own: PeerId) -> Result<Self> {
        let next_lane = LANE_STEP + 2 * u32::from(own < PeerId::of(&connection.peer()));
        let (started, served, idle, pipes) = Default::default();
        let mut peer = Self { connection, next_request: None, started, served, next_lane, idle, pipes };
        peer.expect_request().map(|()| peer)
    }

    fn expect_request(&mut self) -> Result<()> {
        let room = Region::zeroed(size_of::<Request>() + NOTIFICATION_MAX)?;
        self.next_request = Some(self.connection.channel(REQUESTS).recv(0, room));
        Ok(())
    }

    pub fn start(&mut self, writes: bool, blocks: &[(View, Descriptor)], notification: &[u8]) -> Result<Batch> {
        let is_piped = blocks.iter().any(|(view, remote)| view.is_on_device() || remote.is_on_device != 0);
        let lane = self.take_lane(is_piped)?;
        let request = Region::copy_of(
            &[Request::new(writes, is_piped, lane.number, blocks.len()).as_bytes(), notification].concat(),
        )?;
        let list = Region::copy_of(blocks.iter().map(|(_, remote)| remote.block).collect::<Vec<_>>().as_bytes())?;
        let (mut messages, batch) = (Messages::default(), Batch::default());
        // The receipt tells of any failure of these two.
        drop((self.connection.channel(REQUESTS).send(0, request), lane.channel.send(LIST, list)));
        blocks.iter().for_each(|(view, _)| messages.post(&lane, writes, view));
        messages.push(lane.channel.recv(RECEIPT, Region::default()));
        self.started.push(Started { lane, messages, batch: batch.clone() });
        Ok(batch)
    }

    fn take_lane(&mut self, is_piped: bool) -> Result<Lane> {
        if let Some(at) = self.idle.iter().rposition(|lane| lane.pipe.is_some() == is_piped) {
            return Ok(self.idle.swap_remove(at));
        }
        let (number, spent) = (self.next_lane, || Error::Invalid("too many batches to this peer have failed".into()));
        self.next_lane = number.checked_add(LANE_STEP).ok_or_else(spent)?;
        Ok(Lane {
            number,
            channel: self.connection.channel(number),
            pipe: is_piped.then(|| Pipe::new(self.connection.channel(number + 1))),
        })
    }

    pub fn has_news(&self) -> bool {
        let is_ready =
            |served: &Served| served.list.as_ref().map_or_else(|| served.messages.has_news(), Transfer::is_done);
        (self.served.len() < SERVED_MAX && self.next_request.as_ref().is_some_and(Transfer::is_done))
            || self.started.iter().any(|started| started.messages.has_news())
            || self.served.iter().any(|served| is_ready(served) || served.is_withdrawn())
    }

    /// A device tells nobody when a copy has ended.
    pub fn must_be_polled(&self) -> bool {
        self.started
            .iter()
            .map(|it| &it.lane)
            .chain(self.served.iter().map(|it| &it.lane))
            .any(|lane| lane.pipe.is_some())
    }

    pub fn is_idle(&self) -> bool {
        self.started.is_empty() && self.served.is_empty()
    }

    pub fn has_failed(&self) -> bool {
        self.next_request.is_none()
    }

    /// Does what needs no waiting, and returns the batches that have ended. `notify` takes a notification, or says why not.
    pub fn advance(&mut self, grants: &Grants, notify: &dyn Fn(Vec<u8>) -> Result<()>) -> Vec<(Batch, Result<()>)> {
        while let Some(transfer) = self.next_request.take_if(|it| it.is_done() && self.served.len() < SERVED_MAX) {
            if let Err(error) = self.accept(transfer) {
                self.connection.channel(REQUESTS).close(&error.to_string());
            }
        }
        self.served.retain_mut(|served| {
            let is_over = served.advance(grants, notify).inspect_err(|error| served.lane.close(&error.to_string()));
            is_over.inspect_err(|_| drop(self.pipes.remove(&served.lane.number))).is_ok_and(|is_over| !is_over)
        });
        let mut ended = Vec::new();
        self.started.retain_mut(|Started { lane, messages, batch }| {
            let outcome = match messages.reap() {
                Ok(false) => return true,
                Ok(true) => Ok(()),
                Err(error) => Err(error),
            };
            outcome.as_ref().map_or_else(|error| lane.close(&error.to_string()), |()| self.idle.push(lane.clone()));
            ended.push((batch.clone(), outcome));
            false
        });
        ended
    }

    fn accept(&mut self, transfer: Transfer) -> Result<()> {
        let message = transfer.wait().map_err(braid::Error::from)?;
        let foreign = || Error::Failed("the request is malformed; run the same release of braid on both".into());
        let (request, notification) = Request::parse(&message.region[..message.len]).ok_or_else(foreign)?;
        let (number, connection) = (request.channel.get(), &self.connection);
        let pipe = (request.is_piped != 0)
            .then(|| self.pipes.entry(number).or_insert_with(|| Pipe::new(connection.channel(number | 1))).clone());
        let lane = Lane { number, channel: connection.channel(number), pipe };
        let list = Some(lane.channel.recv(LIST, Region::zeroed(request.blocks.get() as usize * size_of::<Block>())?));
        self.served.push(Served {
            lane,
            request,
            notification: notification.into(),
            list,
            messages: Messages::default(),
            grants: Vec::new(),
        });
        self.expect_request()
    }

    /// Nothing touches any batch's memory afterwards.
    pub fn close(self, cause: &str) {
        self.served.iter().for_each(|served| served.lane.close(cause));
        for Started { lane, batch, .. } in self.started {
            lane.close(cause);
            batch.finish(Err(Error::Failed(cause.into())));
        }
    }
}

impl Served {
    fn is_withdrawn(&self) -> bool {
        self.grants.iter().any(|grant| grant.is_withdrawn.load(SeqCst))
    }

    /// Returns whether it is over.
    fn advance(&mut self, grants: &Grants, notify: &dyn Fn(Vec<u8>) -> Result<()>) -> Result<bool> {
        if let Some(list) = self.list.take_if(|list| list.is_done()) {
            let (list, writes) = (list.wait().map_err(braid::Error::from)?, self.request.writes != 0);
            let blocks = <[Block]>::ref_from_bytes(&list.region[..list.len])
                .map_err(|_| Error::Failed("the list of blocks is malformed".into()))?;
            let views;
            (views, self.grants) = grants.check(blocks, writes).map_err(Error::Failed)?;
            if self.lane.pipe.is_none() && views.iter().any(View::is_on_device) {
                return Err(Error::Failed("a descriptor was altered".into()));
            }
            views.iter().for_each(|view| self.messages.post(&self.lane, !writes, view));
        }
        if self.list.is_some() || !self.messages.reap()? {
            return if self.is_withdrawn() {
                Err(Error::Failed("its memory was withdrawn meanwhile".into()))
            } else {
                Ok(false)
            };
        }
        if !self.notification.is_empty() {
            notify(std::mem::take(&mut self.notification))?;
        }
        drop(self.lane.channel.send(RECEIPT, Region::default()));
        Ok(true)
    }
}
