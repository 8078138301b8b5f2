//! Finding out about one peer.
//!
//! A connection is held to it, whose end is the first sign of its death. While the peer is overdue, new connections
//! follow, each from another port, since any one may be on a dead path or NIC. Where TCP has never got through,
//! datagrams draw ICMP's "port unreachable" from a host whose process is gone.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use braid_proto::{Address, Rail, public_name};
use mio::Token;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockType, recv, send};

use super::socket::{self, Counted, Sockets};
use super::{HOLD, KNOCK};
use crate::Presence;
use crate::engine::tuning::probe::{
    ANSWER_LIFE, ANSWER_TIME, ANSWER_TIME_MAX, HANG_UP_LIFE, HELD_AFTER, KNOCK_INTERVAL, KNOCKING_TIME, REDIALS,
};

pub(super) struct Probe {
    token: Token,
    /// The peer's NICs, and the number of the one to call.
    rails: Vec<Rail>,
    rail: usize,
    port: Option<u16>,
    name: u64,
    /// It is on this host.
    is_local: bool,
    /// It has given its name, so a refusal is its own host's and not a firewall's.
    has_answered: bool,
    call: Option<Call>,
    /// When its host last closed a connection that had been held.
    hung_up: Option<Instant>,
    redials: u8,
    answer_time: Duration,
    knocking: Option<Knocking>,
    news: Option<Presence>,
    /// The last news of this silence. To repeat it would wake the engine for nothing.
    told: Option<Presence>,
}

struct Call {
    stream: Counted,
    since: Instant,
    is_answered: bool,
}

struct Knocking {
    datagrams: Counted,
    next: Instant,
    until: Instant,
}

impl Probe {
    pub fn new(now: Instant, token: Token, peer: Address, sockets: &Sockets) -> Self {
        let mut probe = Self {
            token,
            rails: peer.rails()[..1].into(),
            rail: 0,
            port: peer.presence_port(),
            name: public_name(&peer),
            is_local: false,
            has_answered: false,
            call: None,
            hung_up: None,
            redials: REDIALS,
            answer_time: ANSWER_TIME,
            knocking: None,
            news: None,
            told: None,
        };
        if sockets.count() < socket::budget() {
            probe.dial(now, sockets);
        }
        probe
    }

    pub fn take_news(&mut self) -> Option<Presence> {
        self.news.take().filter(|&news| self.told.replace(news) != Some(news) || news == Presence::Gone)
    }

    pub fn on_overdue(&mut self, now: Instant, mut rails: Vec<Rail>, sockets: &Sockets) {
        rails.truncate(sockets.nics.len());
        (self.rail, self.rails) = (self.rail % rails.len(), rails);
        (self.redials, self.answer_time, self.told) = (REDIALS, ANSWER_TIME, None);
        self.call.take_if(|call| call.is_answered);
        self.knock(now, KNOCKING_TIME, sockets);
        self.ask(now, sockets);
    }

    pub fn ask(&mut self, now: Instant, sockets: &Sockets) {
        self.knock(now, Duration::ZERO, sockets);
        match &self.call {
            Some(call) if call.is_answered && now - call.since < ANSWER_LIFE => {}
            Some(call) if !call.is_answered && now - call.since < self.answer_time => {}
            Some(call) if !call.is_answered && self.is_accepted() => {
                call.stream.keep_alive_often(true);
                self.news = Some(Presence::Stopped);
            }
            Some(call) if !call.is_answered => {
                self.answer_time = (self.answer_time + ANSWER_TIME).min(ANSWER_TIME_MAX);
                self.on_no_answer();
                self.dial(now, sockets);
                if self.hung_up.take().is_some_and(|at| now - at < HANG_UP_LIFE) {
                    self.news = Some(Presence::Gone);
                }
            }
            _ => self.dial(now, sockets),
        }
    }

    fn dial(&mut self, now: Instant, sockets: &Sockets) {
        self.call = None;
        if sockets.count() >= 2 * socket::budget() {
            return;
        }
        let local = sockets.connect_locally(self.name, self.token);
        self.is_local |= local.is_ok();
        let stream = match self.port {
            _ if self.is_local => local,
            Some(port) => self.connect(SockType::Stream, port, sockets),
            None => return,
        };
        match stream {
            Ok(stream) => self.call = Some(Call { stream, since: now, is_answered: false }),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => self.on_refused(now, sockets),
            Err(_) => self.on_no_answer(),
        }
    }

