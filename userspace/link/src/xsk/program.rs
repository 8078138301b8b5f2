//! The XDP program of one NIC: attaches the committed object, or takes a share in what another process attached.
//!
//! A job's program is attached by a bpf_link, so the kernel detaches it when the last holder of that ends. A lasting one
//! is attached by netlink, which needs no BPF file system to outlive its process.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use aya::EbpfLoader;
use aya::maps::Map;
use aya_log::EbpfLogger;
use braid_ebpf_maps::{self as maps, NO_LINK, Origin, Owner};

use super::ownership::Ownership;
use super::table::Table;
use super::{Retries, bpf, kernel_has_multi_buffer, refusal};
use crate::error::During;
use crate::interface::Device;
use crate::interface::Interface;
use crate::netlink::{Attached, Netlink};
use crate::{LinkError, sys};
use braid_fork::Descriptor;

/// Built from `ebpf/program` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../ebpf/braid-xdp.o"));

pub(crate) fn program_name(id: u32) -> io::Result<String> {
    Ok(bpf::program_info(id)?.name)
}

pub(crate) struct Program {
    pub(crate) id: u32,
    /// A share of the bpf_link, unless the program stays without one, or is only used.
    pub(crate) link: Option<Descriptor>,
    pub(crate) table: Table,
    sockets: Descriptor,
    /// The log can have one reader: the process that loaded the program.
    log: Option<Mutex<EbpfLogger<ToTracing>>>,
}

/// Why a try at the program failed, and whether another may do better.
enum AttachError {
    Lasting(LinkError),
    /// The attached program is coming or going.
    Changing(LinkError),
    /// It cannot be told whether it is.
    Unknown(LinkError),
}

impl Program {
    pub(crate) fn acquire(interface: &Interface, how: Attachment, mut retries: Retries) -> Result<Self, LinkError> {
        let mut netlink = Netlink::open().during("open a netlink socket")?;
        let namespace = sys::namespace(&netlink).map_err(|error| refusal::of_attach(interface, &error))?;
        loop {
            let attempt = match netlink.link(interface.device.index).during("ask about the interface")?.program {
                Some(attached) => Self::join(interface, attached, namespace, how),
                None if how == Attachment::Never => return Err(refusal::of_unasked(interface)),
                None => Self::attach(&mut netlink, interface, namespace, how),
            };
            match attempt {
                Ok(program) => return Ok(program),
                Err(AttachError::Changing(_)) if retries.pause(true) => {}
                Err(AttachError::Unknown(_)) if retries.pause(false) => {}
                Err(AttachError::Lasting(error) | AttachError::Changing(error) | AttachError::Unknown(error)) => {
                    return Err(error);
                }
            }
        }
    }

