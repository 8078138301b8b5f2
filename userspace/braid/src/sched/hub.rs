//! The scheduler's end of its connections. It never waits for a caller, and holds a bounded amount for each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};

use super::FORGET_AFTER;
use super::message::{Join, Name, Orders, PROTOCOL, Reply, Report, Request, Routes};
use crate::rendezvous::{Broken, Heard, Role, Stream, stranger_to_evict};

/// Four jobs of the largest world.
const ENDPOINTS_MAX: usize = 16_384;
/// Connections that have not joined; one makes room for a new one.
const STRANGERS_MAX: usize = 256;
/// Accepted between reads, so that a burst of callers cannot evict each other unheard.
const ACCEPT_BATCH: usize = STRANGERS_MAX / 4;
/// Messages read from one caller before the others have had their turn.
const TURN: usize = 16;
/// An endpoint sends a few messages a second. One that sends this many between two sweeps is closed.
const FLOOD: usize = 1000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Refused endpoints call again and again, so the log hears of one only this often.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);
const LISTENER: Token = Token(0);

/// One connection. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Joined(Join),
    Reported(Report),
    Traced(Routes),
    /// It had joined, and is gone for the reason given.
    Left(&'static str),
    /// It waits for [`Hub::answer`].
    Asked,
}

struct Connection {
    stream: Stream,
    from: SocketAddr,
    name: Option<Name>,
    has_asked: bool,
    heard_at: Instant,
    messages: usize,
    /// Orders that wait for the socket to take earlier replies. Only the latest are kept.
    unsent: Option<Orders>,
}

pub struct Hub<'a> {
    key: Option<&'a str>,
    listener: TcpListener,
    poll: Poll,
    ready: Events,
    connections: BTreeMap<Caller, Connection>,
    strangers: BTreeMap<Caller, IpAddr>,
    members: HashMap<Name, Caller>,
    /// Callers that may have more to say, of which no event will tell.
    unread: BTreeSet<Caller>,
    accepted: usize,
    swept_at: Instant,
    complained_at: Option<Instant>,
    events: Vec<(Caller, Event)>,
}

impl<'a> Hub<'a> {
    pub fn listen(address: SocketAddr, key: Option<&'a str>) -> io::Result<Self> {
        let (mut listener, poll) = (TcpListener::bind(address)?, Poll::new()?);
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        Ok(Self {
            key,
            listener,
            poll,
            ready: Events::with_capacity(ENDPOINTS_MAX + STRANGERS_MAX + 1),
            connections: BTreeMap::new(),
            strangers: BTreeMap::new(),
            members: HashMap::new(),
            unread: BTreeSet::new(),
            accepted: 0,
            swept_at: Instant::now(),
            complained_at: None,
            events: Vec::new(),
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// What callers have said, after waiting at most `limit` for any of them. Heartbeats are answered meanwhile.
    pub fn wait(&mut self, limit: Duration) -> io::Result<Vec<(Caller, Event)>> {
        let has_more = self.accept() || !self.unread.is_empty();
        // Taken before the poll, so that whoever is silent as of now was also looked at since.
        let now = Instant::now();
        match self.poll.poll(&mut self.ready, Some(if has_more { Duration::ZERO } else { limit })) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(std::mem::take(&mut self.events)),
            polled => polled?,
        }
        self.unread.extend(self.ready.iter().map(|event| Caller(event.token().0)));
        std::mem::take(&mut self.unread).into_iter().for_each(|caller| self.attend(caller));
        if now >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = now;
            self.connections.values_mut().for_each(|connection| connection.messages = 0);
            let silent = self.connections.iter().filter(|(_, connection)| now >= connection.heard_at + FORGET_AFTER);
            for caller in silent.map(|(caller, _)| *caller).collect::<Vec<_>>() {
                self.close(caller, "it fell silent");
            }
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Sends orders in place of any earlier ones.
    pub fn order(&mut self, caller: Caller, orders: Orders) {
        if let Some(connection) = self.connections.get_mut(&caller) {
            connection.unsent = Some(orders);
            connection.send_orders();
        }
    }

    pub fn answer(&mut self, caller: Caller, plan: serde_json::Value) {
        if let Some(connection) = self.connections.get_mut(&caller) {
            connection.stream.send(&Reply::Plan(plan));
        }
    }

    /// Returns whether more connections may be queued.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPT_BATCH {
            let (socket, from) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => {
                    self.complain(format_args!("cannot accept a connection: {error}; check `ulimit -n`"));
                    return self.evict_stranger();
                }
            };
            if self.strangers.len() == STRANGERS_MAX {
                self.evict_stranger();
            }
            self.accepted += 1;
            let (caller, heard_at) = (Caller(self.accepted), Instant::now());
            if let Ok(stream) = Stream::new(socket, &PROTOCOL, Role::Master, self.key, &self.poll, Token(caller.0)) {
                let new =
                    Connection { stream, from, name: None, has_asked: false, heard_at, messages: 0, unsent: None };
                self.connections.insert(caller, new);
                self.strangers.insert(caller, from.ip());
            }
        }
        true
    }

