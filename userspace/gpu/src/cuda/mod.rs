//! The CUDA device: a stream for each direction, and events that are used again.
//!
//! Nothing on the way of a copy may wait for a kernel, which may be waiting for the network. So the streams are
//! non-blocking, they never wait for an event, and their host memory is pinned beforehand.
#![allow(unsafe_code)]

mod direct;
mod driver;
pub(crate) mod launch;

use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use braid_fork::lock;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUDA_MEMCPY2D, CUcontext, CUdevice, CUevent, CUevent_flags,
    CUmemorytype, CUpointer_attribute, CUstream, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use self::direct::Support;
use self::driver::{Driver, NOT_READY};
use self::launch::Launcher;
use crate::device::{Device, Direction, DmaBuf, Event, FLAG, LINE};
use crate::limits::COPY_LIMIT;
use crate::{Error, Result};

pub(crate) fn count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { Driver::get()?.cuDeviceGetCount(&raw mut count) }?;
    let none = || Error::Unavailable("the driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into());
    usize::try_from(count).ok().filter(|&count| count > 0).ok_or_else(none)
}

pub(crate) fn name(ordinal: usize) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than the driver is told.
    unsafe { Driver::get()?.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device(ordinal)?) }?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

fn device(ordinal: usize) -> Result<CUdevice> {
    let (count, mut device) = (count()?, 0);
    if ordinal >= count {
        let why = format!("there is no GPU {ordinal}: this process sees {count}; check CUDA_VISIBLE_DEVICES");
        return Err(Error::Unavailable(why));
    }
    // SAFETY: the pointer is to a local.
    unsafe { Driver::get()?.cuDeviceGet(&raw mut device, ordinal as c_int) }?;
    Ok(device)
}

/// The ordinal of the calling thread's GPU.
pub(crate) fn current() -> Result<usize> {
    let current = direct::current_device(Driver::get()?)?;
    let ordinal = (0..count()?).find(|&ordinal| device(ordinal).is_ok_and(|device| device == current));
    ordinal.ok_or_else(|| Error::Unavailable("the driver does not list this thread's GPU".into()))
}

/// With unified addressing, which every 64-bit Linux process has, the driver needs no context to answer.
pub(crate) fn ordinal_of(address: u64) -> Result<usize> {
    let driver = Driver::get()?;
    let mut ordinal: c_int = 0;
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    // SAFETY: this attribute is an `int`, and the address is only looked up.
    unsafe { driver.cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address) }?;
    usize::try_from(ordinal).map_err(|_| Error::Refused(format!("{address:#x} is not in a GPU's memory")))
}

pub(crate) struct Cuda {
    context: Arc<Context>,
    to_device: CUstream,
    to_host: CUstream,
    device: CUdevice,
    support: OnceLock<std::result::Result<Support, String>>,
}

struct Context {
    driver: &'static Driver,
    handle: CUcontext,
    spare_events: Mutex<Vec<CUevent>>,
}

// SAFETY: the driver's handles may be used from any number of threads, and these are never destroyed.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}
// SAFETY: as above.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}

impl Context {
    fn of(ordinal: usize) -> Result<Arc<Self>> {
        let (driver, device, mut handle) = (Driver::get()?, device(ordinal)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuDevicePrimaryCtxRetain(&raw mut handle, device) }?;
        Ok(Arc::new(Self { driver, handle, spare_events: Mutex::default() }))
    }

    /// Makes calls in this context, and leaves the thread as it was: it may be PyTorch's or NCCL's, on another GPU.
    ///
    /// By default, querying an event spoils a graph that any other thread is capturing. These calls are no part of that
    /// graph, which the relaxed mode says.
    fn enter<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let (mut mode, mut popped) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, ptr::null_mut());
        // SAFETY: the context is retained for ever, the pointers are to locals, and each change is undone.
        unsafe {
            self.driver.cuCtxPushCurrent_v2(self.handle)?;
            let outcome = self.driver.cuThreadExchangeStreamCaptureMode(&raw mut mode).and_then(|()| {
                let outcome = calls(self.driver);
                let _ = self.driver.cuThreadExchangeStreamCaptureMode(&raw mut mode);
                outcome
            });
            // Failing to undo must not hide that a copy has started; the next call reports a dead context.
            let _ = self.driver.cuCtxPopCurrent_v2(&raw mut popped);
            outcome
        }
    }

    /// Pinned host memory, for ever.
    fn pin(&self, len: usize) -> Result<&'static mut [u8]> {
        let mut host = ptr::null_mut();
        // SAFETY: on success the driver gives `len` bytes that nothing else has and nothing frees.
        unsafe {
            self.enter(|driver| {
                driver.cuMemHostAlloc(&raw mut host, len, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
            })?;
            host.cast::<u8>().write_bytes(0, len);
            Ok(std::slice::from_raw_parts_mut(host.cast(), len))
        }
    }

    /// An event that follows the work now in a caller's stream, which must be live.
    unsafe fn record(self: &Arc<Self>, stream: usize) -> Result<CudaEvent> {
        let stream: CUstream = ptr::with_exposed_provenance_mut(stream);
        // SAFETY: the caller vouches for the stream, and the status is a 32-bit enum.
        self.enter(|driver| unsafe {
            let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint;
            driver.cuStreamIsCapturing(stream, (&raw mut status).cast())?;
            if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint {
                let why = "braid's transfers cannot be captured in a CUDA graph; make this call outside the capture";
                return Err(Error::Refused(why.into()));
            }
            let event = self.event()?;
            driver.cuEventRecord(event.handle, stream)?;
            Ok(event)
        })
    }

    /// Call it in the context.
    fn event(self: &Arc<Self>) -> Result<CudaEvent> {
        let mut handle = lock(&self.spare_events).pop().unwrap_or(ptr::null_mut());
        if handle.is_null() {
            // SAFETY: the pointer is to a local.
            unsafe { self.driver.cuEventCreate(&raw mut handle, CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint) }?;
        }
        Ok(CudaEvent { context: self.clone(), handle, failure: Mutex::new(None) })
    }
}

