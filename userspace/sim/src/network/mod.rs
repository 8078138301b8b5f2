//! Switches and links: everything between two NICs. It moves packets and never reads them.

mod calendar;
mod fault;
mod port;
#[cfg(test)]
mod tests;
mod topology;

use braid_proto::wire::TRAILER;
use braid_proto::{PathId, Payload};

use self::calendar::Calendar;
pub(crate) use self::fault::{Effect, Fault, Place};
pub(crate) use self::port::LinkSpec;
use self::port::{Condition, Port};
use self::topology::PortId;
pub(crate) use self::topology::{HostId, Node, Topology};
use crate::units::{Rate, Time};

/// Without the preamble and the frame check, as Linux's shapers count.
pub(crate) const ETHERNET_HEADER: u64 = 14;
pub(crate) const IP_AND_UDP_HEADERS: u64 = 28;

/// A strict priority: higher goes first.
pub(crate) type Priority = u8;

#[derive(Clone, Debug)]
pub(crate) struct NetworkSpec {
    pub topology: Topology,
    pub host_links: LinkSpec,
    pub spine_links: LinkSpec,
    pub core_links: LinkSpec,
    /// The rate at which a host sends; `host_links` has the rate at which its leaf does.
    pub nic_rate: Rate,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub from: HostId,
    pub to: HostId,
    /// Stands for the UDP source port.
    pub path: PathId,
    pub priority: Priority,
    pub ecn_capable: bool,
    pub marked: bool,
    pub head: Vec<u8>,
    /// Names the bytes that would follow the head.
    pub payload: Option<Payload>,
}

impl Packet {
    /// The length that the protocol sees.
    pub fn body(&self) -> usize {
        self.head.len() + self.payload.as_ref().map_or(0, |payload| payload.len)
    }

    /// The length on the wire.
    pub fn frame(&self) -> u64 {
        (self.body() + TRAILER) as u64 + IP_AND_UDP_HEADERS + ETHERNET_HEADER
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub queue_drops: u64,
    pub fault_drops: u64,
    pub marks: u64,
    pub deepest_queue: u64,
}

/// What needs a host's attention.
pub(crate) enum ForHost {
    Packet(Box<Packet>),
    NicFree(HostId),
    Timer(HostId),
}

enum NetworkEvent {
    Host(ForHost),
    Crossed(PortId, Box<Packet>),
    PortFree(PortId),
    FaultBegins(usize),
    FaultEnds(usize),
}

pub(crate) struct Network {
    pub counters: Counters,
    topology: Topology,
    ports: Vec<Port>,
    faults: Vec<Fault>,
    /// The faults in force, each with its start.
    active: Vec<(usize, Time)>,
    calendar: Calendar<NetworkEvent>,
    under_way: usize,
    hash_seed: u64,
    rng: fastrand::Rng,
}

impl Network {
    pub fn new(spec: &NetworkSpec, mut rng: fastrand::Rng) -> Self {
        let port = |id| {
            let (from, to) = spec.topology.ends(id);
            let link = match (from, to) {
                (Node::Host(_), _) => LinkSpec { rate: spec.nic_rate, burst: 0, ..spec.host_links },
                (_, Node::Host(_)) => spec.host_links,
                (Node::Core(_), _) | (_, Node::Core(_)) => spec.core_links,
                _ => spec.spine_links,
            };
            Port::new(to, link)
        };
        let from_the_outset = spec.faults.iter().enumerate().filter(|(_, fault)| fault.from.is_none());
        let mut network = Self {
            counters: Counters::default(),
            topology: spec.topology,
            ports: (0..2 * spec.topology.links()).map(port).collect(),
            faults: spec.faults.clone(),
            active: from_the_outset.map(|(index, _)| (index, Time::ZERO)).collect(),
            calendar: Calendar::new(),
            under_way: 0,
            hash_seed: rng.u64(..),
            rng,
        };
        network.apply_faults();
        network
    }

    /// Makes this the moment from which the faults' times count.
    pub fn start_fault_clock(&mut self) {
        let now = self.now();
        for (index, fault) in self.faults.iter().enumerate() {
            if let Some(from) = fault.from {
                self.calendar.schedule(now + from, NetworkEvent::FaultBegins(index));
            }
            self.calendar.schedule(now + fault.until, NetworkEvent::FaultEnds(index));
        }
    }

    fn apply_faults(&mut self) {
        for (id, port) in self.ports.iter_mut().enumerate() {
            let (from, to) = self.topology.ends(id);
            port.condition = Condition::healthy(&port.spec);
            for &(index, since) in self.active.iter().filter(|&&(index, _)| self.faults[index].covers(from, to)) {
                self.faults[index].effect.worsen(&mut port.condition, since);
            }
        }
    }

    pub fn now(&self) -> Time {
        self.calendar.now
    }

