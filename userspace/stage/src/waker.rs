//! How threads that do file work wake the one thread that waits for the network.
//!
//! There is only one such thread, since the engine wakes every further waiter for each batch of packets.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use braid::Endpoint;

pub(crate) struct Waker<'a> {
    endpoint: &'a Endpoint,
    has_rung: AtomicBool,
}

impl<'a> Waker<'a> {
    pub fn new(endpoint: &'a Endpoint) -> Self {
        Self { endpoint, has_rung: AtomicBool::new(false) }
    }

    pub fn ring(&self) {
        self.has_rung.store(true, SeqCst);
        self.endpoint.wake();
    }

    /// Runs the engine until the waker rings, `is_ready` or `deadline`.
    pub fn wait(&self, is_ready: impl Fn() -> bool, deadline: Option<Instant>) {
        self.endpoint.wait_until(|| self.has_rung.load(SeqCst) || is_ready(), deadline);
        self.has_rung.store(false, SeqCst);
    }
}
