//! One socket of the placement lane: its chunks, and a window that keeps its delay near a target.

use std::collections::VecDeque;
use std::time::Duration;

use super::Route;
use crate::lane::Outcome;
use crate::limits::{CHUNK_MAX, CUT};
use crate::piece::Piece;
use crate::tuning::socket::{REPLACED_AFTER, WINDOW_INITIAL, WINDOW_MIN};
use crate::{Instant, PathReport, PathState};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Closed,
    Dialling,
    Open,
    /// Since then its chunks count as lost, and it gets no more until it has delivered them.
    Stalled(Instant),
}

#[derive(Debug)]
struct Chunk {
    number: u64,
    piece: Piece,
    sent: Instant,
}

#[derive(Debug)]
pub(super) struct Socket {
    pub state: State,
    chunks: VecDeque<Chunk>,
    last_number: u64,
    pub in_flight: u64,
    window: u64,
    /// That of its latest chunk to arrive.
    pub delay: Duration,
    /// When its oldest chunk was first found late, and when that was last looked into.
    doubted: Option<(Instant, Instant)>,
    /// Payload bytes, with those of the sockets that it replaced.
    pub sent: u64,
    pub lost: u64,
}

impl Default for Socket {
    fn default() -> Self {
        Self {
            state: State::Closed,
            chunks: VecDeque::new(),
            last_number: 0,
            in_flight: 0,
            window: WINDOW_INITIAL,
            delay: Duration::ZERO,
            doubted: None,
            sent: 0,
            lost: 0,
        }
    }
}

impl Socket {
    pub fn is_usable(&self) -> bool {
        self.state == State::Open
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.window
    }

    /// One late chunk does not mark a socket that has earned a large window: it would get no other to clear it.
    pub fn excess_delay(&self, target: Duration) -> Duration {
        if self.window > WINDOW_INITIAL { Duration::ZERO } else { self.delay.saturating_sub(target) }
    }

    pub fn chunk_len(&self) -> u64 {
        (self.window / 2).min(CHUNK_MAX) / CUT * CUT
    }

    /// Returns the number of the chunk before, or 0.
    pub fn push(&mut self, now: Instant, number: u64, piece: Piece) -> u64 {
        self.chunks.push_back(Chunk { number, piece, sent: now });
        self.in_flight += u64::from(piece.len);
        self.sent += u64::from(piece.len);
        std::mem::replace(&mut self.last_number, number)
    }

    /// Returns the delay of the newest chunk that this settles, unless it had been given up.
    pub fn on_receipt(
        &mut self,
        now: Instant,
        number: u64,
        route: Route,
        outcomes: &mut Vec<Outcome>,
    ) -> Option<Duration> {
        let (target, least) = (route.target(), WINDOW_MIN * u64::from(route.weight()));
        let (held, mut newest) = (self.in_flight, None);
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.number <= number) {
            self.in_flight -= u64::from(chunk.piece.len);
            outcomes.push(Outcome::Delivered(chunk.piece));
            newest = Some(chunk.sent);
        }
        (self.delay, self.doubted) = (now - newest?, None);
        if let State::Stalled(_) = self.state {
            if self.chunks.is_empty() {
                (self.state, self.window) = (State::Open, (self.window / 2).max(least));
            }
            return None;
        }
        // Over a round trip the window at most doubles, or halves.
        let error = (target.as_secs_f64() - self.delay.as_secs_f64()) / target.max(self.delay).as_secs_f64();
        let change = (held - self.in_flight) as f64 * error.max(-0.5);
        self.window = self.window.saturating_add_signed(change as i64).clamp(least, route.window());
        Some(self.delay)
    }

    pub fn deadline(&self, patience: Duration) -> Option<Instant> {
        match (self.state, self.doubted) {
            (State::Stalled(since), _) => Some(since + REPLACED_AFTER * patience),
            // The looks grow rare while the peer is away.
            (_, Some((first, last))) => Some(last + (patience / 2).max((last - first).min(Duration::from_secs(1)))),
            _ => self.chunks.front().map(|chunk| chunk.sent + patience),
        }
    }

    /// Whether a packet that was sent after the oldest chunk was found late has been `answered`.
    pub fn is_overtaken(&mut self, now: Instant, answered: Instant) -> bool {
        let first = self.doubted.map_or(now, |(first, _)| first);
        self.doubted = Some((first, now));
        answered >= first
    }

    /// Counts its chunks as lost.
    pub fn give_up(&mut self, now: Instant, outcomes: &mut Vec<Outcome>) {
        if self.is_usable() {
            (self.state, self.lost) = (State::Stalled(now), self.lost + self.in_flight);
            outcomes.extend(self.chunks.iter().map(|chunk| Outcome::Lost(chunk.piece)));
        }
    }

    pub fn close(&mut self) {
        *self = Self { sent: self.sent, lost: self.lost, ..Self::default() };
    }

    pub fn report(&self) -> PathReport {
        let rtt = Some(self.delay).filter(|delay| !delay.is_zero());
        let state = match self.state {
            State::Stalled(_) => PathState::Quarantined,
            _ if rtt.is_some() => PathState::Usable,
            _ => PathState::Untried,
        };
        PathReport { state, rtt, bytes_sent: self.sent, bytes_lost: self.lost }
    }
}
