//! Serves the agent's clients, each on a thread of its own.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::AgentConfig;
use super::listener::AgentSocket;
use super::message::{Message, Request};
use super::pool::QueuePool;
use super::proof::{self, Caller};
use super::wire::{Wire, await_input, out_of_turn};
use crate::error::During;
use crate::interface::Interface;
use crate::xsk::{
    Attachment, Claim, Handle, Pages, Privileges, Program, Retries, Shape, kernel_has_multi_buffer, refusal,
};
use crate::{LinkConfig, LinkError, sys};

/// Clients that have no queue yet: every rank of a large host at once, twice over. Queues bound the others.
const MAX_WAITING: usize = 128;
/// A client answers at once, but may be one of many that start together on few cores.
const CLIENT_LIMIT: Duration = Duration::from_secs(10);
/// After the agent has run out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Attaches the XDP program, and lends AF_XDP sockets to the permitted processes of its network namespace.
///
/// It needs no orderly end: running jobs keep their queues, and the next agent finds the program again.
pub struct Agent {
    config: AgentConfig,
    listener: AgentSocket,
    lender: QueuePool,
    namespace: u64,
    /// A bound socket's rings can be mapped from Linux 6.4. Multi-buffer came later, and can be tested for.
    keeps_sockets: bool,
    waiting: AtomicUsize,
}

/// A place among the waiting clients.
struct Place<'a>(&'a AtomicUsize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A request that has passed every check.
struct Client<'a> {
    wire: &'a Wire,
    caller: Caller,
    interface: Interface,
    port: u16,
    shape: Shape,
    program: Arc<Program>,
    attachment: Attachment,
}

impl Agent {
    pub fn listen(config: AgentConfig) -> Result<Self, LinkError> {
        if !Privileges::of_this_thread().share {
            let why = "the agent needs root, or cap_sys_admin, cap_net_admin, cap_net_raw and cap_ipc_lock";
            return Err(LinkError::Agent(why.into()));
        }
        let listener = AgentSocket::open(&config.socket)
            .map_err(|cause| LinkError::Agent(format!("cannot listen at {}: {cause}", config.socket.display())))?;
        let namespace = sys::namespace(&listener.listener).during("identify the network namespace")?;
        let lender = QueuePool::default();
        for name in &config.interfaces {
            let interface = Interface::choose(&LinkConfig { ifname: Some(name.clone()), ..LinkConfig::default() })?;
            refusal::check(&interface, false)?;
            lender.program(&interface, Retries::new(true))?;
        }
        let keeps_sockets = kernel_has_multi_buffer();
        if !keeps_sockets {
            tracing::info!("this kernel is older than Linux 6.6, so each job's sockets are bound anew");
        }
        Ok(Self { config, listener, lender, namespace, keeps_sockets, waiting: AtomicUsize::new(0) })
    }

    pub fn serve(&self) -> ! {
        thread::scope(|scope| {
            loop {
                match await_input(&self.listener.listener, None).and_then(|()| Wire::accept(&self.listener.listener)) {
                    Ok(wire) => self.admit(wire, scope),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => {
                        tracing::warn!("cannot accept a client: {error}");
                        thread::sleep(ACCEPT_PAUSE);
                    }
                }
            }
        })
    }

