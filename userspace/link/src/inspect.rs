//! What a link would find on this host, learnt without privileges and without changing anything.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::agent::client;
use crate::error::During;
use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::xdp::{self, Lineage};
use crate::{LinkConfig, LinkError, ethtool};

/// The interface that [`Link::open`](crate::Link::open) would choose, and what bears on XDP there.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    pub interface: String,
    pub ip: IpAddr,
    pub mtu: usize,
    pub loopback: bool,
    pub ethernet: bool,
    /// The NIC that takes the XDP program: the interface itself, or a VLAN's parent. The rest is about this.
    pub device: String,
    pub device_mtu: usize,
    pub numa_node: Option<u32>,
    pub driver: Option<Driver>,
    /// `None` if the driver does not say.
    pub channels: Option<Channels>,
    /// Receive queues in use, and how many of them a braid process or the agent holds.
    pub queues: u32,
    pub queues_taken: u32,
    /// What `ethtool -S` shows.
    pub statistics: Vec<(String, u64)>,
    /// The names, as `ethtool -k` has them from the kernel, of the features that are on: `rx-lro`, `rx-gro-hw`.
    pub features: Vec<String>,
    /// `None` if the driver does not say.
    pub moderation: Option<Moderation>,
    /// It is set up for busy polling, which zero-copy sockets then use.
    pub defers_interrupts: bool,
    /// `None` before Linux 6.3.
    pub xdp_features: Option<XdpFeatures>,
    /// The kernel has multi-buffer AF_XDP (Linux 6.6), without which the MTU must fit one buffer.
    pub multi_buffer: bool,
    pub program: Option<AttachedProgram>,
    /// This process may attach a program and bind a queue itself.
    pub may_attach: bool,
    /// It may also join the program that another process attached, which takes `cap_sys_admin`.
    pub may_share: bool,
    /// The least that one queue counts against `ulimit -l`, unless the process has `cap_ipc_lock` or uses the agent.
    pub locked_bytes: usize,
    pub agent_socket: PathBuf,
    pub agent: AgentStatus,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub name: String,
    pub version: String,
}

/// What `ethtool -l` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub combined: u32,
    pub max_rx: u32,
    pub max_tx: u32,
    pub max_combined: u32,
}

/// What the driver says that it can do, as it is set up now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpFeatures {
    /// It runs a program natively, and can redirect.
    pub native: bool,
    pub zero_copy: bool,
    pub multi_buffer: bool,
    /// The most buffers that a packet may take in zero-copy mode.
    pub zero_copy_pieces: usize,
    /// It finishes the checksums of AF_XDP's packets on request.
    pub tx_checksum: bool,
}

/// How long the NIC holds back a receive interrupt, as `ethtool -c` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    pub micros: u32,
    pub adaptive: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachedProgram {
    pub id: u32,
    /// It runs in the driver, and not in generic mode or on the NIC.
    pub native: bool,
    /// Reading it takes `cap_sys_admin`.
    pub name: Option<String>,
    pub owner: ProgramOwner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProgramOwner {
    /// braid's, which more processes can share.
    Braid,
    /// That of a release of braid with other maps.
    OtherRelease,
    Foreign,
    /// Its name cannot be read, and no process of this release holds a queue.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AgentStatus {
    /// Nothing listens on its socket.
    Absent,
    /// It would give this user a queue of this interface, if one is free.
    Serves,
    /// Why it would not.
    Refuses(String),
}

pub fn inspect(config: &LinkConfig) -> Result<Inspection, LinkError> {
    config.validate()?;
    let interface = Interface::choose(config)?;
    let device = &interface.device;
    let mut netlink = Netlink::open().during("open a netlink socket")?;
    let queues = device.queues;
    let queues_taken = (0..queues).filter(|&queue| xdp::is_claimed(device.index, queue)).count() as u32;
    let program = netlink.link(device.index).during("ask about the interface")?.program.map(|program| {
        let name = xdp::program_name(program.id).ok();
        let owner = match name.as_deref().map(Lineage::of) {
            Some(Lineage::Ours) => ProgramOwner::Braid,
            Some(Lineage::OtherLayout(_)) => ProgramOwner::OtherRelease,
            Some(Lineage::Foreign) => ProgramOwner::Foreign,
            None if queues_taken > 0 => ProgramOwner::Braid,
            None => ProgramOwner::Unknown,
        };
        AttachedProgram { id: program.id, native: program.native, name, owner }
    });
    let privileges = xdp::Privileges::of_this_thread();
    Ok(Inspection {
        ip: interface.ip,
        mtu: interface.mtu,
        loopback: interface.loopback,
        ethernet: interface.mac.is_some(),
        device: device.name.clone(),
        device_mtu: device.mtu,
        numa_node: device.numa_node(),
        driver: ethtool::driver(&netlink, &device.name).ok(),
        channels: ethtool::channels(&netlink, &device.name).ok(),
        queues,
        queues_taken,
        statistics: ethtool::statistics(&netlink, &device.name).unwrap_or_default(),
        features: ethtool::active_features(&netlink, &device.name).unwrap_or_default(),
        moderation: ethtool::moderation(&netlink, &device.name).ok(),
        defers_interrupts: device.defers_interrupts(),
        xdp_features: device.features,
        multi_buffer: xdp::kernel_has_multi_buffer(),
        program,
        may_attach: privileges.attach,
        may_share: privileges.share,
        locked_bytes: xdp::LEAST_LOCKED_BYTES,
        agent_socket: config.agent_socket().into(),
        agent: client::status(config, &interface),
        interface: interface.name,
    })
}
