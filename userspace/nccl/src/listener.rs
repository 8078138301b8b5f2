//! NCCL's `listen`, `accept` and `connect`, and the context that they are made in.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use braid::Region;
use braid_fork::lock;

use crate::abi::Status;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::handle::{Handle, Hello, ListenerId};
use crate::meeting::{ABORTED, Connecting, ContextId, HELLO_CHANNEL, HELLO_TAG, Listening, NOBODY_LISTENS};
use crate::process::{Lease, Net, Nic};
use crate::wire::Wire;

/// NCCL calls `connect` in a tight loop, so after five seconds without a call it has given up.
const TICK: Duration = Duration::from_millis(500);
const ABANDONED_AFTER_TICKS: u32 = 10;
/// Longer than RDMA's probes go on.
const RDMA_LIMIT: Duration = Duration::from_secs(5);

/// One communicator's, since version 11. It keeps the endpoints open for all that is being set up in it.
pub struct Context(pub Lease);

impl Drop for Context {
    fn drop(&mut self) {
        let id = std::ptr::from_ref(self).addr();
        self.0.nics.iter().for_each(|nic| lock(&nic.meetings).forget(id));
    }
}

pub struct Listener {
    id: ListenerId,
    net: Arc<Net>,
    dev: usize,
    /// Unless a context has one.
    _lease: Option<Lease>,
}

impl Listener {
    pub fn new(lease: Lease, context: ContextId, dev: usize) -> Result<Self> {
        let mut meetings = lock(&lease.nics[dev].meetings);
        let spent = || Error::new(Status::SystemError, "an endpoint can accept 2^31 comms; restart the process");
        let id = ListenerId::new(meetings.listeners_made + 1).ok_or_else(spent)?;
        meetings.listeners_made += 1;
        meetings.listeners.insert(id, Listening { context, arrived: None });
        drop(meetings);
        Ok(Self { id, net: lease.net(), dev, _lease: Some(lease).filter(|_| context == 0) })
    }

    fn nic(&self) -> &Nic {
        &self.net.nics[self.dev]
    }

    pub fn handle(&self) -> Handle {
        Handle { address: self.nic().engine.address, hello: Hello { listener: self.id, staged: self.net.takes_cuda } }
    }

    /// The receiving end, once a connector has come.
    pub fn accept(&self) -> Result<Option<Wire>> {
        let mut meetings = lock(&self.nic().meetings);
        meetings.collect_hellos(&self.nic().engine)?;
        let arrived = meetings.listeners.get_mut(&self.id).map(|listening| &mut listening.arrived);
        Ok(arrived.and_then(|arrived| arrived.take_if(|wire| wire.is_ready(RDMA_LIMIT))))
    }
}

impl Drop for Listener {
    /// A connector that was never accepted must fail rather than wait.
    fn drop(&mut self) {
        let mut meetings = lock(&self.nic().meetings);
        let _ = meetings.collect_hellos(&self.nic().engine);
        let arrived = meetings.listeners.remove(&self.id).and_then(|listening| listening.arrived);
        arrived.into_iter().for_each(|wire| wire.close(NOBODY_LISTENS));
    }
}

/// The sending end, once the peer's engine has the hello. So a peer that cannot be reached fails NCCL's set-up, while
/// one that has not yet called `accept` does not hold it up.
pub fn connect(lease: &Lease, context: ContextId, dev: usize, handle: &Handle) -> Result<Option<Wire>> {
    let Handle { address, hello } = *handle;
    let hello = Hello { staged: hello.staged || lease.takes_cuda, ..hello };
    if let Some(nic) = lease.nics.iter().find(|nic| nic.engine.address == address) {
        let [sender, receiver] = lease.inner_pair()?;
        let channel = hello.listener.channel(&address, &address);
        let end = |own: &Engine, other: &Engine| -> Result<Wire> {
            let connection =
                own.with(|endpoint| endpoint.connect_named(&other.address, "a rank of this process"))??;
            Ok(Wire::new(own.clone(), connection.channel(channel), hello.staged))
        };
        lock(&nic.meetings).deliver(hello.listener, end(&receiver, &sender)?);
        return end(&sender, &receiver).map(Some);
    }

    let begun = lease.nics.iter().find(|nic| lock(&nic.meetings).connecting.contains_key(handle));
    let Nic { engine, meetings } = begun.unwrap_or_else(|| lease.nic_towards(dev, address.socket_addr().ip()));
    let mut meetings = lock(meetings);
    let Some(mut connecting) = meetings.connecting.remove(handle) else {
        let connection = engine.with(|endpoint| endpoint.connect(&address))??;
        let channel = connection.channel(hello.listener.channel(&address, &engine.address));
        let connecting = Connecting {
            context,
            hello: connection.channel(HELLO_CHANNEL).send(HELLO_TAG, Region::copy_of(&hello.encode())?),
            wire: Wire::new(engine.clone(), channel, hello.staged),
            lease: (context == 0).then(|| hold_open_while_called(lease)).transpose()?,
            idle_ticks: 0,
        };
        meetings.connecting.insert(*handle, connecting);
        // `accept` does not report a connection that this end began.
        return meetings.expect_hello(connection).map(|()| None);
    };
    if !connecting.hello.is_done() || !connecting.wire.is_ready(RDMA_LIMIT) {
        connecting.idle_ticks = 0;
        meetings.connecting.insert(*handle, connecting);
        return engine.with(|endpoint| endpoint.poll()).map(|()| None);
    }
    connecting.hello.wait().map_err(|failed| engine.record(Error::from(failed.error).during("connect")))?;
    Ok(Some(connecting.wire))
}

/// Before version 11, nothing says that NCCL has been aborted in the middle of a `connect`, but that it stops calling.
/// So each holds the endpoints open, and one thread, which ends with them, drops those that have been left.
fn hold_open_while_called(lease: &Lease) -> Result<Lease> {
    let mut watcher = lock(&lease.watcher);
    if watcher.is_none() {
        let ((closing, closed), net) = (mpsc::channel(), lease.net());
        // Ticks and not the clock, which runs on while the process is stopped.
        let watch = move || {
            while closed.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                for nic in &net.nics {
                    // The last lease may go with one, so the lock is let go first.
                    let left = lock(&nic.meetings).take_abandoned(ABANDONED_AFTER_TICKS);
                    left.iter().for_each(|it| it.wire.close(ABORTED));
                }
            }
        };
        let refused = |cause| Error::new(Status::SystemError, format!("cannot start a thread: {cause}"));
        let thread = thread::Builder::new().name("braid-connect".into()).spawn(watch).map_err(refused)?;
        *watcher = Some((closing, thread));
    }
    drop(watcher);
    Lease::take()
}
