//! Seeing inside an endpoint: its flight recorder, its metrics, and the socket that `braid top` asks.
//!
//! One thread for each endpoint does all of it, so that nothing here can hold up the engine or a caller for long. It reads
//! the endpoint through [`Source`], and changes nothing there. What is stable is the JSON, the metrics and the commands.

mod exit;
mod history;
mod journal;
mod local;
mod metrics;
pub mod rates;
pub mod record;
mod recorder;
mod redact;
mod sampler;
mod server;
pub mod stats;
pub mod status;
mod store;
mod trace;
mod tuning;
mod watcher;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use braid_counters::Stats;
use braid_link::LinkKind;
use braid_proto::Address;

pub use self::local::{AskError, Reply, Survey};
pub use self::metrics::serve_metrics;
pub use self::recorder::{GroupLog, Recorder, Ticket};
use self::sampler::Sampler;
use self::server::Server;
use self::stats::PeerStats;
pub use self::store::{check_private, default_record_dir, save};
pub use self::trace::{write_record, write_trace};
use self::watcher::Watcher;

/// The endpoint that is observed.
pub trait Source: Send + Sync {
    fn address(&self) -> Address;
    fn link(&self) -> LinkKind;
    fn interface(&self) -> &str;
    fn stats(&self) -> Stats;
    fn peers(&self) -> Vec<PeerStats>;
}

/// Binds the first free port from `first` on.
pub fn listen_for_scrapes(first: SocketAddr) -> Result<TcpListener, String> {
    metrics::bind_from(first).map_err(|cause| {
        format!(
            "cannot serve metrics on {first} or the {} ports after it: {cause}; set BRAID_METRICS to an address of \
             this host and a free port",
            metrics::PORTS - 1
        )
    })
}

/// Writes the last record and stops its thread when dropped.
pub struct Observer {
    recorder: Recorder,
    thread: Option<JoinHandle<()>>,
}

impl Observer {
    pub fn start(source: Arc<dyn Source>, http: Option<TcpListener>, record_dir: Option<&Path>) -> io::Result<Self> {
        let metrics = http.as_ref().map(TcpListener::local_addr).transpose()?;
        metrics.inspect(|address| tracing::info!("metrics at http://{address}/metrics"));
        let local = local::bind().inspect_err(|cause| tracing::warn!("`braid top` cannot see this process: {cause}"));
        let server = Server::new(local.ok(), http)?;
        let recorder = Recorder::new(server.sender.clone());
        // The process may change its directory before it fails.
        let directory = record_dir.map(std::path::absolute).transpose()?;
        let watcher = Watcher::new(server, Sampler::new(recorder.0.clone(), source, metrics), directory);
        let thread = thread::Builder::new().name("braid-observe".into()).spawn(|| watcher.run())?;
        exit::finish_at_exit(&recorder.0);
        Ok(Self { recorder, thread: Some(thread) })
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        // A thread that is stuck on the disk is left behind.
        if let Some(thread) = self.thread.take().filter(|_| self.recorder.0.finish()) {
            let _ = thread.join();
        }
    }
}
