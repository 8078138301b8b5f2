//! After Pudica (Wang et al., NSDI 2024): the spread of a paced burst shows how much of the link is in use.
//!
//! Time is cut into frames. A frame's bytes go a little faster than the link is thought to carry them, and the time from
//! its first packet's sending to its last one's acknowledgement, less the bare round trip, is a share of the frame: the
//! bandwidth utilisation ratio. Pudica's frames are a video's; here one is a round trip, and there are no trailing probes.

use std::collections::VecDeque;
use std::time::Duration;

use braid::policy::{Builtin, Feedback, Instant, Lane, PathId, Paths, Permit, Policy};

/// The published values. Above the first, the link counts as well used.
const ALPHA: f64 = 0.85;
const INCREASE: f64 = 0.3;
const DECREASE: f64 = 0.05;
const PACING_GAIN: f64 = 1.25;
const FRAMES_TO_DRAIN: u32 = 3;
const FRAME_MIN: Duration = Duration::from_micros(50);

struct Frame {
    began: Instant,
    last_sent: Instant,
    length: Duration,
    rate: f64,
    sent_before: u64,
    is_full: bool,
    last_arrival: Option<Instant>,
    lost: f64,
}

#[derive(Default)]
pub struct Pudica {
    /// In bytes a second.
    rate: f64,
    best_rate: f64,
    ratio: f64,
    frames: VecDeque<Frame>,
    overfull: u32,
    changed: Instant,
    paths: Builtin,
}

impl Pudica {
    fn judge(&mut self, frame: &Frame, lane: &Lane) {
        let Some(arrival) = frame.last_arrival.filter(|_| frame.is_full && frame.began >= self.changed) else { return };
        let through = (1.0 - frame.lost / (frame.rate * frame.length.as_secs_f64())).max(0.25);
        self.ratio =
            (arrival - frame.began).saturating_sub(lane.min_rtt).div_duration_f64(frame.length).max(0.05) / through;
        self.overfull = if self.ratio > 1.0 { self.overfull + 1 } else { 0 };
        self.best_rate = self.best_rate.max(self.rate);
        if self.overfull >= FRAMES_TO_DRAIN {
            (self.rate, self.overfull) = (ALPHA * self.rate / self.ratio.min(2.0), 0);
        } else if self.ratio <= ALPHA {
            self.rate *= 1.0 + INCREASE * (ALPHA.midpoint(1.0) - self.ratio) / self.ratio;
        } else if self.ratio <= 1.0 {
            self.rate += DECREASE * (self.best_rate - self.rate) / 2.0;
        } else {
            self.rate *= 1.0 - DECREASE;
            return;
        }
        self.changed = lane.now;
    }
}

impl Policy for Pudica {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        let length = lane.min_rtt.max(FRAME_MIN);
        self.rate = self.rate.max(if self.best_rate == 0.0 {
            65536.0 / lane.smoothed_rtt.max(length).as_secs_f64()
        } else {
            1e4
        });
        if self.frames.back().is_none_or(|frame| lane.now >= frame.began + frame.length) {
            let (began, rate, sent_before) = (lane.now, self.rate, lane.sent);
            self.frames.push_back(Frame {
                began,
                last_sent: began,
                length,
                rate,
                sent_before,
                is_full: false,
                last_arrival: None,
                lost: 0.0,
            });
        }
        let frame = self.frames.back_mut().expect("one has begun");
        let used = Duration::from_secs_f64((lane.sent - frame.sent_before) as f64 / frame.rate);
        frame.is_full = used >= frame.length;
        let release = frame.began
            + if frame.is_full { frame.length } else { used.mul_f64(self.ratio.clamp(0.2, 1.0) / PACING_GAIN) };
        if release > lane.now {
            return Permit::At(release);
        }
        frame.last_sent = lane.now;
        Permit::Send(((frame.rate * length.as_secs_f64() / 16.0) as u64).min(32 << 10))
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.paths.choose_path(paths)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        self.paths.on_ack(lane, feedback);
        for frame in &mut self.frames {
            let holds = |sent: Instant| (frame.began..=frame.last_sent).contains(&sent);
            frame.lost +=
                feedback.losses.iter().filter(|loss| holds(loss.sent)).map(|loss| loss.bytes as f64).sum::<f64>();
            if feedback.samples.iter().any(|sample| sample.data && holds(sample.sent)) {
                frame.last_arrival = Some(lane.now);
            }
        }
        while let Some(frame) = self.frames.pop_front_if(|frame| feedback.newest_acked >= frame.began + frame.length) {
            self.judge(&frame, lane);
        }
    }
}
