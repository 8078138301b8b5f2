//! Answering clients: one thread has the network, and a few read the files.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid::{Channel, Config, Endpoint, Region, Transfer};
use braid_config::{ConfigExt, Keyring};
use braid_fork::lock;

use super::message::PROTOCOL;
use super::message::{self, CHANNEL, REQUEST_MAX, REQUEST_TAG, Request};
use super::served::Served;

use crate::error::{Error, Result};
use crate::waker::Waker;
use crate::wire::Reader;

/// How often new clients are looked for.
const TICK: Duration = Duration::from_millis(20);
/// Enough reads at once to keep an NVMe disk busy.
const READERS: usize = 8;
/// Replies that are being read or sent, for one client and for all: 8 and 512 MiB of blocks.
const REPLIES_EACH: usize = 16;
const REPLIES_MAX: usize = 1024;
/// An endpoint can have 65,536 connections in its life, and a loader makes new ones in each epoch. After this many the
/// server opens another, and its clients find that one by themselves.
const CLIENTS_AN_ENDPOINT: u64 = 60_000;

/// Totals since the server started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerStats {
    pub clients: u64,
    pub requests: u64,
    pub bytes_sent: u64,
}

#[derive(Default)]
struct Shared {
    is_stopping: AtomicBool,
    clients: AtomicU64,
    requests: AtomicU64,
    bytes_sent: AtomicU64,
}

/// Serves the files of a directory to any number of [`Dataset`](super::Dataset)s, until it is dropped.
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Server {
    /// `listen` is a TCP address, as `HOST:PORT`, at which clients that have the key find the server's endpoint.
    pub fn start(directory: &Path, listen: &str, config: &Config) -> Result<Self> {
        Self::start_for(directory, listen, config, CLIENTS_AN_ENDPOINT)
    }

    pub(super) fn start_for(directory: &Path, listen: &str, config: &Config, clients_an_endpoint: u64) -> Result<Self> {
        let served = Served::new(directory)?;
        let cannot_listen =
            |cause| Error::Refused(format!("cannot listen on {listen:?}: {cause}; give a free HOST:PORT of this host"));
        let addresses: Vec<_> = listen.to_socket_addrs().map_err(cannot_listen)?.collect();
        let keyring = Keyring::of(config).map_err(braid::Error::from)?;
        let bound = addresses.iter().map(|&address| braid_control::Server::bind(address, &PROTOCOL, keyring.keys()));
        let mut listener = bound
            .reduce(|first, next| first.or(next))
            .unwrap_or(Err(io::ErrorKind::AddrNotAvailable.into()))
            .map_err(cannot_listen)?;
        let address = listener.address().map_err(cannot_listen)?;
        let mut config = config.for_files();
        config.route_to = config.route_to.or(Some(address.ip()).filter(|ip| !ip.is_unspecified()));
        let (mut endpoint, shared) = (Endpoint::listen(&config)?, Arc::new(Shared::default()));
        let state = shared.clone();
        let serve = move || {
            loop {
                run(&endpoint, &mut listener, &served, &state, clients_an_endpoint)?;
                drop(endpoint);
                if state.is_stopping.load(Relaxed) {
                    return Ok(());
                }
                endpoint = Endpoint::listen(&config)?;
            }
        };
        let serve = || serve().inspect_err(|error| tracing::error!("the data set's server has stopped: {error}"));
        let thread = thread::Builder::new().name("braid-serve".into()).spawn(serve).map_err(Error::no_thread)?;
        Ok(Self { address, shared, thread: Some(thread) })
    }

    /// Where it listens, with the port that it was given if it asked for any.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn stats(&self) -> ServerStats {
        let Shared { clients, requests, bytes_sent, .. } = &*self.shared;
        let [clients, requests, bytes_sent] = [clients, requests, bytes_sent].map(|counter| counter.load(Relaxed));
        ServerStats { clients, requests, bytes_sent }
    }

    /// False once it has failed; [`stop`](Self::stop) says why.
    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.shared.is_stopping.store(true, Relaxed);
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| Err(Error::panicked())))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A failure was logged when it happened.
        let _ = self.stop();
    }
}

struct Client {
    channel: Channel,
    request: Transfer,
    /// Requests that a reader has.
    reading: usize,
    sending: Vec<Transfer>,
}

impl Client {
    fn replies(&self) -> usize {
        self.reading + self.sending.len()
    }

    fn has_request(&self) -> bool {
        self.request.is_done() && self.replies() < REPLIES_EACH
    }
}

/// A client's number, the tag of its reply, and the request or the reply.
type Tagged<T> = (u64, u32, T);

fn next_request(channel: &Channel) -> Result<Transfer> {
    Ok(channel.recv(REQUEST_TAG, Region::zeroed(REQUEST_MAX)?))
}

