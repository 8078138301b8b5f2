//! Buffers with one owner at a time.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MmapAdvise, madvise};

use crate::{Error, Result};

/// A cache line, and enough for any vector instruction.
const ALIGNMENT: usize = 64;

const HUGE_PAGE: usize = 2 << 20;

#[repr(align(64))]
struct Aligned;

/// The memory that a region was cut from.
pub(crate) struct Whole {
    pub addresses: Range<u64>,
    /// Keeps it alive until its last part is dropped.
    pub owner: Arc<dyn Send + Sync>,
}

/// All the memory that a region was cut from, which this keeps allocated. RDMA registers it once, for all its regions.
#[derive(Clone)]
pub struct Allocation(Arc<Whole>);

impl Allocation {
    /// Whether these bytes lie in it.
    pub fn holds(&self, bytes: NonNull<[u8]>) -> bool {
        let start = bytes.addr().get() as u64;
        self.0.addresses.start <= start && start + bytes.len() as u64 <= self.0.addresses.end
    }

    /// Another region on bytes that it [holds](Self::holds), for a caller that has borrowed them.
    ///
    /// # Safety
    /// As for [`Region::from_raw_parts`], until the result is dropped.
    pub unsafe fn lend(&self, bytes: NonNull<[u8]>) -> Region {
        assert!(self.holds(bytes), "the bytes lie in the allocation");
        Region { start: bytes.cast(), len: bytes.len(), whole: Some(self.0.clone()) }
    }
}

struct Heap {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: an allocation is only an address to free; its bytes are reached through regions.
unsafe impl Send for Heap {}
// SAFETY: as above.
unsafe impl Sync for Heap {}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `base` came from the global allocator with `layout`, and the last region in it is gone.
        unsafe { alloc::dealloc(self.base.as_ptr(), self.layout) };
    }
}

/// The sole handle to a range of host memory. It dereferences to its bytes.
///
/// A region can be split without copying, so that parts of one tensor travel on their own, and joined again after.
pub struct Region {
    /// `start..start + len` is initialised, lies in `whole`, and overlaps no other region.
    start: NonNull<u8>,
    len: usize,
    /// `None` only for an empty region.
    whole: Option<Arc<Whole>>,
}

// SAFETY: a region owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Region {}
// SAFETY: a shared region only reads.
unsafe impl Sync for Region {}

impl Region {
    /// `len` zero bytes, starting at a multiple of 64.
    pub fn zeroed(len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        // Aligning by hand lets the allocator hand out fresh pages without writing to them.
        let layout = Layout::array::<u8>(len.saturating_add(ALIGNMENT - 1)).or(Err(Error::OutOfMemory { len }))?;
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(Error::OutOfMemory { len })?;
        // SAFETY: the offset is below `ALIGNMENT`, so `len` bytes of the allocation follow it.
        let start = unsafe { base.add(base.addr().get().wrapping_neg() % ALIGNMENT) };
        // SAFETY: the bytes are zeroed, and the allocation is this region's alone.
        let mut region = unsafe { Self::from_raw_parts(start, len, Arc::new(Heap { base, layout })) };
        region.prefer_huge_pages();
        Ok(region)
    }

    /// Host memory that something else allocated, such as a tensor or a pinned buffer. `owner` is dropped with the last
    /// part of the region, which may be on the engine's thread, so dropping it must not block.
    ///
    /// RDMA keeps the memory registered for as long as `owner` lives, so regions that share an owner register it once.
    ///
    /// # Safety
    /// The bytes must be initialised and stay allocated until `owner` is dropped. Until then nothing else may write
    /// them, nor read them while this region is written. A region that is only ever sent may share its bytes with
    /// readers, and may be read-only memory.
    pub unsafe fn from_raw_parts(start: NonNull<u8>, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        let first = start.as_ptr() as u64;
        Self { start, len, whole: Some(Arc::new(Whole { addresses: first..first + len as u64, owner })) }
    }

    /// `None` if it never had any bytes.
    pub fn allocation(&self) -> Option<Allocation> {
        self.whole.clone().map(Allocation)
    }

