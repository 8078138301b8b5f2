//! RDMA, as the engine uses it: whether to, which memory to lend the NIC, and what its notices mean to the protocol.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Instant;

use braid_config::ConfigExt;
use braid_link::LinkChoice;
use braid_proto::{Arrival, Carrier, ConnectionId, PeerReport, Transmit};
use braid_rdma::{Notice, Outgoing, Rdma, RdmaError, RdmaMode, Registration};

use super::{DatagramLink, LinkEvent, PlacementLink};
use crate::engine::DeviceMemory;
use crate::engine::lease::{Lease, Leased};
use crate::engine::state::State;
use crate::engine::tuning::rdma::STAGING_MAX;
use crate::engine::{Action, Operation};
use crate::{Config, LinkKind, PeerStats, Region, Result, Stats};

#[derive(Default)]
struct PeerLink {
    /// It is being set up for the first time.
    is_first_try: bool,
    mode: Option<RdmaMode>,
    /// What was last logged, which a retry need not repeat.
    trouble: String,
}

#[derive(Default)]
pub(super) struct Offload {
    /// Without a device, this link only refuses peers' offers.
    rdma: Option<Box<Rdma>>,
    /// What to tell a peer that offers RDMA and cannot have it.
    refusal: String,
    is_required: bool,
    encrypts: bool,
    peer_links: HashMap<ConnectionId, PeerLink>,
    idle_staging: Vec<Region>,
    staging_bytes: usize,
    has_warned: bool,
}

impl Offload {
    /// Opens a device if one is wanted and can be had, and logs what came of it.
    pub fn open(config: &Config, ip: IpAddr) -> Result<Self> {
        let is_required = config.link == LinkChoice::Rdma;
        let without = |refusal: String| Ok(Self { refusal, ..Self::default() });
        if !is_required && config.link != LinkChoice::Auto {
            return without(format!("its link is {}", config.link));
        }
        match config.open_rdma(Some(ip)) {
            Ok(rdma) => {
                tracing::info!(
                    "link rdma: {}, {}",
                    rdma.describe(),
                    if is_required { "as asked" } else { "since it is there" }
                );
                let refusal = "it uses shared memory for this peer".into();
                Ok(Self {
                    rdma: Some(Box::new(rdma)),
                    refusal,
                    is_required,
                    encrypts: config.encrypt,
                    ..Self::default()
                })
            }
            Err(error) if is_required => Err(error.into()),
            Err(RdmaError::NoDevice) if config.rdma_device.is_none() => without("it has no RDMA device".into()),
            Err(error) => {
                tracing::warn!("RDMA is not used: {error}");
                without(error.to_string())
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.rdma.is_some()
    }

    /// The mode in which the connection's packets go by RDMA, if they do.
    fn mode(&self, id: ConnectionId) -> Option<RdmaMode> {
        self.peer_links.get(&id)?.mode
    }

    fn on_link_event(&mut self, state: &mut State, event: &LinkEvent) {
        let now = Instant::now();
        match (event, &mut self.rdma) {
            (&LinkEvent::Opened(id), Some(rdma)) => {
                // A queue pair takes its mark when it is connected, so a new one reaches only later peers.
                rdma.dscp = state.dscp_of(state.transport.class());
                rdma.add_peer(id.index(), now);
                self.peer_links.insert(id, PeerLink { is_first_try: true, ..PeerLink::default() });
                state.transport.await_carrier(id, self.is_required);
            }
            (&LinkEvent::Ended(id), Some(rdma)) => {
                rdma.remove_peer(id.index());
                self.peer_links.remove(&id);
            }
            (&LinkEvent::DropCarrier(id, why), Some(rdma)) => {
                rdma.restart(id.index(), why, now);
                self.peer_links.entry(id).and_modify(|peer_link| peer_link.is_first_try = false);
            }
            (LinkEvent::Told(id, note), rdma) => {
                let is_taken = rdma.as_mut().is_some_and(|rdma| rdma.on_note(id.index(), note, now));
                let refusal = braid_rdma::refusal(note, &self.refusal).filter(|_| !is_taken);
                refusal.into_iter().for_each(|refusal| state.transport.tell(*id, refusal));
            }
            _ => {}
        }
    }

    fn follow_notices(&mut self, state: &mut State) {
        while self.follow_notice(state) {}
    }

    /// False if there was none.
    fn follow_notice(&mut self, State { transport, peers, now, .. }: &mut State) -> bool {
        let now = *now;
        let Some((peer, notice)) = self.rdma.as_mut().and_then(|rdma| rdma.next_notice()) else { return false };
        let id = ConnectionId(peer as u32);
        let Some(peer_link) = self.peer_links.get_mut(&id) else { return true };
        let name = || format!("{} ({})", peers.name_of(id), peers.address(id).socket_addr());
        match notice {
            Notice::Say(note) => transport.tell(id, note),
            Notice::Void(generation) => transport.void_writes_before(id, generation),
            Notice::Down => {
                peer_link.mode = None;
                transport.set_carrier(now, id, None);
            }
            Notice::Up { generation, mode, paths, datagram } => {
                if peer_link.trouble.is_empty() {
                    tracing::debug!("{} is reached by RDMA, in mode {mode} on {paths} paths", name());
                } else {
                    tracing::info!("{} is reached by RDMA again, in mode {mode} on {paths} paths", name());
                }
                *peer_link = PeerLink { mode: Some(mode), ..PeerLink::default() };
                let datagram = datagram - if self.encrypts { braid_proto::wire::SEAL_GROWTH } else { 0 };
                let (places, reliable) = (mode.places(), mode == RdmaMode::Rc);
                transport.set_carrier(now, id, Some(Carrier { generation, paths, datagram, places, reliable }));
                transport.await_carrier(id, false);
            }
            Notice::Failed(why) if self.is_required && peer_link.is_first_try => transport.refuse(now, id, &why),
            Notice::Failed(why) | Notice::Declined(why) => {
                if peer_link.trouble != why {
                    tracing::warn!("{} is reached without RDMA for now: {why}", name());
                }
                (peer_link.trouble, peer_link.is_first_try) = (why, false);
                transport.await_carrier(id, false);
            }
        }
        true
    }

    /// The payload where the NIC can read it, if it is to be written.
    fn leased<'a>(state: &'a State, packet: &Transmit) -> Option<Outgoing<'a>> {
        let payload = packet.payload.as_ref()?;
        let Lease { keys, address, .. } = state.memory.lease(payload.op)?;
        Some(Outgoing { keys, address: address + payload.offset, len: payload.len, target: packet.write? })
    }

