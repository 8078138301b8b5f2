//! Sends by the interface that the user named. The kernel routes by destination, whatever the source address.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use libc::c_int;

use crate::LinkInfo;
use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::sys::set_option;

/// Makes a UDP socket send by an interface. With IPv4 it still receives from any, and no kernel asks for privileges.
///
/// IPv6's own option only breaks ties between equal routes, so there the socket is bound to the device.
pub(crate) fn tie_udp(socket: &impl AsRawFd, ip: IpAddr, ifindex: u32) -> io::Result<()> {
    match ip {
        IpAddr::V4(_) => set_option(socket, libc::IPPROTO_IP, libc::IP_UNICAST_IF, ifindex.to_be() as c_int),
        IpAddr::V6(_) => bind_to_device(socket, ifindex),
    }
}

/// The socket then receives only from that device. Before Linux 5.7 this takes `cap_net_raw`.
fn bind_to_device(socket: &impl AsRawFd, ifindex: u32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, ifindex as c_int)
}

impl LinkInfo {
    /// Makes a TCP listener hear only the named interface, and answer by it. False if none was named.
    pub fn tie_listener(&self, socket: &impl AsRawFd) -> io::Result<bool> {
        self.egress.map_or(Ok(false), |ifindex| bind_to_device(socket, ifindex).map(|()| true))
    }

    /// Makes a socket, before it connects to `peer`, leave by the interface that this link's datagrams do.
    ///
    /// That binds it to the device, and costs it replies that arrive by another. So the socket is left alone unless the
    /// interface was named, has a route to `peer`, and is not the one that the kernel would take.
    pub fn tie(&self, socket: &impl AsRawFd, peer: IpAddr) -> io::Result<()> {
        let Some(ifindex) = self.egress else { return Ok(()) };
        let (mut netlink, peer) = (Netlink::open()?, peer.to_canonical());
        let leads_there = netlink.route_by(self.ip, peer, self.egress).is_ok_and(|route| !route.local);
        if leads_there && !netlink.route(None, peer).is_ok_and(|route| route.ifindex == ifindex) {
            bind_to_device(socket, ifindex)?;
        }
        Ok(())
    }
}

/// Says so, with the fix, if this host's kernel drops what `peer` sends in by the interface that has the address `own`.
pub fn reverse_path_fault(own: IpAddr, peer: IpAddr) -> Option<String> {
    let interface = Interface::with_address(own).ok()?;
    filtered(&mut Netlink::open().ok()?, &interface, peer)
}

pub(crate) fn filtered(netlink: &mut Netlink, interface: &Interface, peer: IpAddr) -> Option<String> {
    // IPv6 has no such filter.
    let back = netlink.route(Some(interface.ip), peer).ok().filter(|_| peer.is_ipv4() && interface.has_wire())?;
    if back.local || back.ifindex == interface.index || !netlink.refuses_source(interface.ip, peer, interface.index) {
        return None;
    }
    let (name, other) = (&interface.name, netlink.link(back.ifindex).ok()?.name);
    Some(format!(
        "this host's strict rp_filter drops what {peer} sends in by {name}, since its route back is by {other}; use \
         {other}, or run: sysctl -w net/ipv4/conf/{name}/rp_filter=2"
    ))
}
