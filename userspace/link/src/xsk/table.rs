//! The program's table of queues, mapped into this process.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use braid_ebpf_maps::{self as maps, Origin, Owner};

use braid_fork::Mapping;

/// The kernel and other processes write it meanwhile, so every access is volatile, and no reference is ever made.
pub(crate) struct Table(Mapping);

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) redirected: u64,
    pub(crate) passed: u64,
}

impl Counts {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            redirected: self.redirected.wrapping_add(other.redirected),
            passed: self.passed.wrapping_add(other.passed),
        }
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        self.plus(Self { redirected: other.redirected.wrapping_neg(), passed: other.passed.wrapping_neg() })
    }
}

impl Table {
    /// The kernel refuses to map more than a map has.
    pub(crate) fn map(map: &impl AsRawFd) -> io::Result<Self> {
        Mapping::new(map, 0, size_of::<maps::Table>()).map(Self)
    }

    fn table(&self) -> *mut maps::Table {
        self.0.start().as_ptr().cast()
    }

    pub(crate) fn counts(&self, queue: u32) -> Counts {
        // SAFETY: the mapping holds an aligned table of plain numbers, and the index is checked.
        unsafe {
            let queue = &raw const (*self.table()).queues[queue as usize];
            let [redirected, passed] = [&raw const (*queue).redirected, &raw const (*queue).passed];
            Counts { redirected: redirected.read_volatile(), passed: passed.read_volatile() }
        }
    }

    pub(crate) fn origin(&self) -> Origin {
        // SAFETY: as in `counts`.
        unsafe { (&raw const (*self.table()).origin).read_volatile() }
    }

    pub(crate) fn set_origin(&self, origin: Origin) {
        // SAFETY: as in `counts`.
        unsafe { (&raw mut (*self.table()).origin).write_volatile(origin) }
    }

    pub(crate) fn set_owner(&self, queue: u32, owner: Owner) {
        // SAFETY: as in `counts`.
        unsafe { (&raw mut (*self.table()).queues[queue as usize].owner).write_volatile(owner) }
    }
}
