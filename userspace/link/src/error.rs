//! Why a link cannot be opened or used. Each message names the cause and, where there is one, the fix.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// A setting is out of range or contradicts another.
    #[error("{0}")]
    Config(String),
    /// The interface is missing, down, or has no address.
    #[error("{0}")]
    Interface(String),
    /// [`Link::flush`](crate::Link::flush) says this once. The link then drops what it is given.
    #[error("the interface {0} was removed while braid was using it")]
    Removed(String),
    /// The XDP link cannot be had here; the UDP link may.
    #[error("cannot use XDP on {ifname}: {why}")]
    XdpUnavailable { ifname: String, why: String },
    #[error("the peer has the IPv6 address {0}, and this end uses IPv4; give every rank a --master of the same family")]
    Ipv6(Ipv6Addr),
    #[error("no free UDP port on {ip} in {first}-{last} ({cause}); widen --ports: xdp takes two ports, and udp one")]
    NoFreePort { ip: IpAddr, first: u16, last: u16, cause: Arc<io::Error> },
    #[error("no route to {to}: {cause}; check `ip route get {to}`, or name another interface with --ifname")]
    NoRoute { to: IpAddr, cause: Arc<io::Error> },
    /// The interface was named, so no other is used in its place.
    #[error("cannot send to {to} by {ifname}, the interface that was named: {why}")]
    NoRouteBy { ifname: String, to: IpAddr, why: String },
    /// `braid agent` cannot start.
    #[error("{0}")]
    Agent(String),
    #[error("a link can address at most {0} peers")]
    TooManyRoutes(usize),
    #[error("cannot {action}: {cause}{}", hint(cause))]
    System { action: &'static str, cause: Arc<io::Error> },
}

fn hint(cause: &io::Error) -> &'static str {
    if cause.raw_os_error() == Some(libc::EMFILE) { "; raise `ulimit -n`" } else { "" }
}

pub(crate) trait During<T> {
    /// Names what a failed system call was for, to follow "cannot".
    fn during(self, action: &'static str) -> Result<T, LinkError>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, LinkError> {
        self.map_err(|cause| LinkError::System { action, cause: Arc::new(cause.into()) })
    }
}
