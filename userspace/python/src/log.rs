//! The process's log.

use std::io;

use pyo3::prelude::*;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::raise;

/// To stderr and not through `logging`, for which the engine's thread would need the GIL.
pub fn start_logging() -> PyResult<()> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).with_env_var("BRAID_LOG");
    let filter = filter.from_env().map_err(|_| raise("bad BRAID_LOG; expected a level, such as warn or debug"))?;
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_ansi(false);
    // It fails only when an earlier call has started the log.
    let _ = log.log_internal_errors(false).try_init();
    Ok(())
}
