//! Borrows a queue from the agent.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};

use super::message::{Message, Request};
use super::wire::{Wire, await_input, out_of_turn};
use crate::LinkConfig;
use crate::interface::Interface;
use crate::udp::Listener;
use crate::xsk::{Handle, Shape, Socket};
use braid_fork::Descriptor;

/// An agent that runs greets at once.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// Past the agent's own waits for the program and for a queue, and a NIC's reset.
const ANSWER_LIMIT: Duration = Duration::from_secs(20);
/// For the agent to let go of the port, so that the next link can have it.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

pub(crate) enum NoLease {
    Absent,
    Failed(String),
}

impl From<io::Error> for NoLease {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(crate) struct Lent {
    pub(crate) socket: Socket,
    pub(crate) queue: u32,
    pub(crate) lease: Lease,
}

/// The agent steers the port for as long as this lasts.
pub(crate) struct Lease {
    wire: Wire,
    /// The queue's claim and any share of the program's link, which then outlast the agent.
    _held: Vec<Descriptor>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if shutdown(self.wire.0.as_raw_fd(), Shutdown::Write).is_ok() {
            let _ = await_input(&self.wire.0, Some(FAREWELL_LIMIT));
        }
    }
}

pub(crate) fn borrow(
    agent: &Path,
    interface: &Interface,
    zero_copy: bool,
    required: bool,
    port: &Listener,
) -> Result<Lent, NoLease> {
    let (ifname, queues) = (interface.name.clone(), interface.device.given.clone());
    let wire = ask(agent, Request { ifname, queues, zero_copy, required, only_asking: false }, port)?;
    let (offer, descriptors) = wire.receive(ANSWER_LIMIT)?;
    let (Message::Offer(shape), Ok([socket, memory])) = (offer, <[_; 2]>::try_from(descriptors)) else {
        return Err(out_of_turn().into());
    };
    // A container may not see the NIC's settings in sysfs.
    if shape != (Shape { busy_poll: shape.busy_poll, ..Shape::of(interface, zero_copy) }) {
        return Err(NoLease::Failed("its socket does not suit the MTU, which may just have changed".into()));
    }
    let socket = Socket::adopt(&Handle { socket: Arc::new(socket), memory, shape }, interface.max_datagram())?;
    wire.send(&Message::Mapped, &[])?;
    let (Message::Grant(queue), held) = wire.receive(ANSWER_LIMIT)? else { return Err(out_of_turn().into()) };
    Ok(Lent { socket, queue, lease: Lease { wire, _held: held } })
}

pub(crate) fn status(config: &LinkConfig, interface: &Interface) -> AgentStatus {
    let enquire = || {
        let port = Listener::bind(interface.ip, None).map_err(io::Error::other)?;
        let (ifname, queues) = (interface.name.clone(), interface.device.given.clone());
        let request = Request { ifname, queues, zero_copy: config.zero_copy, required: false, only_asking: true };
        match ask(config.agent_socket(), request, &port)?.receive(GREETING_LIMIT)? {
            (Message::Willing, _) => Ok(()),
            _ => Err(NoLease::from(out_of_turn())),
        }
    };
    match enquire() {
        Ok(()) => AgentStatus::Serves,
        Err(NoLease::Absent) => AgentStatus::Absent,
        Err(NoLease::Failed(why)) => AgentStatus::Refuses(why),
    }
}

fn ask(agent: &Path, request: Request, port: &Listener) -> Result<Wire, NoLease> {
    let wire = Wire::connect(agent).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => NoLease::Absent,
        _ => NoLease::Failed(format!("cannot connect to it: {error}")),
    })?;
    let (Message::Greeting, _) = wire.receive(GREETING_LIMIT)? else { return Err(out_of_turn().into()) };
    wire.send(&Message::Ask(request), &[port.as_raw_fd()])?;
    Ok(wire)
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AgentStatus {
    /// Nothing listens on its socket.
    Absent,
    /// It would give this user a queue of this interface, if one is free.
    Serves,
    /// Why it would not.
    Refuses(String),
}
