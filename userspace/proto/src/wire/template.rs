//! The head of a packet in the middle of a chunk, from which that of the next follows without writing or parsing one.

use super::{DATA_HEADER, HEADER};

const NUMBER_AT: usize = 12;
/// The offset has 48 bits. No offset within a message carries out of them, so it can be added to as 64.
const OFFSET_AT: usize = HEADER + 14;

/// A header and a data frame, with nothing between them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Template([u8; Self::LEN]);

impl Template {
    pub const LEN: usize = HEADER + DATA_HEADER;

    pub fn of(packet: &[u8]) -> Option<Self> {
        packet.first_chunk().copied().map(Self)
    }

    /// Moves on to the packet that follows one with this much payload.
    #[inline]
    pub fn advance(&mut self, payload: usize) {
        self.add::<NUMBER_AT>(1);
        self.add::<OFFSET_AT>(payload as u64);
    }

    #[inline]
    fn add<const AT: usize>(&mut self, step: u64) {
        let field = self.0[AT..].first_chunk_mut().expect("the field lies within the head");
        *field = u64::from_le_bytes(*field).wrapping_add(step).to_le_bytes();
    }

    #[inline]
    pub fn begins(&self, packet: &[u8]) -> bool {
        // Compared whole, 46 bytes would cost a call.
        packet.get(..Self::LEN).is_some_and(|head| head[..32] == self.0[..32] && head[30..] == self.0[30..])
    }

    #[inline]
    pub fn write(&self, buffer: &mut [u8]) {
        buffer[..Self::LEN].copy_from_slice(&self.0);
    }
}
