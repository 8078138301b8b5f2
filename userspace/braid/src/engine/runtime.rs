//! An endpoint's shards together: starting and stopping them, changing them all, and adding up what they did.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use braid_fork::lock;
use braid_link::{LinkInfo, LinkKind, Tracer};
use braid_observe::Source;
use braid_proto::Encryption;
use braid_proto::policy::Policy;
use braid_proto::{Address, Bond, BulkLink, Class, Key, Rail, Settings, Traffic, Transport};
use braid_sched_client::Scheduled;

use super::affinity::Placement;
use super::links::Host;
use super::presence::{Listener, Monitor, Notice, Notices};
use super::shards::Shard;
use super::state::State;
use super::{Driver, Engine, Task};
use crate::LinkChoice;
use crate::engine::tuning::runtime::{CLOSE_LIMIT, FLUSH_LIMIT};
use crate::{Config, Error, PeerStats, Result, Stats};

pub(crate) struct Runtime {
    /// By shard.
    drivers: Vec<Arc<Driver>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    monitor: Notices,
    pub address: Address,
    pub link: LinkKind,
    /// The NICs' names, with commas between.
    pub interface: String,
    pub speed: u32,
    tracer: Option<Tracer>,
}

impl Runtime {
    pub fn start<P: Policy>(
        config: &Config,
        bulk_link: BulkLink,
        make_policy: impl FnMut() -> P + Send + 'static,
    ) -> Result<Self> {
        let mut host = Host::open(config)?;
        let (nics, link, tracer, count) = (host.nics.clone(), host.kind, host.tracer.take(), host.queues.len());
        let unheard = |cause: &_| tracing::warn!("peers cannot tell if this process is stopped: no TCP port: {cause}");
        let listener = Listener::bind(&nics, config.ports.as_ref()).inspect_err(unheard).unwrap_or_default();
        let settings = Settings { bulk_link, shards: count as u8, ..settings(config, &nics, listener.port)? };
        let make_policy = Arc::new(Mutex::new(make_policy));
        let transport = |shard: usize| {
            let make = make_policy.clone();
            let make = move || Box::new(lock(&make)()) as Box<dyn Policy>;
            Transport::new(Settings { shard: shard as u8, ..settings.clone() }, make)
        };
        let address = transport(0).address();
        let interface = nics.iter().map(|nic| nic.interface.as_str()).collect::<Vec<_>>().join(",");
        let speed = super::shards::speed(&nics, config);
        let (monitor, notices) =
            Monitor::new(&address, nics, listener, config.ports.clone()).map_err(Error::cannot_start)?;
        let placements: Vec<_> =
            host.queues.iter().zip(0..).map(|(it, at)| Placement::of(it[0].info(), at, count)).collect();
        let shards = Shard::all(count).map_err(Error::cannot_start)?;
        let links = host.into_links(config, &address, bulk_link)?;

        let (drivers, threads) = Default::default();
        let mut runtime = Self { drivers, threads, monitor: notices.clone(), address, link, interface, speed, tracer };
        // The first comes last, since it is given the others.
        for ((shard, sleepers), links) in shards.into_iter().zip(links).rev() {
            let index = shard.index;
            let engine = Engine::new(links, State::new(transport(index), shard, notices.clone(), config));
            let further = if index == 0 { runtime.drivers.clone() } else { Vec::new() };
            let started = Driver::start(engine, sleepers, further, placements[index]);
            let (driver, thread) = started.map_err(Error::cannot_start).inspect_err(|_| runtime.stop())?;
            runtime.drivers.insert(0, driver);
            runtime.threads.get_mut().unwrap_or_else(PoisonError::into_inner).push(thread);
        }
        let drivers = runtime.drivers.clone();
        let report = move |shard: usize, report| {
            drivers.get(shard).map(|driver| driver.with_engine(|engine| engine.state.on_report(report)));
        };
        let thread = monitor.start(report).map_err(Error::cannot_start).inspect_err(|_| runtime.stop())?;
        runtime.threads.get_mut().unwrap_or_else(PoisonError::into_inner).push(thread);
        Ok(runtime)
    }

    /// The first shard's, which callers post to and wait on.
    pub fn driver(&self) -> &Arc<Driver> {
        &self.drivers[0]
    }

    /// A shard that has stopped has failed everything already, and needs no change.
    fn change_all(&self, change: impl Fn(&mut State)) {
        self.drivers.iter().for_each(|driver| _ = driver.with_engine(|engine| change(&mut engine.state)));
    }

    pub fn class(&self) -> Class {
        self.driver().inspect(|engine| engine.state.transport.class()).unwrap_or_default()
    }

    pub fn set_dscp(&self, dscp: u8) {
        self.change_all(|state| state.dscp = Some(dscp));
    }

    fn close(&self, drivers: &[Arc<Driver>], error: &Error) {
        let cause = self.driver().inspect(|engine| engine.state.peers.cause_to_tell(error)).unwrap_or_default();
        drivers.iter().rev().for_each(|it| _ = it.with_engine(|engine| engine.state.close(error.clone(), &cause)));
    }

    /// Fails every transfer, and tells the peers why.
    pub fn abort(&self, error: &Error) {
        self.close(&self.drivers, error);
    }

    /// Lets sends finish, tells the peers, and stops.
    pub fn shut_down(&self) {
        await_all(&self.drivers, FLUSH_LIMIT, |state| !state.transport.has_unfinished_sends());
        // A peer fails its ranges when the first shard closes, so before that it must learn of all that arrived.
        for drivers in [&self.drivers[1..], &self.drivers[..1]] {
            self.close(drivers, &Error::Closed);
            await_all(drivers, CLOSE_LIMIT, |state| state.transport.is_closed());
        }
        self.stop();
    }

