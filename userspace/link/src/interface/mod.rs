//! The interface and the address that a link uses, and the NIC beneath them.

mod choice;
mod patterns;

use std::fs;
use std::net::IpAddr;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use braid_ebpf_maps::MAX_QUEUES;

use self::choice::Address;
pub use self::choice::{has_route, interfaces_matching, is_on_link};
use crate::error::During;
use crate::netlink::{Netlink, Vlan};
use crate::sys::{self, Mac};
use crate::{IPV4_AND_UDP_HEADERS, IPV6_AND_UDP_HEADERS, LinkConfig, LinkError, XdpFeatures, ethtool};

/// Jumbo frames; loopback's 65,536 would make one lost datagram cost too much.
const MAX_MTU: usize = 9000;
/// What every IPv4 host must accept (RFC 791). Below IPv6's own minimum, an interface has no such address.
const MIN_MTU: usize = 576;

#[derive(Clone)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) ip: IpAddr,
    pub(crate) mtu: usize,
    pub(crate) loopback: bool,
    /// `None` unless it is Ethernet.
    pub(crate) mac: Option<Mac>,
    pub(crate) vlan: Option<Vlan>,
    pub(crate) device: Device,
    /// Its own index if packets must leave by it, and `None` if the kernel's routes decide.
    pub(crate) egress: Option<u32>,
}

/// What the XDP program and the AF_XDP socket go on: the interface itself, or a VLAN's parent.
#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mtu: usize,
    /// Empty if it does not say.
    pub(crate) driver: String,
    /// Receive queues in use, as far as the program has room for them.
    pub(crate) queues: u32,
    /// Those that braid may take.
    pub(crate) given: RangeInclusive<u32>,
    /// `None` before Linux 6.3.
    pub(crate) features: Option<XdpFeatures>,
}

impl Interface {
    pub(crate) fn choose(config: &LinkConfig) -> Result<Self, LinkError> {
        let mut netlink = Netlink::open().during("open a netlink socket")?;
        let address = choice::choose(config, &mut netlink)?;
        let mut interface = Self::of(address, &mut netlink)?;
        config.queues.iter().for_each(|queues| interface.device.given = queues.clone());
        Ok(Self { egress: (choice::is_named(config) && interface.has_wire()).then_some(interface.index), ..interface })
    }

    pub(crate) fn with_address(ip: IpAddr) -> Result<Self, LinkError> {
        let address = Address::all()?.into_iter().find(|address| address.ip == ip);
        let address = address.ok_or_else(|| LinkError::Interface(format!("{ip} is not an address of this host")))?;
        Self::of(address, &mut Netlink::open().during("open a netlink socket")?)
    }

    /// The interface `name`, provided that it has the address `ip`.
    pub(crate) fn holding(name: &str, ip: IpAddr) -> Result<Self, LinkError> {
        let address = Address::all()?.into_iter().find(|address| address.ifname == name && address.ip == ip);
        let address = address.ok_or_else(|| LinkError::Interface(format!("{ip} is not an address of {name:?}")))?;
        Self::of(address, &mut Netlink::open().during("open a netlink socket")?)
    }

    fn of(address: Address, netlink: &mut Netlink) -> Result<Self, LinkError> {
        let (name, index) = (address.ifname.clone(), address.ifindex);
        if !address.is_up() {
            return Err(LinkError::Interface(format!("{name} is down; run: ip link set {name} up")));
        }
        let mtu = sys::mtu(netlink, &name).during("read the interface's MTU")?;
        if mtu < MIN_MTU {
            let why = format!("{name} has MTU {mtu}, and braid needs {MIN_MTU}; run: ip link set {name} mtu 1500");
            return Err(LinkError::Interface(why));
        }
        let mac = sys::mac(netlink, &name).during("read the interface's hardware address")?;
        let vlan = netlink.link(index).ok().and_then(|link| link.vlan);
        let device = match vlan {
            Some((_, parent)) => {
                let name = netlink.link(parent).during("find the VLAN's parent")?.name;
                Device::new(netlink, name, parent)?
            }
            None => Device::new(netlink, name.clone(), index)?,
        };
        let vlan = vlan.map(|(vlan, _)| vlan);
        Ok(Self { name, index, ip: address.ip, mtu, loopback: address.is_loopback(), mac, vlan, device, egress: None })
    }

