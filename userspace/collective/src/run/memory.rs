//! Lends spans of borrowed buffers to the transport.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use braid::{Allocation, EAGER_MAX, Region};

use crate::schedule::{Buffer, Span};

pub(super) struct Memory<'a> {
    inputs: &'a [&'a [u8]],
    outputs: Vec<NonNull<[u8]>>,
    scratch: NonNull<[u8]>,
    /// Those of the buffers that RDMA may register: as they were given, or else for this call alone.
    allocations: Vec<Allocation>,
    /// A region must have one, but here the borrow keeps the bytes alive.
    owner: Arc<()>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointers stand for borrowed byte slices, which any thread may use, and a shared `Memory` only copies them.
unsafe impl Send for Memory<'_> {}
// SAFETY: as above.
unsafe impl Sync for Memory<'_> {}

impl<'a> Memory<'a> {
    pub fn new(
        inputs: &'a [&'a [u8]],
        outputs: &'a mut [&mut [u8]],
        scratch: &'a mut [u8],
        allocations: Vec<Allocation>,
    ) -> Self {
        let outputs = outputs.iter_mut().map(|output| NonNull::from(&mut **output)).collect();
        Self { inputs, outputs, scratch: scratch.into(), allocations, owner: Arc::new(()), borrow: PhantomData }
    }

    fn buffer(&self, buffer: Buffer) -> NonNull<[u8]> {
        match buffer {
            Buffer::Input(index) => NonNull::from(self.inputs[index]),
            Buffer::Output(index) => self.outputs[index],
            Buffer::Scratch => self.scratch,
            _ => unreachable!("the host touches no device memory"),
        }
    }

    pub fn address(&self, span: Span) -> u64 {
        (self.buffer(span.buffer).expose_provenance().get() + span.start) as u64
    }

    /// # Safety
    /// The region must be out of use before this memory is dropped. Until then no region that overlaps it may be
    /// written; and if it `writes`, none may be read either. If it does not, it must not be written.
    pub unsafe fn lend(&mut self, span: Span, writes: bool) -> Region {
        let buffer = self.buffer(span.buffer);
        assert!(span.end() <= buffer.len(), "a span lies within its buffer");
        assert!(!(writes && matches!(span.buffer, Buffer::Input(_))), "inputs are never written");
        // SAFETY: the span is within a slice that is borrowed for as long as `self`, and mutably if it is written. The
        // caller answers for the region's lifetime and for the others that overlap it. The whole is never touched.
        unsafe {
            let start = buffer.cast::<u8>().add(span.start);
            if span.len <= EAGER_MAX {
                return Region::from_raw_parts(start, span.len, self.owner.clone());
            }
            let at = self.allocations.iter().position(|it| it.holds(buffer)).unwrap_or_else(|| {
                let whole = Region::from_raw_parts(buffer.cast(), buffer.len(), self.owner.clone());
                self.allocations.extend(whole.allocation());
                self.allocations.len() - 1
            });
            self.allocations[at].lend(NonNull::slice_from_raw_parts(start, span.len))
        }
    }
}
