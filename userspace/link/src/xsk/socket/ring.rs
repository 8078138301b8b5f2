//! The arithmetic of AF_XDP's four rings, apart from the memory that they lie in.
//!
//! Each ring has an entry for every frame that can enter it, so a writer never has to look for room. Indices run freely,
//! and wrap at 2³².

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::BATCH;

/// Frames return to the fill ring this many at a time, which keeps its shared cache line off a lone packet's path.
pub(super) const REFILL: u32 = BATCH as u32 / 2;

pub(super) trait Ring {
    type Entry;

    fn producer(&self) -> &AtomicU32;
    fn consumer(&self) -> &AtomicU32;
    /// The entry at `index`, modulo the ring's size.
    fn entry(&self, index: u32) -> &Self::Entry;
}

/// `xdp_desc`: a packet, or a part of one.
#[derive(Default)]
#[repr(C)]
pub(super) struct Piece {
    pub(super) address: AtomicU64,
    pub(super) len: AtomicU32,
    pub(super) options: AtomicU32,
}

impl Piece {
    #[inline]
    pub(super) fn set(&self, address: usize, len: usize, options: u32) {
        self.address.store(address as u64, Relaxed);
        self.len.store(len as u32, Relaxed);
        self.options.store(options, Relaxed);
    }
}

/// Gives a new socket its `frames` to receive into, from the start of its memory.
pub(super) fn stock(fill: &impl Ring<Entry = AtomicU64>, frames: u32, frame_size: usize) {
    (0..frames).for_each(|frame| fill.entry(frame).store(u64::from(frame) * frame_size as u64, Relaxed));
    fill.producer().store(frames, Release);
}

/// The receive and fill rings.
///
/// Frames go back in the order in which they came, straight from their receive entries, which the kernel cannot reuse
/// before then. So the rings alone say where every frame is, and a process that dies at any point loses none.
pub(super) struct Inbound<R, F> {
    pub(super) rx: R,
    pub(super) fill: F,
    frames: u32,
    frame_size: usize,
    read: u32,
    recycled: u32,
}

impl<R: Ring<Entry = Piece>, F: Ring<Entry = AtomicU64>> Inbound<R, F> {
    /// Takes over stocked rings, discarding what waits in them. `None` if their indices make no sense.
    pub(super) fn resume(rx: R, fill: F, frames: u32, frame_size: usize) -> Option<Self> {
        let (read, recycled) = (rx.producer().load(Acquire), fill.producer().load(Relaxed).wrapping_sub(frames));
        let mut inbound = Self { rx, fill, frames, frame_size, read, recycled };
        (read.wrapping_sub(recycled) <= frames).then(|| {
            inbound.rx.consumer().store(read, Release);
            inbound.recycle();
            inbound
        })
    }

    /// Hands `each` the address and length of up to a batch of pieces, and whether more of the packet follows.
    #[inline]
    pub(super) fn receive(&mut self, mut each: impl FnMut(usize, usize, bool)) -> usize {
        let count = self.rx.producer().load(Acquire).wrapping_sub(self.read).min(BATCH as u32);
        if count == 0 {
            return 0;
        }
        let first = self.read;
        self.read = first.wrapping_add(count);
        for offset in 0..count {
            let piece = self.rx.entry(first.wrapping_add(offset));
            let more = piece.options.load(Relaxed) & libc::XDP_PKT_CONTD != 0;
            each(piece.address.load(Relaxed) as usize, piece.len.load(Relaxed) as usize, more);
        }
        self.rx.consumer().store(self.read, Release);
        if self.read.wrapping_sub(self.recycled) >= REFILL {
            self.recycle();
        }
        count as usize
    }

    /// It changes when frames return to the fill ring.
    #[inline]
    pub(super) fn position(&self) -> u32 {
        self.recycled
    }

    fn recycle(&mut self) {
        let (first, frames, frame_mask) = (self.recycled, self.frames, !(self.frame_size as u64 - 1));
        for index in (0..self.read.wrapping_sub(first)).map(|offset| first.wrapping_add(offset)) {
            let frame = self.rx.entry(index).address.load(Relaxed) & frame_mask;
            self.fill.entry(index.wrapping_add(frames)).store(frame, Relaxed);
        }
        self.recycled = self.read;
        self.fill.producer().store(self.recycled.wrapping_add(self.frames), Release);
    }
}

/// Where the frames for sending lie. A buffer is `span` frames in a row, which hold one packet.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub(super) start: usize,
    pub(super) frames: usize,
    pub(super) frame_size: usize,
    pub(super) span: usize,
}

