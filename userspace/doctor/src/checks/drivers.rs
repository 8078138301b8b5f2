//! What drivers demand of XDP and do not tell the kernel, for 4 KiB pages: from Linux 7.3, and Amazon's ENA 2.17.

use braid_link::XdpFeatures;

use crate::facts::{Nic, version};

/// A page, less XDP's headroom, the kernel's shared info and an Ethernet header.
const ONE_PAGE: usize = 3506;
/// The same, less what ENA (until 2.17) and mlx5 keep for a VLAN tag and the frame's checksum.
const COMMON: usize = 3498;

pub const LRO: &str = "rx-lro";
pub const HARDWARE_GRO: &str = "rx-gro-hw";

/// A driver's rules.
pub struct Rules {
    pub title: &'static str,
    /// The largest MTU at which a packet is in one buffer.
    pub mtu: usize,
    /// Offloads with which it refuses a program.
    pub offloads: &'static [&'static str],
    /// It keeps a transmit queue for XDP beside each ordinary one.
    pub halves_queues: bool,
    /// What it can do, where it cannot be asked: before Linux 6.3, or since it reports nothing while a rule is broken.
    pub presumed: XdpFeatures,
    pub way_to_zero_copy: Option<&'static str>,
    pub remark: Option<&'static str>,
}

/// `None` for a driver that is not described here.
pub fn rules_of(nic: &Nic) -> Option<Rules> {
    let can = |zero_copy, multi_buffer| XdpFeatures { zero_copy, multi_buffer, ..UNKNOWN.presumed };
    let plain = |title, mtu| Rules { title, mtu, offloads: &[], ..UNKNOWN };
    Some(match nic.driver.as_str() {
        // ena_xdp.h and RELEASENOTES.md. Amazon's build has a version of its own; the kernel's reports the kernel's.
        "ena" => {
            let amazons = Some(version(&nic.driver_version)).filter(|&(major, _)| major == 2);
            let since = |minor| amazons >= Some((2, minor));
            // ena_set_channels withdraws XDP's features while too many queues are in use.
            let offers_xdp = amazons.is_none() && nic.abilities.is_some_and(|abilities| abilities.native);
            let lifted = offers_xdp && 2 * nic.queues.receive > nic.queues.most;
            Rules {
                halves_queues: !since(17) && !lifted,
                presumed: can(since(13), since(14)),
                way_to_zero_copy: Some(
                    "install Amazon's ENA driver, 2.13 or later: https://github.com/amzn/amzn-drivers",
                ),
                remark: Some("it resets the NIC whenever XDP attaches or detaches"),
                ..plain("Amazon's ENA", COMMON)
            }
        }
        // gve_verify_xdp_configuration: a 2 KiB buffer, less the Ethernet header and padding.
        "gve" => Rules {
            offloads: &[LRO, HARDWARE_GRO],
            halves_queues: true,
            remark: Some(
                "it needs header split off and 2 KiB buffers (ethtool -g), and for zero-copy a VPC whose MTU is at most 3826",
            ),
            ..plain("Google's gVNIC", 2032)
        },
        // netvsc_xdp_set, which hands the program on to the virtual function.
        "hv_netvsc" => {
            let mtu =
                if nic.lower_driver.as_ref().is_some_and(|lower| lower.starts_with("mlx")) { COMMON } else { ONE_PAGE };
            Rules { offloads: &[LRO], ..plain("Hyper-V's and Azure's synthetic NIC", mtu) }
        }
        // MANA_XDP_MTU_MAX.
        "mana" => plain("Azure's MANA", ONE_PAGE),
        // virtnet_xdp_set.
        "virtio_net" => Rules { way_to_zero_copy: Some("run Linux 6.13 or later"), ..plain("virtio", ONE_PAGE) },
        // mlx5e_xdp_allowed and mlx5e_set_xdp_feature.
        "mlx5_core" => {
            Rules { offloads: &[LRO, HARDWARE_GRO], presumed: can(true, true), ..plain("NVIDIA ConnectX", COMMON) }
        }
        "ice" | "i40e" => Rules { presumed: can(true, false), ..plain("Intel Ethernet", 3046) },
        // veth_xdp_set checks the peer's MTU, which is taken to be the same.
        "veth" => plain("a virtual cable", 3520),
        _ => return None,
    })
}

/// For a driver that is not described here.
pub const UNKNOWN: Rules = Rules {
    title: "braid has no notes on it",
    mtu: COMMON,
    offloads: &[LRO],
    halves_queues: false,
    presumed: XdpFeatures {
        native: true,
        zero_copy: false,
        multi_buffer: false,
        zero_copy_pieces: 1,
        tx_checksum: false,
    },
    way_to_zero_copy: None,
    remark: None,
};

/// Whether the hypervisor merges or checksums packets and gives the guest no way to stop it (virtnet_xdp_set).
pub fn virtio_offloads_are_fixed(features: u64) -> bool {
    const CTRL_GUEST_OFFLOADS: u64 = 1 << 2;
    const GUEST_CSUM_TSO4_TSO6_ECN_UFO_USO4_USO6: u64 = 1 << 1 | 0b1111 << 7 | 0b11 << 54;
    features & CTRL_GUEST_OFFLOADS == 0 && features & GUEST_CSUM_TSO4_TSO6_ECN_UFO_USO4_USO6 != 0
}

/// virtio-net reports zero-copy, and then refuses it unless the device uses the DMA API (virtnet_xsk_pool_enable).
pub fn virtio_lacks_dma(features: u64) -> bool {
    const ACCESS_PLATFORM: u64 = 1 << 33;
    features & ACCESS_PLATFORM == 0
}
