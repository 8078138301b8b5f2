//! Keeping a connection's shards in step. The first decides, and the further ones' connections live and end with its own.

use std::sync::Arc;
use std::time::Instant;

use braid_proto::limits::MESSAGE_MAX;
use braid_proto::{Bond, ConnectionId, Division, Failure, OpId, PeerState, Stream};

use super::{LinkEvent, State};
use crate::engine::shards::{Assembly, Bonding, DEALT_MIN, Order, Task};
use crate::engine::{Action, Operation};
use crate::{Error, Presence};

impl State {
    pub(in crate::engine) fn is_first(&self) -> bool {
        self.shard.index == 0
    }

    /// The first shard passes the task on.
    pub(in crate::engine) fn perform(&mut self, id: ConnectionId, task: Task) {
        let now = self.advance(Instant::now());
        self.tell_further(id, &task);
        match task {
            Task::Join(name) => self.peers.name(id, &name),
            Task::CloseChannel(channel, cause) => self.transport.close_channel(id, channel, &cause),
            Task::SetClass(class) => self.transport.set_connection_class(id, class),
            Task::Restrict(ports) if ports == self.peers[id].ports => {}
            Task::Restrict(ports) => {
                self.peers[id].ports = ports;
                self.tell_links(LinkEvent::Restricted(id));
            }
            Task::Blocked(why) => {
                self.peers[id].blocked = Some(why);
                self.tell_links(LinkEvent::Blocked(id, why));
            }
            Task::Note(presence) => {
                self.note_presence(id, presence);
                self.transport.set_stopped(now, id, presence == Presence::Stopped);
            }
            Task::RestartTimeout => self.transport.restart_timeout(now, id),
            Task::End(failure, _) if self.is_first() => self.transport.abandon(id, failure),
            Task::End(failure, presence) => {
                self.note_presence(id, presence);
                self.transport.fail(id, failure);
            }
        }
    }

    fn tell_further(&self, id: ConnectionId, task: &Task) {
        if let Some(bonding) = self.peers[id].bonding.as_ref().filter(|_| self.is_first()) {
            (1..bonding.shards).for_each(|shard| self.shard.send(shard, Order::Task(bonding.clone(), task.clone())));
        }
    }

    /// Another shard's task. A further shard that has no connection yet has nothing to change.
    pub(in crate::engine) fn perform_for(&mut self, bonding: &Arc<Bonding>, task: Task) {
        let id = match task {
            _ if self.is_first() => Some(bonding.connection),
            Task::Join(_) => self.join(bonding),
            _ => self.transport.connection_to(&bonding.peer, Some(bonding.bond)),
        };
        id.into_iter().for_each(|id| self.perform(id, task.clone()));
    }

    fn join(&mut self, bonding: &Arc<Bonding>) -> Option<ConnectionId> {
        let now = self.advance(Instant::now());
        let id = self.transport.join(now, &bonding.peer, bonding.bond).ok()?;
        self.apply_events(&[]);
        self.peers[id].bonding = Some(bonding.clone());
        bonding.set_open(self.shard.index, self.transport.report(id).state == PeerState::Open);
        Some(id)
    }

    /// Further shards connect at a peer's first large message, so that other peers cost them nothing.
    fn joined(&mut self, id: ConnectionId) -> Option<Arc<Bonding>> {
        let bonding = self.peers[id].bonding.clone().filter(|_| self.is_first())?;
        if !std::mem::replace(&mut self.peers[id].is_joined, true) {
            let (name, class) = (self.peers.name_of(id).into(), self.transport.connection_class(id));
            let tasks = [Task::Join(name), Task::SetClass(class), Task::Restrict(self.peers[id].ports.clone())];
            tasks
                .into_iter()
                .chain(self.peers[id].blocked.map(Task::Blocked))
                .for_each(|it| self.tell_further(id, &it));
        }
        Some(bonding)
    }

    pub(super) fn on_bonded(&mut self, id: ConnectionId, bond: Bond, shards: usize) {
        if self.is_first() {
            self.peers[id].bonding = Some(Arc::new(Bonding::new(bond, *self.peers.address(id), id, shards)));
        } else if let Some(bonding) = &self.peers[id].bonding {
            bonding.set_open(self.shard.index, true);
        }
    }

    pub(super) fn unbond(&mut self, id: ConnectionId, failure: &Failure) {
        self.tell_further(id, &Task::End(failure.clone(), self.peers.presence(id)));
        if let Some(bonding) = self.peers[id].bonding.as_ref().filter(|_| !self.is_first()) {
            bonding.set_open(self.shard.index, false);
        }
    }

    /// The peer learns of a close by the first shard too. Any other failure of a range must end the whole connection.
    pub(super) fn on_range_failed(&mut self, id: ConnectionId, failure: &Failure) {
        use Failure::{Closed, ClosedChannel, PeerClosed, PeerClosedChannel};
        let is_close =
            matches!(failure, Closed { .. } | PeerClosed { .. } | ClosedChannel { .. } | PeerClosedChannel { .. });
        if let Some(bonding) = self.peers[id].bonding.clone().filter(|_| !self.is_first() && !is_close) {
            self.shard.send(0, Order::Task(bonding, Task::End(failure.clone(), Presence::Unknown)));
        }
    }

    /// How to divide an operation, if it is a send that should not stay whole on this shard.
    #[inline]
    pub(super) fn deal(&mut self, id: ConnectionId, stream: Stream, operation: &mut Operation) -> Option<Division> {
        let len = operation.region.len() as u64;
        if !(DEALT_MIN as u64..=MESSAGE_MAX).contains(&len) || !matches!(operation.action, Action::Send) {
            return None;
        }
        let claim = self.joined(id)?.deal(&self.shard, stream.channel, len);
        let division = claim.division;
        operation.claim = Some(Box::new(claim));
        (division.shards != 1).then_some(division)
    }

    pub(super) fn on_divided(&mut self, op: OpId, id: ConnectionId, stream: Stream, division: Division) {
        let bonding = self.joined(id).expect("only a bonded connection of the first shard divides");
        Assembly::divide(self.memory.operation(op), stream.channel, division, &bonding, &self.shard);
    }

    pub(in crate::engine) fn post_range(&mut self, bonding: &Bonding, stream: Stream, range: Operation) {
        match self.transport.connection_to(&bonding.peer, Some(bonding.bond)) {
            Some(id) => self.post(id, stream, range, None),
            None => range.finish(Err(Error::Engine("a shard has too many connections; open a new endpoint".into()))),
        }
    }
}
