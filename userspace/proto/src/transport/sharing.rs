//! What a scheduler sets and reads: classes, sets of paths, and how much the endpoint uses the network.

use std::time::Duration;

use super::Transport;
use crate::policy::Policy;
use crate::tuning::sharing::BURST_GAP;
use crate::{Address, Class, ConnectionId, Instant, PathId};

/// An endpoint's use of the network since it opened. Shared memory does not count.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// The time during which data was ready or in flight. A send that waits for its receive is neither.
    pub busy: Duration,
    /// How often that began after a pause of 10 ms or more.
    pub bursts: u64,
    /// Payload by peer, repeats included.
    pub sent: Vec<(Address, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct Activity {
    pub busy_connections: usize,
    /// When the endpoint last turned busy or idle.
    changed: Instant,
    busy: Duration,
    bursts: u64,
}

impl Activity {
    /// Takes one connection's state at the end of its turn.
    #[inline]
    pub fn note(&mut self, now: Instant, was_busy: &mut bool, is_busy: bool) {
        if std::mem::replace(was_busy, is_busy) == is_busy {
            return;
        }
        self.busy_connections = if is_busy { self.busy_connections + 1 } else { self.busy_connections - 1 };
        if self.busy_connections == usize::from(is_busy) {
            let elapsed = now - std::mem::replace(&mut self.changed, now);
            if is_busy {
                self.bursts += u64::from(elapsed >= BURST_GAP || self.bursts == 0);
            } else {
                self.busy += elapsed;
            }
        }
    }
}

impl<P: Policy> Transport<P> {
    /// The class of new connections.
    pub fn class(&self) -> Class {
        self.context.class
    }

    /// Sets the class of every connection, present and future. A `scheduled` endpoint in the normal class gives way to
    /// the high one as lower classes do; otherwise it cannot tell a high job's queue from that of its equals.
    pub fn set_class(&mut self, class: Class, scheduled: bool) {
        (self.context.class, self.context.scheduled) = (class, scheduled);
        for id in self.entries.living_ids().to_vec() {
            self.set_connection_class(id, class);
        }
    }

    pub fn set_connection_class(&mut self, id: ConnectionId, class: Class) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.connection.set_class(class, self.context.scheduled);
        }
        // Only now, so that its turn is in the new class: a window that held it back may be gone.
        self.with(id, |_, _| {});
    }

    pub fn connection_class(&self, id: ConnectionId) -> Class {
        self.entries.get(id).map_or(self.context.class, |entry| entry.connection.class())
    }

    /// Keeps a connection to the allowed paths while any of them is healthy.
    pub fn restrict_paths(&mut self, id: ConnectionId, is_allowed: impl Fn(PathId) -> bool) {
        self.with(id, |connection, _| connection.restrict_paths(is_allowed));
    }

    pub fn traffic(&self, now: Instant) -> Traffic {
        let Activity { busy_connections, changed, busy, bursts } = self.activity;
        Traffic {
            busy: if busy_connections > 0 { busy + (now - changed) } else { busy },
            bursts,
            sent: self.entries.iter().filter_map(|entry| entry.connection.network_bytes()).collect(),
        }
    }
}
