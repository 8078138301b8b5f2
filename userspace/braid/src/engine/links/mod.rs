//! What the engine asks of a link. A new link is a module here, and an entry in [`open`].
//!
//! Every link moves datagrams, whose loss and congestion are braid's to handle. Some also place chunks, which hardware
//! cuts into segments. A link is chosen once for a run of packets, and never for each.

mod nics;
mod open;
mod rdma;
mod shm;
mod tcp;

use std::os::fd::RawFd;
use std::time::Instant;

use braid_proto::{Address, ConnectionId, PeerReport, Transmit};
use braid_rdma::Registration;

pub(super) use self::open::{Host, Links};
use super::state::{LinkEvent, State};
use super::{Lease, Operation};
use crate::engine::DeviceMemory;
use crate::engine::tuning::links::{BATCH_BYTES, BATCH_PACKETS};
use crate::{PeerStats, Result, Stats};

/// What one call of the engine has sent so far.
pub(super) struct Batch {
    pub started: Instant,
    packets: usize,
    pub bytes: usize,
    /// Some were datagrams for the network.
    pub on_network: bool,
}

impl Batch {
    pub fn new(started: Instant) -> Self {
        Self { started, packets: 0, bytes: 0, on_network: false }
    }

    #[inline]
    pub fn add(&mut self, packet: &Transmit) {
        (self.packets, self.bytes) = (self.packets + 1, self.bytes + packet.body_len());
    }

    /// A chunk cut in two would cost two system calls.
    #[inline]
    pub fn goes_on(&self, state: &State) -> bool {
        (self.packets < BATCH_PACKETS && self.bytes < BATCH_BYTES) || state.transport.is_mid_chunk()
    }
}

/// Whether the packet is for a [`PlacementLink`].
#[inline]
pub(super) fn is_chunk(packet: &Transmit) -> bool {
    packet.socket.is_some() || packet.write.is_some()
}

pub(super) trait DatagramLink: Send {
    /// What a sleeper waits on, edge-triggered. A thorough receive that finds nothing has drained them.
    fn descriptors(&self) -> Vec<RawFd>;

    /// Hands a bounded batch to `state`, and returns whether anything happened.
    fn receive(&mut self, state: &mut State, now: Instant, thorough: bool) -> bool;

    /// Whether the packet is this link's, unless it is an earlier one's.
    fn carries(&self, packet: &Transmit) -> bool;

    /// Queues the packet that `state` last made. One that finds no room or no route is lost, as the network might lose it.
    fn send(&mut self, state: &mut State, packet: &Transmit);

    fn flush(&mut self, state: &mut State);

    /// Returns the event, unless no later link should get it.
    fn on_event(&mut self, state: &mut State, event: LinkEvent) -> Option<LinkEvent>;

    fn count(&self, stats: &mut Stats);

    /// Amends what the later links have said of a peer.
    fn describe(&self, state: &State, id: ConnectionId, report: &PeerReport, peer: &mut PeerStats);

    /// Fails if the link is the last resort, and has no way to `peer`.
    fn check_route(&mut self, _peer: &Address) -> Result<()> {
        Ok(())
    }

    fn crosses_network(&self) -> bool {
        true
    }

    fn has_room(&mut self, _now: Instant) -> bool {
        true
    }

    /// Whether a full batch of so many bytes should go on, since more would cost little.
    fn wants_more(&self, _bytes: usize) -> bool {
        false
    }

    /// Whether it must be flushed again soon.
    fn has_unsent(&self) -> bool {
        false
    }

    /// False if it has work that no descriptor will signal.
    fn may_sleep(&mut self) -> bool {
        true
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn on_timeout(&mut self, _state: &mut State, _now: Instant) {}

    fn placement(&mut self) -> Option<&mut dyn PlacementLink> {
        None
    }

    /// Sends `packet` and those that follow it the same way. Returns the first that does not.
    fn send_run(&mut self, state: &mut State, mut packet: Transmit, batch: &mut Batch) -> Option<Transmit> {
        batch.on_network |= self.crosses_network();
        loop {
            self.send(state, &packet);
            batch.add(&packet);
            if !(batch.goes_on(state) || self.wants_more(batch.bytes)) || !self.has_room(batch.started) {
                return None;
            }
            let next = state.next_packet()?;
            if (next.connection, next.carried) != (packet.connection, packet.carried) || is_chunk(&next) {
                return Some(next);
            }
            packet = next;
        }
    }
}

pub(super) trait PlacementLink {
    /// Sends the chunk that `state` last made, from where its payload lies.
    fn place(&mut self, state: &mut State, chunk: &Transmit);

    /// Leases the operation's memory to the NIC if it can use it, and returns the generation for which to expose it.
    fn lease(&mut self, _id: ConnectionId, _operation: &mut Operation) -> Option<u16> {
        None
    }

    /// When this returns, the NIC has let go of the memory. A lease that is not this link's is left where it is.
    fn end_lease(&mut self, _lease: &mut Option<Box<Lease>>) {}

    /// `None` unless it could reach a device's memory.
    fn register_device(&self, _memory: &dyn DeviceMemory) -> Option<Result<Registration>> {
        None
    }

    /// Whether the NIC writes the connection's large messages into their receives.
    fn writes_to(&self, _id: ConnectionId) -> bool {
        false
    }
}
