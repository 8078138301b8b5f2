//! Which connection sends next: the highest class first, and in a ring within a class.

use std::collections::VecDeque;

use crate::tuning::turns::WAIT_MAX;
use crate::{Class, ConnectionId};

#[derive(Debug, Default)]
pub(super) struct Turns {
    rings: [VecDeque<ConnectionId>; Class::COUNT],
    waited: [u8; Class::COUNT],
    /// Taken from its ring, until its turn ends.
    current: Option<ConnectionId>,
}

impl Turns {
    pub fn is_empty(&self) -> bool {
        self.current.is_none() && self.rings.iter().all(VecDeque::is_empty)
    }

    pub fn push(&mut self, id: ConnectionId, class: Class) {
        self.rings[class as usize].push_back(id);
    }

    pub fn current(&self) -> Option<ConnectionId> {
        self.current
    }

    /// The connection that has a turn or awaits one, if there is no other.
    #[inline]
    pub fn only(&self) -> Option<ConnectionId> {
        let mut all = self.current.iter().chain(self.rings.iter().flatten());
        all.next().copied().filter(|_| all.next().is_none())
    }

    /// The connection whose turn it is, beginning one if need be.
    #[inline]
    pub fn current_or_next(&mut self) -> Option<ConnectionId> {
        if self.current.is_none() {
            self.current = self.take_next();
        }
        self.current
    }

    pub fn end(&mut self) {
        self.current = None;
    }

    fn take_next(&mut self) -> Option<ConnectionId> {
        let mut chosen = None;
        for class in (0..Class::COUNT).rev().filter(|&class| !self.rings[class].is_empty()) {
            self.waited[class] += 1;
            if chosen.is_none() || self.waited[class] > WAIT_MAX {
                chosen = Some(class);
            }
        }
        self.waited[chosen?] = 0;
        self.rings[chosen?].pop_front()
    }
}
