//! What every window-based controller shares.

use super::{Instant, Lane, Permit};
use crate::Class;

/// The bytes that all senders to one receiver together keep queued in the network and at that receiver: six full
/// chunks, so that several links stay busy while a host is briefly descheduled.
const QUEUE_BUDGET: u64 = 192 * 1024;

/// The budget at a receiver that can hold `receive_buffer` unread, leaving room there for other packets.
pub(crate) fn queue_budget(receive_buffer: u64) -> u64 {
    QUEUE_BUDGET.min(receive_buffer * 3 / 4)
}

/// The high class queues twice as much, which is more than any other tolerates.
pub(super) fn class_budget(window: f64, lane: &Lane) -> f64 {
    let budget = if lane.class == Class::High { 2 * QUEUE_BUDGET } else { QUEUE_BUDGET };
    (budget as f64 * stretch(window, lane)).min((lane.peer_buffer * 3 / 4) as f64)
}

/// The target's multiple of the floor. Where other traffic makes the floor, this claims a third of its queue.
pub(super) const FLOOR_FACTOR: f64 = 1.25;

/// Two full chunks; one eager message goes without waiting.
pub(super) const INITIAL: f64 = 64.0 * 1024.0;

/// Half of what an acknowledgement can describe at the smallest packet size.
pub(super) const MAX: f64 = 32.0 * 1024.0 * 1024.0;

/// UCCL-Tran's chunk: large enough to spread the cost of a decision, an acknowledgement and a GSO call.
const CHUNK_MAX: f64 = 32.0 * 1024.0;

/// The finer the spraying, the fewer the collisions: on a simulated fat tree at full load, the slowest flow takes about
/// 1.4 times a lone one's time with 16 chunks a window, and 1.2 with this many.
const CHUNKS_PER_WINDOW: f64 = 64.0;

/// But each chunk costs the host, so chunks grow with the share of a core that the lane needs, to full size at this.
const FULL_CHUNK_LOAD: f64 = 0.5;

/// They stay this many to a window all the same, or one chunk on a slow link would hold up the end of a message.
/// They are twice as many while such a link is known.
const CHUNKS_PER_WINDOW_MIN: f64 = 16.0;

/// A fast lane that is short of CPU takes chunks of this long, up to [`STRETCH_MAX`] full ones.
const STRETCHED_CHUNK_SECONDS: f64 = 200e-6;

/// With their headers and an acknowledgement, this many bytes still fit in one GSO send at MTU 1500, 3498 or 9000.
const STRETCH_MAX: f64 = 63_300.0 / CHUNK_MAX;

/// The lane's bytes a second, and the share of a core that sending them takes.
fn rate_and_load(window: f64, lane: &Lane) -> (f64, f64) {
    let rate = window / lane.smoothed_rtt.as_secs_f64().max(1e-9);
    (rate, rate * lane.send_cost)
}

/// The factor by which chunks, and the queue that holds them, exceed their usual limits.
fn stretch(window: f64, lane: &Lane) -> f64 {
    match rate_and_load(window, lane) {
        (rate, load) if load >= FULL_CHUNK_LOAD / 4.0 => {
            (rate * STRETCHED_CHUNK_SECONDS / CHUNK_MAX).clamp(1.0, STRETCH_MAX)
        }
        _ => 1.0,
    }
}

/// The chunk size that suits `window`.
pub(super) fn chunk(window: f64, lane: &Lane) -> u64 {
    let (stretch, (_, load)) = (stretch(window, lane), rate_and_load(window, lane));
    if stretch > 1.0 {
        // Two chunks in flight keep a lane busy, but not if one would be its last, and not if other lanes do it.
        let most = if lane.backlog as f64 <= window || lane.crowded { window } else { window / 2.0 };
        return (CHUNK_MAX * stretch).min(most) as u64;
    }
    let least = if lane.uneven { 2.0 * CHUNKS_PER_WINDOW_MIN } else { CHUNKS_PER_WINDOW_MIN };
    let affordable = (CHUNK_MAX * load / FULL_CHUNK_LOAD).min(window / least);
    (window / CHUNKS_PER_WINDOW).max(affordable).min(CHUNK_MAX) as u64
}

/// Holds a lane to a window, and remembers when it last had to: a window that is not used must not grow.
#[derive(Debug, Default)]
pub(super) struct Gate {
    closed: Instant,
}

impl Gate {
    /// Lets a chunk go while there is any room, so that chunks stay whole.
    pub fn permit(&mut self, window: f64, lane: &Lane) -> Permit {
        if (lane.in_flight as f64) < window {
            return Permit::Send(chunk(window, lane));
        }
        self.closed = lane.now;
        Permit::Blocked
    }

    pub fn is_limiting(&self, lane: &Lane) -> bool {
        lane.now - self.closed <= 2 * lane.smoothed_rtt
    }
}
