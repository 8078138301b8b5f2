//! The handlers that run around a fork. In the child each resource is swapped for a blank one, which is as safe to drop.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use crate::lock;

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that made something. Checking it takes no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        watch_forks();
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub fn is_this_process(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

fn watch_forks() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions, which libc forgets if this library is unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Descriptor(RawFd),
    Mapping { start: usize, len: usize },
}

type Registry = MutexGuard<'static, BTreeSet<Resource>>;

/// Held while a resource is made or freed, and across a fork, so that a child never has one that is not listed.
fn registry() -> Registry {
    static RESOURCES: Mutex<BTreeSet<Resource>> = Mutex::new(BTreeSet::new());
    watch_forks();
    lock(&RESOURCES)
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
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut resources) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // The C library has made its allocator usable again before this runs.
    for resource in std::mem::take(&mut *resources) {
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
pub struct Descriptor<T: AsRawFd = OwnedFd>(ManuallyDrop<T>);

impl<T: AsRawFd> Descriptor<T> {
    /// `make` holds up any fork, so it must not wait, nor make or drop anything of this module's.
    pub fn new<E: Into<io::Error>>(make: impl FnOnce() -> Result<T, E>) -> io::Result<Self> {
        let mut resources = registry();
        Ok(Self::list(&mut resources, make().map_err(Into::into)?))
    }

    /// Like [`new`](Self::new), for a call that makes any number of descriptors and a value.
    pub fn several<V>(make: impl FnOnce() -> io::Result<(V, Vec<T>)>) -> io::Result<(V, Vec<Self>)> {
        let mut resources = registry();
        let (value, descriptors) = make()?;
        Ok((value, descriptors.into_iter().map(|descriptor| Self::list(&mut resources, descriptor)).collect()))
    }

    fn list(resources: &mut Registry, descriptor: T) -> Self {
        resources.insert(Resource::Descriptor(descriptor.as_raw_fd()));
        Self(ManuallyDrop::new(descriptor))
    }
}

impl<T: AsRawFd> Deref for Descriptor<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd + AsFd> AsFd for Descriptor<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsRawFd> AsRawFd for Descriptor<T> {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl<T: AsRawFd> Drop for Descriptor<T> {
    fn drop(&mut self) {
        let mut resources = registry();
        resources.remove(&Resource::Descriptor(self.as_raw_fd()));
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// A shared mapping of a file, which keeps that file open.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this only owns an address range; whoever uses the pointer answers for the accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &impl AsRawFd, offset: u64, len: usize) -> io::Result<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_POPULATE);
        let mut resources = registry();
        // SAFETY: the kernel chooses the address, so nothing is overwritten.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, file.as_raw_fd(), offset as _) };
        let start = NonNull::new(start.cast::<u8>()).filter(|_| start != libc::MAP_FAILED);
        let start = start.ok_or_else(io::Error::last_os_error)?;
        resources.insert(Resource::Mapping { start: start.as_ptr() as usize, len });
        Ok(Self { start, len })
    }

    /// Aligned to a page.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "no mapping is empty")]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut resources = registry();
        resources.remove(&Resource::Mapping { start: self.start.as_ptr() as usize, len: self.len });
        // SAFETY: the range is this mapping's, and nothing that borrowed it is left.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
