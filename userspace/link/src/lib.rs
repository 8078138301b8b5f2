//! Moves UDP datagrams in batches, by AF_XDP or through the kernel, behind one interface: [`Link`].
//!
//! This crate owns sockets, the XDP program, routes and neighbours. It knows nothing of braid's protocol. A link starts
//! no thread, and neither allocates, locks nor logs for a packet. Both links put the same datagrams on the wire.
//! [`Tcp`] moves longer packets on sockets that its caller has connected. [`Agent`] is the service that lends
//! AF_XDP sockets to links without privileges.

mod agent;
mod config;
mod egress;
mod error;
mod ethtool;
mod inspect;
mod interface;
mod link;
mod netlink;
mod read_buffer;
mod socket;
mod sys;
mod tcp;
mod udp;
mod xdp;
mod xsk;

use std::net::{IpAddr, SocketAddr};

pub use crate::agent::client::AgentStatus;
pub use crate::config::AGENT_SOCKET;
pub use crate::ethtool::Channels;
pub use crate::ethtool::Driver;
pub use crate::ethtool::Moderation;
pub use crate::netlink::XdpFeatures;
pub use agent::{Agent, AgentConfig};
pub use config::{LinkChoice, LinkConfig, LinkKind};
pub use egress::reverse_path_fault;
pub use error::LinkError;
pub use inspect::{AttachedProgram, Inspection, ProgramOwner, inspect};
pub use interface::{has_route, interfaces_matching, is_on_link};
pub use link::Link;
pub use tcp::{Outlet, Tcp};
pub use udp::{Echo, Probe, Selector, Tracer, label_flow};
pub use xsk::{attach_program, detach_program};

/// What a [`Link`] turned out to be.
#[derive(Clone, Debug)]
pub struct LinkInfo {
    pub kind: LinkKind,
    /// One line: the interface, the mode, and why `auto` chose it.
    pub reason: String,
    pub interface: String,
    /// The receive queue of the AF_XDP socket that sends.
    pub queue: Option<u32>,
    /// The NIC's receive queues, or as many of them as braid was given.
    pub queues: u32,
    /// In Mb/s, if the NIC says.
    pub speed: Option<u32>,
    /// The NIC's NUMA node, if it has one.
    pub numa_node: Option<u32>,
    pub ip: IpAddr,
    /// Where peers send by AF_XDP. On the UDP link it equals `plain_port`.
    pub steered_port: u16,
    /// Where peers send through the kernel.
    pub plain_port: u16,
    /// The largest UDP payload that this end can send and receive.
    pub max_datagram: usize,
    /// Payload bytes of full-size datagrams that can wait unread without loss.
    pub receive_buffer: usize,
    /// Source ports in the pool: fewer than were asked for if descriptors or ports are short.
    pub paths: usize,
    /// The odd paths go through the kernel, whose GSO and GRO move bulk faster than AF_XDP does in copy mode.
    pub has_kernel_paths: bool,
    /// The index of the interface that datagrams must leave by, if it was named.
    egress: Option<u32>,
}

impl LinkInfo {
    /// A path keeps to one way, or its datagrams would overtake each other and pass for lost.
    #[inline]
    fn is_kernel_path(&self, path: u8) -> bool {
        self.has_kernel_paths && path % 2 == 1
    }
}

/// Whether a link's interface can carry datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Up,
    /// It is switched off or has no carrier. The link drops what it is given, and works again once it is up.
    Down,
    /// It is gone for good. The link drops what it is given.
    Removed,
}

/// A peer, as [`Link::route`] named it. It means nothing to another link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route(u32);

impl Route {
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// How to send one datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub route: Route,
    /// Picks the source port, modulo [`LinkInfo::paths`].
    pub path: u8,
    /// The DSCP and ECN bits.
    pub tos: u8,
}

/// How one datagram came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The sender's address and the source port of its path, on which it does not listen.
    pub source: SocketAddr,
    /// It came by AF_XDP, so nothing has checked its UDP checksum.
    pub steered: bool,
    pub congestion_experienced: bool,
}

/// Datagrams that one receive aims for: the kernel's own NAPI budget.
const BATCH: usize = 64;
/// IPv4 without options, and UDP.
const IPV4_AND_UDP_HEADERS: usize = 28;
/// IPv6 without extension headers, and UDP.
const IPV6_AND_UDP_HEADERS: usize = 48;

/// Whether both ECN bits are set (RFC 3168).
fn congestion_experienced(tos: u8) -> bool {
    tos & 0b11 == 0b11
}
