//! Files and ranges on demand, for data loaders: a [`Server`] on the host that has them, and in each process that reads
//! them a [`Dataset`] with an endpoint of its own. The processes of a host share only a cache directory and its locks,
//! so any of them can be forked or killed at any time.

mod cache;
mod client;
mod eviction;
mod known;
mod ledger;
mod link;

pub(crate) mod message;
mod prefetch;
mod served;
mod server;
#[cfg(test)]
mod tests;

mod waiter;

use std::num::NonZeroU16;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use braid::{Class, Config, LinkChoice};
use braid_config::ConfigExt;

use self::cache::Cache;
pub use self::cache::LocalFile;
use self::client::Client;
use self::eviction::Purpose;
use self::prefetch::Prefetcher;
pub use self::server::{Server, ServerStats};
use self::waiter::Waiter;
use crate::dataset::known::Known;
use crate::error::{Error, Result};
use crate::name::Name;

/// Asked about every 50 ms while a call waits. If it returns true, the call ends with [`Error::Interrupted`].
pub type Interrupt<'a> = &'a dyn Fn() -> bool;

/// The settings for an endpoint that runs inside a training job: the job's key, interface, ports and time-outs, in the
/// background class, and without what only one endpoint can have, such as the NIC's queue or the metrics' port.
pub fn config_beside(job: &Config) -> Config {
    let mut config = job.key_settings();
    (config.class, config.link) = (Class::Background, LinkChoice::Udp);

    (config.encrypt, config.encrypt_files, config.encrypt_public) =
        (job.encrypt, job.encrypt_files, job.encrypt_public);
    (config.ifname, config.ports, config.advertise) = (job.ifname.clone(), job.ports.clone(), job.advertise);
    (config.paths, config.peer_timeout, config.join_timeout) = (job.paths, job.peer_timeout, job.join_timeout);
    config
}

/// Totals of a cache directory, over all the processes that have used it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheStats {
    pub cached_bytes: u64,
    pub fetched_bytes: u64,
}

/// A served directory, read through a cache. Threads may share it; a forked child must open its own.
///
/// It sees one version of each file: the one that the server had when it was first asked after `opened`.
pub struct Dataset {
    client: Arc<Client>,
    prefetcher: Arc<Prefetcher>,
}

fn name_of(path: &Path) -> Result<Name> {
    Name::new(path.as_os_str().as_bytes())
}

impl Dataset {
    /// Sends nothing. `server` is `HOST:PORT`. The processes of one loader give the same `opened`, and then trust what
    /// each other have learnt.
    pub fn open(server: &str, cache: &Path, max_bytes: u64, opened: SystemTime, config: Config) -> Result<Self> {
        let is_address = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<NonZeroU16>().is_ok();
        if !server.rsplit_once(':').is_some_and(is_address) {
            return Err(Error::Invalid(format!("bad address {server:?}; expected HOST:PORT, such as 10.0.0.1:29700")));
        }
        let client = Client::new(server, config.for_files(), Cache::open(cache, max_bytes, opened)?);
        Ok(Self { client: Arc::new(client), prefetcher: Arc::default() })
    }

    /// Every file that is served, sorted part by part. This always asks the server.
    pub fn names(&self, interrupt: Interrupt) -> Result<Vec<PathBuf>> {
        let waiter = Waiter::new(interrupt);
        Ok(self.client.ask(&waiter, |link| link.list(&waiter))?.iter().map(|name| name.as_ref().into()).collect())
    }

    pub fn size(&self, name: &Path, interrupt: Interrupt) -> Result<u64> {
        self.with_file(name, interrupt, |file, _| Ok(file.size))
    }

    pub fn file(&self, name: &Path, interrupt: Interrupt) -> Result<LocalFile> {
        self.with_file(name, interrupt, |file, waiter| {
            self.prefetcher.forget(file, &(0..file.size));
            self.client.whole(file, Purpose::Read, waiter)
        })
    }

    /// Fills `buffer` from `offset` on, and returns how much of it the file had bytes for.
    pub fn read(&self, name: &Path, offset: u64, buffer: &mut [u8], interrupt: Interrupt) -> Result<usize> {
        self.with_file(name, interrupt, |file, waiter| {
            let range = offset.min(file.size)..offset.saturating_add(buffer.len() as u64).min(file.size);
            let len = (range.end - range.start) as usize;
            self.prefetcher.forget(file, &range);
            self.client.range(file, range, Some(&mut buffer[..len]), Purpose::Read, waiter).map(|()| len)
        })
    }

    /// Queues files, or ranges of them as an offset and a length, in the order in which they will be read.
    pub fn prefetch(&self, wishes: impl IntoIterator<Item = (PathBuf, Option<(u64, u64)>)>) -> Result<()> {
        let wish = |(name, range): (PathBuf, Option<(u64, u64)>)| {
            Ok((name_of(&name)?, range.map(|(offset, len)| offset..offset.saturating_add(len))))
        };
        self.prefetcher.add(&self.client, wishes.into_iter().map(wish).collect::<Result<_>>()?)
    }

    pub fn stats(&self, interrupt: Interrupt) -> Result<CacheStats> {
        let totals = self.client.cache.ledger.update(&Waiter::new(interrupt), |totals| Ok(*totals))?;
        Ok(CacheStats { cached_bytes: totals.used, fetched_bytes: totals.fetched })
    }

    /// A cache that is full of held files may soon not be, so it is given as long as a silent peer.
    fn with_file<T>(
        &self,
        name: &Path,
        interrupt: Interrupt,
        mut get: impl FnMut(&Known, &Waiter) -> Result<T>,
    ) -> Result<T> {
        let (name, waiter, mut full_since) = (name_of(name)?, Waiter::new(interrupt), None);
        loop {
            match self.client.look_up(&name, Purpose::Read, &waiter).and_then(|file| get(&file, &waiter)) {
                Err(Error::CacheFull(_))
                    if full_since.get_or_insert_with(Instant::now).elapsed() < self.client.config.peer_timeout =>
                {
                    waiter.pause()?
                }
                outcome => return outcome,
            }
        }
    }
}

impl Drop for Dataset {
    fn drop(&mut self) {
        self.prefetcher.close();
    }
}
