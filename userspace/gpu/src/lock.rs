//! Taking a lock, whether or not a thread panicked with it.

use std::sync::Mutex;
use std::sync::MutexGuard;
use std::sync::PoisonError;

/// No lock in this crate guards anything that a panic could leave unsafe.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
