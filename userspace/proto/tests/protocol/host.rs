//! A driver for one transport, which checks every event against the promises that the engine relies on.

use std::collections::HashMap;
use std::ops::Range;

use braid_proto::limits::{CUT, EAGER_MAX};
use braid_proto::policy::Builtin;
use braid_proto::{
    Address, Bond, ConnectionId, Division, Event, Failure, Instant, OpId, Placement, SocketId, StashId, Stream,
    Transport,
};

pub struct Operation {
    /// Empty if the network carries no payloads.
    pub buffer: Vec<u8>,
    pub capacity: u64,
    /// For a receive, which cuts have been placed and how many bytes that makes.
    pub placed: Option<(Vec<bool>, u64)>,
    pub outcome: Option<(Instant, Result<u64, Failure>)>,
}

pub struct Host {
    pub transport: Transport<Builtin>,
    pub shard: usize,
    pub bonds: Vec<Bond>,
    pub divided: Vec<(OpId, Stream, Division)>,
    pub operations: Vec<Operation>,
    pub stashes: HashMap<StashId, Vec<u8>>,
    /// By connection: the peer, and whether it called first.
    pub peers: Vec<(Address, bool)>,
    pub ended: Vec<(Instant, Failure)>,
    pub overdue_since: Option<Instant>,
    pub dials: Vec<(ConnectionId, SocketId)>,
    pub hang_ups: Vec<SocketId>,
    pub notes: Vec<Vec<u8>>,
    /// The generation of carrier whose packets its NIC takes.
    pub nic: Option<u16>,
    /// A stopped host neither polls nor reads.
    pub stopped: bool,
    pub link_free_at: Instant,
}

impl Host {
    pub fn new(shard: usize, transport: Transport<Builtin>) -> Self {
        Self {
            transport,
            shard,
            bonds: Vec::new(),
            divided: Vec::new(),
            operations: Vec::new(),
            stashes: HashMap::new(),
            peers: Vec::new(),
            ended: Vec::new(),
            overdue_since: None,
            dials: Vec::new(),
            hang_ups: Vec::new(),
            notes: Vec::new(),
            nic: None,
            stopped: false,
            link_free_at: Instant::default(),
        }
    }

    pub fn unfinished(&mut self, op: OpId) -> &mut Operation {
        let operation = &mut self.operations[op.0 as usize];
        assert_eq!(operation.outcome, None, "{op:?} was used after it ended");
        operation
    }

    pub fn place(&mut self, Placement { op, offset, packet: from }: Placement, packet: &[u8]) {
        self.unfinished(op).place(offset..offset + from.len() as u64, packet.get(from));
    }

    /// `packet` is the one that was last received.
    pub fn handle_events(&mut self, now: Instant, packet: &[u8]) {
        while let Some(event) = self.transport.poll_event() {
            match event {
                Event::Opened { connection, peer, accepted } => {
                    assert_eq!(connection, ConnectionId(self.peers.len() as u32));
                    self.peers.push((peer, accepted));
                }
                Event::Ended { failure, .. } => {
                    self.nic = None;
                    self.ended.push((now, failure));
                }
                Event::Bonded { bond, .. } => self.bonds.push(bond),
                Event::Divided { op, stream, division, .. } => {
                    let capacity = std::mem::replace(&mut self.unfinished(op).capacity, division.first_len());
                    assert!(division.len <= capacity, "{op:?} was divided twice, or past its end");
                    self.divided.push((op, stream, division));
                }
                Event::Overdue { since, .. } => self.overdue_since = Some(since),
                Event::DropCarrier { .. } => self.nic = None,
                Event::Dial { connection, socket } => self.dials.push((connection, socket)),
                Event::HangUp { socket, .. } => self.hang_ups.push(socket),
                Event::Told { note, .. } => self.notes.push(note),
                Event::Placed { op, range } => {
                    let operation = self.unfinished(op);
                    let written = operation.buffer[range.start as usize..range.end as usize].to_vec();
                    operation.place(range, Some(&written));
                }
                Event::Place { op, offset, packet: from } => self.place(Placement { op, offset, packet: from }, packet),
                Event::Stash { stash, total, offset, packet: from } => {
                    assert!(total <= EAGER_MAX);
                    let bytes = self.stashes.entry(stash).or_insert_with(|| vec![0; total as usize]);
                    bytes[offset as usize..][..from.len()].copy_from_slice(&packet[from]);
                }
                Event::Unstash { stash, op, range } => {
                    let bytes = self.stashes[&stash][range.start as usize..range.end as usize].to_vec();
                    self.unfinished(op).place(range, Some(&bytes));
                }
                Event::Release { stash } => drop(self.stashes.remove(&stash)),
                Event::Done { op, len } => {
                    let operation = self.unfinished(op);
                    assert_eq!(operation.placed.as_ref().map_or(operation.capacity, |(_, bytes)| *bytes), len);
                    operation.outcome = Some((now, Ok(len)));
                }
                Event::Failed { op, failure, .. } => self.unfinished(op).outcome = Some((now, Err(failure))),
            }
        }
    }
}

impl Operation {
    fn place(&mut self, range: Range<u64>, bytes: Option<&[u8]>) {
        assert!(range.start.is_multiple_of(CUT) && !range.is_empty() && range.end <= self.capacity, "placed {range:?}");
        let (cuts, total) = self.placed.as_mut().expect("bytes were placed in a send");
        let cuts = &mut cuts[(range.start / CUT) as usize..range.end.div_ceil(CUT) as usize];
        assert!(!cuts.contains(&true), "{range:?} was placed twice");
        cuts.fill(true);
        *total += range.end - range.start;
        if !self.buffer.is_empty() {
            self.buffer[range.start as usize..range.end as usize].copy_from_slice(bytes.unwrap());
        }
    }
}
