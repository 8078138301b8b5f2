//! Names for the parts of an outgoing message.

use std::ops::Range;

use crate::PathId;

/// Names a message while it is unfinished. The serial tells it from a later one in the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    pub slot: u32,
    pub serial: u32,
}

/// A range of one message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub(crate) message: Handle,
    pub offset: u64,
    pub len: u32,
    /// It was sent as a copy. Its loss calls for no repair, since the original is either delivered or repaired.
    pub(crate) redundant: bool,
    /// It takes in a chunk's last packet.
    pub ends_chunk: bool,
}

impl Piece {
    pub(crate) fn range(self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    pub(crate) fn of(message: Handle, range: Range<u64>) -> Self {
        Self {
            message,
            offset: range.start,
            len: (range.end - range.start) as u32,
            redundant: false,
            ends_chunk: false,
        }
    }

    pub fn mid_chunk(self) -> Self {
        Self { ends_chunk: false, ..self }
    }

    /// Grows to take in `next`, if that follows directly.
    pub fn extend(&mut self, next: Self) -> bool {
        let alike = self.message == next.message && self.redundant == next.redundant;
        let follows = alike && self.range().end == next.offset && self.len < 1 << 30;
        if follows {
            self.len += next.len;
        }
        follows
    }

    /// Cuts off and returns up to `len` bytes from the front.
    pub fn split_to(&mut self, len: u64) -> Self {
        let front = Self { len: len.min(self.len.into()) as u32, ..*self };
        self.offset += u64::from(front.len);
        self.len -= front.len;
        front
    }
}

/// Why a piece is being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    First,
    Repair,
    /// The same bytes are in flight on this path.
    Copy(PathId),
}
