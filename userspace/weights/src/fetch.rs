//! Asking for what a subscriber lacks: from the publisher, or from other subscribers while those keep up.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use braid::{Address, Channel, Region, Transfer};
use braid_codec::Codec;
use braid_fork::lock;
use zerocopy::{FromZeros, IntoBytes};

use crate::relay::Relay;
use crate::subscriber::{Shelf, Source};
use crate::wire::{
    self, ANYWHERE, DONE, ELSEWHERE, HERE, MANIFEST, MANIFEST_MAX, MISSING, Manifest, REPLY_MAX, REQUESTS, Request,
    Step, WHOLE, hash,
};
use crate::{Error, Patience, Result};

const TICK: Duration = Duration::from_millis(20);
/// The bytes that are asked for at once. More would only delay each piece on its way down a chain of subscribers.
const WINDOW: usize = 2 << 20;
const ASKED_MAX: usize = 64;
/// Another subscriber is given up on, for this update, if in this long it sends nothing, or under an eighth of the publisher's rate.
const TRIAL: Duration = Duration::from_millis(300);
const SLOWEST_SHARE: f64 = 1.0 / 8.0;

/// One piece of the subscriber's memory.
pub(crate) struct Need<'a> {
    pub source: usize,
    pub index: usize,
    pub step: Step,
    pub bytes: &'a mut [u8],
    /// What is known to turn it into the new one.
    pub reply: Option<Arc<[u8]>>,
}

struct Asked {
    need: usize,
    /// `None` for the publisher.
    relay: Option<Address>,
    tag: u32,
    since: Instant,
    transfer: Transfer,
}

/// Another subscriber, and what it has sent since its trial began.
struct Peer {
    channel: Channel,
    since: Instant,
    bytes: usize,
}

pub(crate) struct Asker {
    pub relay: Relay,
    pub shelf: Arc<Mutex<Shelf>>,
    /// A tag whose reply was not waited for is never used again.
    last_tag: u32,
    free_tags: Vec<u32>,
    buffers: Vec<Region>,
}

fn send(channel: &Channel, request: Request) -> Result<()> {
    // The reply tells of any failure.
    drop(channel.send(REQUESTS, Region::copy_of(request.as_bytes())?));
    Ok(())
}

pub(crate) fn say_done(source: &Source) {
    // The publisher forgets a silent reader by itself.
    let _ = send(&source.channel, Request { kind: DONE, ..Request::new_zeroed() });
}

fn stale(why: impl std::fmt::Display) -> Error {
    Error::Stale(format!("the version is no longer to be had: {why}"))
}

impl Asker {
    pub fn new(relay: Relay, shelf: Arc<Mutex<Shelf>>) -> Self {
        Self { relay, shelf, last_tag: REQUESTS, free_tags: Vec::new(), buffers: Vec::new() }
    }

    fn ask(&mut self, channel: &Channel, request: Request, room: Region) -> Result<(u32, Transfer)> {
        let tag = self.free_tags.pop().unwrap_or_else(|| {
            self.last_tag += 1;
            self.last_tag
        });
        self.relay.endpoint.together(|| {
            let reply = channel.recv(tag, room);
            send(channel, Request { tag: tag.into(), ..request }).map(|()| (tag, reply))
        })
    }

    pub fn manifests<'a>(
        &mut self,
        sources: impl Iterator<Item = (&'a Source, usize)>,
        patience: Patience,
    ) -> Result<Vec<Manifest>> {
        let ask = |(source, len): (&Source, usize)| {
            let request = Request { kind: MANIFEST, version: source.version.into(), ..Request::new_zeroed() };
            Ok((source.version, self.ask(&source.channel, request, Region::zeroed(1 + len.min(MANIFEST_MAX))?)?))
        };
        let asked = sources.map(ask).collect::<Result<Vec<_>>>()?;
        let hear = |(version, (tag, transfer)): (_, (u32, Transfer))| {
            while !transfer.wait_for(TICK) {
                patience.check(|| "the publisher's port answers, but no data comes from it; allow UDP to it".into())?;
            }
            let reply = transfer.wait().map_err(stale)?;
            self.free_tags.push(tag);
            let bytes = reply.region[..reply.len].strip_prefix(&[WHOLE]).filter(|bytes| hash(bytes) == version);
            bytes.and_then(Manifest::parse).ok_or_else(|| stale("the publisher has moved on"))
        };
        asked.into_iter().map(hear).collect()
    }

