//! How long the background thread rests while callers run the engine.
//!
//! It stays off the sockets then, since each packet would wake it, and only looks now and again whether they have left.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::Duration;

use braid_proto::limits::EAGER_MAX;

use crate::engine::tuning::standby::{ATTENDED_TICK, TICK};

#[derive(Default)]
pub(super) struct Standby {
    /// Since the last look, something was posted by a caller that waits for it.
    attended: AtomicBool,
    rests_long: AtomicBool,
}

impl Standby {
    pub fn on_attended_post(&self) {
        self.attended.store(true, Relaxed);
    }

    /// Follows a post of `len` bytes that its caller may walk away from. A small one has left already, unless it `is_held`.
    pub fn must_wake_for(&self, len: usize, is_held: bool) -> bool {
        (is_held || len as u64 > EAGER_MAX) && {
            self.attended.store(false, SeqCst);
            self.rests_long.swap(false, SeqCst)
        }
    }

    pub fn rest(&self) {
        thread::park_timeout(self.begin_rest());
        self.rests_long.store(false, SeqCst);
    }

    fn begin_rest(&self) -> Duration {
        // In this order, a post either shortens the rest or sees that it is long.
        self.rests_long.store(true, SeqCst);
        if self.attended.swap(false, SeqCst) {
            return ATTENDED_TICK;
        }
        self.rests_long.store(false, SeqCst);
        TICK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 1 << 20;

    #[test]
    fn a_rest_is_long_only_after_attended_posts_and_a_large_or_held_post_ends_it_once() {
        let standby = Standby::default();
        assert_eq!((standby.begin_rest(), standby.must_wake_for(LARGE, false)), (TICK, false));
        standby.on_attended_post();
        assert_eq!(standby.begin_rest(), ATTENDED_TICK);
        assert_eq!([64, LARGE, LARGE].map(|len| standby.must_wake_for(len, false)), [false, true, false]);
        standby.on_attended_post();
        assert_eq!((standby.must_wake_for(LARGE, false), standby.begin_rest()), (false, TICK));
        standby.on_attended_post();
        assert_eq!((standby.begin_rest(), standby.must_wake_for(64, true)), (ATTENDED_TICK, true));
    }
}
