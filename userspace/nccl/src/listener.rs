//! NCCL's `listen`, `accept` and `connect`.

use braid::Region;

use crate::abi::Status;
use crate::engine::Engine;
use crate::error::Error;
use crate::error::Result;
use crate::handle::Handle;
use crate::handle::Hello;
use crate::handle::ListenerId;
use crate::lock;
use crate::meeting::Connecting;
use crate::meeting::HELLO_CHANNEL;
use crate::meeting::HELLO_TAG;
use crate::meeting::NOBODY_LISTENS;
use crate::process::Lease;
use crate::wire::Wire;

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
            _lease: Box::new(Lease::take()?),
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
