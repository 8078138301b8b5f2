//! The monitor's sockets. A forked child keeps none of them, or it would answer for a dead parent.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use braid_fork::Descriptor;
use braid_link::LinkInfo;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrLike, SockaddrStorage, UnixAddr, setsockopt, sockopt,
};

use crate::engine::tuning::socket::{
    ATTEMPTS, KEEP_ALIVE_COUNT, KEEP_ALIVE_IDLE_SECONDS, KEEP_ALIVE_INTERVAL_SECONDS, SOURCES_TRIED,
};

pub(super) const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

/// How many connections are held in each direction. The rest of the descriptors are the application's.
pub(in crate::engine) fn budget() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(limit, _)| (limit / 16) as usize)
}

fn open_at(nic: &LinkInfo, kind: SockType) -> io::Result<Descriptor> {
    let socket = open(if nic.ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }, kind)?;
    if kind == SockType::Stream {
        // An accepted connection inherits these.
        setsockopt(&socket, sockopt::KeepAlive, &true)?;
        setsockopt(&socket, sockopt::TcpKeepIdle, &KEEP_ALIVE_IDLE_SECONDS)?;
        setsockopt(&socket, sockopt::TcpKeepInterval, &KEEP_ALIVE_INTERVAL_SECONDS)?;
        setsockopt(&socket, sockopt::TcpKeepCount, &KEEP_ALIVE_COUNT)?;
    }
    Ok(socket)
}

fn bind(socket: &Descriptor, nic: &LinkInfo, port: u16) -> nix::Result<()> {
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(nic.ip, port)))
}

pub(super) fn port_of(socket: &Descriptor) -> io::Result<u16> {
    let bound: SockaddrStorage = socket::getsockname(socket.as_raw_fd())?;
    Ok(bound.as_sockaddr_in().map(|v4| v4.port()).or(bound.as_sockaddr_in6().map(|v6| v6.port())).unwrap_or(0))
}

/// One TCP port, on each NIC's address.
#[derive(Default)]
pub(in crate::engine) struct Listener {
    pub(super) sockets: Vec<Descriptor>,
    pub port: u16,
}

impl Listener {
    /// Takes a free one of `ports`, or any. It starts in their middle, since a master's port is often at an end.
    pub fn bind(nics: &[LinkInfo], ports: Option<&RangeInclusive<u16>>) -> io::Result<Self> {
        let ports: Vec<u16> = ports.map_or(vec![0; ATTEMPTS], |ports| ports.clone().collect());
        let (lower, upper) = ports.split_at(ports.len() / 2);
        let attempt = |port| nics.iter().try_fold(Self { port, ..Self::default() }, Self::add);
        let none = Err(io::ErrorKind::AddrInUse.into());
        upper.iter().chain(lower).fold(none, |outcome, &port| outcome.or_else(|_: io::Error| attempt(port)))
    }

    fn add(mut self, nic: &LinkInfo) -> io::Result<Self> {
        let listen = |socket: &Descriptor, port| {
            setsockopt(socket, sockopt::ReuseAddr, &(port != 0))?;
            bind(socket, nic, port).and_then(|()| socket::listen(socket, Backlog::MAXALLOWABLE))
        };
        let (any, tied) = (open_at(nic, SockType::Stream)?, open_at(nic, SockType::Stream)?);
        listen(&any, self.port)?;
        self.port = port_of(&any)?;
        // Calls that come by a named interface go to a socket that answers by it. The port is opened to sharing only
        // now, so no other endpoint meets this one on it.
        if nic.tie_listener(&tied).unwrap_or(false) {
            [&any, &tied].into_iter().try_for_each(|socket| setsockopt(socket, sockopt::ReusePort, &true))?;
            listen(&tied, self.port)?;
            self.sockets.push(tied);
        }
        self.sockets.push(any);
        Ok(self)
    }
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
    pub nics: Vec<LinkInfo>,
    /// Where source ports come from, if the user has said.
    pub ports: Option<RangeInclusive<u16>>,
    /// Each socket has a clone.
    pub open: Rc<()>,
}

pub(super) struct Counted {
    pub socket: Descriptor,
    _count: Rc<()>,
}

impl Counted {
    /// The kernel resets a dead process's unanswered connections only once, and that packet may be lost. A keep-alive draws
    /// another. A Unix socket needs none.
    pub fn keep_alive_often(&self, often: bool) {
        let _ = setsockopt(&self.socket, sockopt::TcpKeepIdle, &if often { 1 } else { KEEP_ALIVE_IDLE_SECONDS });
    }

    pub fn is_accepted(&self) -> bool {
        socket::getpeername::<SockaddrStorage>(self.socket.as_raw_fd()).is_ok()
    }
}

impl Sockets {
    pub fn count(&self) -> usize {
        Rc::strong_count(&self.open) - 1
    }

    pub fn connect_locally(&self, name: u64, token: Token) -> io::Result<Counted> {
        self.start(open(AddressFamily::Unix, SockType::Stream)?, &local_address(name)?, token)
    }

    /// `segment` limits the size of TCP's. It leaves by one of the NICs, and from one of `chosen` ports if there are any.
    /// Otherwise TCP's source is in the user's range while that has one free.
    pub fn connect(
        &self,
        kind: SockType,
        segment: Option<u32>,
        (nic, chosen): (usize, Option<&[u16]>),
        to: SocketAddr,
        token: Token,
    ) -> io::Result<Counted> {
        let range = self.ports.clone().filter(|_| kind == SockType::Stream);
        let mut sources: Vec<u16> = chosen.map_or_else(|| range.into_iter().flatten().collect(), <[u16]>::to_vec);
        // On one host, a call from the port that it is for would connect to itself once the listener is gone.
        sources.retain(|&port| port != to.port());
        fastrand::shuffle(&mut sources);
        sources.truncate(SOURCES_TRIED);
        sources.extend(chosen.is_none().then_some(0));
        let attempt = |port| {
            let (nic, socket) = (&self.nics[nic], open_at(&self.nics[nic], kind)?);
            // Otherwise each connection would take a port of the host's to itself.
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            setsockopt(&socket, sockopt::ReuseAddr, &(port != 0))?;
            segment.map_or(Ok(()), |segment| setsockopt(&socket, sockopt::TcpMaxSeg, &segment))?;
            nic.tie(&socket, to.ip())?;
            bind(&socket, nic, port)?;
            let to = if chosen.is_some() { braid_link::label_flow(&socket, port, to)? } else { to };
            self.start(socket, &SockaddrStorage::from(to), token)
        };
        let none = Err(io::ErrorKind::AddrInUse.into());
        sources.into_iter().fold(none, |outcome, port| outcome.or_else(|_| attempt(port)))
    }

    fn start(&self, socket: Descriptor, to: &dyn SockaddrLike, token: Token) -> io::Result<Counted> {
        match socket::connect(socket.as_raw_fd(), to) {
            Ok(()) | Err(Errno::EINPROGRESS) => watch(&socket, token, &self.registry)?,
            Err(error) => return Err(error.into()),
        }
        Ok(Counted { socket, _count: self.open.clone() })
    }
}
