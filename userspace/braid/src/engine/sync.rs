//! What the hand-over is built of. `tests/handover.rs` puts loom's versions in their place.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub(super) use std::sync::{Condvar, Mutex};
pub(super) use std::thread::{Thread, park};
