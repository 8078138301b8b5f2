//! Turns each way in which XDP can be refused into its cause and its fix.

use std::io;

use braid_ebpf_maps::LAYOUT;

use super::{Ownership, Shape, all_claimed, kernel_has_multi_buffer};
use crate::LinkError;
use crate::interface::{Device, Interface};
use crate::sys::Mac;

/// The largest MTU at which ENA, mlx5, virtio-net and veth all run a single-buffer program.
const COMMON_MTU: usize = 3498;
/// Every driver with XDP takes this.
const ETHERNET_MTU: usize = 1500;

// From linux/capability.h.
const CAP_NET_ADMIN: u32 = 12;
const CAP_NET_RAW: u32 = 13;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_BPF: u32 = 39;

const NO_PRIVILEGES: &str = "it needs privileges; use --link udp, start `braid agent`, run as root, or grant them with: \
                             setcap cap_net_admin,cap_net_raw,cap_bpf,cap_perfmon+ep PROGRAM";

pub(crate) struct Privileges {
    /// To attach a program, and bind a queue.
    pub(crate) attach: bool,
    /// Also to open the program of another process.
    pub(crate) share: bool,
}

impl Privileges {
    /// If they cannot be told, they are assumed, and the kernel will say.
    pub(crate) fn of_this_thread() -> Self {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let set = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let has = |capability: u32| set.is_none_or(|set| set >> capability & 1 == 1);
        let attach = has(CAP_NET_ADMIN) && has(CAP_NET_RAW) && (has(CAP_BPF) || has(CAP_SYS_ADMIN));
        Self { attach, share: attach && has(CAP_SYS_ADMIN) }
    }
}

/// Refuses what is known to fail before anything is loaded, since attaching resets some NICs.
pub(crate) fn check(interface: &Interface, zero_copy: bool) -> Result<Mac, LinkError> {
    let Interface { name, mtu, device, .. } = interface;
    let pieces = Shape::of(interface, zero_copy).pieces(interface.max_datagram());
    // The kernel holds a driver to these only for zero-copy. One from outside its tree may leave them unset otherwise.
    let features = device.features.filter(|_| zero_copy);
    let why = match interface.mac {
        _ if interface.loopback => "loopback has no native XDP; to reach other hosts, name a NIC with --ifname".into(),
        None => "it is not an Ethernet interface; name one with --ifname".into(),
        _ if device.given_queues().is_empty() => {
            format!("--queues names none of its queues, which are 0-{}; see: ethtool -l {name}", device.queues - 1)
        }
        _ if pieces > 1 && !kernel_has_multi_buffer() => {
            format!("MTU {mtu} needs multi-buffer AF_XDP, from Linux 6.6; {}", lowering(name, COMMON_MTU))
        }
        _ if features.is_some_and(|features| !features.zero_copy) => {
            "the driver has no zero-copy as it is set up (see `braid doctor`); drop --zero-copy to use copy mode".into()
        }
        _ if features.is_some_and(|features| pieces > features.zero_copy_pieces) => {
            format!(
                "MTU {mtu} is too large for the driver's zero-copy; drop --zero-copy, {}",
                lowering(name, COMMON_MTU)
            )
        }
        Some(mac) => return Ok(mac),
    };
    Err(interface.no_xdp(why))
}

/// A host with a program and a smaller MTU may drop the larger frames of its neighbours, whichever program they are for.
fn lowering(ifname: &str, mtu: usize) -> String {
    format!("use --link udp or, on every host of the network, run: ip link set {ifname} mtu {mtu}")
}

pub(crate) fn of_unasked(interface: &Interface) -> LinkError {
    let Interface { name, device: Device { driver, .. }, .. } = interface;
    interface.no_xdp(format!(
        "attaching an XDP program may interrupt or slow all traffic on this NIC (driver {driver:?}), and nobody asked for \
         that; to attach it once and leave it there, run: sudo braid xdp attach --ifname {name}"
    ))
}

pub(crate) fn of_privileges(interface: &Interface, no_lease: Option<String>) -> LinkError {
    interface.no_xdp(no_lease.map_or(NO_PRIVILEGES.into(), |why| format!("this process has no privileges, and {why}")))
}

