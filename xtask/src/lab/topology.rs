//! The lab's wiring, as data, and the scripts that build it.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::settings::{Fabric, Settings, TcpCongestion};

/// Both lie in 198.18.0.0/15, which RFC 2544 reserves for benchmarks.
const HOST_NET: u8 = 18;
const SPINE_NET: u8 = 19;
/// The second NICs' subnet, after the last that 64 spines take.
const RAIL_SUBNET: usize = 128;
/// Source and destination address, protocol, source and destination port (ip-sysctl.rst).
const FIVE_TUPLE: &str = "0x37";

/// One network namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    Host(usize),
    Leaf(usize),
    Spine(usize),
    /// The Ethernet switch of the hosts' second NICs.
    Rail,
    /// The long route of a cloud.
    Wire,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Node::Host(number) => write!(f, "host{number}"),
            Node::Leaf(number) => write!(f, "leaf{number}"),
            Node::Spine(number) => write!(f, "spine{number}"),
            Node::Rail => write!(f, "rail1"),
            Node::Wire => write!(f, "wire0"),
        }
    }
}

/// One end of a cable.
pub struct Port {
    pub node: Node,
    pub name: String,
    /// An Ethernet switch's ports have none.
    address: Option<Ipv4Addr>,
    /// The rate at which it sends. Only switches shape, since AF_XDP bypasses a host's queueing discipline.
    pub mbit: Option<u32>,
}

impl Port {
    /// The command that makes this port send at `mbit`, behind the fabric's queue.
    pub fn shaping(&self, mbit: u32, settings: &Settings) -> String {
        let queue_kb = settings.fabric.unwrap_or_default().queue_kb;
        // The bucket must hold a whole packet.
        let burst_kb = (u32::from(settings.hosts.mtu) / 1024 + 2).max(32);
        format!("tc qdisc replace dev {} root tbf rate {mbit}mbit burst {burst_kb}kb limit {queue_kb}kb\n", self.name)
    }
}

fn address(net: u8, subnet: usize, last: usize) -> Ipv4Addr {
    Ipv4Addr::new(198, net, subnet as u8, last as u8)
}

pub fn host_address(settings: &Settings, host: usize) -> Ipv4Addr {
    if settings.fabric.is_some() { address(HOST_NET, host, 2) } else { address(HOST_NET, 0, host + 1) }
}

pub fn second_address(host: usize) -> Ipv4Addr {
    address(SPINE_NET, RAIL_SUBNET, host + 1)
}

pub fn gateway_address(host: usize) -> Ipv4Addr {
    address(HOST_NET, host, 1)
}

/// It lies in the host's subnet, so that the fabric routes it to the host's leaf.
pub fn public_address(host: usize) -> Ipv4Addr {
    address(HOST_NET, host, 3)
}

/// The IPv6 twin of 198.18.B.C is 2001:2:0:B::C, in the range that RFC 5180 reserves for benchmarks. A /24 becomes a /64.
pub fn twin(address: Ipv4Addr) -> Ipv6Addr {
    let [_, net, subnet, last] = address.octets();
    Ipv6Addr::new(0x2001, 2, 0, u16::from_be_bytes([net - HOST_NET, subnet]), 0, 0, 0, last.into())
}

pub fn nodes(settings: &Settings) -> Vec<Node> {
    let leaves = if settings.fabric.is_some() { 0..2 } else { 0..0 };
    let hosts = (0..settings.host_count()).map(Node::Host);
    let switches = leaves.map(Node::Leaf).chain((0..settings.spine_count()).map(Node::Spine));
    hosts
        .chain(switches)
        .chain(settings.hosts.second_nic.then_some(Node::Rail))
        .chain(settings.cloud.map(|_| Node::Wire))
        .collect()
}

/// On the cable between a spine and a leaf, the spine is 1 and the leaf is 2.
fn spine_address(spine: usize, leaf: usize, last: usize) -> Ipv4Addr {
    address(SPINE_NET, 2 * spine + leaf, last)
}

/// The leaf's end, then the spine's.
pub fn spine_cable(fabric: &Fabric, spine: usize, leaf: usize) -> [Port; 2] {
    let port = |node, name, last| Port {
        node,
        name,
        address: Some(spine_address(spine, leaf, last)),
        mbit: Some(fabric.mbit),
    };
    [port(Node::Leaf(leaf), format!("up{spine}"), 2), port(Node::Spine(spine), format!("down{leaf}"), 1)]
}

fn cables(settings: &Settings) -> Vec<[Port; 2]> {
    let mbit = settings.fabric.map(|fabric| fabric.host_mbit.unwrap_or(u32::from(fabric.spines) * fabric.mbit));
    let nic = |host, name: &str, ip| Port { node: Node::Host(host), name: name.into(), address: Some(ip), mbit: None };
    let first_nic = |host| nic(host, "eth0", host_address(settings, host));
    let facing = |host, node, address| Port { node, name: format!("host{host}"), address, mbit };
    let hosts = 0..settings.host_count();
    let mut cables = match &settings.fabric {
        None if settings.cloud.is_some() => {
            hosts.clone().map(|host| [first_nic(host), facing(host, Node::Wire, None)]).collect()
        }
        None => vec![[first_nic(0), first_nic(1)]],
        Some(fabric) => {
            let to_leaf = |host| [first_nic(host), facing(host, Node::Leaf(host % 2), Some(gateway_address(host)))];
            let uplinks = |spine| [0, 1].map(|leaf| spine_cable(fabric, spine, leaf));
            hosts.clone().map(to_leaf).chain((0..settings.spine_count()).flat_map(uplinks)).collect()
        }
    };
    if settings.hosts.second_nic {
        cables.extend(hosts.map(|host| [nic(host, "eth1", second_address(host)), facing(host, Node::Rail, None)]));
    }
    cables
}

