//! Numbered ranks on top of endpoints.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use braid_config::ConfigExt;
use braid_proto::policy::Policy;

use crate::{Address, Config, Connection, Endpoint, Error, Membership, Rank, RendezvousError, Result};

/// An endpoint that knows the address of every other rank in its job, or in a part of it.
///
/// Clones and subgroups share the endpoint, which closes when the last of them is dropped.
#[derive(Clone)]
pub struct Group {
    rank: Rank,
    peers: Arc<[Peer]>,
    endpoint: Arc<Endpoint>,
}

struct Peer {
    /// Its number in the whole job, which is the one that errors give.
    job_rank: Rank,
    address: Address,
    connection: OnceLock<Connection>,
}

impl Group {
    /// Opens an endpoint and waits, for at most `config.join_timeout`, until every rank has done the same.
    ///
    /// Only ranks with the same `config.job` and the same key get in. That is the one that `braid launch` made for them,
    /// or `config.key`, or else the user's key file, which is made on first use.
    pub fn join(membership: &Membership, config: &Config) -> Result<Self> {
        Self::join_by(membership, config, Endpoint::listen)
    }

    /// Like [`Group::join`], with a policy of the caller's in place of `config.cc` and `config.lb`.
    pub fn join_with<P: Policy>(
        membership: &Membership,
        config: &Config,
        policy_factory: impl FnMut() -> P + Send + 'static,
    ) -> Result<Self> {
        Self::join_by(membership, config, |config| Endpoint::listen_with(config, policy_factory))
    }

    fn join_by(
        membership: &Membership,
        config: &Config,
        listen: impl FnOnce(&Config) -> Result<Endpoint>,
    ) -> Result<Self> {
        config.validate()?;

        let mut endpoint = None;
        let open = |master: IpAddr| {
            let mut config = config.clone();
            config.route_to = config.route_to.or(Some(master));
            let endpoint = endpoint.insert(listen(&config)?);
            endpoint.recorder().joining(membership.rank, membership.world);
            Ok::<_, Error>(endpoint.address().to_string())
        };
        let addresses = braid_rendezvous::meet(membership, config, open);
        let addresses = addresses.inspect_err(|error| {
            endpoint.iter().for_each(|own| own.recorder().never_joined(absent(error), &error.to_string()))
        })?;
        let peer = |(rank, text): (usize, String)| match text.parse() {
            Ok(address) => Ok((Rank(rank), address)),
            Err(_) => Err(RendezvousError::BadAddress { rank: Rank(rank) }),
        };
        let members = addresses.into_iter().enumerate().map(peer).collect::<std::result::Result<Vec<_>, _>>()?;
        let endpoint = endpoint.expect("the rendezvous ends only once this rank has an address");
        Self::over(Arc::new(endpoint), &members)
    }

    /// A group of ranks that met by other means. `members` has, in the group's order, each one's rank in the whole job
    /// and its address; `endpoint`'s must be among them. Nothing is sent.
    pub fn over(endpoint: Arc<Endpoint>, members: &[(Rank, Address)]) -> Result<Self> {
        let peer = |&(job_rank, address): &(Rank, Address)| Peer { job_rank, address, connection: OnceLock::new() };
        let group = Self::of(endpoint, members.iter().map(peer).collect())?;
        group.endpoint.recorder().joined(members[group.rank.0].0, members);
        Ok(group)
    }

    /// The group of `ranks`, which must include this one, numbered in the order given. Nothing is sent.
    pub fn subgroup(&self, ranks: &[Rank]) -> Result<Self> {
        let stranger = |rank| RendezvousError::NotAPeer { rank, own: self.rank, world: self.world() };
        let unconnected = |peer: &Peer| Peer { connection: OnceLock::new(), ..*peer };
        let peers = ranks.iter().map(|&rank| self.peers.get(rank.0).map(unconnected).ok_or_else(|| stranger(rank)));
        Self::of(self.endpoint.clone(), peers.collect::<std::result::Result<_, _>>()?)
    }

    fn of(endpoint: Arc<Endpoint>, peers: Arc<[Peer]>) -> Result<Self> {
        let mut seen = HashSet::new();
        if let Some(twice) = peers.iter().find(|peer| !seen.insert(peer.address)) {
            return Err(Error::Refused(format!("rank {} is in the group twice; list each rank once", twice.job_rank)));
        }
        // An engine that has stopped fails the first connection.
        let _ = endpoint
            .driver()
            .with_engine(|engine| peers.iter().for_each(|peer| engine.state.peers.move_on(&peer.address)));
        match peers.iter().position(|peer| peer.address == endpoint.address()) {
            Some(rank) => Ok(Self { rank: Rank(rank), peers, endpoint }),
            None => Err(Error::Refused("this rank is not in the group; only its members may make it".into())),
        }
    }

    /// A member's number in the whole job.
    pub fn job_rank(&self, rank: Rank) -> Option<Rank> {
        self.peers.get(rank.0).map(|peer| peer.job_rank)
    }

    /// Where a member listens.
    pub fn address(&self, rank: Rank) -> Option<Address> {
        self.peers.get(rank.0).map(|peer| peer.address)
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.peers.len()
    }

    /// The endpoint that carries this rank's connections.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The connection to another rank, made on first use. It never blocks. After a time-out it stays failed, and a new
    /// group or subgroup gets a new one.
    pub fn connection(&self, rank: Rank) -> Result<Connection> {
        let Some(peer) = self.peers.get(rank.0).filter(|_| rank != self.rank) else {
            return Err(RendezvousError::NotAPeer { rank, own: self.rank, world: self.world() }.into());
        };
        if let Some(connection) = peer.connection.get() {
            return Ok(connection.clone());
        }
        // Threads that race here get the same connection, since a pair of endpoints has only one at a time.
        let connection = self.endpoint.connect_named(&peer.address, &format!("rank {}", peer.job_rank))?;
        Ok(peer.connection.get_or_init(|| connection).clone())
    }
}

/// The ranks that a failed rendezvous never heard from.
fn absent(error: &Error) -> &[Rank] {
    match error {
        Error::Rendezvous(RendezvousError::MissingRanks { ranks, .. }) => ranks,
        Error::Rendezvous(RendezvousError::MasterUnreachable { .. }) => &[Rank(0)],
        _ => &[],
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("world", &self.world()).finish_non_exhaustive()
    }
}
