//! Values that a forked child, such as a data loader's worker, must neither use nor drop.
//!
//! The child shares their sockets but has none of their threads, and their locks may be held for ever.

use std::mem;

use std::sync::{Mutex, MutexGuard, PoisonError};

use braid_fork::{Owner, lock};
use pyo3::prelude::*;

use crate::raise;

pub struct Unforked<T> {
    value: Mutex<Option<T>>,
    owner: Owner,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), owner: Owner::this_process() }
    }

    /// Waits for any other user, so `work` must never need the GIL.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        self.check()?;
        self.lock().as_mut().map(work).ok_or_else(closed)
    }

    /// `None` the second time, and in a child.
    pub fn take(&self) -> Option<T> {
        if self.is_inherited() { None } else { self.lock().take() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<T>> {
        lock(&self.value)
    }

    fn is_inherited(&self) -> bool {
        !self.owner.is_this_process()
    }

    fn check(&self) -> PyResult<()> {
        if self.is_inherited() {
            return Err(inherited());
        }
        Ok(())
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            mem::forget(self.value.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}

pub fn inherited() -> PyErr {
    raise("this process was forked from the one that made the group; communicate in that one")
}

fn closed() -> PyErr {
    raise("it was closed or its group destroyed; make a new one")
}
