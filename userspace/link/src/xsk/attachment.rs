//! When the program may be attached and detached. Most drivers rebuild their queues for either, or reset the NIC, which
//! interrupts everybody's traffic.

use std::os::fd::AsRawFd;

use super::{Ownership, Privileges, Program, Retries, bpf, program_name, refusal};
use crate::error::During;
use crate::interface::{Device, Interface};
use crate::netlink::Netlink;
use crate::xsk::program::Attachment;
use crate::{LinkConfig, LinkError};

/// Attaches braid's program to the interface that `config` chooses, until [`detach_program`]. Returns the NIC's name.
pub fn attach_program(config: &LinkConfig) -> Result<String, LinkError> {
    let interface = choose_as_root(config)?;
    refusal::check(&interface, false)?;
    let program = Program::acquire(&interface, Attachment::Lasting, Retries::new(true))?;
    if program.link.is_some() { Err(held(&interface.device)) } else { Ok(interface.device.name) }
}

/// Removes a lasting program of any release of braid, and never another's. Returns the NIC's name.
pub fn detach_program(config: &LinkConfig) -> Result<String, LinkError> {
    let interface = choose_as_root(config)?;
    let (device, mut netlink) = (&interface.device, Netlink::open().during("open a netlink socket")?);
    if let Some(attached) = netlink.link(device.index).during("ask about the interface")?.program {
        let name = program_name(attached.id).during("read the attached program's name")?;
        if Ownership::of(&name) == Ownership::Foreign || !attached.native {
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
