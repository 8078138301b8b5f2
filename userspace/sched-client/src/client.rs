//! An endpoint's thread for the scheduler.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid_config::{Config, ConfigExt, Keyring};
use braid_control::{Connection, Error};
use braid_fork::{Owner, lock};
use braid_proto::{Address, Class};
use mio::{Events, Poll, Token, Waker};

use crate::iteration::{IterationEstimator, Sample};
use crate::message::{Join, Name, Orders, PROTOCOL, Reply, Report, Request};
use crate::orders::Overrides;
use crate::probing::Probing;
use crate::shares::{Shares, share_a_host};
use crate::tuning::client::{QUICKEST_TICK, REPLIES_A_TICK, RETRY, RETRY_REFUSED, SLOWEST_TICK};
use crate::{ORDERS_LAST, REDIAL_AFTER, REPORT_INTERVAL, Scheduled, explain};

/// Stops the thread when dropped, which tells the scheduler that the endpoint has left.
pub struct Client {
    overrides: Arc<Overrides>,
    stop: Arc<AtomicBool>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    pub fn start(scheduler: String, config: &Config, endpoint: Arc<dyn Scheduled>) -> io::Result<Self> {
        let join = Join {
            name: Name::of(&endpoint.address()),
            process: process_token(&endpoint.address()),
            ip: endpoint.address().socket_addr().ip(),
            job: config.scheduled_name(),
            gpus: config.gpus,
            compute: config.compute.map(|compute| compute.as_secs_f64()),
        };
        let (overrides, stop) = (Arc::new(Overrides::new(endpoint, config.class)), Arc::new(AtomicBool::new(false)));
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), Token(0))?;
        let (config, own_overrides, own_stop) = (config.clone(), overrides.clone(), stop.clone());
        let run = move || Session::new(&scheduler, &config, join, &own_overrides).run(poll, &own_stop);
        let thread = thread::Builder::new().name("braid-sched".into()).spawn(run)?;
        Ok(Self { overrides, stop, waker, thread: Some(thread) })
    }

    pub fn set_own_class(&self, class: Class) {
        self.overrides.set_own_class(class);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        // Unwoken, the thread stops at its next tick.
        let _ = self.waker.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The name of this process's first endpoint. A forked child gets one of its own.
fn process_token(address: &Address) -> u64 {
    static FIRST: Mutex<Option<(Owner, Name)>> = Mutex::new(None);
    let mut first = lock(&FIRST);
    first.take_if(|(process, _)| !process.is_this_process());
    first.get_or_insert((Owner::this_process(), Name::of(address))).1.0
}

enum Link {
    Down,
    /// A thread of its own looks the name up, since that may take seconds.
    Resolving(Receiver<io::Result<Vec<SocketAddr>>>),
    Up {
        connection: Box<Connection>,
        has_reported: bool,
    },
}

/// Why the scheduler is of no use for now.
enum Fault {
    Control(Error),
    NoKey(braid_config::ConfigError),
    Refused(String),
}

impl<E: Into<Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Control(error.into())
    }
}

struct Session<'a> {
    scheduler: &'a str,
    config: &'a Config,
    /// As of the last call. It is read for each, so a key file that is copied in reaches a running job.
    keyring: Keyring,

    join: Join,
    overrides: &'a Overrides,
    estimator: IterationEstimator,
    shares: Shares,
    probing: Probing,
    link: Link,
    attempts: usize,
    /// While the link is up, when to give it up unless it is answered; otherwise, when to call.
    due: Instant,
    heard_at: Instant,
    report_at: Instant,
    /// What was last logged of the scheduler, so that nothing is said twice.
    logged: Option<Result<(), &'static str>>,
}

impl<'a> Session<'a> {
    fn new(scheduler: &'a str, config: &'a Config, join: Join, overrides: &'a Overrides) -> Self {
        let now = Instant::now();
        Self {
            scheduler,
            config,
            keyring: Keyring::open(),

            join,
            overrides,
            estimator: IterationEstimator::default(),
            shares: Shares::default(),
            probing: Probing::default(),
            link: Link::Down,
            attempts: 0,
            due: now,
            heard_at: now,
            report_at: now,
            logged: None,
        }
    }

    fn run(mut self, mut poll: Poll, stop: &AtomicBool) {
        let (endpoint, started, mut events) = (&self.overrides.endpoint, Instant::now(), Events::with_capacity(2));
        while !stop.load(Ordering::Acquire) {
            let (traffic, now) = (endpoint.traffic(), Instant::now());
            let remote = traffic.sent.iter().filter(|(peer, _)| !share_a_host(&endpoint.address(), peer));
            let bytes = remote.map(|(_, bytes)| bytes).sum();
            self.estimator.record(Sample { at: now - started, busy: traffic.busy, bytes, bursts: traffic.bursts });
            if let Err(fault) = self.listen(&poll, now) {
                self.hang_up(fault, now);
            }
            let owes_first =
                matches!(&self.link, Link::Up { connection, has_reported: false } if connection.is_ready());
            if now >= self.report_at || owes_first {
                self.report_at = now + REPORT_INTERVAL;
                self.report(&traffic.sent, now - started);
            }
            if let Some(tracer) = endpoint.tracer().filter(|_| self.logged == Some(Ok(()))) {
                self.probing.advance(tracer, now);
            }
            if now >= self.heard_at + ORDERS_LAST && self.overrides.has_orders() {
                tracing::warn!("no word from the scheduler for {ORDERS_LAST:?}, so its orders no longer hold");
                self.overrides.obey(Orders::default());
            }
            let tick = (self.estimator.silence() / 20).clamp(QUICKEST_TICK, SLOWEST_TICK);
            if poll.poll(&mut events, Some(tick)).is_err() {
                thread::sleep(QUICKEST_TICK);
            }
        }
    }

