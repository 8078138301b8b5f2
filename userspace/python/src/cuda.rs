//! Operations on CUDA tensors, which the GPU orders among the program's kernels.
//!
//! The package gives device memory that its owner keeps allocated, and streams of that device, which torch never destroys.
//! That is the safety argument of each block here.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use braid_collective::{AbortHandle, Communicator, Request};
use braid_fork::lock;
use braid_gpu::{DeviceRegion, Gpu};
use pyo3::prelude::*;

use crate::memory::Span;
use crate::names::What;
use crate::raise;

/// A device's ordinal, and the handle of one of its streams.
#[derive(Clone, Copy, PartialEq, FromPyObject)]
pub struct Stream(usize, usize);

/// What keeps an operation's tensors from the caching allocator.
type Hold = Mutex<Option<Py<PyAny>>>;

/// One group's, by device and by the order that each serves.
#[derive(Default)]
pub struct Streams(HashMap<(usize, usize), braid_gpu::Stream>);

/// Receives are ordered apart from all collectives.
const RECEIVES: usize = usize::MAX;

impl Streams {
    fn open(&mut self, ordinal: usize, order: usize) -> braid_gpu::Result<(Gpu, &mut braid_gpu::Stream)> {
        let gpu = Gpu::open(ordinal)?;
        let stream = match self.0.entry((ordinal, order)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(braid_gpu::Stream::open(&gpu)?),
        };
        Ok((gpu, stream))
    }

    pub fn enqueue(
        &mut self,
        (reserved, order): (Communicator, usize),
        after: Stream,
        What(collective, data_type): What,
        spans: [Vec<Span>; 2],
        owner: Py<PyAny>,
    ) -> PyResult<Launch> {
        let (hold, opened) = (Arc::new(Hold::new(Some(owner))), self.open(after.0, order));
        let (gpu, stream) = opened.inspect_err(|error| reserved.abort(&error.to_string())).map_err(raise)?;
        let [inputs, outputs] = spans.map(|spans| spans.into_iter().map(|span| region(&gpu, span, &hold)).collect());
        // SAFETY: see the module.
        let launch = unsafe { stream.enqueue(reserved, after.1, (collective, data_type), inputs, outputs) };
        Ok(Launch { launch: launch.map_err(raise)?, after, hold: Arc::downgrade(&hold) })
    }

    pub fn enqueue_arrival(
        &mut self,
        (request, timeout): (Request, Option<Duration>),
        abort: AbortHandle,
        after: Stream,
        to: Span,
        owner: Py<PyAny>,
    ) -> PyResult<Launch> {
        let (hold, opened) = (Arc::new(Hold::new(Some(owner))), self.open(after.0, RECEIVES));
        let (gpu, stream) = opened.inspect_err(|error| abort.abort(&error.to_string())).map_err(raise)?;
        let receive = move || Ok(request.wait(timeout)?.region);
        // SAFETY: see the module.
        let launch = unsafe { stream.enqueue_arrival(abort, after.1, region(&gpu, to, &hold), receive) };
        Ok(Launch { launch: launch.map_err(raise)?, after, hold: Arc::downgrade(&hold) })
    }
}

/// Device memory that `owner` keeps allocated.
pub fn owned_region(ordinal: usize, span: Span, owner: &Arc<Py<PyAny>>) -> PyResult<DeviceRegion> {
    // SAFETY: see the module.
    Ok(unsafe {
        DeviceRegion::from_raw_parts(&Gpu::open(ordinal).map_err(raise)?, span.address as u64, span.len, owner.clone())
    })
}

fn region(gpu: &Gpu, span: Span, hold: &Arc<Hold>) -> DeviceRegion {
    // SAFETY: see the module. The hold ends early only once the tensors' own stream is behind the operation.
    unsafe { DeviceRegion::from_raw_parts(gpu, span.address as u64, span.len, hold.clone()) }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Launch {
    launch: braid_gpu::Launch,
    after: Stream,
    hold: Weak<Hold>,
}

#[pymethods]
impl Launch {
    /// Puts the stream's later work behind the operation. The allocator reuses memory in the order of a stream, so if that is
    /// the operation's own the tensors may go. Otherwise a host that runs ahead would hold every layer's.
    fn precede(&self, py: Python<'_>, stream: Stream) -> PyResult<()> {
        // SAFETY: see the module.
        py.detach(|| unsafe { self.launch.precede(stream.1) }).map_err(raise)?;
        let hold = self.hold.upgrade().filter(|_| stream == self.after);
        drop(hold.map(|hold| lock(&hold).take()));
        Ok(())
    }

    /// Whether the GPU has let go of its tensors.
    fn is_done(&self) -> bool {
        self.hold.strong_count() == 0
    }
}
