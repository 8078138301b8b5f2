//! The agent's programs, and the sockets that it keeps bound between jobs.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use braid_fork::lock;

use crate::error::During;
use crate::interface::{Device, Interface};
use crate::netlink::Netlink;
use crate::xsk::{Attachment, Claim, Handle, Pages, Program, Retries, Shape, Socket, all_claimed};
use crate::{LinkError, sys};

/// A socket that is bound to a queue.
pub(super) struct Bound {
    pub(super) handle: Handle,
    pub(super) claim: Claim,
    /// Nothing tells whether a borrower has closed its copy of a socket, so only this user ever gets it again.
    pub(super) user: u32,
}

struct Nic {
    program: Arc<Program>,
    idle: Vec<Bound>,
    /// What waiting clients try to bind: one for all of them, which bounds their memory.
    unbound: Option<Handle>,
}

#[derive(Default)]
pub(super) struct QueuePool {
    /// By the device's index.
    nics: Mutex<HashMap<u32, Nic>>,
}

impl QueuePool {
    fn nics(&self) -> MutexGuard<'_, HashMap<u32, Nic>> {
        lock(&self.nics)
    }

    /// The interface's program, which from now on stays attached.
    pub(super) fn program(&self, interface: &Interface, retries: Retries) -> Result<Arc<Program>, LinkError> {
        let mut netlink = Netlink::open().during("open a netlink socket")?;
        let mut nics = self.nics();
        // An interface may have gone, or someone may have detached the program.
        nics.retain(|&index, nic| {
            nic.program.forward_log();
            netlink.link(index).is_ok_and(|link| link.program.is_some_and(|attached| attached.id == nic.program.id))
        });
        if let Some(nic) = nics.get(&interface.device.index) {
            return Ok(nic.program.clone());
        }
        let program = Arc::new(Program::acquire(interface, Attachment::for_agent(&interface.device), retries)?);
        let until = if program.link.is_none() { " until `braid xdp detach`" } else { "" };
        tracing::info!("{} has the XDP program{until}, and {} queues", interface.device.name, interface.device.queues);
        nics.insert(interface.device.index, Nic { program: program.clone(), idle: Vec::new(), unbound: None });
        Ok(program)
    }

    /// A socket with nothing of any earlier job in it, and whether it was kept from one.
    pub(super) fn lend(&self, device: &Device, shape: Shape, user: u32, retries: Retries) -> io::Result<(Bound, bool)> {
        let mut has_made_room = false;
        retries.until(device, || {
            while let Some(kept) = self.take_idle(device, shape, user) {
                // A packet may have been on its way in when the steering ended.
                sys::await_running_programs();
                match Socket::adopt(&kept.handle, 0).and_then(Socket::wipe) {
                    Ok(()) => return Ok(Some((kept, true))),
                    Err(error) => tracing::info!("closing queue {}, left in disorder ({error})", kept.claim.queue),
                }
            }
            let mut nics = self.nics();
            let nic = nics.get_mut(&device.index).ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))?;
            let unbound = nic.unbound.take().filter(|handle| handle.shape == shape);
            let handle = unbound.map_or_else(|| new_handle(shape), Ok)?;
            if let Some(claim) = Claim::first_free(&handle, device)? {
                return Ok(Some((Bound { handle, claim, user }, false)));
            }
            nic.unbound = Some(handle);
            // Close one socket that is of no use to this client, and another only if someone else got its queue.
            if let Some(unwanted) = nic.idle.iter().position(|kept| device.given.contains(&kept.claim.queue))
                && (!has_made_room || all_claimed(device))
                && !nic.idle.iter().any(|kept| kept.suits(device, shape, user))
            {
                nic.idle.remove(unwanted);
                has_made_room = true;
            }
            Ok(None)
        })
    }

    fn take_idle(&self, device: &Device, shape: Shape, user: u32) -> Option<Bound> {
        let mut nics = self.nics();
        let idle = &mut nics.get_mut(&device.index)?.idle;
        Some(idle.remove(idle.iter().position(|kept| kept.suits(device, shape, user))?))
    }

    /// Keeps a socket whose steering has ended.
    pub(super) fn take_back(&self, program: &Arc<Program>, bound: Bound) {
        if Socket::adopt(&bound.handle, 0).and_then(Socket::send_leftovers).is_ok()
            && let Some(nic) = self.nics().values_mut().find(|nic| Arc::ptr_eq(&nic.program, program))
        {
            nic.idle.push(bound);
        }
    }
}

impl Bound {
    /// A borrower that still has the memory could read the next job's data, even if both are one user's.
    fn suits(&self, device: &Device, shape: Shape, user: u32) -> bool {
        (self.user, self.handle.shape) == (user, shape)
            && device.given.contains(&self.claim.queue)
            && sys::is_open_only_here(&self.handle.memory)
    }
}

/// The kernel counts only the openers of a file that came by its path, so the agent becomes one.
fn new_handle(shape: Shape) -> io::Result<Handle> {
    let open = |pages| -> io::Result<_> {
        let handle = Handle::new(shape, pages)?;
        Ok(Handle { memory: handle.reopen_memory()?, ..handle })
    };
    // Some kernels cannot count the openers of huge pages, and then no socket could be lent twice.
    Some(open(Pages::Huge)?).filter(|it| sys::is_open_only_here(&it.memory)).map_or_else(|| open(Pages::Ordinary), Ok)
}
