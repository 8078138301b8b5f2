//! Launching braid's kernel between events, on a stream of its own.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUstream, CUstream_flags};

use super::{Context, CudaEvent};
use crate::Result;
use crate::device::Event;

const PTX: &str = concat!(include_str!("../../kernel/commands.ptx"), "\0");
pub(crate) const BLOCKS: usize = 8;
/// With 16 bytes each, the blocks together keep 64 KiB in flight, which covers PCIe 5 for a microsecond.
const THREADS: c_uint = 512;

#[derive(Clone)]
pub(crate) struct Launcher {
    context: Arc<Context>,
    function: CUfunction,
    stream: CUstream,
}

// SAFETY: as for the context.
unsafe impl Send for Launcher {}
// SAFETY: as for the context.
unsafe impl Sync for Launcher {}

/// The end of one run of the kernel.
pub struct Launch(CudaEvent);

impl Launcher {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut module, mut function, mut stream) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let (mut least, mut greatest): (c_int, c_int) = (0, 0);
        // SAFETY: the pointers are to locals, and both texts end with a zero.
        context.enter(|driver| unsafe {
            driver.cuModuleLoadData(&raw mut module, PTX.as_ptr().cast())?;
            driver.cuModuleGetFunction(&raw mut function, module, c"braid_commands".as_ptr())?;
            // Its blocks go before those that a long kernel has yet to start, or nothing would overlap.
            driver.cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest)?;
            driver.cuStreamCreateWithPriority(
                &raw mut stream,
                CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint,
                greatest,
            )
        })?;
        Ok(Self { context: context.clone(), function, stream })
    }

    /// Pinned host memory that the kernel reaches by the host's own addresses.
    pub fn pin(&self, len: usize) -> Result<&'static mut [u8]> {
        self.context.pin(len)
    }

    /// Puts later launches behind the work that is in `stream` now.
    ///
    /// # Safety
    /// `stream` must be a live stream of this device.
    pub unsafe fn follow(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise. A wait takes what the event holds now, so the event may be used again.
        unsafe {
            let event = self.context.record(stream)?;
            self.context.enter(|driver| driver.cuStreamWaitEvent(self.stream, event.handle, 0))
        }
    }

    /// After an error, the kernel does not run.
    ///
    /// # Safety
    /// `queue` must be the address of a pinned queue of commands, which come to an end for each launch.
    pub unsafe fn launch(&self, mut queue: u64) -> Result<Launch> {
        let mut arguments = [(&raw mut queue).cast()];
        // SAFETY: the kernel takes one pointer, which the driver copies before it returns.
        self.context.enter(|driver| unsafe {
            let (event, (arguments, none)) = (self.context.event()?, (arguments.as_mut_ptr(), ptr::null_mut()));
            driver.cuLaunchKernel(
                self.function,
                BLOCKS as c_uint,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                self.stream,
                arguments,
                none,
            )?;
            // With these handles it fails only in a dead context, which runs nothing more.
            driver.cuEventRecord(event.handle, self.stream)?;
            Ok(Launch(event))
        })
    }
}

impl Launch {
    /// Fails if the GPU has.
    pub(crate) fn check(&self) -> Result<()> {
        self.0.is_reached().map(drop)
    }

    /// Puts the later work of `stream` behind the operation. It does not wait.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream` or `cudaStream_t` of the same GPU, or 0 for the default stream.
    pub unsafe fn precede(&self, stream: usize) -> Result<()> {
        let (CudaEvent { context, handle, .. }, stream) = (&self.0, ptr::with_exposed_provenance_mut(stream));
        // SAFETY: the caller's promise.
        context.enter(|driver| unsafe { driver.cuStreamWaitEvent(stream, *handle, 0) })
    }
}
