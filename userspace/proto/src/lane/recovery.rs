//! Turning acknowledgements and silence into deliveries, losses and tail probes.

use std::time::Duration;

use super::Lane;
use super::sent::{Contents, Sent};
use crate::piece::Piece;
use crate::policy::{Feedback, Loss, Policy, Sample};
use crate::tuning::recovery::CONTROL_PACKETS_PER_PROBE;
use crate::wire::{Ack, Control};
use crate::{Instant, PathId};

/// A few packets overtaken on their own path and then delivered switch that test off; real losses switch it back on.
pub(super) const ORDER_TRUST_MAX: i8 = 16;
const ORDER_TRUST_PENALTY: i8 = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Outcome {
    Delivered(Piece),
    Lost(Piece),
    Resend(Control),
}

/// Buffers that all lanes share, so that an acknowledgement allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Scratch {
    pub outcomes: Vec<Outcome>,
    feedback: Feedback,
    packets: Vec<Sent>,
}

impl Scratch {
    /// A chunk's packets become one outcome.
    fn report(&mut self, outcome: Outcome) {
        let merged = match (self.outcomes.last_mut(), outcome) {
            (Some(Outcome::Delivered(last)), Outcome::Delivered(piece))
            | (Some(Outcome::Lost(last)), Outcome::Lost(piece)) => last.extend(piece),
            _ => false,
        };
        if !merged {
            self.outcomes.push(outcome);
        }
    }
}

impl<P: Policy> Lane<P> {
    /// `stalled_at` is when this host last came back from being descheduled. Follow with [`Self::inform_policy`].
    pub fn on_ack(&mut self, now: Instant, ack: &Ack, stalled_at: Instant, scratch: &mut Scratch) {
        if ack.fields.largest >= self.next_number() {
            return;
        }
        self.senders = ack.fields.senders.max(1);
        let marked = ack.fields.marked.wrapping_sub(self.marked);
        if marked.cast_signed() > 0 {
            (self.marked, scratch.feedback.marked) = (ack.fields.marked, marked.into());
        }
        let any_late = self.take_samples(now, ack, stalled_at, &mut scratch.feedback);

        let mut packets = std::mem::take(&mut scratch.packets);
        ack.ranges().rev().for_each(|range| self.flight.acknowledge(range, &mut packets));
        let on_time = packets.len();
        // A close is the last word on what arrived.
        if any_late || ack.closing {
            self.flight.recover(|number| ack.ranges().any(|range| range.contains(&number)), &mut packets);
        }
        let news = !packets.is_empty();
        self.judge_by_order(&packets, &mut scratch.feedback);
        for (index, sent) in packets.drain(..).enumerate() {
            self.on_delivered(now, sent, index >= on_time, scratch);
        }
        scratch.packets = packets;
        self.detect_losses(now, scratch);
        if news {
            self.last_activity = now;
            // While only pings get through, probes keep backing off, or they would use up all that a policer allows.
            if scratch.feedback.acked > 0 || !self.data_is_failing {
                self.probes_unanswered = 0;
            }
        }
    }

    /// Returns whether any sample is of a packet that was given up for lost.
    fn take_samples(&mut self, now: Instant, ack: &Ack, stalled_at: Instant, feedback: &mut Feedback) -> bool {
        let (mut any_late, queued_back) = (false, self.return_delay.queueing(now, ack.fields.clock));
        for sample in ack.samples() {
            let Some((sent, late)) = self.flight.find(sample.number) else { continue };
            any_late |= late;
            let elapsed = now - sent.at;
            let hold = if sample.hold < elapsed { sample.hold } else { Duration::ZERO };
            let rtt = (elapsed - hold).max(Duration::from_nanos(1));
            let noisy = sample.stalled || sent.at < stalled_at;
            // Timers must allow for noise, but one long pause must not slow them for many round trips after it.
            let is_bounded = noisy && self.rtt.min().is_some();
            self.rtt.update(now, if is_bounded { rtt.min(4 * self.rtt.smoothed()) } else { rtt }, hold);
            self.paths.on_sample(sent.path, (!noisy).then_some(rtt), self.rtt.smoothed(), sample.steered);
            let data = matches!(sent.contents, Contents::Data(_));
            let queued_back = queued_back.min(rtt.saturating_sub(self.rtt.min().unwrap_or(rtt)));
            feedback.samples.push(Sample { path: sent.path, sent: sent.at, rtt, data, noisy, queued_back });
        }
        self.acks.is_long = self.is_long();
        any_late
    }

