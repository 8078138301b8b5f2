//! The well-known port, at which the publishing ranks say what they have and subscribers hear of whole versions.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use braid::Config;
use braid_config::Keyring;
use braid_control::{ClientId, Connection, Protocol, Server};
use serde::{Deserialize, Serialize};

use crate::{Error, Patience, Result};

const PROTOCOL: Protocol = Protocol { magic: *b"braidwts", version: 1, max_request: 4 << 10, max_reply: 4 << 20 };
pub(crate) const PARTS_MAX: usize = 4096;
const TICK: Duration = Duration::from_millis(50);
/// The tracker answers at once, so after this long its host may be gone without a word.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// A waiting subscriber is told that there is nothing new after so many ticks.
const TICKS_TO_ANSWER: u32 = 20;

/// What one rank has published last.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub index: usize,
    pub count: usize,
    pub step: i64,
    /// How often in a row that step has been published.
    pub repeat: u64,
    pub address: String,
    pub version: String,
    pub manifest_len: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Publish(Part),
    /// For a version other than the one with this number.
    Wait(Option<u64>),
}

/// A whole version, and its number. To `Publish` the answer is always `None`.
pub(crate) type Release = Option<(u64, Vec<Part>)>;

/// One of the publishing ranks runs it, until it is dropped.
pub struct Tracker {
    address: SocketAddr,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Tracker {
    /// `listen` is `HOST:PORT`. Only those who have the key get in.
    pub fn start(listen: &str, config: &Config) -> Result<Self> {
        let refused =
            |cause| Error::Refused(format!("cannot listen on {listen:?}: {cause}; give a free HOST:PORT of this host"));
        let server = Server::bind(resolve(listen)?, &PROTOCOL, Keyring::of(config).map_err(braid::Error::from)?.keys())
            .map_err(refused)?;
        let (address, is_stopping) = (server.address().map_err(refused)?, Arc::<AtomicBool>::default());
        let stops = is_stopping.clone();
        let run = move || {
            track(server, &stops).unwrap_or_else(|cause| tracing::error!("the publisher's port has failed: {cause}"))
        };
        Ok(Self {
            address,
            is_stopping,
            thread: Some(thread::Builder::new().name("braid-tracker".into()).spawn(run).map_err(refused)?),
        })
    }

    /// With the port that it was given, if it asked for any.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.is_stopping.store(true, SeqCst);
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn track(mut server: Server, is_stopping: &AtomicBool) -> io::Result<()> {
    let (mut parts, mut waiting) = (BTreeMap::<usize, (ClientId, Part)>::new(), BTreeMap::new());
    // A restarted publisher must not repeat a number.
    let (mut number, mut release): (_, Release) = (fastrand::u64(..1 << 52), None);
    while !is_stopping.load(SeqCst) {
        server.wait(TICK)?;
        while let Some((client, call)) = server.receive() {
            server.admit(client.id);
            match call {
                Ok(Call::Wait(known)) => _ = waiting.insert(client.id, (known, std::time::Instant::now())),
                Ok(Call::Publish(part)) => {
                    parts.retain(|_, (_, other)| other.count == part.count);
                    let is_beside =
                        |(_, other): &(ClientId, Part)| (other.step, other.repeat) == (part.step, part.repeat);
                    parts.extend(
                        (part.index < part.count.min(PARTS_MAX)).then(|| (part.index, (client.id, part.clone()))),
                    );
                    number += 1;
                    release = (parts.len() == part.count && parts.values().all(is_beside))
                        .then(|| (number, parts.values().map(|it| it.1.clone()).collect()));
                    server.send(client.id, &Release::None);
                }
                Err(_) => {
                    waiting.remove(&client.id);
                    release.take_if(|_| parts.extract_if(.., |_, (id, _)| *id == client.id).count() > 0);
                    parts.retain(|_, (id, _)| *id != client.id);
                }
            }
        }
        waiting.retain(|&id, (known, since)| {
            let news = release.as_ref().filter(|(number, _)| Some(*number) != *known);
            let answers = news.is_some() || since.elapsed() > TICKS_TO_ANSWER * TICK;
            answers.then(|| server.send(id, &news)).is_none()
        });
    }
    Ok(())
}

pub(crate) fn resolve(address: &str) -> Result<SocketAddr> {
    let found = address
        .trim()
        .to_socket_addrs()
        .and_then(|all| all.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into()));
    found.map_err(|cause| Error::Invalid(format!("{address:?} is no HOST:PORT: {cause}")))
}

/// A rank's or a subscriber's connection to the tracker, which is made again when it fails.
pub(crate) struct Line {
    pub address: SocketAddr,
    keyring: Keyring,
    connection: Option<Connection>,
}

impl Line {
    pub fn new(address: &str, config: &Config) -> Result<Self> {
        Ok(Self {
            address: resolve(address)?,
            keyring: Keyring::of(config).map_err(braid::Error::from)?,
            connection: None,
        })
    }

    pub fn call(&mut self, call: &Call, patience: Patience) -> Result<Release> {
        let (address, mut waited, mut trouble) = (self.address, Duration::ZERO, None);
        // After an error the answer may still come, so the connection is kept only on success.
        let mut connection = self.connection.take();
        loop {
            let attempt =
                connection.take().map_or_else(|| Connection::connect(address, &PROTOCOL, self.keyring.keys()), Ok);
            let answer = attempt.map_err(braid_control::Error::from).and_then(|attempt| {
                let connection = connection.insert(attempt);
                waited.is_zero().then(|| connection.send(call));
                connection.receive(TICK)
            });
            match answer {
                Ok(release) => {
                    self.connection = connection;
                    return Ok(release);
                }
                Err(braid_control::Error::Closed(cause))
                    if cause.kind() == io::ErrorKind::TimedOut && waited < ANSWER_LIMIT =>
                {
                    waited += TICK
                }
                Err(braid_control::Error::Closed(cause)) => {
                    (connection, waited, trouble) = (None, Duration::ZERO, Some(cause));
                    thread::sleep(TICK);
                }
                Err(refusal) => {
                    let advice = if refusal.is_about_key() {
                        format!("; {}", self.keyring.advice("the publisher"))
                    } else {
                        String::new()
                    };
                    return Err(Error::Refused(format!("the publisher at {address} {refusal}{advice}")));
                }
            }
            patience.check(|| match trouble.as_ref().filter(|_| waited.is_zero()) {
                Some(cause) => {
                    format!("no publisher answers at {address}: {cause}; start one, and allow that TCP port")
                }
                None => no_news(address),
            })?;
        }
    }
}

pub(crate) fn no_news(address: SocketAddr) -> String {
    format!("the publisher at {address} has no newer version from all of its ranks")
}
