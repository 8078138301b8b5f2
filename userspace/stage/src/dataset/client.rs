//! Getting a file or a range from the cache, or else from the server into the cache.

use std::collections::HashMap;
use std::ops::Range;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, TryLockError};

use braid::Config;
use braid_fork::lock;

use super::cache::{Cache, LocalFile};
use super::eviction::{Purpose, cost_of_len};
use super::ledger::BLOCKS_MAX;
use super::link::Link;
use super::message::BLOCK;
use super::waiter::Waiter;
use crate::dataset::known::Known;
use crate::digest::{label, short_digest};
use crate::error::{Error, Result, shown};
use crate::name::Name;
use crate::source::Version;

/// A server that restarts, or opens a new endpoint, costs one.
const RECONNECTIONS: usize = 2;

pub(super) struct Client {
    server: String,
    pub config: Config,
    pub cache: Cache,
    /// What this process has seen of each file stays so, even if the cache forgets it or learns better.
    seen: Mutex<HashMap<u128, (Version, u64)>>,
    link: Mutex<Option<Arc<Link>>>,
    has_connected: AtomicBool,
}

impl Client {
    pub fn new(server: &str, config: Config, cache: Cache) -> Self {
        let (seen, link, has_connected) = Default::default();
        Self { server: server.into(), config, cache, seen, link, has_connected }
    }

    /// Runs `ask`, and again on a new connection if the one that it was given is lost.
    pub fn ask<T>(&self, waiter: &Waiter, mut ask: impl FnMut(&Link) -> Result<T>) -> Result<T> {
        let mut lost = None;
        for _ in 0..RECONNECTIONS {
            let link = self.link(lost.take(), waiter)?;
            match ask(&link) {
                Err(Error::Transport(cause @ braid::Error::Peer { .. })) => tracing::debug!("reconnecting: {cause}"),
                outcome => return outcome,
            }
            lost = Some(link);
        }
        ask(&*self.link(lost, waiter)?)
    }

    fn link(&self, lost: Option<Arc<Link>>, waiter: &Waiter) -> Result<Arc<Link>> {
        let mut slot = waiter.until(|| match self.link.try_lock() {
            Ok(slot) => Ok(Some(slot)),
            Err(TryLockError::Poisoned(poisoned)) => Ok(Some(poisoned.into_inner())),
            Err(TryLockError::WouldBlock) => Ok(None),
        })?;
        slot.take_if(|link| lost.is_some_and(|lost| Arc::ptr_eq(link, &lost)));
        if let Some(link) = &*slot {
            return Ok(link.clone());
        }
        let link = Arc::new(Link::open(&self.server, &self.config, self.has_connected.load(Relaxed), waiter)?);
        self.has_connected.store(true, Relaxed);
        Ok(slot.insert(link).clone())
    }

    pub fn look_up(&self, name: &Name, purpose: Purpose, waiter: &Waiter) -> Result<Known> {
        let key = short_digest(&[self.server.as_bytes(), b"\0", name.bytes()].concat());
        let seen = || lock(&self.seen);
        let remembered = seen().get(&key).copied();
        let found = match remembered.or_else(|| self.cache.version(key)) {
            Some(found) => found,
            None => self.describe(name, key, purpose, waiter)?,
        };
        let (version, size) = *seen().entry(key).or_insert(found);
        if size > BLOCKS_MAX * BLOCK {
            return Err(Error::Refused(format!("{} is not under 128 TiB; split it", shown(name.as_ref()))));
        }
        let stem = label(&[&version.0.to_le_bytes(), name.bytes()].concat());
        Ok(Known { name: name.clone(), version, size, key, stem })
    }

    fn describe(&self, name: &Name, key: u128, purpose: Purpose, waiter: &Waiter) -> Result<(Version, u64)> {
        // Connecting comes before the turn, so that those who wait for a server that is not there give up together.
        self.ask(waiter, |link| {
            let _turn = self.cache.ledger.version_turn(key, waiter)?;
            if let Some(found) = self.cache.version(key) {
                return Ok(found);
            }
            let found = link.describe(name, waiter)?;
            self.cache.set_version(key, found, purpose, waiter).map(|()| found)
        })
    }

