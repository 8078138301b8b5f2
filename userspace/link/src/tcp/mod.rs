//! The TCP link: records on connected sockets, each of which carries them one way. A record is its length and a packet.
//!
//! The caller connects the sockets, and bounds what it sends on each. Nothing here blocks.

mod reader;
mod writer;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;

use self::reader::{Buffers, Reader};
use self::writer::Writer;
use crate::sys::read_option;
use braid_fork::Descriptor;

/// Bytes of a record's length.
const PREFIX: usize = 4;

/// After a record, every call looks for the next for this long. Otherwise a look would slow other links' round trips,
/// so there is one only in each [`LOOK_EVERY`].
const LINGER: Duration = Duration::from_millis(5);
const LOOK_EVERY: Duration = Duration::from_micros(100);

/// Sockets served in one call, so that what they brought is acknowledged soon.
const EVENTS: usize = 8;

/// Set in the token of a socket that sends.
const OUTGOING: u64 = 1 << 63;

/// A socket that sends: the caller's numbers for its peer, and for it among that peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outlet {
    pub peer: u32,
    pub number: u8,
}

impl Outlet {
    fn token(self) -> u64 {
        OUTGOING | u64::from(self.peer) << 8 | u64::from(self.number)
    }

    fn of(token: u64) -> Self {
        Self { peer: (token >> 8) as u32, number: token as u8 }
    }
}