    pub(crate) fn whole(&self) -> Option<&Whole> {
        self.whole.as_deref()
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.start.as_ptr() as u64..self.start.as_ptr() as u64 + self.len as u64
    }

    /// Packets are copied at memory's speed, and small pages stop the prefetcher at every 4 KiB.
    fn prefer_huge_pages(&mut self) {
        let skipped = self.start.addr().get().wrapping_neg() % HUGE_PAGE;
        if let Some(pages) = self.get_mut(skipped..).filter(|pages| pages.len() >= HUGE_PAGE) {
            let len = pages.len() - pages.len() % HUGE_PAGE;
            // SAFETY: the range is this region's own, and the advice leaves its contents as they are. A kernel without
            // huge pages refuses, which is harmless.
            let _ = unsafe { madvise(NonNull::from(pages).cast(), len, MmapAdvise::MADV_HUGEPAGE) };
        }
    }

    /// A new region that holds a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut region = Self::zeroed(bytes.len())?;
        region.copy_from_slice(bytes);
        Ok(region)
    }

    /// Keeps the bytes before `at`, and returns the rest.
    ///
    /// # Panics
    /// If `at` is beyond the end.
    #[must_use = "dropping the rest loses those bytes"]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.len, "cannot split a region of {} bytes at {at}", self.len);
        // SAFETY: `at` is within the region or just past it.
        let start = unsafe { self.start.add(at) };
        let rest = Self { start, len: self.len - at, whole: self.whole.clone() };
        self.len = at;
        rest
    }

    /// Takes in `next` if it was split off directly after this region, or if either is empty. Otherwise returns it.
    pub fn unsplit(&mut self, next: Self) -> std::result::Result<(), Self> {
        let same_whole = self.whole.as_ref().map(Arc::as_ptr) == next.whole.as_ref().map(Arc::as_ptr);
        if same_whole && self.start.addr().get() + self.len == next.start.addr().get() {
            self.len += next.len;
        } else if self.len == 0 {
            *self = next;
        } else if next.len > 0 {
            return Err(next);
        }
        Ok(())
    }
}

/// An empty region, which allocates nothing.
impl Default for Region {
    fn default() -> Self {
        Self { start: NonNull::<Aligned>::dangling().cast(), len: 0, whole: None }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the fields' invariant; only this region can write these bytes, and it is borrowed.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the fields' invariant; only this region can reach these bytes, and it is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_start_aligned_and_zeroed() {
        for len in [0, 1, 63, 4097] {
            let region = Region::zeroed(len).unwrap();
            assert_eq!(region.as_ptr().addr() % ALIGNMENT, 0);
            assert_eq!(*region, *vec![0; len]);
        }
    }

    #[test]
    fn parts_rejoin_only_in_order() {
        let mut first = Region::copy_of(b"abcdef").unwrap();
        let mut second = first.split_off(2);
        let third = second.split_off(2);
        second[0] = b'C';
        let third = first.unsplit(third).unwrap_err();
        first.unsplit(Region::copy_of(b"cd").unwrap()).unwrap_err();
        first.unsplit(second).unwrap();
        first.unsplit(Region::default()).unwrap();
        first.unsplit(third).unwrap();
        assert_eq!(&*first, b"abCdef");
    }

    #[test]
    fn a_part_outlives_the_rest() {
        let tail = Region::copy_of(b"abcdef").unwrap().split_off(4);
        assert_eq!(&*tail, b"ef");
    }

    #[test]
    fn foreign_memory_keeps_its_owner_until_the_last_part_goes() {
        let mut bytes = b"abcdef".to_vec();
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap();
        let owner = Arc::new(bytes);
        // SAFETY: the owner holds the bytes, and nothing reads them through it until the regions are gone.
        let mut head = unsafe { Region::from_raw_parts(start, 6, owner.clone()) };
        let mut tail = head.split_off(4);
        tail[0] = b'E';
        drop(head);
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(tail);
        assert_eq!(Arc::into_inner(owner).unwrap(), b"abcdEf");
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [usize::MAX, 1 << 60] {
            assert!(matches!(Region::zeroed(len), Err(Error::OutOfMemory { .. })));
        }
    }
}
