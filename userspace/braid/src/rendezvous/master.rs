//! Rank 0's side: a single-threaded server that lives until every rank has the outcome.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use braid_proto::wire::VERSION;
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};

use super::message::{Join, RENDEZVOUS, Reply, Request, Verdict};
use super::roster::Roster;
use super::seal::Role;
use super::stream::{self, Broken, Heard, Stream};
use super::{HEARTBEAT, Local, RendezvousError};
use crate::Result;

/// Connections that have proved nothing yet; one makes room for a new one. With `MAX_WAITING` and an endpoint's
/// 256 path sockets, this fits the usual limit of 1,024 descriptors.
const MAX_STRANGERS: usize = 128;
/// Connections kept open for ranks that wait. Further ranks keep their seats, and call again.
pub(super) const MAX_WAITING: usize = 256;
/// Accepted between reads, so that a burst of callers cannot evict each other unheard.
const ACCEPT_BATCH: usize = MAX_STRANGERS / 4;
/// How long the outcome stays on offer after a rank last fetched it: several of a joiner's retries.
const LINGER: Duration = Duration::from_secs(3);
const LISTENER: Token = Token(0);

pub(super) fn serve(mut listener: TcpListener, local: Local) -> Result<Vec<String>> {
    let poll = Poll::new().map_err(RendezvousError::system("epoll_create"))?;
    let registered = poll.registry().register(&mut listener, LISTENER, Interest::READABLE);
    registered.map_err(RendezvousError::system("epoll_ctl"))?;
    let mut roster = Roster::new(local.membership.world, local.membership.master);
    roster.set_own_address(local.address.clone());
    let (callers, told) = (BTreeMap::new(), HashSet::new());
    Master { local, listener, poll, callers, accepted: 0, roster, refused: None, outcome: None, told }.run()
}

struct Caller {
    stream: Stream,
    from: SocketAddr,
    to: IpAddr,
    version: u8,
    /// Its latest request to join; a caller with none is a stranger.
    join: Option<Join>,
}

struct Master<'a> {
    /// Once there is an outcome, its deadline is the end of the lingering.
    local: Local<'a>,
    listener: TcpListener,
    poll: Poll,
    /// Oldest first.
    callers: BTreeMap<Token, Caller>,
    accepted: usize,
    roster: Roster,
    refused: Option<SocketAddr>,
    outcome: Option<std::result::Result<Vec<String>, Verdict>>,
    /// The processes that have confirmed the outcome.
    told: HashSet<u64>,
}

