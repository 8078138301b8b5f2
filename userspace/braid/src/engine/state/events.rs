//! Doing what the protocol asks.

use braid_fork::Descriptor;
use braid_link::Outlet;
use braid_proto::{ConnectionId, Event, Failure, OpId, SocketId};

use super::State;
use crate::Result;
use crate::engine::presence::{Dialled, Notice};

/// News for the links, which get it in their order until one keeps it.
pub(in crate::engine) enum LinkEvent {
    Opened(ConnectionId),
    Ended(ConnectionId),
    /// It has ended, and has told its peer.
    Finished(ConnectionId),
    /// Its datagrams must find another way than UDP, for this reason.
    Blocked(ConnectionId, &'static str),
    /// Its set of source ports has changed.
    Restricted(ConnectionId),
    Dial(ConnectionId, SocketId),
    HangUp(ConnectionId, SocketId),
    Dialled(Outlet, Dialled),
    Accepted(Descriptor),
    Told(ConnectionId, Vec<u8>),
    DropCarrier(ConnectionId, &'static str),
}

/// What needs the links, or must not overtake something that does. These wait while a link is handing out packets.
pub(in crate::engine) enum Deferred {
    Tell(LinkEvent),
    Finish(OpId, Result<usize>),
}

impl State {
    /// `received` is the packet that the protocol was last given.
    #[inline]
    pub(in crate::engine) fn apply_events(&mut self, received: &[u8]) {
        while let Some(event) = self.transport.poll_event() {
            self.apply(event, received);
        }
    }

    fn apply(&mut self, event: Event, received: &[u8]) {
        match event {
            Event::Place { op, offset, packet } => self.memory.place(op, offset, &received[packet]),
            Event::Placed { op, range } => self.memory.on_placed(op, range),
            Event::Stash { stash, total, offset, packet } => self.memory.stash(stash, total, offset, &received[packet]),
            Event::Unstash { stash, op, range } => self.memory.unstash(stash, op, range),
            Event::Release { stash } => self.memory.release(stash),
            Event::Done { op, len } if self.deferred.is_empty() && self.memory.lease(op).is_none() => {
                self.memory.finish(op, Ok(len as usize));
            }
            Event::Done { op, len } => self.deferred.push_back(Deferred::Finish(op, Ok(len as usize))),
            Event::Failed { op, connection, failure } => {
                self.peers.on_failed(connection);
                self.on_range_failed(connection, &failure);
                self.deferred.push_back(Deferred::Finish(op, Err(self.peers.error(connection, failure))));
            }
            Event::Opened { connection, peer, accepted } => {
                self.peers.on_opened(connection, peer, accepted && self.is_first());
                self.tell_monitor(Notice::Opened(connection, peer));
                self.tell_links(LinkEvent::Opened(connection));
            }
            Event::Bonded { connection, bond, shards } => self.on_bonded(connection, bond, shards.into()),
            Event::Divided { op, connection, stream, division } => self.on_divided(op, connection, stream, division),
            Event::Ended { connection, failure } => self.on_ended(connection, failure),
            Event::Overdue { connection, since } if self.is_first() => self.on_overdue(connection, since),
            Event::Overdue { .. } => {}
            Event::Dial { connection, socket } => self.tell_links(LinkEvent::Dial(connection, socket)),
            Event::HangUp { connection, socket } => self.tell_links(LinkEvent::HangUp(connection, socket)),
            Event::Told { connection, note } => self.tell_links(LinkEvent::Told(connection, note)),
            Event::DropCarrier { connection, why } => self.tell_links(LinkEvent::DropCarrier(connection, why)),
        }
    }

    fn on_ended(&mut self, id: ConnectionId, failure: Failure) {
        self.unbond(id, &failure);
        self.peers.on_ended(id, failure);
        self.tell_monitor(Notice::Ended(id));
        self.ending.push(id);
        self.tell_links(LinkEvent::Ended(id));
    }

    /// The first shard watches the peers for all.
    fn tell_monitor(&self, notice: Notice) {
        if self.is_first() {
            self.monitor.send(notice);
        }
    }
}
