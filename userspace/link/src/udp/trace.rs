//! Probes with a short time to live, which show the switches that a source port's datagrams pass. They need no privileges.
//!
//! A socket with `IP_RECVERR` fails its next send after each ICMP error, so a data socket never gets that option. Each
//! probe has a socket of its own on the same port, connected to the peer: the kernel gives an error to the closest match.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SO_REUSEADDR, SOL_SOCKET, c_int};
use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, SockaddrStorage, bind, connect,
    recvmsg, sendmsg,
};

use super::Paths;
use crate::egress::tie_udp;
use crate::socket;
use crate::sys::{option, set_option};
use crate::{LinkInfo, LinkKind};
use braid_fork::Descriptor;

/// Where a probe goes that may reach the peer's host (RFC 863). Nothing listens there, so the host says that it arrived.
const DISCARD_PORT: u16 = 9;
/// Type and code of "time exceeded in transit" and "port unreachable" (RFC 792 and RFC 4443).
const ICMP_EXPIRED: (u8, u8) = (11, 0);
const ICMP_NO_PORT: (u8, u8) = (3, 3);
const ICMP6_EXPIRED: (u8, u8) = (3, 0);
const ICMP6_NO_PORT: (u8, u8) = (1, 4);

/// Sends probes for one link, from any thread. It does not keep the link's ports open.
#[derive(Debug)]
pub struct Tracer {
    nic: LinkInfo,
    egress: Option<u32>,
    kind: LinkKind,
    /// Each with its port and path.
    sources: Vec<(u16, u8, Weak<Descriptor>)>,
}

/// One probe that is on its way.
pub struct Probe(Descriptor);

/// What came of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Echo {
    /// It expired at the switch with this address.
    Hop(IpAddr),
    /// It got to the peer's host.
    Arrived,
}

impl Tracer {
    pub(crate) fn new(info: &LinkInfo, kind: LinkKind, paths: &Paths) -> Self {
        let source = |path: usize| (paths.port(path as u8), path as u8, Arc::downgrade(paths.shared_socket(path)));
        // A second socket on a listening port would take datagrams from it.
        let only_sends = |(port, ..): &(u16, _, _)| ![info.plain_port, info.steered_port].contains(port);
        let sources = (0..paths.len()).map(source).filter(only_sends).collect();
        Self { nic: info.clone(), egress: info.egress.filter(|_| paths.untied().is_none()), kind, sources }
    }

    /// The source ports that can be traced.
    pub fn ports(&self) -> Vec<u16> {
        self.sources.iter().map(|(port, ..)| *port).collect()
    }

    /// Asks what lies `ttl` hops towards `host` on any one route. It never reaches a port of the peer's.
    pub fn sound(&self, host: IpAddr, ttl: u8) -> io::Result<Probe> {
        let (probe, to) = (socket::bind(SocketAddr::new(self.nic.ip, 0), None)?, SocketAddr::new(host, DISCARD_PORT));
        self.listen(&probe, to)?;
        send(&probe, to, ttl).map(|()| Probe(probe))
    }

    /// Asks what lies `ttl` hops along the route of the data that goes from `port` to a peer. The peer must be further
    /// off than that, or it gets an empty datagram.
    pub fn trace(
        &self,
        port: u16,
        steered: SocketAddr,
        [plain_port, tcp_port]: [u16; 2],
        ttl: u8,
    ) -> io::Result<Probe> {
        if self.kind == LinkKind::Tcp {
            return self.call(port, SocketAddr::new(steered.ip(), tcp_port), ttl);
        }
        let found = self.sources.iter().find(|(own, ..)| *own == port);
        let found = found.and_then(|(_, path, source)| Some((*path, source.upgrade()?)));
        let (path, source) = found.ok_or(io::ErrorKind::NotConnected)?;
        let by_xdp = self.kind == LinkKind::Xdp && !self.nic.is_kernel_path(path);
        let sharing = option(&*source, SOL_SOCKET, SO_REUSEADDR)?;
        set_option(&*source, SOL_SOCKET, SO_REUSEADDR, 1)?;
        let probe = socket::bind(SocketAddr::new(self.nic.ip, port), Some(SO_REUSEADDR));
        set_option(&*source, SOL_SOCKET, SO_REUSEADDR, sharing)?;
        let probe = probe?;
        let to = if by_xdp { steered } else { SocketAddr::new(steered.ip(), plain_port) };
        self.listen(&probe, to)?;
        // A switch may hash IPv6's flow label. AF_XDP's frames have the source port there; the kernel labels a
        // connected socket's datagrams at random, so only the data socket itself can give its own label.
        match to {
            SocketAddr::V6(_) if by_xdp => send(&probe, label_flow(&probe, port, to)?, ttl)?,
            _ => send(&source, to, ttl)?,
        }
        Ok(Probe(probe))
    }

