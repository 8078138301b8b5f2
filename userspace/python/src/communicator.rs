//! One group's operations.
//!
//! A call takes its number with the GIL held and no Python code run, so no thread or signal handler can come between.
//! A group has four orders of collectives, each on a channel of its own: the program's, and three for callbacks, which
//! run at different moments on different ranks. A failure of one is the others' too.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use braid::Rank;
use braid_collective::{AbortHandle, Messenger, Operation, Progress};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::Call;
use crate::cuda::{Launch, Stream, Streams};
use crate::endpoint::Endpoint;
use crate::interrupt::seconds;
use crate::memory::{Footprint, Span, leave_in_place};
use crate::message::Message;
use crate::names::What;
use crate::queue::Queue;
use crate::unforked::Unforked;
use crate::{interrupt, raise};

/// The top two bits of a channel's number are its order's.
const ORDER_SHIFT: u32 = 30;

/// Numbers the process's calls and callbacks, in the order in which the program starts and attaches them.
#[pyfunction]
pub fn next_moment() -> u64 {
    static MOMENTS: AtomicU64 = AtomicU64::new(1);
    MOMENTS.fetch_add(1, Relaxed)
}

/// What changes between two calls: the time-out, torch's deterministic mode, the order, and the names of the callback and
/// the thread that make it.
#[derive(FromPyObject)]
struct Settings(Option<f64>, bool, usize, Option<PyBackedStr>, PyBackedStr);

/// A call of the program's order that may not have ended.
struct Unfinished {
    progress: Progress,
    footprint: Footprint,
    moment: u64,
    is_reserved: bool,
}

struct Orders {
    all: [braid_collective::Communicator; 4],
    unfinished: Vec<Unfinished>,
}

impl Orders {
    fn prepare(
        &mut self,
        Settings(timeout, deterministic, order, callback, thread): &Settings,
    ) -> &braid_collective::Communicator {
        interrupt::forget_earlier();
        self.unfinished.retain(|call| !call.progress.is_done());
        let group = &mut self.all[*order];
        group.set_timeout(seconds(*timeout));
        group.set_deterministic(*deterministic);
        group.set_origin(callback.as_deref(), thread);
        group
    }

    fn note(
        &mut self,
        order: usize,
        progress: Progress,
        footprint: Footprint,
        reserved: Option<braid_collective::Communicator>,
    ) -> Call {
        let moment = next_moment();
        if order == 0 {
            self.unfinished.push(Unfinished {
                progress: progress.clone(),
                footprint,
                moment,
                is_reserved: reserved.is_some(),
            });
        }
        Call::new(progress, reserved, self.all[order].started(), moment)
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Communicator {
    orders: Unforked<Orders>,
    messenger: Unforked<Messenger>,
    abort: Unforked<AbortHandle>,
    streams: Unforked<Streams>,
    rank: Rank,
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "one flat call is the cheapest that Python can make")]
impl Communicator {
    /// If it `succeeds` the job's group, records give this rank its new number. `busy_threads` lists threads' names.
    #[new]
    fn new(
        py: Python<'_>,
        endpoint: &Endpoint,
        members: Vec<(usize, String)>,
        channel: u32,
        name: &str,
        succeeds: bool,
        busy_threads: Py<PyAny>,
    ) -> PyResult<Self> {
        let busy_threads = Arc::new(busy_threads);
        py.detach(|| {
            let group = endpoint.group(&members, succeeds)?;
            let open = |order: u32| {
                let channel = channel | order << ORDER_SHIFT;
                let mut collectives =
                    braid_collective::Communicator::on_channel(group.clone(), channel).map_err(raise)?;
                let busy_threads = busy_threads.clone();
                collectives.set_name(name);
                collectives.set_interrupt(interrupt::is_interrupted);
                collectives.set_busy_threads(move || interrupt::call_without_handlers(&busy_threads));
                PyResult::Ok(collectives)
            };
            let mut all = [open(0)?, open(1)?, open(2)?, open(3)?];
            let [first, others @ ..] = &mut all;
            others.iter_mut().for_each(|other| first.fail_with(other));
            Ok(Self {
                messenger: Unforked::new(first.messenger()),
                abort: Unforked::new(first.abort_handle()),
                orders: Unforked::new(Orders { all, unfinished: Vec::new() }),
                streams: Unforked::new(Streams::default()),
                rank: group.rank(),
            })
        })
    }

