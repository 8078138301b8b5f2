//! A packet's way through a connection.

use std::ops::Range;

use super::{Connection, Context, Receiving, State};
use crate::ids::Token;
use crate::lane::Received;
use crate::limits::EAGER_MAX;
use crate::policy::Policy;
use crate::wire::{self, CHUNK_LANE, Control, Data, Frame, Frames, Header};
use crate::{Arrival, Discard, Event, Failure, Instant};

impl<P: Policy> Connection<P> {
    /// `head` is the packet, or as much of it as precedes the payload. Returns the train that may follow it.
    pub fn on_packet(
        &mut self,
        now: Instant,
        header: Header,
        head: &[u8],
        len: usize,
        arrival: Arrival,
        context: &mut Context,
    ) -> Result<Option<Receiving>, Discard> {
        // A peer that closed keeps repeating that until it hears back; any other closed connection is deaf.
        if self.is_closed() && !matches!(self.failure, Some(Failure::PeerClosed { .. } | Failure::PeerAbandoned { .. }))
        {
            self.remind(now);
            return Err(Discard::Stray);
        } else if header.lane & !CHUNK_LANE != self.handshake.lane || self.handshake.peer_token == Token(0) {
            return Err(Discard::Stray);
        } else if header.lane & CHUNK_LANE != 0 {
            return self.on_chunk(now, header, head, len, context).map(|()| None);
        }
        // The common packet is parsed once, and gets code of its own.
        match Frames::new(head, len).only_data() {
            Some((data, payload)) => {
                let frames = || std::iter::once(Some(Frame::Data(data.clone(), payload.clone())));
                self.on_frames(now, header, frames, arrival, context)?;
                Ok(self.begin_receiving(now, header, head, &data, payload.len()))
            }
            None => self.on_frames(now, header, || Frames::new(head, len), arrival, context).map(|()| None),
        }
    }

    fn on_frames<'a, I: Iterator<Item = Option<Frame<'a>>>>(
        &mut self,
        now: Instant,
        header: Header,
        frames: impl Fn() -> I,
        arrival: Arrival,
        context: &mut Context,
    ) -> Result<(), Discard> {
        // Nothing is applied until the whole packet has parsed.
        let (received, contents) = survey(header, frames(), arrival, now == context.stalled_at)?;
        // Acknowledging data that is thrown away would tell its sender that it was delivered.
        if contents.data && self.failure.is_some() {
            return Err(Discard::Stray);
        }
        if !self.lane.acks.on_packet(now, received) {
            return Err(Discard::Duplicate);
        }
        self.confirm(now, context);
        self.grants.peer_class = crate::Class::from_wire(header.class);
        self.liveness.on_heard(now);
        for mut frame in frames().flatten() {
            if let Frame::Ack(ack) = &mut frame {
                ack.closing = contents.close;
            }
            self.apply(now, frame, arrival.placed, context);
        }
        self.count_as_sender(context);
        Ok(())
    }

    #[inline(always)]
    fn apply(&mut self, now: Instant, frame: Frame, placed: bool, context: &mut Context) {
        match (frame, &self.state) {
            (Frame::Ack(ack), State::Closing { first_close, .. }) => {
                if first_close.is_some_and(|first| ack.fields.largest.0 >= first) {
                    self.state = State::Closed { reminder: None };
                }
            }
            (Frame::Close(cause), _) => self.fail(Failure::PeerClosed { cause: wire::printable(cause) }, context),
            (Frame::Abandon(cause), _) => self.fail(Failure::PeerAbandoned { cause: wire::printable(cause) }, context),
            (_, State::Closing { .. } | State::Closed { .. } | State::Greeting { .. }) | (Frame::Unknown, _) => {}
            (Frame::Ack(ack), State::Open) => {
                self.liveness.on_ack(ack.fields.largest);
                self.messages.outbox.on_credit(ack.fields.credit);
                self.lane.on_ack(now, &ack, context.stalled_at, &mut context.scratch);
                self.apply_outcomes(now, context);
            }
            (Frame::Data(data, payload), State::Open) => {
                self.count_arrivals(1, payload.len() as u64, context);
                self.on_data(now, &data, payload, placed, context);
            }
            (Frame::Control(control, tail), State::Open) => self.apply_control(now, control, tail, context),
            (Frame::Grant(granted), State::Open) => self.lane.policy.on_credit(granted),
        }
    }

