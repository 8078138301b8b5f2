//! When the program may be attached and detached. Most drivers rebuild their queues for either, or reset the NIC, which
//! interrupts everybody's traffic.

use std::os::fd::AsRawFd;

use super::{Lineage, Patience, Privileges, Program, bpf, program_name, refusal};
use crate::error::During;
use crate::interface::{Device, Interface};
use crate::netlink::Netlink;
use crate::{LinkConfig, LinkError};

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

/// Attaches braid's program to the interface that `config` chooses, until [`detach_program`]. Returns the NIC's name.
pub fn attach_program(config: &LinkConfig) -> Result<String, LinkError> {
    let interface = choose_as_root(config)?;
    refusal::check(&interface, false)?;
    let program = Program::acquire(&interface, Attachment::Lasting, Patience::new(true))?;
    if program.link.is_some() { Err(held(&interface.device)) } else { Ok(interface.device.name) }
}

/// Removes a lasting program of any release of braid, and never another's. Returns the NIC's name.
pub fn detach_program(config: &LinkConfig) -> Result<String, LinkError> {
    let interface = choose_as_root(config)?;
    let (device, mut netlink) = (&interface.device, Netlink::open().during("open a netlink socket")?);
    if let Some(attached) = netlink.link(device.index).during("ask about the interface")?.program {
        let name = program_name(attached.id).during("read the attached program's name")?;
        if Lineage::of(&name) == Lineage::Foreign || !attached.native {
            return Err(refusal::of_program(&interface, attached.id, &name));
        }
        let program = bpf::open_program(attached.id).during("open the attached program")?;
        match netlink.swap_program(device.index, Some(program.as_raw_fd()), None) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => return Err(held(device)),
            result => result.during("detach the XDP program")?,
        }
    }
    Ok(interface.device.name)
}

fn choose_as_root(config: &LinkConfig) -> Result<Interface, LinkError> {
    if !Privileges::of_this_thread().share {
        return Err(LinkError::Config("changing a NIC's XDP program needs root; use sudo".into()));
    }
    Interface::choose(config)
}

fn held(device: &Device) -> LinkError {
    let name = &device.name;
    LinkError::Interface(format!(
        "a running job or agent holds braid's XDP program on {name}, and it goes when they end; wait for that \
         (`ss -xap | grep braid/` lists the jobs)"
    ))
}
