//! The thread that answers requests, for a publisher or for a subscriber that passes on what it has got.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid::{Address, Channel, Config, Connection, Endpoint, Region, Transfer};
use braid_config::ConfigExt;
use braid_fork::lock;
use zerocopy::FromBytes;

use crate::wire::{CHANNEL, REQUESTS, Request};
use crate::{Error, Result};

/// How often new peers are looked for.
const TICK: Duration = Duration::from_millis(10);
/// Replies that one peer may have unsent, and requests that may wait for it. An honest one has fewer.
const OPEN_MAX: usize = 256;

pub trait Answer: Send + 'static {
    /// The reply, which is empty if there is to be none; or `None` if it is too soon to say.
    fn answer(&mut self, from: Address, request: &Request) -> Option<Vec<u8>>;

    /// Called every tick, with the peers that have gone.
    fn tidy(&mut self, gone: &[Address]);
}

struct Client {
    channel: Channel,
    next: Option<Transfer>,
    waiting: Vec<Request>,
    sending: Vec<Transfer>,
}

#[derive(Default)]
struct Signals {
    is_stopping: AtomicBool,
    /// Some request that was waiting may have its answer.
    has_more: AtomicBool,
    /// Connections that this end began, of which `accept` tells nothing.
    begun: std::sync::Mutex<Vec<Connection>>,
}

pub struct Relay {
    pub endpoint: Arc<Endpoint>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    /// `towards` is an address that the interface must hold or reach.
    pub fn start(config: &Config, towards: std::net::IpAddr, answer: impl Answer) -> Result<Self> {
        let mut config = config.for_files();
        config.route_to = config.route_to.or(Some(towards).filter(|ip| !ip.is_unspecified()));
        let (endpoint, signals) = (Arc::new(Endpoint::listen(&config)?), Arc::<Signals>::default());
        let shared = (endpoint.clone(), signals.clone());
        let thread =
            thread::Builder::new().name("braid-weights".into()).spawn(move || serve(&shared.0, &shared.1, answer));
        let thread = Some(thread.map_err(|cause| Error::Refused(format!("cannot start a thread: {cause}")))?);
        Ok(Self { endpoint, signals, thread })
    }

    /// The peer may ask things of this end too.
    pub fn connect(&self, peer: &Address, name: &str) -> Result<Channel> {
        let connection = self.endpoint.connect_named(peer, name)?;
        lock(&self.signals.begun).push(connection.clone());
        Ok(connection.channel(CHANNEL))
    }

    pub fn on_more(&self) {
        self.signals.has_more.store(true, SeqCst);
        self.endpoint.wake();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.signals.is_stopping.store(true, SeqCst);
        self.on_more();
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn expect(channel: &Channel) -> Option<Transfer> {
    Some(channel.recv(REQUESTS, Region::zeroed(size_of::<Request>()).ok()?))
}

fn serve(endpoint: &Endpoint, signals: &Signals, mut answer: impl Answer) {
    let (mut clients, mut next_tick) = (HashMap::<Connection, Client>::new(), Instant::now());
    while !signals.is_stopping.load(SeqCst) {
        if Instant::now() >= next_tick {
            next_tick = Instant::now() + TICK;
            let begun = std::mem::take(&mut *lock(&signals.begun));
            for connection in begun.into_iter().chain(std::iter::from_fn(|| endpoint.accept(Duration::ZERO).ok())) {
                let channel = connection.channel(CHANNEL);
                clients.entry(connection).or_insert_with(|| Client {
                    next: expect(&channel),
                    channel,
                    waiting: Vec::new(),
                    sending: Vec::new(),
                });
            }
            answer.tidy(
                &clients.extract_if(|_, client| client.next.is_none()).map(|(it, _)| it.peer()).collect::<Vec<_>>(),
            );
        }
        signals.has_more.store(false, SeqCst);
        clients.iter_mut().for_each(|(connection, client)| client.advance(connection.peer(), &mut answer));
        endpoint
            .wait_until(|| signals.has_more.load(SeqCst) || clients.values().any(Client::has_request), Some(next_tick));
    }
}

impl Client {
    fn has_request(&self) -> bool {
        self.waiting.len() + self.sending.len() < OPEN_MAX && self.next.as_ref().is_some_and(Transfer::is_done)
    }

    /// One new request a turn, so that no peer's backlog holds up another.
    fn advance(&mut self, from: Address, answer: &mut impl Answer) {
        self.sending.retain(|transfer| !transfer.is_done());
        if self.has_request() {
            let message = self.next.take().and_then(|transfer| transfer.wait().ok());
            let request = message.and_then(|message| Request::read_from_bytes(&message.region[..message.len]).ok());
            self.waiting.extend(request);
            self.next = request.and_then(|_| expect(&self.channel));
        }
        self.waiting.retain(|request| {
            let Some(reply) = answer.answer(from, request) else { return true };
            let reply = Region::copy_of(&reply).ok().filter(|reply| !reply.is_empty());
            self.sending.extend(reply.map(|reply| self.channel.send(request.tag.get(), reply)));
            false
        });
    }
}
