//! Writes and reads the Ethernet, IP and UDP headers that the kernel would otherwise see to.

use std::net::{IpAddr, SocketAddr};

use braid_ebpf_maps::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPES_VLAN};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::netlink::Vlan;
use crate::sys::Mac;
use crate::{IPV4_AND_UDP_HEADERS, IPV6_AND_UDP_HEADERS};

const MACS: usize = 12;
const VLAN_TAG: usize = 4;
const TAGGED_ETHERNET: usize = MACS + VLAN_TAG + 2;
pub(crate) const UDP_HEADER: usize = size_of::<Udp>();
pub(crate) const UDP_CHECKSUM_AT: usize = std::mem::offset_of!(Udp, checksum);
pub(crate) const MAX_HEADERS: usize = TAGGED_ETHERNET + IPV6_AND_UDP_HEADERS;
/// What a buffer keeps before its payload, so that this starts a cache line whatever the headers are.
pub(crate) const HEADER_ROOM: usize = MAX_HEADERS.next_multiple_of(64);

const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
/// Linux's default.
const TTL: u8 = 64;
const UDP: u8 = 17;

pub(crate) fn ethernet_header(vlan: Option<Vlan>) -> usize {
    if vlan.is_some() { TAGGED_ETHERNET } else { TAGGED_ETHERNET - VLAN_TAG }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Udp {
    source_port: U16,
    destination_port: U16,
    length: U16,
    checksum: U16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv4 {
    version_and_length: u8,
    tos: u8,
    length: U16,
    /// A packet that cannot be fragmented needs none (RFC 6864).
    id: U16,
    fragment: U16,
    ttl: u8,
    protocol: u8,
    checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
    udp: Udp,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Ipv6 {
    version_class_and_label: U32,
    payload_length: U16,
    next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
    udp: Udp,
}

#[derive(Clone, Copy)]
enum Packet {
    V4(Ipv4),
    V6(Ipv6),
}

/// The headers for one peer, less what changes with each datagram.
#[derive(Clone, Copy)]
pub(crate) struct Template {
    /// The header is the last `ethernet_len` bytes, so that a copy has one size with a tag or without.
    ethernet: [u8; TAGGED_ETHERNET],
    ethernet_len: u8,
    packet: Packet,
    /// The fixed part of IPv4's header checksum, or of UDP's over IPv6.
    sum: u32,
    /// The NIC finishes UDP's checksum, from the sum of the pseudo-header.
    is_offloaded: bool,
}

impl Template {
    /// `None` if the addresses are of two families.
    pub(crate) fn new(macs: [Mac; 2], vlan: Option<Vlan>, from: IpAddr, to: SocketAddr) -> Option<Self> {
        let udp = Udp { destination_port: to.port().into(), ..Udp::new_zeroed() };
        let (ethertype, packet, sum) = match (from, to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let ip = Ipv4 {
                    version_and_length: IPV4_WITHOUT_OPTIONS,
                    fragment: DONT_FRAGMENT.into(),
                    ttl: TTL,
                    protocol: UDP,
                    source: from.octets(),
                    destination: to.octets(),
                    udp,
                    ..Ipv4::new_zeroed()
                };
                (ETHERTYPE_IPV4, Packet::V4(ip), sum(&ip.as_bytes()[..IPV4_AND_UDP_HEADERS - UDP_HEADER]))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (source, destination) = (from.octets(), to.octets());
                let ip = Ipv6 { next_header: UDP, hop_limit: TTL, source, destination, udp, ..Ipv6::new_zeroed() };
                (
                    ETHERTYPE_IPV6,
                    Packet::V6(ip),
                    sum(&source) + sum(&destination) + sum(udp.as_bytes()) + u32::from(UDP),
                )
            }
            _ => return None,
        };
        let [source_mac, destination_mac] = macs;
        let mut ethernet = [0; TAGGED_ETHERNET];
        ethernet[TAGGED_ETHERNET - ethernet_header(vlan)..][..MACS]
            .copy_from_slice([destination_mac, source_mac].as_flattened());
        if let Some(vlan) = vlan {
            ethernet[MACS..][..VLAN_TAG]
                .copy_from_slice([vlan.ethertype, vlan.id].map(u16::to_be_bytes).as_flattened());
        }
        ethernet[MACS + VLAN_TAG..].copy_from_slice(&ethertype.to_be_bytes());
        Some(Self { ethernet, ethernet_len: ethernet_header(vlan) as u8, packet, sum, is_offloaded: false })
    }

    pub(crate) fn offloaded(self) -> Self {
        let Packet::V6(ip) = &self.packet else { return self };
        Self { sum: self.sum - sum(ip.udp.as_bytes()), is_offloaded: true, ..self }
    }

    /// Writes the headers for `payload` at the end of `room`, and returns their length.
    #[inline]
    pub(crate) fn write(&self, room: &mut [u8; HEADER_ROOM], payload: &[u8], source_port: u16, tos: u8) -> usize {
        let udp_length = (UDP_HEADER + payload.len()) as u16;
        let udp = |fixed: Udp| Udp { source_port: source_port.into(), length: udp_length.into(), ..fixed };
        match &self.packet {
            Packet::V4(ip) => {
                let length = (IPV4_AND_UDP_HEADERS + payload.len()) as u16;
                let checksum = !fold((self.sum + u32::from(tos) + u32::from(length)).into());
                // No UDP checksum, which IPv4 allows: the caller's payload has a stronger check of its own.
                self.place(
                    room,
                    Ipv4 { tos, length: length.into(), checksum: checksum.into(), udp: udp(ip.udp), ..*ip },
                )
            }
            Packet::V6(ip) => {
                let checksum = if self.is_offloaded {
                    fold((self.sum + u32::from(udp_length)).into())
                } else {
                    let total = self.sum + 2 * u32::from(udp_length) + u32::from(source_port) + sum(payload);
                    // A checksum of 0 means none, which IPv6 forbids; all ones is the same number.
                    Some(!fold(total.into())).filter(|&checksum| checksum != 0).unwrap_or(u16::MAX)
                };
                // A switch may hash the flow label in place of the ports, so it too names the path.
                let first = 6 << 28 | u32::from(tos) << 20 | u32::from(source_port);
                let udp = Udp { checksum: checksum.into(), ..udp(ip.udp) };
                self.place(room, Ipv6 { version_class_and_label: first.into(), payload_length: udp.length, udp, ..*ip })
            }
        }
    }

    #[inline]
    fn place<P: IntoBytes + Immutable>(&self, room: &mut [u8; HEADER_ROOM], packet: P) -> usize {
        let (before, last) = room.split_at_mut(HEADER_ROOM - size_of::<P>());
        last.copy_from_slice(packet.as_bytes());
        before[HEADER_ROOM - size_of::<P>() - TAGGED_ETHERNET..].copy_from_slice(&self.ethernet);
        usize::from(self.ethernet_len) + size_of::<P>()
    }
}

/// The ones' complement sum of the 16-bit words in up to 128 KiB (RFC 1071).
#[inline(never)]
fn sum(bytes: &[u8]) -> u32 {
    // The sum comes out the same in either byte order. Two plain sums of 32-bit words are what vectorises best: one of
    // the high halves, and one of the whole words, from which those are then taken out to leave the low halves.
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let add = |(whole, high): (u32, u32), word: &[u8; 4]| {
        let word = u32::from_ne_bytes(*word);
        (whole.wrapping_add(word), high.wrapping_add(word >> 16))
    };
    let (whole, high) = add(words.iter().fold((0, 0), add), &last);
    u16::from_be(fold(u64::from(whole.wrapping_sub(high << 16)) + u64::from(high))).into()
}

/// Adds the carries back into a sum of under 2³².
#[inline]
fn fold(sum: u64) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}

#[derive(Debug, PartialEq)]
pub(crate) struct Datagram<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) source: SocketAddr,
    pub(crate) tos: u8,
}

