//! A connection's timers, and the ways in which it ends.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Connection, Context, State};
use crate::policy::Policy;
use crate::time::earliest;
use crate::tuning::ending::{CLOSE_ATTEMPTS, CLOSE_ATTEMPTS_IF_SILENT};
pub(super) use crate::tuning::ending::{CLOSE_INTERVAL_MAX, CLOSE_INTERVAL_MIN};
use crate::{Event, Failure, Instant};

impl<P: Policy> Connection<P> {
    /// Fails every operation and says nothing more to the peer.
    pub fn fail(&mut self, failure: Failure, context: &mut Context) {
        self.state = State::Closed { reminder: None };
        if self.failure.is_some() {
            return;
        }
        let connection = self.id;
        context.events.push_back(Event::Ended { connection, failure: failure.clone() });
        self.leave_carrier(context);
        self.abandon_writes(None, context);
        self.messages.abandon(connection, &failure, &mut context.events);
        context.long_credit -= self.messages.long_credit;
        (self.failure, self.run.chunk, self.signals.controls) = (Some(failure), None, VecDeque::new());
        self.count_as_sender(context);
    }

    /// Fails every operation, and tells the peer `cause`.
    pub fn close(&mut self, now: Instant, failure: Failure, cause: &str, context: &mut Context) {
        if self.failure.is_none() {
            let is_silent = matches!(failure, Failure::Silent { .. });
            self.fail(failure, context);
            // A peer that has not answered gets its hellos for as long as a close is repeated, and may then be told.
            self.begin_closing(now, cause.into(), is_silent);
        }
    }

    fn begin_closing(&mut self, now: Instant, cause: String, is_silent: bool) {
        let attempts_left = if is_silent { CLOSE_ATTEMPTS_IF_SILENT } else { CLOSE_ATTEMPTS };
        self.state = State::Closing { cause, next_close: now, attempts_left, first_close: None, may_remind: is_silent };
    }

    /// Gives up a peer that cannot be told so now.
    pub fn abandon(&mut self, failure: Failure, context: &mut Context) {
        if self.failure.is_none() {
            self.fail(failure, context);
            self.state = State::Closed { reminder: Some("it could not reach this end".into()) };
        }
    }

    /// Tells a peer that was given up and is back, so that it does not wait out a time-out of its own.
    pub(super) fn remind(&mut self, now: Instant) {
        if let State::Closed { reminder } = &mut self.state
            && let Some(cause) = reminder.take()
        {
            self.begin_closing(now, cause, false);
        }
    }

    pub fn restart_timeout(&mut self, now: Instant) {
        self.liveness.restart_timeout(now);
    }

    pub fn set_stopped(&mut self, now: Instant, is_stopped: bool) {
        self.liveness.set_stopped(now, is_stopped);
    }

    pub fn begin_last_call(&mut self, now: Instant) {
        self.liveness.begin_last_call(now, self.rtt(), self.lane.next_number());
        self.signals.ping_owed = true;
    }

    fn rtt(&self) -> Duration {
        self.lane.measured_rtts().map_or(Duration::ZERO, |(smoothed, _)| smoothed)
    }

    pub(super) fn on_violation(&mut self, now: Instant, failure: Failure, context: &mut Context) {
        self.close(now, failure, "it found that this end broke the protocol", context);
    }

    pub fn forgive_silence(&mut self, gap: Duration, now: Instant) {
        self.liveness.forgive(gap, now);
    }

    pub fn deadline(&self, context: &Context) -> Option<Instant> {
        let timeout = context.settings.peer_timeout;
        let expiry = earliest([Some(self.liveness.expiry(timeout)), self.liveness.last_call()]);
        match self.state {
            State::Greeting { next_hello, .. } => earliest([Some(next_hello), expiry]),
            State::Open => {
                let ping = (!self.lane.awaits_ack()).then(|| self.liveness.ping_at(timeout));
                let (sockets, receipts) = (self.sockets_deadline(context), self.tcp.receipts.deadline());
                earliest([
                    self.lane.deadline().map(|due| self.liveness.probe_at(due)),
                    self.run.paced_until,
                    self.rdma.writes.deadline(),
                    sockets,
                    receipts,
                    ping,
                    expiry,
                ])
            }
            State::Closing { next_close, .. } => Some(next_close),
            State::Closed { .. } => None,
        }
    }

    pub fn on_timeout(&mut self, now: Instant, context: &mut Context) {
        let waited = context.settings.peer_timeout;
        let expired = now >= self.liveness.expiry(waited);
        let is_gone = self.liveness.last_call().is_some_and(|end| now >= end);
        match self.state {
            State::Greeting { .. } if expired => self.abandon(Failure::Unreachable { waited }, context),
            State::Greeting { .. } if is_gone => {
                self.abandon(Failure::Unreachable { waited: self.liveness.silence(now) }, context);
            }
            State::Open if is_gone => self.abandon(Failure::Gone, context),
            State::Open if expired => {
                let cause = format!(
                    "it got no answer from this end for {waited:.1?}; unless this end was stopped, check that UDP passes \
                     both ways"
                );
                self.close(now, Failure::Silent { waited }, &cause, context);
            }
            State::Open if self.liveness.is_stalled(now, waited) => {
                let datagram = self.lane.datagram();
                let cause = format!("its datagrams of {datagram} bytes do not arrive; check the MTU of the route");
                self.close(now, Failure::Stalled { datagram }, &cause, context);
            }
            State::Open => {
                self.liveness.on_timeout(now);
                self.watch_carrier(now, context);
                self.watch_sockets(now, context);
                self.signals.ping_owed |= now >= self.liveness.ping_at(waited) && !self.lane.awaits_ack();
                let probe = self.lane.on_timeout(now, &mut context.scratch);
                self.apply_outcomes(now, context);
                if probe {
                    self.start_tail_probe();
                }
            }
            State::Greeting { .. } | State::Closing { .. } | State::Closed { .. } => {}
        }
        let is_greeting = matches!(self.state, State::Greeting { .. });
        let overdue = self.liveness.overdue_since(now, self.rtt(), is_greeting).filter(|_| self.failure.is_none());
        context.events.extend(overdue.map(|since| Event::Overdue { connection: self.id, since }));
    }
}
