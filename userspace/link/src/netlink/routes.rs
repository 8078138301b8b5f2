//! Routes and neighbours.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::Netlink;
use crate::sys::Mac;

/// How the kernel would send to an address.
pub(crate) struct KernelRoute {
    pub(crate) ifindex: u32,
    pub(crate) source: Option<IpAddr>,
    /// The address is this host's own.
    pub(crate) local: bool,
    pub(crate) broadcast: bool,
    /// The neighbour that takes the frame, unless the route needs more than a plain frame.
    pub(crate) next_hop: Option<IpAddr>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Neighbour {
    /// `None` until ARP or neighbour discovery has an answer, and again once it gets none.
    pub(crate) mac: Option<Mac>,
    /// The kernel will check the address again when it next uses it.
    pub(crate) stale: bool,
}

impl Neighbour {
    pub(super) fn of(message: &NeighbourMessage) -> Self {
        use NeighbourState::{Delay, Noarp, Permanent, Probe, Reachable, Stale};
        let usable = matches!(message.header.state, Reachable | Stale | Delay | Probe | Permanent | Noarp);
        let mac = message.attributes.iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) if usable => Mac::try_from(bytes.as_slice()).ok(),
            _ => None,
        });
        Self { mac, stale: message.header.state == Stale }
    }
}

impl Netlink {
    pub(crate) fn route(&mut self, from: Option<IpAddr>, to: IpAddr) -> io::Result<KernelRoute> {
        self.look_up(query(from, to, None), to)
    }

    /// The route of a socket that is tied to the interface `egress`, if there is one, unless `to` is this host's own.
    pub(crate) fn route_by(&mut self, from: IpAddr, to: IpAddr, egress: Option<u32>) -> io::Result<KernelRoute> {
        let usual = self.route(Some(from), to);
        let fits = |route: &KernelRoute| route.local || route.broadcast || Some(route.ifindex) == egress;
        let Some(ifindex) = egress.filter(|_| !usual.as_ref().is_ok_and(fits)) else { return usual };
        let by = |from| query(from, to, Some(RouteAttribute::Oif(ifindex)));
        if to.is_ipv4() {
            // With no route, the kernel takes the peer to be on the link. Asking for the table's entry shows which.
            let mut entry = by(Some(from));
            entry.header.flags = RouteFlags::FibMatch;
            self.request(&RouteNetlinkMessage::GetRoute(entry), 0)?;
        }
        match self.look_up(by(Some(from)), to) {
            Ok(route) if fits(&route) => Ok(route),
            // IPv6 keeps to the interface only in a query that has no source.
            _ => self.look_up(by(None), to),
        }
    }

    /// Whether the kernel would refuse a packet from `peer` to `own` that came in by an interface, for its source.
    pub(crate) fn refuses_source(&mut self, own: IpAddr, peer: IpAddr, ifindex: u32) -> bool {
        let arrival = RouteNetlinkMessage::GetRoute(query(Some(peer), own, Some(RouteAttribute::Iif(ifindex))));
        // The code depends on the kernel's release.
        self.request(&arrival, 0).is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EXDEV | libc::EINVAL)))
    }

    fn look_up(&mut self, request: RouteMessage, to: IpAddr) -> io::Result<KernelRoute> {
        let RouteNetlinkMessage::NewRoute(answer) = self.ask(&RouteNetlinkMessage::GetRoute(request))? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (mut ifindex, mut source, mut next_hop) = (0, None, Some(to));
        let mut plain = answer.header.kind == RouteType::Unicast;
        for attribute in answer.attributes {
            match attribute {
                RouteAttribute::Oif(index) => ifindex = index,
                RouteAttribute::PrefSource(address) => source = ip(&address),
                RouteAttribute::Gateway(address) => next_hop = ip(&address),
                RouteAttribute::Via(RouteVia::Inet6(gateway)) => next_hop = Some(gateway.into()),
                RouteAttribute::Via(_) | RouteAttribute::EncapType(_) => plain = false,
                _ => {}
            }
        }
        let (local, broadcast) = (answer.header.kind == RouteType::Local, answer.header.kind == RouteType::Broadcast);
        Ok(KernelRoute { ifindex, source, local, broadcast, next_hop: next_hop.filter(|_| plain) })
    }

    pub(crate) fn neighbour(&mut self, ifindex: u32, ip: IpAddr) -> io::Result<Neighbour> {
        let mut request = NeighbourMessage::default();
        request.header.family = family(ip);
        request.header.ifindex = ifindex;
        request.attributes.push(NeighbourAttribute::Destination(match ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        match self.ask(&RouteNetlinkMessage::GetNeighbour(request)) {
            Ok(RouteNetlinkMessage::NewNeighbour(answer)) => Ok(Neighbour::of(&answer)),
            Ok(_) => Err(io::ErrorKind::InvalidData.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Neighbour::default()),
            Err(error) => Err(error),
        }
    }

    fn ask(&mut self, request: &RouteNetlinkMessage) -> io::Result<RouteNetlinkMessage> {
        let answer = self.request(request, 0)?;
        match NetlinkMessage::deserialize(answer).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(answer) => Ok(answer),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

fn query(from: Option<IpAddr>, to: IpAddr, interface: Option<RouteAttribute>) -> RouteMessage {
    let bits = if to.is_ipv4() { 32 } else { 128 };
    let mut request = RouteMessage::default();
    request.header.address_family = family(to);
    request.header.destination_prefix_length = bits;
    request.attributes.push(RouteAttribute::Destination(to.into()));
    if let Some(from) = from {
        request.header.source_prefix_length = bits;
        request.attributes.push(RouteAttribute::Source(from.into()));
    }
    request.attributes.extend(interface);
    request
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}
