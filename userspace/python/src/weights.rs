//! Publishers and subscribers of raw memory. The package gives it names, shapes and types.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use braid::{Config, LinkChoice};
use braid_weights::{Error, Offer, Patience, Tensor};
use pyo3::exceptions::{PyConnectionError, PyTimeoutError, PyValueError};
use pyo3::prelude::*;

use crate::dataset::job_config;
use crate::endpoint::counters;
use crate::interrupt::{is_interrupted, released, seconds};
use crate::memory::{Span, lend};
use crate::raise;
use crate::unforked::Unforked;

pyo3::create_exception!(braid._native, Stale, crate::Error, "The offered version has gone. The next may do.");

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Invalid(text) => PyValueError::new_err(text),
        Error::Refused(text) => PyConnectionError::new_err(text),
        Error::Stale(text) => Stale::new_err(text),
        Error::TimedOut(text) => PyTimeoutError::new_err(text),
        other => raise(other),
    }
}

fn config(class: &str) -> PyResult<Config> {
    let job = job_config()?;
    let mut config = braid_stage::config_beside(&job);
    config.class = class.parse().map_err(|error| PyValueError::new_err(format!("traffic_class: {error}")))?;
    // The NIC's queues stay the training job's.
    config.link = if job.link == LinkChoice::Xdp { LinkChoice::Udp } else { job.link };
    (config.shm, config.speed, config.rdma_device, config.rdma_fabric) =
        (job.shm, job.speed, job.rdma_device, job.rdma_fabric);
    Ok(config)
}

#[pyclass(frozen, module = "braid._native")]
pub struct Tracker {
    tracker: Unforked<braid_weights::Tracker>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Tracker {
    #[new]
    fn new(py: Python<'_>, listen: &str) -> PyResult<Self> {
        let config = config("low")?;
        let tracker = py.detach(|| braid_weights::Tracker::start(listen, &config)).map_err(to_python)?;
        Ok(Self { address: tracker.address().to_string(), tracker: Unforked::new(tracker) })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.tracker.take()));
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Publisher(Unforked<braid_weights::Publisher>);

#[pymethods]
impl Publisher {
    #[new]
    fn new(py: Python<'_>, tracker: &str, traffic_class: &str) -> PyResult<Self> {
        let config = config(traffic_class)?;
        py.detach(|| braid_weights::Publisher::open(tracker, &config))
            .map(|it| Self(Unforked::new(it)))
            .map_err(to_python)
    }

    fn publish(
        &self,
        py: Python<'_>,
        spans: Vec<Span>,
        element_sizes: Vec<usize>,
        description: &str,
        step: i64,
        part: (usize, usize),
    ) -> PyResult<()> {
        let publish = |inputs: &[&[u8]], _: &mut [&mut [u8]]| {
            let tensors: Vec<_> = inputs
                .iter()
                .zip(&element_sizes)
                .map(|(bytes, &element_size)| Tensor { bytes, element_size })
                .collect();
            self.0.with(|it| it.publish(&tensors, description, step, part, &is_interrupted))?.map_err(to_python)
        };
        released(py, || lend(&spans, &[], publish))
    }

    fn counters(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        py.detach(|| self.0.with(|it| counters(it.endpoint())))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.take()));
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Subscriber {
    /// With the offer that `wait` gave last.
    state: Unforked<(Option<Offer>, braid_weights::Subscriber)>,
    is_closing: AtomicBool,
}

impl Subscriber {
    fn call<T>(
        &self,
        timeout: Option<f64>,
        work: impl FnOnce(&mut Option<Offer>, &mut braid_weights::Subscriber, Patience) -> braid_weights::Result<T>,
    ) -> PyResult<T> {
        let deadline = seconds(timeout).and_then(|timeout| Instant::now().checked_add(timeout));
        let patience = Patience { deadline, is_interrupted: &|| self.is_closing.load(SeqCst) || is_interrupted() };
        self.state.with(|(offer, subscriber)| work(offer, subscriber, patience))?.map_err(to_python)
    }
}

#[pymethods]
impl Subscriber {
    #[new]
    fn new(py: Python<'_>, tracker: &str, traffic_class: &str) -> PyResult<Self> {
        let config = config(traffic_class)?;
        let subscriber = py.detach(|| braid_weights::Subscriber::open(tracker, &config)).map_err(to_python)?;
        Ok(Self { state: Unforked::new((None, subscriber)), is_closing: AtomicBool::new(false) })
    }

    /// The offer's step, and the description of each part.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(i64, Vec<String>)> {
        released(py, || {
            self.call(timeout, |offer, subscriber, patience| {
                let offer = offer.insert(subscriber.wait(patience)?);
                Ok((offer.step, offer.descriptions().map(String::from).collect()))
            })
        })
    }

    fn take(&self, py: Python<'_>, tensors: Vec<usize>, spans: Vec<Span>, timeout: Option<f64>) -> PyResult<()> {
        released(py, || {
            lend(&[], &spans, |_, memory| {
                self.call(timeout, |offer, subscriber, patience| {
                    subscriber.take(&offer.take().ok_or(Error::Interrupted)?, &tensors, memory, patience)
                })
            })
        })
    }

    /// Lets the publisher forget the offered version.
    fn decline(&self, py: Python<'_>) {
        py.detach(|| drop(self.state.with(|(offer, _)| offer.take())));
    }

    fn counters(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        py.detach(|| self.state.with(|(_, it)| counters(it.endpoint())))
    }

    fn close(&self, py: Python<'_>) {
        self.is_closing.store(true, SeqCst);
        py.detach(|| drop(self.state.take()));
    }
}
