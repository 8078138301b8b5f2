//! The one interface to RDMA: a device, and a session with each peer.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_counters::Stats;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rustc_hash::FxHashMap;

use crate::device::{Attached, Device, Found};
use crate::note::Note;
use crate::registry::Registry;
use crate::session::Notice;
use crate::session::{Probe, Session, SessionContext};
use crate::verbs::MemoryRegion;
use crate::verbs::abi::*;
use crate::{Fabric, Modes, PATHS_MAX, Port, RdmaError, RdmaMode, Registration};

/// Send buffers that stay taken for this long belong to a peer that is not answering, and hold up no other.
const STALL: Duration = Duration::from_millis(50);

/// Tidying costs a system call.
const TIDY_INTERVAL: Duration = Duration::from_millis(500);

/// A caller's memory to write for a datagram's head.
pub struct Outgoing<'a> {
    pub keys: &'a Registration,
    pub address: u64,
    pub len: usize,
    /// The address and key at which to write it in the peer's memory.
    pub target: (u64, u32),
}

/// Peers are numbered by the caller. After any call, it empties [`next_notice`](Self::next_notice).
pub struct Rdma {
    sessions: FxHashMap<usize, Session>,
    /// Or why it is gone.
    device: Result<Device, String>,
    registry: Registry<MemoryRegion>,
    notices: VecDeque<(usize, Notice)>,
    /// Stays open if the device goes, since sleepers watch it.
    wakes: Epoll,
    /// No later than any session's.
    deadline: Option<Instant>,
    full_since: Option<Instant>,
    tidied: Instant,
    sign_of_life: PathBuf,
    paths: usize,
    best: RdmaMode,
    /// For sessions that connect from now on.
    pub dscp: u8,
    counters: Stats,
}

impl Rdma {
    /// Offers peers `mode`, or else whatever the device has. The NIC places no bytes unless `may_place`.
    pub fn open(
        port: Port,
        fabric: Fabric,
        mode: Option<RdmaMode>,
        may_place: bool,
        paths: usize,
    ) -> Result<Self, RdmaError> {
        let mut device = Device::open(port, fabric)?;
        let offered = device.modes;
        device.modes =
            offered.iter().filter(|&own| mode.is_none_or(|mode| mode == own) && (may_place || !own.places())).collect();
        let Some(best) = device.modes.iter().next() else {
            let offered = Some(names(offered)).filter(|names| !names.is_empty()).unwrap_or("no mode".into());
            let fix = if may_place { "unset BRAID_RDMA_MODE" } else { "BRAID_ENCRYPT allows only ud" };
            return Err(RdmaError::Mode { device: device.port.device.clone(), offered, fix });
        };
        let watch = || {
            let wakes = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
            device.descriptors().into_iter().try_for_each(|descriptor| wakes.add(descriptor, readable)).map(|()| wakes)
        };
        Ok(Self {
            wakes: watch().map_err(|cause| RdmaError::of("epoll", cause.into()))?,
            sign_of_life: device.port.sign_of_life(),
            tidied: Instant::now(),
            sessions: FxHashMap::default(),
            device: Ok(device),
            registry: Registry::default(),
            notices: VecDeque::new(),
            deadline: None,
            full_since: None,
            paths: paths.clamp(1, PATHS_MAX),
            best,
            dscp: 0,
            counters: Stats::default(),
        })
    }

    /// One line: the port, the GID and the modes.
    pub fn describe(&self) -> String {
        let describe = |Device { port, mtu, modes, .. }: &Device| {
            format!(
                "{} (GID {}, {}; MTU {mtu}), modes {}",
                port.name(),
                port.gid_index,
                port.gid.to_canonical(),
                names(*modes)
            )
        };
        self.device.as_ref().map_or_else(Clone::clone, describe)
    }

    /// Readable, edge-triggered, when a thorough [`receive`](Self::receive) has something to do.
    pub fn descriptor(&self) -> RawFd {
        self.wakes.0.as_raw_fd()
    }

    pub fn counters(&self) -> Stats {
        self.counters
    }

    pub fn next_notice(&mut self) -> Option<(usize, Notice)> {
        self.notices.pop_front()
    }

    fn split(&mut self, now: Instant) -> (&mut FxHashMap<usize, Session>, SessionContext<'_>) {
        let device = self.device.as_mut().map_err(|why| why.as_str());
        (
            &mut self.sessions,
            SessionContext { device, notices: &mut self.notices, paths: self.paths, dscp: self.dscp, now },
        )
    }

