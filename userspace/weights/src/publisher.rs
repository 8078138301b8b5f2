//! One rank's part of each version.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use braid::{Address, Config, Endpoint, GroupLog, Rank};
use braid_fork::lock;

use crate::relay::{Answer, Relay};
use crate::store::Store;
use crate::tracker::{Call, Line, PARTS_MAX, Part};
use crate::wire::{ANYWHERE, CHANNEL, DONE, MANIFEST, MANIFEST_MAX, Request};
use crate::{Error, Patience, Result};

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub bytes: &'a [u8],
    pub element_size: usize,
}

/// It keeps a copy of the newest version, and deltas of up to half that. While slow subscribers are in the middle of older
/// versions, it keeps up to two of those as well.
pub struct Publisher {
    relay: Relay,
    store: Arc<Mutex<Store>>,
    line: Line,
    log: GroupLog,
    /// The last step, and how often in a row it was published.
    last: Option<(i64, u64)>,
}

impl Publisher {
    /// `tracker` is the `HOST:PORT` of a [`Tracker`](crate::Tracker), which need not have started yet.
    pub fn open(tracker: &str, config: &Config) -> Result<Self> {
        let (line, store) = (Line::new(tracker, config)?, Arc::<Mutex<Store>>::default());
        let relay = Relay::start(config, line.address.ip(), store.clone())?;
        Ok(Self { log: relay.endpoint.recorder().group(CHANNEL, &[Rank(0)]), relay, store, line, last: None })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.relay.endpoint
    }

    /// Copies what has changed, and returns without waiting for any subscriber. This is part `index` of `count`, and the
    /// version is offered once each of those has been published with the same `step`.
    pub fn publish(
        &mut self,
        tensors: &[Tensor],
        description: &str,
        step: i64,
        (index, count): (usize, usize),
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<()> {
        if index >= count || count > PARTS_MAX || description.len() > MANIFEST_MAX / 2 {
            return Err(Error::Invalid(format!(
                "cannot publish part {index} of {count}: a version has up to 4,096 parts, each described in up to 128 MiB"
            )));
        }
        let ticket = self.log.begin("publish", tensors.iter().map(|tensor| tensor.bytes.len() as u64).sum());
        let (version, manifest_len) = lock(&self.store).publish(tensors, description);
        let (_, repeat) =
            *self.last.insert((step, self.last.filter(|last| last.0 == step).map_or(0, |last| last.1 + 1)));
        let part = Part {
            index,
            count,
            step,
            repeat,
            address: self.endpoint().address().to_string(),
            version: version.to_string(),
            manifest_len,
        };
        let deadline = Instant::now().checked_add(self.endpoint().config().join_timeout);
        let told = self.line.call(&Call::Publish(part), Patience { deadline, is_interrupted });
        told.map(|_| self.log.end(ticket)).inspect_err(|error| self.log.fail(ticket, error))
    }
}

impl Answer for Arc<Mutex<Store>> {
    fn answer(&mut self, from: Address, request: &Request) -> Option<Vec<u8>> {
        let (mut store, version) = (lock(self), request.version.get());
        Some(match request.kind {
            MANIFEST => store.manifest(version, from),
            DONE => {
                store.forget_readers(|reader| *reader == from);
                Vec::new()
            }
            kind => store.piece(version, from, request.piece.get() as usize, request.has.get(), kind == ANYWHERE),
        })
    }

    fn tidy(&mut self, gone: &[Address]) {
        lock(self).forget_readers(|reader| gone.contains(reader));
    }
}
