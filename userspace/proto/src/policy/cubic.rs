//! CUBIC (RFC 9438), with one window for all paths.

use super::Controller;
use super::{Feedback, Instant, Lane, Permit, window};

/// The RFC's constants: growth in packets per second cubed, and what is kept at a loss.
const C: f64 = 0.4;
const BETA: f64 = 0.7;

#[derive(Debug)]
pub(super) struct Cubic {
    window: f64,
    /// `None` during slow start.
    epoch: Option<Epoch>,
    gate: window::Gate,
    last_ack: Instant,
}

#[derive(Debug)]
struct Epoch {
    /// The last cut. Packets sent before it cause no further one.
    cut: Instant,
    /// Seconds of window-limited sending since then.
    age: f64,
    plateau: f64,
    seconds_to_plateau: f64,
    /// The window that Reno would have.
    reno: f64,
}

impl Default for Cubic {
    fn default() -> Self {
        Self { window: window::INITIAL, epoch: None, gate: window::Gate::default(), last_ack: Instant::default() }
    }
}

impl Cubic {
    fn cut(&mut self, lane: &Lane) {
        let packet = lane.packet as f64;
        let shrinking = self.epoch.as_ref().is_some_and(|epoch| self.window < epoch.plateau);
        let plateau = if shrinking { self.window * (1.0 + BETA) / 2.0 } else { self.window };
        self.window = (self.window * BETA).max(2.0 * packet);
        let seconds_to_plateau = ((plateau - self.window).max(0.0) / packet / C).cbrt();
        self.epoch = Some(Epoch { cut: lane.now, age: 0.0, plateau, seconds_to_plateau, reno: self.window });
    }

    fn grow(&mut self, lane: &Lane, acked: f64, seconds: f64) {
        let packet = lane.packet as f64;
        let grown = match &mut self.epoch {
            None => self.window + acked,
            Some(epoch) => {
                epoch.age += seconds;
                let ahead = epoch.age + lane.smoothed_rtt.as_secs_f64() - epoch.seconds_to_plateau;
                let target = (epoch.plateau + C * ahead.powi(3) * packet).clamp(self.window, 1.5 * self.window);
                let alpha = if epoch.reno < epoch.plateau { 3.0 * (1.0 - BETA) / (1.0 + BETA) } else { 1.0 };
                epoch.reno += alpha * packet * acked / self.window;
                epoch.reno.max(self.window + (target - self.window) * acked / self.window)
            }
        };
        self.window = grown.min(window::MAX);
    }
}

impl Controller for Cubic {
    fn permit(&mut self, lane: &Lane) -> Permit {
        self.gate.permit(self.window, lane)
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        let elapsed = lane.now - std::mem::replace(&mut self.last_ack, lane.now);
        let cut = self.epoch.as_ref().map_or(Instant::default(), |epoch| epoch.cut);
        if feedback.losses.iter().any(|loss| loss.sent >= cut) {
            self.cut(lane);
        } else if feedback.newest_acked >= cut && self.gate.is_limiting(lane) {
            self.grow(lane, feedback.acked as f64, elapsed.min(lane.smoothed_rtt).as_secs_f64());
        }
    }
}
