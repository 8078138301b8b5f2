//! Descriptors and mappings that a forked child does not keep.
//!
//! A data loader's workers are forked and never call `exec`. With their copies, they would keep a killed parent's
//! queue, ports and program for as long as they live. So in the child each is swapped for a blank one, which is as safe
//! to drop.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

#[derive(PartialEq)]
enum Resource {
    Descriptor(RawFd),
    Mapping { start: usize, len: usize },
}

type Registry = MutexGuard<'static, Vec<Resource>>;

/// Held while a resource is made or freed, and across a fork, so that a child never has one that is not listed.
fn registry() -> Registry {
    static RESOURCES: Mutex<Vec<Resource>> = Mutex::new(Vec::new());
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions, which libc forgets if this library is unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    RESOURCES.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static FORKING: RefCell<Option<ManuallyDrop<Registry>>> = const { RefCell::new(None) };
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(registry())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut resources) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for resource in resources.drain(..) {
        match resource {
            // SAFETY: these calls are safe after a fork, and a child has no other thread to take the freed number.
            Resource::Descriptor(descriptor) => unsafe {
                // Closed first, since the process may be at its limit on open files.
                libc::close(descriptor);
                let blank = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
                if blank != descriptor {
                    libc::dup3(blank, descriptor, libc::O_CLOEXEC);
                    libc::close(blank);
                }
            },
            // SAFETY: this call is safe after a fork, and replaces only what this module owns, in place.
            Resource::Mapping { start, len } => unsafe {
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                libc::mmap(start as *mut _, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            },
        }
    }
}

/// A descriptor that a forked child does not keep.
pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// `make` holds up any fork, so it must not wait, nor make or drop anything of this module's.
    pub fn new<E: Into<io::Error>>(make: impl FnOnce() -> Result<OwnedFd, E>) -> io::Result<Self> {
        let mut resources = registry();
        Ok(Self::list(&mut resources, make().map_err(Into::into)?))
    }

    /// Like [`new`](Self::new), for a call that makes any number of descriptors and a value.
    pub(crate) fn several<T>(make: impl FnOnce() -> io::Result<(T, Vec<OwnedFd>)>) -> io::Result<(T, Vec<Self>)> {
        let mut resources = registry();
        let (value, descriptors) = make()?;
        Ok((value, descriptors.into_iter().map(|descriptor| Self::list(&mut resources, descriptor)).collect()))
    }

    fn list(resources: &mut Registry, descriptor: OwnedFd) -> Self {
        resources.push(Resource::Descriptor(descriptor.as_raw_fd()));
        Self(ManuallyDrop::new(descriptor))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Descriptor {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut resources = registry();
        resources.retain(|resource| *resource != Resource::Descriptor(self.as_raw_fd()));
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// A shared mapping of a file, which keeps that file open.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this only owns an address range; whoever uses the pointer answers for the accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(file: &impl AsRawFd, offset: u64, len: usize) -> io::Result<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_POPULATE);
        let mut resources = registry();
        // SAFETY: the kernel chooses the address, so nothing is overwritten.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, file.as_raw_fd(), offset as _) };
        let start = NonNull::new(start.cast::<u8>()).filter(|_| start != libc::MAP_FAILED);
        let start = start.ok_or_else(io::Error::last_os_error)?;
        resources.push(Resource::Mapping { start: start.as_ptr() as usize, len });
        Ok(Self { start, len })
    }

    /// Aligned to a page.
    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut resources = registry();
        resources
            .retain(|resource| *resource != Resource::Mapping { start: self.start.as_ptr() as usize, len: self.len });
        // SAFETY: the range is this mapping's, and nothing that borrowed it is left.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