struct CudaEvent {
    context: Arc<Context>,
    handle: CUevent,
    /// The second half of a copy was refused. That is told once the first half has ended.
    failure: Mutex<Option<Error>>,
}

// SAFETY: as for the context.
unsafe impl Send for CudaEvent {}
// SAFETY: as for the context.
unsafe impl Sync for CudaEvent {}

impl Event for CudaEvent {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is never destroyed.
        match self.context.enter(|driver| unsafe { driver.cuEventQuery(self.handle) }) {
            Ok(()) => lock(&self.failure).take().map_or(Ok(true), Err),
            Err(Error::Cuda { code: NOT_READY, .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl Drop for CudaEvent {
    /// Recording an event again replaces what it held, even if that is unfinished.
    fn drop(&mut self) {
        lock(&self.context.spare_events).push(self.handle);
    }
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        let (context, device) = (Context::of(ordinal)?, device(ordinal)?);
        let stream = |driver: &Driver| {
            let mut stream = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { driver.cuStreamCreate(&raw mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint) }?;
            Ok(stream)
        };
        let (to_device, to_host) = (context.enter(stream)?, context.enter(stream)?);
        Ok(Self { context, to_device, to_host, device, support: OnceLock::new() })
    }

    pub fn pin(&self, len: usize) -> Result<&'static mut [u8]> {
        self.context.pin(len)
    }

    fn support(&self) -> Result<&Support> {
        self.support.get_or_init(|| Support::of(self.device)).as_ref().map_err(|why| Error::Refused(why.clone()))
    }
}

/// Loading the kernel may wait for others that are running.
pub(crate) fn launcher(ordinal: usize) -> Result<Launcher> {
    Launcher::new(&Context::of(ordinal)?)
}

/// A copy of `lines` lines without their flags.
fn without_flags(host: NonNull<u8>, address: u64, lines: usize) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: host.as_ptr().cast(),
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: LINE,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: address,
        dstArray: ptr::null_mut(),
        dstPitch: LINE,
        WidthInBytes: LINE - FLAG,
        Height: lines,
    }
}

impl Device for Cuda {
    unsafe fn copy(&self, direction: Direction, host: NonNull<u8>, address: u64, len: usize) -> Result<Box<dyn Event>> {
        // SAFETY: the caller vouches for both ranges, and the driver reads a 2D copy's description before it returns.
        self.context.enter(|driver| unsafe {
            let mut event = self.context.event()?;
            let stream = if direction == Direction::Down { self.to_host } else { self.to_device };
            let whole = || driver.cuMemcpyHtoDAsync_v2(address, host.as_ptr().cast(), len, stream);
            match direction {
                Direction::Down => driver.cuMemcpyDtoHAsync_v2(host.as_ptr().cast(), address, len, stream)?,
                // Nothing orders the bytes within a copy, but a stream orders its copies. The second one stores the same
                // data again, which a reader cannot see, and spares the copy engine thousands of 8-byte rows.
                Direction::UpFlagsLast if len >= LINE => {
                    driver.cuMemcpy2DAsync_v2(&without_flags(host, address, len / LINE), stream)?;
                    event.failure = Mutex::new(whole().err());
                }
                _ => whole()?,
            }
            // With these handles it fails only in a dead context, which copies nothing more.
            driver.cuEventRecord(event.handle, stream)?;
            Ok(Box::new(event) as Box<dyn Event>)
        })
    }

    unsafe fn fence(&self, stream: usize) -> Result<Box<dyn Event>> {
        // SAFETY: the same contract.
        Ok(Box::new(unsafe { self.context.record(stream) }?))
    }

    fn expose(&self, addresses: Range<u64>) -> Result<Option<DmaBuf>> {
        self.context.enter(|driver| self.support()?.expose(driver, &addresses))
    }

    fn flush(&self) -> Result<()> {
        self.context.enter(|driver| self.support()?.flush(driver))
    }

    fn patience(&self) -> Duration {
        COPY_LIMIT
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.context.enter(|driver| unsafe { driver.cuMemAlloc_v2(&raw mut address, len) })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise. It fails only in a dead context, whose memory is gone anyway.
        let _ = self.context.enter(|driver| unsafe { driver.cuMemFree_v2(address) });
    }
}
