//! The queue pairs to one peer: offering, connecting and probing them, and giving them up.
//!
//! There is one remedy for every trouble: destroy the pairs and begin the next *generation*. That is also how an end
//! makes sure that no write of the last generation can land any more.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::device::{Attached, Destination, Device};
use crate::note::{Note, PortInfo};
use crate::verbs::{AddressHandle, Route};
use crate::{RdmaError, RdmaMode};

/// Probes are repeated at intervals that double between these, for at most this long.
const PROBE_INTERVAL_MIN: Duration = Duration::from_millis(2);
const PROBE_INTERVAL_MAX: Duration = Duration::from_millis(250);
const PROBE_LIMIT: Duration = Duration::from_secs(4);

/// After the first answer, paths that are still silent get this many more probes.
const LAST_ROUNDS: u32 = 3;

/// The rest after a failure doubles between these, and starts again after a generation that lasted.
const REST_MIN: Duration = Duration::from_millis(10);
const REST_MAX: Duration = Duration::from_secs(60);
const LASTING: Duration = Duration::from_secs(10);

/// A probe begins with a byte that no version of the protocol has; then comes whether it is an answer, its path, and the
/// receiver's cookie.
const PROBE_MARK: u8 = 0;
const PROBE_LEN: usize = 11;

#[derive(Clone, Copy)]
pub(crate) struct Probe {
    is_answer: bool,
    path: u8,
    cookie: u64,
}

impl Probe {
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let &[PROBE_MARK, is_answer, path, ref cookie @ ..] = datagram.first_chunk::<PROBE_LEN>()? else { return None };
        Some(Self { is_answer: is_answer != 0, path, cookie: u64::from_le_bytes(*cookie) })
    }

    /// The receiver's number for the peer that sent it.
    pub fn peer(&self) -> usize {
        self.cookie as u32 as usize
    }

    fn send(self, len: usize, to: &Destination, device: &mut Device) {
        device.stage(to, Attached::Nothing, |buffer| {
            buffer[..len].fill(0);
            buffer[..3].copy_from_slice(&[PROBE_MARK, self.is_answer.into(), self.path]);
            buffer[3..PROBE_LEN].copy_from_slice(&self.cookie.to_le_bytes());
            len
        });
    }
}

enum Stage {
    /// With no pairs, until then or until the peer offers.
    Resting(Option<Instant>),
    /// Waiting for the peer's pairs, and then for them to be connected.
    Offered,
    Probing {
        since: Instant,
        next: Instant,
        interval: Duration,
        answered: u32,
        rounds_left: Option<u32>,
    },
    /// The paths that answered.
    Up {
        since: Instant,
        paths: Vec<u8>,
    },
}

/// What a session works with.
pub(crate) struct SessionContext<'a> {
    /// Or why there is none any more.
    pub device: Result<&'a mut Device, &'a str>,
    pub notices: &'a mut VecDeque<(usize, Notice)>,
    pub paths: usize,
    pub dscp: u8,
    pub now: Instant,
}

pub(crate) struct Session {
    peer: usize,
    pub generation: u16,
    pub mode: RdmaMode,
    stage: Stage,
    rest: Duration,
    own: Option<PortInfo>,
    theirs: Option<PortInfo>,
    /// By path, once connected.
    destinations: Vec<Destination>,
}

fn follows(generation: u16, other: u16) -> bool {
    generation.wrapping_sub(other).cast_signed() > 0
}

impl Session {
    pub fn begin(peer: usize, mode: RdmaMode, around: &mut SessionContext) -> Self {
        let (stage, destinations) = (Stage::Resting(None), Vec::new());
        let mut session =
            Self { peer, generation: 0, mode, stage, rest: REST_MIN, own: None, theirs: None, destinations };
        session.offer(around);
        session
    }

    /// Whether it has pairs, which may be in use or about to be.
    pub fn has_pairs(&self) -> bool {
        self.own.is_some()
    }

    /// Where the protocol's `path` leads, if the session is up.
    #[inline]
    pub fn destination(&self, path: u8) -> Option<&Destination> {
        let Stage::Up { paths, .. } = &self.stage else { return None };
        Some(&self.destinations[usize::from(paths[usize::from(path) % paths.len()])])
    }

