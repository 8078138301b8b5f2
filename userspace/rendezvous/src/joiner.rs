//! The side of every rank but 0: call the master, from new source ports until one connection gets an answer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_control::{Connection, Error};
use mio::{Events, Poll, Token};

use crate::message::{Join, PROTOCOL, Reply, Request};
use crate::{Failure, HEARTBEAT, Local, RendezvousError, Result};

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
pub(super) fn find_rival(local: Local) -> Option<Failure> {
    join(local).err().filter(|error| matches!(error, Failure::Rendezvous(RendezvousError::DuplicateRank { .. })))
}

/// The addresses at which to call rank 0, in turn. Many a NAT cannot be called from inside, so a rank that is behind the
/// same one as rank 0 also tries loopback.
pub fn addresses_of_master(master: SocketAddr, advertised: Option<IpAddr>) -> Vec<SocketAddr> {
    let loopback: IpAddr = if master.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let loopback = SocketAddr::new(loopback, master.port());
    if master.ip().is_unspecified() {
        vec![loopback]
    } else if advertised == Some(master.ip()) && UdpSocket::bind((master.ip(), 0)).is_err() {
        vec![master, loopback]
    } else {
        vec![master]
    }
}

struct Attempt {
    token: Token,
    connection: Connection,
    /// It went to loopback on the chance that rank 0 is there, so its failure says nothing about the master.
    is_guess: bool,
}

enum Progress {
    Nothing,
    Admitted,
    Closed,
    Finished(Vec<String>),
}

struct Joiner<'a> {
    local: Local<'a>,
    process: u64,
    poll: Poll,
    attempts: VecDeque<Attempt>,
    dialled: usize,
    addresses: Vec<SocketAddr>,
    last_answer: Option<Instant>,
    last_failure: Option<io::Error>,
}

impl<'a> Joiner<'a> {
    fn new(local: Local<'a>) -> Result<Self> {
        let process = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()));

        Ok(Self {
            addresses: addresses_of_master(local.membership.master, local.advertised),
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
            match self
                .poll
                .poll(&mut events, Some(next_attempt.min(deadline).saturating_duration_since(Instant::now())))
            {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                polled => polled.map_err(RendezvousError::system("epoll_wait"))?,
            }
            for event in &events {
                let position = self.attempts.iter().position(|attempt| attempt.token == event.token());
                let Some(mut attempt) = position.and_then(|at| self.attempts.remove(at)) else { continue };
                match self.converse(&mut attempt)? {
                    Progress::Finished(table) => return Ok(table),
                    Progress::Admitted => self.attempts = VecDeque::from([attempt]),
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
        let turn = self.dialled % self.addresses.len();
        self.dialled += 1;
        let mut connection = Connection::connect(self.addresses[turn], &PROTOCOL, self.local.keyring.keys())?;
        if self.attempts.len() == MAX_ATTEMPTS {
            self.attempts.pop_front();
        }
        let token = Token(self.dialled);
        connection.register(self.poll.registry(), token)?;
        connection.send(&self.request());
        self.attempts.push_back(Attempt { token, connection, is_guess: turn > 0 });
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
        let mut progress = Progress::Nothing;
        loop {
            let reply = match attempt.connection.try_receive() {
                Ok(Some(reply)) => reply,
                Ok(None) => return Ok(progress),
                Err(error) => return self.on_broken(attempt, error).map(|()| Progress::Closed),
            };
            match reply {
                Reply::Waiting => {}
                Reply::Route(ip) => {
                    self.local.open_toward(ip)?;
                    attempt.connection.send(&self.request());
                }
                Reply::Table(table) if self.is_listed(&table) => {
                    attempt.connection.send(&Request::Done);
                    return Ok(Progress::Finished(table));
                }
                Reply::Failed(verdict) => {
                    attempt.connection.send(&Request::Done);
                    return Err(RendezvousError::from(verdict).into());
                }
                Reply::OtherJob(masters) => {
                    let (ours, masters) = (self.local.job.into(), braid_text::printable(&masters));
                    return Err(RendezvousError::OtherJob { master, ours, masters }.into());
                }
                Reply::Table(_) => return Err(RendezvousError::NotBraid { master }.into()),
            }
            progress = Progress::Admitted;
            self.last_answer = Some(Instant::now());
            self.last_failure = None;
        }
    }

    /// Fails, unless calling again may help.
    fn on_broken(&mut self, attempt: &Attempt, error: Error) -> Result<()> {
        let (master, advice) = (self.local.membership.master, self.local.keyring.advice("rank 0"));
        Err(Failure::from(match error {
            Error::Closed(_) | Error::Foreign if attempt.is_guess => return Ok(()),
            Error::Closed(cause) => {
                self.last_failure = Some(cause);
                return Ok(());
            }
            Error::Foreign => RendezvousError::NotBraid { master },
            Error::WrongKey => RendezvousError::WrongKey { master, advice },
            Error::KeyRequired => RendezvousError::MissingKey { master, advice },
            Error::Unkeyed => RendezvousError::UnkeyedMaster { master },
            Error::Version { theirs: masters, ours: theirs } => {
                let from = attempt.connection.local_addr().unwrap_or(master);
                RendezvousError::VersionMismatch { from, theirs, masters }
            }
        }))
    }

    fn is_listed(&self, table: &[String]) -> bool {
        let membership = self.local.membership;
        table.len() == membership.world && table.get(membership.rank.0) == self.local.address.as_ref()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_rank_behind_the_masters_nat_also_calls_loopback() {
        let [master, loopback, any] = ["192.0.2.1:7", "127.0.0.1:7", "0.0.0.0:7"].map(|text| text.parse().unwrap());
        assert_eq!(super::addresses_of_master(master, Some(std::net::SocketAddr::ip(&master))), [master, loopback]);
        assert_eq!(super::addresses_of_master(master, None), [master]);
        assert_eq!(super::addresses_of_master(any, None), [loopback]);
    }
}
