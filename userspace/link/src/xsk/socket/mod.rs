//! One AF_XDP socket at work: its memory and four rings, mapped into this process.
//!
//! The kernel has a frame from when it enters the fill or transmit ring until it comes out of the receive or completion
//! ring. `ring` hands out only the other frames, and every `unsafe` block here rests on that.
#![allow(unsafe_code)]

mod handle;
mod mapped;
mod ring;
mod shape;
mod wakeup;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use nix::sys::socket::{MsgFlags, recv};

use self::handle::SEND_FRAMES;
pub(crate) use self::handle::{Handle, LEAST_LOCKED_BYTES, Pages, kernel_has_multi_buffer};
use self::mapped::Mapped;
use self::ring::{Buffers, Inbound, Outbound, Piece, REFILL, Ring};
use self::shape::METADATA_BYTES;
pub(crate) use self::shape::Shape;
use self::wakeup::Wakeup;
use super::frame::{HEADER_ROOM, MAX_HEADERS, UDP_CHECKSUM_AT, UDP_HEADER};
use crate::sys;
use braid_fork::{Descriptor, Mapping};

/// What one copy-mode kick sends unless the budget is raised (`TX_BATCH_SIZE`).
const DEFAULT_BUDGET: usize = 32;
// From linux/if_xdp.h.
const XDP_TX_METADATA: u32 = 1 << 1;
const XDP_TXMD_FLAGS_CHECKSUM: u64 = 1 << 1;

pub(crate) struct Socket {
    inbound: Inbound<Mapped<Piece>, Mapped<AtomicU64>>,
    outbound: Outbound<Mapped<Piece>, Mapped<AtomicU64>>,
    memory: Mapping,
    descriptor: Arc<Descriptor>,
    joined: Joined,
    receive_frames: u32,
    max_datagram: usize,
    shape: Shape,
    has_huge_pages: bool,
    stalled: bool,
    fill_wakeup: Wakeup<u32>,
    tx_wakeup: Wakeup<(u32, u32)>,
}

/// A packet that came in several pieces. They do not lie together, so they are copied.
struct Joined {
    bytes: Vec<u8>,
    is_partial: bool,
}

impl Joined {
    /// Returns the packet with its last piece. One that is too long is cut short, and then fails to parse.
    #[cold]
    fn add(&mut self, piece: &[u8], more: bool) -> Option<&[u8]> {
        if !std::mem::replace(&mut self.is_partial, more) {
            self.bytes.clear();
        }
        self.bytes.extend_from_slice(&piece[..piece.len().min(self.bytes.capacity() - self.bytes.len())]);
        (!more).then_some(&self.bytes)
    }
}

impl Socket {
    /// Takes over where the socket's last user, if it had one, left off. Before Linux 6.4, it must not be bound yet.
    pub(crate) fn adopt(handle: &Handle, max_datagram: usize) -> io::Result<Self> {
        let (socket, shape, frame_size) = (&*handle.socket, handle.shape, handle.shape.frame_size);
        let file = nix::sys::stat::fstat(&handle.memory)?;
        let len = file.st_size as usize;
        let spare = ((len / frame_size) as u32).saturating_sub(SEND_FRAMES);
        let receive_frames = 1 << spare.checked_ilog2().ok_or(io::ErrorKind::InvalidData)?;
        let (rx, fill) = (Mapped::rx(socket, receive_frames)?, Mapped::fill(socket, receive_frames)?);
        let buffers = Buffers {
            start: receive_frames as usize * frame_size,
            frames: SEND_FRAMES as usize,
            frame_size,
            span: (HEADER_ROOM + max_datagram).div_ceil(frame_size),
        };
        Ok(Self {
            inbound: Inbound::resume(rx, fill, receive_frames, frame_size).ok_or(io::ErrorKind::InvalidData)?,
            outbound: Outbound::resume(
                Mapped::tx(socket, SEND_FRAMES)?,
                Mapped::completions(socket, SEND_FRAMES)?,
                buffers,
            ),
            memory: Mapping::new(&handle.memory, 0, len)?,
            descriptor: handle.socket.clone(),
            joined: Joined { bytes: Vec::with_capacity(MAX_HEADERS + max_datagram), is_partial: false },
            receive_frames,
            max_datagram,
            shape,
            has_huge_pages: file.st_blksize >= 1 << 20,
            stalled: false,
            fill_wakeup: Wakeup::default(),
            tx_wakeup: Wakeup::default(),
        })
    }

    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    /// In words.
    pub(crate) fn mode(&self) -> String {
        let Shape { zero_copy, busy_poll, offloads_checksum, .. } = self.shape;
        let aids =
            [(self.has_huge_pages, "huge pages"), (busy_poll, "busy polling"), (offloads_checksum, "checksum offload")];
        let aids = aids.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect::<Vec<_>>().join(", ");
        let mode = if zero_copy { "zero-copy mode" } else { "copy mode" };
        if aids.is_empty() { mode.into() } else { format!("{mode} ({aids})") }
    }

    /// How many datagrams of full size can wait unread.
    pub(crate) fn capacity(&self) -> usize {
        (self.receive_frames - REFILL) as usize / self.shape.pieces(self.max_datagram)
    }

