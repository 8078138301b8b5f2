//! Hands objects to a Python thread, from threads that must not wait for the GIL.

use std::sync::mpsc::{self, Receiver, Sender};

use pyo3::prelude::*;

use crate::unforked::Unforked;

#[pyclass(frozen, module = "braid._native")]
pub struct Queue {
    pub sender: Unforked<Sender<Py<PyAny>>>,
    receiver: Unforked<Receiver<Py<PyAny>>>,
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender: Unforked::new(sender), receiver: Unforked::new(receiver) }
    }

    pub fn put(&self, item: Py<PyAny>) -> PyResult<()> {
        self.sender.with(|sender| drop(sender.send(item)))
    }

    /// For one thread only.
    fn get(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        py.detach(|| self.receiver.with(|receiver| receiver.recv().ok()))
    }
}
