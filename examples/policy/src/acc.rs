//! After ACC (Zhang et al., NSDI 2024): the series of acknowledgements gives a link's rate and the excess in its queue.
//!
//! Packets are conserved, so what is in flight beyond the pipe is queued. The source halts for just the time that this
//! takes to drain, and goes on at the rate of the acknowledgements. ACC is for lossless Ethernet, whose switches tell
//! congested flows from victims; here an ECN mark or a loss is the signal, and every flow that gets one counts as congested.

use std::time::Duration;

use braid::policy::{Builtin, Feedback, Instant, Lane, PathId, Paths, Permit, Policy};

/// Growth in each period without congestion starts at this share, and doubles up to the whole.
const FIRST_STEP: f64 = 1.0 / 64.0;

#[derive(Default)]
pub struct Acc {
    /// In bytes a second.
    rate: f64,
    step: f64,
    release: Instant,
    charged: u64,
    /// Packets from before this say nothing of the present rate.
    resumed: Instant,
    /// The period's start, the bytes acknowledged in it, and whether any met congestion.
    period: Option<(Instant, f64, bool)>,
    paths: Builtin,
}

impl Policy for Acc {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        if self.step == 0.0 {
            self.rate = 65536.0 / lane.smoothed_rtt.as_secs_f64();
        }
        let owed = lane.sent - std::mem::replace(&mut self.charged, lane.sent);
        self.release += Duration::from_secs_f64(owed as f64 / self.rate);
        if self.release > lane.now {
            return Permit::At(self.release);
        }
        self.release = lane.now;
        Permit::Send(((self.rate * lane.min_rtt.as_secs_f64() / 16.0) as u64).min(32 << 10))
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.paths.choose_path(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.paths.on_ack(lane, feedback);
        if lane.in_flight + lane.backlog == 0 || feedback.newest_acked < self.resumed {
            self.period.take_if(|_| lane.in_flight == 0);
            return;
        }
        let Some((began, acked, is_congested)) = &mut self.period else {
            return self.period = Some((lane.now, 0.0, false));
        };
        (*acked, *is_congested) =
            (*acked + feedback.acked as f64, *is_congested || feedback.marked > 0 || !feedback.losses.is_empty());
        let elapsed = lane.now - *began;
        if elapsed < lane.min_rtt || *acked < 8.0 * lane.packet as f64 {
            return;
        }
        if *is_congested {
            (self.rate, self.step) = (self.rate.min(*acked / elapsed.as_secs_f64()), FIRST_STEP);
            let halt = (lane.in_flight as f64 / self.rate - lane.min_rtt.as_secs_f64()).max(0.0);
            self.resumed = lane.now + Duration::from_secs_f64(halt);
            self.release = self.resumed;
        } else if lane.backlog > 0 {
            self.step = if self.step == 0.0 { 1.0 } else { (2.0 * self.step).min(1.0) };
            self.rate = (self.rate * (1.0 + self.step)).min(4.0 * *acked / elapsed.as_secs_f64());
        }
        self.period = None;
    }

    fn wants_ecn(&self) -> bool {
        true
    }
}
