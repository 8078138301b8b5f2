//! Collectives on CUDA tensors.
#![allow(unsafe_code)]

use std::sync::Arc;

use braid_collective::{Collective, Communicator};
use braid_gpu::{DeviceRegion, Gpu, collective};
use pyo3::prelude::*;

use crate::memory::Span;
use crate::names::What;
use crate::raise;

/// A device's ordinal, and the handle of one of its streams.
#[derive(Clone, Copy, FromPyObject)]
pub struct Stream(usize, usize);

/// The spans are device memory, which is read only after what `stream` has queued by now.
pub fn on_device(
    communicator: &mut Communicator,
    Stream(ordinal, stream): Stream,
    What(what, kind): What,
    inputs: &[Span],
    outputs: &[Span],
) -> PyResult<()> {
    let outcome = Gpu::open(ordinal).and_then(|gpu| {
        // SAFETY: the package's `Stage` keeps the memory allocated on this device until the call has returned, and
        // torch never destroys a stream.
        let region = |span: &Span| unsafe {
            DeviceRegion::from_raw_parts(&gpu, span.address as u64, span.len, Arc::new(())).after(stream)
        };
        let regions = |spans: &[Span]| spans.iter().map(region).collect::<braid_gpu::Result<Vec<_>>>();
        let group = &mut *communicator;
        match (what, &regions(inputs)?[..], &regions(outputs)?[..]) {
            (Collective::AllReduce(op), _, [data]) => collective::all_reduce(group, data, kind, op),
            (Collective::Reduce(op, root), _, [data]) => collective::reduce(group, data, kind, op, root),
            (Collective::Broadcast(root), _, [data]) => collective::broadcast(group, data, kind, root),
            (Collective::AllGather, [input], outputs) => collective::all_gather(group, input, outputs, kind),
            (Collective::ReduceScatter(op), inputs, [output]) => {
                collective::reduce_scatter(group, inputs, output, kind, op)
            }
            (Collective::AllToAll, inputs, outputs) => collective::all_to_all(group, inputs, outputs, kind),
            (Collective::Gather(root), [input], outputs) => collective::gather(group, input, outputs, kind, root),
            (Collective::Scatter(root), inputs, [output]) => collective::scatter(group, inputs, output, kind, root),
            _ => Err(braid_gpu::Error::Refused(format!("{what:?} cannot take these buffers"))),
        }
    });
    outcome.inspect_err(|error| communicator.abort_handle().abort(&error.to_string())).map_err(raise)
}
