//! How long to spin before sleeping.
//!
//! Spinning saves a wake-up, which costs tens of microseconds on a VM. But with more ranks than cores it takes the core
//! from the very rank that is being waited for, so it offers the core to others, and stops when it is not paying or when
//! this thread gets preempted.

use std::time::{Duration, Instant};

use crate::engine::tuning::spin::{
    ABSTAIN_MAX, ABSTAIN_MIN, BACKOFF, CROWDING_WINDOW, DISPLACED, FAST_BYTES, FAST_SPIN, FAST_TIME, PREEMPTION,
    SKIPS_MAX, SPIN, YIELD_AFTER, YIELDING_FOR,
};

pub(super) struct Spin {
    /// When the present spin began, and its latest look at the clock.
    spinning: Option<(Instant, Instant)>,
    /// What has moved, since when.
    moved: (usize, Instant),
    fast_until: Instant,
    penalty: u32,
    skips: u32,
    preempted: Option<Instant>,
    yields_until: Instant,
    abstain_until: Instant,
    abstain_for: Duration,
}

impl Spin {
    pub fn new() -> Self {
        Self {
            spinning: None,
            moved: (0, Instant::now()),
            fast_until: Instant::now(),
            penalty: 0,
            skips: 0,
            preempted: None,
            yields_until: Instant::now(),
            abstain_until: Instant::now(),
            abstain_for: ABSTAIN_MIN,
        }
    }

    /// A new wait begins; what the caller did since the last is no preemption.
    pub fn restart(&mut self) {
        self.spinning = None;
    }

    /// `bytes` were sent or received.
    pub fn on_work(&mut self, now: Instant, bytes: usize) {
        let (moved, since) = self.moved;
        self.moved = if now - since < FAST_TIME { (moved + bytes, since) } else { (bytes, now) };
        if self.moved.0 >= FAST_BYTES {
            (self.moved, self.fast_until, self.skips) = ((0, now), now + FAST_TIME, 0);
        }
        if let Some((_, last_look)) = self.spinning.take() {
            self.penalty = 0;
            self.check_preemption(now, last_look);
        }
    }

    /// Whether to look again, after a pass at `now` that found nothing.
    pub fn goes_on(&mut self, now: Instant) -> bool {
        let began = match self.spinning {
            Some((began, last_look)) => {
                self.check_preemption(now, last_look);
                began
            }
            None if now < self.abstain_until => return false,
            None if self.skips > 0 => {
                self.skips -= 1;
                return false;
            }
            None => now,
        };
        let limit = if began < self.fast_until { FAST_SPIN } else { SPIN };
        self.spinning = (now - began < limit).then_some((began, now));
        if self.spinning.is_none() {
            (self.skips, self.penalty) = (self.penalty, (2 * self.penalty + 1).min(SKIPS_MAX));
        }
        self.spinning.is_some()
    }

    /// Passes the time between two looks.
    pub fn pause(&mut self, now: Instant) {
        if now < self.yields_until || self.spinning.is_some_and(|(began, _)| now - began >= YIELD_AFTER) {
            std::thread::yield_now();
            if now.elapsed() >= DISPLACED {
                self.yields_until = now + YIELDING_FOR;
            }
        } else {
            (0..BACKOFF).for_each(|_| std::hint::spin_loop());
        }
    }

    fn check_preemption(&mut self, now: Instant, last_look: Instant) {
        if now - last_look >= PREEMPTION && self.preempted.replace(now).is_some_and(|last| now - last < CROWDING_WINDOW)
        {
            let still_crowded = now < self.abstain_until + 4 * CROWDING_WINDOW;
            self.abstain_for = if still_crowded { (2 * self.abstain_for).min(ABSTAIN_MAX) } else { ABSTAIN_MIN };
            self.abstain_until = now + self.abstain_for;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(10);

    /// Spins with no work until told to sleep, and returns for how long.
    fn fruitless_spin(spin: &mut Spin, now: &mut Instant) -> Duration {
        let began = *now;
        while spin.goes_on(*now) {
            *now += STEP;
        }
        *now - began
    }

    #[test]
    fn spins_that_find_nothing_grow_rare_and_one_success_restores_them() {
        let mut spin = Spin::new();
        let mut now = Instant::now();
        let spun: Duration = (0..160).map(|_| fruitless_spin(&mut spin, &mut now)).sum();
        assert!((10 * SPIN..15 * SPIN).contains(&spun), "{spun:?}");

        while !spin.goes_on(now) {}
        spin.on_work(now + STEP, 64);
        assert_eq!(fruitless_spin(&mut spin, &mut now), SPIN);
    }

    #[test]
    fn only_a_fast_transfer_earns_a_long_spin() {
        for (interval, expected) in [(20 * STEP, FAST_SPIN), (100 * STEP, SPIN)] {
            let (mut spin, mut now) = (Spin::new(), Instant::now());
            for _ in 0..100 {
                now += interval;
                spin.on_work(now, 64 << 10);
            }
            assert_eq!(fruitless_spin(&mut spin, &mut now), expected);
        }
    }

    #[test]
    fn a_thread_that_keeps_being_preempted_stops_spinning_for_a_while() {
        let mut spin = Spin::new();
        let mut now = Instant::now();
        for _ in 0..2 {
            assert!(spin.goes_on(now));
            now += 4 * PREEMPTION;
            spin.on_work(now, 64);
        }
        assert!(!spin.goes_on(now + ABSTAIN_MIN / 2));
        assert!(spin.goes_on(now + ABSTAIN_MAX));
    }
}
