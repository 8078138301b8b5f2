//! Round-trip estimates, and the timers derived from them.

use std::time::Duration;

use crate::Instant;
use crate::time::nanos;
use crate::tuning::lane::LONG_RTT;

/// Assumed until the first sample: slower than any data centre, so the first probe is rarely wasted.
const INITIAL: u64 = nanos(Duration::from_millis(5));

/// Below this a timer would fire on an ordinary interrupt at the peer.
const PROBE_MIN: u64 = nanos(Duration::from_micros(50));

/// Backing off further only delays recovery from an outage.
const PROBE_MAX: u64 = nanos(Duration::from_millis(100));

/// Routes between two sites differ by less.
const MARGIN_OF_LENGTH: u64 = nanos(Duration::from_millis(8));

/// A host that is preempted just after it has read its clock takes round trips for shorter than they were. On a long route
/// that would pass for the route's length, so a low sample counts only as far as one from another moment bears it out.
#[derive(Debug, Default)]
pub(crate) struct Confirmation {
    at: Instant,
    latest: Duration,
    before: Duration,
}

impl Confirmation {
    #[inline]
    pub fn of(&mut self, now: Instant, rtt: Duration) -> Duration {
        if std::mem::replace(&mut self.at, now) != now {
            self.before = self.latest;
        }
        self.latest = rtt;
        rtt.max(self.before)
    }
}

/// In nanoseconds, since every small message waits for this arithmetic and a `Duration`'s is several times as slow.
#[derive(Debug)]
pub(super) struct Rtt {
    smoothed: u64,
    min: Option<u64>,
    variation: u64,
    /// A slowly fading maximum. It remembers how far paths spread under load, through the quiet between two bursts.
    peak: u64,
    hold: u64,
    pub samples: u8,
    confirmation: Confirmation,
    /// No timer is shorter. A link that repeats by itself gets this long to do it.
    pub patience: Duration,
}

impl Default for Rtt {
    fn default() -> Self {
        Self {
            smoothed: INITIAL,
            min: None,
            variation: INITIAL / 2,
            peak: INITIAL,
            hold: 0,
            samples: 0,
            confirmation: Confirmation::default(),
            patience: Duration::ZERO,
        }
    }
}

impl Rtt {
    /// The weights are RFC 6298's.
    pub fn update(&mut self, now: Instant, rtt: Duration, hold: Duration) {
        let (rtt, confirmed) = (nanos(rtt), nanos(self.confirmation.of(now, rtt)));
        if self.min.is_none() {
            (self.smoothed, self.variation, self.peak) = (rtt, rtt / 2, rtt);
        }
        self.min = Some(self.min.map_or(rtt, |min| min.min(if min >= nanos(LONG_RTT) { confirmed } else { rtt })));
        self.samples = self.samples.saturating_add(1);
        self.variation = (3 * self.variation + self.smoothed.abs_diff(rtt)) / 4;
        self.smoothed = (7 * self.smoothed + rtt) / 8;
        self.peak = (self.peak - self.peak / 128).max(rtt.min(4 * self.smoothed));
        self.hold = (7 * self.hold + nanos(hold).min(PROBE_MAX)) / 8;
    }

    #[inline]
    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    /// The least sample, once there has been one.
    #[inline]
    pub fn min(&self) -> Option<Duration> {
        self.min.map(Duration::from_nanos)
    }

    /// How much later than usual a packet may come. That is a round trip, but of a long route's length only a little.
    #[inline]
    fn margin(&self) -> u64 {
        self.smoothed.saturating_sub(self.min.unwrap_or(0).saturating_sub(MARGIN_OF_LENGTH) * 7 / 8)
    }

    /// How long a packet may trail one that was sent after it on another path.
    #[inline]
    pub fn reordering(&self) -> Duration {
        let spread =
            (self.smoothed + 4 * self.variation).max(self.peak + self.peak / 4).max(self.smoothed + self.margin());
        Duration::from_nanos(spread + self.hold + nanos(self.patience))
    }

    /// How long to wait in silence before the next tail probe.
    #[inline]
    pub fn probe_timeout(&self, probes_unanswered: u32) -> Duration {
        let base = (self.smoothed + (4 * self.variation).max(self.margin()) + self.hold).max(PROBE_MIN);
        let backed_off = base.saturating_mul(1 << probes_unanswered.saturating_sub(1).min(16));
        Duration::from_nanos(backed_off.min(PROBE_MAX.max(2 * self.smoothed)) + nanos(self.patience))
    }
}
