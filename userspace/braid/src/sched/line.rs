//! A caller's connection to the scheduler, which never blocks: not to resolve, to connect, to write or to read.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use super::message::{PROTOCOL, Reply, Request};
use crate::ConfigError;
use crate::config::Keyring;
use crate::observe::printable;
use crate::rendezvous::{Broken, Heard, Role, Stream, connect};

const TOKEN: Token = Token(1);
/// How long an operator waits for the plan at one address, and how often the resolver is looked at meanwhile.
const ASK_LIMIT: Duration = Duration::from_secs(10);
const ASK_TICK: Duration = Duration::from_millis(20);

/// Why the scheduler is of no use. Each reads on from "the scheduler at ADDRESS".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Trouble {
    #[error("cannot be reached ({0}); check that `braid sched serve` runs there, and that the firewall passes TCP")]
    Away(String),
    #[error("has a different key")]
    WrongKey,
    #[error("requires a key")]
    MissingKey,
    #[error("has no key, so it cannot prove who it is; start it without BRAID_OPEN, or set that here too")]
    Unkeyed,
    #[error("cannot be called: {0}")]
    NoKey(#[from] ConfigError),
    #[error("speaks version {0}, and this build speaks {own}; run the same braid release", own = PROTOCOL.version)]
    Version(u8),
    #[error("is not `braid sched serve`; check the address")]
    NotBraid,
    #[error("refuses: {0}")]
    Refused(String),
}

impl Trouble {
    pub fn silence() -> Self {
        Self::Away("no answer".into())
    }

    /// The whole sentence, for a caller that had `keyring`.
    pub fn describe(&self, scheduler: &str, keyring: &Keyring) -> String {
        let advice = matches!(self, Self::WrongKey | Self::MissingKey).then(|| keyring.advice("the scheduler"));
        advice.iter().fold(format!("the scheduler at {scheduler} {self}"), |text, advice| format!("{text}; {advice}"))
    }
}

impl From<io::Error> for Trouble {
    fn from(cause: io::Error) -> Self {
        Self::Away(cause.to_string())
    }
}

pub(super) enum News {
    /// Requests may be sent from now on.
    Greeted,
    Reply(Reply),
}

type Resolution = Receiver<io::Result<Vec<SocketAddr>>>;

enum Stage {
    Resolving(Resolution),
    Dialled(Box<Stream>),
}

pub(super) struct Line {
    key: Option<String>,
    /// Picks one of a name's addresses, so that successive calls try them all.
    attempt: usize,
    /// How many there are to pick from; 0 until the name is resolved.
    addresses: usize,
    stage: Stage,
    /// The scheduler has greeted, with a version and a need for a key that match.
    is_greeted: bool,
}

