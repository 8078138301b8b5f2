//! Ranges of a collective's buffers, and how they are cut.

use braid::EAGER_MAX;

/// Segments are this long or up to twice it: long enough to amortise a message's cost, and short enough that a 1 MiB
/// share keeps several round trips of data queued behind the one being forwarded.
pub(crate) const SEGMENT: usize = 128 << 10;
/// An all-reduce that can spare the pipelining takes segments of up to this: each one ends in a short send.
pub(super) const LONG_SEGMENT: usize = 1 << 20;
/// A long buffer is done in laps of this much for each rank. That bounds scratch memory, and what is sent on is still
/// in the cache from being received. It covers a round trip of 160 µs at 100 Gb/s.
pub(super) const LAP: usize = 2 << 20;
/// Cuts fall on cache lines, which hold a whole number of elements of any type.
pub(super) const CUT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Buffer {
    /// Never written.
    Input(usize),
    Output(usize),
    Scratch,
    /// Where the three above really are, in a schedule for a device.
    DeviceInput(usize),
    DeviceOutput,
    DeviceScratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn whole(buffer: Buffer, len: usize) -> Self {
        Self { buffer, start: 0, len }
    }

    pub(super) fn on_device(self) -> Self {
        let buffer = match self.buffer {
            Buffer::Input(index) => Buffer::DeviceInput(index),
            Buffer::Output(_) => Buffer::DeviceOutput,
            _ => Buffer::DeviceScratch,
        };
        Self { buffer, ..self }
    }

    pub fn end(self) -> usize {
        self.start + self.len
    }

    /// As many bytes as this span has, in one of a row of places in the scratch buffer that each hold `room`.
    pub(super) fn in_slot(self, slot: usize, room: usize) -> Self {
        Self { buffer: Buffer::Scratch, start: slot * room.next_multiple_of(CUT), len: self.len }
    }

    /// One of `count` nearly equal parts.
    pub(super) fn part(self, index: usize, count: usize) -> Self {
        let cuts = self.len.div_ceil(CUT);
        let offset = |index: usize| self.len.min(CUT * (index * (cuts / count) + index.min(cuts % count)));
        Self { start: self.start + offset(index), len: offset(index + 1) - offset(index), ..self }
    }

    pub(super) fn parts(self, count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| self.part(index, count))
    }

    /// Parts of at most a [`LAP`] for each of `ranks`.
    pub(super) fn laps(self, ranks: usize) -> impl Iterator<Item = Self> {
        self.parts(self.len.div_ceil(LAP * ranks))
    }

    pub(super) fn segments(self) -> impl Iterator<Item = Self> {
        self.segments_of(SEGMENT)
    }

    pub(super) fn segments_of(self, segment: usize) -> impl Iterator<Item = Self> {
        // Unless nothing is forwarded, a span too short for two full segments is still halved, while the halves stay
        // above the eager limit.
        let least = if segment == LONG_SEGMENT { 1 } else { (self.len / (EAGER_MAX + CUT)).clamp(1, 2) };
        let count = (self.len / segment).max(least);
        self.parts(count.min(self.len))
    }
}

/// The blocks, cut into as many laps as the longest needs.
pub(super) fn laps_of(blocks: &[Span]) -> impl Iterator<Item = (Vec<Span>, impl Fn(Span) -> Span)> {
    let count = blocks.iter().map(|block| block.len.div_ceil(LAP)).max().unwrap_or(0);
    (0..count).map(move |lap| {
        let cut = move |span: Span| span.part(lap, count);
        (blocks.iter().copied().map(cut).collect(), cut)
    })
}

/// Scratch room for any lap of any of the blocks.
pub(super) fn lap_room(blocks: &[Span]) -> usize {
    blocks.iter().map(|block| block.len.min(LAP)).max().unwrap_or(0)
}