    fn with(&mut self, peer: usize, now: Instant, act: impl FnOnce(&mut Session, &mut SessionContext)) {
        let (sessions, mut around) = self.split(now);
        let Some(session) = sessions.get_mut(&peer) else { return };
        act(session, &mut around);
        let deadline = session.deadline();
        self.wake_by(deadline);
    }

    fn wake_by(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline.into_iter().chain(self.deadline).min();
    }

    pub fn add_peer(&mut self, peer: usize, now: Instant) {
        let best = self.best;
        let (sessions, mut around) = self.split(now);
        let session = Session::begin(peer, best, &mut around);
        let deadline = session.deadline();
        sessions.insert(peer, session);
        self.wake_by(deadline);
    }

    /// When this returns, the peer can write to no memory here.
    pub fn remove_peer(&mut self, peer: usize) {
        if let Some(mut session) = self.sessions.remove(&peer) {
            session.tear_down(self.device.as_mut().ok());
        }
    }

    /// Likewise, but new pairs are offered after a rest.
    pub fn restart(&mut self, peer: usize, reason: &str, now: Instant) {
        self.with(peer, now, |session, around| {
            if session.has_pairs() {
                session.give_up(reason.into(), around);
            }
        });
    }

    /// False if this is no peer that was added.
    pub fn on_note(&mut self, peer: usize, note: &[u8], now: Instant) -> bool {
        if let Some(note) = Note::parse(note) {
            self.with(peer, now, |session, around| session.on_note(note, around));
        }
        self.sessions.contains_key(&peer)
    }

    /// The mode and generation of the pairs to `peer`, if there are any, whether or not they are up yet.
    pub fn pairs_to(&self, peer: usize) -> Option<(RdmaMode, u16)> {
        self.sessions.get(&peer).filter(|session| session.has_pairs()).map(|session| (session.mode, session.generation))
    }

    /// Keys to `part` of the host memory `whole`, which stays allocated while `owner` lives.
    pub fn register(
        &mut self,
        owner: &Arc<dyn Send + Sync>,
        whole: Range<u64>,
        part: Range<u64>,
        writable: bool,
    ) -> Result<Registration, RdmaError> {
        let domain = &self.device.as_ref().map_err(|_| RdmaError::NoDevice)?.domain;
        let register = |range: &Range<u64>| {
            self.counters.rdma_registrations += 1;
            domain.register(range.start, (range.end - range.start) as usize, access(writable))
        };
        self.registry.get(owner, whole, part, writable, register).map(Registration)
    }

    /// Keys to a GPU's memory: by its dma-buf and the offset in it, or failing that by address, which needs a peer-memory
    /// driver such as nvidia-peermem.
    pub fn register_device(
        &self,
        address: u64,
        len: usize,
        dmabuf: Option<(BorrowedFd, u64)>,
    ) -> Result<Registration, RdmaError> {
        let domain = &self.device.as_ref().map_err(|_| RdmaError::NoDevice)?.domain;
        let shared =
            dmabuf.and_then(|(buffer, offset)| domain.register_dmabuf(buffer, offset, address, len, access(true)).ok());
        Ok(Registration(Arc::new(shared.map_or_else(|| domain.register(address, len, access(true)), Ok)?)))
    }

    /// Whether a packet can be taken. If buffers stay short, packets are taken and lost.
    #[inline]
    pub fn has_room(&mut self, now: Instant) -> bool {
        if self.device.as_ref().map_or(true, Device::has_room) {
            self.full_since = None;
            return true;
        }
        now.saturating_duration_since(*self.full_since.get_or_insert(now)) >= STALL
    }

    /// Queues the datagram that `write` makes, whose length it returns. If the peer is not up, it is lost.
    ///
    /// The NIC reads `payload` until the peer has a later datagram of the same path, or the session is down.
    #[inline]
    pub fn send(&mut self, peer: usize, path: u8, payload: Option<Outgoing>, write: impl FnOnce(&mut [u8]) -> usize) {
        let (Some(to), Ok(device)) =
            (self.sessions.get(&peer).and_then(|session| session.destination(path)), &mut self.device)
        else {
            return;
        };
        let extra = payload.as_ref().map_or(0, |payload| payload.len);
        let attached = payload.map_or(Attached::Nothing, |Outgoing { keys, address, len, target }| {
            let (from, _keys) = (ibv_sge { addr: address, length: len as u32, lkey: keys.0.lkey }, keys.clone());
            Attached::Write { from, _keys, address: target.0, key: target.1 }
        });
        self.counters.rdma_bytes_sent += (device.stage(to, attached, write) + extra) as u64;
    }

