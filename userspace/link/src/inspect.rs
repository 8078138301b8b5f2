//! What a link would find on this host, learnt without privileges and without changing anything.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::agent::client;
use crate::agent::client::AgentStatus;
use crate::error::During;
use crate::ethtool::Channels;
use crate::ethtool::Driver;
use crate::ethtool::Moderation;
use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::netlink::XdpFeatures;
use crate::xsk::{self, Ownership};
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

pub fn inspect(config: &LinkConfig) -> Result<Inspection, LinkError> {
    config.validate()?;
    let interface = Interface::choose(config)?;
    let device = &interface.device;
    let mut netlink = Netlink::open().during("open a netlink socket")?;
    let queues = device.queues;
    let queues_taken = (0..queues).filter(|&queue| xsk::is_claimed(device.index, queue)).count() as u32;
    let program = netlink.link(device.index).during("ask about the interface")?.program.map(|program| {
        let name = xsk::program_name(program.id).ok();
        let owner = match name.as_deref().map(Ownership::of) {
            Some(Ownership::Ours) => ProgramOwner::Braid,
            Some(Ownership::OtherLayout(_)) => ProgramOwner::OtherRelease,
            Some(Ownership::Foreign) => ProgramOwner::Foreign,
            None if queues_taken > 0 => ProgramOwner::Braid,
            None => ProgramOwner::Unknown,
        };
        AttachedProgram { id: program.id, native: program.native, name, owner }
    });
    let privileges = xsk::Privileges::of_this_thread();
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
        multi_buffer: xsk::kernel_has_multi_buffer(),
        program,
        may_attach: privileges.attach,
        may_share: privileges.share,
        locked_bytes: xsk::LEAST_LOCKED_BYTES,
        agent_socket: config.agent_socket().into(),
        agent: client::status(config, &interface),
        interface: interface.name,
    })
}
