//! The shape of a lab.

use std::fmt;
use std::str::FromStr;

use clap::value_parser;
use serde::{Deserialize, Serialize};

/// The fastest rate that a link or a policer may be given, in Mb/s; far beyond what a core can forward.
pub const MAX_MBIT: i64 = 100_000;
/// From what every IPv4 host must accept to the largest that veth allows.
pub const MTU_RANGE: std::ops::RangeInclusive<i64> = 576..=65_535;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub hosts: HostSettings,
    /// Without one, two hosts share one unshaped cable.
    pub fabric: Option<Fabric>,
    /// That cable is a long route instead.
    #[serde(default)]
    pub cloud: Option<Cloud>,
}

impl Settings {
    /// Four hosts on the default fabric.
    pub fn fabric() -> Settings {
        Settings { fabric: Some(Fabric::default()), ..Settings::pair() }
    }

    /// Two hosts on one cable.
    pub fn pair() -> Settings {
        Settings::default()
    }

    pub fn host_count(&self) -> usize {
        self.fabric.map_or(2, |fabric| 2 * usize::from(fabric.hosts))
    }

    pub fn spine_count(&self) -> usize {
        self.fabric.map_or(0, |fabric| fabric.spines.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
pub struct HostSettings {
    /// The MTU of every link
    #[arg(long, default_value_t = Self::default().mtu, value_parser = value_parser!(u16).range(MTU_RANGE))]
    pub mtu: u16,
    /// Receive queues of a host's interface
    #[arg(long, default_value_t = Self::default().queues, value_parser = value_parser!(u8).range(1..=64))]
    pub queues: u8,
    /// The hosts' TCP congestion control
    #[arg(long, value_enum, default_value_t = Self::default().tcp)]
    pub tcp: TcpCongestion,
    /// The offloads of the hosts' interfaces
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub nic: Nic,
    /// Give each host an eth1 too, on a subnet and a switch of their own
    #[arg(long)]
    #[serde(default)]
    pub second_nic: bool,
    /// Give each interface an IPv6 address too
    #[arg(long)]
    #[serde(default)]
    pub ipv6: bool,
}

impl Default for HostSettings {
    fn default() -> Self {
        // 3498 is the largest MTU at which ENA and mlx5 run XDP with one buffer a packet.
        HostSettings { mtu: 3498, queues: 1, tcp: TcpCongestion::Cubic, nic: Nic::Bare, second_nic: false, ipv6: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum TcpCongestion {
    Cubic,
    Bbr,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Nic {
    /// None: every packet has the size and the checksum that it would have on a wire
    #[default]
    Bare,
    /// Checksums
    Csum,
    /// Checksums and TCP segmentation, as most NICs have
    Tso,
    /// Those, and UDP segmentation
    Uso,
    /// As tso, but arriving UDP is not merged, as in a container
    Pod,
}

impl Nic {
    /// For `ethtool -K`, on an interface that has none. With TSO, veth merges UDP only if it may merge what it forwards.
    pub(super) fn features(self) -> &'static str {
        match self {
            Nic::Bare => "gro on",
            Nic::Csum => "gro on tx on gso on",
            Nic::Pod => "gro on tx on gso on tso on",
            Nic::Tso => "gro on tx on gso on tso on rx-udp-gro-forwarding on",
            Nic::Uso => "gro on tx on gso on tso on rx-udp-gro-forwarding on tx-udp-segmentation on",
        }
    }
}

/// Two leaves under several spines.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
pub struct Fabric {
    /// Hosts on each of the two leaves
    #[arg(long, default_value_t = Self::default().hosts, value_parser = value_parser!(u8).range(1..=64))]
    pub hosts: u8,
    /// Spines, each one path between the leaves
    #[arg(long, default_value_t = Self::default().spines, value_parser = value_parser!(u8).range(1..=64))]
    pub spines: u8,
    /// The rate of each spine link, in Mb/s
    #[arg(long, default_value_t = Self::default().mbit, value_parser = value_parser!(u32).range(1..=MAX_MBIT))]
    pub mbit: u32,
    /// The rate of the link to each host, in Mb/s [default: that of all spines together]
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_MBIT))]
    pub host_mbit: Option<u32>,
    /// The queue of each switch port, in KiB
    #[arg(long, default_value_t = Self::default().queue_kb, value_parser = value_parser!(u32).range(4..=1 << 20))]
    pub queue_kb: u32,
}

impl Default for Fabric {
    fn default() -> Self {
        // Slow enough that the links are the bottleneck, not the two cores that forward and run the hosts.
        Fabric { hosts: 2, spines: 4, mbit: 100, host_mbit: None, queue_kb: 256 }
    }
}

/// What lies between two regions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[group(skip)]
pub struct Cloud {
    /// The shortest round trip, in microseconds
    #[arg(long, default_value_t = Self::default().rtt_us, value_parser = value_parser!(u32).range(..=1_000_000))]
    pub rtt_us: u32,
    /// Each flow takes up to this many microseconds longer, each way
    #[arg(long, default_value_t, value_parser = value_parser!(u32).range(..=1_000_000))]
    pub spread_us: u32,
    /// The rate of the link, in Mb/s
    #[arg(long, default_value_t = Self::default().mbit, value_parser = value_parser!(u32).range(1..=MAX_MBIT))]
    pub mbit: u32,
    /// The cap on each flow, in Mb/s
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_MBIT))]
    pub flow_mbit: Option<u32>,
    /// The queue of the link, and of each capped flow, in KiB
    #[arg(long, default_value_t = Self::default().queue_kb, value_parser = value_parser!(u32).range(4..=1 << 20))]
    pub queue_kb: u32,
    /// Packets in 10,000 that are lost at random, each way
    #[arg(long, default_value_t, value_parser = value_parser!(u16).range(..=10_000))]
    pub loss: u16,
}

impl Default for Cloud {
    fn default() -> Self {
        Cloud { rtt_us: 60_000, spread_us: 0, mbit: 300, flow_mbit: None, queue_kb: 256, loss: 0 }
    }
}

/// A range of ports, written as braid and nftables both write it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = text.split_once('-').and_then(|(first, last)| first.parse().ok().zip(last.parse().ok()));
        let ports = ends.map(|(first, last)| Ports { first, last });
        ports.filter(|ports| (1..=ports.last).contains(&ports.first)).ok_or("expected FIRST-LAST, such as 7000-7015")
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
