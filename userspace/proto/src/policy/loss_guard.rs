//! Telling random loss from a limit, by experiment.
//!
//! A policer drops without any delay, and so does a bad cable. Slowing down cures the first and only wastes the
//! second. When loss is significantly above what is known to be background, the guard sends slower for a
//! short trial. If the loss goes away, it caps the rate near the goodput and probes upward; if not, that loss is
//! background.

use std::time::Duration;

use super::overflow::Overflow;
use super::{Feedback, Instant, Lane};
use crate::tuning::loss_guard::{
    ALARM, BOLD_STEP, CAP_RATE, CLEAN_TRIAL_PACKETS, CYCLE_MAX, FIRST_STEP, FORGET_PACKETS, MEASURE_PACKETS,
    OVERFLOW_TOLERANCE, QUEUED_PACKETS, QUEUED_ROUND_TRIP, ROUND_EXCESS_MAX, SILENCE, TOLERANCE, TRIAL_PACKETS,
    TRIAL_RATE,
};

#[derive(Debug, Default)]
enum State {
    #[default]
    Free,
    Trial {
        cap: f64,
        /// The goodput before the trial.
        goodput: f64,
        is_first: bool,
    },
    Capped {
        cap: f64,
        step: f64,
        /// Alarms in a row that came before the cap had risen again.
        strikes: u32,
    },
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    acked: f64,
    lost: f64,
    busy: Duration,
}

impl Tally {
    fn add(&mut self, other: Self) {
        *self = Self { acked: self.acked + other.acked, lost: self.lost + other.lost, busy: self.busy + other.busy };
    }

    fn loss(&self) -> f64 {
        self.lost.max(0.0) / (self.acked + self.lost).max(1.0)
    }

    fn goodput(&self) -> f64 {
        self.acked / self.busy.as_secs_f64().max(1e-9)
    }
}

#[derive(Debug, Default)]
pub(super) struct LossGuard {
    state: State,
    background: f64,
    /// Bytes lost beyond the tolerance, never below zero (a CUSUM test).
    excess: f64,
    /// When a loss was first found in this round trip, and how far its losses may take `excess`.
    first_loss: Instant,
    excess_max: f64,
    /// Packets sent before the cap last fell say nothing about the new one.
    lowered: Instant,
    /// The measure in progress, and the one before it.
    current: Tally,
    previous: Tally,
    /// Everything since the last alarm, if that was lately.
    cycle: Option<Tally>,
    /// The last feedback, if it left the lane with work.
    busy_since: Option<Instant>,
}

impl LossGuard {
    /// The rate to stay under, in bytes a second.
    pub fn limit(&self, lane: &Lane) -> Option<f64> {
        let queued = lane.smoothed_rtt >= QUEUED_ROUND_TRIP;
        let least = if queued { QUEUED_PACKETS * lane.packet as f64 / lane.smoothed_rtt.as_secs_f64() } else { 0.0 };
        self.cap().map(|cap| cap.max(least))
    }

    fn cap(&self) -> Option<f64> {
        match self.state {
            State::Free => None,
            State::Trial { cap, .. } | State::Capped { cap, .. } => Some(cap),
        }
    }

