//! A Clos network of two or three tiers, down to the PCIe switches of its hosts, and the numbering of its links.

use crate::model::{Fabric, LinkId};

/// A three-tier network of 40-port switches has 16,000 hosts.
pub(crate) const HOSTS_MAX: usize = 16_384;

/// One Gb/s, in bytes a second.
pub(crate) const GBIT: f64 = 1e9 / 8.0;

/// The inside of every host. Each NIC is under a PCIe switch of its own, with an equal share of the GPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Host {
    pub gpus: usize,
    pub nics: usize,
    /// Bytes a second, as every rate here.
    pub nic_rate: f64,
    pub pcie_rate: f64,
    /// Whether its GPUs reach each other without PCIe.
    pub nvlink: bool,
}

impl Default for Host {
    /// A common A100 server: PCIe 4.0 has 16 lanes of 16 GT/s.
    fn default() -> Self {
        Self { gpus: 8, nics: 4, nic_rate: 200.0 * GBIT, pcie_rate: 256.0 * GBIT, nvlink: true }
    }
}

/// Each leaf reaches every spine of its pod. The nth spines of all pods share one group of cores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Network {
    pub spines: usize,
    pub cores_per_spine: usize,
    pub rate: f64,
    pub core_rate: f64,
}

impl Default for Network {
    /// Assumed: half of what 8 default hosts send can leave their leaf, and a third of that a pod of 48 leaves.
    fn default() -> Self {
        Self { spines: 8, cores_per_spine: 4, rate: 400.0 * GBIT, core_rate: 1600.0 * GBIT }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Topology {
    pub host: Host,
    pub network: Network,
    pub leaf_of_host: Vec<usize>,
    pub pod_of_leaf: Vec<usize>,
}

/// The kinds of link, in the order of their numbers. Each link is two ids: away from the GPUs, then towards them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tier {
    /// From a PCIe switch to the CPU.
    Root,
    /// From a PCIe switch through its NIC to the leaf.
    Nic,
    Spine,
    Core,
}

impl Topology {
    pub fn regular(host: Host, network: Network, pods: usize, leaves_per_pod: usize, hosts_per_leaf: usize) -> Self {
        let leaves = pods * leaves_per_pod;
        Self {
            host,
            network,
            leaf_of_host: (0..leaves * hosts_per_leaf).map(|host| host / hosts_per_leaf).collect(),
            pod_of_leaf: (0..leaves).map(|leaf| leaf / leaves_per_pod).collect(),
        }
    }

    pub fn pod_of_host(&self, host: usize) -> usize {
        self.pod_of_leaf[self.leaf_of_host[host]]
    }

    /// Each tier, its links, and their rate.
    fn tiers(&self) -> [(Tier, usize, f64); 4] {
        let Self { host, network, .. } = self;
        let switches = self.leaf_of_host.len() * host.nics;
        let pods = self.pod_of_leaf.last().map_or(0, |last| last + 1);
        [
            (Tier::Root, switches, host.pcie_rate),
            (Tier::Nic, switches, host.nic_rate.min(host.pcie_rate)),
            (Tier::Spine, self.pod_of_leaf.len() * network.spines, network.rate),
            (Tier::Core, pods * network.spines * network.cores_per_spine, network.core_rate),
        ]
    }

    pub fn fabric(&self) -> Fabric {
        let rates = self.tiers().into_iter().flat_map(|(_, links, rate)| std::iter::repeat_n(rate, 2 * links));
        Fabric { capacities: rates.collect() }
    }

    pub(super) fn up(&self, tier: Tier, number: usize) -> LinkId {
        let before: usize = self.tiers().iter().take_while(|each| each.0 != tier).map(|each| each.1).sum();
        LinkId(2 * (before + number) as u32)
    }

    pub(super) fn down(&self, tier: Tier, number: usize) -> LinkId {
        LinkId(self.up(tier, number).0 + 1)
    }

    fn locate(&self, link: LinkId) -> (Tier, usize) {
        let mut number = link.index() / 2;
        for (tier, links, _) in self.tiers() {
            match number.checked_sub(links) {
                Some(rest) => number = rest,
                None => return (tier, number),
            }
        }
        unreachable!("the link came from this topology")
    }

    /// Whether it is PCIe that limits the link.
    pub fn is_pcie(&self, link: LinkId) -> bool {
        match self.locate(link).0 {
            Tier::Root => true,
            Tier::Nic => self.host.pcie_rate < self.host.nic_rate,
            Tier::Spine | Tier::Core => false,
        }
    }

    pub fn describe(&self, link: LinkId) -> String {
        let (nics, Network { spines, cores_per_spine, .. }) = (self.host.nics, self.network);
        let (lower, upper) = match self.locate(link) {
            (Tier::Root, n) => (format!("host {} PCIe switch {}", n / nics, n % nics), "its CPU".into()),
            (Tier::Nic, n) => {
                (format!("host {} NIC {}", n / nics, n % nics), format!("leaf {}", self.leaf_of_host[n / nics]))
            }
            (Tier::Spine, n) => (format!("leaf {}", n / spines), format!("spine {}", n % spines)),
            (Tier::Core, n) => {
                let cores = spines * cores_per_spine;
                (format!("pod {} spine {}", n / cores, n % cores / cores_per_spine), format!("core {}", n % cores))
            }
        };
        if link.0.is_multiple_of(2) { format!("{lower} to {upper}") } else { format!("{lower} from {upper}") }
    }
}