    /// The next buffer to send: [`HEADER_ROOM`], and then the payload's place.
    #[inline(always)]
    fn buffer(&mut self) -> Option<&mut [u8]> {
        let (start, len) = (self.outbound.next_buffer()?, HEADER_ROOM + self.max_datagram);
        assert!(start <= self.memory.len() - len, "the kernel completes only what was sent");
        // SAFETY: the range is in the mapping, and its frames are free for as long as `self` is borrowed.
        Some(unsafe { std::slice::from_raw_parts_mut(self.memory.start().add(start).as_ptr(), len) })
    }

    #[inline]
    pub(crate) fn slot(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.buffer()?[HEADER_ROOM..])
    }

    /// Queues the slot's first `len` bytes. `prefix` writes their headers at the end of the room, and says how many.
    #[inline]
    pub(crate) fn commit(&mut self, len: usize, prefix: impl FnOnce(&mut [u8; HEADER_ROOM], &[u8]) -> usize) {
        let is_offloaded = self.shape.offloads_checksum;
        let (room, payload) = self.buffer().and_then(<[u8]>::split_first_chunk_mut).expect("a commit follows a slot");
        let headers = prefix(room, &payload[..len]);
        if is_offloaded {
            let metadata = &mut room[HEADER_ROOM - headers - METADATA_BYTES..];
            let start_and_offset = [headers - UDP_HEADER, UDP_CHECKSUM_AT].map(|at| (at as u16).to_ne_bytes());
            metadata[..8].copy_from_slice(&XDP_TXMD_FLAGS_CHECKSUM.to_ne_bytes());
            metadata[8..12].copy_from_slice(start_and_offset.as_flattened());
        }
        self.outbound.commit(HEADER_ROOM - headers, HEADER_ROOM + len, if is_offloaded { XDP_TX_METADATA } else { 0 });
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.outbound.unsent() > 0
    }

    /// At the last flush, the interface was down or gone, or its driver was resetting it.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.outbound.publish();
        self.stalled = false;
        // In copy mode, and under busy polling, the call itself does the sending.
        let always = !self.shape.zero_copy || self.shape.busy_poll;
        if always || self.tx_wakeup.is_due(self.outbound.tx.needs_wakeup(), self.outbound.position()) {
            self.kick()?;
        }
        self.outbound.note_taken();
        self.outbound.reclaim();
        Ok(())
    }

    fn kick(&mut self) -> io::Result<()> {
        // EAGAIN means a spent budget or a full NIC. Only the first is worth another call, so they are counted.
        let mut budgets = self.outbound.unsent() / DEFAULT_BUDGET;
        for _ in 0..=self.outbound.unsent().min(SEND_FRAMES as usize) {
            let Err(error) = sys::kick(self) else { break };
            self.tx_wakeup.forget();
            match error.raw_os_error() {
                // The device dropped one frame, and the rest wait.
                Some(libc::EBUSY) if !self.shape.zero_copy => {}
                Some(libc::EAGAIN) if budgets > 0 => budgets -= 1,
                Some(libc::EAGAIN | libc::EBUSY | libc::EINTR | libc::ENOBUFS | libc::ENOMEM) => break,
                // Only a zero-copy driver answers EINVAL, while it resets its queues.
                Some(libc::ENETDOWN | libc::ENXIO | libc::EINVAL) => {
                    self.stalled = true;
                    break;
                }
                _ => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads up to a batch of frames, hands each whole packet to `each`, and returns how many frames that was.
    #[inline]
    pub(crate) fn receive(&mut self, thorough: bool, mut each: impl FnMut(&[u8])) -> usize {
        if self.shape.busy_poll {
            // A driver that is down says so to the sender.
            let _ = recv(self.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
        }
        if thorough {
            self.fill_wakeup.forget();
            self.tx_wakeup.forget();
        }
        let (memory, size, joined) = (self.memory.start(), self.memory.len(), &mut self.joined);
        let count = self.inbound.receive(|start, len, more| {
            assert!(start.saturating_add(len) <= size, "the kernel fills only the socket's frames");
            // SAFETY: the range is in the mapping, and the kernel gets the frame back only after this returns.
            let piece = unsafe { std::slice::from_raw_parts(memory.add(start).as_ptr(), len) };
            if let Some(packet) = if more || joined.is_partial { joined.add(piece, more) } else { Some(piece) } {
                each(packet);
            }
        });
        if self.shape.zero_copy && self.fill_wakeup.is_due(self.inbound.fill.needs_wakeup(), self.inbound.position()) {
            // Polling is the call that wakes the driver; what it finds is of no interest.
            let _ = sys::readable([self.as_raw_fd()]);
        }
        count
    }

    /// Sends what the socket's last user left in its ring, so that the next one does not.
    pub(crate) fn send_leftovers(mut self) -> io::Result<()> {
        if self.has_unsent() { self.kick() } else { Ok(()) }
    }

    /// Erases every trace of earlier packets, unless the kernel still has some to send. Nothing may be steered here.
    pub(crate) fn wipe(self) -> io::Result<()> {
        if !self.outbound.is_idle() {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        (0..self.receive_frames).for_each(|index| self.inbound.rx.entry(index).set(0, 0, 0));
        (0..SEND_FRAMES).for_each(|index| self.outbound.tx.entry(index).set(0, 0, 0));
        // SAFETY: this is the whole mapping, and no reference into it is left.
        unsafe { self.memory.start().write_bytes(0, self.memory.len()) };
        Ok(())
    }
}

impl AsRawFd for Socket {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}