    fn post(&mut self, state: &mut State, packet: &Transmit) {
        let (Some(rdma), peer, path) = (&mut self.rdma, packet.connection.index(), packet.path.0) else { return };
        match Self::leased(state, packet) {
            outgoing @ Some(_) => rdma.send(peer, path, outgoing, |slot| {
                slot[..packet.head].copy_from_slice(state.head(packet));
                packet.head
            }),
            None if self.encrypts => rdma.send(peer, path, None, |slot| state.write_sealed(packet, slot)),
            None => rdma.send(peer, path, None, |slot| state.write(packet, slot)),
        }
    }

    fn register(&mut self, region: &Region, writable: bool) -> Option<Registration> {
        let whole = region.whole()?;
        let registered =
            self.rdma.as_mut()?.register(&whole.owner, whole.addresses.clone(), region.addresses(), writable);
        if let Err(error) = &registered
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("some messages are copied, not placed by the NIC: {error}");
        }
        registered.ok()
    }

    fn take_staging(&mut self, len: usize) -> Option<Region> {
        let size = Some(len.next_power_of_two()).filter(|&size| size <= STAGING_MAX / 4)?;
        if let Some(at) = self.idle_staging.iter().rposition(|idle| idle.len() == size) {
            return Some(self.idle_staging.swap_remove(at));
        }
        while self.staging_bytes + size > STAGING_MAX {
            self.staging_bytes -= self.idle_staging.pop()?.len();
        }
        Region::zeroed(size).ok().inspect(|_| self.staging_bytes += size)
    }

    fn recycle(&mut self, memory: Leased) {
        if let Leased::Staging(staging) = memory {
            self.idle_staging.push(staging);
        }
    }
}

