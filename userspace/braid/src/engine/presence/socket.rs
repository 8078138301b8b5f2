//! The monitor's sockets. A forked child keeps none of them, or it would answer for a dead parent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use braid_link::Descriptor;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrLike, SockaddrStorage, UnixAddr, setsockopt, sockopt,
};

pub(super) const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

/// A connection to a host that has gone silent breaks within 20 s.
const KEEP_ALIVE_IDLE_SECONDS: u32 = 10;
const KEEP_ALIVE_INTERVAL_SECONDS: u32 = 2;
const KEEP_ALIVE_COUNT: u32 = 5;

/// How many connections are held in each direction. The rest of the descriptors are the application's.
pub(super) fn budget() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(limit, _)| (limit / 16) as usize)
}

/// Where the endpoint's packets come from.
pub(in crate::engine) struct Source {
    pub ip: IpAddr,
}

impl Source {
    fn bind(&self, kind: SockType, port: u16) -> io::Result<Descriptor> {
        let socket = open(if self.ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }, kind)?;
        if kind == SockType::Stream {
            // An accepted connection inherits these.
            setsockopt(&socket, sockopt::KeepAlive, &true)?;
            setsockopt(&socket, sockopt::TcpKeepIdle, &KEEP_ALIVE_IDLE_SECONDS)?;
            setsockopt(&socket, sockopt::TcpKeepInterval, &KEEP_ALIVE_INTERVAL_SECONDS)?;
            setsockopt(&socket, sockopt::TcpKeepCount, &KEEP_ALIVE_COUNT)?;
            setsockopt(&socket, sockopt::ReuseAddr, &(port != 0))?;
            // Otherwise each connection would take a port of the host's to itself.
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        }
        socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(self.ip, port)))?;
        Ok(socket)
    }

    /// Listens on a free one of `ports`, or on any. It starts in their middle, since a master's port is often at an end.
    pub fn listen(&self, ports: Option<&RangeInclusive<u16>>) -> io::Result<Listener> {
        let ports = ports.cloned().unwrap_or(0..=0);
        let listen = |port| {
            let socket = self.bind(SockType::Stream, port)?;
            socket::listen(&socket, Backlog::MAXALLOWABLE)?;
            let bound: SockaddrStorage = socket::getsockname(socket.as_raw_fd())?;
            let port = bound.as_sockaddr_in().map(|v4| v4.port()).or(bound.as_sockaddr_in6().map(|v6| v6.port()));
            Ok(Listener { socket, port: port.unwrap_or(0) })
        };
        let mut outcome = Err(io::ErrorKind::AddrInUse.into());
        for port in ports.clone().cycle().skip(ports.len() / 2).take(ports.len()) {
            outcome = outcome.or_else(|_: io::Error| listen(port));
        }
        outcome
    }
}

pub(in crate::engine) struct Listener {
    pub(super) socket: Descriptor,
    pub port: u16,
}

fn open(family: AddressFamily, kind: SockType) -> io::Result<Descriptor> {
    Descriptor::new(|| socket::socket(family, kind, FLAGS, None))
}

/// Peers on this host use this in place of TCP, which a firewall or NAT may stand in the way of.
fn local_address(name: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("braid-presence-{name:016x}").as_bytes())
}

pub(super) fn listen_locally(name: u64) -> io::Result<Descriptor> {
    let socket = open(AddressFamily::Unix, SockType::Stream)?;
    socket::bind(socket.as_raw_fd(), &local_address(name)?)?;
    socket::listen(&socket, Backlog::MAXALLOWABLE)?;
    Ok(socket)
}

pub(super) fn watch(socket: &Descriptor, token: Token, registry: &Registry) -> io::Result<()> {
    registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
}

/// Makes the probes' sockets, and counts them.
pub(super) struct Sockets {
    pub registry: Registry,
    pub source: Source,
    /// Each socket has a clone.
    pub open: Rc<()>,
}

pub(super) struct Counted {
    pub socket: Descriptor,
    _count: Rc<()>,
}

impl Sockets {
    pub fn count(&self) -> usize {
        Rc::strong_count(&self.open) - 1
    }

    pub fn connect_locally(&self, name: u64, token: Token) -> io::Result<Counted> {
        self.start(open(AddressFamily::Unix, SockType::Stream)?, &local_address(name)?, token)
    }

    pub fn connect(&self, kind: SockType, to: SocketAddr, token: Token) -> io::Result<Counted> {
        self.start(self.source.bind(kind, 0)?, &SockaddrStorage::from(to), token)
    }

    fn start(&self, socket: Descriptor, to: &dyn SockaddrLike, token: Token) -> io::Result<Counted> {
        match socket::connect(socket.as_raw_fd(), to) {
            Ok(()) | Err(Errno::EINPROGRESS) => watch(&socket, token, &self.registry)?,
            Err(error) => return Err(error.into()),
        }
        Ok(Counted { socket, _count: self.open.clone() })
    }
}