    /// Starts a collective on host memory that `owner` keeps allocated, and if it is `blocking` waits for its end. Returns
    /// `None`, having done nothing, if it would write what it or an unfinished call uses, or read what one writes.
    fn start(
        &self,
        py: Python<'_>,
        settings: Settings,
        what: What,
        mut inputs: Vec<Span>,
        mut outputs: Vec<Span>,
        owner: Py<PyAny>,
        blocking: bool,
    ) -> PyResult<Option<Call>> {
        let What(collective, data_type) = what;
        leave_in_place(collective, self.rank, &mut inputs, &mut outputs);
        let (footprint, owner) = (Footprint::of(&inputs, &outputs), Arc::new(owner));
        let start = |orders: &mut Orders| {
            orders.prepare(&settings);
            // A callback comes before the later calls that are still waiting.
            let mut others = orders.unfinished.iter().filter(|call| settings.2 == 0 || !call.is_reserved);
            if footprint.overlaps_itself() || others.any(|call| call.footprint.clashes_with(&footprint)) {
                return None;
            }
            let [inputs, outputs] = [inputs, outputs].map(|spans| spans.iter().map(|it| it.region(&owner)).collect());
            let (group, operation) = (&orders.all[settings.2], Operation { collective, data_type, inputs, outputs });
            let work = if blocking { group.start_attended(operation) } else { group.start(operation) };
            Some(orders.note(settings.2, Progress::clone(&work), footprint, None))
        };
        let Some(call) = self.orders.with(start)? else { return Ok(None) };
        if blocking {
            self.finish(py, &call)?;
        }
        Ok(Some(call))
    }

