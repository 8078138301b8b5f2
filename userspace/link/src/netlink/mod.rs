//! Asks the kernel about interfaces, routes and neighbours, and hears when they change. It changes nothing but an
//! interface's XDP program.

mod changes;
mod links;
mod routes;

pub use self::links::XdpFeatures;

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkSerializable};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

pub(crate) use changes::{Change, Changes};
pub(crate) use links::{Attached, Vlan, XDP_FLAGS_DRV_MODE, xdp_features};
pub(crate) use routes::Neighbour;

/// The size that netlink's documentation recommends for a read.
const BUFFER_BYTES: usize = 32 * 1024;
/// `nlmsghdr`.
const HEADER: usize = 16;

fn open(protocol: isize, groups: u32) -> io::Result<Socket> {
    let mut socket = Socket::new(protocol)?;
    socket.bind(&SocketAddr::new(0, groups))?;
    // The kernel queues a request's answer before `send` returns, so nothing here has to wait.
    socket.set_non_blocking(true)?;
    Ok(socket)
}

pub(crate) struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::open_for(NETLINK_ROUTE)
    }

    fn open_for(protocol: isize) -> io::Result<Self> {
        Ok(Self { socket: open(protocol, 0)?, buffer: Vec::with_capacity(BUFFER_BYTES) })
    }

    fn request(&mut self, request: &RouteNetlinkMessage, flags: u16) -> io::Result<&[u8]> {
        let mut body = vec![0; NetlinkSerializable::buffer_len(request)];
        request.serialize(&mut body);
        self.exchange(request.message_type(), flags, &body)
    }

    /// Sends one request, and returns the answer with its header.
    fn exchange(&mut self, kind: u16, flags: u16, body: &[u8]) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.buffer.extend(((HEADER + body.len()) as u32).to_ne_bytes());
        self.buffer.extend([kind, NLM_F_REQUEST | flags].map(u16::to_ne_bytes).as_flattened());
        self.buffer.resize(HEADER, 0);
        self.buffer.extend(body);
        self.socket.send(&self.buffer, 0)?;
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, 0)?;
        let (header, answer) = self.buffer.split_at_checked(HEADER).ok_or(io::ErrorKind::InvalidData)?;
        match answer.first_chunk() {
            Some(&code) if code != [0; 4] && header[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() => {
                Err(io::Error::from_raw_os_error(-i32::from_ne_bytes(code)))
            }
            _ => Ok(&self.buffer),
        }
    }
}

impl AsRawFd for Netlink {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
