//! Seeing inside an endpoint: its flight recorder, its metrics, and the socket that `braid top` asks.
//!
//! One thread for each endpoint does all of it, so that nothing here can hold up the engine or a caller for long.
//! The module is public for braid's own crates; what is stable is the JSON, the metrics and the commands.

mod exit;
mod history;
mod journal;
mod local;
mod metrics;
pub mod record;
mod recorder;
mod server;
pub mod status;
mod store;
mod subject;
mod text;
mod trace;
mod watcher;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use mio::net::TcpListener;

pub use local::{AskError, Reply, Survey};
pub use metrics::serve_metrics;
pub use recorder::{GroupLog, Recorder, Ticket};
pub use store::{check_private, default_record_dir, save};
pub use text::printable;
pub use trace::write_trace;

use self::server::Server;
use self::subject::Subject;
use self::watcher::Watcher;
use crate::engine::Crew;
use crate::{Config, Error, Result};

pub(crate) struct Observer {
    recorder: Recorder,
    thread: Option<JoinHandle<()>>,
}

impl Observer {
    pub fn start(config: &Config, crew: Arc<Crew>) -> Result<Self> {
        let http = config.metrics.map(listen_for_scrapes).transpose()?;
        Self::spawn(config, crew, http).map_err(|cause| {
            Error::Engine(format!("cannot start the flight recorder: {cause}; check `ulimit -n` and `ulimit -u`"))
        })
    }

    fn spawn(config: &Config, crew: Arc<Crew>, http: Option<TcpListener>) -> io::Result<Self> {
        let metrics = http.as_ref().map(TcpListener::local_addr).transpose()?;
        metrics.inspect(|address| tracing::info!("metrics at http://{address}/metrics"));
        let local = local::bind().inspect_err(|cause| tracing::warn!("`braid top` cannot see this process: {cause}"));
        let server = Server::new(local.ok(), http)?;
        let recorder = Recorder::new(server.waker()?);
        // The process may change its directory before it fails.
        let directory = config.record_dir.as_ref().map(std::path::absolute).transpose()?;
        let watcher = Watcher::new(server, Subject::new(recorder.0.clone(), crew, metrics), directory);
        let thread = thread::Builder::new().name("braid-observe".into()).spawn(|| watcher.run())?;
        exit::finish_at_exit(&recorder.0);
        Ok(Self { recorder, thread: Some(thread) })
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }
}

fn listen_for_scrapes(first: SocketAddr) -> Result<TcpListener> {
    metrics::bind_from(first).map_err(|cause| {
        Error::Refused(format!(
            "cannot serve metrics on {first} or the {} ports after it: {cause}; set BRAID_METRICS to an address of \
             this host and a free port",
            metrics::PORTS - 1
        ))
    })
}

impl Drop for Observer {
    fn drop(&mut self) {
        // A thread that is stuck on the disk is left behind.
        if let Some(thread) = self.thread.take().filter(|_| self.recorder.0.finish()) {
            let _ = thread.join();
        }
    }
}
