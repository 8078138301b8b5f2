//! Priority where switches give none: a second window, which holds a lower class to a lower delay.
//!
//! A higher class keeps a shared queue above that delay, so this window shrinks within a few round trips, to the little
//! that its class is guaranteed. When the queue goes, round trips are short and it doubles in each. It caps whichever
//! controller the lane has, and leaves loss to that.

use std::time::Duration;

use super::{Feedback, Instant, Lane, Permit, window};
use crate::Class;
use crate::tuning::scavenger::{CHUNKS_PER_WINDOW_MIN, GROWTH, JOB_MEMORY, RATE_BYTES, RATE_HALF_LIFE, SAMPLES};

/// What a class may keep queued.
#[derive(Clone, Copy)]
struct Allowance {
    /// The share of the queue budget that it may fill while nothing higher runs, as time at the lane's best rate.
    tolerated: f64,
    /// The most that this may come to: a lane that has always had to yield does not know what the network can carry.
    delay_max: Duration,
    /// The share of the budget that it keeps queued whatever the delay. It also makes equal lanes converge.
    guaranteed: f64,
    /// How long the lowest round trip is remembered. A queue that outlasts this is TCP's, and becomes the floor.
    memory: Duration,
}

/// Each class tolerates half the queue of the one above it, the least that keeps them apart under a host's jitter.
/// Background has less: in the lab, a quarter lengthens a small collective's tail, and an eighth leaves links idle.
fn allowance(lane: &Lane) -> Option<Allowance> {
    let (tolerated, micros, guaranteed, memory) = match lane.class {
        Class::Background => (0.1875, 750, 1.0 / 64.0, Duration::MAX),
        Class::Low => (0.5, 3000, 1.0 / 48.0, JOB_MEMORY),
        Class::Normal if lane.scheduled => (1.0, 6000, 1.0 / 24.0, JOB_MEMORY),
        Class::Normal | Class::High => return None,
    };
    Some(Allowance { tolerated, delay_max: Duration::from_micros(micros), guaranteed, memory })
}

#[derive(Debug)]
pub(super) struct Scavenger {
    window: f64,
    gate: window::Gate,
    delays: [Duration; SAMPLES],
    next_delay: usize,
    /// The lowest round trip of all, of the last period and of this one.
    lowest: [Duration; 3],
    period_start: Instant,
    /// In bytes a second.
    best_rate: f64,
    measure_start: Instant,
    measured: u64,
}

impl Default for Scavenger {
    fn default() -> Self {
        Self {
            window: window::INITIAL,
            gate: window::Gate::default(),
            delays: [Duration::ZERO; SAMPLES],
            next_delay: 0,
            lowest: [Duration::MAX; 3],
            period_start: Instant::default(),
            best_rate: 0.0,
            measure_start: Instant::default(),
            measured: 0,
        }
    }
}

impl Scavenger {
    /// What `controller` permits, within this window. One packet may always be in flight.
    #[inline]
    pub fn permit(&mut self, lane: &Lane, controller: impl FnOnce() -> Permit) -> Permit {
        if allowance(lane).is_none() {
            return controller();
        }
        let Permit::Send(own) = self.gate.permit(self.window, lane) else { return Permit::Blocked };
        match controller() {
            Permit::Send(bytes) => Permit::Send(bytes.min(own).min((self.window / CHUNKS_PER_WINDOW_MIN) as u64)),
            other => other,
        }
    }

    /// The floor and the rate are measured in every class, so that a change of class takes hold at once.
    pub fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.measure_rate(lane, feedback.acked);
        for sample in feedback.samples.iter().filter(|sample| !sample.noisy) {
            self.observe_floor(lane.now, sample.rtt);
            if sample.data {
                // The way back counts too. Without it a busy host's late reads widen the window, and in the lab the
                // bursts that follow triple a small collective's tail.
                self.delays[self.next_delay] = sample.rtt;
                self.next_delay = (self.next_delay + 1) % SAMPLES;
            }
        }
        if let Some(allowance) = allowance(lane) {
            self.adjust(lane, allowance, feedback.acked as f64);
        }
    }

    fn measure_rate(&mut self, lane: &Lane, acked: u64) {
        self.measured += acked;
        if self.measured >= RATE_BYTES && lane.now - self.measure_start > lane.smoothed_rtt {
            let span = lane.now - std::mem::replace(&mut self.measure_start, lane.now);
            let faded = self.best_rate * (-span.div_duration_f64(RATE_HALF_LIFE)).exp2();
            self.best_rate = faded.max(std::mem::take(&mut self.measured) as f64 / span.as_secs_f64());
        }
    }

    fn observe_floor(&mut self, now: Instant, rtt: Duration) {
        if now >= self.period_start + JOB_MEMORY {
            (self.lowest[1], self.lowest[2], self.period_start) = (self.lowest[2], Duration::MAX, now);
        }
        (self.lowest[0], self.lowest[2]) = (self.lowest[0].min(rtt), self.lowest[2].min(rtt));
    }

    /// Over one round trip, this scales the window by the target over the delay.
    fn adjust(&mut self, lane: &Lane, allowance: Allowance, acked: f64) {
        let mut delays = self.delays;
        let delay = delays.select_nth_unstable(SAMPLES / 2).1.as_secs_f64();
        if delay == 0.0 {
            return;
        }
        let [ever, last, current] = self.lowest;
        let floor = if allowance.memory > JOB_MEMORY { ever } else { last.min(current) };
        let budget = window::queue_budget(lane.peer_buffer) as f64;
        let tolerated = (allowance.tolerated * budget / self.best_rate).min(allowance.delay_max.as_secs_f64());
        let guaranteed = allowance.guaranteed * budget / f64::from(lane.senders) * delay / self.window;
        let error = (window::FLOOR_FACTOR * floor.as_secs_f64() + tolerated + guaranteed) / delay - 1.0;
        if error < 0.0 {
            self.window = (self.window + acked * error).max(lane.packet as f64 / 2.0);
        } else if self.gate.is_limiting(lane) {
            self.window = (self.window + acked * (GROWTH * error).min(1.0)).min(window::MAX);
        }
    }
}
