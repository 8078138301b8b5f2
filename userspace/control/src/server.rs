//! A listener and its connections, on one thread. It never waits for a client, and holds a bounded amount for each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use braid_fork::Descriptor;
use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::session::Role;
use crate::{Connection, Error, Protocol};

/// Connections that have not been admitted; one makes room for a new one. With the rendezvous's waiting ranks and an
/// endpoint's 256 path sockets, this fits the usual limit of 1,024 descriptors.
const STRANGERS_MAX: usize = 128;
/// Every client has called again long before this.
const STRANGER_LIFE: Duration = Duration::from_secs(15);
/// Accepted between reads, so that a burst of clients cannot evict each other unheard.
const ACCEPT_BATCH: usize = STRANGERS_MAX / 8;
/// Fits an MTU of 1,280, the least that braid works on. A hop that drops larger packets in silence, which the data path
/// gets round, would otherwise stall a long message for ever.
const SEGMENT: u32 = 1024;
const LISTENER: Token = Token(0);

/// One connection. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub id: ClientId,
    pub from: SocketAddr,
    /// The address of this host that it called.
    pub to: IpAddr,
}

pub struct Server {
    protocol: &'static Protocol,
    keys: Vec<String>,
    listener: Descriptor<TcpListener>,
    poll: Poll,
    events: Events,
    connections: BTreeMap<ClientId, (Client, Connection)>,
    strangers: BTreeMap<ClientId, (IpAddr, Instant)>,
    /// Clients whose turn it is, and those that may have more to say in the next, of which no event will tell.
    ready: BTreeSet<ClientId>,
    unread: BTreeSet<ClientId>,
    accepted: usize,
    has_warned: bool,
}

impl Server {
    /// Listens for clients that prove one of `keys`; with none, for those that have none.
    pub fn bind(address: SocketAddr, protocol: &'static Protocol, keys: &[String]) -> io::Result<Self> {
        let (listener, poll) = (Descriptor::new(|| listen(address))?, Poll::new()?);
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let (connections, strangers, ready, unread, accepted, has_warned) = Default::default();
        let (keys, events) = (keys.to_vec(), Events::with_capacity(1 << 14));
        Ok(Self { protocol, keys, listener, poll, events, connections, strangers, ready, unread, accepted, has_warned })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Waits at most `limit` for any client, and begins a turn. Returns whether there was anything to do.
    pub fn wait(&mut self, limit: Duration) -> io::Result<bool> {
        let has_more = self.accept() || !self.unread.is_empty();
        match self.poll.poll(&mut self.events, Some(if has_more { Duration::ZERO } else { limit })) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            polled => polled?,
        }
        self.ready.extend(self.events.iter().map(|event| ClientId(event.token().0)));
        self.ready.append(&mut self.unread);
        while let Some((&oldest, _)) = self.strangers.first_key_value().filter(|(_, it)| it.1.elapsed() > STRANGER_LIFE)
        {
            self.remove(oldest);
        }
        Ok(has_more || !self.ready.is_empty())
    }

    /// The turn's next message; a client gets one a turn. After an error that client is gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<(Client, Result<T, Error>)> {
        loop {
            let id = self.ready.pop_first()?;
            let Some((client, connection)) = self.connections.get_mut(&id) else { continue };
            let (client, Some(received)) = (*client, connection.try_receive().transpose()) else { continue };
            match received {
                Ok(_) => _ = self.unread.insert(id),
                Err(_) => _ = self.remove(id),
            }
            return Some((client, received));
        }
    }

    pub fn send(&mut self, id: ClientId, message: &impl Serialize) {
        if let Some((_, connection)) = self.connections.get_mut(&id) {
            connection.send(message);
        }
    }

    /// Whether a message would go out now, and not wait behind earlier ones.
    pub fn is_ready(&self, id: ClientId) -> bool {
        self.connections.get(&id).is_some_and(|(_, connection)| connection.is_ready())
    }

    /// Keeps the client until it goes or is removed. Until now it could be closed without a word, to make room.
    pub fn admit(&mut self, id: ClientId) {
        self.strangers.remove(&id);
    }

    /// Hands the connection over. Dropping it closes it.
    pub fn remove(&mut self, id: ClientId) -> Option<Connection> {
        self.strangers.remove(&id);
        self.connections.remove(&id).map(|(_, connection)| connection)
    }

    /// Returns whether more connections may be queued.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPT_BATCH {
            match Descriptor::new(|| self.listener.accept().map(|(socket, _)| socket)) {
                // One that fails has been reset already.
                Ok(socket) => _ = self.add(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        tracing::warn!("cannot accept a connection: {error}; check `ulimit -n`");
                    }
                    return self.evict();
                }
            }
        }
        true
    }

    fn add(&mut self, socket: Descriptor<mio::net::TcpStream>) -> io::Result<()> {
        if self.strangers.len() == STRANGERS_MAX {
            self.evict();
        }
        self.accepted += 1;
        let (id, from, to) = (ClientId(self.accepted), socket.peer_addr()?, socket.local_addr()?.ip().to_canonical());
        let client = Client { id, from: SocketAddr::new(from.ip().to_canonical(), from.port()), to };
        let connection = Connection::new(socket, self.protocol, Role::Server, &self.keys)?;
        connection.register(self.poll.registry(), Token(id.0))?;
        self.connections.insert(id, (client, connection));
        self.strangers.insert(id, (client.from.ip(), Instant::now()));
        Ok(())
    }

    /// Closes the oldest stranger of the host that has most, so that one host's flood does not push out another's client.
    fn evict(&mut self) -> bool {
        let mut by_host = HashMap::<IpAddr, usize>::new();
        self.strangers.values().for_each(|(host, _)| *by_host.entry(*host).or_default() += 1);
        let chosen = self.strangers.iter().max_by_key(|&(id, (host, _))| (by_host[host], Reverse(id)));
        chosen.map(|(&id, _)| id).and_then(|id| self.remove(id)).is_some()
    }
}

/// The segment size is set first, since TCP's handshake passes it on to both ends of each connection.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let listener = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    // The last run's closed connections must not hold the port.
    setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    setsockopt(&listener, sockopt::TcpMaxSeg, &SEGMENT)?;
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}
