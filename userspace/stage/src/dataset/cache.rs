//! A directory of bounded size that the processes of a host share.
//!
//! An entry is a whole file, a block of one, or a link whose target says which version a name was last seen to have.
//! An entry's name includes that version, so its bytes never change, and it gets that name only once it is on the disk.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use braid_fork::Descriptor;

use super::eviction::{INODE, Purpose, READ, UNREAD, cost, cost_of_len, evict};
use super::ledger::{Ledger, Totals};
use super::waiter::Waiter;
use crate::error::{Error, OnFile, Result, shown};
use crate::source::Version;

/// The number is the version of the layout. Nothing outside this directory is ever removed.
const LAYOUT: &str = "braid-cache-1";
/// An eviction reads the whole directory, so it frees this share of the cache more than is needed.
const SLACK_DIVISOR: u64 = 10;
/// Prefetches spend at most one part in this many of the time in looking for room.
const SEARCH_DIVISOR: u32 = 20;

pub(super) struct Cache {
    entries: PathBuf,
    pub ledger: Ledger,
    pub max_bytes: u64,
    since: SystemTime,
}

/// A whole file in the cache, which is not evicted for as long as this lives.
pub struct LocalFile {
    path: PathBuf,
    _hold: Descriptor<File>,
}

impl LocalFile {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

fn unless_missing<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    outcome.map(Some).or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(None) } else { Err(cause) })
}

impl Cache {
    pub fn open(directory: &Path, max_bytes: u64, since: SystemTime) -> Result<Self> {
        let own = std::path::absolute(directory).on("find", directory)?.join(LAYOUT);
        fs::create_dir_all(directory).on("make the directory", directory)?;
        DirBuilder::new().recursive(true).mode(0o700).create(own.join("entries")).on("make the directory", &own)?;
        // Its owner chooses what a loader reads, and /tmp is a likely place for it.
        if fs::metadata(&own).on("examine", &own)?.uid() != nix::unistd::geteuid().as_raw() {
            return Err(Error::Refused(format!(
                "{} is another user's; give a cache directory of your own",
                shown(&own)
            )));
        }
        Ok(Self { entries: own.join("entries"), ledger: Ledger(own.join("ledger")), max_bytes, since })
    }

    fn version_path(&self, key: u128) -> PathBuf {
        self.entries.join(format!("version.{key:032x}"))
    }

    /// The version and size of the file with this key, if the server has vouched for them since the data set was opened.
    pub fn version(&self, key: u128) -> Option<(Version, u64)> {
        let target = fs::read_link(self.version_path(key)).ok()?;
        let mut fields = target.to_str()?.split('.').map(|field| u128::from_str_radix(field, 36).ok());
        let (version, size, seen) = (fields.next()??, fields.next()??, fields.next()??);
        (seen >= nanos(self.since).into()).then_some((Version(version), size.try_into().ok()?))
    }

    pub fn set_version(
        &self,
        key: u128,
        (version, size): (Version, u64),
        purpose: Purpose,
        waiter: &Waiter,
    ) -> Result<()> {
        let path = self.version_path(key);
        // In base 36 the target is under 60 bytes, which ext4 keeps in the inode.
        let target = [version.0, size.into(), nanos(self.since.max(SystemTime::now())).into()].map(base36).join(".");
        self.ledger.update(waiter, |totals| {
            remove(&path, totals)?;
            self.make_room(INODE, purpose, totals)?;
            symlink(target, &path).on("write", &path).map(|()| totals.used += INODE)
        })
    }

    /// An entry that is open stays readable even if it is evicted.
    pub fn find(&self, entry: &OsStr, purpose: Purpose) -> Result<Option<File>> {
        let path = self.entries.join(entry);
        let file = unless_missing(File::open(&path)).on("open", &path)?;
        file.iter().try_for_each(|file| mark_again(file, purpose)).on("mark", &path).map(|()| file)
    }

    pub fn hold(&self, entry: &OsStr, purpose: Purpose) -> Result<Option<LocalFile>> {
        let path = self.entries.join(entry);
        let Some(hold) = unless_missing(Descriptor::new(|| File::open(&path))).on("open", &path)? else {
            return Ok(None);
        };
        // An eviction may have the lock, or have ended between the opening and the locking.
        let take = |file: &File| -> std::io::Result<bool> {
            Ok(file.try_lock_shared().is_ok() && file.metadata()?.nlink() > 0 && mark_again(file, purpose).is_ok())
        };
        Ok(take(&hold).on("lock", &path)?.then_some(LocalFile { path, _hold: hold }))
    }

