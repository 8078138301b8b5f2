//! The kernel sockets that hold a link's listening ports.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{SOL_SOCKET, SOL_UDP, c_int};

use crate::LinkError;
use crate::error::During;
use crate::socket;
use crate::sys::{option, select_by, set_option};
use braid_fork::Descriptor;

/// The kernel doubles this. Full of datagrams, it then holds about as much as the AF_XDP receive ring.
const RECEIVE_BUFFER: c_int = 8 << 20;
/// Beside the payload in a packet's allocation: padding, headers and `skb_shared_info` (64 + 42 + 320), rounded up.
const ALLOCATION_OVERHEAD: usize = 512;
/// `sk_buff` itself, about 256 bytes by configuration, rounded up.
const SK_BUFF: usize = 320;

/// Where a datagram says which of a port's sockets it is for: in the payload's byte at `offset`, shifted right.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    pub offset: u32,
    pub shift: u32,
}

impl Selector {
    /// In classic BPF, which needs no privileges.
    fn program(self) -> [libc::sock_filter; 3] {
        use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_K, BPF_LD, BPF_RET, BPF_RSH};
        [(BPF_LD | BPF_B | BPF_ABS, self.offset), (BPF_ALU | BPF_RSH | BPF_K, self.shift), (BPF_RET | BPF_A, 0)]
            .map(|(code, k)| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k })
    }
}

pub(crate) struct Listener {
    /// Also a path's, where ports are scarce.
    pub(super) socket: Arc<Descriptor>,
    address: SocketAddr,
    granted_buffer: usize,
}

impl Listener {
    /// Takes the first free port of `ports`, or any port.
    pub(crate) fn bind(ip: IpAddr, ports: Option<&RangeInclusive<u16>>) -> Result<Self, LinkError> {
        Self::new(match ports {
            Some(ports) => first_free(ip, ports)?,
            None => socket::bind(SocketAddr::new(ip, 0), None).during("bind a UDP socket")?,
        })
    }

    /// Another socket on this port. The kernel numbers them in the order of their making.
    ///
    /// The port is opened to sharing only now, and `bind` never asks to share, so no two links meet on one by chance.
    pub(crate) fn sibling(&self, selector: Selector) -> Result<Self, LinkError> {
        let shared = set_option(self, SOL_SOCKET, libc::SO_REUSEPORT, 1);
        let socket =
            shared.and_then(|()| socket::bind(self.address, Some(libc::SO_REUSEPORT))).during("share a UDP port")?;
        if let Err(error) = select_by(&socket, &selector.program()) {
            tracing::info!(
                "the kernel refuses to choose among a port's sockets ({error}), so engines pass datagrams on"
            );
        }
        Self::new(socket)
    }

    fn new(socket: Descriptor) -> Result<Self, LinkError> {
        let address = socket::address(&socket).during("read a socket's port")?;
        match address {
            SocketAddr::V4(_) => set_option(&socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 1),
            SocketAddr::V6(_) => set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1),
        }
        .during("ask for the ECN bits of datagrams")?;
        if let Err(error) = set_option(&socket, SOL_UDP, libc::UDP_GRO, 1) {
            tracing::info!("the kernel refuses UDP_GRO ({error}), so datagrams are received one by one");
        }
        set_option(&socket, SOL_SOCKET, libc::SO_RCVBUFFORCE, RECEIVE_BUFFER)
            .or_else(|_| set_option(&socket, SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER))
            .during("size a receive buffer")?;
        let granted = option(&socket, SOL_SOCKET, libc::SO_RCVBUF).during("read a receive buffer's size")?;
        Ok(Self { socket: Arc::new(socket), address, granted_buffer: granted as usize })
    }

    pub(crate) fn port(&self) -> u16 {
        self.address.port()
    }

    /// How many datagrams of this size can wait unread.
    pub(crate) fn capacity(&self, datagram: usize) -> usize {
        let charge = (datagram + ALLOCATION_OVERHEAD).next_power_of_two() + SK_BUFF;
        // Up to a quarter stays charged for datagrams that were already read (`udp_rmem_release`).
        (self.granted_buffer / 4 * 3 / charge).max(1)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Listener {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

fn first_free(ip: IpAddr, ports: &RangeInclusive<u16>) -> Result<Descriptor, LinkError> {
    let mut cause = io::ErrorKind::AddrInUse.into();
    for port in ports.clone() {
        match socket::bind(SocketAddr::new(ip, port), None) {
            Err(error) if socket::is_taken(&error) => cause = error,
            result => return result.during("bind a UDP socket"),
        }
    }
    Err(LinkError::NoFreePort { ip, first: *ports.start(), last: *ports.end(), cause: Arc::new(cause) })
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, UdpSocket};

    use super::*;

    #[test]
    fn the_kernels_default_buffer_holds_the_stated_capacity_while_it_is_being_read() {
        let sender = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        for len in [548, 1472, 3470, 8972] {
            let mut listener = Listener::bind(Ipv4Addr::LOCALHOST.into(), None).unwrap();
            set_option(&listener, SOL_SOCKET, libc::SO_RCVBUF, 212_992).unwrap();
            listener.granted_buffer = option(&listener, SOL_SOCKET, libc::SO_RCVBUF).unwrap() as usize;
            let socket = UdpSocket::from(listener.as_fd().try_clone_to_owned().unwrap());
            socket.set_read_timeout(Some(std::time::Duration::from_secs(5))).unwrap();
            let capacity = listener.capacity(len);
            assert!(capacity >= 16);
            let mut datagram = vec![0; len];
            for sent in 0..4 * capacity {
                if sent >= capacity {
                    socket.recv(&mut datagram).unwrap();
                }
                sender.send_to(&datagram, listener.address).unwrap();
            }
            (0..capacity).for_each(|_| assert_eq!(socket.recv(&mut datagram).unwrap(), len));
        }
    }
}
