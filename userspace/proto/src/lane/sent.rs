//! The record of a packet that was sent, or of a run of like ones.

use crate::ids::PacketNumber;
use crate::piece::Piece;
use crate::tuning::sent::WEIGHT_MIN;
use crate::{Instant, PathId};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Contents {
    /// Nothing but an acknowledgement, which is not itself acknowledged until something else is.
    Ack,
    /// A ping or controls.
    Signal,
    MtuProbe,
    Data(Piece),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    /// That of the first packet.
    pub number: PacketNumber,
    /// More than one only for data, of which each packet has an equal share.
    pub count: u32,
    pub at: Instant,
    pub path: PathId,
    pub datagram: u16,
    pub contents: Contents,
}

impl Sent {
    /// One more than the last number.
    pub fn end(&self) -> u64 {
        self.number.0 + u64::from(self.count)
    }

    pub fn last(&self) -> PacketNumber {
        PacketNumber(self.end() - 1)
    }

    pub fn payload(&self) -> u64 {
        if let Contents::Data(piece) = self.contents { piece.len.into() } else { 0 }
    }

    pub fn weight(&self) -> u64 {
        if let Contents::Data(_) = self.contents { self.payload().max(WEIGHT_MIN * u64::from(self.count)) } else { 0 }
    }

    /// How many of the packets ask for an acknowledgement.
    pub fn eliciting(&self) -> usize {
        if let Contents::Ack = self.contents { 0 } else { self.count as usize }
    }

    /// Grows to take in `next`, the packets that were sent straight after, if they are more of the same chunk.
    #[inline]
    pub fn extend(&mut self, next: &Self) -> bool {
        let (Contents::Data(piece), Contents::Data(more)) = (&mut self.contents, next.contents) else { return false };
        let joins = !piece.ends_chunk
            && (self.at, self.path, self.datagram) == (next.at, next.path, next.datagram)
            && u64::from(piece.len) * u64::from(next.count) == u64::from(more.len) * u64::from(self.count)
            && piece.extend(more);
        if joins {
            (piece.ends_chunk, self.count) = (more.ends_chunk, self.count + next.count);
        }
        joins
    }

    /// Cuts off and returns `count` packets from the front, which must leave some.
    pub fn split_to(&mut self, count: u32) -> Self {
        let mut front = Self { count, ..*self };
        if let Contents::Data(piece) = &mut self.contents {
            let len = piece.len / self.count * count;
            front.contents = Contents::Data(piece.split_to(len.into()).mid_chunk());
        }
        (self.number, self.count) = (PacketNumber(front.end()), self.count - count);
        front
    }

    pub fn one_by_one(mut self) -> impl Iterator<Item = Self> {
        (0..self.count).map(move |_| if self.count > 1 { self.split_to(1) } else { self })
    }
}
