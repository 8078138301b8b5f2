//! A connection's life with an RDMA carrier: the drivers' notes, moving onto it and off it, and settling its writes.

use std::collections::VecDeque;

use super::writes::{Arrived, Writes};
use super::{Connection, Context};
use crate::ids::MessageId;
use crate::limits::CAUSE_MAX;
use crate::piece::Piece;
use crate::policy::Policy;
use crate::time::earliest;
use crate::tuning::carrier::PATIENCE;
use crate::wire::Control;
use crate::{Carrier, Event, Instant, Target};

#[derive(Debug, Default)]
pub(crate) struct Rdma {
    /// With when it came up.
    pub(super) carrier: Option<(Carrier, Instant)>,
    /// No data goes until the driver knows whether there will be a carrier.
    pub is_awaited: bool,
    pub(super) notes: Notes,
    pub(super) writes: Writes,
}

/// The latest note each way.
#[derive(Debug, Default)]
pub(super) struct Notes {
    pub own: Vec<u8>,
    own_version: u32,
    peer_version: u32,
}

impl Notes {
    pub fn is_outdated(&self, control: Control) -> bool {
        matches!(control, Control::Note { version } if version != self.own_version)
    }
}

impl<P: Policy> Connection<P> {
    pub fn tell(&mut self, note: Vec<u8>) {
        assert!(note.len() <= CAUSE_MAX, "a note must fit a frame");
        (self.rdma.notes.own, self.rdma.notes.own_version) = (note, self.rdma.notes.own_version + 1);
        self.signals.controls.retain(|&control| !self.rdma.notes.is_outdated(control));
        self.queue_control(Control::Note { version: self.rdma.notes.own_version });
    }

    pub(super) fn on_note(&mut self, version: u32, note: &[u8], context: &mut Context) {
        if version > self.rdma.notes.peer_version {
            self.rdma.notes.peer_version = version;
            context.events.push_back(Event::Told { connection: self.id, note: note.into() });
        }
    }

    pub fn set_carrier(&mut self, now: Instant, carrier: Option<Carrier>, context: &Context) {
        self.leave_carrier(context);
        if let Some(carrier) = carrier.filter(|_| self.failure.is_none()) {
            self.lane.move_to_carrier(&carrier);
            self.rdma.carrier = Some((carrier, now));
        }
    }

    pub(super) fn leave_carrier(&mut self, context: &Context) {
        if let Some((carrier, _)) = self.rdma.carrier.take() {
            self.rdma.writes.strand(carrier.generation, &self.lane.paths);
            self.lane.move_to_network(context.paths_per_peer);
            // Its answer shows what the carrier lost.
            self.signals.ping_owed = true;
        }
    }

    pub(super) fn drop_carrier(&mut self, why: &'static str, context: &mut Context) {
        self.leave_carrier(context);
        context.events.push_back(Event::DropCarrier { connection: self.id, why });
    }

    pub(super) fn watch_carrier(&mut self, now: Instant, context: &mut Context) {
        let Some((_, up_since)) = self.rdma.carrier else { return };
        let failing_since = earliest([self.liveness.failing_since(), self.rdma.writes.in_doubt_since()]);
        if failing_since.is_some_and(|since| now - since.max(up_since) >= PATIENCE + self.lane.patience()) {
            self.drop_carrier("packets stopped getting through", context);
        }
    }

    pub fn void_writes_before(&mut self, generation: u16, context: &mut Context) {
        self.rdma.writes.void_before(generation);
        self.settle(context);
    }

    pub(super) fn on_target(&mut self, now: Instant, id: MessageId, target: Target, context: &mut Context) {
        if !self.rdma.writes.knows(id) && self.messages.outbox.is_over(id) {
            self.queue_control(Control::Settled(id));
        } else if let Err(failure) = self.rdma.writes.on_target(id, target) {
            self.on_violation(now, failure, context);
        }
    }

    /// Where to write `piece`, if the carrier can.
    pub(super) fn place_for(&self, piece: Piece) -> Option<(u64, u32)> {
        let (carrier, _) = self.rdma.carrier.filter(|(carrier, _)| carrier.places)?;
        let (id, len) = self.messages.outbox.writable(piece)?;
        let target = self
            .rdma
            .writes
            .target(id)
            .filter(|target| target.generation == carrier.generation && len <= target.capacity)?;
        Some((target.address + piece.offset, target.key))
    }

    /// The peer has acknowledged all of a message.
    pub(super) fn on_arrived(&mut self, arrived: Arrived, events: &mut VecDeque<Event>) {
        if self.rdma.writes.knows(arrived.id) {
            self.rdma.writes.on_arrived(arrived);
        } else {
            events.push_back(Event::Done { op: arrived.op, len: arrived.len });
        }
    }

    pub(super) fn settle(&mut self, context: &mut Context) {
        for Arrived { id, op, len, .. } in self.rdma.writes.take_settled(&self.lane.paths) {
            context.events.push_back(Event::Done { op, len });
            self.signals.controls.push_back(Control::Settled(id));
        }
    }

    /// Ends the writes of one channel, or of all, once the carrier is dropped.
    pub(super) fn abandon_writes(&mut self, channel: Option<u32>, context: &mut Context) {
        context.events.extend(self.rdma.writes.abandon(channel).map(|Arrived { op, len, .. }| Event::Done { op, len }));
    }
}
