//! Ranges of device memory.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use braid::Endpoint;

use crate::device::Event;
use crate::direct::Whole;
use crate::limits::PROBE;
use crate::{Error, Gpu, Result};

/// A range of a GPU's memory. Clones and slices are the same bytes: as with a tensor, it is for the caller to see that
/// nothing else writes them during an operation.
#[derive(Clone)]
pub struct DeviceRegion {
    gpu: Gpu,
    address: u64,
    len: usize,
    whole: Arc<Whole>,
    fence: Option<Arc<Fence>>,
}

/// The host waits for a caller's stream, and the copy streams do not: there it would hold up everyone's copies.
struct Fence {
    event: Box<dyn Event>,
    reached: AtomicBool,
    earlier: Option<Arc<Fence>>,
}

impl Fence {
    fn is_reached(&self) -> Result<bool> {
        if !self.reached.load(Ordering::Acquire) {
            if !(self.earlier.as_ref().map_or(Ok(true), |earlier| earlier.is_reached())? && self.event.is_reached()?) {
                return Ok(false);
            }
            self.reached.store(true, Ordering::Release);
        }
        Ok(true)
    }
}

struct Allocation {
    gpu: Gpu,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the last region in it is gone, and every copy holds one.
        unsafe { self.gpu.0.device.free(self.address) }
    }
}

impl DeviceRegion {
    /// Device memory that something else allocated, such as a tensor. `owner` is dropped with the last clone, on any
    /// thread that advances a pipe.
    ///
    /// An RDMA NIC registers the whole range once, for all clones and slices, so keep the region if it is used again.
    ///
    /// # Safety
    /// The range must be memory of `gpu`. It must stay allocated until `owner` is dropped, or until every operation on
    /// it has ended and no more are begun.
    pub unsafe fn from_raw_parts(gpu: &Gpu, address: u64, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        let whole = Arc::new(Whole::new(gpu.clone(), address..address + len as u64, owner));
        Self { gpu: gpu.clone(), address, len, whole, fence: None }
    }

    pub(crate) fn allocate(gpu: &Gpu, len: usize) -> Result<Self> {
        // The driver refuses to allocate nothing.
        let address = gpu.0.device.allocate(len.max(1))?;
        // SAFETY: the memory is new, and only the owner frees it.
        Ok(unsafe { Self::from_raw_parts(gpu, address, len, Arc::new(Allocation { gpu: gpu.clone(), address })) })
    }

    /// Keeps every copy to or from this region behind the work that is in `stream` now. It does not wait.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream` or `cudaStream_t` in this GPU's primary context, or 0 for the default stream.
    pub unsafe fn after(mut self, stream: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let event = unsafe { self.gpu.0.device.fence(stream) }?;
        let earlier = self.fence.take().filter(|earlier| !earlier.reached.load(Ordering::Acquire));
        self.fence = Some(Arc::new(Fence { event, reached: AtomicBool::new(false), earlier }));
        Ok(self)
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Its `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it has a clone or a slice, such as one that an unfinished request holds.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.whole) > 1
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is not within it.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is not within {} bytes", self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self.clone() }
    }

    /// Cuts it into `count` equal parts: one for each rank, say.
    pub fn blocks(&self, count: usize) -> Result<Vec<Self>> {
        let Some(len) = self.len.checked_div(count).filter(|len| len * count == self.len) else {
            return Err(Error::Refused(format!("{} bytes do not divide into {count} equal blocks", self.len)));
        };
        Ok((0..count).map(|block| self.slice(block * len..(block + 1) * len)).collect())
    }

    pub(crate) fn whole(&self) -> &Whole {
        &self.whole
    }

    /// Whether the caller's stream has got far enough for copies to start.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.fence.as_ref().map_or(Ok(true), |fence| fence.is_reached())
    }
}

impl fmt::Debug for DeviceRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceRegion({} bytes on GPU {})", self.len, self.gpu.ordinal())
    }
}

impl Gpu {
    /// `len` bytes of device memory, which hold anything. This, and dropping the last clone, may wait for running kernels.
    pub fn allocate(&self, len: usize) -> Result<DeviceRegion> {
        DeviceRegion::allocate(self, len)
    }

    /// Tries GPUDirect on a little new memory. An error says why the endpoint's NIC cannot reach it. Like
    /// [`allocate`](Self::allocate), it may wait for running kernels.
    pub fn probe_direct(&self, endpoint: &Endpoint) -> Result<()> {
        self.allocate(PROBE)?.whole.probe(endpoint)
    }
}
