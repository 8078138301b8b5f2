//! An endpoint, and the thread that moves its batches.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid::{Address, Connection, Endpoint};
use braid_fork::lock;
use braid_gpu::Buffer;

use crate::batch::Batch;
use crate::memory::{Grants, Memory, View};
use crate::peer::Peer;
use crate::wire::{BLOCKS_MAX, Descriptor, NOTIFICATION_MAX, PeerId};
use crate::{Error, Result};

/// How often new peers are looked for, and copies to and from a GPU.
const TICK: Duration = Duration::from_millis(10);
const DEVICE_TICK: Duration = Duration::from_micros(20);
/// Past so many that the program has not taken, a batch with another fails.
const NOTIFICATIONS_MAX: usize = 1 << 16;

/// A peer's word that a batch has ended, or any short message of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub peer: PeerId,
    pub payload: Vec<u8>,
}

struct Shared {
    peers: Mutex<HashMap<PeerId, Peer>>,
    notifications: Mutex<VecDeque<Notification>>,
    notified: Condvar,
    is_stopping: AtomicBool,
    endpoint: Arc<Endpoint>,
}

/// Serves peers' reads and writes of this process's memory, and starts its own. Dropping it fails what is unfinished.
pub struct Agent {
    shared: Arc<Shared>,
    grants: Arc<Grants>,
    /// The peers that the program has connected to.
    addresses: Mutex<HashMap<PeerId, Address>>,
    thread: Option<JoinHandle<()>>,
}

impl Agent {
    /// The agent has the endpoint to itself.
    pub fn start(endpoint: Endpoint) -> Result<Self> {
        let (endpoint, (peers, notifications, notified, is_stopping)) = (Arc::new(endpoint), Default::default());
        let weak = Arc::downgrade(&endpoint);
        let grants =
            Grants::new(PeerId::of(&endpoint.address()), move || weak.upgrade().iter().for_each(|it| it.wake()));
        let shared = Arc::new(Shared { peers, notifications, notified, is_stopping, endpoint });
        let (served, granted) = (shared.clone(), grants.clone());
        let thread = thread::Builder::new().name("braid-remote".into()).spawn(move || served.serve(&granted));
        let thread = Some(thread.map_err(|cause| Error::Failed(format!("cannot start a thread: {cause}")))?);
        Ok(Self { shared, grants, addresses: Mutex::default(), thread })
    }

