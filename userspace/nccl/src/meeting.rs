//! Setting up a comm, without ever waiting.
//!
//! A listener's handle holds the endpoint's address and the listener's number. The connector sends that number in a
//! hello, on a channel that all comms share; that tells the listener which connection its comm is on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use braid::{Connection, Region, Transfer};

use crate::abi::Status;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::handle::{Handle, Hello, ListenerId};
use crate::lock;
use crate::process::Lease;
use crate::wire::Wire;

/// No listener's channel is 0 or 1.
const HELLO_CHANNEL: u32 = 0;
const HELLO_TAG: u32 = 0;

const NOBODY_LISTENS: &str = "it no longer listens for this comm";

#[derive(Default)]
pub struct Meetings {
    listeners_made: u32,
    /// Each open listener, with the comm that it has not yet accepted.
    listeners: HashMap<ListenerId, Option<Wire>>,
    /// Each live connection, with the receive for its next hello.
    peers: HashMap<Connection, Transfer>,
    connecting: HashMap<Handle, Connecting>,
}

struct Connecting {
    hello: Transfer,
    wire: Wire,
    _lease: Lease,
}

impl Meetings {
    fn expect_hello(&mut self, connection: Connection) -> Result<()> {
        if let Entry::Vacant(vacant) = self.peers.entry(connection) {
            let receive = vacant.key().channel(HELLO_CHANNEL).recv(HELLO_TAG, Region::zeroed(Hello::LEN)?);
            vacant.insert(receive);
        }
        Ok(())
    }

    /// Takes every hello that has arrived to its listener.
    fn collect_hellos(&mut self, engine: &Engine) -> Result<()> {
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

    fn deliver(&mut self, listener: ListenerId, wire: Wire) {
        match self.listeners.get_mut(&listener) {
            Some(arrived @ None) => *arrived = Some(wire),
            _ => wire.close(NOBODY_LISTENS),
        }
    }
}

pub struct Listener {
    id: ListenerId,
    lease: Lease,
}

impl Listener {
    pub fn new(lease: Lease) -> Result<Self> {
        let mut meetings = lock(&lease.meetings);
        let spent = || Error::new(Status::SystemError, "an endpoint can accept 2^31 comms; restart the process");
        let id = ListenerId::new(meetings.listeners_made + 1).ok_or_else(spent)?;
        meetings.listeners_made += 1;
        meetings.listeners.insert(id, None);
        drop(meetings);
        Ok(Self { id, lease })
    }

    pub fn handle(&self) -> Handle {
        let hello = Hello { listener: self.id, staged: self.lease.takes_cuda };
        Handle { address: self.lease.engine.address, hello }
    }

    /// The receiving end, once a connector has come.
    pub fn accept(&self) -> Result<Option<Wire>> {
        let mut meetings = lock(&self.lease.meetings);
        meetings.collect_hellos(&self.lease.engine)?;
        Ok(meetings.listeners.get_mut(&self.id).and_then(Option::take))
    }
}

impl Drop for Listener {
    /// A connector that was never accepted must fail rather than wait.
    fn drop(&mut self) {
        if let Ok(Some(wire)) = self.accept() {
            wire.close(NOBODY_LISTENS);
        }
        lock(&self.lease.meetings).listeners.remove(&self.id);
    }
}

/// The sending end, once the peer's engine has the hello. So a peer that cannot be reached fails NCCL's set-up, while
/// one that has not yet called `accept` does not hold it up.
pub fn connect(lease: &Lease, handle: &Handle) -> Result<Option<Wire>> {
    let (engine, Handle { address, hello }) = (&lease.engine, *handle);
    let hello = Hello { staged: hello.staged || lease.takes_cuda, ..hello };
    let mut meetings = lock(&lease.meetings);
    if address == engine.address {
        let [sender, receiver] = lease.inner_pair()?;
        let channel = hello.listener.channel(&address, &address);
        let end = |own: &Engine, other: &Engine| -> Result<Wire> {
            let connection =
                own.with(|endpoint| endpoint.connect_named(&other.address, "a rank of this process"))??;
            Ok(Wire::new(own.clone(), connection.channel(channel), hello.staged))
        };
        meetings.deliver(hello.listener, end(&receiver, &sender)?);
        return end(&sender, &receiver).map(Some);
    }

    let Some(connecting) = meetings.connecting.remove(handle) else {
        let connection = engine.with(|endpoint| endpoint.connect(&address))??;
        let channel = connection.channel(hello.listener.channel(&address, &engine.address));
        let connecting = Connecting {
            _lease: Lease::take()?,
            hello: connection.channel(HELLO_CHANNEL).send(HELLO_TAG, Region::copy_of(&hello.encode())?),
            wire: Wire::new(engine.clone(), channel, hello.staged),
        };
        meetings.connecting.insert(*handle, connecting);
        // `accept` does not report a connection that this end began.
        return meetings.expect_hello(connection).map(|()| None);
    };
    if !connecting.hello.is_done() {
        meetings.connecting.insert(*handle, connecting);
        return engine.with(|endpoint| endpoint.poll()).map(|()| None);
    }
    connecting.hello.wait().map_err(|failed| engine.record(Error::from(failed.error).during("connect")))?;
    Ok(Some(connecting.wire))
}
