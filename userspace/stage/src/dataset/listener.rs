//! The server's TCP port, which tells its endpoint's address to those who prove the key, and nothing to anyone else.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use braid::Address;
use braid::sealed::{Keyring, Socket, stranger_to_evict};

use super::message::PROTOCOL;

/// Callers that are taken in one turn, so that a flood of them cannot keep the thread from its clients.
const ACCEPTS_MAX: usize = 1024;
/// Callers that have proved nothing yet; one makes room for a new one. Twice the listener's backlog.
const CALLERS_MAX: usize = 256;
/// A client that has had no answer calls again long before this.
const PROOF_LIMIT: Duration = Duration::from_secs(5);

struct Caller {
    socket: Socket,
    host: IpAddr,
    since: Instant,
}

/// None of its calls waits.
pub(super) struct Listener {
    socket: TcpListener,
    keyring: Keyring,
    /// Oldest first.
    callers: BTreeMap<u64, Caller>,
    accepted: u64,
}

impl Listener {
    pub fn bind(addresses: &[SocketAddr], keyring: Keyring) -> io::Result<Self> {
        let socket = TcpListener::bind(addresses)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, keyring, callers: BTreeMap::new(), accepted: 0 })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Takes new callers, and answers those whose request has come.
    pub fn attend(&mut self, endpoint: &Address) {
        for (socket, from) in (0..ACCEPTS_MAX).map_while(|_| self.socket.accept().ok()) {
            let Ok(socket) = Socket::accepted(socket, &PROTOCOL, self.keyring.first(), self.keyring.second()) else {
                continue;
            };
            if self.callers.len() == CALLERS_MAX {
                let hosts = self.callers.iter().map(|(&number, caller)| (number, caller.host));
                stranger_to_evict(hosts).and_then(|number| self.callers.remove(&number));
            }
            self.accepted += 1;
            self.callers.insert(self.accepted, Caller { socket, host: from.ip(), since: Instant::now() });
        }
        self.callers.retain(|_, caller| match caller.socket.receive(Duration::ZERO) {
            Ok(()) => {
                // A new socket always has room for it, and a caller that misses it calls again.
                caller.socket.send(&endpoint.to_string());
                false
            }
            Err(cause) if cause.kind() == ErrorKind::TimedOut => caller.since.elapsed() < PROOF_LIMIT,
            Err(cause) => {
                tracing::debug!("the data set's server hung up on {}: {cause}", caller.host);
                false
            }
        });
    }
}