impl Line {
    pub fn dial(scheduler: &str, key: Option<&str>, attempt: usize) -> Result<Self, Trouble> {
        let (sender, addresses) = mpsc::channel();
        match scheduler.parse() {
            Ok(address) => _ = sender.send(Ok(vec![address])),
            Err(_) => {
                let name = scheduler.to_owned();
                let resolve = move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter));
                thread::Builder::new().name("braid-resolve".into()).spawn(resolve)?;
            }
        }
        Ok(Self::awaiting(addresses, key, attempt))
    }

    fn awaiting(addresses: Resolution, key: Option<&str>, attempt: usize) -> Self {
        Self {
            key: key.map(String::from),
            attempt,
            addresses: 0,
            stage: Stage::Resolving(addresses),
            is_greeted: false,
        }
    }

    pub fn is_resolving(&self) -> bool {
        matches!(self.stage, Stage::Resolving(_))
    }

    /// Whether a request would go out now, and not wait behind earlier ones.
    pub fn is_ready(&self) -> bool {
        self.is_greeted && matches!(&self.stage, Stage::Dialled(stream) if stream.is_flushed())
    }

    pub fn send(&mut self, request: &Request) {
        if self.is_greeted
            && let Stage::Dialled(stream) = &mut self.stage
        {
            stream.send(request);
        }
    }

    pub fn hear(&mut self, poll: &Poll) -> Result<Option<News>, Trouble> {
        let stream = match &mut self.stage {
            Stage::Resolving(addresses) => {
                let mut addresses = match addresses.try_recv() {
                    Err(TryRecvError::Empty) => return Ok(None),
                    found => found.unwrap_or(Ok(Vec::new()))?,
                };
                addresses.sort_by_key(SocketAddr::is_ipv6);
                self.addresses = addresses.len();
                let address = addresses.get(self.attempt % self.addresses.max(1));
                let address = *address.ok_or(Trouble::Away("the name has no address".into()))?;
                let socket = connect(address)?.ok_or_else(Trouble::silence)?;
                let stream = Stream::new(socket, &PROTOCOL, Role::Joiner, self.key.as_deref(), poll, TOKEN)?;
                self.stage = Stage::Dialled(Box::new(stream));
                return Ok(None);
            }
            Stage::Dialled(stream) => stream,
        };
        match stream.hear() {
            Ok(None) => Ok(None),
            Ok(Some(Heard::Greeting(theirs))) => match (self.key.is_some(), theirs.keyed) {
                (false, true) => Err(Trouble::MissingKey),
                (true, false) => Err(Trouble::Unkeyed),
                _ if theirs.version != PROTOCOL.version => Err(Trouble::Version(theirs.version)),
                _ => {
                    self.is_greeted = true;
                    Ok(Some(News::Greeted))
                }
            },
            Ok(Some(Heard::Body(body))) => match Reply::parse(&body).or(Err(Trouble::NotBraid))? {
                Reply::Refused(why) => Err(Trouble::Refused(printable(&why))),
                reply => Ok(Some(News::Reply(reply))),
            },
            Err(Broken::Closed(cause)) => Err(cause.into()),
            Err(Broken::Malformed) => Err(Trouble::NotBraid),
            Err(Broken::WrongKey) => Err(Trouble::WrongKey),
        }
    }

    fn fetch_plan(&mut self, limit: Duration) -> Result<serde_json::Value, Trouble> {
        let (mut poll, mut events, deadline) = (Poll::new()?, Events::with_capacity(1), Instant::now() + limit);
        loop {
            let is_late = Instant::now() >= deadline;
            match self.hear(&poll)? {
                Some(News::Greeted) => self.send(&Request::Ask),
                Some(News::Reply(Reply::Plan(plan))) => return Ok(plan),
                Some(News::Reply(_)) => return Err(Trouble::NotBraid),
                None if is_late => return Err(Trouble::silence()),
                None => _ = poll.poll(&mut events, Some(ASK_TICK)),
            }
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        // Closing would not end the connection while a forked data loader has a copy of it.
        if let Stage::Dialled(stream) = &self.stage {
            let _ = stream.socket.shutdown(std::net::Shutdown::Both);
        }
    }
}

/// The present plan of the scheduler at `HOST:PORT`.
pub fn ask(scheduler: &str, keyring: &Keyring) -> Result<serde_json::Value, String> {
    let ask_with = |key| ask_in_turn(|attempt| Line::dial(scheduler, key, attempt), ASK_LIMIT);
    let plan = match ask_with(keyring.first()) {
        Err(Trouble::WrongKey) if keyring.second().is_some() => ask_with(keyring.second()),
        plan => plan,
    };
    plan.map_err(|trouble| trouble.describe(scheduler, keyring))
}

fn ask_in_turn(
    mut dial: impl FnMut(usize) -> Result<Line, Trouble>,
    limit: Duration,
) -> Result<serde_json::Value, Trouble> {
    let mut first = dial(0)?;
    // A name may have an address of each family, with the scheduler on only one.
    match first.fetch_plan(limit) {
        Err(Trouble::Away(_)) if first.addresses > 1 => dial(1)?.fetch_plan(limit),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    /// Asks a name that resolves to the listeners. Returns the outcome, and how many calls that took.
    fn ask_of(listeners: &[TcpListener], limit: Duration) -> (Result<serde_json::Value, Trouble>, usize) {
        let mut calls = 0;
        let dial = |attempt| {
            calls += 1;
            let (resolver, addresses) = mpsc::channel();
            resolver.send(listeners.iter().map(TcpListener::local_addr).collect()).unwrap();
            Ok(Line::awaiting(addresses, None, attempt))
        };
        (ask_in_turn(dial, limit), calls)
    }

    #[test]
    fn a_silent_first_address_leaves_the_second_its_own_time() {
        let listeners = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let second = listeners[1].try_clone().unwrap();
        let answering = thread::spawn(move || {
            let (mut caller, _) = second.accept().unwrap();
            caller.write_all(&[b'?'; 256]).map(|()| caller)
        });
        assert_eq!(ask_of(&listeners, Duration::from_secs(2)), (Err(Trouble::NotBraid), 2));
        answering.join().unwrap().unwrap();
    }

    #[test]
    fn a_silent_name_with_one_address_is_called_once() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        assert_eq!(ask_of(&[silent], Duration::from_millis(50)), (Err(Trouble::silence()), 1));
    }
}
