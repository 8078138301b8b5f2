//! A few hosts, a virtual clock and a seeded network.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use braid_proto::limits::CUT;
use braid_proto::policy::{Balancing, Builtin, Congestion};
use braid_proto::wire::{self, Outline, TRAILER};
use braid_proto::{
    Arrival, ConnectionId, Discard, Failure, Instant, OpId, PathId, Payload, Settings, SocketId, Stream, Transmit,
    Transport,
};

use crate::host::{Host, Operation};

pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const TIMEOUT: Duration = Duration::from_secs(8);

/// Steps at one moment of the clock, past which the protocol is spinning.
const STEPS_AT_ONCE_MAX: u32 = 100_000;

pub fn tag(tag: u32) -> Stream {
    Stream { channel: 0, tag }
}

/// The chances, for each packet, of each mishap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub corruption: f64,
    /// Of being held up for as long as ten round trips.
    pub reordering: f64,
}

impl Faults {
    pub const ALL: Self = Self { loss: 0.05, duplication: 0.05, corruption: 0.02, reordering: 0.1 };
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: usize,
    pub to: usize,
    pub path: PathId,
    pub payload: Option<Payload>,
    /// The length on the wire.
    pub len: usize,
    /// The datagram; only its head if the network carries no payloads.
    pub bytes: Vec<u8>,
    /// The generation of the carrier that it goes by.
    pub carrier: Option<u16>,
    /// Where the NIC writes its payload: an offset, and as the key, a receive's id.
    pub write: Option<(u64, u32)>,
    /// The socket that it goes by, and how many had been opened before that.
    pub socket: Option<(SocketId, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Op {
    pub host: usize,
    pub id: OpId,
}

struct Socket {
    connection: ConnectionId,
    serial: u64,
    busy_until: Instant,
    is_dead: bool,
}

pub struct Net {
    pub now: Instant,
    pub hosts: Vec<Host>,
    pub faults: Faults,
    pub latency: Duration,
    pub nanos_per_byte: u64,
    /// Links that the paths take in turn, after the host's own: the nanoseconds of a byte, and when each is next free.
    pub spines: Vec<(u64, Instant)>,
    /// Every packet finds its receiver just back from being descheduled.
    pub hosts_pause: bool,
    pub carries_payloads: bool,
    /// Hosts read at multiples of this, and then all that has come.
    pub reads_every: Option<Duration>,
    /// The driver acts on a connection after each of its packets, so that every packet goes the ordinary way.
    pub breaks_trains: bool,
    /// Every packet sent, dropped or not, since a test last cleared this.
    pub log: Vec<Packet>,
    pub rng: fastrand::Rng,
    /// A carrier's path delivers in order, so nothing on it arrives before this.
    pub path_busy_until: BTreeMap<(usize, PathId), Instant>,
    /// Sockets cannot be opened.
    pub blocks_tcp: bool,
    pub sockets_opened: u64,
    /// By sender. A socket keeps its chunks in order, so one that is dropped stops all after it.
    sockets: HashMap<(usize, SocketId), Socket>,
    drops: Box<dyn FnMut(&Packet) -> bool>,
    on_the_way: BTreeMap<(Instant, u64), Packet>,
    serial: u64,
    buffer: Vec<u8>,
}

impl Net {
    pub fn pair() -> Self {
        Self::with(2, |_, _| {})
    }

    pub fn with(hosts: usize, adjust: impl Fn(usize, &mut Settings)) -> Self {
        Self::build(hosts, 1, Congestion::default(), Balancing::default(), adjust)
    }

    pub fn build(
        hosts: usize,
        seed: u64,
        cc: Congestion,
        lb: Balancing,
        adjust: impl Fn(usize, &mut Settings),
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let host = |index: usize| {
            let ip = Ipv4Addr::new(10, 0, 0, index as u8 + 1).into();
            let mut settings = Settings::new(ip, 4000, std::array::from_fn(|_| rng.u8(..)));
            settings.peer_timeout = TIMEOUT;
            adjust(index, &mut settings);
            Host::new(settings.shard.into(), Transport::new(settings, move || Builtin::new(cc, lb)))
        };
        Self {
            now: Instant::from_nanos(1 << 60),
            hosts: (0..hosts).map(host).collect(),
            faults: Faults::default(),
            latency: Duration::from_micros(50),
            nanos_per_byte: 1,
            spines: Vec::new(),
            hosts_pause: false,
            carries_payloads: true,
            reads_every: None,
            breaks_trains: false,
            log: Vec::new(),
            rng,
            path_busy_until: BTreeMap::new(),
            blocks_tcp: false,
            sockets_opened: 0,
            sockets: HashMap::new(),
            drops: Box::new(|_| false),
            on_the_way: BTreeMap::new(),
            serial: 0,
            buffer: vec![0; 1 << 16],
        }
    }

    /// Connects `A` and `B`, and lets the handshake and the search for the MTU end.
    pub fn established(mut self) -> Self {
        self.connect(A, B);
        self.run_for(200 * MS);
        self.log.clear();
        self
    }

    pub fn drop_if(&mut self, drops: impl FnMut(&Packet) -> bool + 'static) {
        self.drops = Box::new(drops);
    }

    pub fn heal(&mut self) {
        self.drop_if(|_| false);
        self.faults = Faults::default();
    }

    pub fn connect(&mut self, from: usize, to: usize) -> ConnectionId {
        let address = self.hosts[to].transport.address();
        let connection = self.hosts[from].transport.connect(self.now, &address).unwrap();
        self.hosts[from].handle_events(self.now, &[]);
        connection
    }

    pub fn add(&mut self, host: usize, capacity: u64, is_receive: bool) -> Op {
        let mut buffer = vec![0; if self.carries_payloads { capacity as usize } else { 0 }];
        self.rng.fill(&mut buffer);
        let placed = is_receive.then(|| (vec![false; capacity.div_ceil(CUT) as usize], 0));
        let operations = &mut self.hosts[host].operations;
        operations.push(Operation { buffer, capacity, placed, outcome: None });
        Op { host, id: OpId(operations.len() as u64 - 1) }
    }

    /// Sends `len` random bytes.
    pub fn send(&mut self, from: usize, to: usize, stream: Stream, len: u64) -> Op {
        let (connection, op) = (self.connect(from, to), self.add(from, len, false));
        self.hosts[from].transport.send(connection, stream, len, op.id);
        self.hosts[from].handle_events(self.now, &[]);
        op
    }

    pub fn recv(&mut self, at: usize, from: usize, stream: Stream, capacity: u64) -> Op {
        let (connection, op) = (self.connect(at, from), self.add(at, capacity, true));
        self.hosts[at].transport.recv(connection, stream, capacity, op.id);
        self.hosts[at].handle_events(self.now, &[]);
        op
    }

    /// A send and its receive.
    pub fn start(&mut self, from: usize, to: usize, stream: Stream, len: u64) -> [Op; 2] {
        [self.send(from, to, stream, len), self.recv(to, from, stream, len)]
    }

    /// Runs until both have ended, and checks that the receive holds what was sent.
    #[track_caller]
    pub fn finish(&mut self, [send, recv]: [Op; 2]) {
        let len = self.operation(send).capacity;
        assert_eq!((self.wait(send), self.wait(recv)), (Ok(len), Ok(len)));
        assert!(self.operation(recv).buffer.starts_with(&self.operation(send).buffer), "the bytes differ");
    }

    #[track_caller]
    pub fn transfer(&mut self, from: usize, to: usize, len: u64) {
        let ops = self.start(from, to, tag(0), len);
        self.finish(ops);
    }

    pub fn close(&mut self, host: usize, cause: &str) {
        self.hosts[host].transport.close(self.now, cause);
        self.hosts[host].handle_events(self.now, &[]);
    }

    pub fn operation(&self, op: Op) -> &Operation {
        &self.hosts[op.host].operations[op.id.0 as usize]
    }

    pub fn outcome(&self, op: Op) -> Option<Result<u64, Failure>> {
        self.operation(op).outcome.clone().map(|(_, outcome)| outcome)
    }

    #[track_caller]
    pub fn wait(&mut self, op: Op) -> Result<u64, Failure> {
        self.run_until(8 * TIMEOUT, |net| net.operation(op).outcome.is_some());
        self.outcome(op).unwrap_or_else(|| panic!("{op:?} hangs"))
    }

    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Returns whether `done` came true within `limit`.
    pub fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let (end, mut steps_at_once) = (self.now + limit, 0);
        while !done(self) {
            (0..self.hosts.len()).for_each(|host| self.transmit(host));
            if done(self) {
                break;
            }
            let arrival = self.on_the_way.first_key_value().map(|(&(at, _), _)| at);
            let timers = self.hosts.iter().filter(|host| !host.stopped).filter_map(|host| host.transport.deadline());
            let Some(next) = timers.chain(arrival).min().filter(|&next| next <= end) else {
                self.now = end;
                return false;
            };
            steps_at_once = if next > self.now { 0 } else { steps_at_once + 1 };
            assert!(steps_at_once < STEPS_AT_ONCE_MAX, "the protocol spins");
            self.now = self.now.max(next);
            if arrival == Some(next) {
                let batch = self.reads_every.and(arrival);
                let (_, packet) = self.on_the_way.pop_first().unwrap();
                self.deliver(&packet);
                while let Some(next) = self.on_the_way.first_entry().filter(|next| Some(next.key().0) == batch) {
                    let packet = next.remove();
                    self.deliver(&packet);
                }
            } else {
                for host in self.hosts.iter_mut().filter(|host| !host.stopped) {
                    host.transport.on_timeout(self.now);
                    host.handle_events(self.now, &[]);
                }
            }
        }
        true
    }

    /// Hands a packet to its receiver at once. `None` if the receiver is stopped or the checksum fails.
    pub fn deliver(&mut self, packet: &Packet) -> Option<Result<(), Discard>> {
        let outcome = self.hand_over(packet);
        if let Some((id, serial)) = packet.socket.filter(|_| outcome != Some(Ok(())))
            && self.sockets.get(&(packet.from, id)).is_some_and(|socket| socket.serial == serial)
        {
            let socket = self.sockets.remove(&(packet.from, id)).unwrap();
            self.hosts[packet.from].transport.on_socket(self.now, socket.connection, id, false);
        }
        outcome
    }

    fn hand_over(&mut self, packet: &Packet) -> Option<Result<(), Discard>> {
        let head = if packet.bytes.len() < packet.len { &packet.bytes[..] } else { wire::verify(&packet.bytes)? };
        let host = Some(&mut self.hosts[packet.to]).filter(|host| !host.stopped)?;
        if packet.carrier.is_some_and(|generation| host.nic != Some(generation)) {
            return None;
        }
        // The NIC writes before the protocol has any say.
        if let (Some((offset, key)), Some(Payload { len, .. })) = (packet.write, &packet.payload) {
            host.unfinished(OpId(key.into())).buffer[offset as usize..][..*len]
                .copy_from_slice(&head[head.len() - len..]);
        }
        if self.hosts_pause {
            host.transport.on_polling_gap(self.now, MS);
        }
        let arrival = Arrival { placed: packet.write.is_some(), ..Arrival::default() };
        if let Some(placement) = host.transport.receive_expected(self.now, head, packet.len - TRAILER, arrival) {
            host.place(placement, head);
            return Some(Ok(()));
        }
        let outcome = host.transport.receive(self.now, head, packet.len - TRAILER, arrival);
        host.handle_events(self.now, head);
        if let (true, Some(Outline::Frames { token, .. })) = (self.breaks_trains, wire::outline(head)) {
            host.transport.connection_of(token).into_iter().for_each(|id| host.transport.await_carrier(id, false));
        }
        Some(outcome)
    }

    /// Sockets open at once. What was sent on one that is closed may still arrive.
    fn tend_sockets(&mut self, from: usize) {
        let host = &mut self.hosts[from];
        host.handle_events(self.now, &[]);
        host.hang_ups.drain(..).for_each(|id| _ = self.sockets.remove(&(from, id)));
        for (connection, id) in host.dials.drain(..) {
            host.transport.on_socket(self.now, connection, id, !self.blocks_tcp);
            let socket = Socket { connection, serial: self.sockets_opened, busy_until: self.now, is_dead: false };
            self.sockets.insert((from, id), socket);
            self.sockets_opened += 1;
        }
    }

    fn next_transmit(&mut self, from: usize) -> Option<Transmit> {
        // Asking for a socket is no packet, but its opening may allow one.
        (0..2).find_map(|_| {
            self.tend_sockets(from);
            let transport = &mut self.hosts[from].transport;
            let was_quiet = transport.is_quiet(self.now);
            let transmit = transport.poll_transmit(self.now, &mut self.buffer);
            transmit.inspect(|it| assert!(!was_quiet || it.payload.is_none(), "a driver may have kept this data back"))
        })
    }

    fn transmit(&mut self, from: usize) {
        while !self.hosts[from].stopped
            && let Some(transmit) = self.next_transmit(from)
        {
            let host = &mut self.hosts[from];
            host.handle_events(self.now, &[]);
            if self.breaks_trains {
                host.transport.await_carrier(transmit.connection, false);
            }
            let mut bytes = self.buffer[..transmit.head].to_vec();
            if let Some(payload) = &transmit.payload {
                let source = &host.unfinished(payload.op).buffer;
                if self.carries_payloads {
                    bytes.extend(&source[payload.offset as usize..][..payload.len]);
                }
            }
            if bytes.len() == transmit.body_len() {
                bytes.extend([0; TRAILER]);
                wire::seal(&mut bytes, transmit.body_len());
            }
            let (peer, _) = host.peers[transmit.connection.index()];
            let (carrier, write) =
                (transmit.carried.then(|| host.nic.expect("it sends on a dropped carrier")), transmit.write);
            let is_peer = |host: &Host| host.transport.address() == peer && host.shard == wire::shard_of(&bytes);
            let Some(to) = self.hosts.iter().position(is_peer) else { continue };
            let len = transmit.body_len() + TRAILER;
            let socket = transmit.socket.map(|id| (id, self.sockets[&(from, id)].serial));
            let path = socket.map_or(transmit.path, |(_, serial)| PathId(serial as u8));
            self.carry(Packet { from, to, path, payload: transmit.payload, len, bytes, carrier, write, socket });
        }
    }

    fn carry(&mut self, packet: Packet) {
        let free_at = &mut self.hosts[packet.from].link_free_at;
        *free_at = self.now.max(*free_at) + Duration::from_nanos(packet.len as u64 * self.nanos_per_byte);
        let mut due = *free_at + self.latency;
        if let Some(spine) = packet.path.index().checked_rem(self.spines.len()) {
            let (nanos_per_byte, free_at) = &mut self.spines[spine];
            due = due.max(*free_at) + Duration::from_nanos(packet.len as u64 * *nanos_per_byte);
            *free_at = due;
        }
        let mut socket = packet.socket.map(|(id, _)| self.sockets.get_mut(&(packet.from, id)).unwrap());
        let mut lost = (self.drops)(&packet) || self.rng.f64() < self.faults.loss;
        if let Some(socket) = &mut socket {
            socket.is_dead |= lost;
            lost = socket.is_dead;
        }
        let copies = if lost {
            0
        } else {
            1 + usize::from(self.rng.f64() < self.faults.duplication && packet.carrier.is_none())
        };
        for mut copy in std::iter::repeat_n(&packet, copies).cloned() {
            if self.rng.f64() < self.faults.corruption {
                copy.bytes[self.rng.usize(..packet.len)] ^= self.rng.u8(1..);
            }
            let held_up = if self.rng.f64() < self.faults.reordering { 20.0 * self.rng.f64() } else { 0.0 };
            self.serial += 1;
            let mut due = due + self.latency.mul_f64(held_up);
            if packet.carrier.is_some() {
                let last = self.path_busy_until.entry((packet.from, packet.path)).or_default();
                due = due.max(*last);
                *last = due;
            }
            if let Some(socket) = &mut socket {
                due = due.max(socket.busy_until);
                socket.busy_until = due;
            }
            if let Some(interval) = self.reads_every {
                due = Instant::from_nanos(due.as_nanos().next_multiple_of(interval.as_nanos() as u64));
            }
            self.on_the_way.insert((due, self.serial), copy);
        }
        self.log.push(packet);
    }

    pub fn sent_by(&self, host: usize) -> impl Iterator<Item = &Packet> {
        self.log.iter().filter(move |packet| packet.from == host)
    }

    pub fn data_sent_by(&self, host: usize) -> impl Iterator<Item = &Packet> {
        self.sent_by(host).filter(|packet| packet.payload.is_some())
    }

    pub fn failure_of(&self, host: usize) -> Option<&Failure> {
        self.hosts[host].ended.first().map(|(_, failure)| failure)
    }
}
