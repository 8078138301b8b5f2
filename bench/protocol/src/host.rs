//! One end of the rig: what the engine does around the protocol, less the links.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use braid_proto::policy::Builtin;
use braid_proto::{Arrival, ConnectionId, Event, Instant, OpId, Settings, Stream, Transport, wire};

use crate::Setup;

/// Every stream sends one buffer into another, so that the cache holds them however many streams there are.
const MESSAGE_BYTES: usize = 256 << 10;
const MESSAGES_POSTED: usize = 4;
const STREAM: Stream = Stream { channel: 0, tag: 0 };

/// As in the engine, a batch ends with the chunk that brings it to this many packets.
const BATCH: usize = 40;

/// What the protocol is told that its link costs, by which it sizes chunks: a core for 16 Gb/s.
const LINK_COST: (usize, Duration) = (2000, Duration::from_micros(1));

const IP_AND_UDP_HEADERS: usize = 28;

pub fn message() -> Vec<u8> {
    (0..MESSAGE_BYTES).map(|at| (at % 251) as u8).collect()
}

/// One batch of datagrams.
pub struct Wire {
    bytes: Vec<u8>,
    slot: usize,
    has_payloads: bool,
    /// For each slot, the host that it goes to, the bytes written and the packet's whole length.
    contents: Vec<(usize, usize, usize)>,
}

pub struct Datagram<'a> {
    bytes: &'a [u8],
    /// The packet's length, if `bytes` is only its head.
    len: Option<usize>,
}

impl Wire {
    pub fn new(setup: Setup) -> Self {
        let slot = setup.mtu.next_multiple_of(64);
        Self { bytes: Vec::new(), slot, has_payloads: setup.payloads, contents: Vec::new() }
    }

    pub fn has_payloads(&self) -> bool {
        self.has_payloads
    }

    pub fn clear(&mut self) {
        self.contents.clear();
    }

    pub fn datagrams(&self) -> impl Iterator<Item = (usize, Datagram<'_>)> {
        self.contents.iter().zip(self.bytes.chunks(self.slot)).map(|(&(to, written, len), slot)| {
            (to, Datagram { bytes: &slot[..written], len: (!self.has_payloads).then_some(len) })
        })
    }

    fn next_slot(&mut self) -> &mut [u8] {
        let start = self.contents.len() * self.slot;
        if self.bytes.len() == start {
            self.bytes.resize(start + self.slot, 0);
        }
        &mut self.bytes[start..][..self.slot]
    }
}

pub struct Host {
    transport: Transport<Builtin>,
    index: usize,
    sends: bool,
    /// By connection.
    peers: Vec<usize>,
}

impl Host {
    pub fn new(index: usize, setup: Setup) -> Self {
        let mut seed = [0; 32];
        seed[..8].copy_from_slice(&(index as u64).to_le_bytes());
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + index as u32);
        let settings = Settings {
            max_datagram: setup.mtu - IP_AND_UDP_HEADERS,
            // Only a host with something to do is ever run.
            peer_timeout: Duration::from_secs(3600),
            ..Settings::new(ip.into(), 7000, seed)
        };
        let mut transport = Transport::new(settings, || Builtin::new(Default::default(), Default::default()));
        transport.on_batch_sent(LINK_COST.0, LINK_COST.1);
        Self { transport, index, sends: index < setup.senders, peers: Vec::new() }
    }

    pub fn start_stream(&mut self, now: Instant, peer: &Self) {
        let connection = self.transport.connect(now, &peer.transport.address()).expect("the peer is another host");
        self.peers.push(peer.index);
        (0..MESSAGES_POSTED).for_each(|_| self.post(connection));
    }

    fn post(&mut self, connection: ConnectionId) {
        let (len, op) = (MESSAGE_BYTES as u64, OpId(connection.0.into()));
        match self.sends {
            true => self.transport.send(connection, STREAM, len, op),
            false => self.transport.recv(connection, STREAM, len, op),
        }
    }

    /// A sender sends a batch, and a receiver all that it has.
    pub fn transmit(&mut self, now: Instant, source: &[u8], wire: &mut Wire) {
        if self.transport.deadline().is_some_and(|deadline| deadline <= now) {
            self.transport.on_timeout(now);
        }
        while !self.sends || wire.contents.len() < BATCH || self.transport.is_mid_chunk() {
            let has_payloads = wire.has_payloads;
            let slot = wire.next_slot();
            let Some(transmit) = self.transport.poll_transmit(now, slot) else { return };
            let payload = transmit.payload.as_ref().map_or(&[][..], |it| &source[it.offset as usize..][..it.len]);
            let written = if has_payloads { wire::seal_with(slot, transmit.head, payload) } else { transmit.head };
            wire.contents.push((self.peers[transmit.connection.index()], written, transmit.body_len()));
        }
    }

    /// Returns the bytes of messages that it placed.
    pub fn receive(&mut self, now: Instant, datagram: Datagram, destination: &mut [u8]) -> u64 {
        let head = match datagram.len {
            Some(_) => datagram.bytes,
            None => wire::verify(datagram.bytes).expect("memory corrupts nothing"),
        };
        let len = datagram.len.unwrap_or(head.len());
        let mut place = |offset: u64, packet: Range<usize>| {
            let len = packet.len();
            if datagram.len.is_none() {
                braid_crc::place(&mut destination[offset as usize..][..len], &head[packet]);
            }
            len as u64
        };
        if let Some(expected) = self.transport.receive_expected(now, head, len, Arrival::default()) {
            return place(expected.offset, expected.packet);
        }
        self.transport.receive(now, head, len, Arrival::default()).expect("memory neither repeats nor strays");
        let mut placed = 0;
        while let Some(event) = self.transport.poll_event() {
            match event {
                Event::Place { offset, packet, .. } => placed += place(offset, packet),
                Event::Done { op, .. } => self.post(ConnectionId(op.0 as u32)),
                Event::Opened { .. } => {}
                other => panic!("a healthy stream gave {other:?}"),
            }
        }
        placed
    }
}