/// Tells the endpoint's address to those who have proved the key. A flood of others cannot keep the thread from its clients.
fn tell_address(listener: &mut braid_control::Server, endpoint: &Endpoint) {
    let started = Instant::now();
    while started.elapsed() < TICK && listener.wait(Duration::ZERO).unwrap_or(false) {
        while let Some((client, request)) = listener.receive() {
            match request {
                // A new socket always has room for it, and a client that misses it calls again.
                Ok(()) => listener.send(client.id, &endpoint.address().to_string()),
                Err(cause) => tracing::debug!("the data set's server hung up on {}, which {cause}", client.from),
            }
            listener.remove(client.id);
        }
    }
}

/// Returns when the server is stopped, or the endpoint has had that many `clients`.
fn run(
    endpoint: &Endpoint,
    listener: &mut braid_control::Server,
    served: &Served,
    shared: &Shared,
    clients: u64,
) -> Result<()> {
    let ((to_read, requests), (read, replies)) = (channel(), channel());
    let (requests, waker) = (Mutex::new(requests), Waker::new(endpoint));
    thread::scope(|scope| {
        let mut dispatcher = Dispatcher { clients: HashMap::new(), accepted: 0, to_read, shared };
        for _ in 0..READERS {
            scope.spawn(|| answer(&requests, served, &read, &waker));
        }
        let mut tick = Instant::now();
        while !shared.is_stopping.load(Relaxed) && dispatcher.accepted < clients {
            if Instant::now() >= tick {
                tell_address(listener, endpoint);
                dispatcher.admit(endpoint)?;
                tick = Instant::now() + TICK;
            }
            replies.try_iter().for_each(|reply| dispatcher.send(reply));
            let has_room = dispatcher.take_requests()?;
            let has_news = |it: &Client| (has_room && it.has_request()) || it.sending.iter().any(Transfer::is_done);
            waker.wait(|| dispatcher.clients.values().any(has_news), Some(tick));
        }
        Ok(())
    })
}

struct Dispatcher<'a> {
    clients: HashMap<u64, Client>,
    accepted: u64,
    to_read: Sender<Tagged<Result<Request>>>,
    shared: &'a Shared,
}

impl Dispatcher<'_> {
    fn admit(&mut self, endpoint: &Endpoint) -> Result<()> {
        loop {
            let channel = match endpoint.accept(Duration::ZERO) {
                Err(braid::Error::AcceptTimedOut(_)) => return Ok(()),
                accepted => accepted?.channel(CHANNEL),
            };
            self.accepted += 1;
            self.shared.clients.fetch_add(1, Relaxed);
            let client = Client { request: next_request(&channel)?, channel, reading: 0, sending: Vec::new() };
            self.clients.insert(self.accepted, client);
        }
    }

    fn send(&mut self, (id, tag, messages): Tagged<Vec<Region>>) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        client.reading -= 1;
        if messages.is_empty() {
            client.channel.close("the server has no memory for a reply");
        }
        for message in messages {
            self.shared.bytes_sent.fetch_add(message.len() as u64, Relaxed);
            client.sending.push(client.channel.send(tag, message));
        }
    }

    fn replies(&self) -> usize {
        self.clients.values().map(Client::replies).sum()
    }

    /// Takes one from each client that has one, and says whether there is room for more.
    fn take_requests(&mut self) -> Result<bool> {
        self.clients.values_mut().for_each(|client| client.sending.retain(|reply| !reply.is_done()));
        let room = REPLIES_MAX.saturating_sub(self.replies());
        let mut ready: Vec<_> =
            self.clients.iter().filter(|(_, it)| it.has_request()).map(|(&id, it)| (it.replies(), id)).collect();
        ready.sort_unstable();
        for &(_, id) in ready.iter().take(room) {
            let mut client = self.clients.remove(&id).expect("it was just found");
            let received = client.request.wait();
            let mut reader = Reader(received.as_ref().map_or(&[], |received| &received.region[..received.len]));
            // Most often the client has gone, which is how every loader's worker ends.
            let Ok(tag) = reader.u32() else {
                client.channel.close("the request could not be read");
                continue;
            };
            self.shared.requests.fetch_add(1, Relaxed);
            self.to_read.send((id, tag, Request::decode(&mut reader))).expect("the queue outlives the dispatcher");
            (client.request, client.reading) = (next_request(&client.channel)?, client.reading + 1);
            self.clients.insert(id, client);
        }
        Ok(self.replies() < REPLIES_MAX)
    }
}

fn answer(
    requests: &Mutex<Receiver<Tagged<Result<Request>>>>,
    served: &Served,
    replies: &Sender<Tagged<Vec<Region>>>,
    waker: &Waker,
) {
    let next = || lock(requests).recv().ok();
    while let Some((id, tag, request)) = next() {
        let reply = request.and_then(|request| served.answer(&request));
        let _ = replies.send((id, tag, reply.unwrap_or_else(|error| message::refusal(&error).into_iter().collect())));
        waker.ring();
    }
}
