//! The driver's library and its functions.
//!
//! cudarc finds the library and gives the types. Its own wrappers would panic on a missing symbol, and return an enum
//! that lacks the codes of later drivers. So each function is looked up here, once, and returns a plain number.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUDA_MEMCPY2D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUpointer_attribute,
    CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};

use crate::{Error, Result};

const NO_LIBRARY: &str = "libcuda.so.1, the NVIDIA driver's library, cannot be loaded; install the driver, start a \
                          container with `--gpus all`, add its directory to LD_LIBRARY_PATH, or use host memory";

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        pub(super) struct Driver {
            describe: unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint,
            $($name: unsafe extern "C" fn($($type),*) -> c_uint,)*
        }

        // Each signature is checked against cudarc's, which comes from NVIDIA's header.
        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*

        #[allow(clippy::too_many_arguments, reason = "the driver's own signatures")]
        impl Driver {
            fn look_up() -> std::result::Result<Self, String> {
                // SAFETY: each field has the type of the function that it is named for.
                unsafe { Ok(Self { describe: symbol("cuGetErrorString")?, $($name: symbol(stringify!($name))?,)* }) }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller keeps the function's contract.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

// All are in every driver since CUDA 10.1.
functions! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuMemHostAlloc(host: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

/// # Safety
/// `F` must be the function's type, and the library must be present.
pub(super) unsafe fn symbol<F: Copy>(name: &str) -> std::result::Result<F, String> {
    // SAFETY: the caller's promise; cudarc never unloads the library.
    let found = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    found
        .map(|function| *function)
        .map_err(|_| format!("the NVIDIA driver has no {name}; install version 418 or later"))
}

impl Driver {
    /// Loads and initialises the driver, once.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<std::result::Result<Driver, String>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(|why| Error::Unavailable(why.clone()))
    }

    fn load() -> std::result::Result<Self, String> {
        // SAFETY: this runs the library's initialisers, as linking to it would.
        if !unsafe { sys::is_culib_present() } {
            return Err(NO_LIBRARY.into());
        }
        let driver = Self::look_up()?;
        // SAFETY: the flags must be 0.
        unsafe { driver.cuInit(0) }.map_err(|error| error.to_string())?;
        Ok(driver)
    }

    pub fn check(&self, call: &'static str, code: c_uint) -> Result<()> {
        match code {
            0 => Ok(()),
            // Polling meets this all the time, and nobody reads it.
            NOT_READY => Err(Error::Cuda { call, code, description: String::new() }),
            _ => Err(Error::Cuda { call, code, description: self.explain(call, code) }),
        }
    }

    fn explain(&self, call: &str, code: c_uint) -> String {
        let mut text = ptr::null();
        // SAFETY: the driver leaves the pointer null, or sets it to a static string.
        let words = unsafe {
            let known = (self.describe)(code, &raw mut text) == 0 && !text.is_null();
            if known { CStr::from_ptr(text) } else { c"unknown" }
        };
        format!("CUDA error {code} ({}); {}", words.to_string_lossy(), fix(call, code))
    }
}

pub(super) const NOT_READY: c_uint = CUresult::CUDA_ERROR_NOT_READY as c_uint;

fn fix(call: &str, code: c_uint) -> &'static str {
    let is = |known: CUresult| code == known as c_uint;
    if is(CUresult::CUDA_ERROR_NO_DEVICE) {
        "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use host memory"
    } else if is(CUresult::CUDA_ERROR_STUB_LIBRARY) {
        "take the toolkit's `stubs` directory out of LD_LIBRARY_PATH"
    } else if is(CUresult::CUDA_ERROR_NOT_INITIALIZED) {
        "a forked child cannot use its parent's CUDA, so start it with spawn"
    } else if is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) && call == "cuMemHostAlloc" {
        "lower BRAID_GPU_POOL_MIB or free some host memory"
    } else if is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
        "use a smaller buffer or free some GPU memory"
    } else if is(CUresult::CUDA_ERROR_INVALID_VALUE) {
        "check that the whole buffer is allocated device memory"
    } else if call == "cuInit" {
        "check that `nvidia-smi` works, and that the driver's library and kernel module have one version"
    } else {
        "an earlier kernel may have failed: see `dmesg`, and rerun with CUDA_LAUNCH_BLOCKING=1"
    }
}
