//! What the subcommands do alike with this process's output, limits and signals.

use std::ffi::c_int;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Writes to standard output. A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn raise_limit_on_open_files() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("cannot raise the limit on open files")
}

/// A flag that any of `signals` sets, in place of ending the process.
pub fn flag_set_by(signals: &[c_int]) -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for &signal in signals {
        signal_hook::flag::register(signal, flag.clone())?;
    }
    Ok(flag)
}

pub fn print_error(message: &str) {
    let line = format!("error: {}\n", message.split_whitespace().collect::<Vec<_>>().join(" "));
    // One write, so that ranks that share a terminal do not interleave. With stderr closed, the exit code must do.
    let _ = io::stderr().write_all(line.as_bytes());
}
