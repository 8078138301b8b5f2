//! The names and layouts of the maps that the XDP program shares with userspace.
//!
//! This crate is compiled for both, so it has no dependencies and no `std`. After changing it, run `cargo xtask ebpf`.
#![no_std]

/// Processes share a program only if they agree on this. Raise it, and rename the entry points, whenever a map's layout
/// or meaning changes.
pub const LAYOUT: u32 = 3;

/// The entry point for frames in one buffer. Every release names its entry points `braid_*_v` and its [`LAYOUT`].
pub const PROGRAM: &str = "braid_steer_v3";
/// The same, for frames in several buffers.
pub const JUMBO_PROGRAM: &str = "braid_jumbo_v3";
/// An array of [`Queue`] that userspace maps as a [`Table`].
pub const TABLE: &str = "BRAID_TABLE";
/// An XSK map from a receive queue to the AF_XDP socket that is bound to it.
pub const SOCKETS: &str = "BRAID_SOCKETS";

/// As many as the largest mlx5 configuration has.
pub const MAX_QUEUES: u32 = 256;
pub const TABLE_ENTRIES: u32 = size_of::<Table>().div_ceil(size_of::<Queue>()) as u32;

/// The kernel's ids have 31 bits.
pub const NO_LINK: u32 = u32::MAX;

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
/// The tags of 802.1Q and 802.1ad.
pub const ETHERTYPES_VLAN: [u16; 2] = [0x8100, 0x88a8];

#[repr(C)]
pub struct Table {
    pub queues: [Queue; MAX_QUEUES as usize],
    pub origin: Origin,
}

/// One receive queue, in a cache line of its own.
///
/// Only the process that has the queue's AF_XDP socket writes `owner`, before it puts that socket in [`SOCKETS`]. The
/// kernel takes a closed socket out, so what a dead process left here steers nothing, and needs no cleaning up.
#[repr(C)]
pub struct Queue {
    pub owner: Owner,
    /// Packets sent to the socket.
    pub redirected: u64,
    /// Packets passed to the kernel.
    pub passed: u64,
    /// Those of `passed` that were for an owner that has gone.
    pub orphaned: u64,
    _padding: u64,
}

/// Whose datagrams a queue's socket gets.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Owner {
    /// The address's bytes as they lie in a packet; IPv4 is followed by zeros.
    pub address: [u32; 4],
    /// The device that the socket is bound to.
    pub ifindex: u32,
    pub ethertype: u16,
    pub port: u16,
    /// The VLAN's id, or 0.
    pub vlan: u16,
    _padding: [u16; 3],
}

impl Owner {
    pub const fn ipv4(ifindex: u32, address: [u8; 4], port: u16, vlan: u16) -> Self {
        let address = [u32::from_ne_bytes(address), 0, 0, 0];
        Self { address, ifindex, ethertype: ETHERTYPE_IPV4, port, vlan, _padding: [0; 3] }
    }

    pub const fn ipv6(ifindex: u32, address: [u8; 16], port: u16, vlan: u16) -> Self {
        const fn word(bytes: &[u8; 16], at: usize) -> u32 {
            u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
        }
        let address = [word(&address, 0), word(&address, 4), word(&address, 8), word(&address, 12)];
        Self { address, ifindex, ethertype: ETHERTYPE_IPV6, port, vlan, _padding: [0; 3] }
    }

    /// Whether a datagram for `destination` is this owner's. Most NICs strip a tag, so no tag matches any VLAN.
    ///
    /// netvsc and bonds run their program on the devices beneath them too, and the kernel drops a packet that is
    /// redirected from one of those to the socket.
    #[inline(always)]
    pub const fn takes(&self, destination: &Self) -> bool {
        let (ours, theirs) = (&self.address, &destination.address);
        self.port == destination.port
            && self.ifindex == destination.ifindex
            && self.ethertype == destination.ethertype
            && ours[0] == theirs[0]
            && ours[1] == theirs[1]
            && ours[2] == theirs[2]
            && ours[3] == theirs[3]
            && (destination.vlan == 0 || destination.vlan == self.vlan)
    }
}

/// How the program is attached, for a later process to take a share in that. The program never reads it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Origin {
    /// The inode of the network namespace.
    pub namespace: u64,
    pub ifindex: u32,
    /// The id of the bpf_link; 0 until it exists, and [`NO_LINK`] if the program stays attached without one.
    pub link: u32,
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    #[test]
    fn the_layout_is_the_one_that_its_number_names() {
        assert_eq!((LAYOUT, size_of::<Owner>(), size_of::<Queue>(), TABLE_ENTRIES), (3, 32, 64, 257));
        for name in [PROGRAM, JUMBO_PROGRAM] {
            assert!(name.len() <= 15 && name.ends_with(&std::format!("_v{LAYOUT}")), "the kernel keeps 15 bytes");
        }
    }

    #[test]
    fn an_owner_takes_only_its_own_device_family_address_port_and_vlan() {
        let mut long = [0; 16];
        long[..4].copy_from_slice(&[10, 0, 0, 1]);
        let (short, owner) = (Owner::ipv4(2, [10, 0, 0, 1], 7, 5), Owner::ipv6(2, long, 7, 5));
        assert!(owner.takes(&owner) && owner.takes(&Owner::ipv6(2, long, 7, 0)) && short.takes(&short));
        let others = [short, Owner::ipv6(3, long, 7, 5), Owner::ipv6(2, long, 8, 5), Owner::ipv6(2, long, 7, 6)];
        assert!(!others.iter().any(|other| owner.takes(other)));
        for at in 0..16 {
            let mut other = long;
            other[at] ^= 1;
            assert!(!owner.takes(&Owner::ipv6(2, other, 7, 5)));
        }
    }
}