impl Master<'_> {
    fn run(mut self) -> Result<Vec<String>> {
        let mut events = Events::with_capacity(MAX_STRANGERS + MAX_WAITING + 1);
        let mut next_heartbeat = Instant::now() + HEARTBEAT;
        loop {
            let backlog = self.accept();
            let until = if backlog { Instant::now() } else { next_heartbeat.min(self.local.deadline) };
            stream::wait(&mut self.poll, &mut events, until)?;
            events.iter().for_each(|event| self.attend(event.token()));
            let now = Instant::now();
            if self.outcome.is_none() {
                self.advance(now)?;
            }
            if let Some(outcome) = &self.outcome {
                if now >= self.local.deadline || self.nobody_left_to_tell() {
                    return Ok(outcome.clone().map_err(RendezvousError::from)?);
                }
                next_heartbeat = now + HEARTBEAT;
            } else if now >= next_heartbeat {
                next_heartbeat = now + HEARTBEAT;
                self.update_waiting();
            }
        }
    }

    fn nobody_left_to_tell(&self) -> bool {
        let world = self.local.membership.world;
        let untold = |caller: &Caller| caller.join.as_ref().is_some_and(|join| !self.told.contains(&join.process));
        let expected = match &self.outcome {
            Some(Err(Verdict::Missing { ranks, .. })) => world.saturating_sub(1 + ranks.len()),
            _ => world - 1,
        };
        self.told.len() >= expected && !self.callers.values().any(untold)
    }

    /// Returns whether more connections may be queued.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPT_BATCH {
            let (socket, from) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                // Out of descriptors, most likely. Callers retry, so making room is all there is to do.
                Err(error) => {
                    tracing::debug!("rendezvous: accept failed: {error}");
                    return self.evict_stranger(0);
                }
            };
            self.evict_stranger(MAX_STRANGERS - 1);
            self.accepted += 1;
            let token = Token(self.accepted);
            if let Ok(to) = socket.local_addr()
                && let Ok(stream) =
                    Stream::new(socket, &RENDEZVOUS, Role::Master, self.local.keyring.first(), &self.poll, token)
            {
                let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                let caller = Caller { stream, from, to: to.ip().to_canonical(), version: VERSION, join: None };
                self.callers.insert(token, caller);
            }
        }
        true
    }

    /// Closes a stranger if there are more than `keep`, and returns whether it did.
    fn evict_stranger(&mut self, keep: usize) -> bool {
        let strangers = self.callers.iter().filter(|(_, caller)| caller.join.is_none());
        if strangers.clone().count() <= keep {
            return false;
        }
        let chosen = stream::stranger_to_evict(strangers.map(|(&token, caller)| (token, caller.from.ip())));
        chosen.and_then(|token| self.callers.remove(&token)).is_some()
    }

    fn waiting(&self) -> impl Iterator<Item = &Join> {
        self.callers.values().filter_map(|caller| caller.join.as_ref())
    }

    fn attend(&mut self, token: Token) {
        let Some(mut caller) = self.callers.remove(&token) else { return };
        match self.converse(&mut caller) {
            Ok(true) => drop(self.callers.insert(token, caller)),
            Ok(false) => {}
            Err(Broken::WrongKey) => {
                tracing::debug!("rendezvous: refused {}, whose key differs", caller.from);
                self.refused = Some(caller.from);
                caller.stream.refuse();
            }
            Err(Broken::Closed(_) | Broken::Malformed) => {
                if let Some(join) = caller.join
                    && self.outcome.is_none()
                    && !self.waiting().any(|other| other.process == join.process)
                {
                    self.roster.vacate(join.rank);
                }
            }
        }
    }

    /// Answers all that a caller has said, and returns whether to keep its connection.
    fn converse(&mut self, caller: &mut Caller) -> std::result::Result<bool, Broken> {
        // A joiner greets, joins at most twice and confirms; one that goes on must not keep the server from its deadline.
        for _ in 0..8 {
            let body = match caller.stream.hear()? {
                None => return Ok(true),
                Some(Heard::Greeting(theirs)) if theirs.keyed != self.local.keyring.first().is_some() => {
                    return Err(Broken::WrongKey);
                }
                Some(Heard::Greeting(theirs)) => {
                    caller.version = theirs.version;
                    continue;
                }
                Some(Heard::Body(body)) => body,
            };
            if caller.version != VERSION {
                // Its frames may mean anything, but the first shows that it has the key.
                self.decide(Err(Verdict::Version { from: caller.from, theirs: caller.version, masters: VERSION }));
                caller.stream.send(&Reply::Waiting);
                return Ok(false);
            }
            match Request::parse(&body)? {
                Request::Join(join) => {
                    if !self.admit(caller, join)? {
                        return Ok(false);
                    }
                }
                Request::Done if self.outcome.is_none() => break,
                Request::Done => {
                    if caller.join.as_ref().is_some_and(|join| self.told.insert(join.process)) {
                        self.local.deadline = Instant::now() + LINGER;
                    }
                    return Ok(false);
                }
            }
        }
        Err(Broken::Malformed)
    }

    /// Answers a request to join, and returns whether to keep the connection.
    fn admit(&mut self, caller: &mut Caller, join: Join) -> std::result::Result<bool, Broken> {
        if !caller.stream.is_flushed() {
            return Err(Broken::Malformed);
        }
        if join.job != self.local.job {
            // Once there is an outcome, it may belong to the next run on this port, whose master it will find by retrying.
            if self.outcome.is_none() {
                tracing::debug!("rendezvous: refused {}, which is of another job", caller.from);
                self.refused = Some(caller.from);
                caller.stream.send(&Reply::OtherJob(self.local.job.into()));
            }
            return Ok(false);
        }
        match &self.outcome {
            None => match self.roster.admit(&join, caller.from, caller.to) {
                Ok(()) => {
                    let gives_up = Instant::now().checked_add(Duration::from_millis(join.patience_ms));
                    self.local.deadline = gives_up.map_or(self.local.deadline, |at| at.min(self.local.deadline));
                }
                Err(verdict) => self.decide(Err(verdict)),
            },
            // So may one of the same name.
            Some(Ok(_)) if !self.roster.holds(&join) => return Ok(false),
            Some(_) => {}
        }
        caller.stream.send(&self.reply(&join));
        caller.join = Some(join);
        // One that was sent the outcome is about to confirm it, so it may borrow a stranger's place.
        Ok(self.waiting().count() < MAX_WAITING + if self.outcome.is_some() { MAX_STRANGERS } else { 0 })
    }

    fn reply(&self, join: &Join) -> Reply {
        match &self.outcome {
            Some(Ok(table)) => Reply::Table(table.clone()),
            Some(Err(verdict)) => Reply::Failed(verdict.clone()),
            None if join.address.is_none() => self.roster.route().map_or(Reply::Waiting, Reply::Route),
            None => Reply::Waiting,
        }
    }

    /// Tells every waiting rank how things stand.
    fn update_waiting(&mut self) {
        let mut callers = std::mem::take(&mut self.callers);
        for caller in callers.values_mut().filter(|caller| caller.stream.is_flushed()) {
            if let Some(join) = &caller.join {
                caller.stream.send(&self.reply(join));
            }
        }
        self.callers = callers;
    }

    fn advance(&mut self, now: Instant) -> Result<()> {
        if self.local.address.is_none()
            && let Some(ip) = self.roster.route()
        {
            self.local.open_toward(ip)?;
            self.roster.set_own_address(self.local.address.clone());
            self.update_waiting();
        }
        if let Some(table) = self.roster.table() {
            self.decide(Ok(table));
        } else if now >= self.local.deadline {
            let waited_ms = (now - self.local.started).as_millis() as u64;
            self.decide(Err(Verdict::Missing { ranks: self.roster.missing(), waited_ms, refused: self.refused }));
        }
        Ok(())
    }

    /// The first outcome stands.
    fn decide(&mut self, outcome: std::result::Result<Vec<String>, Verdict>) {
        if self.outcome.is_none() {
            self.outcome = Some(outcome);
            self.local.deadline = Instant::now() + LINGER;
            self.update_waiting();
        }
    }
}
