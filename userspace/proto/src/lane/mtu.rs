//! Finding the largest datagram that gets through, by probing (in the manner of RFC 8899).
//!
//! ICMP is not needed: it is often filtered, and AF_XDP would not see its effect on the kernel's routes.

use std::time::Duration;

use crate::Instant;
use crate::limits::{CUT, DATAGRAM_MIN};
use crate::tuning::mtu::{LOSSES_TO_DOUBT, LOSSES_TO_FAIL, PROBES_AT_ONCE, RETRY_MAX, RETRY_MIN};
use crate::wire::DATA_OVERHEAD;

/// A datagram size, counted in cuts of payload, since no size between two is of use.
type Cuts = u16;

const fn cuts(datagram: usize) -> Cuts {
    ((datagram - DATA_OVERHEAD) / CUT as usize) as Cuts
}

const fn datagram(cuts: Cuts) -> u16 {
    cuts * CUT as u16 + DATA_OVERHEAD as u16
}

const BASE: Cuts = cuts(DATAGRAM_MIN);

/// What a 1500-byte hop carries: the likeliest answer after the ceiling.
const ETHERNET: Cuts = cuts(1472);

#[derive(Debug)]
struct Trial {
    size: Cuts,
    to_send: u8,
    lost: u8,
}

#[derive(Debug)]
pub(super) struct Mtu {
    current: Cuts,
    ceiling: Cuts,
    /// The largest size not yet ruled out.
    upper: Cuts,
    trial: Option<Trial>,
    retry_at: Instant,
    retry_after: Duration,
    large_losses: u32,
}

impl Mtu {
    /// `max_datagram` is the smaller of the two ends' limits.
    pub fn new(max_datagram: usize) -> Self {
        let ceiling = cuts(max_datagram.max(DATAGRAM_MIN));
        let mut mtu = Self {
            current: BASE,
            ceiling,
            upper: ceiling,
            trial: None,
            retry_at: Instant::default(),
            retry_after: RETRY_MIN,
            large_losses: 0,
        };
        mtu.search(Instant::default());
        mtu
    }

    /// For a link that is known to carry `datagram`, so that no search is needed.
    pub fn known(datagram: usize) -> Self {
        let size = cuts(datagram);
        Self { current: size, ceiling: size, upper: size, trial: None, ..Self::new(datagram) }
    }

    pub fn datagram(&self) -> u16 {
        datagram(self.current)
    }

    pub fn payload(&self) -> u64 {
        u64::from(self.current) * CUT
    }

    fn try_size(&mut self, size: Cuts) {
        self.trial = Some(Trial { size, to_send: PROBES_AT_ONCE, lost: 0 });
    }

    fn search(&mut self, now: Instant) {
        if self.current >= self.upper {
            self.trial = None;
            self.retry_at = now + self.retry_after;
        } else if self.upper == self.ceiling {
            self.try_size(self.ceiling);
        } else if (self.current + 1..=self.upper).contains(&ETHERNET) {
            self.try_size(ETHERNET);
        } else {
            self.try_size((self.current + self.upper).div_ceil(2));
        }
    }

    /// The size of a probe to send now. Only a `busy` lane repeats its search.
    pub fn next_probe(&mut self, now: Instant, busy: bool) -> Option<u16> {
        if self.trial.is_none() && self.current < self.ceiling && busy && now >= self.retry_at {
            self.retry_after = (2 * self.retry_after).min(RETRY_MAX);
            self.upper = self.ceiling;
            self.search(now);
        }
        let trial = self.trial.as_mut().filter(|trial| trial.to_send > 0)?;
        trial.to_send -= 1;
        Some(datagram(trial.size))
    }

    #[inline]
    pub fn on_delivered(&mut self, now: Instant, size: u16) {
        if size >= self.datagram() {
            self.large_losses = 0;
        }
        if let Some(trial) = self.trial.as_ref().filter(|trial| size >= datagram(trial.size)) {
            self.current = trial.size;
            self.search(now);
        }
    }

    /// A packet is only found lost once a later one is delivered, so an outage rules nothing out.
    pub fn on_probe_lost(&mut self, now: Instant, size: u16) {
        let Some(trial) = self.trial.as_mut().filter(|trial| size == datagram(trial.size)) else { return };
        trial.lost += 1;
        trial.to_send += 1;
        if trial.lost == LOSSES_TO_FAIL {
            self.upper = trial.size - 1;
            if self.current > self.upper {
                (self.current, self.retry_after) = (BASE, RETRY_MIN);
            }
            self.search(now);
        }
    }

    pub fn on_data_lost(&mut self, size: u16) {
        if size > datagram(BASE) && size <= self.datagram() {
            self.large_losses += 1;
            if self.large_losses >= LOSSES_TO_DOUBT && self.trial.is_none() {
                self.large_losses = 0;
                self.try_size(self.current);
            }
        }
    }
}
