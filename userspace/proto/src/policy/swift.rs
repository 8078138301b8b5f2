//! Delay-based congestion control, after Swift (Kumar et al., SIGCOMM 2020).
//!
//! Once a round trip, the median delay is compared with a target. The median ignores one slow path, which is the path
//! choice's problem. The target is a quarter above the floor, plus the time that this lane's share of
//! the queue budget takes to drain; so it scales with the network, and a lane with a smaller window tolerates more
//! delay, which makes shares converge. Loss is left to [`Overflow`] and the [`LossGuard`]. A long route is
//! left to [`LongHaul`].

use std::time::Duration;

use super::Controller;
use super::floor::Floor;
use super::long_haul::LongHaul;
use super::loss_guard::LossGuard;
use super::overflow::Overflow;
use super::pacer::Pacer;
use super::{Feedback, Instant, Lane, Permit, Sample, window};
use crate::tuning::swift::{BETA, DEEPEST_CUT, DELAYS_MAX, PACING_SLACK, START_BUDGETS, START_DELAY, WINDOW_MIN};

#[derive(Debug)]
pub(super) struct Swift {
    window: f64,
    round_start: Instant,
    /// Delays of this round, less the queues on the way back, from packets sent since the window last moved far.
    delays: Vec<Duration>,
    moved: Instant,
    median: Duration,
    /// What the acknowledgements of `delays` spent in queues, in all. The target allows for it.
    queued_back: Duration,
    /// The window held data back in this round, so there is reason to grow it.
    limited: bool,
    /// Neither delay nor loss has yet called for a cut.
    is_starting: bool,
    /// What that has added in this round, which must not compound with the round's own step beyond the start's limit.
    grown: f64,
    /// The most senders that shared the receiver since the lane was last idle, and the window that suited them.
    crowd: Option<(u16, f64)>,
    floor: Floor,
    overflow: Overflow,
    guard: LossGuard,
    pacer: Pacer,
    long_haul: Option<Box<LongHaul>>,
}

impl Default for Swift {
    fn default() -> Self {
        Self {
            window: window::INITIAL,
            round_start: Instant::default(),
            delays: Vec::new(),
            moved: Instant::default(),
            median: Duration::MAX,
            queued_back: Duration::ZERO,
            limited: false,
            is_starting: true,
            grown: 0.0,
            crowd: None,
            floor: Floor::default(),
            overflow: Overflow::default(),
            guard: LossGuard::default(),
            pacer: Pacer::default(),
            long_haul: None,
        }
    }
}

impl Swift {
    fn set_window(&mut self, window: f64, lane: &Lane) {
        self.window = window.min(self.overflow.ceiling()).clamp(WINDOW_MIN * lane.packet as f64, window::MAX);
    }

    /// A step of the window shows only two round trips later, and a first message may be over in ten. So a new lane also
    /// grows by what is acknowledged, until it meets a queue or would fill one.
    fn grow_at_start(&mut self, lane: &Lane, feedback: &Feedback) {
        self.is_starting &= feedback.losses.is_empty();
        if !self.is_starting || lane.backlog == 0 || feedback.samples.is_empty() {
            return;
        }
        let most = START_BUDGETS * window::class_budget(self.window, lane) / f64::from(lane.senders);
        let is_clear = |it: &Sample| !it.noisy && it.delay().div_duration_f64(self.floor.rtt) < START_DELAY;
        if self.window < most && feedback.samples.iter().all(is_clear) {
            self.grown += feedback.acked as f64;
            self.set_window(self.window + feedback.acked as f64, lane);
        }
    }

