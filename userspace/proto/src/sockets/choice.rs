//! Whether bulk goes in datagrams or by sockets, measured on the job's own traffic.
//!
//! Datagrams are the better where the network is the limit, and sockets where the CPU is. So the one in use is timed in
//! rounds, and now and then the other gets a few.

use std::time::Duration;

use crate::Instant;
use crate::tuning::choice::{
    FAST, GAP_FIRST, GAP_MAX, GAP_MIN, LONGER, MARGIN, ROUND_BYTES, ROUND_TIME, ROUND_TRIPS, ROUNDS, SLOW_GAP,
};

#[derive(Debug, Default)]
pub(crate) struct Choice {
    prefers_sockets: bool,
    is_on_trial: bool,
    /// Since when bulk has been in flight and not counted.
    busy_since: Option<Instant>,
    round: (u64, Duration),
    /// Of the way in use.
    rates: [f64; ROUNDS],
    rounds: u32,
    /// The other way's when it was last used, or 0.
    other_rate: f64,
    gap: u32,
    /// Of the message that last brought a trial forward.
    message_len: u64,
}

impl Choice {
    pub fn uses_sockets(&self) -> bool {
        self.prefers_sockets != self.is_on_trial
    }

    fn rate(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f64::max)
    }

    /// Whether the other way should be tried: it is time, or the one in use has fallen well behind what the other did.
    pub fn wants_trial(&self) -> bool {
        let gap = if self.other_rate == 0.0 && self.rate() < FAST { SLOW_GAP } else { self.gap };
        let is_behind = 2.0 * self.rate() < self.other_rate;
        !self.is_on_trial && self.rounds >= ROUNDS as u32 && (self.rounds >= gap || is_behind)
    }

    pub fn begin_trial(&mut self) {
        self.is_on_trial = true;
        self.swap();
    }

    fn swap(&mut self) {
        (self.other_rate, self.rates, self.rounds, self.round) = (self.rate(), [0.0; ROUNDS], 0, Default::default());
    }

    pub fn on_sent(&mut self, now: Instant, message_len: u64) {
        if message_len >= LONGER * self.message_len && !self.prefers_sockets && !self.is_on_trial {
            (self.message_len, self.rounds, self.gap) = (message_len.max(1), 0, 0);
        }
        self.busy_since.get_or_insert(now);
    }

    /// `is_busy` says that more is in flight or ready to go.
    pub fn on_delivered(&mut self, now: Instant, bytes: u64, is_busy: bool, rtt: Duration) {
        let Some(since) = std::mem::replace(&mut self.busy_since, is_busy.then_some(now)) else { return };
        let (bytes, time) = (self.round.0 + bytes, self.round.1 + (now - since));
        if bytes < ROUND_BYTES || time < ROUND_TIME.max(ROUND_TRIPS * rtt) {
            self.round = (bytes, time);
            return;
        }
        self.rates[self.rounds as usize % ROUNDS] = bytes as f64 / time.as_secs_f64();
        (self.rounds, self.round) = (self.rounds.saturating_add(1), Default::default());
        if self.is_on_trial && self.rounds == ROUNDS as u32 {
            self.is_on_trial = false;
            if self.rate() > MARGIN * self.other_rate {
                (self.prefers_sockets, self.gap) = (!self.prefers_sockets, GAP_MIN);
            } else {
                self.gap = (4 * self.gap).clamp(GAP_FIRST, GAP_MAX);
                self.swap();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends so many MiB where datagrams and sockets do these Gb/s. Returns the share that went by sockets.
    fn share(choice: &mut Choice, now: &mut Instant, mib: u32, gbit: [f64; 2]) -> f64 {
        share_of(1 << 20, choice, now, mib, gbit)
    }

    fn share_of(message_len: u64, choice: &mut Choice, now: &mut Instant, mib: u32, gbit: [f64; 2]) -> f64 {
        let mut by_sockets = 0;
        for _ in 0..mib {
            if choice.wants_trial() {
                choice.begin_trial();
            }
            choice.on_sent(*now, message_len);
            by_sockets += u32::from(choice.uses_sockets());
            *now += Duration::from_secs_f64(f64::from(8 << 20) / gbit[usize::from(choice.uses_sockets())] / 1e9);
            choice.on_delivered(*now, 1 << 20, false, Duration::ZERO);
            // Time with nothing to send does not count.
            *now += Duration::from_secs(1);
        }
        f64::from(by_sockets) / f64::from(mib)
    }

    #[test]
    fn the_faster_way_gets_nearly_all_and_the_answer_follows_the_network() {
        let (choice, now) = (&mut Choice::default(), &mut Instant::default());
        assert!(share(choice, now, 200, [12.0, 40.0]) > 0.9);
        assert!(share(choice, now, 20_000, [12.0, 40.0]) > 0.99);
        assert!(share(choice, now, 200, [10.0, 2.0]) < 0.1);
        assert!(share(choice, now, 20_000, [10.0, 10.5]) < 0.01);
        share(choice, now, 20_000, [10.0, 20.0]);
        assert!(share(choice, now, 1000, [10.0, 20.0]) > 0.9);
    }

    #[test]
    fn longer_messages_get_a_trial_of_their_own() {
        let (choice, now) = (&mut Choice::default(), &mut Instant::default());
        assert!(share_of(32 << 10, choice, now, 1000, [8.0, 7.0]) < 0.05);
        assert!(share_of(256 << 10, choice, now, 100, [8.0, 16.0]) > 0.9);
    }

    #[test]
    fn a_slow_network_is_left_to_datagrams_at_first_and_is_tried_in_the_end() {
        let (choice, now) = (&mut Choice::default(), &mut Instant::default());
        assert_eq!(share(choice, now, 1000, [0.1, 0.4]), 0.0);
        assert!(share(choice, now, 1000, [0.1, 0.4]) > 0.9);
    }
}
