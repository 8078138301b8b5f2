//! The side of every rank but 0: call the master, from new source ports until one connection gets an answer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_proto::wire::VERSION;
use mio::{Events, Poll, Token};

use super::message::{Join, RENDEZVOUS, Reply, Request};
use super::seal::Role;
use super::stream::{self, Broken, Heard, Stream};
use super::{HEARTBEAT, Local, RendezvousError};
use crate::observe::printable;
use crate::{Error, Result};

/// The gap between attempts doubles from the first to the last. TCP itself would retry a lost SYN after a second, and
/// on the same path.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(200);
/// Attempts in flight; the oldest makes room. At the last gap, each has 1.6 s to be answered.
const MAX_ATTEMPTS: usize = 8;
/// How long past its own deadline a seated rank waits for the master's verdict, which names the missing ranks.
const VERDICT_GRACE: Duration = Duration::from_secs(2);

pub(super) fn join(local: Local) -> Result<Vec<String>> {
    Joiner::new(local)?.run()
}

/// For a rank 0 that cannot listen: if another rank 0 holds the address, tells it so, and returns the error of both.
pub(super) fn find_rival(local: Local) -> Option<Error> {
    join(local).err().filter(|error| matches!(error, Error::Rendezvous(RendezvousError::DuplicateRank { .. })))
}

struct Attempt {
    token: Token,
    stream: Stream,
    masters_version: u8,
    /// It went to loopback on the chance that rank 0 is there, so its failure says nothing about the master.
    is_guess: bool,
}

enum Progress {
    Nothing,
    Seated,
    Closed,
    Finished(Vec<String>),
}

struct Joiner<'a> {
    local: Local<'a>,
    process: u64,
    poll: Poll,
    attempts: VecDeque<Attempt>,
    dialled: usize,
    /// This rank is behind the same NAT as rank 0. Many a NAT cannot be called from inside, so every other call goes to
    /// loopback.
    shares_nat: bool,
    last_answer: Option<Instant>,
    last_failure: Option<io::Error>,
}