pub(crate) fn of_load(interface: &Interface, cause: &str) -> LinkError {
    let needs = "it needs Linux 5.9 or later, and privileges on the host, not only in a user namespace";
    interface.no_xdp(format!("the program cannot be loaded ({cause}); {needs}"))
}

pub(crate) fn of_program(interface: &Interface, id: u32, name: &str) -> LinkError {
    interface.no_xdp(match Ownership::of(name) {
        Ownership::OtherLayout(theirs) => format!(
            "another release of braid has its XDP program attached (layout {theirs}, and this one has {LAYOUT}); \
             run one release on a host, and `sudo braid xdp detach` once the other has ended, or use --link udp"
        ),
        _ => format!(
            "another XDP program ({name:?}, id {id}) is attached, and braid leaves it alone; stop its owner, or use \
             --link udp"
        ),
    })
}

pub(crate) fn of_unreadable(interface: &Interface, id: u32) -> LinkError {
    interface.no_xdp(format!(
        "an XDP program (id {id}) is attached; if it is braid's, sharing it needs `braid agent`, root or \
         cap_sys_admin; otherwise use --link udp"
    ))
}

pub(crate) fn of_join(interface: &Interface, error: &io::Error) -> LinkError {
    let name = &interface.device.name;
    interface.no_xdp(format!(
        "another XDP program is attached, and cannot be shared ({error}; see: ip link show {name}); stop its owner, or \
         use --link udp"
    ))
}

pub(crate) fn of_attach(interface: &Interface, error: &io::Error) -> LinkError {
    let Device { name, mtu, .. } = &interface.device;
    let smaller = if *mtu > COMMON_MTU { COMMON_MTU } else { ETHERNET_MTU };
    let lower_mtu = lowering(name, smaller);
    interface.no_xdp(match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => return of_join(interface, error),
        Some(libc::EPERM | libc::EACCES) => NO_PRIVILEGES.into(),
        Some(libc::ERANGE) => format!("MTU {mtu}, or a veth peer's, is too large for the driver; {lower_mtu}"),
        // Drivers disagree on the error for a large MTU.
        _ if *mtu > ETHERNET_MTU => format!(
            "the driver refused the program ({error}); if it has native XDP, MTU {mtu} may be too large; {lower_mtu}"
        ),
        Some(libc::EOPNOTSUPP) => {
            "the driver has no native XDP, or an offload such as LRO bars it; use --link udp".into()
        }
        _ => format!(
            "the driver refused the program ({error}); some need half of their queues free \
             (ethtool -L {name}), or use --link udp"
        ),
    })
}

pub(crate) fn of_bind(interface: &Interface, error: &io::Error, zero_copy: bool) -> LinkError {
    let Device { name, queues, .. } = &interface.device;
    interface.no_xdp(match error.raw_os_error() {
        Some(libc::EBUSY) if interface.device.given_queues().len() < *queues as usize => {
            "no queue is free among those in --queues; name more, or use --link auto or udp".into()
        }
        Some(libc::EBUSY) => {
            let holders = if all_claimed(&interface.device) { "braid has" } else { "other AF_XDP sockets have" };
            format!(
                "no queue is free: {holders} all {queues}; if the NIC has more, run: ethtool -L {name} combined {}; \
                 otherwise use --link auto or udp",
                queues + 1
            )
        }
        Some(libc::EPERM | libc::EACCES) => NO_PRIVILEGES.into(),
        Some(libc::ENOBUFS) => "the frames of each queue need 6 MiB of locked memory, counted over all of a user's \
                                processes; raise `ulimit -l`, or grant cap_ipc_lock"
            .into(),
        Some(libc::EAFNOSUPPORT) => "the kernel has no AF_XDP (CONFIG_XDP_SOCKETS); use --link udp".into(),
        _ if zero_copy => format!("the driver refused zero-copy ({error}); drop --zero-copy to use copy mode"),
        _ => format!("an AF_XDP socket cannot bind to a queue ({error}); use --link udp"),
    })
}
