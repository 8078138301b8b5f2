//! What every window-based controller shares.

use super::{Instant, Lane, Permit};
use crate::Class;
use crate::tuning::window::{
    CHUNK_MAX, CHUNKS_PER_WINDOW, CHUNKS_PER_WINDOW_MIN, FULL_CHUNK_LOAD, QUEUE_BUDGET, STRETCH_MAX,
    STRETCHED_CHUNK_SECONDS,
};
pub(super) use crate::tuning::window::{FLOOR_FACTOR, INITIAL, MAX};

pub(super) const CHUNK_LONGEST: f64 = CHUNK_MAX * STRETCH_MAX;

/// The budget at a receiver that can hold `receive_buffer` unread, leaving room there for other packets.
pub(crate) fn queue_budget(receive_buffer: u64) -> u64 {
    QUEUE_BUDGET.min(receive_buffer * 3 / 4)
}

/// The high class queues twice as much, which is more than any other tolerates.
pub(super) fn class_budget(window: f64, lane: &Lane) -> f64 {
    let budget = if lane.class == Class::High { 2 * QUEUE_BUDGET } else { QUEUE_BUDGET };
    (budget as f64 * stretch(window, lane)).min((lane.peer_buffer * 3 / 4) as f64)
}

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
