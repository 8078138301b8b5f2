//! What the pipeline needs of a GPU. CUDA is the only implementation outside the tests.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::thread;
use std::time::Duration;
use std::time::Instant;

use crate::Result;
use crate::limits::COPY_POLL;

/// NCCL's LL128 protocol takes a line of this many bytes as whole once it sees the flag that ends it.
pub(crate) const LINE: usize = 128;
pub(crate) const FLAG: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the device.
    Down,
    /// To the device.
    Up,
    /// To the device, with each line's flag stored after the rest of the line.
    UpFlagsLast,
}

/// A point in the device's work. Events may be reached in any order.
pub(crate) trait Event: Send + Sync {
    /// Never blocks. After an error, the work before the event touches no memory either.
    fn is_reached(&self) -> Result<bool>;
}

/// Device memory as a file, which a NIC's driver can map.
pub(crate) struct DmaBuf {
    pub descriptor: OwnedFd,
    /// Where the first byte that was asked for is.
    pub offset: u64,
}

pub(crate) trait Device: Send + Sync {
    /// Starts a copy of `len` bytes, which is not zero. After an error, nothing was started.
    ///
    /// # Safety
    /// `host` must be pinned and `address` allocated, for `len` bytes. Nothing else may write the source or use the
    /// destination until the event is reached.
    unsafe fn copy(&self, direction: Direction, host: NonNull<u8>, address: u64, len: usize) -> Result<Box<dyn Event>>;

    /// An event that follows all the work now in a caller's stream.
    ///
    /// # Safety
    /// `stream` must be a live stream of this device.
    unsafe fn fence(&self, stream: usize) -> Result<Box<dyn Event>>;

    /// Readies allocated memory for a NIC, or says why no NIC may use it. Without a dma-buf it is known by address.
    fn expose(&self, addresses: Range<u64>) -> Result<Option<DmaBuf>>;

    /// Returns once the device's kernels can see all that a NIC has written to it.
    fn flush(&self) -> Result<()>;

    /// How long a copy may take before it is given up on.
    fn patience(&self) -> Duration;

    /// The address of `len` new bytes, which is not zero.
    fn allocate(&self, len: usize) -> Result<u64>;

    /// # Safety
    /// `address` must come from `allocate`, and be of no more use.
    unsafe fn free(&self, address: u64);
}

/// Looks for the first few polls without sleeping: the shortest sleep is longer than most copies.
const EAGER_POLLS: u32 = 16;

/// Polls `is_done` until it is true.
pub(crate) fn wait_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_done()? {
        if started.elapsed() < EAGER_POLLS * COPY_POLL { thread::yield_now() } else { thread::sleep(COPY_POLL) }
    }
    Ok(())
}
