//! When to take the program off a veth, and when to put it back.
//!
//! With any program attached, veth copies every packet before running it, also those that it passes, and a steered one is
//! copied again into its frame. That buys half the latency, and costs a third of the rate. Real drivers make no such copy.

use std::time::{Duration, Instant};

/// One look at the sockets that finds this much has met bulk: it is more than a message that gains from AF_XDP.
const BULK_BYTES: u64 = 48 << 10;

/// The program goes once this much bulk has come within this time, which is 1.3 Gb/s. A slower flow has CPU to spare.
const LEAVING_BYTES: u64 = 4 << 20;
const LEAVING_TIME: Duration = Duration::from_millis(25);

/// It returns after this many small arrivals in a row, which have by then lost about what loading it again takes.
const RETURNING_ARRIVALS: u32 = 500;

pub(super) struct Recess {
    since: Instant,
    bulk: u64,
    small_arrivals: u32,
    is_on: bool,
}

impl Recess {
    pub(super) fn new(now: Instant) -> Self {
        Self { since: now, bulk: 0, small_arrivals: 0, is_on: false }
    }

    /// The small arrivals that follow will be its acknowledgements.
    #[inline]
    pub(super) fn on_bulk_sent(&mut self) {
        self.small_arrivals = 0;
    }

    /// Notes what one look found. If the program should now leave or return, says whether it should be attached.
    #[inline]
    pub(super) fn on_arrival(&mut self, now: Instant, bytes: u64) -> Option<bool> {
        if bytes >= BULK_BYTES {
            return self.on_bulk(now, bytes);
        }
        self.small_arrivals = self.small_arrivals.saturating_add(1);
        self.change_if(now, self.is_on && self.small_arrivals >= RETURNING_ARRIVALS)
    }

    /// Likewise. A program costs TCP more, since the veth's other end loses its segmentation offload.
    pub(super) fn on_tcp(&mut self, now: Instant, bytes: u64) -> Option<bool> {
        self.on_bulk(now, 3 * bytes)
    }

    fn on_bulk(&mut self, now: Instant, bytes: u64) -> Option<bool> {
        if now.saturating_duration_since(self.since) > LEAVING_TIME {
            (self.since, self.bulk) = (now, 0);
        }
        (self.bulk, self.small_arrivals) = (self.bulk + bytes, 0);
        self.change_if(now, !self.is_on && self.bulk >= LEAVING_BYTES)
    }

    #[inline]
    fn change_if(&mut self, now: Instant, changes: bool) -> Option<bool> {
        changes.then(|| {
            *self = Self { is_on: !self.is_on, ..Self::new(now) };
            !self.is_on
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The changes that `count` arrivals of `bytes` bring, one in each `micros`.
    fn arrive(recess: &mut Recess, now: &mut Instant, count: u32, bytes: u64, micros: u64) -> Vec<bool> {
        let mut arrive = |_| {
            *now += Duration::from_micros(micros);
            recess.on_arrival(*now, bytes)
        };
        (0..count).filter_map(&mut arrive).collect()
    }

    #[test]
    fn only_fast_bulk_sends_the_program_away_and_only_a_long_run_of_small_arrivals_brings_it_back() {
        let now = &mut Instant::now();
        let recess = &mut Recess::new(*now);
        assert_eq!(arrive(recess, now, 5000, 32 << 10, 50), []);
        assert_eq!(arrive(recess, now, 5000, 64 << 10, 1000), []);
        assert_eq!(arrive(recess, now, 5000, 64 << 10, 100), [false]);
        for _ in 0..10 {
            assert_eq!(arrive(recess, now, 400, 64, 20), []);
            assert_eq!(arrive(recess, now, 1, 64 << 10, 20), []);
            assert_eq!(arrive(recess, now, 400, 64, 20), []);
            recess.on_bulk_sent();
        }
        assert_eq!(arrive(recess, now, 5000, 64, 20), [true]);
    }
}
