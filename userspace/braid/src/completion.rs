//! A transfer's outcome, and where the engine leaves it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use braid_fork::lock;
use crossbeam_queue::ArrayQueue;

use crate::{Error, Region};

/// A finished transfer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The region that was posted, at its full size.
    pub region: Region,
    /// The message's length.
    pub len: usize,
}

/// A failed transfer, with its region. A failed receive may have placed part of its message.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct TransferError {
    /// Why it failed.
    pub error: Error,
    /// The region that was posted.
    pub region: Region,
}

impl From<TransferError> for Error {
    fn from(failed: TransferError) -> Self {
        failed.error
    }
}

/// Where the engine leaves a transfer's outcome.
#[derive(Default)]
pub(crate) struct Slot {
    done: AtomicBool,
    outcome: Mutex<Option<Result<Completion, TransferError>>>,
}

impl Slot {
    pub fn finish(&self, region: Region, result: Result<usize, Error>) {
        *lock(&self.outcome) = Some(match result {
            Ok(len) => Ok(Completion { region, len }),
            Err(error) => Err(TransferError { error, region }),
        });
        self.done.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }

    pub fn take(&self) -> Option<Result<Completion, TransferError>> {
        lock(&self.outcome).take()
    }
}

/// The slots of transfers that are over, so that posting allocates nothing.
pub(crate) struct SpareSlots(ArrayQueue<Arc<Slot>>);

impl SpareSlots {
    /// As many as `braid bench stream` keeps posted.
    const MAX: usize = 1024;

    pub fn new() -> Self {
        Self(ArrayQueue::new(Self::MAX))
    }

    pub fn take(&self) -> Arc<Slot> {
        self.0.pop().unwrap_or_default()
    }

    /// `slot` must be done and emptied. The engine may still hold it, but will not touch it again.
    pub fn keep(&self, slot: Arc<Slot>) {
        slot.done.store(false, Ordering::Relaxed);
        let _ = self.0.push(slot);
    }
}
