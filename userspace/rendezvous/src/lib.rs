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

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use braid_config::{Config, ConfigError, Keyring};
use braid_proto::Rank;

pub use self::error::RendezvousError;
pub use self::joiner::addresses_of_master;
pub use self::listener::any_interface;
pub use self::membership::{Membership, MembershipExt};
#[cfg(any(test, fuzzing))]
pub use self::message::exercise;

/// How often the master tells waiting ranks that it is still there. Above TCP's 200 ms minimum retransmission
/// timeout, so that one lost segment does not look like a dead path.
const HEARTBEAT: Duration = Duration::from_millis(300);

type Open<'a> = Box<dyn FnOnce(IpAddr) -> Option<String> + 'a>;

enum Failure {
    Rendezvous(RendezvousError),
    /// The endpoint did not open, and [`meet`] has the cause.
    NotOpened,
}

impl From<RendezvousError> for Failure {
    fn from(error: RendezvousError) -> Self {
        Self::Rendezvous(error)
    }
}

type Result<T, E = Failure> = std::result::Result<T, E>;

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
            self.address = Some(open(ip.to_canonical()).ok_or(Failure::NotOpened)?);
        }
        Ok(())
    }
}

/// Returns every rank's address, in rank order, having called `open` once. That opens this rank's endpoint on the
/// interface that reaches the given address, and gives the endpoint's.
pub fn meet<E: From<RendezvousError> + From<ConfigError>>(
    membership: &Membership,
    config: &Config,
    open: impl FnOnce(IpAddr) -> Result<String, E>,
) -> Result<Vec<String>, E> {
    membership.validate()?;
    let (started, mut not_opened) = (Instant::now(), None);
    let deadline = started + config.join_timeout;
    let (keyring, job) = (&membership.keyring(config)?, &membership.describe_job(config));
    let advertised = config.advertise.map(|advertised| advertised.ip());
    let open: Open = Box::new(|ip| open(ip).map_err(|error| not_opened = Some(error)).ok());
    let local = Local { membership, keyring, job, advertised, started, deadline, open: Some(open), address: None };
    run(local, config).map_err(|failure| match failure {
        Failure::Rendezvous(error) => error.into(),
        Failure::NotOpened => not_opened.expect("`open` left its error"),
    })
}

fn run(mut local: Local, config: &Config) -> Result<Vec<String>> {
    let membership = local.membership;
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
            let open = move |_| Ok::<_, Box<dyn std::error::Error>>(rank.to_string());
            let mut config = Config::default();
            config.key = Some("key".into());
            meet(&Membership::new(Rank(rank), world, master), &config, open).unwrap()
        };
        let ranks: Vec<_> = (0..world).map(|rank| std::thread::spawn(move || join(rank))).collect();
        let expected: Vec<_> = (0..world).map(|rank| rank.to_string()).collect();
        ranks.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap(), expected));
    }
}
