//! Packets between the protocol and whichever link has them.

use std::time::Instant;

use braid_proto::policy::Policy;
use braid_proto::{Arrival, Placement, Transmit, wire};
use braid_rdma::{Outgoing, RdmaMode};

use super::State;
use crate::engine::nics::Nics;
use crate::engine::presence::KNOCK;
use crate::engine::seal::Seal;

impl<P: Policy> State<P> {
    /// Verify first, then place: nothing of a bad datagram reaches the protocol or a region. Returns whether the protocol
    /// took it.
    pub fn on_datagram(&mut self, datagram: &[u8], arrival: Arrival) -> bool {
        let Some(mut seal) = self.seal.take() else { return false };
        let key_of = |id, epoch| self.transport.packet_key(id, false, epoch);
        let is_taken = match seal.open(datagram, |token| self.transport.connection_of(token), key_of) {
            Some(packet) => self.on_packet(packet, packet.len(), arrival),
            None => {
                self.corrupt += u64::from(datagram != KNOCK);
                false
            }
        };
        self.seal = Some(seal);
        is_taken
    }

    fn on_packet(&mut self, head: &[u8], len: usize, arrival: Arrival) -> bool {
        if let Some(Placement { op, offset, packet }) = self.transport.receive_expected(self.now, head, len, arrival) {
            self.memory.place(op, offset, &head[packet]);
        } else if self.transport.receive(self.now, head, len, arrival).is_ok() {
            self.apply_events(head);
        } else {
            return false;
        }
        true
    }

    /// Reads shared memory, TCP and RDMA, which all engines share. Returns whether they had anything.
    pub fn read_shared_links(&mut self, now: Instant, thorough: bool) -> bool {
        self.advance(now);
        self.read_rings(now, thorough) | self.read_sockets(now, thorough) | self.read_rdma(now, thorough)
    }

    fn read_rings(&mut self, now: Instant, thorough: bool) -> bool {
        let Some(mut rings) = self.local.rings.take() else { return false };
        let count = rings.receive(now, thorough, |packet| _ = self.on_packet(packet, packet.len(), Arrival::default()));
        self.local.rings = Some(rings);
        self.local.connect_newcomers(&mut self.transport);
        count > 0
    }

    /// The NIC has checked each packet's own CRC, so braid's is left out.
    fn read_rdma(&mut self, now: Instant, thorough: bool) -> bool {
        let Some(mut rdma) = self.offload.rdma.take() else { return false };
        let encrypts = self.seal.as_ref().is_some_and(|seal| seal.encrypts());
        let worked = rdma.receive(now, thorough, |head, placed| {
            _ = match placed {
                _ if encrypts => self.on_datagram(head, Arrival::default()),
                Some(len) => self.on_packet(head, head.len() + len, Arrival { placed: true, ..Arrival::default() }),
                None => self.on_packet(head, head.len(), Arrival::default()),
            }
        });
        self.offload.rdma = Some(rdma);
        self.apply_events(&[]);
        worked
    }

    /// False if a shared link has something already.
    pub fn ask_shared_links_to_wake(&mut self) -> bool {
        self.local.rings.as_mut().is_none_or(|rings| rings.prepare_to_sleep())
            && self.offload.rdma.as_ref().is_none_or(|rdma| !rdma.has_backlog())
    }

    pub fn flush_shared_links(&mut self) {
        self.local.rings.iter_mut().for_each(|rings| rings.flush());
        self.offload.rdma.iter_mut().for_each(|rdma| rdma.flush());
        self.streams.tcp.iter_mut().for_each(|tcp| tcp.flush());
        self.tend_sockets();
    }

    /// Writes the next packet into its link's own buffer. Returns its length and whether it is a datagram for the network, unless
    /// there is none or no room.
    pub fn send_one(&mut self, now: Instant, nics: &mut Nics) -> Option<(usize, bool)> {
        if !nics.has_room(now) || self.offload.rdma.as_mut().is_some_and(|rdma| !rdma.has_room(now)) {
            return None;
        }
        let transmit = self.transport.poll_transmit(self.now, &mut self.head)?;
        let Transmit { connection, path, ecn, class, bulk, ref payload, .. } = transmit;
        let tos = self.dscp.unwrap_or(class.dscp()) << 2;
        if let Some(socket) = transmit.socket {
            // Signals must not wait for the chunk's system call. A link that has failed says so again at the batch's end.
            if nics.has_unsent() {
                let _ = nics.flush();
            }
            return self.send_chunk(&transmit, socket, tos).map(|()| (transmit.body_len(), false));
        }
        let (head, len, seal) = (&self.head[..transmit.head], transmit.body_len(), self.seal.as_mut()?);
        let write_head = |slot: &mut [u8]| {
            slot[..head.len()].copy_from_slice(head);
            head.len()
        };
        let write_packet = |slot: &mut [u8]| {
            payload.iter().for_each(|payload| self.memory.read(payload, &mut slot[head.len()..len]));
            write_head(slot);
            len
        };
        let encrypts = seal.encrypts();
        let write_sealed = |slot: &mut [u8]| {
            if let Some(bytes) = payload.as_ref().filter(|_| !encrypts).and_then(|it| self.memory.on_host(it)) {
                write_head(slot);
                return wire::seal_with(slot, head.len(), bytes);
            }
            write_packet(slot);
            seal.close(slot, len, connection, |epoch| self.transport.packet_key(connection, true, epoch))
        };

        if self.local.send(connection, len, write_packet) {
            return Some((len, false));
        }
        if !transmit.carried && self.streams.is_tunnelled(connection) {
            self.streams.send_datagram(connection, path, tos, len + Seal::GROWTH + wire::TRAILER, write_sealed);
            return Some((len, true));
        } else if !transmit.carried {
            nics.send(connection, self.transport.rails(connection), path, tos | ecn as u8, bulk, write_sealed);
            return Some((len, true));
        }
        let nic_reads = transmit.write.is_some() || (!encrypts && self.offload.mode(connection) == Some(RdmaMode::Ud));
        let outgoing = payload.as_ref().filter(|payload| nic_reads && payload.len > 0).and_then(|payload| {
            let lease = self.memory.lease(payload.op)?;
            Some(Outgoing {
                keys: &lease.keys,
                address: lease.address + payload.offset,
                len: payload.len,
                target: transmit.write,
            })
        });
        let (rdma, peer) = (self.offload.rdma.as_mut()?, connection.index());
        match outgoing {
            Some(_) => rdma.send(peer, path.0, outgoing, write_head),
            None if encrypts => rdma.send(peer, path.0, None, write_sealed),
            None => rdma.send(peer, path.0, None, write_packet),
        }
        Some((len, true))
    }
}
