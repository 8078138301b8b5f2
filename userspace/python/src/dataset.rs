//! A data set's client and server. The package opens a new client in each process.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use braid::Config;
use braid_stage::{Error, Interrupt, config_beside};
use pyo3::exceptions::{PyFileNotFoundError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::interrupt::{is_interrupted, released};
use crate::log::start_logging;
use crate::unforked::Unforked;

fn to_python(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::Invalid(_) => PyValueError::new_err(text),
        Error::NotServed(_) => PyFileNotFoundError::new_err((libc::ENOENT, text)),
        // A missing cache directory must not pass for a missing sample.
        Error::File { cause, .. } if cause.raw_os_error().is_some_and(|number| number != libc::ENOENT) => {
            PyOSError::new_err((cause.raw_os_error(), text))
        }
        _ => PyOSError::new_err(text),
    }
}

/// The training job's settings, for an endpoint that opens beside it.
pub(crate) fn job_config() -> PyResult<Config> {
    start_logging()?;
    Config::from_env().map_err(|error| PyValueError::new_err(error.to_string()))
}

fn config() -> PyResult<Config> {
    job_config().map(|job| config_beside(&job))
}

#[pyclass(frozen, module = "braid._native")]
pub struct Dataset(Unforked<Arc<braid_stage::Dataset>>);

#[pymethods]
impl Dataset {
    #[new]
    fn new(py: Python<'_>, address: &str, cache: PathBuf, max_bytes: u64, opened_ns: u64) -> PyResult<Self> {
        let (opened, config) = (UNIX_EPOCH + Duration::from_nanos(opened_ns), config()?);
        let dataset = py.detach(|| braid_stage::Dataset::open(address, &cache, max_bytes, opened, config));
        Ok(Self(Unforked::new(Arc::new(dataset.map_err(to_python)?))))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<OsString>> {
        Ok(self.call(py, |dataset, interrupt| dataset.names(interrupt))?.into_iter().map(Into::into).collect())
    }

    fn size(&self, py: Python<'_>, name: PathBuf) -> PyResult<u64> {
        self.call(py, |dataset, interrupt| dataset.size(&name, interrupt))
    }

    fn file(&self, py: Python<'_>, name: PathBuf) -> PyResult<LocalFile> {
        self.call(py, |dataset, interrupt| dataset.file(&name, interrupt)).map(LocalFile)
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        name: PathBuf,
        offset: u64,
        length: Option<u64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let left = self.size(py, name.clone())?.saturating_sub(offset);
        PyBytes::new_with(py, length.map_or(left, |length| length.min(left)) as usize, |buffer| {
            self.call(py, |dataset, interrupt| dataset.read(&name, offset, buffer, interrupt).map(drop))
        })
    }

    fn prefetch(&self, py: Python<'_>, wishes: Vec<(PathBuf, Option<(u64, u64)>)>) -> PyResult<()> {
        self.call(py, |dataset, _| dataset.prefetch(wishes))
    }

    /// The bytes that are cached, and those that were fetched.
    fn stats(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        self.call(py, |dataset, interrupt| dataset.stats(interrupt)).map(|it| (it.cached_bytes, it.fetched_bytes))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.take()));
    }
}

impl Dataset {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&braid_stage::Dataset, Interrupt) -> braid_stage::Result<T> + Send,
    ) -> PyResult<T> {
        let dataset = self.0.with(|dataset| dataset.clone())?;
        released(py, move || call(&dataset, &is_interrupted).map_err(to_python))
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct LocalFile(braid_stage::LocalFile);

#[pymethods]
impl LocalFile {
    #[getter]
    fn path(&self) -> OsString {
        self.0.path().into()
    }
}

#[pyclass(frozen, module = "braid._native")]
pub struct Server {
    server: Unforked<braid_stage::Server>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, directory: PathBuf, address: &str) -> PyResult<Self> {
        let config = config()?;
        let server = py.detach(|| braid_stage::Server::start(&directory, address, &config)).map_err(to_python)?;
        Ok(Self { address: server.address().to_string(), server: Unforked::new(server) })
    }

    /// The requests that it has had, and the bytes of its replies.
    fn stats(&self) -> PyResult<(u64, u64)> {
        let stats = self.server.with(|server| server.stats());
        let stats = stats.map_err(|_| PyValueError::new_err("the server is closed, or belongs to a parent process"))?;
        Ok((stats.requests, stats.bytes_sent))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.server.take().map_or(Ok(()), |mut server| server.stop())).map_err(to_python)
    }
}