    /// Closes the links and ends the threads.
    pub fn stop(&self) {
        self.drivers.iter().for_each(|driver| driver.stop());
        self.monitor.send(Notice::Stop);
        for thread in lock(&self.threads).drain(..) {
            // The thread catches the engine's panics, so there is no error to pass on.
            let _ = thread.join();
        }
    }
}

impl Source for Runtime {
    fn address(&self) -> Address {
        self.address
    }

    fn link(&self) -> LinkKind {
        self.link
    }

    fn interface(&self) -> &str {
        &self.interface
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.drivers.iter().for_each(|driver| _ = driver.inspect(|engine| engine.count(&mut stats)));
        stats
    }

    fn peers(&self) -> Vec<PeerStats> {
        let mut peers = peers_of(self.driver());
        let places: HashMap<_, _> = peers.iter().zip(0..).filter_map(|((bond, _), at)| bond.zip(Some(at))).collect();
        for (bond, shard) in self.drivers[1..].iter().flat_map(|driver| peers_of(driver)) {
            bond.and_then(|bond| places.get(&bond))
                .into_iter()
                .for_each(|&at: &usize| braid_observe::stats::add_shard(&mut peers[at].1, &shard));
        }
        peers.into_iter().map(|(_, peer)| peer).collect()
    }
}

impl Scheduled for Runtime {
    fn address(&self) -> Address {
        self.address
    }

    fn tracer(&self) -> Option<&Tracer> {
        self.tracer.as_ref()
    }

    fn set_class(&self, class: Class, is_ranked: bool) {
        self.change_all(|state| state.transport.set_class(class, is_ranked));
    }

    /// Shards work at the same time, so the busiest stands for all.
    fn traffic(&self) -> Traffic {
        let mut shards = self.drivers.iter().filter_map(|driver| driver.inspect(|engine| engine.state.traffic()));
        let mut total = shards.next().unwrap_or_default();
        let places: HashMap<_, _> = total.sent.iter().zip(0..).map(|(&(peer, _), at)| (peer, at)).collect();
        for Traffic { busy, sent, .. } in shards {
            total.busy = total.busy.max(busy);
            for (peer, bytes) in sent {
                places.get(&peer).into_iter().for_each(|&at: &usize| total.sent[at].1 += bytes);
            }
        }
        total
    }

    fn restrict_paths(&self, peer: &Address, ports: Option<&[u16]>) -> bool {
        let id = self.driver().inspect(|engine| engine.state.transport.connection_to(peer, None)).flatten();
        id.inspect(|&id| self.driver().perform(id, Task::Restrict(ports.map(Arc::from)))).is_some()
    }
}

fn await_all(drivers: &[Arc<Driver>], limit: Duration, holds: impl Fn(&State) -> bool) {
    let deadline = Instant::now() + limit;
    for driver in drivers {
        driver.wait(&|| driver.inspect(|engine| holds(&engine.state)).unwrap_or(true), Some(deadline));
    }
}

fn peers_of(driver: &Driver) -> Vec<(Option<Bond>, PeerStats)> {
    let mut peers = Vec::new();
    while let Some(more) = driver.inspect(|engine| engine.peers(peers.len())).filter(|more| !more.is_empty()) {
        peers.extend(more);
    }
    peers
}

fn settings(config: &Config, nics: &[LinkInfo], presence_port: u16) -> Result<Settings> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|cause| Error::Engine(format!("cannot get random bytes: {cause}")))?;
    let least = |of: fn(&LinkInfo) -> usize| nics.iter().map(of).min().unwrap_or(0);
    let rail = |nic: &LinkInfo| Rail { ip: nic.ip, steered_port: nic.steered_port, plain_port: nic.plain_port };
    let ip = config.advertise.map_or(nics[0].ip, |outside| outside.ip());
    let key = config.key.as_deref().or(config.encrypt.then_some("")).map(|key| Key::new(key.as_bytes()));
    let defaults = Settings::new(ip, published(nics[0].steered_port, config), seed);
    Ok(Settings {
        plain_port: published(nics[0].plain_port, config),
        presence_port: if presence_port == 0 { 0 } else { published(presence_port, config) },
        further_rails: nics[1..].iter().map(rail).collect(),
        sends_steered: nics.iter().all(|nic| nic.kind == LinkKind::Xdp),
        has_kernel_paths: nics.iter().all(|nic| nic.has_kernel_paths),
        max_datagram: least(|nic| nic.max_datagram),
        receive_buffer: least(|nic| nic.receive_buffer),
        paths: (least(|nic| nic.paths) * nics.len()).min(config.paths.max(nics.len())),
        peer_timeout: config.peer_timeout,
        encryption: match (config.encrypt, config.encrypt_public) {
            (true, _) => Encryption::Always,
            (_, true) => Encryption::Public,
            _ => Encryption::Never,
        },
        key: key.map(|key| if config.encrypt { key.for_encryption() } else { key }),
        long_credit: if config.link == LinkChoice::Rdma { 0 } else { defaults.long_credit },
        ..defaults
    })
}

/// The number at which peers find `port`.
fn published(port: u16, config: &Config) -> u16 {
    match (config.advertise, &config.ports) {
        (Some(outside), Some(ports)) if outside.port() != 0 => outside.port() + (port - ports.start()),
        _ => port,
    }
}
