//! The process's log.

use std::io;

use pyo3::prelude::*;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::raise;

/// To stderr and not through `logging`, for which the engine's thread would need the GIL.
pub fn start_logging() -> PyResult<()> {
    let asked = std::env::var("BRAID_LOG").ok().filter(|text| !text.is_empty()).unwrap_or("info".into());
    let filter: Targets = asked.parse().map_err(|_| raise("bad BRAID_LOG; expected a level, such as warn or debug"))?;
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_ansi(false);
    // It fails only when an earlier call has started the log.
    let _ = tracing_subscriber::registry().with(filter).with(log.log_internal_errors(false)).try_init();
    Ok(())
}
