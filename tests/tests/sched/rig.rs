//! A real scheduler, a stand-in for one, and jobs that run in the test's own process, where their class can be read.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid::{Config, Endpoint, Region};
use braid_control::ClientId;
use braid_sched_client::message::{Name, Orders, Route};
use braid_sched_server::{Event, Sessions};
use braid_tests::{Testbed, eventually};
use serde_json::Value;
use xtask::process::{Background, POLL_INTERVAL, clear_braid_variables};

pub const KEY: &str = "the cluster's secret";

/// `braid sched serve` on host 0, killed when dropped.
pub struct Scheduler<'a> {
    testbed: &'a Testbed,
    pub address: SocketAddr,
    process: Background,
}

fn sched(testbed: &Testbed, key: Option<&str>, arguments: &str) -> Command {
    let mut command = testbed.braid(0);
    clear_braid_variables(&mut command);
    command.arg("sched").args(arguments.split(' ')).envs(key.map(|key| ("BRAID_KEY", key)));
    command
}

impl<'a> Scheduler<'a> {
    pub fn start(testbed: &'a Testbed, address: SocketAddr) -> Self {
        let process = Background::start(&mut sched(testbed, Some(KEY), &format!("serve --listen {address}"))).unwrap();
        let scheduler = Self { testbed, address, process };
        eventually("the scheduler answers", || scheduler.run("status --scheduler", Some(KEY)).status.success());
        scheduler
    }

    /// Runs `braid sched`, with this scheduler's address as the last argument.
    pub fn run(&self, arguments: &str, key: Option<&str>) -> Output {
        sched(self.testbed, key, &format!("{arguments} {}", self.address)).output().unwrap()
    }

    pub fn jobs(&self) -> Vec<Value> {
        let status = self.run("status --json --scheduler", Some(KEY));
        assert!(status.status.success(), "{status:?}");
        serde_json::from_slice::<Value>(&status.stdout).unwrap()["jobs"].as_array().unwrap().clone()
    }

    pub fn await_jobs(&self, what: &str, is_so: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut jobs = Vec::new();
        eventually(what, || {
            thread::sleep(5 * POLL_INTERVAL);
            jobs = self.jobs();
            is_so(&jobs)
        });
        jobs
    }

    /// Returns its log.
    pub fn kill(self) -> String {
        self.process.finish(Instant::now()).unwrap().stderr
    }
}

/// A thread that repeats something until it is dropped.
pub struct Repeating(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Repeating {
    pub fn start(mut step: impl FnMut() + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let repeat = move || {
            while !stopped.load(Relaxed) {
                step();
            }
        };
        Self(stop, Some(thread::spawn(repeat)))
    }
}

impl Drop for Repeating {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        assert!(self.1.take().unwrap().join().is_ok() || thread::panicking());
    }
}

#[derive(Default)]
struct Desk {
    callers: HashMap<Name, ClientId>,
    routes: HashMap<ClientId, Vec<Route>>,
    orders: HashMap<Name, Orders>,
}

/// A scheduler that gives whatever orders the test wants.
pub struct StandIn {
    pub address: SocketAddr,
    desk: Arc<Mutex<Desk>>,
    /// Its connections stay open while this is set, and nothing is read or answered.
    pub is_frozen: Arc<AtomicBool>,
    _thread: Repeating,
}

impl StandIn {
    pub fn listen(address: SocketAddr) -> Self {
        let (mut sessions, desk) = (Sessions::listen(address, &[KEY.into()]).unwrap(), Arc::<Mutex<Desk>>::default());
        let (address, is_frozen) = (sessions.address().unwrap(), Arc::<AtomicBool>::default());
        let (shared, frozen) = (desk.clone(), is_frozen.clone());
        let step = move || {
            if frozen.load(Relaxed) {
                return thread::sleep(POLL_INTERVAL);
            }
            let (events, mut desk) = (sessions.wait(POLL_INTERVAL).unwrap(), shared.lock().unwrap());
            for (caller, event) in events {
                match event {
                    Event::Joined(join) => _ = desk.callers.insert(join.name, caller),
                    Event::Traced(routes) => _ = desk.routes.insert(caller, routes.routes),
                    _ => {}
                }
            }
            for (name, &caller) in &desk.callers {
                desk.orders.get(name).into_iter().for_each(|orders| sessions.order(caller, orders.clone()));
            }
            drop(desk);
            thread::sleep(POLL_INTERVAL);
        };
        Self { address, desk, is_frozen, _thread: Repeating::start(step) }
    }

    pub fn order(&self, endpoint: &Endpoint, orders: Orders) {
        self.desk.lock().unwrap().orders.insert(Name::of(&endpoint.address()), orders);
    }

    /// What the endpoint last said of its routes.
    pub fn routes(&self, endpoint: &Endpoint) -> Vec<Route> {
        let desk = self.desk.lock().unwrap();
        let routes = desk.callers.get(&Name::of(&endpoint.address())).and_then(|caller| desk.routes.get(caller));
        routes.cloned().unwrap_or_default()
    }
}

pub fn config(scheduler: SocketAddr, ifname: &str, link: &str) -> Config {
    let mut config = Config::default();
    (config.scheduler, config.key) = (Some(scheduler.to_string()), Some(KEY.into()));
    (config.ifname, config.link) = (Some(ifname.into()), link.parse().unwrap());
    (config.paths, config.peer_timeout) = (64, Duration::from_secs(60));
    config
}

pub struct Pair(pub [Endpoint; 2]);

impl Pair {
    pub fn on_hosts(testbed: &Testbed, hosts: [usize; 2], config: &Config) -> Arc<Self> {
        Arc::new(Self(hosts.map(|host| testbed.on_host(host, || Endpoint::listen(config).unwrap()))))
    }

    /// Sends from the first to the second, and checks what arrives.
    pub fn transfer(&self, len: usize) {
        let ([sender, receiver], mut bytes) = (&self.0, vec![0; len]);
        fastrand::fill(&mut bytes);
        let receiving = receiver.connect(&sender.address()).unwrap().channel(0).recv(1, Region::zeroed(len).unwrap());
        let sending = sender.connect(&receiver.address()).unwrap().channel(0).send(1, Region::copy_of(&bytes).unwrap());
        assert!(receiving.wait().unwrap().region[..] == bytes);
        sending.wait().unwrap();
    }

    pub fn iterate(self: &Arc<Self>, compute_ms: u64, len: usize) -> Repeating {
        let pair = self.clone();
        Repeating::start(move || {
            thread::sleep(Duration::from_millis(compute_ms));
            pair.transfer(len);
        })
    }
}
