//! Reads a listener in batches, and cuts apart what GRO joined.

use std::io;

use super::Listener;
use super::calls::{self, MAX_MESSAGES};
use crate::error::During;
use crate::read_buffer::ReadBuffer;
use crate::{Arrival, BATCH, LinkError, congestion_experienced};

/// The largest message, and five cache lines so that the buffers do not all start in one cache set.
const BUFFER_BYTES: usize = (64 << 10) + 5 * 64;

pub(crate) struct Receiver {
    buffers: ReadBuffer,
    /// Messages to ask for: fewer while each holds many datagrams, so that a batch stays in the cache.
    messages: usize,
    bytes_received: u64,
}

impl Receiver {
    pub(crate) fn new() -> Self {
        Self { buffers: ReadBuffer::new(MAX_MESSAGES * BUFFER_BYTES), messages: MAX_MESSAGES, bytes_received: 0 }
    }

    /// Returns the number of datagrams, which is 0 only if the socket is empty.
    pub(crate) fn receive(
        &mut self,
        listener: &Listener,
        each: &mut impl FnMut(&[u8], Arrival),
    ) -> Result<usize, LinkError> {
        let mut datagrams = 0;
        let buffers = self.buffers.chunks_exact_mut(BUFFER_BYTES).take(self.messages);
        let result = calls::receive(listener, buffers, |message| {
            let congestion_experienced = congestion_experienced(message.tos);
            let arrival = Arrival { source: message.from, steered: false, congestion_experienced };
            self.bytes_received += message.bytes.len() as u64;
            datagrams += usize::from(message.bytes.is_empty());
            for datagram in message.bytes.chunks(message.segment.unwrap_or(usize::MAX).max(1)) {
                each(datagram, arrival);
                datagrams += 1;
            }
        });
        match result {
            Ok(messages) => self.messages = (BATCH * messages).div_ceil(datagrams.max(1)).clamp(1, MAX_MESSAGES),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error).during("receive from a UDP socket"),
        }
        Ok(datagrams)
    }

    pub(crate) fn bytes_received(&self) -> u64 {
        self.bytes_received
    }
}