    /// Whether the session is up and sends on this pair.
    pub fn relies_on(&self, queue: u32) -> bool {
        let Stage::Up { paths, .. } = &self.stage else { return false };
        paths.iter().any(|&path| self.destinations[usize::from(path)].queue == queue)
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Resting(until) => until,
            Stage::Probing { next, .. } => Some(next),
            Stage::Offered | Stage::Up { .. } => None,
        }
    }

    fn notify(&self, notice: Notice, around: &mut SessionContext) {
        around.notices.push_back((self.peer, notice));
    }

    fn say(&self, port_info: Result<PortInfo, String>, around: &mut SessionContext) {
        self.notify(Notice::Say(Note { generation: self.generation, port_info }.to_bytes()), around);
    }

    /// Destroys the pairs.
    pub fn tear_down(&mut self, device: Option<&mut Device>) {
        if let (Some(port_info), Some(device), true) = (self.own.take(), device, self.mode.places()) {
            device.remove_queues(&port_info.queue_pairs);
        }
        (self.stage, self.theirs, self.destinations) = (Stage::Resting(None), None, Vec::new());
    }

    fn move_to(&mut self, generation: u16, around: &mut SessionContext) {
        if let Stage::Up { since, .. } = self.stage {
            self.notify(Notice::Down, around);
            if around.now - since >= LASTING {
                self.rest = REST_MIN;
            }
        }
        self.tear_down(around.device.as_deref_mut().ok());
        self.generation = generation;
    }

    /// Ends this generation, tells the peer why, and tries again after a rest.
    pub fn give_up(&mut self, reason: String, around: &mut SessionContext) {
        self.move_to(self.generation.wrapping_add(1), around);
        self.stage = Stage::Resting(around.device.is_ok().then(|| around.now + self.rest));
        self.rest = (2 * self.rest).min(REST_MAX);
        self.say(Err(reason.clone()), around);
        self.notify(Notice::Failed(reason), around);
    }

    fn offer(&mut self, around: &mut SessionContext) {
        match self.make_card(around) {
            Ok(port_info) => {
                (self.own, self.stage) = (Some(port_info.clone()), Stage::Offered);
                self.say(Ok(port_info), around);
            }
            Err(reason) => self.give_up(reason, around),
        }
    }

    fn make_card(&self, around: &mut SessionContext) -> Result<PortInfo, String> {
        let device = around.device.as_deref_mut().map_err(|why| why.to_string())?;
        if !device.port.is_active() {
            return Err(format!("RDMA port {} is down or gone", device.port.name()));
        }
        let mut queue_pairs = Vec::new();
        let made = if self.mode.places() {
            (0..around.paths).try_for_each(|_| device.add_queue(self.mode).map(|number| queue_pairs.push(number)))
        } else {
            device.open_datagram_queues().map(|()| queue_pairs = vec![device.datagram_queues[0]; around.paths])
        };
        made.inspect_err(|_| device.remove_queues(&queue_pairs)).map_err(|error| error.to_string())?;
        let Device { modes, mtu, lid, .. } = *device;
        let cookie = u64::from(fastrand::u32(..)) << 32 | self.peer as u64;
        Ok(PortInfo { connected: false, mode: self.mode, modes, mtu, lid, gid: device.port.gid, cookie, queue_pairs })
    }

    pub fn on_note(&mut self, note: Note, around: &mut SessionContext) {
        if follows(self.generation, note.generation) {
            return;
        }
        let is_new = follows(note.generation, self.generation);
        if is_new {
            self.move_to(note.generation, around);
        }
        self.notify(Notice::Void(self.generation), around);
        match note.port_info {
            Ok(port_info) => self.on_card(port_info, is_new, around),
            Err(reason) => {
                // The peer waits to hear that the last generation's pairs are gone here too.
                if is_new {
                    self.say(Err(String::new()), around);
                } else if self.has_pairs() {
                    self.move_to(self.generation, around);
                }
                if !reason.is_empty() {
                    self.notify(Notice::Declined(reason), around);
                }
            }
        }
    }

    fn on_card(&mut self, port_info: PortInfo, is_new: bool, around: &mut SessionContext) {
        let mode =
            around.device.as_ref().map_or(Some(self.mode), |device| device.modes.best_shared_with(port_info.modes));
        let Some(mode) = mode else {
            let reason = "the two ends have no RDMA mode in common; set BRAID_RDMA_MODE alike on both";
            return self.give_up(reason.into(), around);
        };
        if port_info.mode != mode || (self.has_pairs() && self.mode != mode) {
            self.move_to(self.generation.wrapping_add(1), around);
            self.mode = mode;
            return self.offer(around);
        }
        if is_new {
            self.mode = mode;
            self.offer(around);
        }
        if self.has_pairs()
            && self.theirs.is_none()
            && let Err(error) = self.connect(&port_info, around)
        {
            let reason = format!(
                "cannot reach GID {}: {error}; check BRAID_RDMA_GID and the route",
                port_info.gid.to_canonical()
            );
            return self.give_up(reason, around);
        }
        if port_info.connected && matches!(self.stage, Stage::Offered) {
            let (since, interval) = (around.now, PROBE_INTERVAL_MIN);
            self.stage = Stage::Probing { since, next: since, interval, answered: 0, rounds_left: None };
        }
    }

    fn connect(&mut self, theirs: &PortInfo, around: &mut SessionContext) -> Result<(), RdmaError> {
        let (Some(own), Ok(device)) = (&mut self.own, &mut around.device) else { return Ok(()) };
        let first_packets = [own.cookie, theirs.cookie].map(|cookie| (cookie >> 40) as u32);
        for (path, (&queue, &other)) in own.queue_pairs.iter().zip(&theirs.queue_pairs).enumerate() {
            let flow_label = fastrand::u32(1..1 << 20);
            let route = Route {
                from: &device.port,
                gid: theirs.gid,
                lid: theirs.lid,
                flow_label,
                dscp: around.dscp,
                fabric: device.fabric,
            };
            self.destinations.push(if self.mode.places() {
                device.queue_pair(queue).connect(&route, other, own.mtu.min(theirs.mtu), first_packets)?;
                Destination { queue, peer: None }
            } else {
                Destination {
                    queue: device.datagram_queues[path],
                    peer: Some((AddressHandle::new(&device.domain, &route)?, other)),
                }
            });
        }
        own.connected = true;
        let own = own.clone();
        self.theirs = Some(theirs.clone());
        self.say(Ok(own), around);
        Ok(())
    }

    /// The largest datagram, which is one packet on the wire.
    fn datagram(&self) -> usize {
        self.own.iter().chain(&self.theirs).map(|port_info| port_info.mtu.into()).min().unwrap_or(0)
    }

    pub fn on_probe(&mut self, probe: Probe, around: &mut SessionContext) {
        let (Some(own), Some(theirs), Ok(device)) = (&self.own, &self.theirs, &mut around.device) else { return };
        let Some(to) = self.destinations.get(usize::from(probe.path)).filter(|_| probe.cookie == own.cookie) else {
            return;
        };
        if !probe.is_answer {
            return Probe { is_answer: true, cookie: theirs.cookie, ..probe }.send(PROBE_LEN, to, device);
        }
        if let Stage::Probing { answered, rounds_left, .. } = &mut self.stage {
            *answered |= 1 << probe.path;
            rounds_left.get_or_insert(LAST_ROUNDS);
            let answered = *answered;
            if answered.count_ones() as usize == self.destinations.len() {
                self.come_up(answered, around);
            }
        }
    }

    fn come_up(&mut self, answered: u32, around: &mut SessionContext) {
        let paths: Vec<u8> = (0..self.destinations.len() as u8).filter(|path| answered >> path & 1 == 1).collect();
        let (generation, mode, datagram) = (self.generation, self.mode, self.datagram());
        self.notify(Notice::Up { generation, mode, paths: paths.len(), datagram }, around);
        self.stage = Stage::Up { since: around.now, paths };
    }

    pub fn on_timeout(&mut self, around: &mut SessionContext) {
        let datagram = self.datagram();
        match (&mut self.stage, &self.theirs, &mut around.device) {
            (Stage::Resting(_), ..) => {
                self.generation = self.generation.wrapping_add(1);
                self.offer(around);
            }
            (&mut Stage::Probing { rounds_left: Some(0), answered, .. }, ..) => self.come_up(answered, around),
            (Stage::Probing { since, rounds_left: None, .. }, Some(theirs), Ok(device))
                if around.now - *since >= PROBE_LIMIT =>
            {
                let (from, to) = (device.port.gid.to_canonical(), theirs.gid.to_canonical());
                let reason = format!(
                    "no RDMA probe of {datagram} bytes from GID {from} to GID {to} was answered; set BRAID_RDMA_DEVICE and \
                     BRAID_RDMA_GID to addresses that reach each other, allow UDP port 4791, and check the MTU"
                );
                self.give_up(reason, around);
            }
            (Stage::Probing { next, interval, answered, rounds_left, .. }, Some(theirs), Ok(device)) => {
                for (path, to) in self.destinations.iter().enumerate().filter(|(path, _)| *answered >> path & 1 == 0) {
                    Probe { is_answer: false, path: path as u8, cookie: theirs.cookie }.send(datagram, to, device);
                }
                rounds_left.iter_mut().for_each(|rounds| *rounds -= 1);
                (*next, *interval) = (around.now + *interval, (2 * *interval).min(PROBE_INTERVAL_MAX));
            }
            _ => {}
        }
    }
}

/// What the caller must do or know about a peer, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Get this note to the peer. It replaces any earlier one.
    Say(Vec<u8>),
    /// Paths from 0 on now carry datagrams of this size.
    Up { generation: u16, mode: RdmaMode, paths: usize, datagram: usize },
    /// They no longer do, and the NIC has let go of what was being written.
    Down,
    /// The peer has destroyed the pairs of every generation before this, so no write to them can land.
    Void(u16),
    /// This end gave up, for now.
    Failed(String),
    /// The peer did, or has no RDMA.
    Declined(String),
}
