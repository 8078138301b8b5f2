//! What GPUDirect needs of the driver. Each function is looked up when it is first wanted, so an old driver still loads.
//!
//! The numbers are `cuda.h`'s, since some are newer than the bindings.

use std::ffi::{c_int, c_uint, c_ulonglong, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{CUdevice, CUdeviceptr, CUpointer_attribute, CUresult};

use super::driver::{Driver, symbol};
use crate::device::DmaBuf;
use crate::{Error, Result};

const RDMA_SUPPORTED: c_uint = 116;
const FLUSH_OPTIONS: c_uint = 117;
const WRITES_ORDERING: c_uint = 118;
const DMA_BUF_SUPPORTED: c_uint = 124;

const FLUSH_FROM_HOST: c_int = 1;
/// As an ordering and as a flush's scope: the GPU that holds the memory sees the writes.
const OWNER: c_int = 100;
const CURRENT_CONTEXT: c_uint = 0;
const DMA_BUF_FD: c_uint = 1;

type GetDevice = unsafe extern "C" fn(*mut CUdevice) -> c_uint;
type GetAttribute = unsafe extern "C" fn(*mut c_int, c_uint, CUdevice) -> c_uint;
type SetAttribute = unsafe extern "C" fn(*const c_void, CUpointer_attribute, CUdeviceptr) -> c_uint;
type Export = unsafe extern "C" fn(*mut c_void, CUdeviceptr, usize, c_uint, c_ulonglong) -> c_uint;
type Flush = unsafe extern "C" fn(c_uint, c_int) -> c_uint;

unsafe extern "C" {
    safe fn getpagesize() -> c_int;
}

/// The device of the calling thread's context.
pub(super) fn current_device(driver: &Driver) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the type is the function's, and the pointer is to a local.
    let code = unsafe { symbol::<GetDevice>("cuCtxGetDevice").map_err(Error::Unavailable)?(&raw mut device) };
    if code == CUresult::CUDA_ERROR_INVALID_CONTEXT as c_uint {
        return Err(Error::Refused("this thread has no current GPU; call cudaSetDevice first".into()));
    }
    driver.check("cuCtxGetDevice", code).map(|()| device)
}

/// Whether a device's attributes call for a flush after a NIC has written, or why it cannot be written at all.
fn needs_flush(attribute: impl Fn(c_uint) -> c_int) -> std::result::Result<bool, &'static str> {
    if attribute(RDMA_SUPPORTED) == 0 {
        Err("this GPU has no GPUDirect RDMA, or its driver is older than 465")
    } else if attribute(WRITES_ORDERING) >= OWNER {
        Ok(false)
    } else if attribute(FLUSH_OPTIONS) & FLUSH_FROM_HOST != 0 {
        Ok(true)
    } else {
        Err("this GPU needs a NIC's writes flushed, and its driver cannot do that")
    }
}

fn pages_around(addresses: &Range<u64>, page: u64) -> Range<u64> {
    addresses.start / page * page..addresses.end.next_multiple_of(page)
}

/// A device that a NIC may reach. Call its methods in its context.
pub(super) struct Support {
    set_attribute: SetAttribute,
    export: Option<Export>,
    /// `None` if the device needs none.
    flush: Option<Flush>,
}

impl Support {
    pub fn of(device: CUdevice) -> std::result::Result<Self, String> {
        // SAFETY: each type is its function's, the driver is loaded, and the pointer is to a local.
        unsafe {
            let get = symbol::<GetAttribute>("cuDeviceGetAttribute")?;
            // A driver refuses an attribute that is newer than itself.
            let attribute = |number| {
                let mut value = 0;
                if get(&raw mut value, number, device) == 0 { value } else { 0 }
            };
            Ok(Self {
                flush: if needs_flush(attribute)? { Some(symbol("cuFlushGPUDirectRDMAWrites")?) } else { None },
                export: symbol("cuMemGetHandleForAddressRange").ok().filter(|_| attribute(DMA_BUF_SUPPORTED) != 0),
                set_attribute: symbol("cuPointerSetAttribute")?,
            })
        }
    }

    pub fn expose(&self, driver: &Driver, addresses: &Range<u64>) -> Result<Option<DmaBuf>> {
        let (mut is_capable, on): (c_uint, c_uint) = (0, 1);
        let capable = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
        // SAFETY: the attribute is a boolean, no wider than the local.
        unsafe { driver.cuPointerGetAttribute((&raw mut is_capable).cast(), capable, addresses.start) }?;
        if is_capable == 0 {
            return Err(Error::Refused("it is managed memory, or was allocated without GPUDirect RDMA".into()));
        }
        // Without this, the application's `cudaMemcpy` may return before a NIC can see its bytes.
        let synchronous = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the attribute is read as an unsigned `int`.
        let code = unsafe { (self.set_attribute)((&raw const on).cast(), synchronous, addresses.start) };
        // Memory from `cuMemCreate`, as NCCL's is, has no such attribute.
        if code != CUresult::CUDA_ERROR_NOT_SUPPORTED as c_uint {
            driver.check("cuPointerSetAttribute", code)?;
        }
        Ok(self.export.and_then(|export| {
            let (pages, mut descriptor): (_, c_int) = (pages_around(addresses, getpagesize() as u64), -1);
            // SAFETY: this kind of handle is an `int`, and on success a new descriptor that nothing else has.
            unsafe {
                let len = (pages.end - pages.start) as usize;
                let code = export((&raw mut descriptor).cast(), pages.start, len, DMA_BUF_FD, 0);
                let exported = driver.check("cuMemGetHandleForAddressRange", code);
                exported.inspect_err(|error| tracing::debug!("registering by address, since {error}")).ok()?;
                Some(DmaBuf { descriptor: OwnedFd::from_raw_fd(descriptor), offset: addresses.start - pages.start })
            }
        }))
    }

    pub fn flush(&self, driver: &Driver) -> Result<()> {
        // SAFETY: it takes no pointer.
        let code = self.flush.map_or(0, |flush| unsafe { flush(CURRENT_CONTEXT, OWNER) });
        driver.check("cuFlushGPUDirectRDMAWrites", code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_needs_a_flush_and_cannot_have_one_is_refused() {
        let verdict = |values: [c_int; 3]| needs_flush(|number| values[(number - RDMA_SUPPORTED) as usize]).ok();
        assert_eq!([[1, 0, 100], [1, 1, 200]].map(verdict), [Some(false); 2]);
        assert_eq!([[1, 1, 0], [1, 3, 0]].map(verdict), [Some(true); 2]);
        assert_eq!([[1, 0, 0], [1, 2, 0], [0, 1, 100]].map(verdict), [None; 3]);
    }

    #[test]
    fn a_dma_buf_covers_whole_pages() {
        assert_eq!(pages_around(&(4097..8193), 4096), 4096..12288);
        assert_eq!(pages_around(&(4096..8192), 4096), 4096..8192);
    }
}
