//! The mapping that two processes share.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::unistd::{SysconfVar, sysconf};

use braid_fork::Owner;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub T);

#[repr(C)]
pub(crate) struct Written {
    /// How far the writer has got, in bytes since the ring was made.
    pub position: AtomicU64,
    /// A position that lies at the start of the data. It changes only while the ring is empty.
    pub origin: AtomicU64,
}

/// Any bits are a valid header, so nothing that the peer writes here is undefined behaviour.
#[repr(C)]
pub(crate) struct Header {
    pub written: Apart<Written>,
    pub read: Apart<AtomicU64>,
    /// Not 0 if the reader wants the bell rung for the next datagram.
    pub bell_wanted: Apart<AtomicU32>,
}

pub(crate) const HEADER: usize = size_of::<Header>();

/// The fewest 64 KiB pages that hold a ring's `CAPACITY` with its records. It is a whole number of smaller pages too.
const FILE: usize = 19 << 16;

pub(crate) const DATA: usize = FILE - HEADER;

pub(crate) struct Memory {
    start: NonNull<c_void>,
    owner: Owner,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Memory {}

impl Memory {
    /// Makes a file of zeros, with no page behind it yet, and maps it.
    pub fn create() -> io::Result<(Self, File)> {
        let file = File::from(memfd_create(c"braid-ring", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(FILE as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Ok((Self::map(&file)?, file))
    }

    /// Refuses a file that is short or could become so, since touching a page past its end raises SIGBUS.
    pub fn map(file: &File) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS).unwrap_or(0));
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() != FILE as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its file is not a sealed ring"));
        }
        let len = const { NonZeroUsize::new(FILE).unwrap() };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) }?;
        // A data loader's workers would keep the pages alive, and a huge page would defeat an idle ring's smallness.
        for advice in [MmapAdvise::MADV_DONTFORK, MmapAdvise::MADV_NOHUGEPAGE] {
            // SAFETY: this is the mapping just made. `Rings` touches no mapping in a child, and nor does `drop`.
            let _ = unsafe { madvise(start, FILE, advice) };
        }
        Ok(Self { start, owner: Owner::this_process() })
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is aligned to a page, longer than a header, and lives as long as `self`.
        unsafe { self.start.cast().as_ref() }
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= DATA);
        self.start.as_ptr().cast::<u8>().wrapping_add(HEADER + range.start)
    }

    /// Reads a length exactly once, so that the value which is checked is the value which is used.
    pub fn length_at(&self, offset: usize) -> u32 {
        // SAFETY: `at` checks the bounds, and bytes need no alignment.
        u32::from_ne_bytes(unsafe { self.at(&(offset..offset + 4)).cast::<[u8; 4]>().read_volatile() })
    }

    pub fn set_length_at(&mut self, offset: usize, length: u32) {
        self.bytes_mut(offset..offset + 4).copy_from_slice(&length.to_ne_bytes());
    }

    /// For the reader, between the two positions.
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `at` checks the bounds. The writer leaves these bytes alone until the reader's position has passed
        // them; it is trusted that far, as a process of this user.
        unsafe { std::slice::from_raw_parts(self.at(&range), range.len()) }
    }

    /// For the writer, outside the two positions.
    pub fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `at` checks the bounds, and the reader looks only at bytes that the writer's position has passed.
        unsafe { std::slice::from_raw_parts_mut(self.at(&range), range.len()) }
    }

    /// Gives the pages after the first `kept` bytes of data back to the kernel, in both processes. They read as zeros.
    pub fn release_after(&mut self, kept: usize) {
        let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(FILE, |page| page as usize);
        let from = (HEADER + kept).next_multiple_of(page).min(FILE);
        // SAFETY: the range is within the mapping, and `&mut self` shows that no slice of it is alive.
        let _ = unsafe { madvise(self.start.byte_add(from), FILE - from, MmapAdvise::MADV_REMOVE) };
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A child did not inherit the mapping, and may have put something else at its address.
        if self.owner.is_this_process() {
            // SAFETY: nothing borrows the mapping any more.
            let _ = unsafe { munmap(self.start, FILE) };
        }
    }
}