    /// Gives each need that differs its reply. It changes none of their bytes.
    pub fn fetch(&mut self, sources: &[Source], needs: &mut [Need], patience: Patience) -> Result<()> {
        let (asked, peers, avoided, codec, scratch) = Default::default();
        let mut fetch = Fetch {
            asker: self,
            sources,
            needs,
            asked,
            peers,
            avoided,
            codec,
            scratch,
            direct_rate: None,
            reply_len: REPLY_MAX,
            distances: None,
        };
        let (count, mut next) = (fetch.needs.len(), 0);
        while next < count || !fetch.asked.is_empty() {
            patience.check(|| {
                format!("the time ran out with {} of {count} pieces still to come", count - next + fetch.asked.len())
            })?;
            // Hashing takes turns with the network.
            if next < count && fetch.asked.len() < (WINDOW / fetch.reply_len).clamp(1, ASKED_MAX) {
                fetch.begin(next)?;
                next += 1;
            } else {
                fetch
                    .asker
                    .relay
                    .endpoint
                    .wait_until(|| fetch.asked.iter().any(|it| it.transfer.is_done()), Some(Instant::now() + TICK));
            }
            while let Some(at) = fetch.asked.iter().position(|asked| asked.transfer.is_done()) {
                let asked = fetch.asked.remove(at).expect("it was just seen");
                fetch.on_reply(asked)?;
            }
            fetch.judge_peers()?;
        }
        self.buffers.truncate(WINDOW / REPLY_MAX);
        Ok(())
    }
}

struct Fetch<'a, 'n> {
    asker: &'a mut Asker,
    sources: &'a [Source],
    needs: &'a mut [Need<'n>],
    asked: VecDeque<Asked>,
    peers: HashMap<Address, Peer>,
    avoided: HashSet<Address>,
    codec: Codec,
    scratch: Vec<u8>,
    /// In bytes a second, of the quickest reply from the publisher.
    direct_rate: Option<f64>,
    /// Of late.
    reply_len: usize,
    /// The round trip to each peer, and when that was read.
    distances: Option<(Instant, HashMap<Address, Duration>)>,
}

impl Fetch<'_, '_> {
    fn begin(&mut self, at: usize) -> Result<()> {
        let need = &mut self.needs[at];
        need.step.0 = hash(need.bytes);
        if need.step.0 == need.step.1 {
            return Ok(());
        }
        lock(&self.asker.shelf).coming.insert(need.step.1);
        // The first comes from the publisher, to show what the others should manage.
        self.ask(at, if self.direct_rate.is_none() && self.asked.is_empty() { HERE } else { ANYWHERE }, None)
    }

    fn ask(&mut self, at: usize, kind: u8, relay: Option<Address>) -> Result<()> {
        let Need { source, index, step: (has, wants), .. } = self.needs[at];
        let Source { channel, version, .. } = &self.sources[source];
        let request = Request {
            kind,
            tag: 0.into(),
            version: (*version).into(),
            piece: (index as u32).into(),
            has: has.into(),
            wants: wants.into(),
        };
        let room = self.asker.buffers.pop().map_or_else(|| Region::zeroed(REPLY_MAX), Ok)?;
        let (tag, transfer) =
            self.asker.ask(relay.map_or(channel, |relay| &self.peers[&relay].channel), request, room)?;
        self.asked.push_back(Asked { need: at, relay, tag, since: Instant::now(), transfer });
        Ok(())
    }

