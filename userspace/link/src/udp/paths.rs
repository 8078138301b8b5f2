//! The pool of source ports: one bound socket for each path. The XDP link writes the same ports into its frames.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, c_int};
use nix::sys::resource::{Resource, getrlimit};

use super::Listener;
use crate::LinkError;
use crate::config::MAX_PATHS;
use crate::egress::tie_udp;
use crate::error::During;
use crate::socket;
use crate::sys::{grow_send_buffer, set_option};
use braid_fork::Descriptor;

/// Room for a few flushes on one path while the NIC drains them.
const SEND_BUFFER: c_int = 1 << 20;
/// The bottom quarter of a range is left for listening, and never less than eight processes on XDP take.
const LISTENING_PORTS: usize = 16;

#[derive(Clone)]
pub(crate) struct Paths {
    sockets: Vec<Arc<Descriptor>>,
    /// For every path number, so that a packet costs no division.
    ports: [u16; MAX_PATHS],
    /// Why there are fewer than were wanted.
    shortage: Option<&'static str>,
    /// The interface that the sockets send by, if one was named.
    egress: Option<u32>,
    /// Why some do not, and follow the kernel's routes.
    untied: Option<&'static str>,
    /// For this host's other addresses, which a socket that is tied to an interface would look for on the wire.
    local: Option<Arc<Descriptor>>,
}

impl Paths {
    /// Binds `wanted` ports, or fewer so as to leave the process half of its free descriptors, or to stay in `range`.
    ///
    /// Nothing is sent to a source port, so processes share those of a range. If they are too few, the link sends from
    /// its `listeners` too.
    pub(crate) fn bind(
        ip: IpAddr,
        egress: Option<u32>,
        wanted: usize,
        range: Option<&RangeInclusive<u16>>,
        listeners: &[&Listener],
    ) -> Result<Self, LinkError> {
        let count = wanted.min(free_descriptors()? / 2).max(1);
        let bound: io::Result<Vec<_>> = match range {
            None => (0..count).map(|_| bind_source(SocketAddr::new(ip, 0), None)).collect(),
            Some(range) => source_ports(range)
                .map(|port| bind_source(SocketAddr::new(ip, port), Some(libc::SO_REUSEADDR)))
                .filter(|bound| !bound.as_ref().is_err_and(socket::is_taken))
                .take(count)
                .collect(),
        };
        let mut bound = bound.during("bind a source port")?;
        let mut untied = None;
        if egress.is_some_and(|ifindex| bound.iter().any(|(socket, _)| tie_udp(&**socket, ip, ifindex).is_err())) {
            untied = Some("the kernel does not let this process tie a socket to it; run Linux 5.7 or later");
        }
        // With IPv6, a listener that was tied would miss what arrives by another interface.
        let listeners_stray = egress.is_some() && ip.is_ipv6();
        if listeners_stray && bound.is_empty() {
            untied = Some("with IPv6 only source ports can be tied to it, and none is free; widen --ports");
        }
        if !listeners_stray || bound.is_empty() {
            for listener in listeners.iter().take(count - bound.len()) {
                bound.push((borrow(listener, ip, egress)?, listener.port()));
            }
        }
        let local = egress.map(|_| bind_source(SocketAddr::new(ip, 0), None)).transpose();
        let local = local.during("bind a source port")?.map(|(socket, _)| socket);
        let shortage = if bound.len() < count { Some("--ports") } else { (count < wanted).then_some("`ulimit -n`") };
        let ports = std::array::from_fn(|path| bound[path % bound.len()].1);
        let sockets = bound.into_iter().map(|(socket, _)| socket).collect();
        Ok(Self { sockets, ports, shortage, egress, untied, local })
    }

    /// The same ports for a sibling, which must not keep this link's listeners open with nobody reading them.
    pub(crate) fn sibling(&self, ip: IpAddr, listeners: &[&Listener]) -> Result<Self, LinkError> {
        let mut paths = self.clone();
        for (socket, port) in paths.sockets.iter_mut().zip(self.ports) {
            if let Some(listener) = listeners.iter().find(|listener| listener.port() == port) {
                *socket = borrow(listener, ip, self.egress)?;
            }
        }
        Ok(paths)
    }

    pub(crate) fn len(&self) -> usize {
        self.sockets.len()
    }

    pub(crate) fn shortage(&self) -> Option<&'static str> {
        self.shortage
    }

    pub(crate) fn untied(&self) -> Option<&'static str> {
        self.untied
    }

    #[inline]
    pub(crate) fn port(&self, path: u8) -> u16 {
        self.ports[usize::from(path)]
    }

    pub(super) fn shared_socket(&self, index: usize) -> &Arc<Descriptor> {
        &self.sockets[index]
    }

    pub(super) fn socket(&self, path: u8, to_other_local: bool) -> &Descriptor {
        match &self.local {
            Some(local) if to_other_local => local,
            _ => &self.sockets[usize::from(path) % self.sockets.len()],
        }
    }
}

/// From the top down, since listeners are taken from the bottom up.
fn source_ports(range: &RangeInclusive<u16>) -> impl Iterator<Item = u16> {
    range.clone().rev().take(range.len().saturating_sub(LISTENING_PORTS.max(range.len() / 4)))
}

fn bind_source(address: SocketAddr, sharing: Option<c_int>) -> io::Result<(Arc<Descriptor>, u16)> {
    let socket = socket::bind(address, sharing)?;
    // Nothing reads this socket, so let strays pin as little as the kernel allows.
    set_option(&socket, SOL_SOCKET, libc::SO_RCVBUF, 0)?;
    prepare_to_send(&socket, address.ip())?;
    let port = socket::address(&socket)?.port();
    Ok((Arc::new(socket), port))
}

fn borrow(listener: &Listener, ip: IpAddr, egress: Option<u32>) -> Result<Arc<Descriptor>, LinkError> {
    prepare_to_send(&listener.socket, ip).during("send from a listening port")?;
    if let Some(ifindex) = egress.filter(|_| ip.is_ipv4()) {
        tie_udp(listener, ip, ifindex).during("tie a listening port to the interface")?;
    }
    Ok(listener.socket.clone())
}

fn prepare_to_send(socket: &Descriptor, ip: IpAddr) -> io::Result<()> {
    // Never fragment, and ignore the cached path MTU: the caller finds it by probing, as it must over AF_XDP.
    if ip.is_ipv4() {
        set_option(socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    } else {
        set_option(socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        set_option(socket, IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
    }
    grow_send_buffer(socket, SEND_BUFFER)
}

fn free_descriptors() -> Result<usize, LinkError> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).during("read the limit on open files")?;
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    Ok(usize::try_from(limit).unwrap_or(usize::MAX).saturating_sub(open))
}
