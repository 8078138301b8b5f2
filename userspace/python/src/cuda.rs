//! Collectives on CUDA tensors.
#![allow(unsafe_code)]

use std::sync::Arc;

use braid_collective::Communicator;
use braid_gpu::{DeviceRegion, Gpu};
use pyo3::prelude::*;

use crate::memory::Span;
use crate::raise;

/// A device's ordinal, and the handle of one of its streams.
#[derive(Clone, Copy, FromPyObject)]
pub struct Stream(usize, usize);

/// Lends the spans to `work` as device memory, which is read only after what `stream` has queued by now.
pub fn on_device(
    communicator: &mut Communicator,
    Stream(ordinal, stream): Stream,
    inputs: &[Span],
    outputs: &[Span],
    work: impl FnOnce(&mut Communicator, &[DeviceRegion], &[DeviceRegion]) -> braid_gpu::Result<()>,
) -> PyResult<()> {
    let outcome = Gpu::open(ordinal).and_then(|gpu| {
        // SAFETY: the package's `Stage` keeps the memory allocated on this device until the call has returned, and
        // torch never destroys a stream.
        let region = |span: &Span| unsafe {
            DeviceRegion::from_raw_parts(&gpu, span.address as u64, span.len, Arc::new(())).after(stream)
        };
        let regions = |spans: &[Span]| spans.iter().map(region).collect::<braid_gpu::Result<Vec<_>>>();
        work(communicator, &regions(inputs)?, &regions(outputs)?)
    });
    outcome.inspect_err(|error| communicator.abort_handle().abort(&error.to_string())).map_err(raise)
}
