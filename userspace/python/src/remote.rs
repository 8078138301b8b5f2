//! One-sided transfers, for torch's transport interface.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use braid::{Config, Endpoint};
use braid_fork::lock;
use braid_remote::{Access, Batch, Error, PeerId};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::cuda::owned_region;
use crate::endpoint::counters;
use crate::log::start_logging;
use crate::memory::Span;
use crate::raise;
use crate::unforked::Unforked;

fn to_python(error: Error) -> PyErr {
    match error {
        Error::Invalid(text) => PyValueError::new_err(text),
        other => raise(other),
    }
}

/// The caller's number for a batch, and why it failed.
type Ended = (u64, Option<String>);

#[pyclass(frozen, module = "braid._native")]
pub struct Agent {
    agent: Unforked<(Arc<braid_remote::Agent>, Sender<Ended>)>,
    ended: Mutex<Receiver<Ended>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    id: String,
}

impl Agent {
    fn begin(
        &self,
        py: Python<'_>,
        number: u64,
        start: impl FnOnce(&braid_remote::Agent) -> braid_remote::Result<Batch> + Send,
    ) -> PyResult<()> {
        let (agent, ended) = self.agent.with(|it| it.clone())?;
        let batch = py.detach(move || start(&agent)).map_err(to_python)?;
        batch.on_done(move |outcome| drop(ended.send((number, outcome.as_ref().err().map(Error::to_string)))));
        Ok(())
    }

    fn shared(&self) -> PyResult<Arc<braid_remote::Agent>> {
        self.agent.with(|(agent, _)| agent.clone())
    }
}

#[pymethods]
impl Agent {
    #[classattr]
    const NOTIFICATION_MAX: usize = braid_remote::NOTIFICATION_MAX;

    #[new]
    fn new(py: Python<'_>, ifname: Option<String>, patterns: Option<String>) -> PyResult<Self> {
        start_logging()?;
        let mut config = Config::from_env().map_err(raise)?;
        // The metrics' port and the place at the scheduler are the process group's.
        (config.ifname, config.ifname_patterns, config.metrics, config.scheduler) =
            (ifname.or(config.ifname), patterns, None, None);
        let agent = py.detach(|| braid_remote::Agent::start(Endpoint::listen(&config)?)).map_err(to_python)?;
        let ((sender, ended), address, id) = (channel(), agent.address().to_string(), agent.id().to_string());
        Ok(Self { agent: Unforked::new((Arc::new(agent), sender)), ended: Mutex::new(ended), address, id })
    }

    fn connect(&self, py: Python<'_>, address: &str) -> PyResult<()> {
        let address = address
            .parse()
            .map_err(|_| PyValueError::new_err("these bytes did not come from the bind() of a braid transport"))?;
        let agent = self.shared()?;
        py.detach(move || agent.connect(&address)).map(drop).map_err(to_python)
    }

    fn register(&self, span: Span, gpu: Option<usize>, owner: Py<PyAny>) -> PyResult<Memory> {
        let (agent, owner) = (self.shared()?, Arc::new(owner));
        Ok(Memory(Unforked::new(match gpu {
            Some(ordinal) => agent.register(owned_region(ordinal, span, &owner)?),
            None => agent.register(span.region(&owner)),
        })))
    }

    /// Each block is memory, an offset and a length in it, and the peer's bytes.
    fn transfer(
        &self,
        py: Python<'_>,
        number: u64,
        writes: bool,
        blocks: Vec<Block>,
        notification: &[u8],
    ) -> PyResult<()> {
        let view = |(memory, offset, len, remote): &Block| {
            Ok((memory.get().with(|it| it.view(*offset..offset + len))?, remote.get().0))
        };
        let blocks = blocks.iter().map(view).collect::<PyResult<Vec<_>>>()?;
        self.begin(py, number, |agent| {
            if writes { agent.write(&blocks, notification) } else { agent.read(&blocks, notification) }
        })
    }

    fn notify(&self, py: Python<'_>, number: u64, peer: &str, payload: &[u8]) -> PyResult<()> {
        let peer = u64::from_str_radix(peer, 16)
            .map_err(|_| PyValueError::new_err(format!("peer {peer:?} is not connected")))?;
        self.begin(py, number, |agent| agent.notify(PeerId(peer), payload))
    }

    /// Waits for batches to end. It returns none once the agent is closed.
    fn ended(&self, py: Python<'_>) -> Vec<Ended> {
        py.detach(|| {
            let ended = lock(&self.ended);
            ended.recv().into_iter().chain(ended.try_iter()).collect()
        })
    }

    fn notifications(&self, py: Python<'_>, seconds: f64) -> PyResult<Vec<(String, Vec<u8>)>> {
        let (agent, timeout) = (self.shared()?, Duration::try_from_secs_f64(seconds).unwrap_or_default());
        Ok(py
            .detach(move || agent.notifications(timeout))
            .into_iter()
            .map(|it| (it.peer.to_string(), it.payload))
            .collect())
    }

    fn counters(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        let agent = self.shared()?;
        Ok(py.detach(move || counters(agent.endpoint())))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.agent.take()));
    }
}

type Block = (Py<Memory>, usize, usize, Py<Descriptor>);

#[pyclass(frozen, module = "braid._native")]
pub struct Memory(Unforked<braid_remote::Memory>);

impl Memory {
    fn with<T>(&self, work: impl FnOnce(&braid_remote::Memory) -> braid_remote::Result<T>) -> PyResult<T> {
        self.0
            .with(|it| work(it))
            .map_err(|_| raise("the memory is no longer registered; register the tensor again"))?
            .map_err(to_python)
    }
}

#[pymethods]
impl Memory {
    fn grant(&self) -> PyResult<Descriptor> {
        self.with(|it| it.grant(0..it.size(), Access::ReadWrite)).map(Descriptor)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.take()));
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Descriptor(braid_remote::Descriptor);

#[pymethods]
impl Descriptor {
    #[new]
    fn new(bytes: &[u8]) -> PyResult<Self> {
        braid_remote::Descriptor::from_bytes(bytes).map(Self).map_err(to_python)
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn peer(&self) -> String {
        self.0.peer().to_string()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn slice(&self, offset: usize, len: usize) -> PyResult<Self> {
        self.0.slice(offset..offset.saturating_add(len)).map(Self).map_err(to_python)
    }
}
