//! Turns the addresses of tensors into slices and regions.
//!
//! The package keeps the memory at every address allocated, and leaves it to the operation until that has ended: by a
//! `Stage`, or in a blocking all-reduce by holding the tensor. That is the safety argument of each block here. Tensors
//! may overlap, and Rust's slices may not.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use braid::Region;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::raise;

/// Some bytes of a tensor; in Python, a pair of address and length.
#[derive(Clone, Copy, PartialEq)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

impl FromPyObject<'_, '_> for Span {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (address, len): (usize, usize) = pair.extract()?;
        if len > 0 && (address == 0 || address.checked_add(len).is_none()) {
            return Err(PyValueError::new_err("the tensor has no memory; was its storage freed?"));
        }
        Ok(Self { address, len })
    }
}

impl Span {
    fn start(self) -> NonNull<u8> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.address)).unwrap_or(NonNull::dangling())
    }

    pub fn write<T>(self, work: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: see the module; no other slice of this operation exists.
        work(unsafe { slice::from_raw_parts_mut(self.start().as_ptr(), self.len) })
    }

    fn read<'a>(self) -> &'a [u8] {
        // SAFETY: see the module; callers drop the slice before they write to memory that overlaps it.
        unsafe { slice::from_raw_parts(self.start().as_ptr(), self.len) }
    }

    /// pyo3 puts off releasing `owner` until some thread has the GIL, so the engine's thread may drop the region.
    pub fn region(self, owner: Py<PyAny>) -> Region {
        // SAFETY: `owner` holds the memory, and torch's contract leaves a tensor alone until its work has finished.
        unsafe { Region::from_raw_parts(self.start(), self.len, Arc::new(owner)) }
    }
}

/// Lends the spans to `work`. If an output overlaps anything, `work` gets copies of the outputs, stored afterwards.
pub fn lend(
    inputs: &[Span],
    outputs: &[Span],
    work: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> PyResult<()>,
) -> PyResult<()> {
    let readable = || inputs.iter().map(|input| input.read()).collect::<Vec<_>>();
    if !overlap(inputs, outputs) {
        // SAFETY: see the module; each output overlaps no other span.
        let writable = |output: &Span| unsafe { slice::from_raw_parts_mut(output.start().as_ptr(), output.len) };
        return work(&readable(), &mut outputs.iter().map(writable).collect::<Vec<_>>());
    }
    let copies: Result<Vec<_>, _> = outputs.iter().map(|output| Region::copy_of(output.read())).collect();
    let mut copies = copies.map_err(raise)?;
    work(&readable(), &mut copies.iter_mut().map(|copy| &mut **copy).collect::<Vec<_>>())?;
    outputs.iter().zip(&copies).for_each(|(output, copy)| output.write(|bytes| bytes.copy_from_slice(copy)));
    Ok(())
}

/// Whether any output shares a byte with another span.
fn overlap(inputs: &[Span], outputs: &[Span]) -> bool {
    let marked = inputs.iter().map(|span| (span, false)).chain(outputs.iter().map(|span| (span, true)));
    let mut spans: Vec<_> = marked.filter(|(span, _)| span.len > 0).collect();
    spans.sort_unstable_by_key(|(span, _)| span.address);
    let (mut end_of_any, mut end_of_outputs) = (0, 0);
    spans.into_iter().any(|(span, is_output)| {
        let clashes = span.address < if is_output { end_of_any } else { end_of_outputs };
        end_of_any = end_of_any.max(span.address + span.len);
        if is_output {
            end_of_outputs = span.address + span.len;
        }
        clashes
    })
}
