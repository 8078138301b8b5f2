//! How a link comes by its queue: from the agent, or by its own privileges.

use std::path::PathBuf;
use std::sync::Arc;

use super::table::Counts;
use super::{Attachment, Claim, Handle, Patience, Privileges, Program, Shape, Socket, Steering, refusal};
use crate::agent::client::{self, Loan, NoLoan};
use crate::interface::Interface;
use crate::udp::Listener;
use crate::{LinkConfig, LinkError};

/// A queue with a port steered to it.
pub(super) struct Tenancy {
    /// First, so that it is unmapped before the agent hears that it is free.
    pub(super) socket: Socket,
    pub(super) queue: u32,
    title: Title,
}

enum Title {
    Own {
        /// `None` while the program is off.
        steering: Option<Steering>,
        /// What to add to the queue's counters: less its earlier tenants', plus those of earlier programs.
        offset: Counts,
        _claim: Claim,
        ignored_agent: Option<String>,
    },
    Lent {
        _loan: Loan,
        agent: PathBuf,
    },
}

impl Tenancy {
    /// Asks the agent first, even with privileges, since one that runs may be keeping every queue.
    pub(super) fn acquire(
        interface: &Interface,
        config: &LinkConfig,
        required: bool,
        port: &Listener,
    ) -> Result<Self, LinkError> {
        let agent = config.agent_socket();
        let no_loan = match client::borrow(agent, interface, config.zero_copy, required, port) {
            Ok(lent) => {
                let title = Title::Lent { _loan: lent.loan, agent: agent.into() };
                return Ok(Self { socket: lent.socket, queue: lent.queue, title });
            }
            Err(NoLoan::Absent) => config.agent.as_ref().map(|_| format!("no agent listens at {}", agent.display())),
            Err(NoLoan::Failed(why)) => Some(format!("the agent at {} gave no queue: {why}", agent.display())),
        };
        if !Privileges::of_this_thread().attach {
            return Err(refusal::of_privileges(interface, no_loan));
        }
        let how = Attachment::for_job(&interface.device, config.attach || config.requires_xdp());
        let program = Arc::new(Program::acquire(interface, how, Patience::new(required))?);
        Self::own(&program, interface, config.zero_copy, required, port, no_loan)
    }

    /// One more queue for the same port.
    pub(super) fn another(
        &self,
        interface: &Interface,
        config: &LinkConfig,
        port: &Listener,
    ) -> Result<Self, LinkError> {
        match &self.title {
            Title::Own { steering: Some(steering), .. } => {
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
        let handle = Handle::new(Shape::of(interface, zero_copy)).map_err(refused)?;
        let socket = Socket::adopt(&handle, interface.max_datagram()).map_err(refused)?;
        let claim = Patience::new(required).until(device, || Claim::first_free(&handle, device)).map_err(refused)?;
        let (queue, offset) = (claim.queue, Counts::default().minus(program.table.counts(claim.queue)));
        let steering = Some(program.steer(interface, port.port(), queue, &handle.socket)?);
        Ok(Self { socket, queue, title: Title::Own { steering, offset, _claim: claim, ignored_agent } })
    }

    /// Whether the program is attached for this link's sake, and goes when no such link is left.
    pub(super) fn holds_program(&self) -> bool {
        matches!(&self.title, Title::Own { steering: Some(steering), .. } if steering.program.link.is_some())
    }

    /// Keeps the queue, and returns this link's share of the program.
    pub(super) fn stop_steering(&mut self) -> Option<Arc<Program>> {
        let (Some(counts), Title::Own { steering, offset, .. }) = (self.counts(), &mut self.title) else { return None };
        *offset = counts;
        steering.take().map(|steering| steering.program.clone())
    }

    pub(super) fn steer_again(&mut self, program: Program, interface: &Interface, port: u16) -> Result<(), LinkError> {
        if let Title::Own { steering, offset, .. } = &mut self.title {
            let before = program.table.counts(self.queue);
            *steering = Some(Arc::new(program).steer(interface, port, self.queue, self.socket.descriptor())?);
            *offset = offset.minus(before);
        }
        Ok(())
    }

    /// To follow the queue's number in a link's reason.
    pub(super) fn provenance(&self) -> String {
        match &self.title {
            Title::Own { ignored_agent: None, .. } => String::new(),
            Title::Own { ignored_agent: Some(why), .. } => format!(" by its own privileges ({why})"),
            Title::Lent { agent, .. } => format!(" from the agent at {}", agent.display()),
        }
    }

    /// `None` for a borrower: the kernel maps the table only to those who may write it.
    pub(super) fn counts(&self) -> Option<Counts> {
        let Title::Own { steering, offset, .. } = &self.title else { return None };
        Some(steering.as_ref().map_or(*offset, |steering| offset.plus(steering.program.table.counts(self.queue))))
    }

    pub(super) fn forward_log(&self) {
        if let Title::Own { steering: Some(steering), .. } = &self.title {
            steering.program.forward_log();
        }
    }
}
