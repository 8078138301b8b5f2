//! One group's operations. Collectives block without the GIL; the package sees to it that they take turns.
//!
//! A group has two orders of collectives, each on a channel of its own. The second, *aside*, is for callbacks on the
//! futures of other groups, which have no place in the first. A failure of either is the other's too.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use braid::Rank;
use braid_collective::{AbortHandle, Messenger};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::cuda::{Stream, on_device};
use crate::endpoint::Endpoint;
use crate::interrupt::seconds;
use crate::memory::{Span, lend};
use crate::message::Message;
use crate::names::{Reduction, Type};
use crate::unforked::Unforked;
use crate::{interrupt, raise};

/// Set in the number of the channel aside.
const ASIDE: u32 = 1 << 31;

/// What changes between two calls: the time-out, torch's deterministic mode, whether the call is aside, and the names of
/// the callback and the thread that make it.
#[derive(FromPyObject)]
struct Call(Option<f64>, bool, bool, Option<PyBackedStr>, PyBackedStr);

struct Order {
    collectives: Unforked<braid_collective::Communicator>,
    threads_differed: AtomicBool,
}

#[pyclass(frozen, module = "braid._native")]
pub struct Communicator {
    orders: [Order; 2],
    messenger: Unforked<Messenger>,
    abort: Unforked<AbortHandle>,
    rank: usize,
}

// With a `stream` the spans are CUDA memory, which that stream is the last to have written.
#[pymethods]
#[allow(clippy::too_many_arguments, reason = "one flat call is the cheapest that Python can make")]
impl Communicator {
    #[new]
    fn new(
        py: Python<'_>,
        endpoint: &Endpoint,
        members: Vec<(usize, String)>,
        channel: u32,
        name: &str,
    ) -> PyResult<Self> {
        py.detach(|| {
            let group = endpoint.group(&members)?;
            let rank = group.rank().0;
            let open = |channel| braid_collective::Communicator::on_channel(group.clone(), channel).map_err(raise);
            let (mut first, mut aside) = (open(channel)?, open(channel | ASIDE)?);
            first.fail_with(&mut aside);
            let order = |mut collectives: braid_collective::Communicator| {
                collectives.set_name(name);
                collectives.set_interrupt(interrupt::is_interrupted);
                Order { collectives: Unforked::new(collectives), threads_differed: AtomicBool::new(false) }
            };
            Ok(Self {
                messenger: Unforked::new(first.messenger()),
                abort: Unforked::new(first.abort_handle()),
                orders: [first, aside].map(order),
                rank,
            })
        })
    }

    /// With no root, an all-reduce.
    fn reduce(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        data: Span,
        kind: Type,
        op: Reduction,
        root: Option<usize>,
    ) -> PyResult<()> {
        self.run(py, call, |group| match (stream, root.map(Rank)) {
            (None, None) => data.write(|data| group.all_reduce_in_place(data, kind.0, op.0)).map_err(raise),
            (None, Some(root)) => data.write(|data| group.reduce(data, kind.0, op.0, root)).map_err(raise),
            (Some(stream), None) => on_device(group, stream, &[], &[data], |group, _, data| {
                braid_gpu::collective::all_reduce(group, &data[0], kind.0, op.0)
            }),
            (Some(stream), Some(root)) => on_device(group, stream, &[], &[data], |group, _, data| {
                braid_gpu::collective::reduce(group, &data[0], kind.0, op.0, root)
            }),
        })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        data: Span,
        kind: Type,
        root: usize,
    ) -> PyResult<()> {
        self.run(py, call, |group| match stream {
            None => data.write(|data| group.broadcast(data, kind.0, Rank(root))).map_err(raise),
            Some(stream) => on_device(group, stream, &[], &[data], |group, _, data| {
                braid_gpu::collective::broadcast(group, &data[0], kind.0, Rank(root))
            }),
        })
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        input: Span,
        outputs: Vec<Span>,
        kind: Type,
    ) -> PyResult<()> {
        let own = outputs.get(self.rank).filter(|own| own.len == input.len);
        let in_place = *own.ok_or_else(|| raise("this rank's output must be as long as its input"))? == input;
        self.run(py, call, |group| match stream {
            None => lend(if in_place { &[] } else { std::slice::from_ref(&input) }, &outputs, |inputs, outputs| {
                inputs.iter().for_each(|input| outputs[self.rank].copy_from_slice(input));
                group.all_gather_blocks(outputs, kind.0).map_err(raise)
            }),
            Some(stream) => on_device(group, stream, &[input], &outputs, |group, input, outputs| {
                braid_gpu::collective::all_gather(group, &input[0], outputs, kind.0)
            }),
        })
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        inputs: Vec<Span>,
        output: Span,
        kind: Type,
        op: Reduction,
    ) -> PyResult<()> {
        self.run(py, call, |group| match stream {
            None => lend(&inputs, &[output], |inputs, output| {
                group.reduce_scatter(inputs, output[0], kind.0, op.0).map_err(raise)
            }),
            Some(stream) => on_device(group, stream, &inputs, &[output], |group, inputs, output| {
                braid_gpu::collective::reduce_scatter(group, inputs, &output[0], kind.0, op.0)
            }),
        })
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        inputs: Vec<Span>,
        outputs: Vec<Span>,
        kind: Type,
    ) -> PyResult<()> {
        self.run(py, call, |group| match stream {
            None => lend(&inputs, &outputs, |inputs, outputs| {
                group.all_to_all_blocks(inputs, outputs, kind.0).map_err(raise)
            }),
            Some(stream) => on_device(group, stream, &inputs, &outputs, |group, inputs, outputs| {
                braid_gpu::collective::all_to_all(group, inputs, outputs, kind.0)
            }),
        })
    }

