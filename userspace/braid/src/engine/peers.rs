//! What the engine knows of each connection beyond the protocol: its address, its name and why it ended.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use braid_proto::{Address, ConnectionId, Failure, Instant};

use super::shards::Bonding;

use crate::{Error, PeerFailure, Presence, Result};

pub(super) const UNNAMED_PEER: &str = "the peer";

/// One spell in which a peer owes an answer.
pub(super) struct Silence {
    /// When the peer was last known to owe it. The spell's start would not do to name it: a pause of this host moves that.
    pub checked: Instant,
    pub presence: Presence,
    pub presence_since: Instant,
    pub has_warned: bool,
}

impl Silence {
    pub fn new(since: Instant) -> Self {
        Self { checked: since, presence: Presence::Unknown, presence_since: since, has_warned: false }
    }
}

pub(crate) struct Peer {
    address: Address,
    name: Option<String>,
    failure: Option<PeerFailure>,
    /// The latest.
    pub(super) silence: Option<Silence>,
    /// Why UDP does not reach it, if that is so.
    pub blocked: Option<&'static str>,
    /// The source ports that a scheduler chose for it.
    pub ports: Option<Arc<[u16]>>,
    pub bonding: Option<Arc<Bonding>>,
    /// The further shards have been told to connect, or it is too late for that.
    pub is_joined: bool,
}

#[derive(Default)]
pub(crate) struct Peers {
    peers: Vec<Peer>,
    incoming: VecDeque<(ConnectionId, Address)>,
    /// Connections that have ended, and on which no transfer has failed yet.
    unnoticed: HashMap<Address, ConnectionId>,
    /// The first death that this endpoint saw or was told of, and the peer by which it learnt of it.
    root_cause: Option<(Address, String)>,
    /// Why this endpoint closed, once it has.
    pub closed: Option<Error>,
}

impl Index<ConnectionId> for Peers {
    type Output = Peer;

    fn index(&self, id: ConnectionId) -> &Peer {
        &self.peers[id.index()]
    }
}

impl IndexMut<ConnectionId> for Peers {
    fn index_mut(&mut self, id: ConnectionId) -> &mut Peer {
        &mut self.peers[id.index()]
    }
}

impl Peers {
    pub fn ensure_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    pub fn can_accept(&self) -> bool {
        !self.incoming.is_empty() || self.closed.is_some()
    }

    pub fn accept(&mut self) -> Result<Option<(ConnectionId, Address)>> {
        self.ensure_open().map(|()| self.incoming.pop_front())
    }

    pub fn on_opened(&mut self, id: ConnectionId, address: Address, accepted: bool) {
        let (name, failure, silence, blocked, ports, bonding, is_joined) = Default::default();
        self.peers.push(Peer { address, name, failure, silence, blocked, ports, bonding, is_joined });
        self.root_cause.take_if(|(peer, _)| *peer == address);
        if accepted {
            self.incoming.push_back((id, address));
        }
    }

    pub fn on_ended(&mut self, id: ConnectionId, failure: Failure) {
        self[id].is_joined = true;
        self.unnoticed.entry(*self.address(id)).or_insert(id);
        let error = self.error(id, failure);
        if let Error::Peer { failure, .. } = &error {
            self[id].failure = Some(failure.clone());
        }
        let cause = match error {
            Error::Peer { failure: PeerFailure::Closed, .. } => return,
            Error::Peer { failure: PeerFailure::Aborted(cause), .. } => cause,
            error @ Error::Peer { .. } => error.to_string(),
            _ => return,
        };
        tracing::debug!("a connection ended: {cause}");
        self.root_cause.get_or_insert((self[id].address, cause));
    }

    pub fn on_failed(&mut self, id: ConnectionId) {
        let peer = *self.address(id);
        if self.ended_unnoticed(&peer) == Some(id) {
            self.move_on(&peer);
        }
    }

    pub fn ended_unnoticed(&self, peer: &Address) -> Option<ConnectionId> {
        self.unnoticed.get(peer).copied()
    }

    /// Says that nobody wants what is left on an ended connection to `peer`.
    pub fn move_on(&mut self, peer: &Address) {
        self.unnoticed.remove(peer);
    }

    pub fn presence(&self, id: ConnectionId) -> Presence {
        self[id].silence.as_ref().map_or(Presence::Unknown, |silence| silence.presence)
    }

    pub fn name(&mut self, id: ConnectionId, name: &str) {
        self[id].name = Some(name.into());
    }

    pub fn len(&self) -> usize {
        self.peers.len()
    }

    pub fn address(&self, id: ConnectionId) -> &Address {
        &self[id].address
    }

    pub fn name_of(&self, id: ConnectionId) -> &str {
        self[id].name.as_deref().unwrap_or(UNNAMED_PEER)
    }

    pub fn failure(&self, id: ConnectionId) -> Option<PeerFailure> {
        self[id].failure.clone()
    }

    pub fn error(&self, id: ConnectionId, failure: Failure) -> Error {
        match (failure, &self.closed) {
            (Failure::Closed { .. }, Some(error)) => error.clone(),
            (failure, _) => Error::from_failure(failure, self.name_of(id), *self.address(id), self.presence(id)),
        }
    }

    /// What to tell the peers when closing because of `error`. A death is passed on as it was first reported, so that
    /// it still names the dead rank after going round a ring.
    pub fn cause_to_tell(&self, error: &Error) -> String {
        let own = if let Error::Closed = error { String::new() } else { error.to_string() };
        let root = self.root_cause.as_ref().map(|(_, cause)| cause.clone());
        root.filter(|root| own.is_empty() || own.contains(root)).unwrap_or(own)
    }
}
