//! The invariants, checked against every event and packet of a run.

use std::collections::HashMap;
use std::ops::Range;

use braid_proto::limits::EAGER_OVERHEAD;
use braid_proto::{Event, Failure, OpId, StashId, Transmit};

use super::coverage::Coverage;
use super::plan::{Action, Message, Plan};
use crate::network::{HostId, Packet};
use crate::units::Time;

pub(super) type Check = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($complaint:tt)+) => {
        if !$holds {
            return Err(format!($($complaint)+));
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Send,
    Receive,
}

impl Side {
    pub fn op(self, message: usize) -> OpId {
        OpId(2 * message as u64 + self as u64)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unposted,
    Pending,
    Done,
    Failed,
}

#[derive(Debug, Default)]
struct Record {
    /// By side.
    stages: [Stage; 2],
    placed: Coverage,
    /// Placed or stashed.
    arrived: Coverage,
}

struct Stash {
    message: usize,
    held: Coverage,
}

pub(super) struct Checker<'a> {
    plan: &'a Plan,
    records: Vec<Record>,
    stashes: HashMap<(HostId, StashId), Stash>,
    killed: Option<HostId>,
    closed: Vec<bool>,
    /// Operations that are posted and must end by themselves: their other side is posted too, at some time.
    pub awaited: usize,
    pub succeeded: u64,
    pub failed: u64,
}

/// What a host gives as the cause when it closes.
pub(super) fn cause_of(host: HostId) -> String {
    format!("host {host} is done")
}

fn is_matched(message: &Message) -> bool {
    message.send_at != Time::NEVER && message.receive_at != Time::NEVER
}

impl<'a> Checker<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let records = plan.messages.iter().map(|_| Record::default()).collect();
        let closed = vec![false; plan.hosts.len()];
        Self { plan, records, stashes: HashMap::new(), killed: None, closed, awaited: 0, succeeded: 0, failed: 0 }
    }

    pub fn is_alive(&self, host: HostId) -> bool {
        self.killed != Some(host)
    }

    pub fn has_failed(&self, index: usize) -> bool {
        self.records[index].stages.contains(&Stage::Failed)
    }

    pub fn on_post(&mut self, side: Side, index: usize) {
        self.records[index].stages[side as usize] = Stage::Pending;
        self.awaited += usize::from(is_matched(&self.plan.messages[index]));
    }

    pub fn on_close(&mut self, host: HostId) {
        self.closed[host] = true;
    }

    pub fn on_kill(&mut self, host: HostId) {
        self.killed = Some(host);
        self.awaited = self.pending().filter(|&(index, _)| is_matched(&self.plan.messages[index])).count();
    }

    /// Unfinished operations of living hosts.
    fn pending(&self) -> impl Iterator<Item = (usize, Side)> {
        let both = |(index, message): (usize, &Message)| {
            [(index, Side::Send, message.from), (index, Side::Receive, message.to)]
        };
        let all = self.plan.messages.iter().enumerate().flat_map(both);
        all.filter(|&(index, side, host)| self.is_alive(host) && self.stage(index, side) == Stage::Pending)
            .map(|(index, side, _)| (index, side))
    }

    fn stage(&self, index: usize, side: Side) -> Stage {
        self.records[index].stages[side as usize]
    }

    /// The unfinished operation that `host` knows as `op`.
    fn live(&self, host: HostId, op: OpId) -> Result<(usize, Side), String> {
        let (index, side) = (op.0 as usize / 2, if op.0.is_multiple_of(2) { Side::Send } else { Side::Receive });
        let owner = self.plan.messages.get(index).map(|message| [message.from, message.to][side as usize]);
        ensure!(owner == Some(host), "an operation is another host's: {op:?}");
        let stage = self.stage(index, side);
        ensure!(stage == Stage::Pending, "an operation was used after it ended: {side:?} {index} is {stage:?}");
        Ok((index, side))
    }

    pub fn on_transmit(&self, from: HostId, to: HostId, transmit: &Transmit) -> Check {
        let limit = self.plan.hosts[from].settings.max_datagram.min(self.plan.hosts[to].settings.max_datagram);
        ensure!(transmit.body_len() + braid_proto::wire::TRAILER <= limit, "a datagram is larger than {limit}");
        ensure!(transmit.path.index() < self.plan.hosts[from].settings.paths, "a path is outside the pool");
        let Some(payload) = &transmit.payload else { return Ok(()) };
        let (index, side) = self.live(from, payload.op)?;
        let message = &self.plan.messages[index];
        ensure!(side == Side::Send && message.to == to, "a payload is of no send to this peer");
        ensure!(payload.offset + payload.len as u64 <= message.len, "a payload runs past its send");
        Ok(())
    }

    pub fn on_event(&mut self, now: Time, host: HostId, event: &Event, packet: Option<&Packet>) -> Check {
        match event {
            Event::Opened { .. } | Event::Ended { .. } => Ok(()),
            Event::Overdue { .. } => Ok(()),
            Event::Bonded { .. } | Event::Divided { .. } => unreachable!("no host has several shards"),
            Event::Dial { .. } | Event::HangUp { .. } => unreachable!("no host has TCP"),
            Event::Placed { .. } | Event::Told { .. } | Event::DropCarrier { .. } => unreachable!("no host has RDMA"),
            Event::Place { op, offset, packet: part } => {
                let (index, range) = self.take_from(packet, part, *offset)?;
                self.place(host, *op, index, range)
            }
            Event::Stash { stash, total, offset, packet: part } => {
                let (index, range) = self.take_from(packet, part, *offset)?;
                self.stash(host, *stash, *total, index, range)
            }
            Event::Unstash { stash, op, range } => {
                let stash = self.stashes.get(&(host, *stash)).filter(|stash| stash.held.contains(range));
                let index = stash.ok_or("bytes were taken from a stash that does not hold them")?.message;
                self.place(host, *op, index, range.clone())
            }
            Event::Release { stash } => {
                self.stashes.remove(&(host, *stash));
                Ok(())
            }
            Event::Done { op, len } => self.succeed(host, *op, *len),
            Event::Failed { op, failure, .. } => self.fail(now, host, *op, failure),
        }
    }

    /// The message and the range of it that `part` of the packet holds, which must be new and meant for `offset`.
    fn take_from(
        &mut self,
        packet: Option<&Packet>,
        part: &Range<usize>,
        offset: u64,
    ) -> Result<(usize, Range<u64>), String> {
        let Some((packet, Some(payload))) = packet.map(|packet| (packet, &packet.payload)) else {
            return Err("bytes were taken from no payload".into());
        };
        ensure!(
            packet.head.len() <= part.start && part.end <= packet.body(),
            "bytes were taken from outside the payload"
        );
        let source = payload.offset + (part.start - packet.head.len()) as u64;
        ensure!(source == offset, "bytes went to the wrong offset: they are from {source}");
        let (index, range) = (payload.op.0 as usize / 2, offset..offset + part.len() as u64);
        ensure!(self.records[index].arrived.add_once(range.clone()), "a byte was taken twice");
        Ok((index, range))
    }

    fn place(&mut self, host: HostId, op: OpId, source: usize, range: Range<u64>) -> Check {
        ensure!(
            self.live(host, op)? == (source, Side::Receive),
            "bytes went to the wrong receive: they are of message {source}"
        );
        ensure!(range.end <= self.plan.messages[source].capacity, "bytes went past the end of the receive");
        ensure!(self.records[source].placed.add_once(range), "a byte was placed twice");
        Ok(())
    }

    fn stash(&mut self, host: HostId, id: StashId, total: u64, index: usize, range: Range<u64>) -> Check {
        let (messages, settings) = (&self.plan.messages, &self.plan.hosts[host].settings);
        let credit = settings.eager_credit + settings.long_credit;
        let stash = self.stashes.entry((host, id)).or_insert(Stash { message: index, held: Coverage::default() });
        ensure!(stash.message == index && total == messages[index].len, "a stash got bytes of another message");
        stash.held.add_once(range);
        let stashed = self.stashes.values().map(|stash| &messages[stash.message]);
        let from_this_peer = stashed.filter(|other| (other.from, other.to) == (messages[index].from, host));
        let held: u64 = from_this_peer.map(|message| message.len + EAGER_OVERHEAD).sum();
        ensure!(held <= credit.into(), "stashes exceed the credit: {held} bytes of {credit}");
        Ok(())
    }

    fn end(&mut self, index: usize, side: Side, stage: Stage) {
        self.records[index].stages[side as usize] = stage;
        self.awaited -= usize::from(is_matched(&self.plan.messages[index]));
    }

    fn succeed(&mut self, host: HostId, op: OpId, len: u64) -> Check {
        let (index, side) = self.live(host, op)?;
        let (message, record) = (&self.plan.messages[index], &self.records[index]);
        ensure!(len == message.len, "an operation ended with the wrong length: {message:?}");
        ensure!(self.stage(index, Side::Send) != Stage::Unposted, "a receive ended before its send began");
        match side {
            Side::Receive => ensure!(record.placed.bytes == len, "a receive ended with bytes missing: {message:?}"),
            // A receiver that refuses a message still acknowledges its packets.
            Side::Send => ensure!(
                record.arrived.bytes == len || len > message.capacity,
                "a send succeeded though its receiver took only {} bytes: {message:?}",
                record.arrived.bytes
            ),
        }
        self.succeeded += 1;
        self.end(index, side, Stage::Done);
        Ok(())
    }

    fn fail(&mut self, now: Time, host: HostId, op: OpId, failure: &Failure) -> Check {
        let (index, side) = self.live(host, op)?;
        let message = &self.plan.messages[index];
        let peer = [message.to, message.from][side as usize];
        let out_of_reach =
            self.plan.lost_host.is_some_and(|(lost, since)| [host, peer].contains(&lost) && now >= since);
        let justified = match failure {
            Failure::TooLong { message: len, capacity } => {
                (*len, *capacity) == (message.len, message.capacity) && len > capacity
            }
            Failure::Closed { cause } => self.closed[host] && *cause == cause_of(host),
            // A peer that timed out on this host says so, if it can still be heard.
            Failure::PeerAbandoned { .. } => out_of_reach,
            Failure::PeerClosed { cause } => self.closed[peer] && *cause == cause_of(peer),
            Failure::Silent { .. } | Failure::Unreachable { .. } => {
                out_of_reach || (self.closed[peer] && self.may_miss_a_close())
            }
            _ => false,
        };
        ensure!(justified, "nothing justifies this failure: {side:?} of {message:?}");
        self.failed += 1;
        self.end(index, side, Stage::Failed);
        Ok(())
    }

    /// A close is repeated only a few times, so a fault can swallow it, and so can a pause of either end.
    fn may_miss_a_close(&self) -> bool {
        !self.plan.network.faults.is_empty()
            || self.plan.actions.iter().any(|(_, action)| matches!(action, Action::Pause(_)))
    }

    /// Every operation that was posted with its other side, or after the last close every operation, has ended.
    pub fn check_ended(&self, unmatched_too: bool) -> Check {
        match self.pending().find(|&(index, _)| unmatched_too || is_matched(&self.plan.messages[index])) {
            Some((index, side)) => {
                Err(format!("an operation never ended: {side:?} {index}, {:?}", self.plan.messages[index]))
            }
            None => Ok(()),
        }
    }

    /// Once all has ended, only a whole message that no receive took may hold memory. `stashed` is the host's own count.
    pub fn check_released(&self, host: HostId, stashed: u64) -> Check {
        let is_taken = |index| match self.stage(index, Side::Receive) {
            Stage::Failed => self.records[index].placed.bytes > 0,
            stage => stage == Stage::Done,
        };
        let here = self.stashes.iter().filter(|((owner, _), _)| *owner == host).map(|(_, stash)| stash);
        let leaked =
            here.filter(|stash| is_taken(stash.message) || stash.held.bytes < self.plan.messages[stash.message].len);
        let leaked = leaked.map(|stash| stash.message).min();
        ensure!(leaked.is_none(), "a stash was never released: message {leaked:?}");
        let untaken =
            self.plan.messages.iter().enumerate().filter(|&(index, message)| message.to == host && !is_taken(index));
        let allowed: u64 = untaken.map(|(_, message)| message.len + EAGER_OVERHEAD).sum();
        ensure!(stashed <= allowed, "credit was never released: host {host} counts {stashed} bytes");
        Ok(())
    }
}
