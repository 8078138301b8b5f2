//! Drives the transport under test as the engine would, and checks all that the engine takes on trust.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use braid_proto::limits::{CUT, EAGER_MAX};
use braid_proto::policy::{Balancing, Builtin, Congestion};
use braid_proto::wire::TRAILER;
use braid_proto::{Arrival, ConnectionId, Division, Event, Instant, OpId, Settings, StashId, Stream, Transport};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);

const DATAGRAM: usize = 3470;
/// Small enough for a few frames to exhaust.
const CREDIT: u32 = 100_000;
const SHARDS: u8 = 3;
const PEER: ConnectionId = ConnectionId(0);
/// Far more than any script's messages make; past it the transport is spinning.
const STEPS_MAX: u32 = 1_000_000;

struct Buffer {
    len: u64,
    /// For a receive or a stash, which cuts were written and how many bytes that makes.
    written: Option<(Vec<bool>, u64)>,
}

impl Buffer {
    fn writable(len: u64) -> Self {
        Self { len, written: Some((vec![false; len.div_ceil(CUT) as usize], 0)) }
    }

    fn write(&mut self, range: Range<u64>) {
        assert!(range.start.is_multiple_of(CUT) && range.end <= self.len, "{range:?} is outside the buffer");
        let (cuts, bytes) = self.written.as_mut().expect("a send's buffer was written");
        let cuts = &mut cuts[(range.start / CUT) as usize..range.end.div_ceil(CUT) as usize];
        assert!(!cuts.contains(&true), "{range:?} was written twice");
        cuts.fill(true);
        *bytes += range.end - range.start;
    }
}

pub struct Driver {
    /// What the transport wants on its peer's packets.
    pub token: [u8; 8],
    pub peer_hello: Vec<u8>,
    pub last_number: u64,
    transport: Transport<Builtin>,
    now: Instant,
    unfinished: HashMap<OpId, Buffer>,
    stashes: HashMap<StashId, Buffer>,
    operations: u64,
    connections: u64,
}

impl Driver {
    pub fn established(congestion: Congestion, balancing: Balancing) -> Self {
        let [mut transport, mut peer] = [1, 2].map(|host| {
            let mut settings = Settings::new([10, 0, 0, host].into(), 4000, [host; 32]);
            (settings.max_datagram, settings.eager_credit, settings.peer_timeout) = (DATAGRAM, CREDIT, PEER_TIMEOUT);
            (settings.plain_port, settings.sends_steered, settings.paths) = (4001, true, 40);
            settings.has_kernel_paths = true;
            settings.shards = SHARDS;
            Transport::new(settings, move || Builtin::new(congestion, balancing))
        });
        let now = Instant::from_nanos(1 << 60);
        let next_packet = |from: &mut Transport<Builtin>| {
            let mut buffer = [0; DATAGRAM];
            let transmit = from.poll_transmit(now, &mut buffer).unwrap();
            buffer[..transmit.head].to_vec()
        };
        transport.connect(now, &peer.address()).unwrap();
        let hello = next_packet(&mut transport);
        peer.receive(now, &hello, hello.len(), Arrival::default()).unwrap();
        let mut driver = Self {
            token: hello[56..64].try_into().unwrap(),
            peer_hello: next_packet(&mut peer),
            last_number: 0,
            transport,
            now,
            unfinished: HashMap::new(),
            stashes: HashMap::new(),
            operations: 0,
            connections: 0,
        };
        driver.receive(&driver.peer_hello.clone(), Arrival::default());
        driver
    }

    fn add(&mut self, buffer: Buffer) -> OpId {
        self.operations += 1;
        self.unfinished.insert(OpId(self.operations), buffer);
        OpId(self.operations)
    }

    pub fn send(&mut self, stream: Stream, len: u64, shards: u32) {
        let op = self.add(Buffer { len, written: None });
        match shards % (1 << SHARDS) {
            0 | 1 => self.transport.send(PEER, stream, len, op),
            shards => self.transport.send_divided(PEER, stream, Division { len, shards, ticket: 0 }, op),
        }
        self.handle_events(0);
    }

    pub fn recv(&mut self, stream: Stream, capacity: u64) {
        let op = self.add(Buffer::writable(capacity));
        self.transport.recv(PEER, stream, capacity, op);
        self.handle_events(0);
    }

    pub fn close(&mut self) {
        self.transport.close(self.now, "the script said so");
        self.handle_events(0);
    }

