//! A send or a receive in progress.

use braid_collective::Request;
use pyo3::prelude::*;

use crate::interrupt::seconds;
use crate::unforked::Unforked;
use crate::{interrupt, raise};

#[pyclass(frozen, module = "braid._native")]
pub struct Message(Unforked<Request>);

impl From<Request> for Message {
    fn from(request: Request) -> Self {
        Self(Unforked::new(request))
    }
}

impl Message {
    pub fn take(&self) -> PyResult<Request> {
        self.0.take().ok_or_else(|| raise("this message belongs to the process that posted it"))
    }
}

#[pymethods]
impl Message {
    /// False once `wait` has begun.
    fn is_done(&self) -> bool {
        self.0.with(|request| request.is_done()).unwrap_or(false)
    }

    /// Lets it run on, with nothing here to keep the endpoint open.
    fn abandon(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.take()));
    }

    /// Only once. Returns the peer's rank in the group.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<usize> {
        let request = self.take()?;
        interrupt::released(py, || request.wait(seconds(timeout)).map(|delivery| delivery.peer.0).map_err(raise))
    }
}
