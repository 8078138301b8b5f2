//! Rank 0's side: a server that lives until every rank has the outcome.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use braid_control::{Client, ClientId, Error, Server};

use crate::message::{Join, Reply, Request, Verdict};
use crate::roster::Roster;
use crate::{HEARTBEAT, Local, RendezvousError, Result};

/// Connections kept open for ranks that wait. Further ranks keep their places, and call again.
pub(crate) const MAX_WAITING: usize = 256;
/// And for ranks that were sent the outcome, and are about to confirm it.
const MAX_CONFIRMING: usize = MAX_WAITING + 128;
/// How long the outcome stays on offer after a rank last fetched it: several of a joiner's retries.
const LINGER: Duration = Duration::from_secs(3);

pub(crate) fn serve(server: Server, local: Local) -> Result<Vec<String>> {
    let mut roster = Roster::new(local.membership.world, local.membership.master);
    roster.set_own_address(local.address.clone());
    let (waiting, refused, outcome, told) = Default::default();
    Master { local, server, waiting, roster, refused, outcome, told }.run()
}

struct Master<'a> {
    /// Once there is an outcome, its deadline is the end of the lingering.
    local: Local<'a>,
    server: Server,
    /// Each connection's latest request to join.
    waiting: BTreeMap<ClientId, Join>,
    roster: Roster,
    refused: Option<SocketAddr>,
    outcome: Option<Result<Vec<String>, Verdict>>,
    /// The processes that have confirmed the outcome.
    told: HashSet<u64>,
}

impl Master<'_> {
    fn run(mut self) -> Result<Vec<String>> {
        let mut next_heartbeat = Instant::now() + HEARTBEAT;
        loop {
            let limit = next_heartbeat.min(self.local.deadline).saturating_duration_since(Instant::now());
            self.server.wait(limit).map_err(RendezvousError::system("epoll_wait"))?;
            while let Some((client, request)) = self.server.receive() {
                if !self.answer(client, request) {
                    self.server.remove(client.id);
                    self.waiting.remove(&client.id);
                }
            }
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
        let expected = match &self.outcome {
            Some(Err(Verdict::Missing { ranks, .. })) => world.saturating_sub(1 + ranks.len()),
            _ => world - 1,
        };
        self.told.len() >= expected && self.waiting.values().all(|join| self.told.contains(&join.process))
    }

    /// Returns whether to keep the connection.
    fn answer(&mut self, client: Client, request: Result<Request, Error>) -> bool {
        match request {
            // One that asks again without reading would have its answers pile up.
            Ok(Request::Join(join)) if join.is_valid() && self.server.is_ready(client.id) => {
                return self.admit(client, join);
            }
            Ok(Request::Done) if self.outcome.is_some() => {
                if self.waiting.get(&client.id).is_some_and(|join| self.told.insert(join.process)) {
                    self.local.deadline = Instant::now() + LINGER;
                }
            }
            Err(Error::Version { theirs, ours }) => {
                self.decide(Err(Verdict::Version { from: client.from, theirs, masters: ours }));
            }
            Err(error) if error.is_about_key() => {
                tracing::debug!("rendezvous: refused {}, whose key differs", client.from);
                self.refused = Some(client.from);
            }
            _ => {
                if let Some(join) = self.waiting.remove(&client.id)
                    && self.outcome.is_none()
                    && !self.waiting.values().any(|other| other.process == join.process)
                {
                    self.roster.vacate(join.rank);
                }
            }
        }
        false
    }

    /// Answers a request to join, and returns whether to keep the connection.
    fn admit(&mut self, client: Client, join: Join) -> bool {
        if join.job != self.local.job {
            // Once there is an outcome, it may belong to the next run on this port, whose master it will find by retrying.
            if self.outcome.is_none() {
                tracing::debug!("rendezvous: refused {}, which is of another job", client.from);
                self.refused = Some(client.from);
                self.server.send(client.id, &Reply::OtherJob(self.local.job.into()));
            }
            return false;
        }
        self.waiting.remove(&client.id);
        match &self.outcome {
            None => match self.roster.admit(&join, client.from, client.to) {
                Ok(()) => {
                    let gives_up = Instant::now().checked_add(Duration::from_millis(join.patience_ms));
                    self.local.deadline = gives_up.map_or(self.local.deadline, |at| at.min(self.local.deadline));
                }
                Err(verdict) => self.decide(Err(verdict)),
            },
            // So may one of the same name.
            Some(Ok(_)) if !self.roster.holds(&join) => return false,
            Some(_) => {}
        }
        self.server.send(client.id, &self.reply(&join));
        self.server.admit(client.id);
        self.waiting.insert(client.id, join);
        self.waiting.len() <= if self.outcome.is_some() { MAX_CONFIRMING } else { MAX_WAITING }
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
        for (&id, join) in &self.waiting {
            if self.server.is_ready(id) {
                self.server.send(id, &self.reply(join));
            }
        }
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
    fn decide(&mut self, outcome: Result<Vec<String>, Verdict>) {
        if self.outcome.is_none() {
            self.outcome = Some(outcome);
            self.local.deadline = Instant::now() + LINGER;
            self.update_waiting();
        }
    }
}