    pub fn receive(&mut self, packet: &[u8], arrival: Arrival) {
        if let Some(expected) = self.transport.receive_expected(self.now, packet, packet.len(), arrival) {
            assert!(self.transport.poll_event().is_none() && expected.packet.end == packet.len());
            let range = expected.offset..expected.offset + expected.packet.len() as u64;
            return self.unfinished.get_mut(&expected.op).unwrap().write(range);
        }
        let outcome = self.transport.receive(self.now, packet, packet.len(), arrival);
        assert!(outcome.is_ok() || self.transport.poll_event().is_none(), "a discarded packet had an effect");
        self.handle_events(packet.len());
    }

    pub fn suspend(&mut self, gap: Duration) {
        self.now += gap;
        self.transport.on_polling_gap(self.now, gap);
    }

    pub fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..STEPS_MAX {
            self.transmit();
            let Some(deadline) = self.transport.deadline().filter(|&deadline| deadline <= end) else {
                return self.now = end;
            };
            self.now = self.now.max(deadline);
            self.transport.on_timeout(self.now);
            self.handle_events(0);
        }
        panic!("the timers spin");
    }

    pub fn transmit(&mut self) {
        let mut buffer = [0; DATAGRAM];
        for _ in 0..STEPS_MAX {
            let Some(transmit) = self.transport.poll_transmit(self.now, &mut buffer) else { return };
            assert!(transmit.body_len() + TRAILER <= DATAGRAM);
            if let Some(payload) = transmit.payload {
                let source = &self.unfinished[&payload.op];
                assert!(source.written.is_none() && payload.offset + payload.len as u64 <= source.len);
            }
            if transmit.connection == PEER {
                self.last_number = self.last_number.max(u64::from_le_bytes(buffer[12..20].try_into().unwrap()));
            }
        }
        panic!("packets never stop");
    }

    fn handle_events(&mut self, packet_len: usize) {
        let range_of = |offset: u64, packet: Range<usize>| {
            assert!(packet.start < packet.end && packet.end <= packet_len, "{packet:?} is outside the packet");
            offset..offset + packet.len() as u64
        };
        while let Some(event) = self.transport.poll_event() {
            match event {
                Event::Opened { .. } => self.connections += 1,
                Event::Ended { .. } | Event::Overdue { .. } | Event::Told { .. } => {}
                Event::Bonded { .. } => {}
                Event::Divided { op, division, .. } => {
                    let buffer = self.unfinished.get_mut(&op).unwrap();
                    assert!(division.len <= buffer.len && division.further().all(|(shard, _)| shard < SHARDS.into()));
                    assert!(buffer.written.as_ref().is_none_or(|(_, bytes)| *bytes == 0), "it had begun to arrive");
                    buffer.len = division.first_len();
                }
                Event::Dial { .. } | Event::HangUp { .. } => panic!("bulk goes in datagrams"),
                Event::Placed { .. } | Event::DropCarrier { .. } => panic!("no receive was exposed to writes"),
                Event::Place { op, offset, packet } => {
                    self.unfinished.get_mut(&op).unwrap().write(range_of(offset, packet));
                }
                Event::Stash { stash, total, offset, packet } => {
                    let buffer = self.stashes.entry(stash).or_insert_with(|| Buffer::writable(total));
                    assert!(total == buffer.len && total <= EAGER_MAX);
                    buffer.write(range_of(offset, packet));
                }
                Event::Unstash { stash, op, range } => {
                    let Buffer { len, written } = &self.stashes[&stash];
                    let cuts = (range.start / CUT) as usize..range.end.div_ceil(CUT) as usize;
                    assert!(range.end <= *len && !written.as_ref().unwrap().0[cuts].contains(&false));
                    self.unfinished.get_mut(&op).unwrap().write(range);
                }
                Event::Release { stash } => drop(self.stashes.remove(&stash)),
                Event::Done { op, len } => {
                    let buffer = self.unfinished.remove(&op).unwrap();
                    assert_eq!(buffer.written.map_or(buffer.len, |(_, bytes)| bytes), len);
                }
                Event::Failed { op, .. } => drop(self.unfinished.remove(&op).unwrap()),
            }
        }
        assert!(self.stashes.values().map(|stash| stash.len).sum::<u64>() <= self.connections * u64::from(CREDIT));
    }

    /// After a time-out of silence nothing may be left running.
    pub fn assert_finished(&self) {
        assert!(self.unfinished.is_empty() && self.transport.deadline().is_none());
    }
}
