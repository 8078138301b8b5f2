//! The thread that samples an endpoint, answers its clients and writes its records.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::record::Reason;
use crate::sampler::Sampler;
use crate::server::{Query, Server};
use crate::tuning::watcher::{BUSY_FOR, BUSY_SAMPLING, BUSY_TICK, IDLE_SAMPLING, LATE, REWRITE_SPACING, STALL};
use crate::{metrics, store};

pub(crate) struct Watcher {
    server: Server,
    sampler: Sampler,
    directory: PathBuf,
    /// The user named the directory, and so wants more records than those of failures.
    is_asked_for: bool,
    file: Option<PathBuf>,
    /// When the record of a failure was last written.
    failed_at: Option<Instant>,
    /// The operation whose stall was last written down.
    stalled: Option<u64>,
}

impl Watcher {
    pub fn new(server: Server, sampler: Sampler, directory: Option<PathBuf>) -> Self {
        let (is_asked_for, directory) = (directory.is_some(), directory.unwrap_or_else(store::default_record_dir));
        Self { server, sampler, directory, is_asked_for, file: None, failed_at: None, stalled: None }
    }

    pub fn run(mut self) {
        self.watch();
        let shared = self.sampler.shared.clone();
        // The sockets are closed before anybody hears that the thread has ended.
        drop(self);
        shared.answer(u64::MAX);
    }

    fn watch(&mut self) {
        let mut busy_at = Instant::now();
        let mut next_sample = busy_at + BUSY_SAMPLING;
        loop {
            let asleep_at = Instant::now();
            let until_sample = next_sample.saturating_duration_since(asleep_at);
            let is_busy = asleep_at < busy_at + BUSY_FOR + self.sampler.sample_spacing();
            let limit = if is_busy { until_sample.min(BUSY_TICK) } else { until_sample };
            let queries = self.server.wait(limit);
            let late = asleep_at.elapsed().saturating_sub(limit);
            if late > LATE {
                self.sampler.paused += late;
            }
            if !self.read_inbox() {
                return;
            }
            for (query, reply) in queries {
                // A client that has gone needs no answer.
                let _ = reply.send(answer(&mut self.sampler, &query));
            }
            if Instant::now() >= next_sample {
                let worked = self.sampler.sample();
                let now = Instant::now();
                busy_at = if worked { now } else { busy_at };
                let interval = if worked || is_busy { BUSY_SAMPLING } else { IDLE_SAMPLING };
                next_sample = now + interval.max(self.sampler.sample_spacing());
                self.save_stall();
            }
        }
    }

    /// Returns whether to go on.
    fn read_inbox(&mut self) -> bool {
        let shared = self.sampler.shared.clone();
        let mut inbox = shared.inbox();
        let (calls, is_called, finishing) = (inbox.calls, inbox.calls > inbox.answered, inbox.finishing);
        let may_save = is_called || self.failed_at.is_none_or(|at| at.elapsed() > REWRITE_SPACING);
        let failed = may_save && std::mem::take(&mut inbox.unsaved_failure);
        drop(inbox);
        if failed {
            self.save(Reason::Failure);
        } else if finishing && self.is_asked_for && self.failed_at.is_none() {
            self.save(Reason::Exit);
        }
        if is_called && !finishing {
            shared.answer(calls);
        }
        !finishing
    }

    fn save_stall(&mut self) {
        if !self.is_asked_for || self.failed_at.is_some() {
            return;
        }
        let running = self.sampler.shared.journal().summary(self.sampler.shared.now_ns()).running;
        let stalled = running.filter(|running| Duration::from_micros(running.for_us) >= STALL);
        let stalled = stalled.map(|running| running.number);
        match (std::mem::replace(&mut self.stalled, stalled) == stalled, stalled) {
            (true, _) => {}
            (false, Some(_)) => self.save(Reason::Stall),
            // Left there, it would blame a stall that is over if the process were killed later.
            (false, None) => _ = self.file.take().map(std::fs::remove_file),
        }
    }

    fn save(&mut self, reason: Reason) {
        let record = self.sampler.record(reason);
        let directory = &self.directory;
        let ready = if self.is_asked_for { Ok(()) } else { store::make_private(directory) };
        let saved = ready.and_then(|()| store::save(&record, directory));
        self.file = saved.as_ref().ok().cloned();
        if reason == Reason::Failure && self.failed_at.replace(Instant::now()).is_some() {
            return;
        }
        match saved {
            Ok(path) if reason == Reason::Failure => {
                tracing::warn!("flight record in {}; `braid diagnose` reads all ranks' records", path.display());
            }
            Ok(path) => tracing::info!("flight record in {}", path.display()),
            Err(cause) => tracing::warn!(
                "cannot write a flight record in {}: {cause}; set BRAID_RECORD_DIR to a writable directory",
                directory.display()
            ),
        }
    }
}

fn answer(sampler: &mut Sampler, query: &Query) -> String {
    let Query::Local(line) = query else { return metrics::render(&[sampler.status()], None) };
    let json = match line.split_once(' ').unwrap_or((line, "")) {
        ("paths", peer) => serde_json::to_string(&sampler.status_with_paths(peer)),
        ("record", _) => serde_json::to_string(&sampler.record(Reason::Request)),
        // Whatever a later release asks, this tells it the version.
        _ => serde_json::to_string(&sampler.status()),
    };
    json.unwrap_or_default()
}
