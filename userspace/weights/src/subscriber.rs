//! Waiting for a version, and writing it only once all of it has come and been checked.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use braid::{Address, Channel, Config, Endpoint, GroupLog, Rank};
use braid_codec::Codec;
use braid_fork::lock;

use crate::fetch::{Asker, Need};
use crate::relay::{Answer, Relay};
use crate::tracker::{Call, Line, no_news};
use crate::wire::{self, CHANNEL, Hash, MISSING, Manifest, PIECE, Request, Step, WHOLE};
use crate::{Error, Patience, Result};

/// How long what an update fetched is kept after it, for subscribers that are behind.
const SHELF_LIFE: Duration = Duration::from_secs(5);

/// The replies of the last update, which others may ask for.
#[derive(Default)]
pub(crate) struct Shelf {
    replies: HashMap<Step, Arc<[u8]>>,
    /// The hashes of the pieces that are on their way.
    pub coming: HashSet<Hash>,
    ended: Option<Instant>,
}

impl Shelf {
    pub fn put(&mut self, (has, wants): Step, reply: Arc<[u8]>) {
        self.coming.remove(&wants);
        self.replies.insert((if reply[0] == WHOLE { 0 } else { has }, wants), reply);
    }
}

impl Answer for Arc<Mutex<Shelf>> {
    fn answer(&mut self, _: Address, request: &Request) -> Option<Vec<u8>> {
        let (shelf, wants) = (lock(self), request.wants.get());
        let reply = [request.has.get(), 0].iter().find_map(|&has| shelf.replies.get(&(has, wants)));
        reply.map(|reply| reply.to_vec()).or_else(|| (!shelf.coming.contains(&wants)).then(|| vec![MISSING]))
    }

    fn tidy(&mut self, _: &[Address]) {
        let mut shelf = lock(self);
        if shelf.ended.is_some_and(|ended| ended.elapsed() > SHELF_LIFE) {
            *shelf = Shelf::default();
        }
    }
}

pub(crate) struct Source {
    pub channel: Channel,
    pub version: Hash,
    manifest: Manifest,
}

/// A version that the publisher has.
pub struct Offer {
    pub step: i64,
    number: u64,
    sources: Vec<Source>,
}

impl Offer {
    /// What each part was published with.
    pub fn descriptions(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|source| source.manifest.description.as_str())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.sources.iter().for_each(crate::fetch::say_done);
    }
}

/// An update holds what it has fetched, which is at most the version compressed, until a few seconds after its end.
pub struct Subscriber {
    asker: Asker,
    line: Line,
    log: GroupLog,
    /// The number of the last offer that was taken.
    taken: Option<u64>,
}

impl Subscriber {
    /// `tracker` is the publisher's `HOST:PORT`. It need not have started yet.
    pub fn open(tracker: &str, config: &Config) -> Result<Self> {
        let (line, shelf) = (Line::new(tracker, config)?, Arc::<Mutex<Shelf>>::default());
        let relay = Relay::start(config, line.address.ip(), shelf.clone())?;
        Ok(Self {
            log: relay.endpoint.recorder().group(CHANNEL, &[Rank(0)]),
            asker: Asker::new(relay, shelf),
            line,
            taken: None,
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.asker.relay.endpoint
    }

    /// Waits for the newest version, unless that is the one that was taken last.
    pub fn wait(&mut self, patience: Patience) -> Result<Offer> {
        let (number, parts) = loop {
            match self.line.call(&Call::Wait(self.taken), patience)? {
                Some(release) => break release,
                None => patience.check(|| no_news(self.line.address))?,
            }
        };
        let foreign = || Error::Refused("the publisher runs another release of braid".into());
        let mut offer = Offer { step: parts.first().ok_or_else(foreign)?.step, number, sources: Vec::new() };
        for part in &parts {
            let (address, version) = part.address.parse().ok().zip(part.version.parse().ok()).ok_or_else(foreign)?;
            let channel = self.asker.relay.connect(&address, &format!("the publisher's rank {}", part.index))?;
            offer.sources.push(Source { channel, version, manifest: Manifest::default() });
        }
        let manifests =
            self.asker.manifests(offer.sources.iter().zip(parts.iter().map(|part| part.manifest_len)), patience)?;
        offer.sources.iter_mut().zip(manifests).for_each(|(source, manifest)| source.manifest = manifest);
        Ok(offer)
    }

    /// Makes `tensors` the offered version, or after an error leaves them as they were. They are those of all the parts in
    /// order, as indices into `memory`: tied weights name the same memory twice.
    pub fn take(
        &mut self,
        offer: &Offer,
        tensors: &[usize],
        memory: &mut [&mut [u8]],
        patience: Patience,
    ) -> Result<()> {
        let ticket = self.log.begin("update", memory.iter().map(|bytes| bytes.len() as u64).sum());
        *lock(&self.asker.shelf) = Shelf::default();
        let outcome = needs(offer, tensors, memory)
            .and_then(|mut needs| self.asker.fetch(&offer.sources, &mut needs, patience).map(|()| needs));
        let mut shelf = lock(&self.asker.shelf);
        (shelf.coming, shelf.ended) = (HashSet::new(), Some(Instant::now()));
        drop(shelf);
        self.asker.relay.on_more();
        // Failures here are the program's to handle, and no fault of the job's to record.
        self.log.end(ticket);
        let mut codec = Codec::default();
        for Need { bytes, reply, .. } in outcome? {
            reply
                .iter()
                .for_each(|reply| wire::apply(&mut codec, reply, bytes).expect("it was applied to a copy before"));
        }
        self.taken = Some(offer.number);
        Ok(())
    }
}

fn needs<'a>(offer: &Offer, tensors: &[usize], memory: &'a mut [&mut [u8]]) -> Result<Vec<Need<'a>>> {
    let unlike = || Error::Invalid("the tensors do not have the lengths of those that were published".into());
    let mut entries = offer.sources.iter().enumerate().flat_map(|(source, it)| {
        it.manifest.entries.iter().enumerate().map(move |(index, entry)| (source, index, entry))
    });
    let mut pieces: Vec<Vec<_>> = memory
        .iter_mut()
        .map(|bytes| bytes.chunks_mut(PIECE).map(|piece| (piece.len(), Some(piece), 0)).collect())
        .collect();
    let mut needs = Vec::new();
    for (place, &tensor) in tensors.iter().enumerate() {
        for (len, bytes, wanted) in pieces.get_mut(tensor).ok_or_else(unlike)? {
            let (source, index, entry) =
                entries.next().filter(|(.., entry)| entry.len.get() as usize == *len).ok_or_else(unlike)?;
            if let Some(bytes) = bytes.take() {
                *wanted = entry.hash.get();
                needs.push(Need { source, index, step: (0, *wanted), bytes, reply: None });
            } else if *wanted != entry.hash.get() {
                return Err(Error::Invalid(format!(
                    "tensor {place} shares its memory with an earlier one here, but differs from it at the publisher"
                )));
            }
        }
    }
    entries.next().map_or(Ok(needs), |_| Err(unlike()))
}
