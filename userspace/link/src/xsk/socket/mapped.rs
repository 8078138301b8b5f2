//! A ring in the memory that a socket shares with the kernel.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::ring::{Piece, Ring};
use crate::sys;
use braid_fork::Mapping;

/// `E` is [`Piece`] or `AtomicU64`: all atomics, for which any bytes are valid, whoever else writes them.
pub(super) struct Mapped<E> {
    mapping: Mapping,
    /// Offsets in the mapping.
    producer: usize,
    consumer: usize,
    flags: usize,
    entries: NonNull<E>,
    mask: u32,
}

// SAFETY: the pointer is into the mapping, which moves with it, and gives only shared references.
unsafe impl<E: Sync> Send for Mapped<E> {}
// SAFETY: as above.
unsafe impl<E: Sync> Sync for Mapped<E> {}

impl Mapped<Piece> {
    pub(super) fn rx(socket: &impl AsRawFd, size: u32) -> io::Result<Self> {
        Self::new(socket, 0, libc::XDP_PGOFF_RX_RING as u64, size)
    }

    pub(super) fn tx(socket: &impl AsRawFd, size: u32) -> io::Result<Self> {
        Self::new(socket, 1, libc::XDP_PGOFF_TX_RING as u64, size)
    }
}

impl Mapped<AtomicU64> {
    pub(super) fn fill(socket: &impl AsRawFd, size: u32) -> io::Result<Self> {
        Self::new(socket, 2, libc::XDP_UMEM_PGOFF_FILL_RING, size)
    }

    pub(super) fn completions(socket: &impl AsRawFd, size: u32) -> io::Result<Self> {
        Self::new(socket, 3, libc::XDP_UMEM_PGOFF_COMPLETION_RING, size)
    }
}

impl<E> Mapped<E> {
    /// `position` is the ring's place in `xdp_mmap_offsets`.
    fn new(socket: &impl AsRawFd, position: usize, offset: u64, size: u32) -> io::Result<Self> {
        let mut offsets = [[0u64; 4]; 4];
        let filled = sys::read_option(socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS, &mut offsets)?;
        let [producer, consumer, entries, flags] = offsets[position].map(|offset| offset as usize);
        let sound = filled == size_of_val(&offsets)
            && size.is_power_of_two()
            && entries % align_of::<E>() == 0
            && [producer, consumer, flags].iter().all(|&index| index % 4 == 0 && index + 4 <= entries);
        if !sound {
            return Err(io::Error::other("the kernel's AF_XDP rings are not laid out as those of Linux 5.4 and later"));
        }
        let mapping = Mapping::new(socket, offset, entries + size as usize * size_of::<E>())?;
        // SAFETY: the offset is inside the mapping.
        let entries = unsafe { mapping.start().add(entries).cast() };
        Ok(Self { mapping, producer, consumer, flags, entries, mask: size - 1 })
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: `new` checked that each offset given here is aligned and inside the mapping, which `self` keeps.
        unsafe { self.mapping.start().add(offset).cast().as_ref() }
    }

    /// The driver has stopped looking at this ring.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.word(self.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}

impl<E> Ring for Mapped<E> {
    type Entry = E;

    #[inline]
    fn producer(&self) -> &AtomicU32 {
        self.word(self.producer)
    }

    #[inline]
    fn consumer(&self) -> &AtomicU32 {
        self.word(self.consumer)
    }

    #[inline]
    fn entry(&self, index: u32) -> &E {
        // SAFETY: the mapping ends in `mask + 1` aligned entries, and any bytes are a valid `E`.
        unsafe { self.entries.add((index & self.mask) as usize).as_ref() }
    }
}
