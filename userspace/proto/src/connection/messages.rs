//! Posting sends and receives. Above the lanes, a message is only byte ranges that are owed.

use std::collections::VecDeque;

use super::channels::ClosedChannels;
use super::inbox::Inbox;
use super::outbox::{Outbox, Send};
use super::{Connection, Context};
use crate::ids::{Sequence, Token};
use crate::policy::Policy;
use crate::tuning::messages::{LONG_CREDIT, LONG_CREDIT_TOTAL};
use crate::wire::Control;
use crate::{ConnectionId, Event, Failure, Instant, OpId, Settings, Stream, Target};

#[derive(Debug)]
pub(super) struct Messages {
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub closed_channels: ClosedChannels,
    /// Sends that were submitted before the peer's credit was known.
    pub held: Vec<Send>,
    /// Payload bytes, repeats included.
    pub received: u64,
    /// The credit that a long route has added, and when and at what count its rate was last read.
    pub long_credit: u64,
    measured: (Instant, u64),
}

impl Messages {
    pub fn new(id: ConnectionId, settings: &Settings) -> Self {
        let first_sequence = Sequence(settings.first_sequence);
        Self {
            outbox: Outbox::new(first_sequence),
            inbox: Inbox::new(id, first_sequence, settings.eager_credit.into()),
            closed_channels: ClosedChannels::default(),
            held: Vec::new(),
            received: 0,
            long_credit: 0,
            measured: Default::default(),
        }
    }

    pub fn abandon(&mut self, connection: ConnectionId, failure: &Failure, events: &mut VecDeque<Event>) {
        let sends = self.outbox.abandon().chain(self.held.drain(..).map(|send| send.op));
        events.extend(sends.map(|op| Event::Failed { op, connection, failure: failure.clone() }));
        self.inbox.abandon(None, failure, events);
    }
}

impl<P: Policy> Connection<P> {
    pub fn send(&mut self, send: Send, context: &mut Context) {
        let submitted = match self.failure_of(send.stream) {
            Some(failure) => Err(failure.clone()),
            None if self.handshake.peer_token == Token(0) => return self.messages.held.push(send),
            None => self.messages.outbox.submit(send),
        };
        self.follow_up(send.op, submitted, context);
    }

    pub fn recv(&mut self, stream: Stream, capacity: u64, op: OpId, target: Option<Target>, context: &mut Context) {
        let posted = match self.failure_of(stream) {
            Some(failure) if !self.messages.inbox.has_whole(stream) => Err(failure.clone()),
            _ => self.messages.inbox.post(stream, capacity, op, target.is_some(), &mut context.events),
        };
        // Before the word that lets the sender start.
        if let (Some(target), Ok(Some(Control::Posted(_)))) = (target, &posted)
            && let Some(id) = self.messages.inbox.expose_latest(stream)
        {
            self.queue_control(Control::Target(id, target));
        }
        self.follow_up(op, posted, context);
        self.count_as_sender(context);
    }

    /// Over a long route, lets large messages start without the word that their receives are posted.
    pub(super) fn extend_credit(&mut self, now: Instant, context: &mut Context) {
        let (messages, rtt) = (&mut self.messages, self.lane.min_rtt());
        if now - messages.measured.0 < rtt
            || self.rdma.carrier.is_some()
            || self.rdma.is_awaited
            || self.lane.is_local()
            || self.failure.is_some()
        {
            return;
        }
        let (since, received) = std::mem::replace(&mut messages.measured, (now, messages.received));
        let a_round_trip = (messages.received - received) as f64 * rtt.div_duration_f64(now - since);
        let wanted = (LONG_CREDIT + 2 * a_round_trip as u64).min(context.settings.long_credit.into());
        let more = wanted.saturating_sub(messages.long_credit).min(LONG_CREDIT_TOTAL - context.long_credit);
        messages.inbox.allow(more);
        (messages.long_credit, context.long_credit) = (messages.long_credit + more, context.long_credit + more);
    }

    /// Why a new operation on `stream` fails, if it does.
    fn failure_of(&self, stream: Stream) -> Option<&Failure> {
        self.messages.closed_channels.failure(stream.channel).or(self.failure.as_ref())
    }

    fn follow_up(&mut self, op: OpId, outcome: Result<Option<Control>, Failure>, context: &mut Context) {
        match outcome {
            Ok(control) => control.into_iter().for_each(|control| self.queue_control(control)),
            Err(failure) => context.events.push_back(Event::Failed { op, connection: self.id, failure }),
        }
    }

    pub(super) fn count_as_sender(&mut self, context: &mut Context) {
        let has_more = self.messages.inbox.is_receiving() || self.grants.account.is_hungry();
        self.grants.count_sender(self.failure.is_none() && has_more, &mut context.senders);
    }
}