    pub fn is_empty(&self) -> bool {
        self.under_way == 0
    }

    pub fn remind(&mut self, at: Time, what: ForHost) {
        self.calendar.schedule(at, NetworkEvent::Host(what));
    }

    /// Takes a packet from its host, and returns when that host's NIC is free again.
    pub fn send(&mut self, packet: Box<Packet>) -> Time {
        let nic = self.topology.route(Node::Host(packet.from), packet.to, 0);
        let free_at = self.now() + self.ports[nic].condition.rate.time_for(packet.frame());
        self.under_way += 1;
        self.offer(nic, packet);
        free_at
    }

    /// Runs until a host has something to do, or the clock reaches `until`.
    pub fn advance(&mut self, until: Time) -> Option<ForHost> {
        loop {
            match self.calendar.advance(until)? {
                NetworkEvent::Host(what) => return Some(what),
                NetworkEvent::Crossed(port, packet) => match self.ports[port].to {
                    Node::Host(_) => {
                        self.under_way -= 1;
                        return Some(ForHost::Packet(packet));
                    }
                    switch => self.offer(self.topology.route(switch, packet.to, self.hash(switch, &packet)), packet),
                },
                NetworkEvent::PortFree(id) => {
                    if let Some(packet) = self.ports[id].pop() {
                        self.transmit(id, packet);
                    }
                    if self.ports[id].backlog > 0 {
                        self.calendar.schedule(self.ports[id].free_at, NetworkEvent::PortFree(id));
                    }
                }
                NetworkEvent::FaultBegins(index) => {
                    self.active.push((index, self.now()));
                    self.apply_faults();
                }
                NetworkEvent::FaultEnds(index) => {
                    self.active.retain(|&(other, _)| other != index);
                    self.apply_faults();
                }
            }
        }
    }

    /// Each switch hashes in its own way, or one tier's choice would decide the next one's.
    fn hash(&self, switch: Node, packet: &Packet) -> u64 {
        let switch = match switch {
            Node::Leaf(leaf) => 2 * leaf,
            Node::Spine(spine) => 2 * spine + 1,
            Node::Host(_) | Node::Core(_) => return 0,
        };
        let flow = (packet.from as u64) << 24 | (packet.to as u64) << 8 | u64::from(packet.path.0);
        let mix = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mix(mix(mix(self.hash_seed ^ ((switch as u64) << 40 | flow))))
    }

    fn offer(&mut self, id: PortId, mut packet: Box<Packet>) {
        let (now, port) = (self.calendar.now, &mut self.ports[id]);
        if !port.admits(now, packet.frame()) {
            self.counters.fault_drops += 1;
            return self.discard(id, &packet, "MTU or policer");
        }
        if port.backlog == 0 && port.free_at <= now {
            return self.transmit(id, packet);
        }
        let ahead = port.queued(packet.priority);
        if ahead + packet.frame() > port.spec.queue {
            self.counters.queue_drops += 1;
            return self.discard(id, &packet, "full queue");
        }
        if packet.ecn_capable && !packet.marked && port.spec.ecn.is_some_and(|threshold| ahead >= threshold) {
            packet.marked = true;
            self.counters.marks += 1;
        }
        if port.backlog == 0 {
            self.calendar.schedule(port.free_at, NetworkEvent::PortFree(id));
        }
        port.push(packet);
        self.counters.deepest_queue = self.counters.deepest_queue.max(port.backlog);
    }

    fn transmit(&mut self, id: PortId, packet: Box<Packet>) {
        let (now, port) = (self.calendar.now, &mut self.ports[id]);
        port.occupy(now, packet.frame());
        let (condition, mut arrival) = (port.condition, port.free_at + port.spec.delay);
        if let spread @ 1.. = port.spec.spread.0 {
            let flow = self.hash(Node::Spine(self.topology.spines() + id), &packet);
            arrival = arrival + Time((flow >> 16) % spread);
        }
        if condition.is_down(now) || self.happens(condition.loss) {
            self.counters.fault_drops += 1;
            return self.discard(id, &packet, "lossy or dead link");
        }
        if self.happens(condition.duplication) {
            self.under_way += 1;
            self.calendar.schedule(arrival, NetworkEvent::Crossed(id, packet.clone()));
        }
        if let Some((share, hold)) = condition.reordering
            && self.happens(share)
        {
            arrival = arrival + Time(self.rng.u64(..=hold.0));
        }
        self.calendar.schedule(arrival, NetworkEvent::Crossed(id, packet));
    }

    fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    fn discard(&mut self, id: PortId, packet: &Packet, cause: &str) {
        self.under_way -= 1;
        let Packet { from, to, path, payload, .. } = packet;
        tracing::trace!(
            "{:?} {from}>{to} dropped at {:?} ({cause}): {path:?} {payload:?}",
            self.now(),
            self.topology.ends(id)
        );
    }
}