    /// Begins an entry, for a caller that has the turn to fetch it.
    pub fn draft(&self, entry: &OsStr, len: u64, purpose: Purpose, waiter: &Waiter) -> Result<Draft<'_>> {
        let mut name = OsString::from("draft.");
        name.push(entry);
        let path = self.entries.join(name);
        let (file, hold) = self.ledger.update(waiter, |totals| {
            remove(&path, totals)?;
            self.make_room(cost_of_len(len), purpose, totals)?;
            totals.used += cost_of_len(len);
            // It has its full length from the start, so that an eviction counts it in full.
            let file = File::create_new(&path).and_then(|file| file.set_len(len).map(|()| file)).on("write", &path)?;
            let hold = Descriptor::new(|| File::open(&path)).on("open", &path)?;
            hold.try_lock_shared().map_err(std::io::Error::from).on("lock", &path).map(|()| (file, hold))
        })?;
        Ok(Draft { cache: self, file, hold: Some(hold), path, final_path: self.entries.join(entry), purpose })
    }

    pub fn discard(&self, entries: impl IntoIterator<Item = OsString>, waiter: &Waiter) -> Result<()> {
        self.ledger
            .update(waiter, |totals| entries.into_iter().try_for_each(|it| remove(&self.entries.join(it), totals)))
    }

    pub fn make_room(&self, bytes: u64, purpose: Purpose, totals: &mut Totals) -> Result<()> {
        let Some(wanted) = self.max_bytes.checked_sub(bytes) else {
            let text = format!("{bytes} bytes cannot fit in a cache of {}", self.max_bytes);
            return Err(Error::Refused(format!("{text}; raise max_bytes, or read the file in ranges")));
        };
        let (now, started) = (SystemTime::now(), Instant::now());
        if totals.used > wanted && (purpose == Purpose::Read || nanos(now) >= totals.next_search) {
            let hoped = wanted.saturating_sub(self.max_bytes / SLACK_DIVISOR);
            totals.used = evict(&self.entries, [wanted, hoped], purpose, self.since)?;
            totals.next_search = nanos(now + SEARCH_DIVISOR * started.elapsed());
        }
        if totals.used <= wanted { Ok(()) } else { Err(Error::CacheFull(self.max_bytes)) }
    }
}

fn base36(number: u128) -> String {
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 36).filter(|&rest| rest > 0));
    let digits: Vec<_> = rests.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    digits.into_iter().rev().collect()
}

fn mark(entry: &File, purpose: Purpose) -> std::io::Result<()> {
    entry.set_permissions(Permissions::from_mode(if purpose == Purpose::Read { READ } else { UNREAD }))?;
    entry.set_modified(SystemTime::now())
}

/// A prefetch that the reader has overtaken must not reserve the entry for it again.
fn mark_again(entry: &File, purpose: Purpose) -> std::io::Result<()> {
    match purpose {
        Purpose::Prefetch(asked) if entry.metadata()?.modified()? >= asked => Ok(()),
        _ => mark(entry, purpose),
    }
}

fn remove(path: &Path, totals: &mut Totals) -> Result<()> {
    let Some(entry) = unless_missing(fs::symlink_metadata(path)).on("examine", path)? else { return Ok(()) };
    fs::remove_file(path).on("remove", path).map(|()| totals.used = totals.used.saturating_sub(cost(&entry)))
}

/// An entry that is being written. It is removed if it is dropped.
pub(super) struct Draft<'a> {
    cache: &'a Cache,
    file: File,
    hold: Option<Descriptor<File>>,
    path: PathBuf,
    final_path: PathBuf,
    purpose: Purpose,
}

impl Draft<'_> {
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).on("write", &self.path)
    }

    /// `fetched` of its bytes came by the network.
    pub fn commit(mut self, fetched: u64, waiter: &Waiter) -> Result<LocalFile> {
        mark(&self.file, self.purpose).and_then(|()| self.file.sync_data()).on("write", &self.path)?;
        self.cache.ledger.update(waiter, |totals| {
            fs::rename(&self.path, &self.final_path)
                .on("put in place", &self.final_path)
                .map(|()| totals.fetched += fetched)
        })?;
        Ok(LocalFile { path: self.final_path.clone(), _hold: self.hold.take().expect("only this takes it") })
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.hold.is_some() {
            // If this fails or takes long, an eviction will find the draft.
            let _ = self.cache.ledger.update(&Waiter::new(&|| true), |totals| remove(&self.path, totals));
        }
    }
}
