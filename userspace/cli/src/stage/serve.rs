//! `braid stage --serve`: answer data loaders until SIGINT or SIGTERM.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use braid::Config;
use braid_stage::{Server, ServerStats};
use indicatif::HumanBytes;
use serde_json::json;

/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(100);

pub fn run(directory: &Path, address: &str, config: &Config, as_json: bool) -> Result<()> {
    let is_signalled = crate::process::flag_set_by(&[libc::SIGINT, libc::SIGTERM]).context("cannot handle signals")?;
    let say = |json: serde_json::Value, text: String| {
        writeln!(io::stdout(), "{}", if as_json { json.to_string() } else { text }).context("cannot write to stdout")
    };
    let mut server = Server::start(directory, address, config)?;
    let address = server.address();
    if config.open {
        tracing::warn!("BRAID_OPEN is set, so whoever reaches {address} can read these files");
    }
    say(json!({ "address": address }), format!("Serving {directory:?} at {address}."))?;
    while server.is_running() && !is_signalled.load(Ordering::Relaxed) {
        std::thread::sleep(TICK);
    }
    server.stop()?;
    let ServerStats { requests, bytes_sent, .. } = server.stats();
    let text = format!("Answered {requests} requests with {}.", HumanBytes(bytes_sent));
    say(json!({ "requests": requests, "bytes_sent": bytes_sent }), text)
}
