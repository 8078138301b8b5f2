//! Chooses one of this host's addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::patterns::Patterns;
use crate::error::During;
use crate::netlink::Netlink;
use crate::socket;
use crate::{LinkConfig, LinkError};

/// Reserved for documentation (RFC 5737, RFC 3849), so only a default route covers them. They are never sent to.
const FAR_AWAY: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1))];

/// Prefixes of the bridges that Docker, libvirt, Podman and Kubernetes make, which lead only to this host's guests.
const LOCAL_BRIDGES: [&str; 5] = ["docker", "br-", "virbr", "podman", "cni"];

/// One address of this host, other than a link-local one of IPv6, which a peer could not use without naming a zone.
#[derive(Clone)]
pub(super) struct Address {
    pub(super) ifname: String,
    pub(super) ifindex: u32,
    pub(super) ip: IpAddr,
    flags: InterfaceFlags,
}

impl Address {
    pub(super) fn all() -> Result<Vec<Self>, LinkError> {
        let addresses = getifaddrs().during("list the interfaces")?.filter_map(|entry| {
            let ip = socket::internet(&entry.address?)?.ip();
            // An alias is labelled `eth0:1`.
            let ifname = entry.interface_name.split(':').next()?;
            Some(Self { ifname: ifname.into(), ifindex: if_nametoindex(ifname).ok()?, ip, flags: entry.flags })
        });
        Ok(addresses.filter(|address| !matches!(address.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())).collect())
    }

    pub(super) fn is_up(&self) -> bool {
        self.flags.contains(InterfaceFlags::IFF_UP)
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.flags.contains(InterfaceFlags::IFF_LOOPBACK)
    }

    fn is_local_bridge(&self) -> bool {
        LOCAL_BRIDGES.iter().any(|prefix| self.ifname.starts_with(prefix))
    }
}

/// The interfaces that NCCL would use for these patterns, in its order.
pub fn interfaces_matching(patterns: &str) -> Result<Vec<String>, LinkError> {
    let (mut names, Some(patterns)) = (Vec::new(), Patterns::parse(patterns)) else { return Ok(Vec::new()) };
    let is_running = |address: &Address| address.flags.contains(InterfaceFlags::IFF_RUNNING);
    for address in Address::all()?.into_iter().filter(|it| is_running(it) && patterns.rank(&it.ifname).is_some()) {
        // These lead to no other host, so NCCL's own sockets would fail on them.
        if !(names.contains(&address.ifname) || address.is_loopback() || address.is_local_bridge()) {
            names.push(address.ifname);
        }
    }
    Ok(names)
}

/// Whether `peer` is on one of the interface's own subnets.
pub fn is_on_link(interface: &str, peer: IpAddr) -> bool {
    let bits = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => (false, u128::from(ip.to_bits())),
        IpAddr::V6(ip) => (true, ip.to_bits()),
    };
    getifaddrs().into_iter().flatten().filter(|entry| entry.interface_name == interface).any(|entry| {
        let [own, mask] = [entry.address, entry.netmask].map(|it| Some(bits(socket::internet(&it?)?.ip())));
        own.zip(mask).is_some_and(|(own, mask)| own.0 == bits(peer).0 && (own.1 ^ bits(peer).1) & mask.1 == 0)
    })
}

/// Whether the routing table leads from the interface, with the address `own`, to `peer`.
pub fn has_route(interface: &str, own: IpAddr, peer: IpAddr) -> bool {
    let by = |index| crate::netlink::Netlink::open()?.route_by(own, peer, Some(index));
    nix::net::if_::if_nametoindex(interface).is_ok_and(|index| by(index).is_ok())
}

pub(super) fn is_named(config: &LinkConfig) -> bool {
    config.ifname.is_some() || config.ifname_patterns.as_deref().and_then(Patterns::parse).is_some()
}

pub(super) fn choose(config: &LinkConfig, netlink: &mut Netlink) -> Result<Address, LinkError> {
    let addresses = Address::all()?;
    let target = config.route_to.map(|ip| ip.to_canonical());
    let patterns = config.ifname_patterns.as_deref().and_then(Patterns::parse);
    if let (None, None, Some(target)) = (&config.ifname, &patterns, target) {
        return towards(netlink, &addresses, target).cloned();
    }
    let rank = |address: &Address| match (&config.ifname, &patterns) {
        (Some(name), _) => (address.ifname == *name).then_some(0),
        (None, Some(patterns)) => patterns.rank(&address.ifname).filter(|_| address.is_up()),
        (None, None) => address.is_up().then_some(0),
    };
    let mut leading_to =
        |target| towards(netlink, &addresses, target).ok().map(|address| (address.ifindex, address.ip));
    let (to_target, by_default) = (target.and_then(&mut leading_to), FAR_AWAY.map(leading_to));
    let wants_ipv6 = target.is_some_and(|target| target.is_ipv6());
    let best = addresses.iter().filter(|address| rank(address).is_some()).min_by_key(|address| {
        let this = Some((address.ifindex, address.ip));
        (
            this != to_target,
            address.is_loopback(),
            address.is_local_bridge(),
            rank(address),
            !by_default.iter().flatten().any(|&(ifindex, _)| ifindex == address.ifindex),
            address.ip.is_ipv6() != wants_ipv6,
            !by_default.contains(&this),
            !address.flags.contains(InterfaceFlags::IFF_RUNNING),
        )
    });
    best.cloned().ok_or_else(|| none_fits(config, &addresses))
}

fn none_fits(config: &LinkConfig, addresses: &[Address]) -> LinkError {
    let problem = match (&config.ifname, &config.ifname_patterns) {
        (Some(name), _) if if_nametoindex(name.as_str()).is_ok() => {
            format!("{name} has no IPv4 address, and no IPv6 address that is not link-local")
        }
        (Some(name), _) => format!("there is no interface named {name:?}"),
        (None, Some(patterns)) => format!("no interface that is up and has an address matches {patterns:?}"),
        (None, None) => "no interface is up".into(),
    };
    let mut names = Vec::new();
    for address in addresses {
        if !names.contains(&address.ifname) {
            names.push(address.ifname.clone());
        }
    }
    LinkError::Interface(match names.as_slice() {
        [] => format!("{problem}; no interface has an address, so run: ip link set lo up"),
        names => format!("{problem}; give --ifname one of: {}", names.join(", ")),
    })
}

/// The address that is `target`, or else the one from which this host reaches it.
fn towards<'a>(netlink: &mut Netlink, addresses: &'a [Address], target: IpAddr) -> Result<&'a Address, LinkError> {
    let holding = |ip| addresses.iter().find(|address| address.ip == ip);
    if let Some(address) = holding(target) {
        return Ok(address);
    }
    let route =
        netlink.route(None, target).map_err(|cause| LinkError::NoRoute { to: target, cause: Arc::new(cause) })?;
    let mut on_route =
        addresses.iter().filter(|address| address.ifindex == route.ifindex && address.ip.is_ipv4() == target.is_ipv4());
    let preferred = on_route.clone().find(|address| Some(address.ip) == route.source);
    // A routed host may keep its only address on another interface than the one that the route leaves by.
    let elsewhere = route.source.filter(|_| !route.local).and_then(holding);
    preferred.or_else(|| on_route.next()).or(elsewhere).ok_or_else(|| {
        let problem = format!("the interface that reaches {target} has no address of that family but link-local ones");
        LinkError::Interface(format!("{problem}; give it one, or name another with --ifname"))
    })
}