impl DatagramLink for Offload {
    fn descriptors(&self) -> Vec<RawFd> {
        self.rdma.iter().map(|rdma| rdma.descriptor()).collect()
    }

    /// The NIC has checked each packet's own CRC, so braid's is left out.
    fn receive(&mut self, state: &mut State, now: Instant, thorough: bool) -> bool {
        let Some(rdma) = &mut self.rdma else { return false };
        let worked = rdma.receive(now, thorough, |head, placed| {
            _ = match placed {
                _ if self.encrypts => state.on_datagram(head, Arrival::default()),
                Some(len) => state.on_packet(head, head.len() + len, Arrival { placed: true, ..Arrival::default() }),
                None => state.on_packet(head, head.len(), Arrival::default()),
            }
        });
        self.follow_notices(state);
        worked
    }

    fn carries(&self, packet: &Transmit) -> bool {
        packet.carried
    }

    fn send(&mut self, state: &mut State, packet: &Transmit) {
        self.post(state, packet);
    }

    fn flush(&mut self, state: &mut State) {
        self.rdma.iter_mut().for_each(|rdma| rdma.flush());
        self.follow_notices(state);
    }

    fn on_event(&mut self, state: &mut State, event: LinkEvent) -> Option<LinkEvent> {
        self.on_link_event(state, &event);
        self.follow_notices(state);
        Some(event)
    }

    fn count(&self, stats: &mut Stats) {
        *stats += self.rdma.as_ref().map(|rdma| rdma.counters()).unwrap_or_default();
    }

    fn describe(&self, _: &State, id: ConnectionId, _: &PeerReport, peer: &mut PeerStats) {
        if self.mode(id).is_some() {
            braid_observe::stats::set_portless(peer, LinkKind::Rdma);
        }
    }

    fn has_room(&mut self, now: Instant) -> bool {
        self.rdma.as_mut().is_none_or(|rdma| rdma.has_room(now))
    }

    fn may_sleep(&mut self) -> bool {
        self.rdma.as_ref().is_none_or(|rdma| !rdma.has_backlog())
    }

    fn deadline(&self) -> Option<Instant> {
        self.rdma.as_ref()?.deadline()
    }

    fn on_timeout(&mut self, state: &mut State, now: Instant) {
        self.rdma.iter_mut().for_each(|rdma| rdma.on_timeout(now));
        self.follow_notices(state);
    }

    fn placement(&mut self) -> Option<&mut dyn PlacementLink> {
        Some(self)
    }
}

impl PlacementLink for Offload {
    fn place(&mut self, state: &mut State, chunk: &Transmit) {
        self.post(state, chunk);
    }

    fn lease(&mut self, id: ConnectionId, operation: &mut Operation) -> Option<u16> {
        let (mode, generation) = self.rdma.as_ref().filter(|_| !self.encrypts)?.pairs_to(id.index())?;
        // A datagram is copied. One that the NIC gathered from the caller could not be called back when its send fails.
        if !mode.places() {
            return None;
        }
        if operation.lease.is_none() {
            let memory = if let Action::Combine(_) = operation.action {
                Leased::Staging(self.take_staging(operation.len())?)
            } else {
                Leased::Region
            };
            let region = if let Leased::Staging(staging) = &memory { staging } else { &operation.region };
            match self.register(region, !matches!(operation.action, Action::Send)) {
                Some(keys) => {
                    operation.lease = Some(Box::new(Lease { keys, address: region.addresses().start, memory }))
                }
                None => self.recycle(memory),
            }
        }
        operation.lease.as_ref().map(|_| generation)
    }

    fn end_lease(&mut self, lease: &mut Option<Box<Lease>>) {
        lease.take().into_iter().for_each(|lease| self.recycle(lease.memory));
    }

    fn register_device(&self, memory: &dyn DeviceMemory) -> Option<Result<Registration>> {
        let (rdma, addresses) = (self.rdma.as_ref()?, memory.addresses());
        let len = (addresses.end - addresses.start) as usize;
        Some(rdma.register_device(addresses.start, len, memory.dmabuf()).map_err(Into::into))
    }

    fn writes_to(&self, id: ConnectionId) -> bool {
        self.mode(id).is_some_and(|mode| mode.places())
    }
}
