//! What is known of a host, before any of it is judged.

use braid::{LinkChoice, RdmaError};
use braid_link::{Moderation, XdpFeatures};

#[derive(Clone, Debug)]
pub struct Facts {
    pub hostname: String,
    /// As `uname -r` gives it.
    pub kernel: String,
    pub cloud: Option<Cloud>,
    /// The interface that braid would use, or why there is none.
    pub nic: Result<Nic, String>,
    pub job: Intent,
    pub rights: Rights,
    pub receive_buffer: Option<Sysctl>,
    /// The flows that this host's own firewall tracks, and how many it can.
    pub tracked_flows: Option<(u64, Sysctl)>,
    pub gpus: Gpus,
    /// The RDMA port that braid would use and its modes, or why there is none.
    pub rdma: Result<String, RdmaError>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Aws,
    Gcp,
    Azure,
}

/// How braid is meant to run here.
#[derive(Clone, Debug)]
pub struct Intent {
    pub link: LinkChoice,
    pub zero_copy: bool,
    /// `auto` may attach the XDP program.
    pub attach: bool,
    /// Engines on the host, over all of its ranks.
    pub engines: u64,
    pub paths: u64,
    /// The size of `--ports`.
    pub ports: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub name: String,
    pub address: String,
    pub mtu: usize,
    pub loopback: bool,
    pub ethernet: bool,
    /// The interface itself, or a VLAN's parent. The rest is about this.
    pub device: String,
    pub device_mtu: usize,
    pub driver: String,
    pub driver_version: String,
    /// The driver of the virtual function beneath it, on Azure.
    pub lower_driver: Option<String>,
    /// virtio's feature bits.
    pub virtio_features: Option<u64>,
    pub queues: Queues,
    /// The features that are on, by the kernel's names.
    pub offloads: Vec<String>,
    /// What the driver says that it can do as it is set up now; `None` before Linux 6.3.
    pub abilities: Option<XdpFeatures>,
    pub moderation: Option<Moderation>,
    /// It is set up for busy polling.
    pub defers_interrupts: bool,
    pub kernel_has_multi_buffer: bool,
    pub program: Option<Program>,
    pub counters: Vec<(String, u64)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Queues {
    pub receive: u32,
    pub transmit: u32,
    pub most: u32,
    /// ethtool sets them as `combined`, and not as `rx` and `tx`.
    pub combined: bool,
    /// Those that braid's processes hold now.
    pub taken: u32,
}

/// The XDP program on the NIC.
#[derive(Clone, Debug)]
pub enum Program {
    Braid,
    OtherRelease,
    Foreign {
        id: u32,
        name: String,
    },
    /// Its name can be read only with privileges.
    Unknown {
        id: u32,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Rights {
    pub may_attach: bool,
    pub may_share: bool,
    pub in_user_namespace: bool,
    pub agent: Agent,
    /// `None` if nothing limits it.
    pub lockable_bytes: Option<u64>,
    pub locked_bytes_per_queue: u64,
    pub open_files: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Agent {
    #[default]
    Absent,
    Serves,
    Refuses(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Sysctl {
    pub value: u64,
    /// It is the whole machine's, and this network namespace cannot set it.
    pub read_only: bool,
}

#[derive(Clone, Debug)]
pub struct Gpus {
    /// Their names, as CUDA reports them.
    pub usable: Result<Vec<String>, String>,
    /// NVIDIA's, on the PCI bus.
    pub installed: u64,
}

/// The first two numbers of a version such as `6.1.0-18` or `2.13.3g`.
pub fn version(text: &str) -> (u32, u32) {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
