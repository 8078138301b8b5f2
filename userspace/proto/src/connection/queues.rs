//! The order in which messages get their first transmission.
//!
//! Small messages go first. Large ones take turns by stream, a chunk at a time, and keep their order within a stream so
//! that a pipeline's first segment is not slowed by its second.

use std::collections::VecDeque;

use crate::Stream;
use crate::limits::{EAGER_MAX, EAGER_OVERHEAD};
use crate::piece::Handle;
use crate::tuning::queues::SEARCHED;

/// After this much of small messages, one chunk of a large one goes, so that it cannot starve.
const SMALL_RUN_MAX: u64 = 2 * EAGER_MAX;

#[derive(Debug, Default)]
pub(super) struct Queues {
    small: VecDeque<Handle>,
    small_run: u64,
    large: VecDeque<(Stream, VecDeque<Handle>)>,
    spare: Vec<VecDeque<Handle>>,
}

impl Queues {
    pub fn push(&mut self, handle: Handle, stream: Stream, len: u64) {
        if len <= EAGER_MAX {
            self.small.push_back(handle);
        } else if let Some((_, queue)) = self.large.iter_mut().rev().take(SEARCHED).find(|(other, _)| *other == stream)
        {
            queue.push_back(handle);
        } else {
            let mut queue = self.spare.pop().unwrap_or_default();
            queue.push_back(handle);
            self.large.push_back((stream, queue));
        }
    }

    /// Whether a small message is next.
    pub fn has_small(&self) -> bool {
        !self.small.is_empty() && (self.large.is_empty() || self.small_run < SMALL_RUN_MAX)
    }

    pub fn small_count(&self) -> usize {
        self.small.len()
    }

    pub fn front(&self) -> Option<Handle> {
        if self.has_small() { self.small.front() } else { self.large.front()?.1.front() }.copied()
    }

    /// Records that `len` bytes of the front message went, and whether that `finished` it.
    pub fn advance(&mut self, len: u64, finished: bool) {
        if self.has_small() {
            self.small_run = if self.large.is_empty() { 0 } else { self.small_run + len + EAGER_OVERHEAD };
            if finished {
                self.small.pop_front();
            }
        } else if let Some((stream, mut queue)) = self.large.pop_front() {
            self.small_run = 0;
            if finished {
                queue.pop_front();
            }
            if queue.is_empty() { self.spare.push(queue) } else { self.large.push_back((stream, queue)) }
        }
    }
}