    fn admit<'a>(&'a self, wire: Wire, scope: &'a thread::Scope<'a, '_>) {
        let caller = match proof::permitted(&wire.0, &self.config) {
            Ok(caller) => caller,
            Err(error) => return refuse(&wire, "a client", &error),
        };
        let who = format!("process {} of user {}", caller.process, caller.user);
        let (ahead, place) = (self.waiting.fetch_add(1, Relaxed), Place(&self.waiting));
        if ahead >= MAX_WAITING {
            return refuse(&wire, &who, &io::Error::other(format!("{MAX_WAITING} clients are waiting already")));
        }
        let attend = move || self.attend(&wire, caller, place).unwrap_or_else(|error| refuse(&wire, &who, &error));
        if let Err(error) = thread::Builder::new().spawn_scoped(scope, attend) {
            tracing::warn!("cannot start a thread for a client: {error}");
        }
    }

    fn attend(&self, wire: &Wire, caller: Caller, place: Place<'_>) -> io::Result<()> {
        wire.send(&Message::Greeting, &[])?;
        // Holding the client's socket keeps its port from anyone else for as long as it is steered.
        let (Message::Ask(request), held) = wire.receive(CLIENT_LIMIT)? else { return Err(out_of_turn()) };
        let address = proof::held_address(held.first().ok_or_else(out_of_turn)?, self.namespace)?;
        self.check_policy(&request)?;
        let mut interface = Interface::holding(&request.ifname, address.ip()).map_err(plainly)?;
        interface.device.given = request.queues;
        refusal::check(&interface, request.zero_copy).map_err(plainly)?;
        if request.only_asking {
            return wire.send(&Message::Willing, &[]);
        }
        let (shape, retries) = (Shape::of(&interface, request.zero_copy), Retries::new(request.required));
        let program = self.lender.program(&interface, retries).map_err(plainly)?;
        let interface = interface.recounted().map_err(plainly)?;
        let attachment =
            Attachment::for_job(request.required || Attachment::for_agent(&interface.device) != Attachment::Lasting);
        let client = Client { wire, caller, interface, port: address.port(), shape, program, attachment };
        let (device, unbound) = (&client.interface.device, |error| client.unbound(&error));
        if !self.keeps_sockets {
            let handle = Handle::new(shape, Pages::Huge).map_err(unbound)?;
            client.offer(&handle)?;
            let claim = retries.until(device, || Claim::first_free(&handle, device)).map_err(unbound)?;
            return client.grant(&handle, &claim, false, place);
        }
        let (bound, kept) = self.lender.lend(device, shape, caller.user, retries).map_err(unbound)?;
        let result = client.offer(&bound.handle).and_then(|()| client.grant(&bound.handle, &bound.claim, kept, place));
        drop(held);
        self.lender.take_back(&client.program, bound);
        result
    }

    fn check_policy(&self, request: &Request) -> io::Result<()> {
        let served = &self.config.interfaces;
        if !served.is_empty() && !served.contains(&request.ifname) {
            return Err(io::Error::other(format!("it serves only {}; see its --interfaces", served.join(", "))));
        }
        if request.zero_copy && !self.config.zero_copy {
            return Err(io::Error::other("it lends no zero-copy queue without --allow-zero-copy; drop --zero-copy"));
        }
        Ok(())
    }
}

impl Client<'_> {
    fn offer(&self, handle: &Handle) -> io::Result<()> {
        self.wire
            .send(&Message::Offer(self.shape), &[handle.socket.as_raw_fd(), handle.reopen_memory()?.as_raw_fd()])?;
        let (Message::Mapped, _) = self.wire.receive(CLIENT_LIMIT)? else { return Err(out_of_turn()) };
        Ok(())
    }

    /// Steers the port until the client hangs up.
    fn grant(&self, handle: &Handle, claim: &Claim, kept: bool, place: Place<'_>) -> io::Result<()> {
        let Self { wire, caller: Caller { user, process }, interface, port, program, .. } = self;
        let _steering = program.steer(interface, *port, claim.queue, &handle.socket).map_err(plainly)?;
        let descriptors = program.link.iter().filter(|_| self.attachment != Attachment::Never).chain(&claim.marker);
        wire.send(&Message::Grant(claim.queue), &descriptors.map(AsRawFd::as_raw_fd).collect::<Vec<_>>())?;
        drop(place);
        let queue = format!("queue {} of {}", claim.queue, interface.device.name);
        let how = if kept { "kept bound" } else { "newly bound" };
        tracing::info!("lent {queue}, {how}, to process {process} of user {user}, for port {port}");
        let result = await_input(&wire.0, None);
        tracing::info!("{queue} is back");
        result
    }

    fn unbound(&self, error: &io::Error) -> io::Error {
        plainly(refusal::of_bind(&self.interface, error, self.shape.zero_copy))
    }
}

fn refuse(wire: &Wire, who: &str, error: &io::Error) {
    tracing::info!("refused {who}: {error}");
    // It may have gone.
    let _ = wire.send(&Message::Refusal(error.to_string()), &[]);
}

/// Without the words that the client puts before it.
fn plainly(error: LinkError) -> io::Error {
    match error {
        LinkError::XdpUnavailable { why, .. } => io::Error::other(why),
        error => io::Error::other(error),
    }
}
