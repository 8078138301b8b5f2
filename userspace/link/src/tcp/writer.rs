//! Writing records to one socket, and keeping what the kernel has no room for.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, sendmsg, setsockopt, sockopt};

use super::{PREFIX, packet_len};
use crate::sys::set_option;
use crate::udp::address;
use braid_fork::Descriptor;

/// Packets that are queued behind this much are lost, as they would be at a full port.
const QUEUED_MAX: usize = 256 << 10;

/// A socket whose bytes get no acknowledgement for this long breaks, so that one on another path can replace it.
const SILENCE_MILLIS: u32 = 2000;

pub(super) struct Writer {
    pub socket: Descriptor,
    pub source: SocketAddr,
    tos: u8,
    unsent: VecDeque<u8>,
    scratch: Vec<u8>,
    /// It is registered for the kernel to say when there is some.
    pub awaits_room: bool,
}

fn prefix(parts: [&[u8]; 3]) -> [u8; PREFIX] {
    (packet_len(parts) as u32).to_le_bytes()
}

impl Writer {
    pub fn new(socket: Descriptor) -> io::Result<Self> {
        setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
        setsockopt(&socket, sockopt::TcpUserTimeout, &SILENCE_MILLIS)?;
        let source = address(&socket)?;
        Ok(Self { socket, source, tos: 0, unsent: VecDeque::new(), scratch: Vec::new(), awaits_room: false })
    }

    pub fn is_behind(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn mark(&mut self, tos: u8) -> io::Result<()> {
        match std::mem::replace(&mut self.tos, tos) {
            before if before == tos => Ok(()),
            _ if self.source.is_ipv4() => set_option(&self.socket, libc::IPPROTO_IP, libc::IP_TOS, tos.into()),
            _ => set_option(&self.socket, libc::IPPROTO_IPV6, libc::IPV6_TCLASS, tos.into()),
        }
    }

    pub fn send(&mut self, parts @ [head, payload, trailer]: [&[u8]; 3]) -> io::Result<()> {
        self.flush()?;
        let prefix = prefix(parts);
        let taken =
            if self.is_behind() { 0 } else { self.write(&[&prefix, head, payload, trailer].map(IoSlice::new))? };
        self.keep(parts, taken);
        Ok(())
    }

    /// Keeps a packet's record, less the first bytes of it that were `taken`.
    pub fn keep(&mut self, parts @ [head, payload, trailer]: [&[u8]; 3], mut taken: usize) {
        for part in [&prefix(parts), head, payload, trailer] {
            self.unsent.extend(&part[taken.min(part.len())..]);
            taken = taken.saturating_sub(part.len());
        }
    }

    /// Returns the record's length.
    pub fn queue(&mut self, room: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> usize {
        if self.unsent.len() > QUEUED_MAX {
            return 0;
        }
        self.scratch.resize(self.scratch.len().max(room), 0);
        let len = fill(&mut self.scratch[..room]);
        self.unsent.extend((len as u32).to_le_bytes());
        self.unsent.extend(&self.scratch[..len]);
        PREFIX + len
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_behind() {
            let (front, back) = self.unsent.as_slices();
            let taken = self.write(&[IoSlice::new(front), IoSlice::new(back)])?;
            self.unsent.drain(..taken);
            if self.unsent.is_empty() {
                self.unsent.shrink_to(QUEUED_MAX);
            }
        }
        Ok(())
    }

    fn write(&self, parts: &[IoSlice]) -> io::Result<usize> {
        match sendmsg::<()>(self.socket.as_raw_fd(), parts, &[], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL, None)
        {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
            outcome => Ok(outcome?),
        }
    }
}