    pub fn whole(&self, file: &Known, purpose: Purpose, waiter: &Waiter) -> Result<LocalFile> {
        let (entry, blocks) = (file.whole_entry(), 0..file.size.div_ceil(BLOCK));
        if let Some(local) = self.cache.hold(&entry, purpose)? {
            return Ok(local);
        }
        let _turn = self.cache.ledger.blocks_turn(file.key, blocks.clone(), waiter)?;
        if let Some(local) = self.cache.hold(&entry, purpose)? {
            return Ok(local);
        }
        let draft = self.cache.draft(&entry, file.size, purpose, waiter)?;
        let (mut cached, mut missing) = (Vec::new(), Vec::new());
        for block in blocks {
            waiter.check()?;
            let Some(found) = self.cache.find(&file.block_entry(block), Purpose::Read)? else {
                missing.push(block);
                continue;
            };
            let mut bytes = vec![0; file.block_len(block) as usize];
            file.read(&found, &mut bytes, 0).and_then(|()| draft.write(&bytes, block * BLOCK))?;
            cached.push(file.block_entry(block));
        }
        self.fetch(file, &missing, waiter, |block, bytes| draft.write(bytes, block * BLOCK))?;
        let local = draft.commit(missing.iter().map(|&block| file.block_len(block)).sum(), waiter)?;
        if cached.is_empty() { Ok(local) } else { self.cache.discard(cached, waiter).map(|()| local) }
    }

    /// `range` lies in the file. A prefetch has no `buffer` to fill.
    pub fn range(
        &self,
        file: &Known,
        range: Range<u64>,
        mut buffer: Option<&mut [u8]>,
        purpose: Purpose,
        waiter: &Waiter,
    ) -> Result<()> {
        let blocks = range.start / BLOCK..range.end.div_ceil(BLOCK);
        let mut missing: Vec<_> = blocks.clone().filter(|_| !range.is_empty()).collect();
        // Where a block's share of the range is in the block, and where in the buffer.
        let share = |block: u64| {
            let (start, end) = (range.start.max(block * BLOCK), range.end.min((block + 1) * BLOCK));
            (start - block * BLOCK, (start - range.start) as usize..(end - range.start) as usize)
        };
        let mut take_cached = |missing: &mut Vec<u64>| -> Result<bool> {
            if let Some(whole) = self.cache.find(&file.whole_entry(), purpose)? {
                return buffer.as_mut().map_or(Ok(()), |buffer| file.read(&whole, buffer, range.start)).map(|()| true);
            }
            for block in std::mem::take(missing) {
                match (self.cache.find(&file.block_entry(block), purpose)?, &mut buffer, share(block)) {
                    (None, ..) => missing.push(block),
                    (Some(found), Some(buffer), (offset, part)) => file.read(&found, &mut buffer[part], offset)?,
                    (Some(_), None, _) => {}
                }
            }
            Ok(missing.is_empty())
        };
        if take_cached(&mut missing)? {
            return Ok(());
        }
        let _turn = self.cache.ledger.blocks_turn(file.key, blocks, waiter)?;
        if take_cached(&mut missing)? {
            return Ok(());
        }
        if purpose != Purpose::Read {
            let bytes = missing.iter().map(|&block| cost_of_len(file.block_len(block))).sum();
            self.cache.ledger.update(waiter, |totals| self.cache.make_room(bytes, purpose, totals))?;
        }
        self.fetch(file, &missing, waiter, |block, bytes| {
            if let (Some(buffer), (offset, part)) = (&mut buffer, share(block)) {
                buffer[part.clone()].copy_from_slice(&bytes[offset as usize..][..part.len()]);
            }
            let draft = self.cache.draft(&file.block_entry(block), bytes.len() as u64, purpose, waiter)?;
            draft.write(bytes, 0)?;
            draft.commit(bytes.len() as u64, waiter).map(drop)
        })
    }

    fn fetch(
        &self,
        file: &Known,
        blocks: &[u64],
        waiter: &Waiter,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if blocks.is_empty() {
            return Ok(());
        }
        let mut taken = 0;
        self.ask(waiter, |link| {
            link.read(file, &blocks[taken..], waiter, |block, bytes| take(block, bytes).map(|()| taken += 1))
        })
    }
}
