//! Fetching ahead of the reader, on threads of its own, as far as the cache has room.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::SystemTime;

use braid_fork::lock;

use super::client::Client;
use super::eviction::Purpose;
use super::waiter::Waiter;
use crate::dataset::known::Known;
use crate::error::{Error, Result};
use crate::name::Name;

/// A small file costs two round trips and a flush, so a few are fetched at once.
const THREADS: usize = 4;

/// A file, or a range of it.
pub(super) type Request = (Name, Option<Range<u64>>);

/// A wish's name, start and end, so that those which differ only in their end are neighbours.
type Key = (Name, u64, u64);

fn key((name, range): &Request) -> Key {
    let Range { start, end } = range.clone().unwrap_or(0..u64::MAX);
    (name.clone(), start, end)
}

#[derive(Default)]
pub(super) struct Prefetcher {
    queue: Mutex<Queue>,
    is_closed: AtomicBool,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct Queue {
    wishes: VecDeque<Request>,
    /// When each was made, until it is fetched or the reader has got there first.
    open: BTreeMap<Key, SystemTime>,
    /// They end when no wish is left.
    threads: usize,
}

impl Prefetcher {
    pub fn add(self: &Arc<Self>, client: &Arc<Client>, wishes: Vec<Request>) -> Result<()> {
        let mut queue = self.queue();
        let now = SystemTime::now();
        queue.open.extend(wishes.iter().map(|wish| (key(wish), now)));
        queue.wishes.extend(wishes);
        while queue.threads < THREADS.min(queue.wishes.len()) {
            let (this, client) = (self.clone(), client.clone());
            thread::Builder::new()
                .name("braid-prefetch".into())
                .spawn(move || this.run(&client))
                .map_err(Error::no_thread)?;
            queue.threads += 1;
        }
        Ok(())
    }

    /// Drops the wishes for the bytes that are being `read`. Those that run past the file's end count as ending there.
    pub fn forget(&self, file: &Known, read: &Range<u64>) {
        let ending_at = |end| (file.name.clone(), read.start, end);
        let farthest = if read.end == file.size { u64::MAX } else { read.end };
        self.queue().open.extract_if(ending_at(read.end)..=ending_at(farthest), |_, _| true).for_each(drop);
    }

    pub fn close(&self) {
        self.queue().wishes.clear();
        self.is_closed.store(true, Relaxed);
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.queue().threads == 0
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }

    fn next(&self) -> Option<Request> {
        let mut queue = self.queue();
        queue.threads -= usize::from(queue.wishes.is_empty());
        queue.wishes.pop_front()
    }

    fn run(&self, client: &Client) {
        let is_closed = || self.is_closed.load(Relaxed);
        let waiter = Waiter::new(&is_closed);
        while let Some(wish) = self.next() {
            let key = key(&wish);
            // No turn is held while it waits for room, so the reader can fetch the same file.
            let outcome = loop {
                let Some(asked) = self.queue().open.get(&key).copied() else { break Ok(()) };
                match fetch(client, &wish, Purpose::Prefetch(asked), &waiter) {
                    Err(Error::CacheFull(_)) if waiter.pause().is_ok() => {}
                    outcome => break outcome,
                }
            };
            self.queue().open.remove(&key);
            if let Err(error) = outcome
                && !is_closed()
                && !self.has_warned.swap(true, Relaxed)
            {
                tracing::warn!("a prefetch failed, and further ones that do are not logged: {error}");
            }
        }
    }
}

fn fetch(client: &Client, (name, range): &Request, purpose: Purpose, waiter: &Waiter) -> Result<()> {
    let file = client.look_up(name, purpose, waiter)?;
    match range {
        Some(range) => client.range(&file, range.start.min(file.size)..range.end.min(file.size), None, purpose, waiter),
        None => client.whole(&file, purpose, waiter).map(drop),
    }
}
