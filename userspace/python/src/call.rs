//! A collective that has its number.

use std::time::{Duration, Instant};

use braid_collective::{Communicator, Progress};
use braid_fork::Owner;
use pyo3::prelude::*;

use crate::memory::{Span, leave_in_place, lend};
use crate::names::What;
use crate::queue::Queue;
use crate::unforked::{Unforked, inherited};
use crate::{interrupt, raise};

/// How often a wait lets Python run its signal handlers. A collective's own wait looks up as often.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(200);

#[pyclass(frozen, module = "braid._native")]
pub struct Call {
    progress: Progress,
    /// Until [`end`](Self::end), if the package is to run it.
    reserved: Option<Box<Unforked<Communicator>>>,
    process: Owner,
    /// Among the group's calls in the same order.
    #[pyo3(get)]
    number: u64,
    #[pyo3(get)]
    moment: u64,
}

impl Call {
    pub fn new(progress: Progress, reserved: Option<Communicator>, number: u64, moment: u64) -> Self {
        let reserved = reserved.map(|it| Box::new(Unforked::new(it)));
        Self { progress, reserved, process: Owner::this_process(), number, moment }
    }
}

#[pymethods]
impl Call {
    fn is_done(&self) -> bool {
        self.progress.is_done()
    }

    pub fn failure(&self) -> Option<String> {
        self.progress.failure().map(|error| error.to_string())
    }

    /// Returns whether it has ended. Signal handlers run meanwhile, and may make calls of their own.
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let deadline = interrupt::seconds(timeout).and_then(|timeout| Instant::now().checked_add(timeout));
        while !self.progress.is_done() {
            let left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            if !self.process.is_this_process() {
                return Err(inherited());
            } else if left.is_zero() {
                return Ok(false);
            }
            py.detach(|| self.progress.wait_for(left.min(SIGNAL_INTERVAL)));
            py.check_signals()?;
        }
        Ok(true)
    }

    /// Puts `item` in `queue` when it has ended.
    fn notify(&self, queue: &Queue, item: Py<PyAny>) -> PyResult<()> {
        let sender = queue.sender.with(|sender| sender.clone())?;
        self.progress.on_done(move || drop(sender.send(item)));
        Ok(())
    }

    /// Runs a reserved call, or a part of it.
    fn run(&self, py: Python<'_>, what: What, mut inputs: Vec<Span>, mut outputs: Vec<Span>) -> PyResult<()> {
        let reserved = self.reserved.as_ref().ok_or_else(|| raise("this call runs by itself"))?;
        let run = |group: &mut Communicator| {
            leave_in_place(what.0, group.group().rank(), &mut inputs, &mut outputs);
            lend(&inputs, &outputs, |inputs, outputs| group.perform(what.0, what.1, inputs, outputs).map_err(raise))
        };
        interrupt::released(py, || reserved.with(run)?)
    }

    fn end(&self, py: Python<'_>) {
        py.detach(|| drop(self.reserved.as_ref().map(|reserved| reserved.take())));
    }
}
