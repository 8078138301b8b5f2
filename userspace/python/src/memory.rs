//! Turns the addresses of tensors into slices and regions.
//!
//! The package keeps the memory at every address allocated, and leaves it to the operation until that has ended: by a
//! `Stage`, or by the owner that it gives. That is the safety argument of each block here. Tensors
//! may overlap, and Rust's slices may not.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use braid::{Rank, Region};
use braid_collective::Collective;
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

    fn write<T>(self, work: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: see the module; no other slice of this operation exists.
        work(unsafe { slice::from_raw_parts_mut(self.start().as_ptr(), self.len) })
    }

    fn read<'a>(self) -> &'a [u8] {
        // SAFETY: see the module; callers drop the slice before they write to memory that overlaps it.
        unsafe { slice::from_raw_parts(self.start().as_ptr(), self.len) }
    }

    /// pyo3 puts off releasing `owner` until some thread has the GIL, so the engine's thread may drop the region.
    pub fn region(self, owner: &Arc<Py<PyAny>>) -> Region {
        // SAFETY: `owner` holds the memory, and torch's contract leaves a tensor alone until its work has finished.
        unsafe { Region::from_raw_parts(self.start(), self.len, owner.clone()) }
    }
}

/// Lends the spans to `work`. If an output overlaps anything, `work` gets copies of the outputs, stored afterwards.
pub fn lend(
    inputs: &[Span],
    outputs: &[Span],
    work: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) -> PyResult<()>,
) -> PyResult<()> {
    let readable = || inputs.iter().map(|input| input.read()).collect::<Vec<_>>();
    if !Footprint::of(inputs, outputs).overlaps_itself() {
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

/// Where this rank's own block is already in its output, says so as the collective expects, so that nothing overlaps.
pub fn leave_in_place(collective: Collective, Rank(rank): Rank, inputs: &mut Vec<Span>, outputs: &mut [Span]) {
    match collective {
        Collective::AllGather if inputs.first() == outputs.get(rank) => inputs.clear(),
        Collective::Gather(_) if rank < outputs.len() && inputs.first() == outputs.get(rank) => outputs[rank].len = 0,
        Collective::ReduceScatter(_) | Collective::Scatter(_)
            if rank < inputs.len() && inputs.get(rank) == outputs.first() =>
        {
            inputs[rank].len = 0;
        }
        _ => {}
    }
}

/// The memory that an operation uses, by address, with whether it writes there.
pub struct Footprint(Vec<(Range<usize>, bool)>);

impl Footprint {
    pub fn of(inputs: &[Span], outputs: &[Span]) -> Self {
        let marked = inputs.iter().map(|span| (span, false)).chain(outputs.iter().map(|span| (span, true)));
        let range = |(span, writes): (&Span, bool)| (span.address..span.address + span.len, writes);
        let mut ranges: Vec<_> = marked.filter(|(span, _)| span.len > 0).map(range).collect();
        ranges.sort_unstable_by_key(|(range, _)| range.start);
        // The blocks of one tensor become one range again.
        ranges.dedup_by(|(next, writes), (last, wrote)| {
            let goes_on = (last.end, *wrote) == (next.start, *writes);
            last.end = if goes_on { next.end } else { last.end };
            goes_on
        });
        Self(ranges)
    }

    /// Whether any output shares a byte with another span.
    pub fn overlaps_itself(&self) -> bool {
        let (mut end_of_any, mut end_of_outputs) = (0, 0);
        self.0.iter().any(|(range, writes)| {
            let clashes = range.start < if *writes { end_of_any } else { end_of_outputs };
            end_of_any = end_of_any.max(range.end);
            if *writes {
                end_of_outputs = range.end;
            }
            clashes
        })
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        self.0.iter().any(|(own, writes)| {
            let mut earlier = other.0.iter().take_while(|(range, _)| range.start < own.end);
            earlier.any(|(range, wrote)| own.start < range.end && (*writes || *wrote))
        })
    }
}