impl<'a> Joiner<'a> {
    fn new(local: Local<'a>) -> Result<Self> {
        let process = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()));
        let master = local.membership.master.ip();
        Ok(Self {
            shares_nat: local.advertised == Some(master) && UdpSocket::bind((master, 0)).is_err(),
            local,
            process: process.map_err(RendezvousError::system("getrandom"))?,
            poll: Poll::new().map_err(RendezvousError::system("epoll_create"))?,
            attempts: VecDeque::new(),
            dialled: 0,
            last_answer: None,
            last_failure: None,
        })
    }

    fn run(mut self) -> Result<Vec<String>> {
        let mut events = Events::with_capacity(MAX_ATTEMPTS);
        let (mut next_attempt, mut gap) = (Instant::now(), FIRST_RETRY);
        loop {
            let now = Instant::now();
            let grace_end = |answer: Instant| answer.min(self.local.deadline) + VERDICT_GRACE;
            let deadline = self.last_answer.map_or(self.local.deadline, grace_end).max(self.local.deadline);
            if now >= deadline {
                return Err(self.unreachable().into());
            }
            if now >= next_attempt {
                if let Err(cause) = self.dial() {
                    self.last_failure = Some(cause);
                }
                (next_attempt, gap) = (now + gap, LAST_RETRY.min(gap * 2));
            }
            stream::wait(&mut self.poll, &mut events, next_attempt.min(deadline))?;
            for event in &events {
                let position = self.attempts.iter().position(|attempt| attempt.token == event.token());
                let Some(mut attempt) = position.and_then(|at| self.attempts.remove(at)) else { continue };
                match self.converse(&mut attempt)? {
                    Progress::Finished(table) => return Ok(table),
                    Progress::Seated => self.attempts = VecDeque::from([attempt]),
                    Progress::Nothing => self.attempts.push_back(attempt),
                    Progress::Closed => {}
                }
            }
            if let Some(answer) = self.last_answer {
                next_attempt = next_attempt.max(answer + 3 * HEARTBEAT);
            }
        }
    }

    fn unreachable(self) -> RendezvousError {
        // With refusals, each attempt ends at once; attempts that pile up are not being answered.
        let cause = self.last_failure.filter(|_| self.attempts.len() <= 1);
        RendezvousError::MasterUnreachable {
            master: self.local.membership.master,
            waited: self.local.started.elapsed(),
            cause: Arc::new(cause.unwrap_or_else(|| io::Error::new(ErrorKind::TimedOut, "no answer"))),
        }
    }

    fn dial(&mut self) -> io::Result<()> {
        let mut master = self.local.membership.master;
        self.dialled += 1;
        let is_guess = self.shares_nat && self.dialled.is_multiple_of(2);
        if is_guess || master.ip().is_unspecified() {
            master.set_ip(if master.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let Some(socket) = stream::connect(master)? else { return Ok(()) };
        if self.attempts.len() == MAX_ATTEMPTS {
            self.attempts.pop_front();
        }
        let token = Token(self.dialled);
        let stream = Stream::new(socket, &RENDEZVOUS, Role::Joiner, self.local.keyring.first(), &self.poll, token)?;
        self.attempts.push_back(Attempt { token, stream, masters_version: VERSION, is_guess });
        Ok(())
    }

    fn request(&self) -> Request {
        Request::Join(Join {
            job: self.local.job.into(),
            rank: self.local.membership.rank.0,
            world: self.local.membership.world,
            process: self.process,
            address: self.local.address.clone(),
            patience_ms: self.local.deadline.saturating_duration_since(Instant::now()).as_millis() as u64,
        })
    }

    fn converse(&mut self, attempt: &mut Attempt) -> Result<Progress> {
        let master = self.local.membership.master;
        let (keyring, mut progress) = (self.local.keyring, Progress::Nothing);
        let advice = || keyring.advice("rank 0");
        loop {
            let body = match attempt.stream.hear() {
                Err(Broken::Malformed | Broken::Closed(_)) if attempt.is_guess => return Ok(Progress::Closed),
                Err(Broken::Malformed) => return Err(RendezvousError::NotBraid { master }.into()),
                Err(Broken::WrongKey) => return Err(RendezvousError::WrongKey { master, advice: advice() }.into()),
                // The master answers another version once it has noted the mismatch for the other ranks.
                Ok(Some(Heard::Body(_))) | Err(Broken::Closed(_)) if attempt.masters_version != VERSION => {
                    return Err(version_mismatch(attempt, master).into());
                }
                Err(Broken::Closed(cause)) => {
                    self.last_failure = Some(cause);
                    return Ok(Progress::Closed);
                }
                Ok(None) => return Ok(progress),
                Ok(Some(Heard::Greeting(theirs))) => {
                    match (self.local.keyring.first().is_some(), theirs.keyed) {
                        (false, true) => return Err(RendezvousError::MissingKey { master, advice: advice() }.into()),
                        (true, false) => return Err(RendezvousError::UnkeyedMaster { master }.into()),
                        _ => attempt.masters_version = theirs.version,
                    }
                    attempt.stream.send(&self.request());
                    continue;
                }
                Ok(Some(Heard::Body(body))) => body,
            };
            match Reply::parse(&body) {
                Ok(Reply::Waiting) => {}
                Ok(Reply::Route(ip)) => {
                    self.local.open_toward(ip)?;
                    attempt.stream.send(&self.request());
                }
                Ok(Reply::Table(table)) if self.is_listed(&table) => {
                    attempt.stream.send(&Request::Done);
                    return Ok(Progress::Finished(table));
                }
                Ok(Reply::Failed(verdict)) => {
                    attempt.stream.send(&Request::Done);
                    return Err(RendezvousError::from(verdict).into());
                }
                Ok(Reply::OtherJob(masters)) => {
                    let (ours, masters) = (self.local.job.into(), printable(&masters));
                    return Err(RendezvousError::OtherJob { master, ours, masters }.into());
                }
                Ok(Reply::Table(_)) | Err(_) => return Err(RendezvousError::NotBraid { master }.into()),
            }
            progress = Progress::Seated;
            self.last_answer = Some(Instant::now());
            self.last_failure = None;
        }
    }

    fn is_listed(&self, table: &[String]) -> bool {
        let membership = self.local.membership;
        table.len() == membership.world && table.get(membership.rank.0) == self.local.address.as_ref()
    }
}

fn version_mismatch(attempt: &Attempt, master: SocketAddr) -> RendezvousError {
    let from = attempt.stream.socket.local_addr().unwrap_or(master);
    RendezvousError::VersionMismatch { from, theirs: VERSION, masters: attempt.masters_version }
}