    fn attach(
        netlink: &mut Netlink,
        interface: &Interface,
        namespace: u64,
        how: Attachment,
    ) -> Result<Self, AttachError> {
        let ifindex = interface.device.index;
        let mut load = || -> Result<_, Box<dyn Error>> {
            // The program reads no kernel structure, so it needs no relocation against the kernel's types.
            let mut object = EbpfLoader::new().btf(None).load(OBJECT)?;
            let log = Some(Mutex::new(EbpfLogger::init_with_logger(&mut object, ToTracing)?));
            // Drivers drop anybody's frame that spans buffers unless the program takes those, as when a peer's MTU is
            // larger. Before multi-buffer AF_XDP it must not: the socket would get only the first buffer of braid's own.
            let name = if kernel_has_multi_buffer() { maps::JUMBO_PROGRAM } else { maps::PROGRAM };
            let program: &mut aya::programs::Xdp = object.program_mut(name).ok_or("no entry point")?.try_into()?;
            program.load()?;
            let program = program.fd()?.try_clone()?;
            let [table, sockets] = [maps::TABLE, maps::SOCKETS].map(|name| match object.map(name) {
                Some(Map::Array(map) | Map::XskMap(map)) => Descriptor::new(|| map.fd().as_fd().try_clone_to_owned()),
                _ => Err(io::Error::other(format!("no map {name}"))),
            });
            let (table, sockets, id) = (Table::map(&table?)?, sockets?, bpf::id(&program.as_fd())?);
            let (program, origin) = (program.as_fd().as_raw_fd(), Origin { namespace, ifindex, link: 0 });
            let attached = if how == Attachment::Lasting {
                table.set_origin(Origin { link: NO_LINK, ..origin });
                netlink.swap_program(ifindex, None, Some(program)).map(|()| None)
            } else {
                table.set_origin(origin);
                bpf::attach(program, ifindex).map(Some)
            };
            if let Ok(Some(link)) = &attached {
                table.set_origin(Origin { link: bpf::id(link)?, ..origin });
            }
            Ok(attached.map(|link| Self { id, link, table, sockets, log }))
        };
        let attached = load().map_err(|error| AttachError::Lasting(refusal::of_load(interface, &one_line(&*error))))?;
        attached.map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => AttachError::Changing(refusal::of_attach(interface, &error)),
            _ => AttachError::Lasting(refusal::of_attach(interface, &error)),
        })
    }

    fn join(interface: &Interface, attached: Attached, namespace: u64, how: Attachment) -> Result<Self, AttachError> {
        let failed = |error: io::Error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => AttachError::Unknown(refusal::of_unreadable(interface, attached.id)),
            _ => AttachError::Changing(refusal::of_join(interface, &error)),
        };
        let info = bpf::program_info(attached.id).map_err(failed)?;
        let refused = || AttachError::Lasting(refusal::of_program(interface, attached.id, &info.name));
        if Ownership::of(&info.name) != Ownership::Ours || !attached.native {
            return Err(refused());
        }
        let (mut table, mut sockets) = (None, None);
        for &id in &info.maps {
            let map = bpf::open_map(id).map_err(failed)?;
            let found = bpf::map_info(&map).map_err(failed)?;
            if found.name == maps::TABLE && found.bytes >= size_of::<maps::Table>() {
                table = Some(Table::map(&map).map_err(failed)?);
            } else if found.name == maps::SOCKETS && found.bytes == 4 * maps::MAX_QUEUES as usize {
                sockets = Some(map);
            }
        }
        let (table, sockets) = table.zip(sockets).ok_or_else(refused)?;
        let origin = table.origin();
        // Someone may have put the program of one interface on another by hand.
        if (origin.namespace, origin.ifindex) != (namespace, interface.device.index) {
            return Err(refused());
        }
        let holds = origin.link != NO_LINK && how != Attachment::Never;
        let link = holds.then(|| bpf::open_link(origin.link)).transpose().map_err(failed)?;
        Ok(Self { id: attached.id, link, table, sockets, log: None })
    }

    /// Sends datagrams for the interface's address and `port` that arrive on `queue` to `socket`, which is bound there.
    pub(crate) fn steer(
        self: &Arc<Self>,
        interface: &Interface,
        port: u16,
        queue: u32,
        socket: &Arc<Descriptor>,
    ) -> Result<Steering, LinkError> {
        let vlan = interface.vlan.map_or(0, |vlan| vlan.id);
        self.table.set_owner(
            queue,
            match interface.ip {
                IpAddr::V4(ip) => Owner::ipv4(interface.device.index, ip.octets(), port, vlan),
                IpAddr::V6(ip) => Owner::ipv6(interface.device.index, ip.octets(), port, vlan),
            },
        );
        bpf::set_socket(&self.sockets, queue, Some(socket.as_raw_fd()))
            .map_err(|cause| interface.no_xdp(format!("the port cannot be registered ({cause}); use --link udp")))?;
        Ok(Steering { _socket: socket.clone(), program: self.clone(), queue })
    }

    /// Reads shared memory, with no system call.
    pub(crate) fn forward_log(&self) {
        if let Some(mut log) = self.log.as_ref().and_then(|log| log.try_lock().ok()) {
            log.flush();
        }
    }
}

/// A port's steering, which ends when this is dropped.
pub(crate) struct Steering {
    /// Keeps the queue until then, so that the entry taken out is never a successor's.
    _socket: Arc<Descriptor>,
    pub(crate) program: Arc<Program>,
    queue: u32,
}

impl Drop for Steering {
    fn drop(&mut self) {
        // If this fails, closing the socket does the same.
        let _ = bpf::set_socket(&self.program.sockets, self.queue, None);
    }
}

/// The first line of each cause: a verifier's log can run to pages.
fn one_line(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let lines: Vec<_> = causes.map(|cause| cause.to_string().lines().next().unwrap_or_default().to_owned()).collect();
    lines.join(": ")
}

struct ToTracing;

impl log::Log for ToTracing {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        match record.level() {
            log::Level::Error | log::Level::Warn => tracing::warn!("XDP program: {}", record.args()),
            _ => tracing::debug!("XDP program: {}", record.args()),
        }
    }

    fn flush(&self) {}
}

/// What a caller may do to a NIC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Attachment {
    /// Use a program that is there. Neither attach one, nor hold it and so become the one who detaches it.
    Never,
    /// Attach it by a bpf_link, or hold a share of that. The kernel detaches it when the last holder ends.
    WhileHeld,
    /// Attach it until [`detach_program`].
    Lasting,
}

impl Attachment {
    /// Even where it interrupts nothing, as on a container's veth, a program costs everybody the segmentation offloads.
    pub(crate) fn for_job(asked: bool) -> Self {
        if asked { Self::WhileHeld } else { Self::Never }
    }

    /// An agent that restarts must not interrupt the NIC each time. A veth keeps running, and gets its offloads back.
    pub(crate) fn for_agent(device: &Device) -> Self {
        if device.driver == "veth" { Self::WhileHeld } else { Self::Lasting }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_says_whose_it_is() {
        let names =
            [maps::PROGRAM, maps::JUMBO_PROGRAM, "braid_steer", "braid_other_v17", "braid_vx", "cil_xdp_v2", ""];
        use Ownership::{Foreign, OtherLayout, Ours};
        assert_eq!(names.map(Ownership::of), [Ours, Ours, OtherLayout(1), OtherLayout(17), Foreign, Foreign, Foreign]);
    }
}