    /// What a peer needs in order to connect.
    pub fn address(&self) -> Address {
        self.endpoint().address()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    pub fn id(&self) -> PeerId {
        self.grants.own
    }

    /// Lets this agent use the peer's descriptors. It does not wait, and the peer need not connect back.
    pub fn connect(&self, address: &Address) -> Result<PeerId> {
        // `accept` tells nothing of a connection that this end began, and the peer may use it first.
        adopt(&mut lock(&self.shared.peers), self.endpoint().connect(address)?, self.id())?;
        lock(&self.addresses).insert(PeerId::of(address), *address);
        Ok(PeerId::of(address))
    }

    /// Host or device memory.
    pub fn register(&self, buffer: impl Into<Buffer>) -> Memory {
        Memory::new(buffer.into(), self.grants.clone())
    }

    /// Copies each view to the start of its descriptor, all of one peer. A `notification` that is not empty reaches that
    /// peer after all the bytes. If the peer refuses any block, it takes none. Batches keep no order among themselves.
    pub fn write(&self, blocks: &[(View, Descriptor)], notification: &[u8]) -> Result<Batch> {
        self.transfer(true, blocks, notification)
    }

    /// Fills each view from the start of its descriptor, in the same way.
    pub fn read(&self, blocks: &[(View, Descriptor)], notification: &[u8]) -> Result<Batch> {
        self.transfer(false, blocks, notification)
    }

    /// Sends a notification alone.
    pub fn notify(&self, peer: PeerId, payload: &[u8]) -> Result<Batch> {
        self.begin(peer, true, &[], payload)
    }

    fn transfer(&self, writes: bool, blocks: &[(View, Descriptor)], notification: &[u8]) -> Result<Batch> {
        let peer = blocks
            .first()
            .map(|(_, remote)| remote.peer())
            .filter(|&peer| blocks.iter().all(|(_, it)| it.peer() == peer));
        let peer = peer.filter(|_| blocks.len() <= BLOCKS_MAX);
        let peer =
            peer.ok_or_else(|| Error::Invalid(format!("a batch has from 1 to {BLOCKS_MAX} blocks, all of one peer")))?;
        let fitted = |(view, remote): &(View, Descriptor)| Ok((view.clone(), remote.slice(0..view.size())?));
        self.begin(peer, writes, &blocks.iter().map(fitted).collect::<Result<Vec<_>>>()?, notification)
    }

    fn begin(&self, peer: PeerId, writes: bool, blocks: &[(View, Descriptor)], notification: &[u8]) -> Result<Batch> {
        if notification.len() > NOTIFICATION_MAX {
            return Err(Error::Invalid(format!("a notification has at most {NOTIFICATION_MAX} bytes")));
        }
        let address = lock(&self.addresses).get(&peer).copied();
        let address = address
            .ok_or_else(|| Error::Invalid(format!("peer {peer} is not connected; call connect with its address")))?;
        let mut peers = lock(&self.shared.peers);
        if peers.get(&peer).is_none_or(Peer::has_failed) {
            adopt(&mut peers, self.endpoint().connect(&address)?, self.id())?;
        }
        let peer = peers.get_mut(&peer).expect("it was just adopted");
        let batch = self.endpoint().together(|| peer.start(writes, blocks, notification));
        drop(peers);
        self.endpoint().wake();
        batch
    }

    /// Takes those that have come, after waiting at most `timeout` for the first.
    pub fn notifications(&self, timeout: Duration) -> Vec<Notification> {
        let waited =
            self.shared.notified.wait_timeout_while(lock(&self.shared.notifications), timeout, |it| it.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.drain(..).collect()
    }
}

fn adopt(peers: &mut HashMap<PeerId, Peer>, connection: Connection, own: PeerId) -> Result<()> {
    let id = PeerId::of(&connection.peer());
    if peers.get(&id).is_none_or(|known| known.connection != connection) {
        peers.insert(id, Peer::new(connection, own)?).into_iter().for_each(|old| old.close("the connection timed out"));
    }
    Ok(())
}

impl Shared {
    fn serve(&self, grants: &Grants) {
        let mut next_tick = Instant::now();
        while !self.is_stopping.load(SeqCst) {
            let (now, mut peers) = (Instant::now(), lock(&self.peers));
            if now >= next_tick {
                next_tick = now + TICK;
                while self.endpoint.accept(Duration::ZERO).is_ok_and(|it| adopt(&mut peers, it, grants.own).is_ok()) {}
                peers.retain(|_, peer| !(peer.has_failed() && peer.is_idle()));
            }
            let advance =
                |(&id, peer): (&PeerId, &mut Peer)| peer.advance(grants, &|payload| self.deliver(id, payload));
            let ended: Vec<_> = self.endpoint.together(|| peers.iter_mut().flat_map(advance).collect());
            let deadline = if peers.values().any(Peer::must_be_polled) { now + DEVICE_TICK } else { next_tick };
            drop(peers);
            ended.into_iter().for_each(|(batch, outcome)| batch.finish(outcome));
            // Whoever has the peers wakes the endpoint afterwards.
            let has_news = || self.peers.try_lock().is_ok_and(|peers| peers.values().any(Peer::has_news));
            self.endpoint.wait_until(|| has_news() || self.is_stopping.load(SeqCst), Some(deadline));
        }
        lock(&self.peers).drain().for_each(|(_, peer)| peer.close("its agent was closed"));
    }

    fn deliver(&self, peer: PeerId, payload: Vec<u8>) -> Result<()> {
        let mut notifications = lock(&self.notifications);
        if notifications.len() == NOTIFICATIONS_MAX {
            return Err(Error::Failed(format!(
                "its program has {NOTIFICATIONS_MAX} notifications that it has not taken"
            )));
        }
        notifications.push_back(Notification { peer, payload });
        self.notified.notify_all();
        Ok(())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.endpoint().wake();
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}
