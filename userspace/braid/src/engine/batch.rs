//! Which posts wait for the next, so that a stream of small messages shares system calls.
//!
//! One that waits goes with the next pass: at its caller's next wait or poll, or within the background thread's tick.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use braid_proto::limits::BULK_MIN;

use crate::engine::tuning::batch::{BATCH, GAP, PROMPT};

/// Threads that race here only change how posts are batched.
#[derive(Default)]
pub(super) struct Batch {
    last_ended: AtomicU64,
    run: AtomicU64,
}

impl Batch {
    /// Tells `send` whether a post of `len` bytes should wait, and returns the same. `now` gives nanoseconds.
    pub fn post(&self, len: usize, now: impl Fn() -> u64, send: impl FnOnce(bool)) -> bool {
        let is_small = (len as u64) < BULK_MIN;
        let follows = is_small && now().saturating_sub(self.last_ended.load(Relaxed)) <= GAP;
        let run = if follows { self.run.load(Relaxed) + 1 } else { 0 };
        self.run.store(run, Relaxed);
        let is_held = run >= PROMPT && !run.is_multiple_of(BATCH);
        send(is_held);
        if is_small {
            self.last_ended.store(now(), Relaxed);
        }
        is_held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100 posts are sent at once, when each takes 5 µs and the next comes `gap` later.
    fn sent_at_once(len: usize, gap: u64) -> usize {
        let batch = Batch::default();
        let post = |&index: &u64| {
            let now = std::cell::Cell::new(index * (5000 + gap));
            !batch.post(len, || now.get(), |_| now.set(now.get() + 5000))
        };
        (1..=100).filter(post).count()
    }

    #[test]
    fn only_a_long_run_of_small_posts_is_batched() {
        assert_eq!([sent_at_once(4096, 100), sent_at_once(4096, 3000), sent_at_once(1 << 20, 100)], [11, 100, 100]);
    }
}
