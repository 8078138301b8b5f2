//! An endpoint's thread for the scheduler.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};

use super::line::{Line, News, Trouble};
use super::message::{Join, Name, Orders, Reply, Report, Request};
use super::orders::Helm;
use super::probing::Probing;
use super::rhythm::{Rhythm, Sample};
use super::shares::{Shares, share_a_host};
use super::{ORDERS_LAST, REDIAL_AFTER, REPORT_INTERVAL};
use crate::config::Keyring;
use crate::engine::Crew;
use crate::{Address, Class, Config, Error, Result};

/// How often the counters are sampled: every twentieth of the present silence, within these bounds. The first shows an
/// iteration of 50 ms; the second lets an idle endpoint rest.
const QUICKEST_TICK: Duration = Duration::from_millis(10);
const SLOWEST_TICK: Duration = Duration::from_millis(200);
/// The pause before calling a scheduler that is away, and one that will not have this endpoint.
const RETRY: Duration = Duration::from_secs(1);
const RETRY_REFUSED: Duration = Duration::from_secs(10);
/// Replies read in one tick, so that a scheduler that talks without end cannot keep the thread from stopping.
const REPLIES_A_TICK: usize = 64;

/// Stops the thread when dropped, which tells the scheduler that the endpoint has left.
pub(crate) struct Client {
    helm: Arc<Helm>,
    stop: Arc<AtomicBool>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    /// `None` if `config` names no scheduler.
    pub fn start(config: &Config, crew: &Arc<Crew>) -> Result<Option<Self>> {
        let spawn = |scheduler: &String| Self::spawn(scheduler.clone(), config, crew);
        config.scheduler.as_ref().map(spawn).transpose().map_err(|cause| {
            Error::Engine(format!("cannot start the scheduler's client: {cause}; check `ulimit -n` and `ulimit -u`"))
        })
    }

    fn spawn(scheduler: String, config: &Config, crew: &Arc<Crew>) -> io::Result<Self> {
        let join = Join {
            name: Name::of(&crew.address),
            process: process_token(&crew.address),
            ip: crew.address.socket_addr().ip(),
            job: config.job.clone().or(config.default_job.clone()),
            gpus: config.gpus,
            compute: config.compute.map(|compute| compute.as_secs_f64()),
        };
        let (helm, stop) = (Arc::new(Helm::new(crew.clone(), config.class)), Arc::new(AtomicBool::new(false)));
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), Token(0))?;
        let (config, own_helm, own_stop) = (config.clone(), helm.clone(), stop.clone());
        let run = move || Session::new(&scheduler, &config, join, &own_helm).run(poll, &own_stop);
        let thread = thread::Builder::new().name("braid-sched".into()).spawn(run)?;
        Ok(Self { helm, stop, waker, thread: Some(thread) })
    }

    pub fn set_own_class(&self, class: Class) {
        self.helm.set_own_class(class);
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
    static FIRST: Mutex<Option<(u32, Name)>> = Mutex::new(None);
    let mut first = FIRST.lock().unwrap_or_else(PoisonError::into_inner);
    first.take_if(|(process, _)| *process != std::process::id());
    first.get_or_insert((std::process::id(), Name::of(address))).1.0
}

struct Session<'a> {
    scheduler: &'a str,
    config: &'a Config,
    /// As of the last call. It is read for each, so a key file that is copied in reaches a running job.
    keyring: Keyring,
    uses_second_key: bool,
    join: Join,
    helm: &'a Helm,
    rhythm: Rhythm,
    shares: Shares,
    probing: Probing,
    line: Option<Line>,
    attempts: usize,
    /// With a line, when to give it up unless it is answered; without, when to call.
    due: Instant,
    heard_at: Instant,
    report_at: Instant,
    /// What was last logged of the scheduler, so that nothing is said twice.
    standing: Option<std::result::Result<(), std::mem::Discriminant<Trouble>>>,
}

impl<'a> Session<'a> {
    fn new(scheduler: &'a str, config: &'a Config, join: Join, helm: &'a Helm) -> Self {
        let now = Instant::now();
        Self {
            scheduler,
            config,
            keyring: Keyring::open(),
            uses_second_key: false,
            join,
            helm,
            rhythm: Rhythm::default(),
            shares: Shares::default(),
            probing: Probing::default(),
            line: None,
            attempts: 0,
            due: now,
            heard_at: now,
            report_at: now,
            standing: None,
        }
    }

