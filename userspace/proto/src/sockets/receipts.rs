//! Which chunks have come by each of the peer's sockets, and when to say so.

use crate::tuning::receipts::REPLY_WAIT;
use crate::wire::{ChunkHeader, Receipt};
use crate::{Instant, SocketId};

#[derive(Debug, Default)]
pub(crate) struct Receipts {
    /// By socket: the number of its last chunk, and whether the peer has yet to be told.
    last: Vec<(u64, bool)>,
    deadline: Option<Instant>,
}

impl Receipts {
    /// False unless the chunk follows the socket's last, or is the first of one that replaces it. So a receipt is true of
    /// all the socket's earlier chunks, and a replayed chunk changes nothing.
    pub fn on_chunk(&mut self, now: Instant, chunk: &ChunkHeader, may_wait: bool) -> bool {
        self.last.resize(self.last.len().max(chunk.socket.index() + 1), (0, false));
        let last = &mut self.last[chunk.socket.index()];
        let follows = chunk.number > last.0 && [0, last.0].contains(&chunk.previous);
        if follows {
            *last = (chunk.number, true);
            self.make_due(if may_wait && self.deadline.is_none() { now + REPLY_WAIT } else { now });
        }
        follows
    }

    fn make_due(&mut self, at: Instant) {
        self.deadline = Some(self.deadline.map_or(at, |deadline| deadline.min(at)));
    }

    pub fn release(&mut self, now: Instant) {
        self.deadline = self.deadline.map(|deadline| deadline.min(now));
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// One that the peer has yet to be told.
    pub fn take(&mut self) -> Option<Receipt> {
        self.deadline?;
        let mut owed = self.last.iter_mut().enumerate().filter(|(_, (_, is_owed))| *is_owed);
        let (socket, (number, is_owed)) = owed.next()?;
        *is_owed = false;
        self.deadline = owed.next().and(self.deadline);
        Some(Receipt { socket: SocketId(socket as u8), number: *number })
    }

    pub fn all(&self) -> impl Iterator<Item = Receipt> {
        self.last.iter().zip(0..).map(|(&(number, _), socket)| Receipt { socket: SocketId(socket), number })
    }
}