/// Input for `ip -batch` that lays every cable between namespaces that exist.
pub fn cabling(settings: &Settings, namespace: impl Fn(Node) -> String) -> String {
    let lay = |(number, [near, far]): (usize, &[Port; 2])| {
        let queues = if matches!(near.node, Node::Host(_)) { settings.hosts.queues } else { 1 };
        // If both ends have one index, the kernel may take a second to notice the carrier (linkwatch_urgent_event).
        let end = |port: &Port, index: usize| {
            let place = format!("name {} index {index} netns {}", port.name, namespace(port.node));
            format!("{place} mtu {} numrxqueues {queues} numtxqueues {queues}", settings.hosts.mtu)
        };
        format!("link add {} type veth peer {}\n", end(near, 100 + 2 * number), end(far, 101 + 2 * number))
    };
    cables(settings).iter().enumerate().map(lay).collect()
}

/// The shell script that sets up `node` from inside, once its cables are laid.
pub fn configuration(settings: &Settings, node: Node) -> String {
    let is_host = matches!(node, Node::Host(_));
    let mut script = String::new();
    let mut batch = String::from("link set lo up\n");
    match node {
        Node::Host(_) | Node::Wire => {}
        Node::Leaf(_) | Node::Spine(_) => script += &forwarding(settings),
        Node::Rail => batch += "link add name switch up type bridge\n",
    }
    if settings.hosts.ipv6 {
        // Otherwise an address, the link-local ones included, cannot be used for its first second or two.
        script += "for check in /proc/sys/net/ipv6/conf/*/accept_dad; do echo 0 > $check; done\n";
    }
    for port in cables(settings).iter().flatten().filter(|port| port.node == node) {
        let name = &port.name;
        // With offloads off, every packet has the size and the checksum that it would have on a wire.
        script += &format!("ethtool -K {name} tx off tso off gso off tx-udp-segmentation off\n");
        script.extend(is_host.then(|| format!("ethtool -K {name} {}\n", settings.hosts.nic.features())));
        script.extend(port.mbit.map(|mbit| port.shaping(mbit, settings)));
        match port.address {
            Some(ip) => {
                batch.extend(families(settings).map(|is| format!("address add {} dev {name}\n", is.subnet(ip))))
            }
            None if node == Node::Wire => {}
            None => batch += &format!("link set {name} master switch\n"),
        }
        batch += &format!("link set {name} up\n");
    }
    batch.extend(families(settings).map(|family| routes(settings, node, family)));
    format!("{script}ip -batch - <<END\n{batch}END\n")
}

#[derive(Clone, Copy)]
enum Family {
    V4,
    V6,
}

fn families(settings: &Settings) -> impl Iterator<Item = Family> {
    [Family::V4].into_iter().chain(settings.hosts.ipv6.then_some(Family::V6))
}

impl Family {
    fn pick(self, v4: String, v6: String) -> String {
        match self {
            Family::V4 => v4,
            Family::V6 => v6,
        }
    }

    fn address(self, ip: Ipv4Addr) -> String {
        self.pick(ip.to_string(), twin(ip).to_string())
    }

    fn subnet(self, ip: Ipv4Addr) -> String {
        self.pick(format!("{ip}/24"), format!("{}/64", twin(ip)))
    }

    fn all_hosts(self) -> String {
        let ip = address(HOST_NET, 0, 0);
        self.pick(format!("{ip}/16"), format!("{}/56", twin(ip)))
    }
}

fn forwarding(settings: &Settings) -> String {
    // Policy 3 hashes the real headers, as a switch does. Policy 1 would reuse the sending socket's hash across veth.
    let enable = |family: Family| {
        format!(
            "cd /proc/sys/net/{}\n\
             echo 1 > conf/all/forwarding\n\
             echo 3 > fib_multipath_hash_policy\n\
             echo {FIVE_TUPLE} > fib_multipath_hash_fields\n",
            family.pick("ipv4".into(), "ipv6".into())
        )
    };
    families(settings).map(enable).collect::<String>()
        + "for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $filter; done\n"
}

fn routes(settings: &Settings, node: Node, family: Family) -> String {
    let all_hosts = family.all_hosts();
    let tcp = match settings.hosts.tcp {
        TcpCongestion::Cubic => "cubic",
        TcpCongestion::Bbr => "bbr",
    };
    match node {
        Node::Host(_) if settings.fabric.is_none() => {
            format!(
                "route replace {} dev eth0 metric {} congctl {tcp}\n",
                family.subnet(address(HOST_NET, 0, 0)),
                family.pick("0".into(), "256".into())
            )
        }
        Node::Host(host) => {
            format!("route add {all_hosts} via {} congctl {tcp}\n", family.address(gateway_address(host)))
        }
        Node::Leaf(leaf) => {
            let hop = |spine| format!(" nexthop via {}", family.address(spine_address(spine, leaf, 1)));
            format!("route add {all_hosts}{}\n", (0..settings.spine_count()).map(hop).collect::<String>())
        }
        Node::Spine(spine) => {
            let leaf_of = |host: usize| family.address(spine_address(spine, host % 2, 2));
            let route =
                |host| format!("route add {} via {}\n", family.subnet(address(HOST_NET, host, 0)), leaf_of(host));
            (0..settings.host_count()).map(route).collect()
        }
        Node::Rail | Node::Wire => String::new(),
    }
}