    fn run(mut self, mut poll: Poll, stop: &AtomicBool) {
        let (crew, started, mut events) = (&self.helm.crew, Instant::now(), Events::with_capacity(2));
        while !stop.load(Ordering::Acquire) {
            let (traffic, now) = (crew.traffic(), Instant::now());
            let remote = traffic.sent.iter().filter(|(peer, _)| !share_a_host(&crew.address, peer));
            let bytes = remote.map(|(_, bytes)| bytes).sum();
            self.rhythm.record(Sample { at: now - started, busy: traffic.busy, bytes, bursts: traffic.bursts });
            if let Err(trouble) = self.listen(&poll, now) {
                self.hang_up(&trouble, now);
            }
            if now >= self.report_at {
                self.report_at = now + REPORT_INTERVAL;
                self.report(&traffic.sent, now - started);
            }
            if let Some(tracer) = crew.tracer.as_ref().filter(|_| self.standing == Some(Ok(()))) {
                self.probing.advance(tracer, now);
            }
            if now >= self.heard_at + ORDERS_LAST && self.helm.has_orders() {
                tracing::warn!("no word from the scheduler for {ORDERS_LAST:?}, so its orders no longer hold");
                self.helm.obey(Orders::default());
            }
            let tick = (self.rhythm.silence() / 20).clamp(QUICKEST_TICK, SLOWEST_TICK);
            if poll.poll(&mut events, Some(tick)).is_err() {
                thread::sleep(QUICKEST_TICK);
            }
        }
    }

    fn listen(&mut self, poll: &Poll, now: Instant) -> std::result::Result<(), Trouble> {
        if self.line.is_none() && now >= self.due {
            self.keyring = Keyring::existing(self.config)?;
            let key = self.keyring.second().filter(|_| self.uses_second_key).or(self.keyring.first());
            self.line = Some(Line::dial(self.scheduler, key, self.attempts)?);
            (self.attempts, self.due) = (self.attempts + 1, now + REDIAL_AFTER);
        }
        let Some(line) = &mut self.line else { return Ok(()) };
        if line.is_resolving() {
            // The resolver has time-outs of its own, and giving up sooner would only pile up its threads.
            self.due = now + REDIAL_AFTER;
        }
        for _ in 0..REPLIES_A_TICK {
            match line.hear(poll)? {
                None => break,
                Some(News::Greeted) => {
                    line.send(&Request::Join(self.join.clone()));
                    self.probing.report_again();
                    self.report_at = now;
                }
                Some(News::Reply(reply)) => {
                    self.heard_at = now;
                    if self.standing.replace(Ok(())) != Some(Ok(())) {
                        tracing::info!("joined the scheduler at {}", self.scheduler);
                    }
                    if let Reply::Orders(orders) = reply {
                        self.helm.obey(orders);
                    }
                }
            }
            self.due = now + REDIAL_AFTER;
        }
        if now < self.due { Ok(()) } else { Err(Trouble::silence()) }
    }

    fn hang_up(&mut self, trouble: &Trouble, now: Instant) {
        self.line = None;
        if *trouble == Trouble::WrongKey && self.keyring.second().is_some() {
            self.uses_second_key = !self.uses_second_key;
            if self.uses_second_key {
                // At once, and at the same one of the name's addresses.
                (self.due, self.attempts) = (now, self.attempts - 1);
                return;
            }
        }
        self.due = now + if matches!(trouble, Trouble::Away(_) | Trouble::NoKey(_)) { RETRY } else { RETRY_REFUSED };
        let standing = Err(std::mem::discriminant(trouble));
        if self.standing.replace(standing) != Some(standing) {
            tracing::warn!("{}. The job runs on, and keeps calling", trouble.describe(self.scheduler, &self.keyring));
        }
    }

    fn report(&mut self, sent: &[(Address, u64)], age: Duration) {
        let (crew, background, iteration) = (&self.helm.crew, self.helm.is_background(), self.rhythm.iteration());
        let peers = self.shares.of(&crew.address, sent, age, iteration.map_or(0.0, |iteration| iteration.period));
        self.probing.follow(crew.tracer.as_ref(), if background { &[] } else { &peers });
        let Some(line) = self.line.as_mut().filter(|line| line.is_ready()) else { return };
        let peers = peers.into_iter().map(|(_, peer)| peer).collect();
        line.send(&Request::Report(Report { background, iteration, peers }));
        while let Some(routes) = self.probing.take_news() {
            line.send(&Request::Routes(routes));
        }
    }
}