    fn connect(&self, kind: SockType, port: u16, sockets: &Sockets) -> io::Result<Counted> {
        sockets.connect(kind, None, (self.rail, None), SocketAddr::new(self.rails[self.rail].ip, port), self.token)
    }

    fn on_no_answer(&mut self) {
        (self.call, self.news, self.rail) = (None, Some(Presence::Unknown), (self.rail + 1) % self.rails.len());
        self.knocking.take_if(|_| self.rails.len() > 1);
    }

    pub fn on_ready(&mut self, now: Instant, sockets: &Sockets) {
        if self.knocking.as_ref().is_some_and(|it| read(&it.datagrams, &mut []) == Err(Errno::ECONNREFUSED)) {
            self.on_port_unreachable();
        }
        let mut name = [0; 8];
        while let Some(call) = &mut self.call {
            match read(&call.stream, &mut name) {
                Err(Errno::EAGAIN) => return,
                Ok(8) if !call.is_answered && u64::from_le_bytes(name) == self.name => {
                    call.stream.keep_alive_often(false);
                    // If this fails, so does the next read.
                    let _ = send(call.stream.socket.as_raw_fd(), &[HOLD], MsgFlags::MSG_NOSIGNAL);
                    (call.is_answered, self.has_answered, self.knocking) = (true, true, None);
                    (self.news, self.hung_up) = (Some(Presence::Running), None);
                    self.call.take_if(|_| sockets.count() > socket::budget());
                }
                // Another process has its port.
                Ok(1..) | Err(Errno::ECONNREFUSED) => self.on_refused(now, sockets),
                Ok(0) if call.is_answered && now - call.since >= HELD_AFTER => {
                    self.hung_up = Some(now);
                    self.on_closed(now, sockets);
                }
                Ok(0) | Err(Errno::ECONNRESET) => self.on_closed(now, sockets),
                Err(_) => self.on_no_answer(),
            }
        }
    }

    fn on_closed(&mut self, now: Instant, sockets: &Sockets) {
        let Some(call) = self.call.take() else { return };
        if now - call.since >= ANSWER_LIFE {
            self.redials = REDIALS;
        }
        if self.redials > 0 {
            self.redials -= 1;
            self.dial(now, sockets);
        } else if !call.is_answered {
            // A proxy, such as Docker's, accepts first and finds only then that nothing is behind it.
            self.on_refused(now, sockets);
        }
    }

    fn on_refused(&mut self, now: Instant, sockets: &Sockets) {
        self.call = None;
        if self.has_answered || self.is_local {
            self.news = Some(Presence::Gone);
        } else {
            self.news = self.news.or(Some(Presence::Unknown));
            self.knock(now, Duration::ZERO, sockets);
        }
    }

    /// Sends a datagram now, and more for as long as `span`, unless connections tell enough.
    fn knock(&mut self, now: Instant, span: Duration, sockets: &Sockets) {
        if self.has_answered || self.is_local || self.is_accepted() {
            return;
        } else if self.knocking.is_none() && sockets.count() < 2 * socket::budget() {
            let datagrams = self.connect(SockType::Datagram, self.rails[self.rail].plain_port, sockets);
            self.knocking = datagrams.ok().map(|datagrams| Knocking { datagrams, next: now, until: now });
        }
        if let Some(knocking) = &mut self.knocking {
            (knocking.next, knocking.until) = (now, knocking.until.max(now + span));
        }
    }

    /// A host that accepts TCP for the process has it, whatever a firewall says about UDP.
    fn on_port_unreachable(&mut self) {
        if !self.is_accepted() {
            self.news = Some(Presence::Gone);
        }
    }

    fn is_accepted(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.stream.is_accepted())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.knocking.as_ref().map(|it| if it.next <= it.until { it.next } else { it.until + ANSWER_LIFE })
    }

    pub fn on_timeout(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        let is_accepted = self.is_accepted();
        self.knocking.take_if(|knocking| knocking.next > knocking.until || is_accepted);
        if let Some(knocking) = &mut self.knocking {
            knocking.next = now + KNOCK_INTERVAL;
            if send(knocking.datagrams.socket.as_raw_fd(), KNOCK, MsgFlags::empty()) == Err(Errno::ECONNREFUSED) {
                self.on_port_unreachable();
            }
        }
    }
}

fn read(from: &Counted, into: &mut [u8]) -> nix::Result<usize> {
    recv(from.socket.as_raw_fd(), into, MsgFlags::empty())
}
