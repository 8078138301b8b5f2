//! What a long route's samples are gathered into.

use std::collections::VecDeque;
use std::time::Duration;

use crate::policy::{Instant, Lane};
use crate::tuning::long_haul::{BLOCKS_KEPT, BLOCKS_MIN, LOSS_PACKETS, RETURN_SAMPLES, RETURN_SHARE};

/// The bytes whose fate was learnt in a round or a block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub acked: f64,
    pub lost: f64,
}

impl Tally {
    pub fn share(self) -> f64 {
        self.lost.max(0.0) / (self.acked + self.lost).max(1.0)
    }

    pub fn exceeds(self, share: f64, lane: &Lane) -> bool {
        self.lost > share * (self.acked + self.lost) + LOSS_PACKETS * lane.packet as f64
    }
}

/// One figure of each of the last few blocks.
#[derive(Debug, Default)]
pub(super) struct Recent(VecDeque<f64>);

impl Recent {
    pub fn push(&mut self, figure: f64) {
        self.0.truncate(BLOCKS_KEPT - 1);
        self.0.push_front(figure);
    }

    pub fn median(&self) -> Option<f64> {
        let mut figures = Some(Vec::from(self.0.clone())).filter(|figures| figures.len() >= 2 * BLOCKS_MIN)?;
        Some(*figures.select_nth_unstable_by(self.0.len() / 2, f64::total_cmp).1)
    }
}

/// A few samples in a row: enough for the least of them to show the queue.
#[derive(Debug)]
pub(super) struct Block {
    pub began: Instant,
    pub samples: u32,
    pub least: Duration,
    /// Of the whole round trips, less what [`ReturnQueue`] allowed for.
    pub sum: Duration,
    pub tally: Tally,
}

/// The blocks since the window last moved.
#[derive(Debug, Default)]
pub(super) struct Round {
    /// When its first sampled packet was sent.
    pub first: Option<Instant>,
    /// The lane has been idle since the window moved, so the next burst is seen from its start.
    pub has_rested: bool,
    pub tally: Tally,
    /// Of what it has acknowledged, the bytes that were sent at its window.
    pub fresh: f64,
    /// The last block's queue in seconds, and its bytes a second.
    pub last: Option<(f64, f64)>,
    /// Each block's queue. Their median ignores a host's pause.
    pub queues: Vec<f64>,
}

/// How long the latest acknowledgements queued, as they do behind the peer's own data.
///
/// That counts as part of the pipe. But when both ways are full, a window that allowed for its typical length alone would
/// move all of it to its own way as soon as it shrank, and overflow there.
#[derive(Debug, Default)]
pub(super) struct ReturnQueue([Duration; RETURN_SAMPLES]);

impl ReturnQueue {
    pub fn push(&mut self, queued: Duration) {
        self.0.rotate_right(1);
        self.0[0] = queued;
    }

    /// The part of it that the window follows at once.
    pub fn allowed(&self) -> Duration {
        self.0.into_iter().min().unwrap_or_default().mul_f64(RETURN_SHARE)
    }
}