    /// Returns whether there was one.
    fn evict_stranger(&mut self) -> bool {
        let chosen = stranger_to_evict(self.strangers.iter().map(|(&caller, &host)| (caller, host)));
        chosen.inspect(|&caller| drop(self.close(caller, ""))).is_some()
    }

    fn close(&mut self, caller: Caller, why: &'static str) -> Option<Connection> {
        let connection = self.connections.remove(&caller)?;
        self.strangers.remove(&caller);
        if connection.name.and_then(|name| self.members.remove(&name)).is_some() {
            self.events.push((caller, Event::Left(why)));
        }
        Some(connection)
    }

    fn complain(&mut self, complaint: std::fmt::Arguments) {
        if self.complained_at.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL) {
            self.complained_at = Some(Instant::now());
            tracing::warn!("{complaint}");
        }
    }

    fn attend(&mut self, caller: Caller) {
        let Err(ending) = self.converse(caller) else { return };
        let why = match ending {
            Ending::Broken(Broken::Closed(_)) => return drop(self.close(caller, "it closed the connection")),
            Ending::Broken(Broken::WrongKey) => "its key differs",
            Ending::Broken(Broken::Malformed) => "it does not speak the scheduler's protocol",
            Ending::Refused(why) => why,
        };
        let Some(mut connection) = self.close(caller, why) else { return };
        self.complain(format_args!("refused {}: {why}", connection.from));
        match ending {
            Ending::Refused(why) => connection.stream.send(&Reply::Refused(why.into())),
            Ending::Broken(Broken::WrongKey) => connection.stream.refuse(),
            Ending::Broken(_) => {}
        }
    }

    fn converse(&mut self, caller: Caller) -> Result<(), Ending> {
        for _ in 0..TURN {
            let Some(connection) = self.connections.get_mut(&caller) else { return Ok(()) };
            let body = match connection.stream.hear().map_err(Ending::Broken)? {
                None => {
                    connection.send_orders();
                    return Ok(());
                }
                Some(Heard::Greeting(theirs)) if theirs.keyed != self.key.is_some() => {
                    return Err(Ending::Broken(Broken::WrongKey));
                }
                Some(Heard::Greeting(theirs)) if theirs.version != PROTOCOL.version => {
                    return Err(Ending::Refused("its version of the protocol differs; run the same braid release"));
                }
                Some(Heard::Greeting(_)) => continue,
                Some(Heard::Body(body)) => body,
            };
            (connection.heard_at, connection.messages) = (Instant::now(), connection.messages + 1);
            if connection.messages > FLOOD {
                return Err(Ending::Refused("it sent too many messages"));
            }
            let event = match (Request::parse(&body), connection.name.is_some() || connection.has_asked) {
                (Ok(Request::Join(join)), false) => self.admit(caller, join)?,
                (Ok(Request::Ask), false) => {
                    connection.has_asked = true;
                    Event::Asked
                }
                (Ok(Request::Report(report)), true) if !connection.has_asked => {
                    if connection.stream.is_flushed() {
                        connection.stream.send(&Reply::Heard);
                    }
                    Event::Reported(report)
                }
                (Ok(Request::Routes(routes)), true) if !connection.has_asked => Event::Traced(routes),
                _ => return Err(Ending::Broken(Broken::Malformed)),
            };
            self.events.push((caller, event));
        }
        self.unread.insert(caller);
        Ok(())
    }

    fn admit(&mut self, caller: Caller, join: Join) -> Result<Event, Ending> {
        if let Some(&earlier) = self.members.get(&join.name) {
            self.close(earlier, "it called again");
        }
        if self.members.len() == ENDPOINTS_MAX {
            return Err(Ending::Refused("the scheduler has 16384 endpoints, which is its limit"));
        }
        self.strangers.remove(&caller);
        self.members.insert(join.name, caller);
        self.connections.entry(caller).and_modify(|connection| connection.name = Some(join.name));
        Ok(Event::Joined(join))
    }
}

enum Ending {
    Broken(Broken),
    Refused(&'static str),
}

impl Connection {
    fn send_orders(&mut self) {
        if let Some(orders) = self.unsent.take_if(|_| self.stream.is_flushed()) {
            self.stream.send(&Reply::Orders(orders));
        }
    }
}
