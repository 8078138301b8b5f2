//! Opening and closing an endpoint, and making connections.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_config::ConfigExt;
use braid_fork::Owner;
use braid_observe::{Observer, Recorder, Source};
use braid_proto::BulkLink;
use braid_proto::policy::{Builtin, Policy};
use braid_sched_client::{Client, Scheduled};

use crate::engine::{Driver, Runtime};

use crate::{Address, Class, Config, Connection, Error, LinkChoice, LinkKind, PeerStats, Result, Stats};

/// A process's place on the network: its ports, its engines and its connections. One is enough for any number of peers
/// and threads.
///
/// Dropping it gives unfinished sends two seconds, fails whatever is left, and tells the peers. A forked child must not
/// use its copy; dropping that does nothing.
pub struct Endpoint {
    driver: Arc<Driver>,
    runtime: Arc<Runtime>,
    /// Absent only while the endpoint is dropped.
    observer: Option<Observer>,
    scheduler: Option<Client>,
    config: Config,
    process: Owner,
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
        let runtime = Arc::new(Runtime::start(config, bulk_link, make_policy)?);
        let (observer, scheduler) = start_services(config, &runtime).inspect_err(|_| runtime.stop())?;
        Ok(Self {
            driver: runtime.driver().clone(),
            runtime,
            observer: Some(observer),
            scheduler,
            config: config.clone(),
            process: Owner::this_process(),
        })
    }

    /// What a peer needs in order to connect.
    pub fn address(&self) -> Address {
        self.runtime.address
    }

    /// The best link that was opened. [`peers`](Self::peers) says which one each peer gets.
    pub fn link(&self) -> LinkKind {
        self.runtime.link
    }

    /// The name of the interface in use; of several, with commas between.
    pub fn interface(&self) -> &str {
        &self.runtime.interface
    }

    /// Their speed together, in Mb/s. One that does not say is taken to have 1 Gb/s for each core, from 10 to 100 Gb/s.
    pub fn speed(&self) -> u32 {
        self.runtime.speed
    }

    /// The settings that it was opened with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Marks packets from now on with this differentiated-services code point, of which the low six bits count,
    /// in place of their class's.
    pub fn set_dscp(&self, dscp: u8) {
        self.runtime.set_dscp(dscp & 0x3f);
    }

    /// The class that it was opened with, or was last given.
    pub fn class(&self) -> Class {
        self.runtime.class()
    }

    /// Sets the class of all that this endpoint sends from now on, in transfers under way too. It replaces what
    /// [`Connection::set_class`] set. While a scheduler has given the job a class, that holds in place of any but
    /// [`Class::Background`].
    pub fn set_class(&self, class: Class) {
        match &self.scheduler {
            Some(client) => client.set_own_class(class),
            None => self.runtime.set_class(class, false),
        }
    }

    /// Its flight recorder. A library on top notes its operations there, for `braid top` and `braid diagnose`.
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
        self.runtime.abort(&Error::Aborted(cause.into()));
        self.recorder().on_failure(cause);
    }

    /// The counters so far; zeros if the engine has stopped on a panic.
    pub fn stats(&self) -> Stats {
        self.runtime.stats()
    }

    /// Every connection that it has had, oldest first.
    pub fn peers(&self) -> Vec<PeerStats> {
        self.runtime.peers()
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }
}

fn start_services(config: &Config, runtime: &Arc<Runtime>) -> Result<(Observer, Option<Client>)> {
    let cannot = |what: &'static str| {
        move |cause| Error::Engine(format!("cannot start {what}: {cause}; check `ulimit -n` and `ulimit -u`"))
    };
    let http = config.metrics.map(braid_observe::listen_for_scrapes).transpose().map_err(Error::Refused)?;
    let observer =
        Observer::start(runtime.clone(), http, config.record_dir.as_deref()).map_err(cannot("the flight recorder"))?;
    let client = config.scheduler.clone().map(|scheduler| Client::start(scheduler, config, runtime.clone()));
    Ok((observer, client.transpose().map_err(cannot("the scheduler's client"))?))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.process.is_this_process() {
            // The sockets and rings are the parent's, and the locks may be held by threads that were not copied.
            return std::mem::forget((self.observer.take(), self.scheduler.take(), self.runtime.clone()));
        }
        (self.observer, self.scheduler) = (None, None);
        self.runtime.shut_down();
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({}, {})", self.address().socket_addr(), self.link())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Region;

    #[test]
    fn a_set_of_source_ports_names_the_paths_that_the_statistics_show() {
        let mut config = Config::default();
        (config.ifname, config.link) = (Some("lo".into()), LinkChoice::Udp);
        let [left, right] = [(); 2].map(|()| Endpoint::listen(&config).unwrap());
        assert!(!left.runtime.restrict_paths(&right.address(), Some(&[])));
        let [there, back] =
            [(&left, &right), (&right, &left)].map(|(from, to)| from.connect(&to.address()).unwrap().channel(0));
        let port = left.peers()[0].paths[5].port;
        assert!(left.runtime.restrict_paths(&right.address(), Some(&[port])));
        let receiving = back.recv(0, Region::zeroed(300_000).unwrap());
        there.send(0, Region::zeroed(300_000).unwrap()).wait().and(receiving.wait()).unwrap();
        // A pause of either end may quarantine the path for a moment, but it takes the first chunk.
        let paths = &left.peers()[0].paths;
        let elsewhere: u64 = paths.iter().filter(|path| path.port != port).map(|path| path.bytes_sent).sum();
        assert!(paths[5].bytes_sent > 0 && (elsewhere == 0 || left.stats().bytes_retransmitted > 0), "{paths:?}");
        assert!(left.runtime.traffic().sent[0].1 >= 300_000);
    }
}
