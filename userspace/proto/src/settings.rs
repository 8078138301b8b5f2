//! What a driver tells the protocol about its host.

use std::net::IpAddr;
use std::time::Duration;

use crate::limits::PATHS_MAX;
use crate::{Key, Rail};

/// How large messages go to peers on the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BulkLink {
    Datagrams,
    /// By TCP sockets, which the driver opens when it is asked to.
    Sockets,
    /// By whichever of the two delivers more to that peer.
    Measured,
}

/// Which connections an endpoint wants encrypted. One is, if either end wants it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    Never,
    /// Those with a public address at either end.
    Public,
    Always,
}

impl Encryption {
    pub(crate) fn covers(self, ends: impl IntoIterator<Item = IpAddr>) -> bool {
        self == Self::Always || (self == Self::Public && ends.into_iter().any(is_public))
    }
}

/// Whether the internet routes it, by IANA's registries of special-purpose addresses. The standard library's test is unstable.
fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            let is_special = matches!(
                ip.octets(),
                [0 | 127 | 224.., ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            !(is_special || ip.is_private() || ip.is_link_local() || ip.is_documentation())
        }
        IpAddr::V6(ip) => {
            matches!(ip.segments(), [0x2000..0x3fff, ..])
                && !matches!(ip.segments(), [0x2001, 2, 0, ..] | [0x2001, 0xdb8, ..])
        }
    }
}

/// One endpoint's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    pub ip: IpAddr,
    /// The port that XDP steers; the same as `plain_port` on an endpoint without AF_XDP.
    pub steered_port: u16,
    pub plain_port: u16,
    /// The TCP port on which the driver shows that its process is there, or 0.
    pub presence_port: u16,
    /// The NICs after the first. Path `p` to a peer uses NIC `p % n` at both ends, where `n` is the lesser count.
    pub further_rails: Vec<Rail>,
    /// Whether this endpoint's packets go to its peers' steered ports.
    pub sends_steered: bool,
    /// But for each NIC's odd paths, which go through the kernel to the plain port, and are the cheaper for bulk.
    pub has_kernel_paths: bool,
    pub bulk_link: BulkLink,
    /// Which of the endpoint's shards this is, and how many it has. Their other settings are the same.
    pub shard: u8,
    pub shards: u8,
    /// The source of the endpoint's id and secret, its tokens and its path choices. Real hosts fill it from the kernel.
    pub seed: [u8; 32],
    /// The largest UDP payload that the link sends and receives.
    pub max_datagram: usize,
    /// Bytes that can wait unread at this endpoint without loss.
    pub receive_buffer: usize,
    /// Source ports in the link's pool.
    pub paths: usize,
    /// Flows that the host may open, all peers together.
    pub flow_budget: usize,
    /// Bytes of unmatched eager messages that one peer may leave here.
    pub eager_credit: u32,
    /// The most that a long route may add to that.
    pub long_credit: u32,
    /// How long a peer may stay silent.
    pub peer_timeout: Duration,
    /// What peers must know besides this endpoint's address.
    pub key: Option<Key>,
    pub encryption: Encryption,
    /// Where numbering starts. Only tests of wrap-around change these, and both ends must agree on the sequence.
    pub first_sequence: u32,
    pub first_packet: u64,
}

impl Settings {
    /// Defaults for an endpoint at `ip` and `port` on a 1500-byte link.
    pub fn new(ip: IpAddr, port: u16, seed: [u8; 32]) -> Self {
        Self {
            ip,
            steered_port: port,
            plain_port: port,
            presence_port: 0,
            further_rails: Vec::new(),
            sends_steered: false,
            has_kernel_paths: false,
            bulk_link: BulkLink::Datagrams,
            shard: 0,
            shards: 1,
            seed,
            max_datagram: 1472,
            receive_buffer: 4 << 20,
            paths: PATHS_MAX,
            // A quarter of a 65,536-entry connection-tracking table; up to 64 peers keep every path.
            flow_budget: 16_384,
            // Sixteen of the largest eager messages, and more than 100 Gb/s carries in 80 µs.
            eager_credit: 1 << 20,
            long_credit: 64 << 20,
            peer_timeout: Duration::from_secs(8),
            key: None,
            encryption: Encryption::Public,
            first_sequence: 0,
            first_packet: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_addresses_that_the_internet_routes_are_public() {
        let public = "1.1.1.1 100.128.0.1 172.32.0.1 198.20.0.1 223.1.1.1 2600:1f18::1 ::ffff:8.8.8.8";
        let others = "10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.31.0.1 192.168.0.1 198.19.0.1 240.0.0.1 ::1 fd00::1 fe80::1 2001:2::1";
        for (list, is) in [(public, true), (others, false)] {
            list.split(' ').for_each(|ip| assert_eq!(super::is_public(ip.parse().unwrap()), is, "{ip}"));
        }
    }
}
