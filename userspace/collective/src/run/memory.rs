//! Lends spans of borrowed buffers to the transport.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use braid::Region;

use crate::schedule::{Buffer, Span};

pub(super) struct Memory<'a> {
    inputs: &'a [&'a [u8]],
    outputs: Vec<NonNull<[u8]>>,
    scratch: NonNull<[u8]>,
    /// A region must have one, but here the borrow keeps the bytes alive.
    owner: Arc<()>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointers stand for borrowed byte slices, which any thread may use, and a shared `Memory` only copies them.
unsafe impl Send for Memory<'_> {}
// SAFETY: as above.
unsafe impl Sync for Memory<'_> {}

impl<'a> Memory<'a> {
    pub fn new(inputs: &'a [&'a [u8]], outputs: &'a mut [&mut [u8]], scratch: &'a mut [u8]) -> Self {
        let outputs = outputs.iter_mut().map(|output| NonNull::from(&mut **output)).collect();
        Self { inputs, outputs, scratch: scratch.into(), owner: Arc::new(()), borrow: PhantomData }
    }

    /// # Safety
    /// The region must be out of use before this memory is dropped. Until then no region that overlaps it may be
    /// written; and if it `writes`, none may be read either. If it does not, it must not be written.
    pub unsafe fn lend(&self, span: Span, writes: bool) -> Region {
        let buffer = match span.buffer {
            Buffer::Input(index) => NonNull::from(self.inputs[index]),
            Buffer::Output(index) => self.outputs[index],
            Buffer::Scratch => self.scratch,
        };
        assert!(span.end() <= buffer.len(), "a span lies within its buffer");
        assert!(!(writes && matches!(span.buffer, Buffer::Input(_))), "inputs are never written");
        // SAFETY: the span is within a slice that is borrowed for as long as `self`, and mutably if it is written. The
        // caller answers for the region's lifetime and for the others that overlap it.
        unsafe { Region::from_raw_parts(buffer.cast::<u8>().add(span.start), span.len, self.owner.clone()) }
    }
}
