//! A lane: the packets between one pair of shards, with their numbers, paths and window.
//!
//! It knows nothing of messages. It reports which pieces were delivered or lost, and the connection acts on that.

mod acks;
mod flight;
mod mtu;

mod recovery;
mod return_delay;
mod rtt;
mod sent;

use std::time::Duration;

pub(crate) use acks::Received;
pub(crate) use recovery::{Outcome, Scratch};
pub(crate) use rtt::Confirmation;
pub(crate) use sent::Contents;

use self::acks::Acks;
use self::flight::Flight;
use self::mtu::Mtu;
use self::return_delay::ReturnDelay;
use self::rtt::Rtt;
use self::sent::Sent;
use crate::ids::PacketNumber;
use crate::limits::DATAGRAM_MIN;
use crate::paths::Paths;
use crate::policy::{self, Permit, Policy};
use crate::time::earliest;
use crate::tuning::lane::{
    ACKS_PER_PING, LOCAL_CHUNKS_PER_WINDOW, LONG_RTT, LOSS_MEMORY, QUICK_RTT, RELIABLE_PATIENCE, VERY_LONG_RTT,
    VERY_LONG_SAMPLES,
};
use crate::wire::Control;
use crate::{Carrier, Class, Instant, PathId};

#[derive(Debug)]
pub(crate) struct Lane<P> {
    pub acks: Acks,
    pub paths: Paths,
    pub policy: P,
    pub class: Class,
    pub scheduled: bool,
    flight: Flight,
    rtt: Rtt,
    return_delay: ReturnDelay,
    mtu: Mtu,
    is_local: bool,
    /// What to go back to after a carrier: the handshake's largest datagram, and whether paths should reach AF_XDP.
    network: (usize, bool),
    /// Likewise, the NICs that have paths for bulk.
    bulk_nics: usize,
    /// Payload bytes since the lane began.
    pub sent: u64,
    pub lost: u64,
    /// These two are the host's, as of the lane's last turn to send.
    pub send_cost: f64,
    pub crowded: bool,
    marked: u32,
    senders: u16,
    peer_buffer: u64,
    bare_acks: u32,
    /// The last packet that elicits an acknowledgement, or the last news of one, whichever is later.
    last_activity: Instant,
    probes_unanswered: u32,
    /// When the newest packet that is known to have arrived was sent.
    newest_delivered: Instant,
    last_loss: Option<Instant>,
    /// Packets given up for lost in the present run of losses, less those that were only late.
    missing: u32,
    /// Data has been lost, and none delivered since.
    data_is_failing: bool,
    /// Falls when a path reorders its own packets, as one does over a fabric that sprays by itself.
    order_trust: i8,
}

/// A packet with nothing in it but padding, which tests a path or a size.
pub(crate) struct Probe {
    pub path: PathId,
    pub datagram: u16,
    pub contents: Contents,
}

impl<P: Policy> Lane<P> {
    pub fn new(policy: P, paths: Paths, first_packet: u64) -> Self {
        Self {
            acks: Acks::default(),
            network: (DATAGRAM_MIN, paths.prefers_steered),
            bulk_nics: 0,
            paths,
            policy,
            class: Class::default(),
            scheduled: false,
            flight: Flight::new(first_packet),
            rtt: Rtt::default(),
            return_delay: ReturnDelay::default(),
            mtu: Mtu::new(DATAGRAM_MIN),
            is_local: false,
            sent: 0,
            lost: 0,
            send_cost: 0.0,
            crowded: false,
            marked: 0,
            senders: 1,
            peer_buffer: 0,
            bare_acks: 0,
            last_activity: Instant::default(),
            probes_unanswered: 0,
            newest_delivered: Instant::default(),
            last_loss: None,
            missing: 0,
            data_is_failing: false,
            order_trust: recovery::ORDER_TRUST_MAX,
        }
    }

    /// Takes the limits that the handshake revealed.
    pub fn open(&mut self, max_datagram: usize, peer_buffer: u64, bulk_nics: usize) {
        (self.network.0, self.bulk_nics) = (max_datagram, bulk_nics);
        if !self.is_local {
            self.paths.keep_for_bulk(bulk_nics);
            (self.mtu, self.peer_buffer) = (Mtu::new(max_datagram), peer_buffer);
        }
    }

    /// The lane is a ring in shared memory, which has one path, a known size of datagram and no congestion.
    pub fn make_local(&mut self, datagram: usize, window: u64) {
        (self.is_local, self.mtu, self.peer_buffer) = (true, Mtu::known(datagram), window);
        self.paths.limit(1);
    }

    pub fn move_to_carrier(&mut self, carrier: &Carrier) {
        self.mtu = Mtu::known(carrier.datagram);
        self.paths.replace(carrier.paths, false);
        self.rtt.patience = if carrier.reliable { RELIABLE_PATIENCE } else { Duration::ZERO };
    }

    pub fn move_to_network(&mut self, paths: usize) {
        self.mtu = Mtu::new(self.network.0);
        self.paths.replace(paths, self.network.1);
        self.paths.keep_for_bulk(self.bulk_nics);
        (self.rtt.patience, self.probes_unanswered) = (Duration::ZERO, 0);
    }

