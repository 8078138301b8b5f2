//! How a link comes by its queue: from the agent, or by its own privileges.

use std::path::PathBuf;
use std::sync::Arc;

use crate::agent::client::{self, Lease, NoLease};
use crate::interface::Interface;
use crate::udp::Listener;
use crate::xsk::Counts;
use crate::xsk::{Attachment, Claim, Handle, Pages, Privileges, Program, Retries, Shape, Socket, Steering, refusal};
use crate::{LinkConfig, LinkError};

/// A queue with a port steered to it.
pub(super) struct QueueBinding {
    /// First, so that it is unmapped before the agent hears that it is free.
    pub(super) socket: Socket,
    pub(super) queue: u32,
    source: Source,
    datagrams_read: u64,
}

enum Source {
    Own {
        steering: Steering,
        /// What the queue's earlier tenants left in its counters.
        earlier: Counts,
        _claim: Claim,
        ignored_agent: Option<String>,
    },
    Lent {
        _lease: Lease,
        agent: PathBuf,
    },
}

impl QueueBinding {
    /// Asks the agent first, even with privileges, since one that runs may be keeping every queue.
    pub(super) fn acquire(
        interface: &Interface,
        config: &LinkConfig,
        required: bool,
        port: &Listener,
    ) -> Result<Self, LinkError> {
        let agent = config.agent_socket();
        let no_lease = match client::borrow(agent, interface, config.zero_copy, required, port) {
            Ok(lent) => {
                let source = Source::Lent { _lease: lent.lease, agent: agent.into() };
                return Ok(Self { socket: lent.socket, queue: lent.queue, source, datagrams_read: 0 });
            }
            Err(NoLease::Absent) => config.agent.as_ref().map(|_| format!("no agent listens at {}", agent.display())),
            Err(NoLease::Failed(why)) => Some(format!("the agent at {} gave no queue: {why}", agent.display())),
        };
        if !Privileges::of_this_thread().attach {
            return Err(refusal::of_privileges(interface, no_lease));
        }
        let how = Attachment::for_job(config.may_attach());
        let program = Arc::new(Program::acquire(interface, how, Retries::new(required))?);
        Self::own(&program, interface, config.zero_copy, required, port, no_lease)
    }

    /// One more queue for the same port.
    pub(super) fn another(
        &self,
        interface: &Interface,
        config: &LinkConfig,
        port: &Listener,
    ) -> Result<Self, LinkError> {
        match &self.source {
            Source::Own { steering, .. } => {
                Self::own(&steering.program, interface, config.zero_copy, false, port, None)
            }
            _ => Self::acquire(interface, config, false, port),
        }
    }

    fn own(
        program: &Arc<Program>,
        interface: &Interface,
        zero_copy: bool,
        required: bool,
        port: &Listener,
        ignored_agent: Option<String>,
    ) -> Result<Self, LinkError> {
        let interface = &interface.recounted()?;
        let (device, refused) = (&interface.device, |error| refusal::of_bind(interface, &error, zero_copy));
        let handle = Handle::new(Shape::of(interface, zero_copy), Pages::Huge).map_err(refused)?;
        let socket = Socket::adopt(&handle, interface.max_datagram()).map_err(refused)?;
        let claim = Retries::new(required).until(device, || Claim::first_free(&handle, device)).map_err(refused)?;
        let (queue, earlier) = (claim.queue, program.table.counts(claim.queue));
        let steering = program.steer(interface, port.port(), queue, &handle.socket)?;
        let source = Source::Own { steering, earlier, _claim: claim, ignored_agent };
        Ok(Self { socket, queue, source, datagrams_read: 0 })
    }

    /// Hands a batch of packets to `each`, and returns how many of them it found to be datagrams.
    #[inline]
    pub(super) fn receive(&mut self, thorough: bool, mut each: impl FnMut(&[u8]) -> bool) -> usize {
        let mut datagrams = 0;
        // A batch of malformed frames must not pass for an empty ring. The ring's size bounds the search.
        for _ in 0..=self.socket.capacity() {
            let frames = self.socket.receive(thorough, |packet| datagrams += usize::from(each(packet)));
            if frames == 0 || datagrams > 0 || !thorough {
                break;
            }
        }
        self.datagrams_read += datagrams as u64;
        datagrams
    }

    /// To follow the queue's number in a link's reason.
    pub(super) fn provenance(&self) -> String {
        match &self.source {
            Source::Own { ignored_agent: None, .. } => String::new(),
            Source::Own { ignored_agent: Some(why), .. } => format!(" by its own privileges ({why})"),
            Source::Lent { agent, .. } => format!(" from the agent at {}", agent.display()),
        }
    }

    pub(super) fn counts(&self) -> Counts {
        match &self.source {
            Source::Own { steering, earlier, .. } => steering.program.table.counts(self.queue).minus(*earlier),
            // The kernel maps the table only to those who may write it.
            Source::Lent { .. } => Counts { redirected: self.datagrams_read, passed: 0 },
        }
    }

    pub(super) fn forward_log(&self) {
        if let Source::Own { steering, .. } = &self.source {
            steering.program.forward_log();
        }
    }
}
