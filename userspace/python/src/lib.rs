//! `braid._native`: endpoints, collectives on raw memory, one-sided transfers, weights and data sets, for the Python package beside this crate.
//!
//! It knows nothing of tensors or of torch's store, and holds the GIL neither while it waits nor on the engine's thread.
//! It is private to the package, which answers for every address that it passes in.

mod call;
mod communicator;
mod cuda;
mod dataset;
mod endpoint;
mod interrupt;
mod log;
mod memory;
mod message;
mod names;
mod queue;
mod remote;
mod unforked;
mod weights;

use std::fmt::Display;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(braid._native, Error, PyRuntimeError, "The transport or a collective failed.");

fn raise(cause: impl Display) -> PyErr {
    Error::new_err(cause.to_string())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<cuda::Launch>()?;
    module.add_class::<queue::Queue>()?;
    module.add_function(wrap_pyfunction!(communicator::next_moment, module)?)?;
    module.add_class::<message::Message>()?;
    module.add_class::<dataset::Dataset>()?;
    module.add_class::<dataset::LocalFile>()?;
    module.add_class::<dataset::Server>()?;
    module.add("Stale", module.py().get_type::<weights::Stale>())?;
    module.add_class::<weights::Tracker>()?;
    module.add_class::<weights::Publisher>()?;
    module.add_class::<weights::Subscriber>()?;
    module.add_class::<remote::Agent>()?;
    module.add_class::<remote::Memory>()?;
    module.add_class::<remote::Descriptor>()?;
    module.add_function(wrap_pyfunction!(interrupt::watch_for_ctrl_c, module)?)
}
