//! Opening connections, at this end's wish or the peer's. Two endpoints have one at a time.

use super::Transport;
use super::packets::QUANTUM;
use super::table::Entry;
use crate::connection::{Connection, Handshake};
use crate::ids::Token;
use crate::key::key_check;
use crate::limits::CONNECTIONS_MAX;
use crate::policy::Policy;
use crate::tuning::opening::PATHS_PER_PEER_MIN;
use crate::wire::Hello;
use crate::{Address, Bond, ConnectionId, Discard, Event, Failure, Instant};

/// The newest connection to one endpoint.
#[derive(Clone, Copy)]
pub(super) struct Latest {
    pub id: ConnectionId,
    /// The highest serial number among that endpoint's hellos, to this connection or an earlier one.
    peer_serial: Option<u32>,
}

impl<P: Policy> Transport<P> {
    /// The connection to `peer`, whichever end asked first; a new one if the last failed for a cause that may have
    /// passed. Operations may be posted on it at once.
    pub fn connect(&mut self, now: Instant, peer: &Address) -> Result<ConnectionId, Failure> {
        if peer.identity.key_check != key_check(self.context.settings.key.as_ref(), &peer.identity.secret) {
            return Err(Failure::KeyMismatch);
        }
        let failure_of =
            |id| self.entries.get(id).map_or_else(|over| Some(&over.failure), |it| it.connection.failure());
        match self.connection_to(peer, None) {
            Some(id) if !failure_of(id).is_some_and(Failure::is_transient) => Ok(id),
            _ => self.open(now, peer, None, false),
        }
    }

    /// A further shard's connection for `bond`, whichever end asked first. There is never a second, on which tickets would
    /// start afresh while the first shard goes on.
    pub fn join(&mut self, now: Instant, peer: &Address, bond: Bond) -> Result<ConnectionId, Failure> {
        self.connection_to(peer, Some(bond)).map_or_else(|| self.open(now, peer, Some(bond), false), Ok)
    }

    /// The newest connection to `peer`, if there has been one.
    pub fn connection_to(&self, peer: &Address, bond: Option<Bond>) -> Option<ConnectionId> {
        self.by_endpoint.get(&(peer.identity.endpoint, bond)).map(|latest| latest.id)
    }

    pub(super) fn on_hello(&mut self, now: Instant, hello: &Hello) -> Result<(), Discard> {
        let endpoint = (hello.from.identity.endpoint, hello.bond);
        let latest = self.by_endpoint.get(&endpoint).copied();
        let is_new = latest.and_then(|latest| latest.peer_serial) < Some(hello.serial);
        let is_for = |connection: &Connection<P>| match (connection.handshake.peer_token, hello.echo) {
            (Token(0), Token(0)) => is_new && !connection.is_closed(),
            (Token(0), echo) => is_new && echo == connection.handshake.token,
            (peer_token, _) => peer_token == hello.token,
        };
        let id = match latest.map(|latest| latest.id) {
            _ if hello.shard != self.context.settings.shard => return Err(Discard::Stray),
            Some(id) if self.entries.get(id).is_ok_and(|entry| is_for(&entry.connection)) => id,
            earlier if is_new && hello.echo == Token(0) && earlier.and(hello.bond).is_none() => {
                let cause = "it lost touch with this end, and has connected anew";
                earlier.into_iter().for_each(|id| self.fail(id, Failure::PeerAbandoned { cause: cause.into() }));
                self.open(now, &hello.from, hello.bond, true).map_err(|_| Discard::Stray)?
            }
            _ => return Err(Discard::Stray),
        };
        self.with(id, |connection, context| connection.on_hello(now, hello, context));
        // One that lacked a public key was not taken, and will come again with one.
        if self.entries.get(id).is_ok_and(|entry| entry.connection.handshake.peer_token != Token(0)) {
            self.by_endpoint.insert(endpoint, Latest { id, peer_serial: Some(hello.serial) });
        }
        Ok(())
    }

    fn open(
        &mut self,
        now: Instant,
        peer: &Address,
        bond: Option<Bond>,
        accepted: bool,
    ) -> Result<ConnectionId, Failure> {
        if peer.identity.endpoint == self.context.address.identity.endpoint {
            return Err(Failure::OwnAddress);
        } else if self.entries.len() == CONNECTIONS_MAX {
            return Err(Failure::TooManyConnections);
        }
        let id = ConnectionId(self.entries.len() as u32);
        let token = Token(self.seed.derive(b"token", u64::from(self.context.settings.shard) << 32 | u64::from(id.0)));
        self.bury_finished();
        self.share_out_paths();
        let handshake = Handshake::new(*peer, token, bond, &self.context.settings);
        self.context.encrypts |= handshake.is_encrypted;
        let connection = Connection::new(now, id, handshake, (self.make_policy)(), &self.context);
        self.entries.push(Entry { connection, in_turn: false, deficit: QUANTUM, busy: false, armed: None });
        self.by_token.insert(token, id);
        self.by_endpoint.entry((peer.identity.endpoint, bond)).or_insert(Latest { id, peer_serial: None }).id = id;
        self.context.events.push_back(Event::Opened { connection: id, peer: *peer, accepted });
        self.with(id, |_, _| {});
        // It must time out even if the link never has room for its first hello.
        self.arm(id);
        if let Some(cause) = self.closed.clone() {
            self.close_connection(now, id, &cause);
        }
        Ok(id)
    }

    /// Keeps an endpoint whose peers come and go from growing. Until the next one comes, a failure can be looked into.
    fn bury_finished(&mut self) {
        for (id, entry) in self.entries.bury_finished() {
            self.by_token.remove(&entry.connection.handshake.token);
            entry.armed.into_iter().for_each(|armed| _ = self.timers.remove(&(armed, id)));
        }
    }

    /// Halves the paths of every peer whenever one more would exceed the host's budget of flows.
    fn share_out_paths(&mut self) {
        let (paths, budget) = (self.context.paths_per_peer, self.context.settings.flow_budget);
        if paths > PATHS_PER_PEER_MIN && paths * (self.entries.living() + 1) > budget {
            let paths = (paths / 2).max(PATHS_PER_PEER_MIN);
            self.context.paths_per_peer = paths;
            self.entries.iter_mut().for_each(|entry| entry.connection.limit_paths(paths));
        }
    }
}
