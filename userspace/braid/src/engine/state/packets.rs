//! Packets between the protocol and whichever link has them.

use std::time::Duration;

use braid_proto::{Arrival, Placement, Transmit, wire};

use super::State;
use crate::engine::presence::KNOCK;
use crate::engine::tuning::engine::POLLING_GAP;

impl State {
    /// Call it once packets have been read. If the thread was preempted since it read the clock, they are newer than that.
    pub(in crate::engine) fn notice_pause(&mut self) {
        let now = self.clock.to_protocol(std::time::Instant::now());
        if now - self.now >= POLLING_GAP {
            self.transport.on_polling_gap(now, Duration::ZERO);
            self.now = now;
        }
    }

    /// Verify first, then place: nothing of a bad datagram reaches the protocol or a region. Returns whether the protocol
    /// took it.
    pub(in crate::engine) fn on_datagram(&mut self, datagram: &[u8], arrival: Arrival) -> bool {
        let (mut opened, transport) = (std::mem::take(&mut self.opened), &self.transport);
        let key_of = |id, epoch| transport.packet_key(id, false, epoch);
        let encrypted = |token| transport.connection_of(token).filter(|&id| transport.encrypts(id));
        let packet = if transport.encrypts_any() {
            self.seal.open(datagram, &mut opened, encrypted, key_of)
        } else {
            wire::verify(datagram)
        };
        let is_taken = match packet {
            Some(packet) => self.on_packet(packet, packet.len(), arrival),
            None => {
                self.stats.packets_corrupt += u64::from(datagram != KNOCK);
                false
            }
        };
        self.opened = opened;
        is_taken
    }

    /// Likewise, for a packet that needs no check.
    pub(in crate::engine) fn on_packet(&mut self, head: &[u8], len: usize, arrival: Arrival) -> bool {
        if let Some(Placement { op, offset, packet }) = self.transport.receive_expected(self.now, head, len, arrival) {
            self.memory.place(op, offset, &head[packet]);
        } else if self.transport.receive(self.now, head, len, arrival).is_ok() {
            self.apply_events(head);
        } else {
            return false;
        }
        true
    }

    /// It must be sent before the next is made.
    #[inline]
    pub(in crate::engine) fn next_packet(&mut self) -> Option<Transmit> {
        self.transport.poll_transmit(self.now, &mut self.head)
    }

    #[inline]
    pub(in crate::engine) fn head(&self, packet: &Transmit) -> &[u8] {
        &self.head[..packet.head]
    }

    /// The payload where it lies, unless it must be encrypted or is on a device.
    #[inline]
    pub(in crate::engine) fn plain_payload(&self, packet: &Transmit) -> Option<&[u8]> {
        packet
            .payload
            .as_ref()
            .filter(|_| !self.transport.encrypts(packet.connection))
            .and_then(|payload| self.memory.on_host(payload))
    }

    /// Writes the packet with no trailer, and returns its length.
    #[inline]
    pub(in crate::engine) fn write(&self, packet: &Transmit, slot: &mut [u8]) -> usize {
        let (head, body) = slot[..packet.body_len()].split_at_mut(packet.head);
        head.copy_from_slice(self.head(packet));
        packet.payload.iter().for_each(|payload| self.memory.read(payload, body));
        packet.body_len()
    }

    /// Writes it with its checksum, or encrypted.
    #[inline]
    pub(in crate::engine) fn write_sealed(&mut self, packet: &Transmit, slot: &mut [u8]) -> usize {
        if let Some(payload) = self.plain_payload(packet) {
            slot[..packet.head].copy_from_slice(self.head(packet));
            return wire::seal_with(slot, packet.head, payload);
        }
        let (len, id) = (self.write(packet, slot), packet.connection);
        if !self.transport.encrypts(id) {
            return wire::seal(slot, len);
        }
        self.seal.close(slot, len, id, |epoch| self.transport.packet_key(id, true, epoch))
    }
}