    /// A chunk has no clean sample if a host paused, or its own acknowledgement was lost or overtaken. But no pause
    /// reorders packets: if one that was sent later was acknowledged earlier, its path is slower by at least that lead.
    fn judge_by_order(&mut self, delivered: &[Sent], feedback: &mut Feedback) {
        let (newest, typical) = (self.newest_delivered, self.rtt.smoothed());
        for sent in delivered.iter().filter(|sent| matches!(sent.contents, Contents::Data(piece) if piece.ends_chunk)) {
            self.newest_delivered = self.newest_delivered.max(sent.at);
            let times_it = |sample: &Sample| !sample.noisy && (sample.path, sample.sent) == (sent.path, sent.at);
            if feedback.samples.iter().any(times_it) {
                continue;
            }
            let lag = newest - sent.at;
            if lag <= typical / 2 {
                feedback.kept_up.push(sent.path);
                self.paths.on_kept_up(sent.path);
            } else {
                self.paths.set_rtt(sent.path, typical + lag, typical);
            }
        }
    }

    fn on_delivered(&mut self, now: Instant, sent: Sent, late: bool, scratch: &mut Scratch) {
        if late && self.paths.has_delivered_after(sent.path, sent.number) {
            self.order_trust = (self.order_trust - ORDER_TRUST_PENALTY).max(-ORDER_TRUST_MAX);
        }
        self.mtu.on_delivered(now, sent.datagram);
        self.paths.on_delivered(sent.path, sent.last(), sent.datagram, self.mtu.datagram());
        if let Contents::Data(piece) = sent.contents {
            self.data_is_failing = false;
            let feedback = &mut scratch.feedback;
            feedback.acked += sent.payload();
            feedback.newest_acked = feedback.newest_acked.max(sent.at);
            if late {
                self.missing = self.missing.saturating_sub(1);
                feedback.recovered.push(Loss { sent: sent.at, bytes: sent.payload() });
            }
            scratch.report(Outcome::Delivered(piece));
        }
    }

    fn detect_losses(&mut self, now: Instant, scratch: &mut Scratch) {
        let mut packets = std::mem::take(&mut scratch.packets);
        self.flight.take_lost(now, self.rtt.reordering(), self.order_trust > 0, &mut packets);
        for sent in packets.drain(..) {
            if let Contents::MtuProbe = sent.contents {
                self.mtu.on_probe_lost(now, sent.datagram);
                continue;
            }
            self.paths.on_lost(now, sent.path, sent.number, sent.datagram);
            scratch.outcomes.extend(self.flight.take_controls(sent.number).map(Outcome::Resend));
            if let Contents::Data(piece) = sent.contents {
                self.mtu.on_data_lost(sent.datagram);
                self.order_trust = (self.order_trust + 1).min(ORDER_TRUST_MAX);
                self.missing = if self.has_lost_lately(now) { self.missing.saturating_add(1) } else { 1 };
                (self.last_loss, self.data_is_failing) = (Some(now), true);
                self.lost += sent.payload();
                self.paths.count_lost(sent.path, sent.payload());
                scratch.feedback.losses.push(Loss { sent: sent.at, bytes: sent.payload() });
                scratch.report(Outcome::Lost(piece));
            }
        }
        scratch.packets = packets;
        self.flight.trim();
    }

    /// Returns whether a tail probe is due. Follow with [`Self::inform_policy`].
    pub fn on_timeout(&mut self, now: Instant, scratch: &mut Scratch) -> bool {
        if self.loss_deadline().is_some_and(|deadline| deadline <= now) {
            self.detect_losses(now, scratch);
        }
        let probe = self.probe_deadline().is_some_and(|deadline| deadline <= now);
        if probe {
            (self.last_activity, self.probes_unanswered) = (now, self.probes_unanswered.saturating_add(1));
            for _ in 0..CONTROL_PACKETS_PER_PROBE {
                let Some(carrier) = self.flight.oldest_carrier() else { break };
                scratch.outcomes.extend(self.flight.take_controls(carrier).map(Outcome::Resend));
            }
        }
        probe
    }

    /// Pieces in flight, oldest first, with their paths: what a tail probe may repeat.
    pub fn pieces_in_flight(&self) -> impl Iterator<Item = (Piece, PathId)> {
        self.flight.unsettled().filter_map(|sent| match sent.contents {
            Contents::Data(piece) => Some((piece, sent.path)),
            _ => None,
        })
    }

    /// Tells the policy what the last acknowledgement or timer revealed, once the connection has acted on it.
    pub fn inform_policy(&mut self, now: Instant, backlog: u64, scratch: &mut Scratch) {
        let feedback = &mut scratch.feedback;
        if feedback.acked > 0 || feedback.marked > 0 || !feedback.losses.is_empty() || !feedback.samples.is_empty() {
            let view = self.view(now, backlog);
            self.policy.on_ack(&view, feedback);
        }
        feedback.clear();
    }
}
