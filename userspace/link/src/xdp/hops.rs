//! Keeps each route's headers true to the kernel's routes and neighbours, which AF_XDP bypasses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};

use crate::Route;
use crate::interface::Interface;
use crate::netlink::{Change, Changes, Neighbour, Netlink, Vlan};
use crate::sys::{self, Mac};
use crate::xsk::frame::Template;

/// Routes to look up in one go after a change. Each is four system calls, so this keeps the pause near 100 µs.
const LOOKUPS_AT_ONCE: usize = 16;

/// How a datagram leaves.
pub(crate) enum Egress {
    Xdp,
    /// The kernel checks a stale neighbour only when it uses it, so it must also send an empty datagram, about twice a
    /// minute. Asking by `NTF_USE` instead would strip an operator's flags from the entry.
    XdpAndProbe,
    Kernel,
}

struct Hop {
    /// The peer's steered port.
    peer: SocketAddr,
    /// The peer or its gateway; `None` unless the route is a plain one through this interface.
    next: Option<IpAddr>,
    /// `None` while only the kernel can send to the peer.
    template: Option<Template>,
    stale: bool,
}

impl Hop {
    fn learn(&mut self, neighbour: Neighbour, ours: &Source) {
        let template = neighbour.mac.and_then(|mac| Template::new([ours.mac, mac], ours.vlan, ours.ip, self.peer));
        self.template = template.map(|template| if ours.offloads_checksum { template.offloaded() } else { template });
        self.stale = neighbour.stale;
    }
}

/// This end of every frame.
struct Source {
    ip: IpAddr,
    mac: Mac,
    vlan: Option<Vlan>,
    offloads_checksum: bool,
}

pub(super) struct Hops {
    ifname: String,
    ifindex: u32,
    egress: Option<u32>,
    source: Source,
    netlink: Netlink,
    changes: Changes,
    /// Indexed by [`Route`].
    hops: Vec<Hop>,
    /// How many hops to look up again, going round from `cursor`, so that frequent changes starve none.
    outdated: usize,
    cursor: usize,
}

impl Hops {
    pub(super) fn new(interface: &Interface, mac: Mac, offloads_checksum: bool) -> io::Result<Self> {
        Ok(Self {
            ifname: interface.name.clone(),
            ifindex: interface.index,
            egress: interface.egress,
            source: Source { ip: interface.ip, mac, vlan: interface.vlan, offloads_checksum },
            netlink: Netlink::open()?,
            changes: Changes::subscribe(interface.index, interface.ip)?,
            hops: Vec::new(),
            outdated: 0,
            cursor: 0,
        })
    }

    pub(super) fn mac(&self) -> Mac {
        self.source.mac
    }

    pub(super) fn add(&mut self, peer: SocketAddr) {
        self.hops.push(Hop { peer, next: None, template: None, stale: false });
        self.look_up(self.hops.len() - 1);
        if self.outdated > 0 {
            self.outdated += 1;
        }
    }

    /// The headers for the route's next datagram, unless that must go through the kernel.
    #[inline]
    pub(super) fn template(&mut self, route: Route) -> (Option<&Template>, Egress) {
        let hop = &mut self.hops[route.index()];
        let departure = match (&hop.template, std::mem::take(&mut hop.stale)) {
            (None, _) => Egress::Kernel,
            (_, true) => Egress::XdpAndProbe,
            (_, false) => Egress::Xdp,
        };
        (hop.template.as_ref(), departure)
    }

    /// Drains the subscription.
    pub(super) fn read_changes(&mut self) -> io::Result<()> {
        while let Some(change) = self.changes.next()? {
            match change {
                Change::Neighbour(ip, neighbour) => {
                    for hop in self.hops.iter_mut().filter(|hop| hop.next == Some(ip)) {
                        hop.learn(neighbour, &self.source);
                    }
                }
                Change::Anything => {
                    self.source.mac = sys::mac(&self.netlink, &self.ifname).ok().flatten().unwrap_or(self.source.mac);
                    self.outdated = self.hops.len();
                }
            }
        }
        Ok(())
    }

    /// Looks up some of the routes that a change left in doubt, or all of them.
    pub(super) fn catch_up(&mut self, all: bool) {
        let count = if all { self.outdated } else { self.outdated.min(LOOKUPS_AT_ONCE) };
        for _ in 0..count {
            self.cursor = (self.cursor + 1) % self.hops.len();
            self.look_up(self.cursor);
        }
        self.outdated -= count;
    }

    fn look_up(&mut self, index: usize) {
        let hop = &mut self.hops[index];
        let route = self.netlink.route_by(self.source.ip, hop.peer.ip(), self.egress);
        hop.next = route.as_ref().ok().filter(|route| route.ifindex == self.ifindex).and_then(|route| route.next_hop);
        let neighbour = route
            .and_then(|_| hop.next.map_or(Ok(Neighbour::default()), |next| self.netlink.neighbour(self.ifindex, next)))
            .inspect_err(|error| tracing::debug!("no next hop to {} ({error}), so the kernel sends to it", hop.peer));
        hop.learn(neighbour.unwrap_or_default(), &self.source);
    }
}

impl AsRawFd for Hops {
    /// Readable when there are changes.
    fn as_raw_fd(&self) -> RawFd {
        self.changes.as_raw_fd()
    }
}
