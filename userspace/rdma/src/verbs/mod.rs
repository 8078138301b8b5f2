//! Verbs objects that free themselves, in the right order: a device, its protection domain and its registrations.
#![allow(unsafe_code)]

pub(crate) mod abi;
mod buffers;
mod library;
mod queues;

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

pub(crate) use buffers::Buffers;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
pub(crate) use queues::{AddressHandle, Completions, QueuePair, Route, SharedReceives};

use self::abi::*;
use self::library::{Library, library};
use crate::RdmaError;

type Result<T> = std::result::Result<T, RdmaError>;

/// An object of the library's, and the function that destroys it.
struct Owned(Opaque, unsafe extern "C" fn(Opaque) -> c_int);

// SAFETY: libibverbs is thread-safe, and no object is tied to a thread.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// Call this straight after the function that `made` the object, while `errno` is that function's.
    fn new(made: Opaque, destroy: unsafe extern "C" fn(Opaque) -> c_int) -> io::Result<Self> {
        if made.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self(made, destroy)) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner, and each wrapper drops it before what it depends on. It can fail only
        // if the device is gone, and then the kernel has freed it.
        unsafe { (self.1)(self.0) };
    }
}

fn during(call: &'static str) -> impl FnOnce(io::Error) -> RdmaError {
    move |cause| RdmaError::of(call, cause)
}

/// For the calls that return an error number. Some providers return -1 and set `errno` instead.
fn check(call: &'static str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        ..0 => Err(RdmaError::of(call, io::Error::last_os_error())),
        _ => Err(RdmaError::of(call, io::Error::from_raw_os_error(code))),
    }
}

fn set_nonblocking(descriptor: BorrowedFd) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|cause| RdmaError::of("fcntl", cause.into()))
}

/// An open device, with one protection domain.
pub(crate) struct Domain {
    pd: Owned,
    context: Owned,
    library: &'static Library,
}

impl Domain {
    pub fn open(name: &str) -> Result<Arc<Self>> {
        let (library, mut count) = (library()?, 0);
        // Before Linux 5.12 a fork would leave the NIC writing to pages that the parent no longer sees. Later, this does
        // nothing.
        // SAFETY: it takes no arguments, and may be called any number of times.
        if unsafe { (library.ibv_fork_init)() } != 0 {
            return Err(RdmaError::ForkUnsafe);
        }
        // SAFETY: the list has `count` devices, each with a name, until it is freed; an opened device outlives that.
        let context = unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(RdmaError::of("ibv_get_device_list", io::Error::last_os_error()));
            }
            let is_named = |&&device: &&Opaque| {
                CStr::from_ptr((library.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            };
            let device = std::slice::from_raw_parts(list, count as usize).iter().find(is_named);
            let context = device.map(|&device| Owned::new((library.ibv_open_device)(device), library.ibv_close_device));
            (library.ibv_free_device_list)(list);
            context
        };
        let unseen =
            || RdmaError::Library(format!("libibverbs has no provider for {name}, or /dev/infiniband lacks it"));
        let context = context.ok_or_else(unseen)?.map_err(during("ibv_open_device"))?;
        // SAFETY: the context is open.
        let pd = Owned::new(unsafe { (library.ibv_alloc_pd)(context.0) }, library.ibv_dealloc_pd);
        let domain = Self { pd: pd.map_err(during("ibv_alloc_pd"))?, context, library };
        set_nonblocking(domain.event_descriptor())?;
        Ok(Arc::new(domain))
    }

    fn fields(&self) -> &ibv_context {
        // SAFETY: the context begins with these fields, which do not change while it is open.
        unsafe { &*self.context.0.cast() }
    }

    /// Readable when [`Self::next_event`] has something.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.fields().async_fd) }
    }

    pub fn next_event(&self) -> Option<ibv_async_event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and the event is acknowledged before its object can be destroyed.
        unsafe {
            ((self.library.ibv_get_async_event)(self.context.0, &mut event) == 0).then(|| {
                (self.library.ibv_ack_async_event)(&mut event);
                event
            })
        }
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and the structure is larger than any release's.
        check("ibv_query_port", unsafe { (self.library.ibv_query_port)(self.context.0, number, &mut port) })?;
        Ok(port)
    }

    /// Pins memory and gives it keys. That alone touches none of it.
    pub fn register(self: &Arc<Self>, address: u64, len: usize, access: u32) -> Result<MemoryRegion> {
        // SAFETY: the kernel checks the range.
        self.adopt("ibv_reg_mr", len, unsafe {
            (self.library.ibv_reg_mr_iova2)(self.pd.0, address as Opaque, len, address, access)
        })
    }

    /// The same for `len` bytes at `offset` in a dma-buf, which work requests then know by `address`.
    pub fn register_dmabuf(
        self: &Arc<Self>,
        buffer: BorrowedFd,
        offset: u64,
        address: u64,
        len: usize,
        access: u32,
    ) -> Result<MemoryRegion> {
        let too_old = || RdmaError::Library("this libibverbs is too old for dma-buf".into());
        let register = self.library.ibv_reg_dmabuf_mr.ok_or_else(too_old)?;
        // SAFETY: the kernel checks the descriptor and the range.
        self.adopt("ibv_reg_dmabuf_mr", len, unsafe {
            register(self.pd.0, offset, len, address, buffer.as_raw_fd(), access as c_int)
        })
    }

    fn adopt(self: &Arc<Self>, call: &'static str, len: usize, made: *mut ibv_mr) -> Result<MemoryRegion> {
        let owned = Owned::new(made.cast(), self.library.ibv_dereg_mr)
            .map_err(|cause| RdmaError::of_pinning(call, cause, len))?;
        // SAFETY: it is not null, so the library has filled it in.
        let ibv_mr { lkey, rkey, .. } = unsafe { *made };
        Ok(MemoryRegion { lkey, rkey, _owned: owned, _domain: self.clone() })
    }

    pub fn describe_status(&self, status: u32) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { CStr::from_ptr((self.library.ibv_wc_status_str)(status)) }.to_string_lossy().into_owned()
    }
}

pub(crate) struct MemoryRegion {
    pub lkey: u32,
    pub rkey: u32,
    _owned: Owned,
    _domain: Arc<Domain>,
}
