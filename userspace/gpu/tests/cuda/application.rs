//! The calls that an application makes for itself, on whichever driver is loaded.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use braid_gpu::DeviceRegion;
use cudarc::driver::sys::{self, CUcontext, CUstream, CUstreamCaptureMode};

/// The primary context of a GPU, made current on this thread, and a stream in it.
pub struct Application {
    pub context: CUcontext,
    stream: CUstream,
}

/// Work that keeps a stream busy until this is dropped, as a kernel of NCCL's does.
pub struct Spinning(Arc<AtomicBool>);

impl Drop for Spinning {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

pub fn current_context() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxGetCurrent(&raw mut context) }.result().unwrap();
    context
}

impl Application {
    /// On a stream of its own. Call it once braid has initialised the driver.
    pub fn on(ordinal: usize) -> Self {
        let (mut device, mut context, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals.
        unsafe {
            sys::cuDeviceGet(&raw mut device, ordinal as i32).result().unwrap();
            sys::cuDevicePrimaryCtxRetain(&raw mut context, device).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuStreamCreate(&raw mut stream, 1).result().unwrap();
        }
        Self { context, stream }
    }

    /// The one that PyTorch starts on.
    pub fn on_the_default_stream(&self) -> Self {
        Self { stream: ptr::null_mut(), ..*self }
    }

    pub fn spin(&self) -> Spinning {
        unsafe extern "C" fn spin(flag: *mut c_void) {
            // SAFETY: it is the count that was given away below.
            let spinning = unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) };
            while spinning.load(SeqCst) {
                thread::sleep(Duration::from_micros(100));
            }
        }
        let spinning = Arc::new(AtomicBool::new(true));
        let flag = Arc::into_raw(spinning.clone()).cast_mut().cast();
        // SAFETY: the function makes no call to the driver.
        unsafe { sys::cuLaunchHostFunc(self.stream, Some(spin), flag) }.result().unwrap();
        Spinning(spinning)
    }

    /// `region`, to be copied only after what is now in the stream.
    pub fn hand_over(&self, region: &DeviceRegion) -> braid_gpu::Result<DeviceRegion> {
        // SAFETY: the stream is never destroyed.
        unsafe { region.clone().after(self.stream()) }
    }

    pub fn stream(&self) -> usize {
        self.stream.expose_provenance()
    }

    /// Stands for a kernel that reads one region and writes the other.
    pub fn copy(&self, to: &DeviceRegion, from: &DeviceRegion) {
        // SAFETY: the caller keeps both until the stream has run.
        unsafe { sys::cuMemcpyDtoDAsync_v2(to.address(), from.address(), to.len().min(from.len()), self.stream) }
            .result()
            .unwrap();
    }

    pub fn synchronise(&self) {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.stream) }.result().unwrap();
    }

    /// Reads without braid's help.
    pub fn read(&self, region: &DeviceRegion) -> Vec<u8> {
        let mut bytes = vec![0; region.len()];
        // SAFETY: both ranges have this length.
        unsafe { sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), region.address(), bytes.len()) }.result().unwrap();
        bytes
    }

    /// Fails if anything spoils the capture meanwhile.
    pub fn capture(&self, meanwhile: impl FnOnce()) {
        let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, ptr::null_mut());
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) }.result().unwrap();
        meanwhile();
        // SAFETY: as above, and the pointer is to a local.
        unsafe { sys::cuStreamEndCapture(self.stream, &raw mut graph) }.result().unwrap();
    }
}
