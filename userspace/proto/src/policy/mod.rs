//! How fast a lane sends, and where.
//!
//! A [`Policy`] decides; the protocol around it keeps messages exact whatever it decides. To change one hook and keep
//! the rest, hold a [`Builtin`] and call it from the others.

mod backoff;
mod balance;
mod builtin;
mod cubic;
mod dctcp;
mod eqds;
mod floor;
mod long_haul;
mod loss_guard;
mod names;
mod overflow;
mod pacer;
mod scavenger;
mod spill;
mod swift;
mod window;

use std::time::Duration;

pub use builtin::Builtin;
pub use names::{Balancing, Congestion, UnknownPolicy};
pub(crate) use window::queue_budget;

use crate::Class;
pub use crate::ids::PathId;
pub use crate::paths::Paths;
pub use crate::time::Instant;

/// The decisions of one lane: four hooks, called for each chunk and acknowledgement, and not for each packet.
pub trait Policy: Send + 'static {
    /// Whether the next chunk may go, and how large it may be. It is asked whenever data waits, and again after each
    /// acknowledgement or credit.
    fn chunk_size(&mut self, lane: &Lane) -> Permit;

    /// The path for the chunk that was just permitted.
    fn choose_path(&mut self, paths: &mut Paths) -> PathId;

    /// Learns what was delivered, what was lost and how long it took.
    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback);

    /// The receiver allows [`Lane::sent`] to reach `granted`. Only called if [`Policy::wants_credit`].
    fn on_credit(&mut self, granted: u64) {
        let _ = granted;
    }

    /// Whether data goes out ECN-capable, so that [`Feedback::marked`] can count.
    fn wants_ecn(&self) -> bool {
        false
    }

    /// Whether the receiver is asked for credit.
    fn wants_credit(&self) -> bool {
        false
    }
}

impl Policy for Box<dyn Policy> {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        (**self).chunk_size(lane)
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        (**self).choose_path(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        (**self).on_ack(lane, feedback);
    }

    fn on_credit(&mut self, granted: u64) {
        (**self).on_credit(granted);
    }

    fn wants_ecn(&self) -> bool {
        (**self).wants_ecn()
    }

    fn wants_credit(&self) -> bool {
        (**self).wants_credit()
    }
}

/// A policy's answer to a lane that has data to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Permit {
    /// Send a chunk of up to this many bytes, rounded down to whole packets but at least one.
    Send(u64),
    /// Ask again at this time.
    At(Instant),
    /// Ask again after the next acknowledgement or credit.
    Blocked,
}

/// A lane as its policy sees it. Sizes are bytes of payload.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lane {
    /// The time of this call.
    pub now: Instant,
    /// Sent, and neither acknowledged nor lost. A tiny packet counts for a few hundred bytes, as it does in a queue.
    pub in_flight: u64,
    /// Sent since the lane began, repeats included.
    pub sent: u64,
    /// Ready to send.
    pub backlog: u64,
    /// The payload of a full packet.
    pub packet: u64,
    /// The moving average of the round trip, over all paths.
    pub smoothed_rtt: Duration,
    /// The least round trip so far, or zero before the first.
    pub min_rtt: Duration,
    /// How many peers are sending to the receiver in this class or a higher one, at least 1.
    pub senders: u16,
    /// What can wait unread at the receiver without loss.
    pub peer_buffer: u64,
    /// What sending has lately cost this host's CPU, in seconds a byte. Zero in the simulator.
    pub send_cost: f64,
    /// Whom the lane should give way to. It may change between any two calls.
    pub class: Class,
    /// A scheduler chose the class.
    pub(crate) scheduled: bool,
    /// The host sends on so many lanes that this one's state leaves the cache between its turns.
    pub(crate) crowded: bool,
    /// Some path has lately been far slower than the rest.
    pub(crate) uneven: bool,
}

impl Lane {
    fn is_long(&self) -> bool {
        self.min_rtt >= crate::tuning::lane::LONG_RTT
    }
}

/// What one acknowledgement or loss timer revealed. Sizes are bytes of payload.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Feedback {
    /// Newly acknowledged.
    pub acked: u64,
    /// When the newest of that was sent.
    pub newest_acked: Instant,
    /// Arrived with ECN's CE mark.
    pub marked: u64,
    /// Packets newly given up for lost.
    pub losses: Vec<Loss>,
    /// Packets reported in `losses` before, which turned out to be only late.
    pub recovered: Vec<Loss>,
    /// Round trips, usually one for each chunk.
    pub samples: Vec<Sample>,
    /// Paths that delivered a chunk without falling behind the others, where no clean sample says so.
    pub(crate) kept_up: Vec<PathId>,
}

/// A packet of data that was given up for lost.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// When it was sent.
    pub sent: Instant,
    /// Its payload.
    pub bytes: u64,
}

/// One round trip, less the time that the receiver held the acknowledgement.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The path that the packet took.
    pub path: PathId,
    /// When it was sent.
    pub sent: Instant,
    /// How long it took.
    pub rtt: Duration,
    /// It ended a chunk; otherwise it was a probe or a control packet.
    pub data: bool,
    /// Either host was descheduled meanwhile, so `rtt` says little about the network.
    pub noisy: bool,
    /// The part of `rtt` that the acknowledgement is known to have spent in queues.
    pub(crate) queued_back: Duration,
}

impl Sample {
    /// The round trip without the queues on the way back, which sending less would not shorten.
    fn delay(&self) -> Duration {
        self.rtt.saturating_sub(self.queued_back)
    }
}

impl Feedback {
    pub(crate) fn clear(&mut self) {
        (self.acked, self.marked, self.newest_acked) = (0, 0, Instant::default());
        self.losses.clear();
        self.recovered.clear();
        self.samples.clear();
        self.kept_up.clear();
    }
}

/// The congestion control of a [`Builtin`]. Each method is the [`Policy`]'s of the same name, and `permit` its `chunk_size`.
trait Controller: std::fmt::Debug + Send + Sync {
    fn permit(&mut self, lane: &Lane) -> Permit;

    fn on_ack(&mut self, _lane: &Lane, _feedback: &Feedback) {}

    fn on_credit(&mut self, _granted: u64) {}

    fn wants_ecn(&self) -> bool {
        false
    }

    fn wants_credit(&self) -> bool {
        false
    }

    /// Whether it gives the lane's class its share by itself.
    fn weighs_class(&self) -> bool {
        false
    }
}
