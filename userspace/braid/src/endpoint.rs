//! Opening and closing an endpoint, and making connections.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_proto::BulkLink;
use braid_proto::policy::{Builtin, Policy};

use crate::engine::{Crew, Driver};
use crate::observe::{Observer, Recorder};
use crate::sched::Client;
use crate::{Address, Class, Config, Connection, Error, LinkChoice, LinkKind, PeerStats, Result, Stats, Traffic};

pub(crate) const UNNAMED_PEER: &str = "the peer";

/// A process's place on the network: its ports, its engines and its connections. One is enough for any number of peers
/// and threads.
///
/// Dropping it gives unfinished sends two seconds, fails whatever is left, and tells the peers. A forked child must not
/// use its copy; dropping that does nothing.
pub struct Endpoint {
    driver: Arc<Driver>,
    crew: Arc<Crew>,
    /// Absent only while the endpoint is dropped.
    observer: Option<Observer>,
    scheduler: Option<Client>,
    config: Config,
    process: u32,
}

impl Endpoint {
    /// Opens the link that `config` asks for, and logs which it is and why.
    pub fn listen(config: &Config) -> Result<Self> {
        let (cc, lb) = (config.cc, config.lb);
        Self::start(config, (cc, lb) == Default::default(), move || Builtin::new(cc, lb))
    }

    /// Like [`listen`](Self::listen), with `make_policy` called for each peer and engine in place of `config.cc` and `config.lb`.
    pub fn listen_with<P: Policy>(config: &Config, make_policy: impl FnMut() -> P + Send + 'static) -> Result<Self> {
        Self::start(config, false, make_policy)
    }

    /// A policy that the user chose governs all traffic, so `auto` then leaves TCP alone.
    fn start<P: Policy>(
        config: &Config,
        is_default: bool,
        make_policy: impl FnMut() -> P + Send + 'static,
    ) -> Result<Self> {
        config.validate()?;
        let bulk_link = match config.link {
            LinkChoice::Tcp => BulkLink::Sockets,
            LinkChoice::Auto if is_default => BulkLink::Measured,
            _ => BulkLink::Datagrams,
        };
        let crew = Arc::new(Crew::start(config, bulk_link, make_policy)?);
        let observer = Some(Observer::start(config, crew.clone()).inspect_err(|_| crew.stop())?);
        let scheduler = Client::start(config, &crew).inspect_err(|_| crew.stop())?;
        Ok(Self {
            driver: crew.driver().clone(),
            crew,
            observer,
            scheduler,
            config: config.clone(),
            process: std::process::id(),
        })
    }

    /// What a peer needs in order to connect.
    pub fn address(&self) -> Address {
        self.crew.address
    }

    /// The best link that was opened. [`peers`](Self::peers) says which one each peer gets.
    pub fn link(&self) -> LinkKind {
        self.crew.link
    }

    /// The name of the interface in use; of several, with commas between.
    pub fn interface(&self) -> &str {
        &self.crew.interface
    }

    /// The settings that it was opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Marks packets from now on with this differentiated-services code point, of which the low six bits count,
    /// in place of their class's.
    pub fn set_dscp(&self, dscp: u8) {
        self.crew.set_dscp(dscp & 0x3f);
    }

    /// The class that it was opened with, or was last given.
    pub fn class(&self) -> Class {
        self.crew.class()
    }

    /// Sets the class of all that this endpoint sends from now on, in transfers under way too. It replaces what
    /// [`Connection::set_class`] set. While a scheduler has given the job a class, that holds in place of any but
    /// [`Class::Background`].
    pub fn set_class(&self, class: Class) {
        match &self.scheduler {
            Some(client) => client.set_own_class(class),
            None => self.crew.set_class(class),
        }
    }

    #[doc(hidden)]
    pub fn restrict_paths(&self, peer: &Address, ports: Option<&[u16]>) -> bool {
        self.crew.restrict_paths(peer, ports)
    }

    #[doc(hidden)]
    pub fn traffic(&self) -> Traffic {
        self.crew.traffic()
    }

    #[doc(hidden)]
    pub fn recorder(&self) -> &Recorder {
        self.observer.as_ref().expect("the observer goes only with the endpoint").recorder()
    }

    /// The connection to `peer`, without waiting for the network: transfers may be posted at once, and fail if the peer
    /// does not answer. Both ends may call this, any number of times, and get the same connection.
    ///
    /// If that has timed out at either end, this makes a new one, on which every channel starts afresh. Only while the
    /// old one holds messages that have arrived, and no transfer on it has failed, is that still the one returned.
    pub fn connect(&self, peer: &Address) -> Result<Connection> {
        self.open(peer, None)
    }

    /// Like [`connect`](Self::connect), with a name for the peer in errors, such as "rank 3".
    pub fn connect_named(&self, peer: &Address, name: &str) -> Result<Connection> {
        self.open(peer, Some(name))
    }

    fn open(&self, peer: &Address, name: Option<&str>) -> Result<Connection> {
        let id = self.driver.with_engine(|engine| engine.connect(peer, name))??;
        Ok(Connection::new(self.driver.clone(), id, *peer))
    }

    /// The next connection that a peer began, waiting at most `timeout` for one.
    pub fn accept(&self, timeout: Duration) -> Result<Connection> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            if let Some((id, peer)) = self.driver.with_engine(|engine| engine.state.peers.accept())?? {
                return Ok(Connection::new(self.driver.clone(), id, peer));
            }
            let ready = || self.driver.inspect(|engine| engine.state.peers.can_accept()).unwrap_or(true);
            if !self.driver.wait(&ready, deadline) {
                return Err(Error::AcceptTimedOut(timeout));
            }
        }
    }

    /// Runs the engine until `done`, or returns false at `deadline`. `done` is asked whenever a transfer may have ended,
    /// and after [`wake`](Self::wake); it must be quick, and must not post or wait.
    pub fn wait_until(&self, done: impl Fn() -> bool, deadline: Option<Instant>) -> bool {
        self.driver.wait(&done, deadline)
    }

    /// What `post` posts on this thread goes out when it returns, in as few packets as can be. It is for a caller that
    /// then waits for all of it; `post` itself must not.
    #[doc(hidden)]
    pub fn together<T>(&self, post: impl FnOnce() -> T) -> T {
        self.driver.together(post)
    }

    /// Makes every [`wait_until`](Self::wait_until) ask its condition again.
    pub fn wake(&self) {
        self.driver.wake();
    }

    /// Receives and sends one batch without waiting, for a caller with a polling loop of its own. That saves the
    /// hand-offs to the background thread, which takes over again when the calls stop.
    pub fn poll(&self) {
        self.driver.poll();
    }

    /// Fails every transfer here, now and later, and tells each connected peer `cause`, which its errors repeat.
    pub fn abort(&self, cause: &str) {
        let cause = if cause.is_empty() { "the endpoint was aborted" } else { cause };
        self.crew.abort(&Error::Aborted(cause.into()));
        self.recorder().on_failure(cause);
    }

    /// The counters so far; zeros if the engine has stopped on a panic.
    pub fn stats(&self) -> Stats {
        self.crew.stats()
    }

    /// Every connection that it has had, oldest first.
    pub fn peers(&self) -> Vec<PeerStats> {
        self.crew.peers()
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if std::process::id() != self.process {
            // The sockets and rings are the parent's, and the locks may be held by threads that were not copied.
            return std::mem::forget((self.observer.take(), self.scheduler.take(), self.crew.clone()));
        }
        (self.observer, self.scheduler) = (None, None);
        self.crew.shut_down();
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({}, {})", self.address().socket_addr(), self.link())
    }
}