    pub fn flush(&mut self) {
        self.device.iter_mut().for_each(Device::flush);
    }

    /// Whether [`receive`](Self::receive) has something that no descriptor announces.
    pub fn has_backlog(&self) -> bool {
        self.device.as_ref().is_ok_and(Device::has_backlog)
    }

    /// Hands a batch of datagrams to `each`, with the length of the chunk that was written for each head. Returns whether
    /// there was anything to do. Only a `thorough` call makes system calls.
    pub fn receive(&mut self, now: Instant, thorough: bool, mut each: impl FnMut(&[u8], Option<usize>)) -> bool {
        let Ok(device) = &mut self.device else { return false };
        let events: Vec<u32> = if thorough { device.take_events().collect() } else { Vec::new() };
        let (mut probes, mut broken) = (Vec::new(), Vec::new());
        let polled = device.poll(|found| match found {
            Found::Broken(queue, why) => broken.push((queue, why)),
            Found::Datagram(datagram, placed) => match Probe::parse(datagram) {
                Some(probe) => probes.push(probe),
                None => {
                    self.counters.rdma_bytes_received += (datagram.len() + placed.unwrap_or(0)) as u64;
                    self.counters.rdma_bytes_placed += placed.unwrap_or(0) as u64;
                    each(datagram, placed);
                }
            },
        });
        for probe in probes {
            self.with(probe.peer(), now, |session, around| session.on_probe(probe, around));
        }
        broken.into_iter().for_each(|(queue, why)| self.on_broken(queue, &why, now));
        events.iter().for_each(|&event| self.on_event(event, now));
        self.flush();
        match polled {
            Ok(count) => count > 0 || !events.is_empty(),
            Err(error) => {
                self.lose_device(error.to_string(), now);
                true
            }
        }
    }

    fn on_broken(&mut self, queue: u32, why: &str, now: Instant) {
        if self.device.as_ref().is_ok_and(|device| device.datagram_queues.contains(&queue)) {
            return self.lose_device(format!("a datagram failed: {why}"), now);
        }
        if let Some((&peer, _)) = self.sessions.iter().find(|(_, session)| session.relies_on(queue)) {
            self.restart(peer, &format!("a queue pair failed: {why}"), now);
        }
    }

    fn on_event(&mut self, event: u32, now: Instant) {
        match event {
            IBV_EVENT_DEVICE_FATAL => self.lose_device("it was removed or reset".into(), now),
            IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => self.lose_device("one of its queues failed".into(), now),
            IBV_EVENT_PORT_ERR => self.restart_all("the RDMA port went down", now),
            _ => {}
        }
    }

    fn restart_all(&mut self, reason: &str, now: Instant) {
        self.sessions.keys().copied().collect::<Vec<_>>().into_iter().for_each(|peer| self.restart(peer, reason, now));
    }

    /// Closes the device for good, which destroys every pair.
    fn lose_device(&mut self, why: String, now: Instant) {
        let Ok(device) = &self.device else { return };
        let reason = format!("RDMA device {} is out of use: {why}", device.port.device);
        for descriptor in device.descriptors() {
            // Registrations that are in use keep one of them open, and nobody would read it.
            let _ = self.wakes.delete(descriptor);
        }
        (self.device, self.registry) = (Err(reason.clone()), Registry::default());
        self.restart_all(&reason, now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Call this at the deadline, and every few seconds in any case, to unpin freed memory and notice a removal.
    pub fn on_timeout(&mut self, now: Instant) {
        if now.saturating_duration_since(self.tidied) >= TIDY_INTERVAL {
            self.tidied = now;
            self.registry.sweep();
            // A driver that cannot take the device from its users, such as rxe, sends no event and waits for them.
            if !self.sign_of_life.exists() {
                self.lose_device("it was removed".into(), now);
            }
        }
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return;
        }
        let (sessions, mut around) = self.split(now);
        for session in
            sessions.values_mut().filter(|session| session.deadline().is_some_and(|deadline| deadline <= now))
        {
            session.on_timeout(&mut around);
        }
        self.deadline = sessions.values().filter_map(Session::deadline).min();
        self.flush();
    }
}

/// Relaxed ordering doubles the rate across some PCIe roots. A completion still follows the data that it reports.
fn access(writable: bool) -> u32 {
    IBV_ACCESS_RELAXED_ORDERING | if writable { IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE } else { 0 }
}

fn names(modes: Modes) -> String {
    modes.iter().map(|mode| mode.to_string()).collect::<Vec<_>>().join(", ")
}
