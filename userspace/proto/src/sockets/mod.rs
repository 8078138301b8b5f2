//! The placement lane: chunks in flight on a set of TCP sockets.
//!
//! The kernel repairs loss and the NIC cuts segments, so this lane only decides which socket takes the next chunk, and
//! how much each may hold. Like the datagram lane it knows nothing of messages, and reports pieces delivered or lost.

mod choice;
mod receipts;
mod socket;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use self::choice::Choice;
pub(crate) use self::receipts::Receipts;
use self::socket::{Socket, State};
use crate::lane::Outcome;
use crate::limits::{CHUNK_MAX, SOCKETS_MAX};
use crate::piece::Piece;
use crate::tuning::sockets::{DIALS_MAX, PATIENCE_MIN, REST_MAX, REST_MIN, WINDOW, WINDOW_TIME};
use crate::wire::ChunkHeader;
use crate::{Instant, PathReport, SocketId};

/// What the driver is asked to do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    Dial(SocketId),
    Close(SocketId),
}

#[derive(Debug, Default)]
pub(crate) struct Sockets {
    sockets: Vec<Socket>,
    pub requests: VecDeque<Request>,
    last_number: u64,
    /// The moving average of the time from a chunk's sending to its receipt.
    typical: Duration,
    failures: u32,
    rests_until: Instant,
}

/// The network, as the datagram lane has found it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub min_rtt: Duration,
    /// Its class must leave room for a higher one.
    pub gives_way: bool,
    pub is_high: bool,
    /// The most sockets to use.
    pub paths: usize,
}

impl Route {
    /// The delay at which a socket's window stops growing. Lower classes keep the queues shorter, and so give way.
    fn target(self) -> Duration {
        2 * self.min_rtt + self.weight() * Duration::from_micros(if self.gives_way { 250 } else { 1000 })
    }

    /// Shares of a link follow what each job has queued.
    fn weight(self) -> u32 {
        if self.is_high { 2 } else { 1 }
    }

    fn window(self) -> u64 {
        WINDOW * (1 + self.min_rtt.div_duration_f32(WINDOW_TIME) as u64)
    }

    /// Each socket holds a little whatever the delay, so a class that gives way has few.
    fn sockets(self) -> usize {
        self.paths.min(if self.gives_way { 2 } else { SOCKETS_MAX })
    }
}

impl Sockets {
    pub fn in_flight(&self) -> u64 {
        self.sockets.iter().filter(|socket| socket.is_usable()).map(|socket| socket.in_flight).sum()
    }