/// The transmit and completion rings.
pub(super) struct Outbound<T, C> {
    pub(super) tx: T,
    completions: C,
    buffers: Buffers,
    /// A stack, so that the buffer sent last, still in the cache, is written next.
    free: Vec<usize>,
    /// For each buffer of several frames, the pieces that have not come back.
    away: Vec<u8>,
    written: u32,
    /// How far the kernel had read when last asked.
    taken: u32,
    completed: u32,
}

impl<T: Ring<Entry = Piece>, C: Ring<Entry = AtomicU64>> Outbound<T, C> {
    /// Takes over rings with every buffer counted as free, which is so if they are [`idle`](Self::is_idle).
    pub(super) fn resume(tx: T, completions: C, buffers: Buffers) -> Self {
        let (written, taken) = (tx.producer().load(Relaxed), tx.consumer().load(Acquire));
        let completed = completions.producer().load(Acquire);
        completions.consumer().store(completed, Release);
        let count = buffers.frames / buffers.span;
        let free = (0..count).rev().map(|index| buffers.start + index * buffers.span * buffers.frame_size).collect();
        Self { tx, completions, buffers, free, away: vec![0; count], written, taken, completed }
    }

    /// Everything that was ever written has come back.
    pub(super) fn is_idle(&self) -> bool {
        self.completed == self.written
    }

    /// The address of the buffer that the next `commit` sends.
    #[inline]
    pub(super) fn next_buffer(&mut self) -> Option<usize> {
        self.free.last().copied().or_else(|| self.reclaim_one())
    }

    #[cold]
    fn reclaim_one(&mut self) -> Option<usize> {
        self.reclaim();
        self.free.last().copied()
    }

    /// Queues the bytes from `start`, which is in the first frame, to `end` of the next buffer.
    #[inline]
    pub(super) fn commit(&mut self, start: usize, end: usize, options: u32) {
        let buffer = self.free.pop().expect("a commit follows a slot");
        let start = if self.buffers.span > 1 { self.write_all_but_last(buffer, start, end) } else { start };
        self.write(buffer + start, end - start, options);
    }

    /// Returns where the last piece starts.
    #[inline(never)]
    fn write_all_but_last(&mut self, buffer: usize, mut start: usize, end: usize) -> usize {
        let frame_size = self.buffers.frame_size;
        let pieces = end.div_ceil(frame_size).max(1);
        *self.away(buffer) = pieces as u8;
        for boundary in (1..pieces).map(|piece| piece * frame_size) {
            self.write(buffer + start, boundary - start, libc::XDP_PKT_CONTD);
            start = boundary;
        }
        start
    }

    #[inline]
    fn write(&mut self, address: usize, len: usize, options: u32) {
        self.tx.entry(self.written).set(address, len, options);
        self.written = self.written.wrapping_add(1);
    }

    fn away(&mut self, address: usize) -> &mut u8 {
        &mut self.away[(address - self.buffers.start) / (self.buffers.span * self.buffers.frame_size)]
    }

    /// Shows the kernel what was committed.
    #[inline]
    pub(super) fn publish(&mut self) {
        self.tx.producer().store(self.written, Release);
    }

    /// Pieces that the kernel had not taken at the last `note_taken`.
    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.written.wrapping_sub(self.taken) as usize
    }

    /// It changes when a packet is committed, and when the kernel is seen to have taken one.
    #[inline]
    pub(super) fn position(&self) -> (u32, u32) {
        (self.written, self.taken)
    }

    #[inline]
    pub(super) fn note_taken(&mut self) {
        self.taken = self.tx.consumer().load(Acquire);
    }

    /// Takes back the buffers that have been sent.
    #[inline]
    pub(super) fn reclaim(&mut self) {
        let Buffers { start, frame_size, span, .. } = self.buffers;
        let end = self.completions.producer().load(Acquire);
        while self.completed != end {
            let address = self.completions.entry(self.completed).load(Relaxed) as usize;
            self.completed = self.completed.wrapping_add(1);
            if span == 1 {
                self.free.push(address & !(frame_size - 1));
                continue;
            }
            let away = self.away(address);
            *away -= 1;
            if *away == 0 {
                self.free.push(address - (address - start) % (span * frame_size));
            }
        }
        self.completions.consumer().store(end, Release);
    }
}

#[cfg(test)]
#[path = "ring_tests.rs"]
mod tests;