    #[inline(always)]
    pub(super) fn on_data(
        &mut self,
        now: Instant,
        data: &Data,
        payload: Range<usize>,
        placed: bool,
        context: &mut Context,
    ) {
        if self.messages.closed_channels.contains(data.id.stream.channel) {
            return;
        }
        let reply = self.messages.inbox.on_data(data, payload, placed, &mut context.events);
        self.reply(now, reply, context);
    }

    #[inline(always)]
    fn reply(&mut self, now: Instant, reply: Result<Option<Control>, Failure>, context: &mut Context) {
        match reply {
            Ok(reply) => reply.into_iter().for_each(|control| self.queue_control(control)),
            Err(failure) => self.on_violation(now, failure, context),
        }
    }

    #[inline]
    pub(super) fn count_arrivals(&mut self, packets: u32, bytes: u64, context: &mut Context) {
        self.lane.paths.on_data_packets(packets);
        self.grants.account.on_arrival(bytes);
        context.budget.on_arrival(bytes);
        self.messages.received += bytes;
    }

    fn apply_control(&mut self, now: Instant, control: Control, tail: &[u8], context: &mut Context) {
        match control {
            Control::Posted(id) | Control::Announce(id) | Control::Target(id, _) | Control::Divide(id, _)
                if self.messages.closed_channels.contains(id.stream.channel) => {}
            Control::Reset { channel, spent } => self.on_reset(now, channel, spent, tail, context),
            Control::Note { version } => self.on_note(version, tail, context),
            Control::Target(id, target) => self.on_target(now, id, target, context),
            Control::Settled(id) => self.messages.inbox.on_settled(id, &mut context.events),
            Control::Receipt(receipt) => self.on_receipt(now, receipt, context),
            Control::Posted(upto) => self.messages.outbox.on_posted(upto),
            Control::Announce(upto) => {
                self.messages.inbox.on_announce(upto).into_iter().for_each(|reply| self.queue_control(reply))
            }
            Control::Cancel { id, capacity } => {
                if let Some((op, message)) = self.messages.outbox.on_cancel(id) {
                    self.rdma.writes.forget(id);
                    self.liveness.unstick(|stuck| self.messages.outbox.unacked(stuck).is_none());
                    let failure = Failure::TooLong { message, capacity };
                    context.events.push_back(Event::Failed { op, connection: self.id, failure });
                }
            }
            Control::Divide(_, division) if !division.fits(self.handshake.shards) => {
                self.on_violation(
                    now,
                    Failure::Violation { rule: "it divided a message among unknown shards" },
                    context,
                );
            }
            Control::Divide(id, division) => {
                let reply = self.messages.inbox.on_divide(id, division, &mut context.events);
                self.reply(now, reply, context);
            }
            Control::Accept(id) => {
                let (accepted, connection, stream) = (self.messages.outbox.on_accept(id), self.id, id.stream);
                context.events.extend(accepted.map(|(op, division)| Event::Divided {
                    op,
                    connection,
                    stream,
                    division,
                }));
            }
            Control::Demand(demand) => self.grants.account.on_demand(demand),
        }
    }
}

#[derive(Default)]
struct Contents {
    data: bool,
    close: bool,
}

/// Checks every frame, and gathers what the acknowledgement depends on.
#[inline]
fn survey<'a>(
    header: Header,
    frames: impl Iterator<Item = Option<Frame<'a>>>,
    arrival: Arrival,
    stalled: bool,
) -> Result<(Received, Contents), Discard> {
    let mut contents = Contents::default();
    let mut received = Received {
        number: header.number,
        ack_now: header.ack_now,
        eliciting: header.ack_now,
        ends_small_message: false,
        steered: arrival.steered,
        stalled,
        marked_bytes: 0,
    };
    for frame in frames {
        match frame.ok_or(Discard::Malformed)? {
            Frame::Ack(_) | Frame::Grant(_) => {}
            Frame::Data(data, payload) => {
                (received.eliciting, contents.data) = (true, true);
                let len = payload.len() as u64;
                received.ends_small_message = data.total <= EAGER_MAX.max(len) && data.offset + len == data.total;
                received.marked_bytes = if arrival.congestion_experienced { payload.len() as u32 } else { 0 };
            }
            Frame::Close(_) | Frame::Abandon(_) => (received.eliciting, contents.close) = (true, true),
            Frame::Control(..) | Frame::Unknown => received.eliciting = true,
        }
    }
    Ok((received, contents))
}
