//! What a forked child must not keep or use.
//!
//! A data loader's workers are forked and never call `exec`. They have none of their parent's threads, and its locks may
//! be held for ever, so code checks an [`Owner`] before it touches either. With their copies of its descriptors they would
//! keep a killed parent's ports, queues and file locks, so those are each a [`Descriptor`] or a [`Mapping`].

mod resources;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use resources::{Descriptor, Mapping, Owner};

/// Locks in spite of poison: a panic fails the call that it happened in, and later calls must still be able to close things.
///
/// `parking_lot` has no poison, but its locks share one table, which a forked child could inherit locked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
