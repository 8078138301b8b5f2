//! Where rank 0 listens, and why it cannot.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_control::Server;

use crate::message::PROTOCOL;
use crate::{Local, RendezvousError, Result, joiner};

/// How long a rank 0 that cannot listen looks for another rank 0 at the address.
const RIVAL_SEARCH: Duration = Duration::from_secs(1);

pub(super) fn bind(local: &Local) -> Result<Server> {
    let master = local.membership.master;
    let find_rival = || {
        let deadline = local.deadline.min(Instant::now() + RIVAL_SEARCH);
        joiner::find_rival(Local { deadline, open: None, address: None, ..*local }).map_or(Ok(()), Err)
    };
    let bind = |address| Server::bind(address, &PROTOCOL, local.keyring.keys());
    let mut bound = bind(master);
    if let Some(advertised) = local.advertised
        && bound.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::AddrNotAvailable)
    {
        // Behind NAT the master's address leads here without being this host's. If it is not the advertised one either,
        // it may be a service's, or another rank 0's.
        if advertised != master.ip() {
            find_rival()?;
        }
        bound = bind(any_interface(master));
    }
    let cause = match bound {
        Ok(server) => return Ok(server),
        Err(cause) => cause,
    };
    if matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) {
        find_rival()?;
    }
    Err(match cause.kind() {
        ErrorKind::AddrInUse => RendezvousError::PortInUse { master },
        _ => RendezvousError::CannotListen { master, cause: Arc::new(cause) },
    }
    .into())
}

/// The master's port, on every interface.
pub fn any_interface(master: SocketAddr) -> SocketAddr {
    let any: IpAddr = if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    SocketAddr::new(any, master.port())
}
