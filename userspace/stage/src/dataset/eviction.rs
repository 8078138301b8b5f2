//! Making room in a cache: the entries that were used longest ago go first, and none that is held.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::error::{OnFile, Result};

/// An entry's mode says whether it has been read, or only prefetched. Its modification time is its last use.
pub(super) const READ: u32 = 0o440;
pub(super) const UNREAD: u32 = 0o400;
/// A prefetched entry that is not read within this long was probably a wrong guess, and loses its protection.
const UNREAD_KEPT: Duration = Duration::from_secs(600);
/// What ext4 and XFS give a file at least, and an inode.
const DISK_BLOCK: u64 = 4096;
pub(super) const INODE: u64 = 256;

/// Why room is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    /// One that was asked for at this time. It may not push out what was prefetched and is still to be read.
    Prefetch(SystemTime),
}

pub(super) fn cost_of_len(len: u64) -> u64 {
    len.next_multiple_of(DISK_BLOCK).max(INODE)
}

pub(super) fn cost(entry: &Metadata) -> u64 {
    if entry.is_file() { cost_of_len(entry.len()) } else { INODE }
}

/// An entry. They sort in the order in which they are evicted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// Prefetched, and still to be read.
    is_awaited: bool,
    /// The time of its last use, negated if it is awaited: of those, the newest is needed last.
    turn: i128,
    name: OsString,
    cost: u64,
    is_file: bool,
}

/// Removes entries until they take at most `wanted` bytes, and beyond that until `hoped`, of those that are cheap to
/// lose. Returns what they take then. What was prefetched before `since` was for another job.
pub(super) fn evict(directory: &Path, [wanted, hoped]: [u64; 2], purpose: Purpose, since: SystemTime) -> Result<u64> {
    let since = since.max(SystemTime::now() - UNREAD_KEPT);
    let mut entries = Vec::new();
    for entry in fs::read_dir(directory).on("list", directory)? {
        let entry = entry.on("list", directory)?;
        let Ok(metadata) = entry.metadata() else { continue };
        let used = metadata.modified().unwrap_or(UNIX_EPOCH);
        let is_awaited = metadata.mode() & 0o777 == UNREAD && used >= since;
        let nanos = used.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i128;
        entries.push(Candidate {
            is_awaited,
            turn: if is_awaited { -nanos } else { nanos },
            name: entry.file_name(),
            cost: cost(&metadata),
            is_file: metadata.is_file(),
        });
    }
    entries.sort_unstable();
    let mut used = entries.iter().map(|entry| entry.cost).sum();
    for Candidate { is_awaited, name, cost, is_file, .. } in entries {
        if used <= hoped || (is_awaited && (used <= wanted || purpose != Purpose::Read)) {
            break;
        }
        let path = directory.join(name);
        // Whoever holds an entry has a shared lock on it. This one lasts until the entry is gone.
        let file = is_file.then(|| File::open(&path)).transpose().on("open", &path)?;
        if file.as_ref().is_none_or(|file| file.try_lock().is_ok()) {
            fs::remove_file(&path).on("remove", &path)?;
            used -= cost;
        }
    }
    Ok(used)
}
