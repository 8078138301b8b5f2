//! Posting sends and receives.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use braid_proto::{ConnectionId, Stream};

use crate::engine::{Action, Combine, Driver, Operation, Owner, Submission, Task};
use crate::{Address, Class, Region, Transfer};

/// The connection between two endpoints. Clones are the same connection.
///
/// Once it has failed it stays failed. After a time-out, [`Endpoint::connect`](crate::Endpoint::connect) makes another;
/// a peer that restarts has a new address.
#[derive(Clone)]
pub struct Connection {
    driver: Arc<Driver>,
    id: ConnectionId,
    peer: Address,
}

impl Connection {
    pub(crate) fn new(driver: Arc<Driver>, id: ConnectionId, peer: Address) -> Self {
        Self { driver, id, peer }
    }

    /// The other end.
    pub fn peer(&self) -> Address {
        self.peer
    }

    /// Sets the class of what this end sends on the connection from now on, in transfers under way too. All its channels
    /// share it; to send to one peer in two classes at once, open a second endpoint.
    pub fn set_class(&self, class: Class) {
        self.driver.perform(self.id, Task::SetClass(class));
    }

    /// The channel with this number, which the peer must use too. It needs no set-up.
    pub fn channel(&self, id: u32) -> Channel {
        Channel { connection: self.clone(), id }
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.driver, &other.driver) && self.id == other.id
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.peer.socket_addr())
    }
}

/// A space of tags on a connection.
///
/// The nth send with a tag matches the nth receive with that tag, and a message that is never received holds up no
/// other tag. Transfers may finish in any order. A connection can use 2²⁰ pairs of channel and tag, so reuse them.
#[derive(Clone, Debug)]
pub struct Channel {
    connection: Connection,
    id: u32,
}

impl Channel {
    /// Sends all of `region`. The transfer is done when the peer's engine has every byte.
    ///
    /// Up to 64 KiB may go before the receive is posted, while the peer has room; anything else waits for it.
    pub fn send(&self, tag: u32, region: Region) -> Transfer {
        self.post(tag, region, Action::Send, |_| ())
    }

    /// Receives the tag's next message into the start of `region`, which may be larger.
    ///
    /// If the region is too small, the receive fails. So does the send, unless it had already arrived in full.
    pub fn recv(&self, tag: u32, region: Region) -> Transfer {
        self.post(tag, region, Action::Copy, |_| ())
    }

    /// Like [`recv`](Self::recv), but calls `combine(destination, arrived)` in place of the copy: to add, for example.
    ///
    /// It sees each verified byte exactly once, in pieces that come in any order and start at multiples of 128 bytes.
    /// `arrived` is not aligned. It runs inside the engines, for several pieces at once, so it must be quick; if it panics, the endpoint fails.
    pub fn recv_with(&self, tag: u32, region: Region, combine: fn(&mut [u8], &[u8])) -> Transfer {
        self.post(tag, region, Action::Combine(Combine::Plain(combine)), |_| ())
    }

    /// Like [`recv_with`](Self::recv_with), but also hands `weights` to each call of `combine`: to average, for example.
    pub fn recv_weighted(
        &self,
        tag: u32,
        region: Region,
        combine: fn(&mut [u8], &[u8], [u32; 2]),
        weights: [u32; 2],
    ) -> Transfer {
        self.post(tag, region, Action::Combine(Combine::Weighted(combine, weights)), |_| ())
    }

    /// Ends this channel for good, at both ends; its number cannot be used again on this connection.
    ///
    /// When this returns, every transfer on the channel is over and the engine has let go of their regions. The peer's
    /// fail with `cause`, of which it gets 400 bytes, though it can still receive small messages that it holds in full.
    /// A send of the peer's may fail although it arrived, if this call follows at once.
    pub fn close(&self, cause: &str) {
        self.connection.driver.perform(self.connection.id, Task::CloseChannel(self.id, cause.into()));
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.connection.driver
    }

    pub(crate) fn connection_id(&self) -> ConnectionId {
        self.connection.id
    }

    pub(crate) fn post(
        &self,
        tag: u32,
        region: Region,
        action: Action,
        amend: impl FnOnce(&mut Operation),
    ) -> Transfer {
        let Connection { driver, id, .. } = &self.connection;
        let slot = driver.spare_slots.take();
        let mut operation = Operation::new(region, action, Owner::Transfer(slot.clone()));
        amend(&mut operation);
        driver.submit(Submission { connection: *id, stream: Stream { channel: self.id, tag }, operation });
        Transfer::new(slot, driver.clone())
    }
}
