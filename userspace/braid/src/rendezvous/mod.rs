//! How ranks learn each other's addresses: rank 0 (the master) collects them over TCP and hands out the table.
//!
//! Every request can be repeated on a new connection, because on a multipath fabric any one connection may be on a
//! dead path. Nothing here outlives the join, and nothing here touches the data path.

mod error;
mod joiner;
mod listener;
mod master;
mod membership;
mod message;
mod roster;
mod seal;
pub mod sealed;
mod stream;

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

pub use error::RendezvousError;
pub use membership::Membership;
#[cfg(any(test, fuzzing))]
pub(crate) use message::{Frame, GREETING_LEN, Greeting};
pub(crate) use message::{Malformed, Protocol};
pub(crate) use seal::Role;
pub(crate) use stream::{Broken, Heard, Stream, connect, stranger_to_evict};

use crate::config::Keyring;
use crate::{Config, Rank, Result};

/// How often the master tells waiting ranks that it is still there. Above TCP's 200 ms minimum retransmission
/// timeout, so that one lost segment does not look like a dead path.
const HEARTBEAT: Duration = Duration::from_millis(300);

/// Opens this rank's endpoint on the interface that reaches the given address, and gives the endpoint's address.
type Open<'a> = Box<dyn FnOnce(IpAddr) -> Result<String> + 'a>;

/// This rank's side of one rendezvous.
struct Local<'a> {
    membership: &'a Membership,
    keyring: &'a Keyring,
    /// Words for the job, which all its ranks share.
    job: &'a str,
    /// The address at which others reach this host, if that is not its own.
    advertised: Option<IpAddr>,
    started: Instant,
    deadline: Instant,
    open: Option<Open<'a>>,
    /// Absent while a rank on the master's host does not know by which interface the other hosts reach it.
    address: Option<String>,
}

impl Local<'_> {
    fn open_toward(&mut self, ip: IpAddr) -> Result<()> {
        if let Some(open) = self.open.take() {
            self.address = Some(open(ip.to_canonical())?);
        }
        Ok(())
    }
}

/// Returns every rank's address, in rank order, having called `open` once.
pub(crate) fn meet(membership: &Membership, config: &Config, open: Open) -> Result<Vec<String>> {
    let started = Instant::now();
    let deadline = started + config.join_timeout;
    let (keyring, job) = (&membership.keyring(config)?, &membership.describe_job(config));
    let advertised = config.advertise.map(|advertised| advertised.ip());
    let mut local = Local { membership, keyring, job, advertised, started, deadline, open: Some(open), address: None };
    let listener = match membership.rank {
        Rank(0) if membership.world > 1 => Some(listener::bind(&local)?),
        _ => None,
    };
    if !membership.master.ip().is_unspecified() {
        local.open_toward(membership.master.ip())?;
    } else if membership.world == 1 || config.ifname.is_some() || config.route_to.is_some() {
        local.open_toward(Ipv4Addr::LOCALHOST.into())?;
    }
    match listener {
        Some(listener) => master::serve(listener, local),
        None if membership.world == 1 => Ok(local.address.into_iter().collect()),
        None => joiner::join(local),
    }
}

/// Feeds `bytes` to everything that parses what a peer sends.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    message::exercise(bytes);
}

#[cfg(test)]
mod tests {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};

    use super::*;

    #[test]
    fn more_ranks_than_the_master_keeps_connections_for_all_get_the_table() {
        // One process holds both ends of every connection.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let world = master::MAX_WAITING + 44;
        let master = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let join = move |rank: usize| {
            let open = Box::new(move |_| Ok(rank.to_string()));
            let config = Config { key: Some("key".into()), ..Config::default() };
            meet(&Membership::new(Rank(rank), world, master), &config, open).unwrap()
        };
        let ranks: Vec<_> = (0..world).map(|rank| std::thread::spawn(move || join(rank))).collect();
        let expected: Vec<_> = (0..world).map(|rank| rank.to_string()).collect();
        ranks.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap(), expected));
    }
}
