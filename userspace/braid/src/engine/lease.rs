//! The NIC's access to one operation's memory.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use braid_rdma::Registration;

use crate::Region;

pub(crate) struct Lease {
    pub(super) keys: Registration,
    /// Where the NIC finds the message's first byte.
    pub(super) address: u64,
    pub(super) memory: Leased,
}

pub(super) enum Leased {
    /// The operation's own region.
    Region,
    /// A buffer from which each chunk is combined into the region, once, whatever the NIC does to it again.
    Staging(Region),
    /// This part of it, in place of the region.
    Device(Arc<dyn DeviceMemory>, Range<usize>),
}

impl Lease {
    pub(crate) fn of_device(keys: Registration, memory: Arc<dyn DeviceMemory>, part: Range<usize>) -> Self {
        Self { keys, address: memory.addresses().start + part.start as u64, memory: Leased::Device(memory, part) }
    }
}

/// Memory that the CPU cannot address. It stays allocated for as long as this lives.
///
/// # Safety
/// The NIC reads and writes [`addresses`](Self::addresses), so they must be this memory's and nothing else's.
#[allow(unsafe_code)]
pub unsafe trait DeviceMemory: Send + Sync + 'static {
    /// Its addresses, as the NIC knows them.
    fn addresses(&self) -> Range<u64>;

    /// Its dma-buf, and the offset of its first byte there, if it has one.
    fn dmabuf(&self) -> Option<(BorrowedFd<'_>, u64)>;

    /// Copies out, and returns when done. The engine calls this for each packet that the NIC cannot move, such as
    /// the rest of a transfer after RDMA has failed. An error stops the endpoint.
    fn read(&self, offset: usize, into: &mut [u8]) -> std::result::Result<(), String>;

    /// The mirror image of [`read`](Self::read).
    fn write(&self, offset: usize, bytes: &[u8]) -> std::result::Result<(), String>;
}