    /// How long the lane may take to get an answer through, with several tries.
    pub fn patience(&self) -> Duration {
        8 * self.rtt.smoothed() + 2 * self.rtt.patience
    }

    /// Whether the next chunk may go, and how large it may be.
    pub fn permit(&mut self, now: Instant, backlog: u64) -> Permit {
        if !self.is_local {
            let view = self.view(now, backlog);
            self.policy.chunk_size(&view)
        } else if self.flight.weight < self.peer_buffer {
            Permit::Send(self.peer_buffer / LOCAL_CHUNKS_PER_WINDOW)
        } else {
            Permit::Blocked
        }
    }

    fn view(&self, now: Instant, backlog: u64) -> policy::Lane {
        policy::Lane {
            now,
            in_flight: self.flight.weight,
            sent: self.sent,
            backlog,
            packet: self.mtu.payload(),
            smoothed_rtt: self.rtt.smoothed(),
            min_rtt: self.rtt.min().unwrap_or_default(),
            senders: self.senders,
            peer_buffer: self.peer_buffer,
            send_cost: self.send_cost,
            class: self.class,
            scheduled: self.scheduled,
            crowded: self.crowded,
            // Lower classes queue so little that any queue they meet is several round trips long.
            uneven: self.paths.are_uneven() && matches!(self.class, Class::Normal | Class::High),
        }
    }

    pub fn is_local(&self) -> bool {
        self.is_local
    }

    pub fn datagram(&self) -> usize {
        self.mtu.datagram().into()
    }

    pub fn payload(&self) -> u64 {
        self.mtu.payload()
    }

    pub fn in_flight(&self) -> u64 {
        self.flight.payload
    }

    pub fn min_rtt(&self) -> Duration {
        self.rtt.min().unwrap_or(Duration::MAX).min(self.rtt.smoothed())
    }

    pub fn is_long(&self) -> bool {
        self.rtt.min().is_some_and(|min| min >= LONG_RTT)
    }

    /// Whether the route is so long, beyond doubt, that a round trip saved is worth the receiver's memory.
    pub fn is_very_long(&self) -> bool {
        self.rtt.min().is_some_and(|min| min >= VERY_LONG_RTT) && self.rtt.samples >= VERY_LONG_SAMPLES
    }

    /// Whether a chunk is through so soon that signals may as well wait for its end.
    pub fn is_quick(&self) -> bool {
        self.rtt.smoothed() <= QUICK_RTT
    }

    /// The smoothed round trip and the least, once there has been a sample.
    pub fn measured_rtts(&self) -> Option<(Duration, Duration)> {
        self.rtt.min().map(|min| (self.rtt.smoothed(), min))
    }

    pub fn next_number(&self) -> PacketNumber {
        self.flight.next_number()
    }

    pub fn awaits_ack(&self) -> bool {
        self.flight.eliciting > 0
    }

    pub fn is_silent(&self) -> bool {
        self.probes_unanswered > 1
    }

    pub fn sees_loss(&self, now: Instant) -> bool {
        self.missing > 0 && !self.is_local && self.rtt.patience.is_zero() && self.has_lost_lately(now)
    }

    fn has_lost_lately(&self, now: Instant) -> bool {
        self.last_loss.is_some_and(|at| now - at < LOSS_MEMORY)
    }

    pub fn probe_timeout(&self) -> Duration {
        self.rtt.probe_timeout(self.probes_unanswered)
    }

    /// Whether the next bare acknowledgement should ask for one in return.
    pub fn ack_wants_ping(&self) -> bool {
        self.bare_acks + 1 >= ACKS_PER_PING
    }

    pub fn next_probe(&mut self, now: Instant) -> Option<Probe> {
        if let Some(datagram) = self.mtu.next_probe(now, self.flight.payload > 0) {
            return Some(Probe { path: self.paths.random(), datagram, contents: Contents::MtuProbe });
        }
        let (path, datagram) = self.paths.next_probe(now, || self.rtt.probe_timeout(0))?;
        Some(Probe { path, datagram: datagram.min(self.mtu.datagram()), contents: Contents::Signal })
    }

    /// Notes a control in the packet being written, to be reported if that is lost.
    pub fn carry(&mut self, control: Control) {
        self.flight.carry(control);
    }

    /// `count` packets have gone, each with an equal share of the contents.
    #[inline]
    pub fn on_sent(&mut self, now: Instant, path: PathId, datagram: usize, count: u32, contents: Contents) {
        let sent = Sent { number: self.next_number(), count, at: now, path, datagram: datagram as u16, contents };
        self.flight.push(sent);
        self.sent += sent.payload();
        if let Contents::Ack = contents {
            self.bare_acks += 1;
        } else {
            (self.bare_acks, self.last_activity) = (0, now);
        }
        if let Contents::Data(_) = contents {
            self.paths.on_data_packets(count);
            self.paths.on_data_sent(path, sent.end(), sent.payload());
            self.acks.on_data_sent(now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.acks.deadline(), self.loss_deadline(), self.probe_deadline()])
    }

    fn loss_deadline(&self) -> Option<Instant> {
        self.flight.oldest_trailing().map(|sent| sent + self.rtt.reordering())
    }

    fn probe_deadline(&self) -> Option<Instant> {
        self.awaits_ack().then(|| self.last_activity + self.probe_timeout())
    }
}