fn packet_len(parts: [&[u8]; 3]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

pub struct Tcp {
    epoll: Epoll,
    readers: Slab<Reader>,
    buffers: Buffers,
    writers: HashMap<Outlet, Writer>,
    unflushed: Vec<Outlet>,
    broken: Vec<Outlet>,
    next_look: Instant,
    lingers_until: Instant,
    /// Of whole records, since the link opened.
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl Tcp {
    /// A socket that brings a packet longer than `packet_max` is closed.
    pub fn new(packet_max: usize) -> io::Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            readers: Slab::new(),
            buffers: Buffers::new(packet_max),
            writers: HashMap::new(),
            unflushed: Vec::new(),
            broken: Vec::new(),
            next_look: Instant::now(),
            lingers_until: Instant::now(),
            bytes_sent: 0,
            bytes_received: 0,
        })
    }

    /// What a sleeper registers, edge-triggered. A thorough receive that finds nothing has drained it.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    pub fn incoming(&self) -> usize {
        self.readers.len()
    }

    /// Takes a socket that does not block.
    pub fn add_incoming(&mut self, socket: Descriptor) -> io::Result<()> {
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.readers.vacant_key() as u64))?;
        self.readers.insert(Reader::new(socket));
        Ok(())
    }

    /// Likewise.
    pub fn add_outgoing(&mut self, outlet: Outlet, socket: Descriptor) -> io::Result<()> {
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLRDHUP, outlet.token()))?;
        self.writers.insert(outlet, Writer::new(socket)?);
        Ok(())
    }

    pub fn is_open(&self, outlet: Outlet) -> bool {
        self.writers.contains_key(&outlet)
    }

    pub fn source_port(&self, outlet: Outlet) -> Option<u16> {
        self.writers.get(&outlet).map(|writer| writer.source.port())
    }

    /// The kernel's moving average.
    pub fn rtt(&self, outlet: Outlet) -> Option<Duration> {
        let mut info = [0u32; std::mem::offset_of!(libc::tcp_info, tcpi_rtt) / 4 + 1];
        read_option(&self.writers.get(&outlet)?.socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info).ok()?;
        info.last().map(|&micros| Duration::from_micros(micros.into()))
    }

    /// Drops what the socket has not sent.
    pub fn close(&mut self, outlet: Outlet) {
        if let Some(writer) = self.writers.remove(&outlet) {
            // A child that has yet to `exec` may hold the socket open.
            let _ = self.epoll.delete(&writer.socket);
        }
        self.broken.retain(|&broken| broken != outlet);
    }

    /// An outlet that has failed, or whose peer has closed it.
    pub fn take_broken(&mut self) -> Option<Outlet> {
        self.broken.pop()
    }

    /// Sends a packet that is in parts, straight from them. What the kernel does not take is copied, and goes later.
    pub fn send(&mut self, outlet: Outlet, tos: u8, parts: [&[u8]; 3]) {
        self.bytes_sent += (PREFIX + packet_len(parts)) as u64;
        self.write(outlet, |writer| writer.mark(tos).and_then(|()| writer.send(parts)));
    }

    /// Like [`send`](Self::send), but it copies the packet and keeps it for the next [`flush`](Self::flush).
    pub fn send_later(&mut self, outlet: Outlet, tos: u8, parts: [&[u8]; 3]) {
        if let Some(writer) = self.writer_to_flush(outlet, tos) {
            writer.keep(parts, 0);
            self.bytes_sent += (PREFIX + packet_len(parts)) as u64;
        }
    }

    /// Keeps a packet for the next [`flush`](Self::flush). `fill` gets `room` bytes, and returns how many it used. The
    /// packet is lost if the socket is far behind.
    pub fn queue(&mut self, outlet: Outlet, tos: u8, room: usize, fill: impl FnOnce(&mut [u8]) -> usize) {
        self.bytes_sent += self.writer_to_flush(outlet, tos).map_or(0, |writer| writer.queue(room, fill)) as u64;
    }

    fn writer_to_flush(&mut self, outlet: Outlet, tos: u8) -> Option<&mut Writer> {
        let writer = self.writers.get_mut(&outlet)?;
        let _ = writer.mark(tos);
        if !self.unflushed.contains(&outlet) {
            self.unflushed.push(outlet);
        }
        Some(writer)
    }

    pub fn flush(&mut self) {
        while let Some(outlet) = self.unflushed.pop() {
            self.write(outlet, Writer::flush);
        }
    }

    fn write(&mut self, outlet: Outlet, act: impl FnOnce(&mut Writer) -> io::Result<()>) {
        let Some(writer) = self.writers.get_mut(&outlet) else { return };
        let outcome = act(writer).and_then(|()| {
            let is_behind = writer.is_behind();
            if std::mem::replace(&mut writer.awaits_room, is_behind) != is_behind {
                let room = if is_behind { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
                self.epoll
                    .modify(&writer.socket, &mut EpollEvent::new(EpollFlags::EPOLLRDHUP | room, outlet.token()))?;
            }
            Ok(())
        });
        if outcome.is_err() {
            self.close(outlet);
            self.broken.push(outlet);
        }
    }

    /// Hands a bounded batch of packets to `each`, which returns false to have that packet's socket closed. Returns whether
    /// anything happened.
    pub fn receive(&mut self, now: Instant, thorough: bool, mut each: impl FnMut(&[u8]) -> bool) -> bool {
        let is_due = thorough || now < self.lingers_until || now >= self.next_look;
        if !is_due || (self.readers.is_empty() && self.writers.is_empty()) {
            return false;
        }
        self.next_look = now + LOOK_EVERY;
        let mut events = [EpollEvent::empty(); EVENTS];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            self.lingers_until = now + LINGER;
            if event.data() & OUTGOING == 0 {
                self.read(event.data() as usize, &mut each);
            } else if event.events() == EpollFlags::EPOLLOUT {
                self.write(Outlet::of(event.data()), Writer::flush);
            } else {
                self.write(Outlet::of(event.data()), |_| Err(io::ErrorKind::BrokenPipe.into()));
            }
        }
        count > 0
    }

    fn read(&mut self, place: usize, each: &mut impl FnMut(&[u8]) -> bool) {
        let count = |packet: &[u8]| {
            self.bytes_received += (PREFIX + packet.len()) as u64;
            each(packet)
        };
        if self.readers.get_mut(place).is_some_and(|reader| reader.read(&mut self.buffers, count).is_err()) {
            let _ = self.epoll.delete(&self.readers.remove(place).socket);
        }
    }
}

#[cfg(test)]
mod tests;
