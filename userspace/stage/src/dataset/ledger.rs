//! The file by which a cache's processes take turns, and in which they keep its totals.
//!
//! A turn is a lock on a range of its bytes, far past its end, which the kernel lets go of when its holder dies.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use braid_fork::Descriptor;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::waiter::Waiter;
use crate::error::{OnFile, Result};

/// Each file has this many bits of the offsets: one byte for its version, and one for each block.
const FILE_BITS: u32 = 28;
/// Byte 0 is the totals', and the top bit of an offset is its sign.
const FILES: u128 = (1 << (63 - FILE_BITS)) - 2;
pub(super) const BLOCKS_MAX: u64 = (1 << FILE_BITS) - 1;

pub(super) type Turn = Descriptor<File>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Totals {
    /// Never less than the entries take. A process that is killed can leave it high, until the next eviction counts.
    pub used: u64,
    pub fetched: u64,
    /// In nanoseconds since 1970: when a prefetch may next look through the cache for room.
    pub next_search: u64,
}

pub(super) struct Ledger(pub PathBuf);

impl Ledger {
    /// The turn to ask the server about the file with this key.
    pub fn version_turn(&self, key: u128, waiter: &Waiter) -> Result<Turn> {
        self.turn(start_of(key)..start_of(key) + 1, waiter)
    }

    /// The turn to fetch these blocks of it.
    pub fn blocks_turn(&self, key: u128, blocks: Range<u64>, waiter: &Waiter) -> Result<Turn> {
        let first = start_of(key) + 1;
        self.turn(first + blocks.start..first + blocks.end.max(blocks.start + 1), waiter)
    }

    /// Entries are made, renamed and removed only inside `change`.
    pub fn update<T>(&self, waiter: &Waiter, change: impl FnOnce(&mut Totals) -> Result<T>) -> Result<T> {
        let (turn, mut words) = (self.turn(0..1, waiter)?, [[0; 8]; 3]);
        turn.read_at(words.as_flattened_mut(), 0).on("read", &self.0)?;
        let [used, fetched, next_search] = words.map(u64::from_le_bytes);
        let before = Totals { used, fetched, next_search };
        let mut totals = before;
        let outcome = change(&mut totals);
        if totals != before {
            let words = [totals.used, totals.fetched, totals.next_search].map(u64::to_le_bytes);
            turn.write_all_at(words.as_flattened(), 0).on("write", &self.0)?;
        }
        outcome
    }

    fn turn(&self, bytes: Range<u64>, waiter: &Waiter) -> Result<Turn> {
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(&self.0);
        let turn = Descriptor::new(open).on("open", &self.0)?;
        waiter.until(|| Ok(try_lock(&turn, &bytes).on("lock", &self.0)?.then_some(())))?;
        Ok(turn)
    }
}

fn start_of(key: u128) -> u64 {
    (1 + (key % FILES) as u64) << FILE_BITS
}

/// The lock is the open file's and not the process's, so threads exclude each other too.
fn try_lock(file: &File, bytes: &Range<u64>) -> io::Result<bool> {
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    let lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&lock)) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        locked => Ok(locked.map(|_| true)?),
    }
}