    /// Moderate loss that a full queue can explain is left to `overflow`.
    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback, overflow: &mut Overflow) {
        let mut news = self.tally(lane, feedback);
        let queue_is_full = overflow.is_near() && self.cap().is_none();
        // Several senders at one full queue need no other explanation.
        if queue_is_full && lane.senders > 1 {
            news.lost = 0.0;
        }
        self.current.add(news);
        self.cycle.iter_mut().for_each(|cycle| cycle.add(news));
        self.cycle.take_if(|cycle| cycle.busy > CYCLE_MAX);
        let packet = lane.packet as f64;
        let tolerated = 1.5 * self.background + if queue_is_full { OVERFLOW_TOLERANCE } else { TOLERANCE };
        if feedback.losses.iter().any(|loss| loss.sent >= self.first_loss) {
            (self.first_loss, self.excess_max) = (lane.now, self.excess + ROUND_EXCESS_MAX * packet);
        }
        self.excess = (self.excess + news.lost - tolerated * (news.acked + news.lost)).clamp(0.0, self.excess_max);
        self.background *= 1.0 - (news.acked / packet / FORGET_PACKETS).min(1.0);

        let measured = self.current.acked >= MEASURE_PACKETS * packet && self.current.busy >= 2 * lane.smoothed_rtt;
        if let State::Trial { goodput, is_first, .. } = self.state {
            let length = if self.current.lost > 0.0 { TRIAL_PACKETS } else { CLEAN_TRIAL_PACKETS };
            if measured && self.current.acked + self.current.lost >= length * packet {
                self.judge(lane, goodput, is_first);
            }
        } else if self.excess > ALARM * packet {
            let mut recent = self.current;
            if !measured {
                recent.add(self.previous);
            }
            if recent.acked < MEASURE_PACKETS * packet {
                return;
            }
            if self.cap().is_none() && overflow.reconsider() {
                self.enter(lane, State::Free);
            } else {
                self.alarm(lane, recent);
            }
        } else if measured {
            self.previous = std::mem::take(&mut self.current);
            self.raise_cap();
        }
    }

    fn tally(&mut self, lane: &Lane, feedback: &Feedback) -> Tally {
        let still_busy = (lane.in_flight + lane.backlog > 0).then_some(lane.now);
        let since = std::mem::replace(&mut self.busy_since, still_busy).unwrap_or(lane.now);
        let bytes = |losses: &[super::Loss]| {
            losses.iter().filter(|loss| loss.sent >= self.lowered).map(|loss| loss.bytes).sum::<u64>() as f64
        };
        let lost = bytes(&feedback.losses) - bytes(&feedback.recovered);
        if feedback.newest_acked < self.lowered && self.current.acked == 0.0 {
            return Tally { lost, ..Tally::default() };
        }
        // Under a cap, a gap of a few packets' time is the pacer's.
        let paced = self.cap().map_or(0.0, |cap| (4.0 * lane.packet as f64 / cap).min(1.0));
        let longest = SILENCE.max(8 * lane.smoothed_rtt) + Duration::from_secs_f64(paced);
        Tally { acked: feedback.acked as f64, lost, busy: (lane.now - since).min(longest) }
    }

    fn alarm(&mut self, lane: &Lane, recent: Tally) {
        // A policer's bucket is empty at each alarm, so the goodput between two is its rate, whatever its burst.
        let goodput = self.cycle.replace(Tally::default()).unwrap_or(recent).goodput();
        let goodput = self.cap().map_or(goodput, |cap| cap.min(goodput));
        let state = match self.state {
            State::Capped { step, strikes, .. } if strikes < 2 || step > 4.0 * FIRST_STEP => {
                let strikes = if step > 4.0 * FIRST_STEP { 0 } else { strikes + 1 };
                State::Capped { cap: CAP_RATE * goodput, step: FIRST_STEP, strikes }
            }
            _ => State::Trial { cap: TRIAL_RATE * goodput, goodput, is_first: true },
        };
        self.enter(lane, state);
    }

    fn judge(&mut self, lane: &Lane, goodput: f64, is_first: bool) {
        let loss = self.current.loss();
        let cured = loss <= self.background / 2.0 + TOLERANCE / 3.0;
        // A first verdict of random loss lifts every limit, so it must hold at a second, lower rate.
        let unproven = is_first && self.background < TOLERANCE / 3.0;
        let state = if cured {
            State::Capped { cap: CAP_RATE * goodput, step: BOLD_STEP, strikes: 0 }
        } else if unproven {
            let goodput = self.current.goodput().min(goodput);
            State::Trial { cap: TRIAL_RATE * goodput, goodput, is_first: false }
        } else {
            self.background = loss;
            State::Free
        };
        self.enter(lane, state);
    }

    fn enter(&mut self, lane: &Lane, state: State) {
        self.state = state;
        self.lowered = lane.now;
        self.excess = 0.0;
        (self.current, self.previous) = Default::default();
    }

    /// Steps grow, so a limit that has gone is left behind within about thirty measures.
    fn raise_cap(&mut self) {
        if let State::Capped { cap, step, .. } = &mut self.state {
            *cap *= 1.0 + *step;
            *step *= 1.2;
            if *step > 1.0 {
                self.state = State::Free;
            }
        }
    }
}
