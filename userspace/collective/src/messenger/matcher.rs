//! Gives receives to the transport as soon as their sender is known.
//!
//! That is at once, except for a receive from any rank and those of its tag that are queued behind it. While there are
//! such, a thread watches the envelopes, since the application may be blocked on something that needs them.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use braid::{Rank, Region, Transfer};
use braid_fork::lock;

use super::Shared;
use super::request::{Delivery, Progress, Slot};
use crate::error::{Error, is_orderly_close};
use crate::members::{Members, TICK};

pub(super) struct Wanted {
    pub from: Option<Rank>,
    pub region: Region,
    pub slot: Arc<Slot>,
}

enum Envelope {
    Awaited(Transfer),
    Arrived,
    /// The peer has left in good order.
    Never(braid::Error),
}

/// The state of one tag.
#[derive(Default)]
struct Stream {
    wanted: VecDeque<Wanted>,
    /// Those that were asked for and whose messages have no receive yet.
    envelopes: HashMap<Rank, Envelope>,
    from_self: VecDeque<Region>,
    /// Whom a receive from any rank last chose, so that a busy sender cannot starve the others.
    last_chosen: usize,
}

#[derive(Default)]
pub(super) struct Matcher {
    streams: HashMap<u32, Stream>,
    is_watched: bool,
}

impl Matcher {
    pub fn want(&mut self, stream: u32, wanted: Wanted) {
        self.streams.entry(stream).or_default().wanted.push_back(wanted);
    }

    pub fn send_to_self(&mut self, stream: u32, message: Region) {
        self.streams.entry(stream).or_default().from_self.push_back(message);
    }

    /// Lets go of every queued region, after a failure.
    pub fn clear(&mut self) {
        self.streams.clear();
    }

    /// Matches what can be matched, and sees to it that the rest is watched.
    pub fn settle(&mut self, shared: &Arc<Shared>) -> Result<(), Error> {
        let members = &shared.members;
        members.ensure_open()?;
        for (&tag, stream) in self.streams.iter_mut().filter(|(_, stream)| !stream.wanted.is_empty()) {
            stream.settle(members, tag)?;
        }
        self.streams.retain(|_, it| !(it.wanted.is_empty() && it.envelopes.is_empty() && it.from_self.is_empty()));
        if self.needs_watching() && !self.is_watched {
            let shared = Arc::downgrade(shared);
            let thread = std::thread::Builder::new().name("braid-matcher".into()).spawn(move || watch(&shared));
            thread
                .map_err(|cause| braid::Error::Engine(format!("cannot start a thread: {cause}; check `ulimit -u`")))?;
            self.is_watched = true;
        }
        // Another thread may be waiting for a receive that this has just completed.
        members.endpoint().wake();
        Ok(())
    }

    fn waiting_streams(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().filter(|stream| stream.wanted.iter().any(|wanted| wanted.from.is_none()))
    }

    fn needs_watching(&self) -> bool {
        self.waiting_streams().next().is_some()
    }

    fn has_news(&self) -> bool {
        let mut envelopes = self.waiting_streams().flat_map(|stream| stream.envelopes.values());
        envelopes.any(|envelope| matches!(envelope, Envelope::Awaited(transfer) if transfer.is_done()))
    }
}

impl Stream {
    fn settle(&mut self, members: &Members, tag: u32) -> Result<(), Error> {
        let (own, mut at) = (members.group.rank(), 0);
        while let Some(from) = self.wanted.get(at).map(|wanted| wanted.from) {
            let Some(peer) = from.map_or_else(|| self.find_sender(members, tag), |peer| Ok(Some(peer)))? else {
                // Whatever comes next is this receive's, so none behind it may go first.
                return Ok(());
            };
            if peer == own && self.from_self.is_empty() {
                at += 1;
                continue;
            }
            let Wanted { mut region, slot, .. } = self.wanted.remove(at).expect("it was just looked at");
            if let Some(message) = self.from_self.pop_front_if(|_| peer == own) {
                let (expected, received) = (region.len(), message.len());
                if expected != received {
                    return Err(Error::UnexpectedLength { peer: members.job_rank(own), expected, received });
                }
                region.copy_from_slice(&message);
                slot.set(Progress::Delivered(Delivery { region, peer }));
            } else {
                let channel = members.channel(peer)?;
                if self.envelopes.remove(&peer).is_none() {
                    drop(channel.recv(tag, Region::default()));
                }
                slot.set(Progress::Posted(peer, channel.recv(tag, region)));
            }
        }
        Ok(())
    }

    /// A rank that has sent a message which no receive is posted for.
    fn find_sender(&mut self, members: &Members, tag: u32) -> Result<Option<Rank>, Error> {
        if !self.from_self.is_empty() {
            return Ok(Some(members.group.rank()));
        }
        // All are asked before one is chosen. Their envelopes keep this stream, and with it whose turn is next.
        for peer in members.others() {
            if let Entry::Vacant(entry) = self.envelopes.entry(peer) {
                entry.insert(Envelope::Awaited(members.channel(peer)?.recv(tag, Region::default())));
            }
        }
        let (world, first, mut left) = (members.group.world(), self.last_chosen + 1, 0);
        for peer in (first..first + world).map(|rank| Rank(rank % world)).filter(|&rank| rank != members.group.rank()) {
            let envelope = match self.envelopes.remove(&peer).expect("it was just made") {
                Envelope::Awaited(transfer) if transfer.is_done() => match transfer.wait() {
                    Ok(_) => Envelope::Arrived,
                    Err(failed) if is_orderly_close(&failed.error) => Envelope::Never(failed.error),
                    Err(failed) => return Err(failed.error.into()),
                },
                unchanged => unchanged,
            };
            match self.envelopes.entry(peer).or_insert(envelope) {
                Envelope::Arrived => {
                    self.last_chosen = peer.0;
                    return Ok(Some(peer));
                }
                Envelope::Never(error) if left + 2 == world => return Err(error.clone().into()),
                Envelope::Never(_) => left += 1,
                Envelope::Awaited(_) => {}
            }
        }
        Ok(None)
    }
}

/// Holds the communicator for only a tick at a time, so that a receive which nobody wants any more cannot keep it open.
fn watch(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let has_news = || shared.matcher.try_lock().map_or(true, |matcher| matcher.has_news());
        shared.members.endpoint().wait_until(has_news, Some(Instant::now() + TICK));
        let mut matcher = lock(&shared.matcher);
        if let Err(error) = matcher.settle(&shared) {
            matcher.clear();
            shared.members.fail(error);
        }
        matcher.is_watched = matcher.needs_watching();
        if !matcher.is_watched {
            return;
        }
    }
}
