//! What an endpoint's shards have in common: a queue of orders each, and a count of each one's load.
//!
//! A shard is a whole engine, with its own NIC queue, sockets, protocol state and timers, and every link and NIC. The
//! first has the user's connections. It cuts a large message's region into ranges and hands them to the others, which
//! then own those bytes. So shards meet once a range, and never for a packet that arrives at the right one.

mod assembly;
mod bonding;
mod count;

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use braid_proto::{Arrival, Class, Failure, Stream};

pub(crate) use self::assembly::Assembly;
pub(crate) use self::bonding::{Bonding, DEALT_MIN};
pub(super) use self::count::{default_count, speed};
use super::handover::Handover;
use super::queue::Queue;
use super::sleeper::{self, Sleeper};
use super::{Operation, Submission};
use crate::engine::tuning::shards::PASSED_MAX;
use crate::{Error, Presence};

pub(super) enum Order {
    Post(Submission),
    Range(Arc<Bonding>, Stream, Operation),
    Task(Arc<Bonding>, Task),
    /// One that the NIC gave to another shard's queue.
    Datagram(Box<[u8]>, Arrival),
    /// The last NIC has failed.
    Close(Error),
}

/// What every shard must do for one connection.
#[derive(Clone)]
pub(crate) enum Task {
    /// Connect to the peer of this name.
    Join(String),
    CloseChannel(u32, String),
    SetClass(Class),
    /// Keep to these source ports; with `None`, use all.
    Restrict(Option<Arc<[u16]>>),
    /// UDP does not get through, for this reason.
    Blocked(&'static str),
    /// What the peer's host says of it.
    Note(Presence),
    RestartTimeout,
    End(Failure, Presence),
}

impl Order {
    fn fail(self, error: &Error) {
        if let Self::Post(Submission { operation, .. }) | Self::Range(_, _, operation) = self {
            operation.finish(Err(error.clone()));
        }
    }
}

/// Aligned so that two shards share no cache line.
#[repr(align(128))]
struct Mailbox {
    orders: Queue<Order>,
    handover: Handover<mio::Waker>,
    /// Bytes of large sends that it has been dealt and that are not over.
    load: AtomicU64,
}

struct Common {
    mailboxes: Vec<Mailbox>,
    /// Why one has stopped, which stops all.
    fatal: OnceLock<Error>,
}

/// One shard's way to its own orders, and to the others.
#[derive(Clone)]
pub(crate) struct Shard {
    common: Arc<Common>,
    pub index: usize,
}

impl Shard {
    /// Each with its threads' sleepers, by role.
    pub(super) fn all(count: usize) -> io::Result<Vec<(Self, [Sleeper; 2])>> {
        let (mut mailboxes, mut sleepers) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let ((lead, wakes_lead), (background, wakes_background)) = (sleeper::pair()?, sleeper::pair()?);
            let handover = Handover::new([wakes_lead, wakes_background]);
            mailboxes.push(Mailbox { orders: Queue::new(), handover, load: AtomicU64::new(0) });
            sleepers.push([lead, background]);
        }
        let common = Arc::new(Common { mailboxes, fatal: OnceLock::new() });
        Ok((0..).map(|index| Self { common: common.clone(), index }).zip(sleepers).collect())
    }

    pub fn count(&self) -> usize {
        self.common.mailboxes.len()
    }

    fn own(&self) -> &Mailbox {
        &self.common.mailboxes[self.index]
    }

    pub(super) fn handover(&self) -> &Handover<mio::Waker> {
        &self.own().handover
    }

    pub fn has_orders(&self) -> bool {
        self.own().orders.len() > 0
    }

    pub(super) fn next_order(&self) -> Option<Order> {
        self.own().orders.pop()
    }

    /// Gives this shard an order, and wakes nobody.
    pub(super) fn queue(&self, order: Order) {
        self.push(self.index, order);
    }

    pub(super) fn send(&self, shard: usize, order: Order) {
        self.push(shard, order);
        self.wake(shard);
    }

    fn push(&self, shard: usize, order: Order) {
        if let Err(order) = self.common.mailboxes[shard].orders.push(order) {
            order.fail(self.fatal().unwrap_or(&Error::Closed));
        }
    }

    fn wake(&self, shard: usize) {
        self.common.mailboxes[shard].handover.announce(None);
    }

    /// Passes a datagram on to `shard`, if there is one such. It does not count as steered, so its sender will come to
    /// prefer paths that reach that shard's own queue.
    #[cold]
    pub fn pass_on(&self, shard: usize, datagram: &[u8], arrival: Arrival) -> bool {
        let Some(mailbox) = self.common.mailboxes.get(shard) else { return false };
        if mailbox.orders.len() < PASSED_MAX {
            self.send(shard, Order::Datagram(datagram.into(), Arrival { steered: false, ..arrival }));
        }
        true
    }

    pub fn fatal(&self) -> Option<&Error> {
        self.common.fatal.get()
    }

    /// Fails this shard's orders, now and later. Returns why the first shard to stop did.
    pub fn stop(&self, error: Error) -> &Error {
        let error = self.common.fatal.get_or_init(|| error);
        self.own().orders.close().into_iter().for_each(|order| order.fail(error));
        error
    }

    pub fn wake_all(&self) {
        for Mailbox { handover, .. } in &self.common.mailboxes {
            handover.announce(None);
            handover.unpark_background();
        }
    }
}