    /// Switches hash the protocol too, so a TCP socket's route shows only to a SYN.
    fn call(&self, port: u16, to: SocketAddr, ttl: u8) -> io::Result<Probe> {
        let (family, level, limit) = match to {
            SocketAddr::V4(_) => (AddressFamily::Inet, IPPROTO_IP, libc::IP_TTL),
            SocketAddr::V6(_) => (AddressFamily::Inet6, IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
        };
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let probe = Descriptor::new(|| nix::sys::socket::socket(family, SockType::Stream, flags, None))?;
        set_option(&probe, level, limit, ttl.into())?;
        set_option(&probe, SOL_SOCKET, SO_REUSEADDR, 1)?;
        self.nic.tie(&probe, to.ip())?;
        bind(probe.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(self.nic.ip, port)))?;
        match connect_for_errors(&probe, label_flow(&probe, port, to)?) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Probe(probe)),
        }
    }

    fn listen(&self, probe: &Descriptor, to: SocketAddr) -> io::Result<()> {
        self.egress.map_or(Ok(()), |ifindex| tie_udp(probe, self.nic.ip, ifindex))?;
        connect_for_errors(probe, to)
    }
}

fn connect_for_errors(probe: &Descriptor, to: SocketAddr) -> io::Result<()> {
    match to {
        SocketAddr::V4(_) => set_option(probe, IPPROTO_IP, libc::IP_RECVERR, 1)?,
        SocketAddr::V6(_) => set_option(probe, IPPROTO_IPV6, libc::IPV6_RECVERR, 1)?,
    }
    Ok(connect(probe.as_raw_fd(), &SockaddrStorage::from(to))?)
}

/// `to`, such that what the socket sends there has its source `port` for IPv6's flow label, and so the route that was traced.
pub fn label_flow(socket: &Descriptor, port: u16, to: SocketAddr) -> io::Result<SocketAddr> {
    let SocketAddr::V6(to) = to else { return Ok(to) };
    set_option(socket, IPPROTO_IPV6, libc::IPV6_FLOWINFO_SEND, 1)?;
    Ok(SocketAddrV6::new(*to.ip(), to.port(), u32::from(port).to_be(), 0).into())
}

fn send(socket: &Descriptor, to: SocketAddr, ttl: u8) -> io::Result<()> {
    let ttl = c_int::from(ttl);
    let limit = if to.is_ipv4() { ControlMessage::Ipv4Ttl(&ttl) } else { ControlMessage::Ipv6HopLimit(&ttl) };
    let to = SockaddrStorage::from(to);
    sendmsg(socket.as_raw_fd(), &[IoSlice::new(&[])], &[limit], MsgFlags::MSG_DONTWAIT, Some(&to))?;
    Ok(())
}

impl Probe {
    /// The answer, if it has come. Other errors, such as those about the data's size, are passed over.
    pub fn echo(&self) -> Option<Echo> {
        let mut control = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        loop {
            let mut quoted = [IoSliceMut::new(&mut [])];
            let error = recvmsg::<()>(self.0.as_raw_fd(), &mut quoted, Some(&mut control), flags).ok()?;
            if let Some(echo) = error.cmsgs().ok()?.find_map(read) {
                return Some(echo);
            }
        }
    }
}

fn read(message: ControlMessageOwned) -> Option<Echo> {
    let (error, from, expired, no_port) = match message {
        ControlMessageOwned::Ipv4RecvErr(error, Some(from)) if error.ee_origin == libc::SO_EE_ORIGIN_ICMP => {
            (error, IpAddr::from(from.sin_addr.s_addr.to_ne_bytes()), ICMP_EXPIRED, ICMP_NO_PORT)
        }
        ControlMessageOwned::Ipv6RecvErr(error, Some(from)) if error.ee_origin == libc::SO_EE_ORIGIN_ICMP6 => {
            (error, IpAddr::from(from.sin6_addr.s6_addr), ICMP6_EXPIRED, ICMP6_NO_PORT)
        }
        _ => return None,
    };
    let kind = (error.ee_type, error.ee_code);
    if kind == expired { Some(Echo::Hop(from)) } else { (kind == no_port).then_some(Echo::Arrived) }
}
