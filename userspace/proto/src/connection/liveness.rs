//! Telling a dead peer, or a broken route to a live one, from a peer that is only quiet.

use std::time::Duration;

use crate::Instant;
use crate::ids::PacketNumber;
use crate::piece::Piece;
use crate::tuning::liveness::{LAST_CALL, OVERDUE, PING_INTERVAL_MAX, PINGS_PER_TIMEOUT, STOPPED_INTERVAL};

pub(crate) fn ping_interval(timeout: Duration) -> Duration {
    (timeout / PINGS_PER_TIMEOUT).clamp(Duration::from_nanos(1), PING_INTERVAL_MAX)
}

#[derive(Debug)]
pub(super) struct Liveness {
    last_heard: Instant,
    /// The first packet to ask for an acknowledgement since the last one was answered. A peer can be heard and yet deaf.
    unanswered: Option<(Instant, PacketNumber)>,
    /// When the last of those to be answered was sent.
    pub answered: Instant,
    /// A piece that was lost, when nothing as large has been delivered since.
    stuck: Option<(Instant, Piece)>,
    /// While the peer's process is known to be stopped: when it was last asked.
    stopped: Option<Instant>,
    /// Until then, silence does not count towards the time-out.
    timeout_from: Instant,
    /// The peer is said to be gone. Unless it acknowledges this packet or a later one, it is given up at this time.
    last_call: Option<(Instant, PacketNumber)>,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self {
            last_heard: now,
            unanswered: None,
            answered: now,
            stuck: None,
            stopped: None,
            timeout_from: now,
            last_call: None,
        }
    }

    pub fn on_heard(&mut self, now: Instant) {
        (self.last_heard, self.stopped) = (now, None);
    }

    pub fn set_stopped(&mut self, now: Instant, is_stopped: bool) {
        self.stopped = is_stopped.then_some(now);
    }

    pub fn on_timeout(&mut self, now: Instant) {
        self.stopped = self.stopped.map(|_| now);
    }

    /// When a probe that is `due` should go.
    pub fn probe_at(&self, due: Instant) -> Instant {
        self.stopped.map_or(due, |asked| due.max(asked + STOPPED_INTERVAL))
    }

    pub fn on_asked(&mut self, now: Instant, number: PacketNumber) {
        self.unanswered.get_or_insert((now, number));
    }

    pub fn on_ack(&mut self, largest: PacketNumber) {
        if let Some((sent, _)) = self.unanswered.take_if(|(_, asked)| *asked <= largest) {
            self.answered = sent;
        }
        self.last_call.take_if(|(_, asked)| *asked <= largest);
    }

    pub fn restart_timeout(&mut self, now: Instant) {
        self.timeout_from = now;
    }

    /// `ping` is the number of the next packet.
    pub fn begin_last_call(&mut self, now: Instant, rtt: Duration, ping: PacketNumber) {
        self.last_call.get_or_insert((now + LAST_CALL + 2 * rtt, ping));
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now - self.last_heard
    }

    pub fn last_call(&self) -> Option<Instant> {
        self.last_call.map(|(end, _)| end)
    }

    /// Since when the peer has owed an answer and sent nothing, if that is unusually long.
    pub fn overdue_since(&self, now: Instant, rtt: Duration, is_greeting: bool) -> Option<Instant> {
        let asked = self.unanswered.map(|(since, _)| since).or(is_greeting.then_some(self.last_heard));
        asked.map(|asked| asked.max(self.last_heard)).filter(|&since| now - since >= OVERDUE + 2 * rtt)
    }

    pub fn on_lost(&mut self, now: Instant, piece: Piece) {
        self.stuck.get_or_insert((now, piece));
    }

    /// Forgets the stuck piece if `is_cleared` says that it, or its like, has got through.
    pub fn unstick(&mut self, is_cleared: impl FnOnce(Piece) -> bool) {
        self.stuck.take_if(|(_, piece)| is_cleared(*piece));
    }

    /// After this host was suspended, silence is no evidence against the peer.
    pub fn forgive(&mut self, gap: Duration, now: Instant) {
        let asked = self.unanswered.as_mut().map(|(since, _)| since);
        let lost = self.stuck.as_mut().map(|(since, _)| since);
        for since in [Some(&mut self.last_heard), asked, lost].into_iter().flatten() {
            *since = (*since + gap).min(now);
        }
    }

    pub fn ping_at(&self, timeout: Duration) -> Instant {
        self.last_heard + ping_interval(timeout)
    }

    /// When the peer is given up, unless it is heard and answers first.
    pub fn expiry(&self, timeout: Duration) -> Instant {
        let since = self.unanswered.map_or(self.last_heard, |(since, _)| since.min(self.last_heard));
        since.max(self.timeout_from) + timeout
    }

    /// Since when a packet has gone unanswered, or lost data has not got through.
    pub fn failing_since(&self) -> Option<Instant> {
        crate::time::earliest([self.unanswered.map(|(since, _)| since), self.stuck.map(|(since, _)| since)])
    }

    /// Whether data has failed for a whole time-out to reach a peer that is still heard.
    pub fn is_stalled(&self, now: Instant, timeout: Duration) -> bool {
        self.stuck.is_some_and(|(since, _)| now - since.max(self.timeout_from) >= timeout)
            && now - self.last_heard < timeout / 2
    }
}
