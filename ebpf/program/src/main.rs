//! The XDP program: redirects a UDP datagram to the AF_XDP socket of the queue that it arrived on, if it is for that
//! socket's port, and passes everything else.
//!
//! It never drops or changes a packet, and it knows nothing of braid's protocol.
#![no_std]
#![no_main]

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::{Array, XskMap};
use aya_ebpf::programs::XdpContext;
use aya_log_ebpf::debug;
use braid_ebpf_maps::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPES_VLAN, MAX_QUEUES, Owner, Queue, TABLE_ENTRIES};

#[map]
static BRAID_TABLE: Array<Queue> = Array::with_max_entries(TABLE_ENTRIES, BPF_F_MMAPABLE);
#[map]
static BRAID_SOCKETS: XskMap = XskMap::with_max_entries(MAX_QUEUES, 0);

const MACS: usize = 12;
const VLAN_TAG: usize = 4;
const VLAN_ID: u16 = 0x0fff;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
const UDP: u8 = 17;

/// What follows the MAC addresses. The second field is a tag's, or else the start of the packet.
#[repr(C)]
struct Tag {
    ethertype: [u8; 2],
    priority_and_id: [u8; 2],
}

/// From the EtherType on: IPv4 without options, and UDP.
#[repr(C)]
struct Ipv4 {
    ethertype: [u8; 2],
    version_and_length: u8,
    _tos_length_and_id: [u8; 5],
    fragment: [u8; 2],
    _ttl: u8,
    protocol: u8,
    _checksum_and_source: [u8; 6],
    destination: [u8; 4],
    udp: Udp,
}

/// From the EtherType on: IPv6 without extension headers, and UDP.
#[repr(C)]
struct Ipv6 {
    ethertype: [u8; 2],
    _class_label_and_length: [u8; 6],
    next_header: u8,
    _hop_limit_and_source: [u8; 17],
    destination: [u8; 16],
    udp: Udp,
}

#[repr(C)]
struct Udp {
    _source_port: [u8; 2],
    destination_port: [u8; 2],
    _length_and_checksum: [u8; 4],
}

#[xdp]
pub fn braid_steer_v3(context: XdpContext) -> u32 {
    steer::<false>(&context)
}

/// For every kernel with multi-buffer AF_XDP. The headers are always in a frame's first buffer.
#[xdp(frags)]
pub fn braid_jumbo_v3(context: XdpContext) -> u32 {
    steer::<true>(&context)
}

/// `JUMBO` gives each entry point its own copy of the logging closure. A shared one would not be inlined, and the
/// committed object has no symbols by which to call it.
#[inline(always)]
fn steer<const JUMBO: bool>(context: &XdpContext) -> u32 {
    let index = context.rx_queue_index();
    if index >= MAX_QUEUES {
        return XDP_PASS;
    }
    let Some(queue) = BRAID_TABLE.get_ptr_mut(index) else { return XDP_PASS };
    // SAFETY: an array's value lives as long as the program, and a queue's packets are handled one at a time. Userspace
    // writes only `owner`, and only while the queue has no socket, when a torn read cannot redirect anything.
    let queue = unsafe { &mut *queue };
    if is_for(context, &queue.owner) {
        if let Ok(action) = BRAID_SOCKETS.redirect(index, 0) {
            queue.redirected += 1;
            return action;
        }
        queue.orphaned += 1;
        if queue.orphaned == 1 {
            debug!(context, "queue {} (jumbo: {}) gets packets for a process that has gone", index, u8::from(JUMBO));
        }
    }
    queue.passed += 1;
    XDP_PASS
}

/// Whether the packet is a whole UDP datagram for `owner`.
#[inline(always)]
fn is_for(context: &XdpContext, owner: &Owner) -> bool {
    let Some(tag) = header::<Tag>(context, MACS) else { return false };
    let ethertype = u16::from_be_bytes(tag.ethertype);
    if ethertype == ETHERTYPES_VLAN[0] || ethertype == ETHERTYPES_VLAN[1] {
        packet_is_for(context, MACS + VLAN_TAG, u16::from_be_bytes(tag.priority_and_id) & VLAN_ID, owner)
    } else {
        packet_is_for(context, MACS, 0, owner)
    }
}

/// It has no closure, which might not be inlined.
#[inline(always)]
fn packet_is_for(context: &XdpContext, offset: usize, vlan: u16, owner: &Owner) -> bool {
    let ifindex = context.ingress_ifindex() as u32;
    if owner.ethertype == ETHERTYPE_IPV4 {
        let Some(ip) = header::<Ipv4>(context, offset) else { return false };
        u16::from_be_bytes(ip.ethertype) == ETHERTYPE_IPV4
            && ip.version_and_length == IPV4_WITHOUT_OPTIONS
            && ip.protocol == UDP
            && u16::from_be_bytes(ip.fragment) & MORE_FRAGMENTS_AND_OFFSET == 0
            && owner.takes(&Owner::ipv4(ifindex, ip.destination, u16::from_be_bytes(ip.udp.destination_port), vlan))
    } else {
        let Some(ip) = header::<Ipv6>(context, offset) else { return false };
        u16::from_be_bytes(ip.ethertype) == ETHERTYPE_IPV6
            && ip.next_header == UDP
            && owner.takes(&Owner::ipv6(ifindex, ip.destination, u16::from_be_bytes(ip.udp.destination_port), vlan))
    }
}

#[inline(always)]
fn header<T>(context: &XdpContext, offset: usize) -> Option<&T> {
    const { assert!(align_of::<T>() == 1) };
    if context.data() + offset + size_of::<T>() > context.data_end() {
        return None;
    }
    // SAFETY: the packet is long enough, and every `T` here is all bytes.
    Some(unsafe { &*((context.data() + offset) as *const T) })
}

/// The verifier refuses this loop, so a program that could panic never loads.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
