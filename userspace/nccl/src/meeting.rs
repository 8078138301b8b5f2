//! Setting up a comm, without ever waiting.
//!
//! A listener's handle holds the endpoint's address and the listener's number. The connector sends that number in a
//! hello, on a channel that all comms share; that tells the listener which connection its comm is on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use braid::{Connection, Region, Transfer};

use crate::engine::Engine;
use crate::error::Result;
use crate::handle::{Handle, Hello, ListenerId};
use crate::process::Lease;
use crate::wire::Wire;

/// No listener's channel is 0 or 1.
pub const HELLO_CHANNEL: u32 = 0;
pub const HELLO_TAG: u32 = 0;

pub const ABORTED: &str = "its NCCL was aborted during set-up";
pub const NOBODY_LISTENS: &str = "it no longer listens for this comm";

#[derive(Default)]
pub struct Meetings {
    pub listeners_made: u32,
    /// Each open listener, with the comm that it has not yet accepted.
    pub listeners: HashMap<ListenerId, Listening>,
    /// Each live connection, with the receive for its next hello.
    peers: HashMap<Connection, Transfer>,
    pub connecting: HashMap<Handle, Connecting>,
}

/// Names the communicator that something was begun for. It is 0 before version 11, where NCCL does not say.
pub type ContextId = usize;

pub struct Listening {
    pub context: ContextId,
    pub arrived: Option<Wire>,
}

pub struct Connecting {
    pub context: ContextId,
    pub hello: Transfer,
    pub wire: Wire,
    /// Unless its context has one.
    pub lease: Option<Lease>,
    /// Since NCCL last called for it.
    pub idle_ticks: u32,
}

impl Meetings {
    pub fn expect_hello(&mut self, connection: Connection) -> Result<()> {
        if let Entry::Vacant(vacant) = self.peers.entry(connection) {
            let receive = vacant.key().channel(HELLO_CHANNEL).recv(HELLO_TAG, Region::zeroed(Hello::LEN)?);
            vacant.insert(receive);
        }
        Ok(())
    }

    /// Takes every hello that has arrived to its listener.
    pub fn collect_hellos(&mut self, engine: &Engine) -> Result<()> {
        loop {
            match engine.with(|endpoint| endpoint.accept(Duration::ZERO))? {
                Ok(connection) => self.expect_hello(connection)?,
                Err(braid::Error::AcceptTimedOut(_)) => break,
                Err(error) => return Err(error.into()),
            }
        }
        loop {
            let Some((connection, receive)) = self.peers.extract_if(|_, next| next.is_done()).next() else {
                return Ok(());
            };
            // A connection that has ended is forgotten; its comms report why.
            let Ok(received) = receive.wait() else { continue };
            if let Some(Hello { listener, staged }) = Hello::decode(&received.region[..received.len]) {
                let channel = connection.channel(listener.channel(&engine.address, &connection.peer()));
                self.deliver(listener, Wire::new(engine.clone(), channel, staged));
            }
            self.expect_hello(connection)?;
        }
    }

    /// Ends what an aborted communicator has left half made. NCCL itself closes only comms that it has finished setting up.
    pub fn forget(&mut self, context: ContextId) {
        let listening = self.listeners.extract_if(|_, it| it.context == context).filter_map(|(_, it)| it.arrived);
        let connecting = self.connecting.extract_if(|_, it| it.context == context).map(|(_, it)| it.wire);
        listening.chain(connecting).for_each(|wire| wire.close(ABORTED));
    }

    /// Counts a tick, and gives up the connects outside any context that NCCL has not called for in so many.
    pub fn take_abandoned(&mut self, ticks: u32) -> Vec<Connecting> {
        self.connecting.values_mut().for_each(|it| it.idle_ticks += 1);
        self.connecting.extract_if(|_, it| it.lease.is_some() && it.idle_ticks > ticks).map(|(_, it)| it).collect()
    }

    pub fn deliver(&mut self, listener: ListenerId, wire: Wire) {
        match self.listeners.get_mut(&listener) {
            Some(Listening { arrived: arrived @ None, .. }) => *arrived = Some(wire),
            _ => wire.close(NOBODY_LISTENS),
        }
    }
}
