//! What a caller asks of a link.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::LinkError;

/// A path is named by one byte.
pub(crate) const MAX_PATHS: usize = 256;

/// The link to open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// XDP where braid's program is attached or may be, and otherwise UDP.
    #[default]
    Auto,
    Xdp,
    Udp,
    /// Every packet goes by [`Tcp`](crate::Tcp). This opens the UDP link beside it, for peers that send that way.
    Tcp,
    /// RDMA has a crate of its own, and needs the UDP link beside it, which is what this opens.
    Rdma,
}

impl FromStr for LinkChoice {
    type Err = LinkError;

    fn from_str(name: &str) -> Result<Self, LinkError> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "xdp" => Ok(Self::Xdp),
            "udp" => Ok(Self::Udp),
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            _ => Err(LinkError::Config(format!("there is no link named {name:?}; use auto, xdp, udp, tcp or rdma"))),
        }
    }
}

impl fmt::Display for LinkChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Tcp => "tcp",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
            Self::Rdma => "rdma",
        })
    }
}

/// The link that was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    Xdp,
    Udp,
    /// Shared memory between endpoints on one host. [`Link`](crate::Link) is never of this kind.
    Shm,
    /// Nor is it of these.
    Rdma,
    Tcp,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Xdp => "xdp",
            Self::Udp => "udp",
            Self::Rdma => "rdma",
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        })
    }
}

#[derive(Clone, Debug)]
pub struct LinkConfig {
    pub choice: LinkChoice,
    /// Datagrams leave by an interface that is named here or by `ifname_patterns`, whatever other routes there are.
    pub ifname: Option<String>,
    /// With no `ifname`, the interfaces to choose from, as in `NCCL_SOCKET_IFNAME`: prefixes with commas between, after
    /// `^` to exclude them, `=` for whole names, or `^=` for both.
    pub ifname_patterns: Option<String>,
    /// With no `ifname`, use the interface that reaches or holds this address.
    pub route_to: Option<IpAddr>,
    /// Where every port comes from; the kernel picks them otherwise. To listen, XDP takes two and UDP one. Source ports
    /// come from the top of the range, and processes share them.
    pub ports: Option<RangeInclusive<u16>>,
    /// Source ports to spray over, from 1 to 256.
    pub paths: usize,
    /// Take the NIC queue for zero-copy AF_XDP. It is an error if that cannot be had.
    pub zero_copy: bool,
    /// `auto` may attach the XDP program, as `xdp`, `zero_copy` and `queues` do.
    pub attach: bool,
    /// The receive queues that braid was given, which may run past the NIC's last. It takes no other.
    pub queues: Option<RangeInclusive<u32>>,
    /// The socket of `braid agent`, if it is not [`AGENT_SOCKET`].
    pub agent: Option<PathBuf>,
}

impl Default for LinkConfig {
    fn default() -> Self {
        Self {
            choice: LinkChoice::Auto,
            ifname: None,
            ifname_patterns: None,
            agent: None,
            route_to: None,
            ports: None,
            paths: MAX_PATHS,
            zero_copy: false,
            attach: false,
            queues: None,
        }
    }
}

impl LinkConfig {
    pub(crate) fn agent_socket(&self) -> &Path {
        self.agent.as_deref().unwrap_or(Path::new(AGENT_SOCKET))
    }

    pub(crate) fn requires_xdp(&self) -> bool {
        self.choice == LinkChoice::Xdp || self.zero_copy
    }

    pub(crate) fn may_attach(&self) -> bool {
        self.attach || self.queues.is_some() || self.requires_xdp()
    }

    pub(crate) fn validate(&self) -> Result<(), LinkError> {
        let problem = match &self.ports {
            _ if !(1..=MAX_PATHS).contains(&self.paths) => {
                format!("paths must be from 1 to {MAX_PATHS}, not {}", self.paths)
            }
            _ if self.zero_copy && matches!(self.choice, LinkChoice::Udp | LinkChoice::Tcp | LinkChoice::Rdma) => {
                format!("zero-copy needs the xdp link; drop --zero-copy or --link {}", self.choice)
            }
            Some(ports) if ports.is_empty() || *ports.start() == 0 => {
                format!("ports {}-{} are no range; give LOW-HIGH, from 1 to 65535", ports.start(), ports.end())
            }
            _ => return Ok(()),
        };
        Err(LinkError::Config(problem))
    }
}

/// Where links look for the agent, unless they are told otherwise.
pub const AGENT_SOCKET: &str = "/run/braid/agent.sock";
