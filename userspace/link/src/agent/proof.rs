//! Checks what a client claims: who it is, and that it holds the port that it wants steered.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use libc::SOL_SOCKET;
use nix::sys::socket::{SockaddrStorage, getpeername, getsockopt, sockopt};

use super::AgentConfig;
use crate::socket;
use crate::sys;
use braid_fork::Descriptor;

/// `NGROUPS_MAX`.
const MAX_GROUPS: usize = 1 << 16;

/// A client, as the kernel saw it when it connected.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) user: u32,
    pub(super) process: i32,
}

pub(super) fn permitted(connection: &Descriptor, config: &AgentConfig) -> io::Result<Caller> {
    let credentials = getsockopt(connection, sockopt::PeerCredentials)?;
    let user = credentials.uid();
    let in_a_group = || -> io::Result<bool> {
        let mut groups = vec![0u32; MAX_GROUPS];
        let count = sys::read_option(connection, SOL_SOCKET, libc::SO_PEERGROUPS, groups.as_mut_slice())? / 4;
        Ok(groups[..count].iter().chain([&credentials.gid()]).any(|group| config.groups.contains(group)))
    };
    if user == 0 || config.users.contains(&user) || in_a_group()? {
        return Ok(Caller { user, process: credentials.pid() });
    }
    Err(io::Error::other(format!(
        "user {user} is not permitted; start the agent with --users {user}, or join one of its --groups"
    )))
}

/// The address whose datagrams the kernel would give to `socket` in any case, so that steering them takes nobody's.
pub(super) fn held_address(socket: &Descriptor, namespace: u64) -> io::Result<SocketAddr> {
    let option = |name| sys::option(socket, SOL_SOCKET, name).ok();
    let is_udp =
        option(libc::SO_TYPE) == Some(libc::SOCK_DGRAM) && option(libc::SO_PROTOCOL) == Some(libc::IPPROTO_UDP);
    let address = socket::address(socket).ok().filter(|address| is_udp && address.port() != 0);
    let address = address.ok_or_else(|| io::Error::other("the proof of the port is not a bound UDP socket"))?;
    if sys::namespace(socket).ok() != Some(namespace) {
        let why = "the process is in another network namespace; run its container in the host's (hostNetwork: true)";
        return Err(io::Error::other(why));
    }
    // Each of these lets a socket be bound to a port that is also another's.
    let is_connected = getpeername::<SockaddrStorage>(socket.as_raw_fd()).is_ok();
    if is_connected || option(libc::SO_REUSEADDR) != Some(0) || option(libc::SO_BINDTOIFINDEX) != Some(0) {
        return Err(io::Error::other(format!("the socket on {address} does not hold that port alone")));
    }
    Ok(address)
}
