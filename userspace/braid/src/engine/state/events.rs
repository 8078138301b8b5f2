//! Doing what the protocol asks.

use std::time::Instant;

use braid_proto::policy::Policy;
use braid_proto::{ConnectionId, Event, OpId};

use super::State;
use super::sockets::{Request, outlet};
use crate::Result;
use crate::engine::presence::Notice;

/// What needs the RDMA link, or must not overtake something that does. These wait while the link is handing out packets.
pub(super) enum Errand {
    AddPeer(ConnectionId),
    RemovePeer(ConnectionId),
    Restart(ConnectionId, &'static str),
    Note(ConnectionId, Vec<u8>),
    Finish(OpId, Result<usize>),
}

impl<P: Policy> State<P> {
    /// `received` is the packet that the protocol was last given.
    #[inline]
    pub(super) fn apply_events(&mut self, received: &[u8]) {
        loop {
            while let Some(event) = self.transport.poll_event() {
                self.apply(event, received);
            }
            if self.offload.is_lent() || !self.run_errand() {
                return;
            }
        }
    }

    fn apply(&mut self, event: Event, received: &[u8]) {
        match event {
            Event::Place { op, offset, packet } => self.memory.place(op, offset, &received[packet]),
            Event::Placed { op, range } => self.memory.on_placed(op, range),
            Event::Stash { stash, total, offset, packet } => self.memory.stash(stash, total, offset, &received[packet]),
            Event::Unstash { stash, op, range } => self.memory.unstash(stash, op, range),
            Event::Release { stash } => self.memory.release(stash),
            Event::Done { op, len } if self.errands.is_empty() => self.finish(op, Ok(len as usize)),
            Event::Done { op, len } => self.errands.push_back(Errand::Finish(op, Ok(len as usize))),
            Event::Failed { op, connection, failure } => {
                self.peers.on_failed(connection);
                self.errands.push_back(Errand::Finish(op, Err(self.peers.error(connection, failure))));
            }
            Event::Opened { connection, peer, accepted } => {
                self.has_outcome = true;
                self.peers.on_opened(connection, peer, accepted);
                self.monitor.send(Notice::Opened(connection, peer));
                if !self.local.on_opened(connection, peer, &mut self.transport) {
                    self.errands.push_back(Errand::AddPeer(connection));
                }
                self.streams.on_opened(connection);
            }
            Event::Ended { connection, failure } => {
                self.has_outcome = true;
                self.peers.on_ended(connection, failure);
                self.monitor.send(Notice::Ended(connection));
                self.ending.push(connection);
                self.errands.push_back(Errand::RemovePeer(connection));
            }
            Event::Overdue { connection, since } => self.on_overdue(connection, since),
            Event::Dial { connection, socket } => {
                self.socket_requests.push_back(Request::Dial(outlet(connection, socket)))
            }
            Event::HangUp { connection, socket } => {
                self.socket_requests.push_back(Request::HangUp(outlet(connection, socket)))
            }
            Event::Told { connection, note } => self.errands.push_back(Errand::Note(connection, note)),
            Event::DropCarrier { connection, why } => self.errands.push_back(Errand::Restart(connection, why)),
        }
    }

    /// Runs one errand, or follows one of the link's notices. False if there was neither.
    fn run_errand(&mut self) -> bool {
        match self.errands.pop_front() {
            Some(Errand::AddPeer(id)) => self.offload.add_peer(id, &mut self.transport),
            Some(Errand::RemovePeer(id)) => self.offload.remove_peer(id),
            Some(Errand::Restart(id, why)) => self.offload.restart(id, why),
            Some(Errand::Note(id, note)) => self.offload.on_note(id, &note, &mut self.transport),
            Some(Errand::Finish(op, result)) => {
                // The peer may still be taking this message, and must not get what its owner writes there next.
                if let (Some(rdma), Some(_), Err(_)) = (&mut self.offload.rdma, self.memory.lease(op), &result) {
                    rdma.drain(Instant::now());
                }
                self.finish(op, result);
            }
            None => return self.offload.follow_notice(self.now, &mut self.transport, &self.peers),
        }
        true
    }

    fn finish(&mut self, op: OpId, result: Result<usize>) {
        self.has_outcome = true;
        self.memory.take_lease(op).into_iter().for_each(|lease| self.offload.recycle(lease.memory));
        self.memory.finish(op, result);
    }
}
