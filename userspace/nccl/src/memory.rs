//! Memory that NCCL has registered with a comm.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use braid::Region;
use braid_gpu::{DeviceRegion, Gpu};

use crate::abi::{Opaque, PTR_CUDA, PTR_HOST, Status};

use crate::error::{Error, Result};
use crate::wire::{Buffer, Wire};

pub struct Memory {
    wire: Wire,
    addresses: Range<usize>,
    /// `None` for host memory. Every buffer in flight is a slice of it.
    device: Option<DeviceRegion>,
    /// Every other buffer in flight holds a clone. RDMA keeps host memory registered for as long as this lives.
    users: Arc<()>,
}

impl Memory {
    /// A GPU's pinned pool and its keys are made here, since that may wait for running kernels and they for the requests.
    ///
    /// # Safety
    /// The `len` bytes at `data` are of that kind, and stay allocated until this is dropped.
    pub unsafe fn register(wire: &Wire, takes_cuda: bool, data: Opaque, len: usize, kind: c_int) -> Result<Self> {
        let start = data.addr();
        let addresses = start..start.checked_add(len).ok_or_else(|| bad_buffer(data, len))?;
        let device = match kind {
            PTR_HOST => None,
            PTR_CUDA if takes_cuda => {
                let gpu = Gpu::of_pointer(start as u64)?;
                // SAFETY: the caller's promise, and dropping this ends every operation on it.
                let region = unsafe { DeviceRegion::from_raw_parts(&gpu, start as u64, len, Arc::new(())) };
                wire.register(&region)?;
                Some(region)
            }
            _ => {
                return Err(Error::new(Status::InvalidUsage, format!("the plugin offered no pointers of type {kind}")));
            }
        };
        Ok(Self { wire: wire.clone(), addresses, device, users: Arc::default() })
    }

    /// Where these bytes are within it, if they are.
    fn offset_of(&self, data: Opaque, len: usize) -> Option<usize> {
        data.addr().checked_sub(self.addresses.start).filter(|at| at.saturating_add(len) <= self.addresses.len())
    }
}

fn bad_buffer(data: Opaque, len: usize) -> Error {
    Error::new(Status::InvalidArgument, format!("NCCL passed a buffer of {len} bytes at {data:?}"))
}

impl Drop for Memory {
    /// When NCCL aborts, it deregisters a buffer and frees it *before* it closes the comm.
    fn drop(&mut self) {
        if Arc::strong_count(&self.users) > 1 || self.device.as_ref().is_some_and(DeviceRegion::is_shared) {
            self.wire.close("its NCCL gave up with requests pending; see its log");
        }
    }
}

/// What a request sends or receives into. Host memory works without being registered.
///
/// # Safety
/// The `len` bytes at `data` are of the kind that was registered. They are left to the buffer until it or `memory` is
/// dropped, or the wire that it is posted on is closed. Only a GPU may read them while they are being received.
pub unsafe fn buffer(memory: Option<&Memory>, data: Opaque, len: usize) -> Result<Buffer> {
    if len == 0 {
        return Ok(Region::default().into());
    }
    let start = NonNull::new(data.cast::<u8>()).filter(|_| isize::try_from(len).is_ok());
    let start = start.ok_or_else(|| bad_buffer(data, len))?;
    // SAFETY: the caller's promise. A closed wire touches no buffer, and dropping `memory` closes it if need be.
    Ok(unsafe {
        let Some(memory) = memory else { return Ok(Region::from_raw_parts(start, len, Arc::new(())).into()) };
        let owner = || memory.users.clone();
        match (&memory.device, memory.offset_of(data, len)) {
            (Some(whole), Some(at)) => whole.slice(at..at + len).into(),
            (Some(whole), None) => DeviceRegion::from_raw_parts(whole.gpu(), data.addr() as u64, len, owner()).into(),
            // Cut from the whole, so that RDMA registers that and not each request. The rest is dropped untouched.
            (None, Some(at)) => {
                let mut part = Region::from_raw_parts(start.sub(at), memory.addresses.len(), owner()).split_off(at);
                drop(part.split_off(len));
                part.into()
            }
            (None, None) => Region::from_raw_parts(start, len, owner()).into(),
        }
    })
}

pub fn len_of(buffer: &Buffer) -> usize {
    match buffer {
        Buffer::Host(region) => region.len(),
        Buffer::Device(region) => region.len(),
    }
}
