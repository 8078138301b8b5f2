//! Handing each packet to its connection, and asking each connection in turn for its own.

use super::Transport;
use crate::connection::{Context, Receiving, Sending};
use crate::policy::Policy;
pub(super) use crate::tuning::packets::QUANTUM;
use crate::tuning::packets::{CROWD, CROWDED_QUANTUM};
use crate::wire::{Header, HeaderError, Hello, Kind};
use crate::{Arrival, ConnectionId, Discard, Failure, Instant, Placement, Transmit};

pub(super) enum Prediction {
    None,
    Sending(Sending),
    Receiving(Receiving),
}

impl<P: Policy> Transport<P> {
    /// Takes a packet of `len` bytes whose trailer has been verified and removed. `head` is the packet, or at least
    /// the part before its payload.
    pub fn receive(&mut self, now: Instant, head: &[u8], len: usize, arrival: Arrival) -> Result<(), Discard> {
        self.context.stats.packets_received += 1;
        let outcome = self.dispatch(now, head, len, arrival);
        self.context.stats.packets_stray += u64::from(outcome.is_err());
        outcome
    }

    /// A short cut to try before [`receive`](Self::receive). It takes the packet if that only continues the last one's
    /// chunk, as most do, and there are then no events.
    #[inline]
    pub fn receive_expected(&mut self, now: Instant, head: &[u8], len: usize, arrival: Arrival) -> Option<Placement> {
        let Prediction::Receiving(train) = &mut self.train else { return None };
        train.take(now, head, len, arrival).inspect(|_| self.context.stats.packets_received += 1)
    }

    fn dispatch(&mut self, now: Instant, head: &[u8], len: usize, arrival: Arrival) -> Result<(), Discard> {
        match Header::parse(head) {
            Ok(header) if header.kind == Kind::Frames => {
                let id = *self.by_token.get(&header.token).ok_or(Discard::Stray)?;
                let taken =
                    self.with(id, |connection, context| connection.on_packet(now, header, head, len, arrival, context));
                if let Some(train) = taken.ok_or(Discard::Stray)?? {
                    self.train = Prediction::Receiving(train);
                }
                Ok(())
            }
            Ok(header) if header.token.0 == self.context.address.identity.endpoint => {
                let hello = Hello::parse(head, &self.context.address, self.context.settings.key.as_ref());
                self.on_hello(now, &hello.ok_or(Discard::Malformed)?)
            }
            Ok(_) => Err(Discard::Stray),
            Err(HeaderError::Version { theirs, token }) => {
                let id = *self.by_token.get(&token).ok_or(Discard::Stray)?;
                self.fail(id, Failure::Version { theirs });
                Ok(())
            }
            Err(HeaderError::Malformed) => Err(Discard::Malformed),
        }
    }

    /// Writes the next packet's head into `buffer`, which must hold `max_datagram` bytes.
    #[inline]
    pub fn poll_transmit(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        if let Prediction::Sending(train) = &mut self.train
            && let Some(transmit) = train.next(now, buffer)
        {
            return Some(transmit);
        }
        self.take_turns(now, buffer)
    }

    #[inline(never)]
    fn take_turns(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Transmit> {
        self.book_train();
        while let Some(id) = self.turns.current_or_next() {
            let entry = self.entries.get_mut(id).expect("a connection with a turn is not buried");
            let Some(transmit) = entry.connection.poll_transmit(now, buffer, &mut self.context) else {
                (entry.in_turn, entry.deficit) = (false, quantum(&self.context));
                self.end_turn(now, id);
                continue;
            };
            entry.deficit -= transmit.body_len() as i64;
            if let Some(train) = entry.connection.begin_sending(now, &transmit, buffer) {
                self.train = Prediction::Sending(train);
            } else if entry.deficit <= 0 && entry.connection.is_between_chunks() {
                entry.deficit = (entry.deficit + quantum(&self.context)).max(0);
                self.turns.push(id, entry.connection.class());
                self.end_turn(now, id);
            }
            self.context.stats.packets_sent += 1;
            return Some(transmit);
        }
        None
    }

    fn end_turn(&mut self, now: Instant, id: ConnectionId) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        self.activity.note(now, &mut entry.busy, entry.connection.loads_network());
        self.context.crowded = self.activity.busy_connections >= CROWD;
        if entry.connection.withholds_ack() {
            self.withholding = Some(id);
        }
        self.turns.end();
        self.arm(id);
    }

    /// Brings the train's connection up to date. Whatever acts on a connection does this first.
    #[inline]
    pub(super) fn book_train(&mut self) {
        match &self.train {
            Prediction::None => return,
            Prediction::Sending(train) => {
                let entry = self.entries.get_mut(train.connection()).expect("a connection with a turn is not buried");
                entry.deficit -= train.body_len() as i64;
                entry.connection.book_sent(train, &mut self.context);
            }
            Prediction::Receiving(train) => {
                let entry = self.entries.get_mut(train.connection).expect("a connection with a turn is not buried");
                entry.connection.book_received(train, &mut self.context);
            }
        }
        self.train = Prediction::None;
    }
}

fn quantum(context: &Context) -> i64 {
    if context.crowded { CROWDED_QUANTUM } else { QUANTUM }
}