    /// With its queues as they are now: virtio-net turns more on when a program is attached.
    pub(crate) fn recounted(&self) -> Result<Self, LinkError> {
        let netlink = Netlink::open().during("open a netlink socket")?;
        Ok(Self {
            device: Device { queues: self.device.count_queues(&netlink), ..self.device.clone() },
            ..self.clone()
        })
    }

    /// A routed host keeps its address on loopback or a dummy interface, by which nothing can leave.
    pub(crate) fn has_wire(&self) -> bool {
        !self.loopback && self.device.driver != "dummy"
    }

    /// The largest IP packet that a link sends.
    pub(crate) fn max_packet(&self) -> usize {
        self.mtu.min(MAX_MTU)
    }

    pub(crate) fn max_datagram(&self) -> usize {
        self.max_packet() - if self.ip.is_ipv4() { IPV4_AND_UDP_HEADERS } else { IPV6_AND_UDP_HEADERS }
    }

    pub(crate) fn no_xdp(&self, why: impl Into<String>) -> LinkError {
        LinkError::XdpUnavailable { ifname: self.name.clone(), why: why.into() }
    }
}

impl Device {
    fn new(netlink: &Netlink, name: String, index: u32) -> Result<Self, LinkError> {
        let mtu = sys::mtu(netlink, &name).during("read the interface's MTU")?;
        let driver = ethtool::driver(netlink, &name).map(|driver| driver.name).unwrap_or_default();
        let features = crate::netlink::xdp_features(index).ok();
        let device = Self { name, index, mtu, driver, queues: 0, given: 0..=MAX_QUEUES - 1, features };
        Ok(Self { queues: device.count_queues(netlink), ..device })
    }

    fn count_queues(&self, netlink: &Netlink) -> u32 {
        let channels = ethtool::channels(netlink, &self.name).ok().map(|channels| channels.rx + channels.combined);
        channels.or_else(|| self.queues_in_sysfs()).unwrap_or(1).clamp(1, MAX_QUEUES)
    }

    pub(crate) fn given_queues(&self) -> Range<u32> {
        *self.given.start()..self.given.end().saturating_add(1).min(self.queues)
    }

    /// The operator has set it up for busy polling: a packet that nobody polls for waits for a timer.
    pub(crate) fn defers_interrupts(&self) -> bool {
        let setting = |name| fs::read_to_string(self.sysfs()?.join(name)).ok()?.trim().parse::<u64>().ok();
        ["napi_defer_hard_irqs", "gro_flush_timeout"].into_iter().all(|name| setting(name) > Some(0))
    }

    /// `/sys` shows the namespace that mounted it, where the name may be another interface's.
    fn sysfs(&self) -> Option<PathBuf> {
        let directory = PathBuf::from("/sys/class/net").join(&self.name);
        (fs::read_to_string(directory.join("ifindex")).ok()?.trim().parse() == Ok(self.index)).then_some(directory)
    }

    fn queues_in_sysfs(&self) -> Option<u32> {
        let queues = fs::read_dir(self.sysfs()?.join("queues")).ok()?.flatten();
        Some(queues.filter(|queue| queue.file_name().as_encoded_bytes().starts_with(b"rx-")).count() as u32)
    }

    /// A driver that does not know says -1, and a container's veth says 10 Gb/s whatever is behind it.
    pub(crate) fn speed(&self) -> Option<u32> {
        fs::read_to_string(self.sysfs()?.join("speed")).ok()?.trim().parse().ok().filter(|_| self.driver != "veth")
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        let directory = self.sysfs()?;
        // A virtio device hangs from the PCI device that has the node. No node is -1.
        let files = ["device/numa_node", "device/../numa_node"];
        files.iter().find_map(|file| fs::read_to_string(directory.join(file)).ok())?.trim().parse().ok()
    }
}
