//! One of the process's endpoints.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid::{Address, Config, Group, Rank};
use pyo3::prelude::*;

use crate::log::start_logging;
use crate::raise;
use crate::unforked::Unforked;

/// Many ticks, even on a busy host.
const LETTING_GO: Duration = Duration::from_secs(2);

pub fn counters(endpoint: &braid::Endpoint) -> HashMap<&'static str, u64> {
    let stats = endpoint.stats();
    braid_counters::COUNTERS.iter().map(|counter| (counter.name, (counter.get)(&stats))).collect()
}

#[pyclass(frozen, module = "braid._native")]
pub struct Endpoint {
    shared: Unforked<Arc<braid::Endpoint>>,
    #[pyo3(get)]
    address: String,
    /// The part of the address that may be shown.
    #[pyo3(get)]
    ip: String,
    #[pyo3(get)]
    link: String,
    #[pyo3(get)]
    interface: String,
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        py: Python<'_>,
        rank: usize,
        world: usize,
        route_to: Option<&str>,
        patterns: Option<String>,
        gpu_address: Option<String>,
    ) -> PyResult<Self> {
        start_logging()?;
        let mut config = Config::from_env().map_err(raise)?;
        config.route_to = route_to.map(str::parse::<IpAddr>).transpose()?;
        config.ifname_patterns = patterns;
        config.gpu_address = gpu_address.or(config.gpu_address);
        let endpoint = py.detach(|| braid::Endpoint::listen(&config)).map_err(raise)?;
        endpoint.recorder().joining(Rank(rank), world);
        endpoint.recorder().continue_run();
        Ok(Self {
            address: endpoint.address().to_string(),
            ip: endpoint.address().socket_addr().ip().to_string(),
            link: endpoint.link().to_string(),
            interface: endpoint.interface().into(),
            shared: Unforked::new(Arc::new(endpoint)),
        })
    }

    fn counters(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        let endpoint = self.shared()?;
        Ok(py.detach(move || counters(&endpoint)))
    }

    /// Writes the flight record of a group that did not form.
    fn never_joined(&self, py: Python<'_>, ranks: Vec<usize>, cause: &str) -> PyResult<()> {
        let endpoint = self.shared()?;
        let ranks: Vec<_> = ranks.into_iter().map(Rank).collect();
        py.detach(move || endpoint.recorder().never_joined(&ranks, cause));
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| {
            // The thread that watches a receive from any rank lets go a tick after its group. The endpoint must close
            // here and not there, so that its ports and queue are free when this returns.
            let (endpoint, deadline) = (self.shared.take(), Instant::now() + LETTING_GO);
            while endpoint.as_ref().is_some_and(|shared| Arc::strong_count(shared) > 1) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

impl Endpoint {
    fn shared(&self) -> PyResult<Arc<braid::Endpoint>> {
        self.shared.with(|endpoint| endpoint.clone())
    }

    /// `members` are ranks in the whole job, with their addresses.
    pub fn group(&self, members: &[(usize, String)], succeeds: bool) -> PyResult<Group> {
        let parse = |(rank, text): &(usize, String)| match text.parse::<Address>() {
            Ok(address) => Ok((Rank(*rank), address)),
            Err(cause) => Err(raise(format!("rank {rank} gave a bad address: {cause}"))),
        };
        let (endpoint, members) = (self.shared()?, members.iter().map(parse).collect::<PyResult<Vec<_>>>()?);
        let group = Group::over(endpoint, &members).map_err(raise)?;
        if succeeds {
            group.endpoint().recorder().rejoined(members[group.rank().0].0, &members);
        }
        Ok(group)
    }
}
