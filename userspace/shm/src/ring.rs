//! One ring's two ends. A record is a length and a datagram, and never wraps: a marker skips what is left of the lap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use crate::memory::{DATA, HEADER, Memory};

/// The longest datagram: the most that UDP carries, rounded down so that its record is a whole number of cache lines.
pub const DATAGRAM_MAX: usize = 65_472 - PREFIX;

/// The payload that an empty ring is sure to take, in datagrams of 1 KiB or more.
pub const CAPACITY: usize = 1 << 20;

/// The length, padded so that a datagram is aligned for any number.
const PREFIX: usize = 16;

/// Records share no cache line, so writing one does not disturb the reading of the last.
const LINE: usize = 64;

/// In a length's place, it says that the next record is at the start of the data.
const SKIP: u32 = u32::MAX;

/// The data in the first page. Past it, the writer looks for a chance to start again, so an idle ring needs no other.
const FIRST_PAGE: usize = 4096 - HEADER;

const _: () = assert!(CAPACITY / 1024 * (1024 + PREFIX + LINE) + record(DATAGRAM_MAX) <= DATA);
const _: () = assert!(DATA.is_multiple_of(LINE));

const fn record(len: usize) -> usize {
    (PREFIX + len).next_multiple_of(LINE)
}

pub(crate) struct Writer {
    memory: Memory,
    position: u64,
    /// Where `position` lies in the data.
    offset: usize,
    /// The slot that was last handed out: the bytes skipped before it, and its length.
    reserved: Option<(usize, usize)>,
    /// Whether pages after the first may be resident, and whether any was written since the last `trim`.
    grown: bool,
    busy: bool,
    /// The reader's position when it was last looked at.
    read: u64,
}

impl Writer {
    pub fn new(memory: Memory) -> Self {
        // The reader may have gone to sleep before it knew of this ring.
        memory.header().bell_wanted.0.store(1, Relaxed);
        Self { memory, position: 0, offset: 0, reserved: None, grown: false, busy: false, read: 0 }
    }

    fn is_drained(&mut self) -> bool {
        self.read = self.memory.header().read.0.load(Acquire);
        self.read == self.position
    }

    pub fn slot(&mut self, len: usize) -> Option<&mut [u8]> {
        self.reserved = None;
        if len > DATAGRAM_MAX {
            return None;
        }
        let size = record(len);
        let fits = |writer: &Self, bytes: usize| writer.position.wrapping_sub(writer.read) <= (DATA - bytes) as u64;
        if (self.offset + size > FIRST_PAGE || !fits(self, size)) && self.is_drained() {
            self.memory.header().written.0.origin.store(self.position, Relaxed);
            self.offset = 0;
        }
        let skipped = if self.offset + size > DATA { DATA - self.offset } else { 0 };
        if !fits(self, skipped + size) {
            return None;
        }
        self.reserved = Some((skipped, len));
        let start = (self.offset + skipped) % DATA + PREFIX;
        if start + len > FIRST_PAGE {
            (self.grown, self.busy) = (true, true);
        }
        Some(self.memory.bytes_mut(start..start + len))
    }

    /// Publishes the first `len` bytes of the last slot.
    pub fn commit(&mut self, len: usize) {
        let (skipped, _) = self.reserved.take().filter(|slot| len <= slot.1).expect("a commit is within a slot");
        if skipped > 0 {
            self.memory.set_length_at(self.offset, SKIP);
            self.offset = 0;
        }
        self.memory.set_length_at(self.offset, len as u32);
        self.offset = (self.offset + record(len)) % DATA;
        self.position += (skipped + record(len)) as u64;
        self.memory.header().written.0.position.store(self.position, Release);
    }

    /// Whether to ring for what was committed. Either this sees the reader's request, or the reader sees the datagrams.
    pub fn take_bell_request(&mut self) -> bool {
        fence(SeqCst);
        let wanted = &self.memory.header().bell_wanted.0;
        wanted.load(Relaxed) != 0 && wanted.swap(0, Relaxed) != 0
    }

    /// Puts back a request that could not be met.
    pub fn restore_bell_request(&mut self) {
        self.memory.header().bell_wanted.0.store(1, Relaxed);
    }

    /// Frees all but the first page, if nothing has needed more since the last call.
    pub fn trim(&mut self) {
        if !std::mem::take(&mut self.busy) && self.grown && self.is_drained() {
            self.memory.release_after(FIRST_PAGE);
            self.grown = false;
        }
    }
}

/// The writer put something in the ring that no writer would.
#[derive(Debug, PartialEq)]
pub(crate) struct Corrupt;

pub(crate) struct Reader {
    memory: Memory,
    position: u64,
}

impl Reader {
    pub fn new(memory: Memory) -> Self {
        Self { memory, position: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.memory.header().written.0.position.load(Relaxed) == self.position
    }

    /// Hands over the next datagram, if there is one, and returns its length.
    pub fn take(&mut self, each: &mut impl FnMut(&[u8])) -> Result<Option<usize>, Corrupt> {
        let header = self.memory.header();
        let waiting = header.written.0.position.load(Acquire).wrapping_sub(self.position);
        if waiting == 0 {
            return Ok(None);
        }
        let mut offset = (self.position.wrapping_sub(header.written.0.origin.load(Relaxed)) % DATA as u64) as usize;
        if waiting > DATA as u64 || !offset.is_multiple_of(LINE) {
            return Err(Corrupt);
        }
        let (mut len, mut skipped) = (self.memory.length_at(offset), 0);
        if len == SKIP {
            (len, skipped, offset) = (self.memory.length_at(0), DATA - offset, 0);
        }
        let len = len as usize;
        if len > DATAGRAM_MAX || offset + record(len) > DATA || (skipped + record(len)) as u64 > waiting {
            return Err(Corrupt);
        }
        each(self.memory.bytes(offset + PREFIX..offset + PREFIX + len));
        self.position += (skipped + record(len)) as u64;
        header.read.0.store(self.position, Release);
        Ok(Some(len))
    }

    /// Asks for the bell. Look at the ring afterwards: what was committed before this may never be rung for.
    pub fn request_bell(&self) {
        let wanted = &self.memory.header().bell_wanted.0;
        if wanted.load(Relaxed) == 0 {
            wanted.store(1, Relaxed);
        }
        fence(SeqCst);
    }
}

#[cfg(test)]
mod tests;