    fn dial(&mut self, poll: &Poll, now: Instant) -> Result<(), Fault> {
        if matches!(self.link, Link::Down) && now >= self.due {
            self.keyring = Keyring::existing(self.config).map_err(Fault::NoKey)?;
            let ((sender, addresses), name) = (mpsc::channel(), self.scheduler.to_owned());
            let resolve = move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter));
            thread::Builder::new().name("braid-resolve".into()).spawn(resolve)?;
            self.link = Link::Resolving(addresses);
        }
        let Link::Resolving(addresses) = &self.link else { return Ok(()) };
        // The resolver has time-outs of its own, and giving up sooner would only pile up its threads.
        let mut addresses = match addresses.try_recv() {
            Err(TryRecvError::Empty) => return Ok(()),
            found => found.unwrap_or(Ok(Vec::new()))?,
        };
        addresses.sort_by_key(SocketAddr::is_ipv6);
        // Successive calls try them all.
        let address = addresses.get(self.attempts % addresses.len().max(1));
        (self.attempts, self.due) = (self.attempts + 1, now + REDIAL_AFTER);
        let address = *address.ok_or(io::Error::other("the name has no address"))?;
        let mut connection = Box::new(Connection::connect(address, &PROTOCOL, self.keyring.keys())?);
        connection.register(poll.registry(), Token(1))?;
        connection.send(&Request::Join(self.join.clone()));
        self.probing.report_again();
        self.link = Link::Up { connection, has_reported: false };
        Ok(())
    }

    fn listen(&mut self, poll: &Poll, now: Instant) -> Result<(), Fault> {
        self.dial(poll, now)?;
        let Link::Up { connection, .. } = &mut self.link else { return Ok(()) };
        for _ in 0..REPLIES_A_TICK {
            match connection.try_receive::<Reply>()? {
                None => break,
                Some(Reply::Refused(why)) => return Err(Fault::Refused(braid_text::printable(&why))),
                Some(reply) if !reply.is_valid() => return Err(Error::Foreign.into()),
                Some(reply) => {
                    (self.heard_at, self.due) = (now, now + REDIAL_AFTER);
                    if self.logged.replace(Ok(())) != Some(Ok(())) {
                        tracing::info!("joined the scheduler at {}", self.scheduler);
                    }
                    if let Reply::Orders(orders) = reply {
                        self.overrides.obey(orders);
                    }
                }
            }
        }
        if now < self.due { Ok(()) } else { Err(Error::no_answer().into()) }
    }

    fn hang_up(&mut self, fault: Fault, now: Instant) {
        let (kind, pause, why) = match fault {
            Fault::Control(error @ Error::Closed(_)) => ("away", RETRY, explain(&error, &self.keyring)),
            Fault::Control(error) if error.is_about_key() => ("key", RETRY_REFUSED, explain(&error, &self.keyring)),
            Fault::Control(error) => ("protocol", RETRY_REFUSED, explain(&error, &self.keyring)),
            Fault::NoKey(error) => ("no key", RETRY, format!("cannot be called: {error}")),
            Fault::Refused(why) => ("refused", RETRY_REFUSED, format!("refuses: {why}")),
        };
        (self.link, self.due) = (Link::Down, now + pause);
        if self.logged.replace(Err(kind)) != Some(Err(kind)) {
            tracing::warn!("the scheduler at {} {why}. The job runs on, and keeps calling", self.scheduler);
        }
    }

    fn report(&mut self, sent: &[(Address, u64)], age: Duration) {
        let (endpoint, background, iteration) =
            (&self.overrides.endpoint, self.overrides.is_background(), self.estimator.iteration());
        let peers = self.shares.of(&endpoint.address(), sent, age, iteration.map_or(0.0, |iteration| iteration.period));
        self.probing.follow(endpoint.tracer(), if background { &[] } else { &peers });
        let Link::Up { connection, has_reported } = &mut self.link else { return };
        if connection.is_ready() {
            let peers = peers.into_iter().map(|(_, peer)| peer).collect();
            connection.send(&Request::Report(Report { background, iteration, peers }));
            while let Some(routes) = self.probing.take_news() {
                connection.send(&Request::Routes(routes));
            }
            *has_reported = true;
        }
    }
}