    fn on_reply(&mut self, Asked { need: at, relay, tag, since, transfer }: Asked) -> Result<()> {
        let message = match (transfer.wait(), relay) {
            (Ok(message), _) => message,
            (Err(_), Some(relay)) => {
                self.avoided.insert(relay);
                return self.ask(at, HERE, None);
            }
            (Err(error), None) => return Err(stale(error)),
        };
        let reply: Arc<[u8]> = message.region[..message.len].into();
        self.asker.free_tags.push(tag);
        self.asker.buffers.push(message.region);
        match (reply.split_first(), relay) {
            (Some((&ELSEWHERE, addresses)), None) => {
                let relay = self.nearest(&String::from_utf8_lossy(addresses));
                return self.ask(at, HERE, relay);
            }
            (Some((&MISSING, _)), None) => return Err(stale("the publisher has moved on")),
            _ => {}
        }
        let need = &mut self.needs[at];
        self.scratch.clear();
        self.scratch.extend_from_slice(need.bytes);
        if wire::apply(&mut self.codec, &reply, &mut self.scratch).is_err() || hash(&self.scratch) != need.step.1 {
            return relay.map_or_else(
                || Err(stale("a piece does not have its hash; did a tensor change during publish or update?")),
                |_| self.ask(at, HERE, None),
            );
        }
        match relay.and_then(|relay| self.peers.get_mut(&relay)) {
            Some(peer) => peer.bytes += reply.len(),
            None => {
                self.direct_rate =
                    Some(self.direct_rate.unwrap_or(0.0).max(reply.len() as f64 / since.elapsed().as_secs_f64()))
            }
        }
        self.reply_len = reply.len().max(self.reply_len / 4).max(1);
        lock(&self.asker.shelf).put(need.step, reply.clone());
        need.reply = Some(reply);
        self.asker.relay.on_more();
        Ok(())
    }

    /// A busy uplink shows in the round trip, so this tends to be one in the same rack. One that is new is tried first.
    fn nearest(&mut self, addresses: &str) -> Option<Address> {
        self.distances.take_if(|(read, _)| read.elapsed() > 2 * TICK);
        let read = || {
            (Instant::now(), self.asker.relay.endpoint.peers().iter().map(|peer| (peer.address, peer.rtt)).collect())
        };
        let (_, distances) = self.distances.get_or_insert_with(read);
        let named =
            addresses.lines().filter_map(|line| line.parse::<Address>().ok()).filter(|it| !self.avoided.contains(it));
        let nearest = named.min_by_key(|address| distances.get(address))?;
        if !self.peers.contains_key(&nearest) {
            let channel = self.asker.relay.connect(&nearest, "another subscriber").ok()?;
            self.peers.insert(nearest, Peer { channel, since: Instant::now(), bytes: 0 });
        }
        Some(nearest)
    }

    fn judge_peers(&mut self) -> Result<()> {
        for (address, peer) in &mut self.peers {
            let (owes, took) =
                (self.asked.iter().filter(|it| it.relay == Some(*address)).count(), peer.since.elapsed());
            let expected = self.direct_rate.map(|rate| rate * SLOWEST_SHARE * took.as_secs_f64());
            // On a slow network, even one piece takes longer than a trial.
            let is_over = took > TRIAL && expected.is_some_and(|bytes| bytes > self.reply_len as f64);
            if is_over
                && owes > 0
                && (peer.bytes as f64) < expected.unwrap_or(0.0) * owes as f64 / self.asked.len() as f64
            {
                self.avoided.insert(*address);
            }
            if is_over || owes == 0 {
                (peer.since, peer.bytes) = (Instant::now(), 0);
            }
        }
        while let Some(at) =
            self.asked.iter().position(|it| it.relay.is_some_and(|relay| self.avoided.contains(&relay)))
        {
            let given_up = self.asked.remove(at).expect("it was just seen");
            self.ask(given_up.need, HERE, None)?;
        }
        Ok(())
    }
}