    /// Numbers a collective of `size` bytes that the package will run, and puts it with `job` in `queue`.
    fn reserve<'py>(
        &self,
        py: Python<'py>,
        settings: Settings,
        what: What,
        size: usize,
        reads: Vec<Span>,
        writes: Vec<Span>,
        queue: Option<&Queue>,
        job: Py<PyAny>,
    ) -> PyResult<Bound<'py, Call>> {
        let footprint = Footprint::of(&reads, &writes);
        let reserve = |orders: &mut Orders| {
            let (reserved, progress) = orders.prepare(&settings).reserve(what.0, size);
            let mut running = orders.unfinished.iter().filter(|call| settings.2 != 0 && !call.is_reserved);
            if running.any(|call| call.footprint.clashes_with(&footprint)) {
                reserved.abort(
                    "a callback's collective shares a tensor with one that was started after the callback was attached; \
                     wait for the callback before you start that one",
                );
            }
            orders.note(settings.2, progress, footprint, Some(reserved))
        };
        let call = Bound::new(py, self.orders.with(reserve)?)?;
        queue.map_or(Ok(()), |queue| queue.put((&call, job).into_pyobject(py)?.into_any().unbind()))?;
        Ok(call)
    }

    /// Numbers a collective on device memory that `owner` keeps allocated, and enqueues it behind what `stream` has now.
    fn enqueue(
        &self,
        py: Python<'_>,
        settings: Settings,
        what: What,
        stream: Stream,
        inputs: Vec<Span>,
        outputs: Vec<Span>,
        owner: Py<PyAny>,
    ) -> PyResult<(Call, Launch)> {
        self.failure()?.map_or(Ok(()), |cause| Err(raise(cause)))?;
        let size = what.0.size(self.rank, inputs.iter().map(|it| it.len), outputs.iter().map(|it| it.len).sum());
        let reserve = |orders: &mut Orders| {
            let (reserved, progress) = orders.prepare(&settings).reserve(what.0, size);
            (reserved, orders.note(settings.2, progress, Footprint::of(&[], &[]), None))
        };
        // The driver may block. The lock on the streams keeps the launches in the order of the numbers.
        let enqueue = |streams: &mut Streams| {
            let (reserved, call) = self.orders.with(reserve)?;
            Ok((call, streams.enqueue((reserved, settings.2), stream, what, [inputs, outputs], owner)?))
        };
        py.detach(|| self.streams.with(enqueue))?
    }

    /// Enqueues the copy of a receive's message to device memory, in place of waiting for it.
    fn enqueue_arrival(
        &self,
        py: Python<'_>,
        message: &Message,
        timeout: Option<f64>,
        stream: Stream,
        to: Span,
        owner: Py<PyAny>,
    ) -> PyResult<Launch> {
        interrupt::forget_earlier();
        let (request, abort) = ((message.take()?, seconds(timeout)), self.abort.with(|handle| handle.clone())?);
        py.detach(|| self.streams.with(|streams| streams.enqueue_arrival(request, abort, stream, to, owner)))?
    }

    /// Waits for a call whose caller cannot leave it behind. What a signal handler raises fails the group.
    fn finish(&self, py: Python<'_>, call: &Call) -> PyResult<()> {
        if let Err(raised) = call.wait(py, None) {
            self.abort(py, &braid_collective::Error::Interrupted.to_string())?;
            return call.wait(py, None).and(Err(raised));
        }
        call.failure().map_or(Ok(()), |cause| Err(raise(cause)))
    }

    /// A call of the program's that was made before `moment` and has not ended.
    fn older_than(&self, moment: u64) -> PyResult<Option<Call>> {
        self.orders.with(|orders| {
            let older = orders.unfinished.iter().rfind(|call| call.moment < moment && !call.progress.is_done())?;
            Some(Call::new(older.progress.clone(), None, 0, older.moment))
        })
    }

    /// The calls that the program has made.
    fn count(&self) -> PyResult<u64> {
        self.orders.with(|orders| orders.all[0].started())
    }

    /// `owner` keeps `data` allocated.
    fn send(&self, py: Python<'_>, data: Span, owner: Py<PyAny>, to: usize, tag: u32) -> PyResult<Message> {
        let region = data.region(&Arc::new(owner));
        py.detach(|| self.messenger.with(|messenger| messenger.send(Rank(to), tag, region).into()))
    }

    fn recv(&self, py: Python<'_>, data: Span, owner: Py<PyAny>, source: Option<usize>, tag: u32) -> PyResult<Message> {
        let region = data.region(&Arc::new(owner));
        py.detach(|| self.messenger.with(|messenger| messenger.recv(source.map(Rank), tag, region).into()))
    }

    /// Fails the group on every rank, from any thread.
    fn abort(&self, py: Python<'_>, cause: &str) -> PyResult<()> {
        py.detach(|| self.abort.with(|handle| handle.abort(cause)))
    }

    fn failure(&self) -> PyResult<Option<String>> {
        self.abort.with(|handle| handle.failure().map(|error| error.to_string()))
    }

    /// Waits for the collectives that are running, and then, for at most `linger`, for the peers to have their last messages.
    fn close(&self, py: Python<'_>, linger: Option<f64>) -> PyResult<()> {
        interrupt::released(py, || {
            let (messenger, mut orders) = (self.messenger.take(), self.orders.take());
            if let Some((orders, linger)) = orders.as_mut().zip(linger) {
                orders.all.iter_mut().for_each(|order| order.set_timeout(Some(Duration::from_secs_f64(linger))));
            }
            drop((self.streams.take(), messenger, orders));
            Ok(())
        })
    }
}
