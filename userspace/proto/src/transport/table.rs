//! An endpoint's connections by number. Numbers are never reused, so one that is over is cut down to its outcome.

use crate::connection::Connection;
use crate::policy::Policy;
use crate::{ConnectionId, Failure, Instant, PeerReport};

pub(super) struct Entry<P> {
    pub connection: Connection<P>,
    pub in_turn: bool,
    pub deficit: i64,
    /// It is counted among those that load the network.
    pub busy: bool,
    /// Its place among the timers. That may be earlier than its deadline, which spares moving it for every packet.
    pub armed: Option<Instant>,
}

pub(super) struct Tombstone {
    pub failure: Failure,
    /// With no paths.
    pub report: PeerReport,
}

pub(super) struct Table<P> {
    slots: Vec<Result<Box<Entry<P>>, Box<Tombstone>>>,
    /// Those that are not buried.
    living: Vec<ConnectionId>,
}

impl<P> Default for Table<P> {
    fn default() -> Self {
        Self { slots: Vec::new(), living: Vec::new() }
    }
}

impl<P: Policy> Table<P> {
    /// How many there have ever been.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn living(&self) -> usize {
        self.living.len()
    }

    pub fn living_ids(&self) -> &[ConnectionId] {
        &self.living
    }

    pub fn push(&mut self, entry: Entry<P>) {
        self.living.push(ConnectionId(self.slots.len() as u32));
        self.slots.push(Ok(Box::new(entry)));
    }

    pub fn get(&self, id: ConnectionId) -> Result<&Entry<P>, &Tombstone> {
        self.slots[id.index()].as_deref().map_err(|tombstone| &**tombstone)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Entry<P>> {
        self.slots[id.index()].as_deref_mut().ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<P>> {
        self.living.iter().filter_map(|&id| self.get(id).ok())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry<P>> {
        self.slots.iter_mut().filter_map(|slot| slot.as_deref_mut().ok())
    }

    /// Takes out the connections that are over, have nothing to send and hold no message.
    pub fn bury_finished(&mut self) -> Vec<(ConnectionId, Box<Entry<P>>)> {
        let mut buried = Vec::new();
        self.living.retain(|&id| {
            let slot = &mut self.slots[id.index()];
            let idle = slot.as_deref().ok().filter(|entry| !entry.in_turn).map(|entry| &entry.connection);
            let Some((connection, failure)) = idle.and_then(|connection| Some((connection, connection.outcome()?)))
            else {
                return true;
            };
            let tombstone = Tombstone {
                failure: failure.clone(),
                report: PeerReport { paths: Vec::new(), sockets: Vec::new(), ..connection.report() },
            };
            buried.extend(std::mem::replace(slot, Err(Box::new(tombstone))).map(|entry| (id, entry)));
            false
        });
        buried
    }
}
