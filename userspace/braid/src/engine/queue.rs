//! Work on its way from any thread to an engine.
//!
//! An unbounded lock-free queue allocates a block every few entries, and a bounded one would have to refuse or block. This
//! one's lock is held for a push or a pop, and is not taken at all to find it empty.

use std::collections::VecDeque;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::sync::{AtomicUsize, Mutex};

pub(super) struct Queue<T> {
    /// `None` once it is closed.
    items: Mutex<Option<VecDeque<T>>>,
    len: AtomicUsize,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { items: Mutex::new(Some(VecDeque::new())), len: AtomicUsize::new(0) }
    }

    /// Gives the item back if the queue is closed.
    pub fn push(&self, item: T) -> Result<(), T> {
        self.change(|items| match items {
            Some(items) => {
                items.push_back(item);
                Ok(())
            }
            None => Err(item),
        })
    }

    pub fn pop(&self) -> Option<T> {
        if self.len() == 0 { None } else { self.change(|items| items.as_mut()?.pop_front()) }
    }

    /// Returns what it held.
    pub fn close(&self) -> VecDeque<T> {
        self.change(Option::take).unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Option<VecDeque<T>>) -> R) -> R {
        let mut items = self.items.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = change(&mut items);
        self.len.store(items.as_ref().map_or(0, VecDeque::len), Release);
        outcome
    }
}