/// The datagram in a frame, if it is whole and its lengths agree. Ethernet may pad a frame at the end.
#[inline(always)]
pub(crate) fn parse(frame: &[u8]) -> Option<Datagram<'_>> {
    let after = |offset| U16::read_from_prefix(frame.get(offset..)?).ok().map(|(kind, rest)| (kind.get(), rest));
    let (mut ethertype, mut packet) = after(MACS)?;
    if ethertype != ETHERTYPE_IPV4 && ETHERTYPES_VLAN.contains(&ethertype) {
        std::hint::cold_path();
        (ethertype, packet) = after(MACS + VLAN_TAG)?;
    }
    let (udp, in_packet, ip, tos) = if ethertype == ETHERTYPE_IPV4 {
        let (ip, rest) = Ipv4::ref_from_prefix(packet).ok()?;
        let whole = ip.version_and_length == IPV4_WITHOUT_OPTIONS
            && ip.protocol == UDP
            && ip.fragment.get() & MORE_FRAGMENTS_AND_OFFSET == 0;
        let len = usize::from(ip.length.get()).checked_sub(IPV4_AND_UDP_HEADERS).filter(|_| whole)?;
        (&ip.udp, rest.get(..len)?, IpAddr::from(ip.source), ip.tos)
    } else {
        let (ip, rest) = Ipv6::ref_from_prefix(packet).ok()?;
        let first = ip.version_class_and_label.get();
        let whole = ethertype == ETHERTYPE_IPV6 && first >> 28 == 6 && ip.next_header == UDP;
        let len = usize::from(ip.payload_length.get()).checked_sub(UDP_HEADER).filter(|_| whole)?;
        (&ip.udp, rest.get(..len)?, IpAddr::from(ip.source), (first >> 20) as u8)
    };
    let payload = in_packet.get(..usize::from(udp.length.get()).checked_sub(UDP_HEADER)?)?;
    Some(Datagram { payload, source: SocketAddr::new(ip, udp.source_port.get()), tos })
}

#[cfg(test)]
#[path = "frame_tests.rs"]
mod tests;