    /// Payload bytes since the lane began.
    pub fn sent(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.sent).sum()
    }

    pub fn lost(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.lost).sum()
    }

    pub fn report(&self) -> Vec<PathReport> {
        self.sockets.iter().map(Socket::report).collect()
    }

    pub fn has_usable(&self) -> bool {
        self.sockets.iter().any(Socket::is_usable)
    }

    /// The socket for the next chunk and the most that it takes, unless all are full. One more is opened when it is
    /// their paths that hold them back, and not the window of the whole lane.
    pub fn choose(&mut self, now: Instant, route: Route) -> Option<(SocketId, u64)> {
        if self.in_flight() >= route.window() {
            return None;
        }
        let usable = || self.sockets.iter().enumerate().filter(|(_, socket)| socket.is_usable());
        let with_room = usable().filter(|(_, socket)| socket.has_room());
        // Short chunks keep to one socket, where they share a system call.
        let best = with_room.min_by_key(|(_, it)| (it.excess_delay(route.target()), it.in_flight / (CHUNK_MAX / 2)));
        let chosen = best.map(|(id, socket)| (SocketId(id as u8), socket.chunk_len()));
        let wants_another = match best {
            None => usable().all(|(_, socket)| socket.delay >= route.target()),
            // Clouds cap each flow at a rate that shows in no delay, so a full chunk should have a socket to itself.
            Some((_, socket)) => socket.in_flight >= CHUNK_MAX && self.dials() == 0,
        };
        if wants_another {
            self.dial(now, route);
        }
        chosen
    }

    fn dials(&self) -> usize {
        self.sockets.iter().filter(|socket| socket.state == State::Dialling).count()
    }

    pub fn dial(&mut self, now: Instant, route: Route) {
        if now < self.rests_until || self.dials() >= if self.has_usable() { DIALS_MAX } else { 1 } {
            return;
        }
        let free = self.sockets.iter().position(|socket| socket.state == State::Closed).unwrap_or(self.sockets.len());
        if free < route.sockets() {
            self.sockets.resize_with(self.sockets.len().max(free + 1), Socket::default);
            self.sockets[free].state = State::Dialling;
            self.requests.push_back(Request::Dial(SocketId(free as u8)));
        }
    }

    pub fn on_opened(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id.index()).filter(|socket| socket.state == State::Dialling) {
            socket.state = State::Open;
        }
    }

    /// The socket could not be opened, or broke.
    pub fn on_closed(&mut self, now: Instant, id: SocketId, outcomes: &mut Vec<Outcome>) {
        if let Some(socket) = self.sockets.get_mut(id.index()).filter(|socket| socket.state != State::Closed) {
            socket.give_up(now, outcomes);
            socket.close();
            // A flap or a new path set ends many at once, which is one failure.
            if now >= self.rests_until {
                self.rests_until = now + REST_MIN.saturating_mul(1 << self.failures.min(16)).min(REST_MAX);
                self.failures = self.failures.saturating_add(1);
            }
        }
    }

    pub fn on_sent(&mut self, now: Instant, id: SocketId, piece: Piece) -> ChunkHeader {
        // A cipher's key lasts for so many numbers, and a chunk is as much work for it as many datagrams.
        self.last_number += 1 + u64::from(piece.len >> 14);
        let previous = self.sockets[id.index()].push(now, self.last_number, piece);
        ChunkHeader { socket: id, number: self.last_number, previous, receipt: None }
    }

    /// Every chunk of the socket up to `number` has arrived.
    pub fn on_receipt(&mut self, now: Instant, id: SocketId, number: u64, route: Route, outcomes: &mut Vec<Outcome>) {
        let Some(socket) = self.sockets.get_mut(id.index()) else { return };
        if let Some(delay) = socket.on_receipt(now, number, route, outcomes) {
            self.typical = if self.typical.is_zero() { delay } else { (7 * self.typical + delay) / 8 };
            self.failures = 0;
        }
    }

    fn patience(&self, route: Route) -> Duration {
        (3 * self.typical).max(4 * route.target()).max(PATIENCE_MIN)
    }

    pub fn deadline(&self, route: Route) -> Option<Instant> {
        self.sockets.iter().filter_map(|socket| socket.deadline(self.patience(route))).min()
    }

    /// A socket that is late while a later packet is `answered` has its chunks sent again, and is replaced unless it catches up.
    /// Returns whether the peer should be pinged, to tell that from a pause of its own.
    pub fn on_timeout(&mut self, now: Instant, answered: Instant, route: Route, outcomes: &mut Vec<Outcome>) -> bool {
        let (patience, mut ping) = (self.patience(route), false);
        for index in 0..self.sockets.len() {
            let (id, socket) = (SocketId(index as u8), &mut self.sockets[index]);
            if socket.deadline(patience).is_none_or(|deadline| now < deadline) {
                continue;
            } else if !socket.is_usable() {
                self.requests.push_back(Request::Close(id));
                self.on_closed(now, id, outcomes);
            } else if socket.is_overtaken(now, answered) {
                socket.give_up(now, outcomes);
            } else {
                ping = true;
            }
        }
        ping
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_that_break_together_are_one_failure_and_each_later_one_doubles_the_wait() {
        let route = Route { min_rtt: Duration::ZERO, gives_way: false, is_high: false, paths: SOCKETS_MAX };
        let (mut sockets, mut now) = (Sockets::default(), Instant::default());
        let all = || (0..SOCKETS_MAX as u8).map(SocketId);
        for id in all() {
            sockets.dial(now, route);
            sockets.on_opened(id);
        }
        for wait in [1, 2, 4].map(Duration::from_millis) {
            all().for_each(|id| sockets.on_closed(now, id, &mut Vec::new()));
            sockets.dial(now + wait / 2, route);
            assert_eq!(sockets.dials(), 0);
            now += wait;
            sockets.dial(now, route);
            assert_eq!(sockets.dials(), 1);
        }
    }
}
