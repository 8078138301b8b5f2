//! The scheduler's end of its connections: who has joined, and what each may say.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use braid_control::{Client, ClientId, Error, Server};
use braid_sched_client::FORGET_AFTER;
use braid_sched_client::message::{Join, Name, Orders, PROTOCOL, Reply, Report, Request, Routes};

use crate::tuning::sessions::{ENDPOINTS_MAX, FLOOD, SWEEP_INTERVAL, WARNING_INTERVAL};

const FOREIGN: &str = "it does not speak the scheduler's protocol";

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Joined(Join),
    Reported(Report),
    Traced(Routes),
    /// It had joined, and is gone for the reason given.
    Left(&'static str),
    /// It waits for [`Sessions::answer`].
    Asked,
}

struct Session {
    /// An operator who asks for the plan has none.
    name: Option<Name>,
    heard_at: Instant,
    messages: usize,
    /// Orders that wait for the socket to take earlier replies. Only the latest are kept.
    unsent: Option<Orders>,
}

pub struct Sessions {
    server: Server,
    sessions: BTreeMap<ClientId, Session>,
    by_name: HashMap<Name, ClientId>,
    swept_at: Instant,
    warned_at: Option<Instant>,
    events: Vec<(ClientId, Event)>,
}

impl Sessions {
    pub fn listen(address: SocketAddr, keys: &[String]) -> io::Result<Self> {
        let (sessions, by_name, warned_at, events) = Default::default();
        let server = Server::bind(address, &PROTOCOL, keys)?;
        Ok(Self { server, sessions, by_name, swept_at: Instant::now(), warned_at, events })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.server.address()
    }

    /// What clients have said, after waiting at most `limit` for any of them. Heartbeats are answered meanwhile.
    pub fn wait(&mut self, limit: Duration) -> io::Result<Vec<(ClientId, Event)>> {
        // Taken before the poll, so that whoever is silent as of now was also looked at since.
        let now = Instant::now();
        self.server.wait(limit)?;
        while let Some((client, request)) = self.server.receive() {
            match request.map(|request| self.hear(client.id, request)) {
                Ok(Ok(event)) => self.events.push((client.id, event)),
                Ok(Err(why)) => self.refuse(client, why),
                Err(Error::Closed(_)) => self.close(client.id, "it closed the connection"),
                Err(Error::Foreign) => self.refuse(client, FOREIGN),
                Err(Error::Version { .. }) => {
                    self.refuse(client, "its version of the protocol differs; run the same braid release")
                }
                Err(_) => self.refuse(client, "its key differs"),
            }
        }
        if now >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = now;
            self.sessions.values_mut().for_each(|session| session.messages = 0);
            let silent = self.sessions.iter().filter(|(_, session)| now >= session.heard_at + FORGET_AFTER);
            silent.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.close(id, "it fell silent"));
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Sends orders in place of any earlier ones.
    pub fn order(&mut self, id: ClientId, orders: Orders) {
        match self.sessions.get_mut(&id) {
            Some(session) if self.server.is_ready(id) => {
                session.unsent = None;
                self.server.send(id, &Reply::Orders(orders));
            }
            Some(session) => session.unsent = Some(orders),
            None => {}
        }
    }

    pub fn answer(&mut self, id: ClientId, plan: serde_json::Value) {
        self.server.send(id, &Reply::Plan(plan));
    }

    fn close(&mut self, id: ClientId, why: &'static str) {
        self.server.remove(id);
        if self.sessions.remove(&id).and_then(|session| self.by_name.remove(&session.name?)).is_some() {
            self.events.push((id, Event::Left(why)));
        }
    }

    fn refuse(&mut self, client: Client, why: &'static str) {
        self.server.send(client.id, &Reply::Refused(why.into()));
        self.close(client.id, why);
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("refused {}: {why}", client.from);
        }
    }

    fn hear(&mut self, id: ClientId, request: Request) -> Result<Event, &'static str> {
        let request = Some(request).filter(Request::is_valid).ok_or(FOREIGN)?;
        let Some(session) = self.sessions.get_mut(&id) else { return self.open(id, request) };
        (session.heard_at, session.messages) = (Instant::now(), session.messages + 1);
        match request {
            _ if session.messages > FLOOD => Err("it sent too many messages"),
            Request::Report(report) if session.name.is_some() => {
                if self.server.is_ready(id) {
                    self.server.send(id, &session.unsent.take().map_or(Reply::Heard, Reply::Orders));
                }
                Ok(Event::Reported(report))
            }
            Request::Routes(routes) if session.name.is_some() => Ok(Event::Traced(routes)),
            _ => Err(FOREIGN),
        }
    }

    fn open(&mut self, id: ClientId, request: Request) -> Result<Event, &'static str> {
        let (name, event) = match request {
            Request::Ask => (None, Event::Asked),
            Request::Join(join) => {
                if let Some(&earlier) = self.by_name.get(&join.name) {
                    self.close(earlier, "it called again");
                }
                if self.by_name.len() == ENDPOINTS_MAX {
                    return Err("the scheduler has 16384 endpoints, which is its limit");
                }
                self.by_name.insert(join.name, id);
                self.server.admit(id);
                (Some(join.name), Event::Joined(join))
            }
            _ => return Err(FOREIGN),
        };
        self.sessions.insert(id, Session { name, heard_at: Instant::now(), messages: 0, unsent: None });
        Ok(event)
    }
}

#[cfg(test)]
mod tests;
