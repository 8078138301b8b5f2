//! How long acknowledgements queue on their way back.
//!
//! In a ring or a chain they wait behind the data of the hop before. That lengthens the round trip, but sending less
//! would not shorten it. The hosts' clocks need not agree: only the excess over the shortest way back is used.

use std::time::Duration;

use crate::Instant;
use crate::tuning::return_delay::{DRIFT, MEMORY};

#[derive(Debug, Default)]
pub(super) struct ReturnDelay {
    /// This clock less the peer's on the shortest way back, and when that was seen.
    shortest: Option<(u32, Instant)>,
}

impl ReturnDelay {
    /// The queueing of an acknowledgement that left when the peer's clock read `clock`.
    pub fn queueing(&mut self, now: Instant, clock: u32) -> Duration {
        let way = (now.as_nanos() as u32).wrapping_sub(clock);
        let excess = |(shortest, at): (u32, Instant)| {
            let allowed = shortest.wrapping_add(((now - at).as_nanos() / DRIFT) as u32);
            u64::try_from(way.wrapping_sub(allowed).cast_signed()).ok().filter(|_| now - at < MEMORY)
        };
        let excess = self.shortest.and_then(excess);
        if excess.is_none() {
            self.shortest = Some((way, now));
        }
        Duration::from_nanos(excess.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    /// What each of 10,000 acknowledgements, a millisecond apart, is taken to have queued.
    fn queueing(parts_per_million: i64, queued: impl Fn(u32) -> Duration) -> Vec<Duration> {
        let mut return_delay = ReturnDelay::default();
        let measure = |index: u32| {
            let left = i64::from(index) * 1_000_000;
            let clock = (3_000_000_000 + left + i64::from(index) * parts_per_million) as u32;
            return_delay.queueing(Instant::from_nanos(left as u64) + 50 * MICRO + queued(index), clock)
        };
        (0..10_000).map(measure).collect()
    }

    #[test]
    fn clocks_that_differ_drift_and_wrap_show_no_queue() {
        for drift in [-200, 0, 200] {
            assert!(queueing(drift, |_| Duration::ZERO).iter().all(Duration::is_zero), "{drift} ppm");
        }
    }

    #[test]
    fn a_queue_is_seen_and_never_overstated() {
        let queued = |index| if index % 100 == 0 { Duration::ZERO } else { 2000 * MICRO };
        for drift in [-200, 0, 200] {
            for (index, found) in (0..).zip(queueing(drift, queued)) {
                assert!(found <= queued(index) && found + 50 * MICRO >= queued(index), "{found:?} at {index}");
            }
        }
    }
}
