//! `braid agent`: a privileged service that lends AF_XDP sockets to processes without privileges, and their side of it.
//!
//! The agent is off the data path. A borrower gets its own descriptors of everything that it uses, so it outlives the
//! agent unharmed.

pub(crate) mod client;
mod listener;
mod message;
mod pool;
mod proof;
mod server;
mod wire;

use std::path::PathBuf;

pub use server::Agent;

use crate::config::AGENT_SOCKET;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentConfig {
    pub socket: PathBuf,
    /// Who is served besides root: these users, and the members of these groups.
    pub users: Vec<u32>,
    pub groups: Vec<u32>,
    /// The interfaces to serve, which get the program at once. With none, any is served, and gets it when first asked.
    pub interfaces: Vec<String>,
    /// Lend queues in zero-copy mode too, in which a borrower sees all of a queue's traffic.
    pub zero_copy: bool,
}

impl Default for AgentConfig {
    fn default() -> Self {
        Self { socket: AGENT_SOCKET.into(), users: vec![], groups: vec![], interfaces: vec![], zero_copy: false }
    }
}