    fn gather(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        input: Span,
        outputs: Vec<Span>,
        kind: Type,
        root: usize,
    ) -> PyResult<()> {
        self.run(py, call, |group| match stream {
            None => lend(&[input], &outputs, |input, outputs| {
                group.gather(input[0], outputs, kind.0, Rank(root)).map_err(raise)
            }),
            Some(stream) => on_device(group, stream, &[input], &outputs, |group, input, outputs| {
                braid_gpu::collective::gather(group, &input[0], outputs, kind.0, Rank(root))
            }),
        })
    }

    fn scatter(
        &self,
        py: Python<'_>,
        call: Call,
        stream: Option<Stream>,
        inputs: Vec<Span>,
        output: Span,
        kind: Type,
        root: usize,
    ) -> PyResult<()> {
        self.run(py, call, |group| match stream {
            None => lend(&inputs, &[output], |inputs, output| {
                group.scatter(inputs, output[0], kind.0, Rank(root)).map_err(raise)
            }),
            Some(stream) => on_device(group, stream, &inputs, &[output], |group, inputs, output| {
                braid_gpu::collective::scatter(group, inputs, &output[0], kind.0, Rank(root))
            }),
        })
    }

    fn barrier(&self, py: Python<'_>, call: Call) -> PyResult<()> {
        self.run(py, call, |group| group.barrier().map_err(raise))
    }

    fn monitored_barrier(&self, py: Python<'_>, call: Call) -> PyResult<()> {
        let timeout = seconds(call.0).unwrap_or(Duration::MAX);
        self.run(py, call, |group| group.monitored_barrier(timeout).map_err(raise))
    }

    /// Whether the ranks made the last collective of that order on threads with different names.
    fn threads_differed(&self, is_aside: bool) -> bool {
        self.orders[usize::from(is_aside)].threads_differed.load(Ordering::Relaxed)
    }

    /// `owner` keeps `data` allocated.
    fn send(&self, py: Python<'_>, data: Span, owner: Py<PyAny>, to: usize, tag: u32) -> PyResult<Message> {
        let region = data.region(owner);
        py.detach(|| self.messenger.with(|messenger| messenger.send(Rank(to), tag, region).into()))
    }

    fn recv(&self, py: Python<'_>, data: Span, owner: Py<PyAny>, source: Option<usize>, tag: u32) -> PyResult<Message> {
        let region = data.region(owner);
        py.detach(|| self.messenger.with(|messenger| messenger.recv(source.map(Rank), tag, region).into()))
    }

    /// Fails the group on every rank, from any thread.
    fn abort(&self, py: Python<'_>, cause: &str) -> PyResult<()> {
        py.detach(|| self.abort.with(|handle| handle.abort(cause)))
    }

    /// Waits for a collective that another thread is in, and for the peers to have the last one's messages.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        interrupt::released(py, || {
            drop((self.messenger.take(), self.orders.each_ref().map(|order| order.collectives.take())));
            Ok(())
        })
    }
}

impl Communicator {
    fn run(
        &self,
        py: Python<'_>,
        Call(timeout, deterministic, is_aside, callback, thread): Call,
        work: impl FnOnce(&mut braid_collective::Communicator) -> PyResult<()> + Send,
    ) -> PyResult<()> {
        let (order, callback, thread) = (&self.orders[usize::from(is_aside)], callback.as_deref(), &*thread);
        interrupt::released(py, || {
            order.collectives.with_alone(|group| {
                group.set_timeout(seconds(timeout));
                group.set_deterministic(deterministic);
                group.set_origin(callback, thread);
                work(group)?;
                order.threads_differed.store(group.threads_differed(), Ordering::Relaxed);
                Ok(())
            })?
        })
    }
}
