//! Loss-based control, for a queue that overflows before the delay reaches its target: a shallow one, or one that TCP
//! fills.
//!
//! A queue that has held more cannot be overflowing now. So a loss counts only while the delay is over half the highest
//! that this lane has seen; under random loss the window settles at half its queue instead of collapsing.

use std::time::Duration;

use super::spill::Spill;
use super::{Feedback, Instant, Lane, window};
use crate::tuning::overflow::{CEILING_MIN_PACKETS, FULL_INCREASE_PACKETS, INCREASE, KEPT, LONG_ROUND_TRIP, QUEUED};

#[derive(Debug)]
pub(super) struct Overflow {
    /// The most that the window may be.
    ceiling: f64,
    /// How many were sending to the receiver when the ceiling was last set.
    senders: u16,
    /// The last cut, and the bytes found lost of the window before it.
    cut: Instant,
    window_at_cut: f64,
    lost: f64,
    /// The ceiling to go back to, if all of that was only late.
    ceiling_at_cut: f64,
    /// The lowest round trip, and the highest and latest medians of a round.
    lowest: Duration,
    highest: Duration,
    latest: Duration,
    /// The delay at which the last feedback's losses came, if they were heavy. `latest` may be long out of date.
    spilled_at: Option<Duration>,
    spill: Spill,
    /// Seconds of the latest delay that the hosts' own work can account for.
    own_delay: f64,
    /// While the highest is in doubt: what it was, and what it was lowered to.
    doubted: Option<(Duration, Duration)>,
}

impl Default for Overflow {
    fn default() -> Self {
        let unknown = Duration::ZERO;
        Self {
            ceiling: f64::INFINITY,
            senders: 1,
            cut: Instant::default(),
            window_at_cut: 0.0,
            lost: 0.0,
            ceiling_at_cut: f64::INFINITY,
            lowest: Duration::MAX,
            highest: unknown,
            latest: unknown,
            spilled_at: None,
            spill: Spill::default(),
            own_delay: 0.0,
            doubted: None,
        }
    }
}

impl Overflow {
    pub fn ceiling(&self) -> f64 {
        self.ceiling
    }

    /// Whether a loss now is put down to a full queue.
    pub fn is_near(&self) -> bool {
        let delay = self.latest.max(self.spilled_at.unwrap_or_default());
        delay.as_secs_f64() > QUEUED * self.lowest.as_secs_f64() + self.own_delay && 2 * delay >= self.highest
    }

    /// Cuts once for the losses of one round trip: to [`KEPT`], or to what got through if that is less, down to half.
    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback, window: f64) {
        self.lowest = feedback.samples.iter().map(|sample| sample.rtt).fold(self.lowest, Duration::min);
        self.spilled_at = self.spill.on_ack(lane, feedback, window);
        if self.lost > 0.0 && !feedback.recovered.is_empty() {
            self.forgive(feedback);
        }
        if feedback.losses.is_empty() || !self.is_near() {
            return;
        }
        if feedback.losses.iter().any(|loss| loss.sent >= self.cut) {
            (self.cut, self.window_at_cut, self.lost) = (lane.now, window, 0.0);
            self.ceiling_at_cut = self.ceiling;
        }
        // The first packet is left out, since it is most of a small window.
        self.lost += feedback.losses.iter().map(|loss| loss.bytes as f64).sum::<f64>();
        let through = 1.0 - (self.lost - lane.packet as f64) / self.window_at_cut;
        self.ceiling = self.ceiling.min(self.window_at_cut * through.clamp(0.5, KEPT));
        self.ceiling = self.ceiling.max(CEILING_MIN_PACKETS * lane.packet as f64 / f64::from(lane.senders));
        self.senders = lane.senders;
    }

    /// A lane that meets another's queue sees its round trip jump, and takes packets that trail for lost.
    fn forgive(&mut self, feedback: &Feedback) {
        let of_last_cut = feedback.recovered.iter().filter(|late| late.sent < self.cut);
        self.lost -= of_last_cut.map(|late| late.bytes as f64).sum::<f64>();
        if self.lost <= 0.0 {
            (self.lost, self.ceiling) = (0.0, self.ceiling.max(self.ceiling_at_cut));
        }
    }

    pub fn on_round(&mut self, lane: &Lane, floor: Duration, median: Duration, window: f64) {
        self.own_delay = lane.send_cost * (window + window::INITIAL);
        // It takes two rounds to raise the highest, since a paused host can make one.
        self.highest = self.highest.max(median.min(self.latest));
        (self.lowest, self.latest) = (self.lowest.min(floor), median);
        // Senders that finish leave their part of the receiver's queue to the rest.
        self.ceiling *= f64::from(std::mem::replace(&mut self.senders, lane.senders)) / f64::from(lane.senders);
        let packet = lane.packet as f64;
        let increase = INCREASE * median.div_duration_f64(LONG_ROUND_TRIP).max(1.0);
        self.ceiling += increase * packet.min(self.ceiling / FULL_INCREASE_PACKETS) / f64::from(lane.senders);
    }

    /// Loss is heavy and no full queue seems to explain it; but the highest delay may have been a paused host's. The
    /// first time, this takes the present delay for the highest and returns true. If loss then goes on at half that
    /// delay, it was no overflow, and the highest comes back.
    pub fn reconsider(&mut self) -> bool {
        match self.doubted.take() {
            Some((was, lowered)) if self.highest <= lowered + lowered / 2 => {
                self.highest = was.max(self.highest);
                false
            }
            _ => {
                self.doubted = Some((std::mem::replace(&mut self.highest, self.latest), self.latest));
                self.is_near()
            }
        }
    }
}
