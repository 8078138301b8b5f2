//! Cutting one socket's bytes into packets.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

use super::PREFIX;
use crate::read_buffer::ReadBuffer;
use braid_fork::Descriptor;

/// The least that is read at once: a batch of small records, or all of a short chunk.
const FIRST_READ: usize = 68 << 10;

/// Buffers that are kept for the next sockets to need one.
const SPARE_BUFFERS: usize = 4;

/// A socket holds a buffer only while it is part-way through a record, so most reads use the one that is in the cache.
pub(super) struct Buffers {
    spare: Vec<ReadBuffer>,
    packet_max: usize,
}

impl Buffers {
    pub fn new(packet_max: usize) -> Self {
        Self { spare: Vec::new(), packet_max }
    }

    fn take(&mut self) -> ReadBuffer {
        self.spare.pop().unwrap_or_else(|| ReadBuffer::new(FIRST_READ.max(2 * PREFIX + self.packet_max)))
    }
}

pub(super) struct Reader {
    pub socket: Descriptor,
    /// The start of a record, and how much of it there is.
    partial: Option<(ReadBuffer, usize)>,
    /// The length of the last record. The next is likely to have it too, and then takes one call.
    last_len: usize,
}

/// The length of the record that `bytes` begin, with its prefix.
fn record_len(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|&prefix| PREFIX + u32::from_le_bytes(prefix) as usize)
}

impl Reader {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, partial: None, last_len: 0 }
    }

    /// Reads until at least one record is whole, or nothing is left. After an error the socket is of no more use.
    pub fn read(&mut self, buffers: &mut Buffers, mut each: impl FnMut(&[u8]) -> bool) -> io::Result<()> {
        let (mut buffer, mut filled) = self.partial.take().unwrap_or_else(|| (buffers.take(), 0));
        loop {
            // Past a long record only the next one's length is read, so that long ones seldom have to be moved.
            let end = (record_len(&buffer[..filled]).unwrap_or(self.last_len) + PREFIX).max(FIRST_READ);
            match recv(self.socket.as_raw_fd(), &mut buffer[filled..end], MsgFlags::MSG_DONTWAIT) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => filled += count,
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(error) => return Err(error.into()),
            }
            let (is_drained, mut start) = (filled < end, 0);
            while let Some(len) = record_len(&buffer[start..filled]) {
                if len - PREFIX > buffers.packet_max {
                    return Err(io::ErrorKind::InvalidData.into());
                } else if start + len > filled {
                    break;
                } else if !each(&buffer[start + PREFIX..start + len]) {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                (start, self.last_len) = (start + len, len);
            }
            if start > 0 {
                buffer.copy_within(start..filled, 0);
                filled -= start;
            }
            if start > 0 || is_drained {
                break;
            }
        }
        if filled > 0 {
            self.partial = Some((buffer, filled));
        } else if buffers.spare.len() < SPARE_BUFFERS {
            buffers.spare.push(buffer);
        }
        Ok(())
    }
}