    fn end_round(&mut self, lane: &Lane) {
        let middle = self.delays.len() / 2;
        self.median = *self.delays.select_nth_unstable(middle).1;
        let (delay, floor, packet) = (self.median.as_secs_f64(), self.floor.rtt.as_secs_f64(), lane.packet as f64);
        let back = std::mem::take(&mut self.queued_back).as_secs_f64() / self.delays.len() as f64;
        let delay = delay + back;
        let share = window::class_budget(self.window, lane) / f64::from(lane.senders);
        let target = window::FLOOR_FACTOR * floor + back + share * delay / self.window;

        let factor = if delay > target {
            (1.0 - BETA * (delay - target) / delay).max(DEEPEST_CUT)
        } else if !self.limited {
            1.0
        } else if delay < 1.1 * floor && self.window >= packet {
            2.0
        } else {
            // Half-way to the window that would meet the target, but at least Swift's one packet.
            (1.0 + (packet / self.window).min(0.125)).max((1.0 + target / delay) / 2.0).min(2.0)
        };
        let before = self.window;
        self.is_starting &= delay <= target;
        self.overflow.on_round(lane, self.floor.rtt, self.median, self.window);
        let grown = std::mem::take(&mut self.grown);
        let most = ((self.window - grown) * factor).max(START_BUDGETS * share).max(self.window);
        self.set_window((self.window * factor).min(most), lane);
        if (self.window / before - 1.0).abs() > 0.125 {
            self.moved = lane.now;
        }
        if lane.senders >= self.crowd.map_or(2, |(senders, _)| senders) {
            self.crowd = Some((lane.senders, self.window));
        }
        self.delays.clear();
        self.round_start = lane.now;
        self.limited = false;
    }
}

impl Controller for Swift {
    fn permit(&mut self, lane: &Lane) -> Permit {
        if let Some(long_haul) = &mut self.long_haul {
            return long_haul.permit(lane);
        }
        let packet = lane.packet as f64;
        // Collectives repeat, so a new burst will probably meet the same crowd, whatever the last one's tail allowed.
        if let Some((_, suited)) = self.crowd.take_if(|_| lane.in_flight == 0) {
            self.window = self.window.min(suited);
        }
        let mut window = self.window;
        if self.floor.is_draining(lane) {
            let unqueued = window * self.floor.rtt.div_duration_f64(self.median).min(1.0);
            window = window.min((unqueued / 2.0).max(2.0 * packet));
        }
        if lane.in_flight as f64 >= window {
            self.limited = true;
            return Permit::Blocked;
        }
        let (rate, slack) = if window < packet {
            self.limited = true;
            (Some(window / lane.smoothed_rtt.as_secs_f64()), Duration::ZERO)
        } else {
            (self.guard.limit(lane), PACING_SLACK)
        };
        if let Some(release) = self.pacer.delay(lane, rate, slack) {
            return Permit::At(release);
        }
        let burst = rate.map_or(u64::MAX, |rate| (rate * PACING_SLACK.as_secs_f64()) as u64);
        Permit::Send(window::chunk(window, lane).min(burst))
    }

    fn weighs_class(&self) -> bool {
        self.long_haul.is_some()
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        if lane.is_long() {
            return self.long_haul.get_or_insert_with(|| Box::new(LongHaul::new(lane))).on_ack(lane, feedback);
        }
        self.long_haul = None;
        self.overflow.on_ack(lane, feedback, self.window);
        self.set_window(self.window, lane);
        self.guard.on_ack(lane, feedback, &mut self.overflow);
        for sample in feedback.samples.iter().filter(|sample| !sample.noisy) {
            self.floor.observe(sample.delay());
            if sample.data && sample.sent >= self.moved.max(self.floor.drained) && self.delays.len() < DELAYS_MAX {
                self.delays.push(sample.delay());
                self.queued_back += sample.queued_back;
            }
        }
        self.grow_at_start(lane, feedback);
        // A round is one whole round trip of samples, so that the fastest path alone cannot end it.
        if self.delays.is_empty() {
            self.round_start = lane.now;
        } else if lane.now - self.round_start >= lane.smoothed_rtt {
            self.end_round(lane);
        }
    }
}
