//! Making UDP sockets of either family.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

use crate::sys::set_option;
use braid_fork::Descriptor;

/// `sharing` is `SO_REUSEADDR` or `SO_REUSEPORT`.
pub(crate) fn bind(address: SocketAddr, sharing: Option<libc::c_int>) -> io::Result<Descriptor> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket = Descriptor::new(|| socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None))?;
    if let Some(option) = sharing {
        set_option(&socket, libc::SOL_SOCKET, option, 1)?;
    }
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    Ok(socket)
}

/// Whether another port may do better.
pub(crate) fn is_taken(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied)
}

pub(crate) fn address(socket: &impl AsRawFd) -> io::Result<SocketAddr> {
    internet(&socket::getsockname(socket.as_raw_fd())?).ok_or_else(|| io::Error::from_raw_os_error(libc::EAFNOSUPPORT))
}

pub(crate) fn internet(address: &SockaddrStorage) -> Option<SocketAddr> {
    address.as_sockaddr_in().map(|&v4| v4.into()).or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
}
