//! What an interface is, and which XDP program it has.
//!
//! These answers gain attributes with every kernel, and a typed parser refuses a whole message for one that it does not
//! expect, so the few that matter are picked out.

use std::io;
use std::os::fd::RawFd;

use netlink_packet_core::{NLM_F_ACK, NlasIterator};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage, LinkXdp};
use netlink_sys::protocols::NETLINK_GENERIC;

use super::{HEADER, Netlink};
use crate::ethtool::text;

// From linux/if_link.h.
const IFINFOMSG: usize = 16;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_XDP_HW_PROG_ID: u16 = 7;
pub(crate) const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const XDP_FLAGS_REPLACE: u32 = 1 << 4;

// From linux/genetlink.h and linux/netdev.h.
const GENLMSGHDR: usize = 4;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_A_DEV_XDP_ZC_MAX_SEGS: u16 = 4;
const NETDEV_A_DEV_XSK_FEATURES: u16 = 6;
const XSK_FLAGS_TX_CHECKSUM: u64 = 1 << 1;
const XDP_ACT_BASIC_AND_REDIRECT: u64 = 0b11;
const XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
const XDP_ACT_RX_SG: u64 = 1 << 5;

pub(crate) struct KernelLink {
    pub(crate) name: String,
    /// With its parent's index, if this is a VLAN on an interface of this namespace.
    pub(crate) vlan: Option<(Vlan, u32)>,
    pub(crate) program: Option<Attached>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Vlan {
    pub(crate) ethertype: u16,
    pub(crate) id: u16,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Attached {
    pub(crate) id: u32,
    pub(crate) native: bool,
}

impl Netlink {
    pub(crate) fn link(&mut self, ifindex: u32) -> io::Result<KernelLink> {
        let mut request = [0; IFINFOMSG];
        request[4..8].copy_from_slice(&ifindex.to_ne_bytes());
        let answer = self.exchange(libc::RTM_GETLINK, 0, &request)?;
        let attributes = answer.get(HEADER + IFINFOMSG..).unwrap_or_default();
        let name = text(find(attributes, libc::IFLA_IFNAME).ok_or(io::ErrorKind::InvalidData)?);
        Ok(KernelLink { name, vlan: vlan(attributes), program: program(attributes) })
    }

    /// Puts `new` in the driver in place of `old`, where it stays with no process to hold it. The kernel refuses unless
    /// `old` is what is there, so nobody else's program is ever replaced.
    pub(crate) fn swap_program(&mut self, ifindex: u32, old: Option<RawFd>, new: Option<RawFd>) -> io::Result<()> {
        let mut request = LinkMessage::default();
        request.header.index = ifindex;
        request.attributes.push(LinkAttribute::Xdp(vec![
            LinkXdp::Fd(new.unwrap_or(-1)),
            LinkXdp::ExpectedFd(old.unwrap_or(-1) as u32),
            LinkXdp::Flags(XDP_FLAGS_DRV_MODE | XDP_FLAGS_REPLACE),
        ]));
        self.request(&RouteNetlinkMessage::SetLink(request), NLM_F_ACK).map(drop)
    }

    /// Sends a command with one attribute, whose length is a multiple of four, and returns the answer's attributes.
    fn ask_generic(&mut self, family: u16, command: u8, kind: u16, value: &[u8]) -> io::Result<&[u8]> {
        let attribute = [4 + value.len() as u16, kind].map(u16::to_ne_bytes);
        let answer = self.exchange(family, 0, &[&[command, 1, 0, 0], attribute.as_flattened(), value].concat())?;
        Ok(answer.get(HEADER + GENLMSGHDR..).unwrap_or_default())
    }
}

fn vlan(attributes: &[u8]) -> Option<(Vlan, u32)> {
    let info = find(attributes, libc::IFLA_LINKINFO)?;
    if find(info, libc::IFLA_INFO_KIND)? != b"vlan\0" || find(attributes, libc::IFLA_LINK_NETNSID).is_some() {
        return None;
    }
    let data = find(info, libc::IFLA_INFO_DATA)?;
    let ethertype = u16::from_be_bytes(number(data, IFLA_VLAN_PROTOCOL)?);
    let id = u16::from_ne_bytes(number(data, IFLA_VLAN_ID)?);
    Some((Vlan { ethertype, id }, u32::from_ne_bytes(number(attributes, libc::IFLA_LINK)?)))
}

fn program(attributes: &[u8]) -> Option<Attached> {
    let xdp = find(attributes, libc::IFLA_XDP)?;
    [IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID, IFLA_XDP_HW_PROG_ID].into_iter().find_map(|mode| {
        Some(Attached { id: u32::from_ne_bytes(number(xdp, mode)?), native: mode == IFLA_XDP_DRV_PROG_ID })
    })
}

/// An error before Linux 6.3.
pub(crate) fn xdp_features(ifindex: u32) -> io::Result<XdpFeatures> {
    let mut netlink = Netlink::open_for(NETLINK_GENERIC)?;
    let (control, get_family) = (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
    let answer = netlink.ask_generic(control, get_family, libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0\0")?;
    let family = number(answer, libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes);
    let family = family.ok_or(io::ErrorKind::InvalidData)?;
    let answer = netlink.ask_generic(family, NETDEV_CMD_DEV_GET, NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes())?;
    let features =
        number(answer, NETDEV_A_DEV_XDP_FEATURES).map(u64::from_ne_bytes).ok_or(io::ErrorKind::InvalidData)?;
    let has = |bits| features & bits == bits;
    Ok(XdpFeatures {
        native: has(XDP_ACT_BASIC_AND_REDIRECT),
        zero_copy: has(XDP_ACT_XSK_ZEROCOPY),
        multi_buffer: has(XDP_ACT_RX_SG),
        zero_copy_pieces: number(answer, NETDEV_A_DEV_XDP_ZC_MAX_SEGS).map_or(1, u32::from_ne_bytes) as usize,
        tx_checksum: number(answer, NETDEV_A_DEV_XSK_FEATURES).map_or(0, u64::from_ne_bytes) & XSK_FLAGS_TX_CHECKSUM
            != 0,
    })
}

fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let attribute = NlasIterator::new(attributes).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
    let len = usize::from(attribute.length());
    attribute.into_inner().get(4..len)
}

fn number<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    find(attributes, kind)?.try_into().ok()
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
