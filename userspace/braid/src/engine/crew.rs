//! An endpoint's engines: opening their links, starting their threads, and adding up what they did.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use braid_link::{Link, LinkChoice, LinkConfig, LinkInfo, LinkKind, Tracer};
use braid_proto::policy::Policy;
use braid_proto::{Address, BulkLink, Class, Key, Rail, Settings, Traffic, Transport};

use super::affinity::Placement;
use super::local::Local;
use super::nics::Nics;
use super::offload::Offload;
use super::presence::{Listener, Monitor, Notice, Notices};
use super::seal::Seal;
use super::state::{Shared, State};
use super::streams::Streams;
use super::{Driver, Engine, News, Sharing};
use crate::{Config, Error, PeerStats, Result, Stats};

pub(crate) struct Crew {
    /// Callers post to the first and wait on it. The others have only their threads.
    drivers: Vec<Arc<Driver>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    monitor: Notices,
    pub address: Address,
    pub link: LinkKind,
    /// The NICs' names, with commas between.
    pub interface: String,
    /// Absent where a source port does not name a route: on RDMA and TCP, and with several NICs.
    pub tracer: Option<Tracer>,
}

impl Crew {
    pub fn start<P: Policy>(
        config: &Config,
        bulk_link: BulkLink,
        make_policy: impl FnMut() -> P + Send + 'static,
    ) -> Result<Self> {
        let links = open_links(config)?;
        let nics: Vec<LinkInfo> = links[0].iter().map(|link| link.info().clone()).collect();
        let unheard = |cause: &_| tracing::warn!("peers cannot tell if this process is stopped: no TCP port: {cause}");
        let listener = Listener::bind(&nics, config.ports.as_ref()).inspect_err(unheard).unwrap_or_default();
        let settings = Settings { bulk_link, ..settings(config, &nics, listener.port)? };
        let mut transport = Transport::new(settings, make_policy);
        transport.set_class(config.class, false);
        let address = transport.address();
        let (monitor, notices) = Monitor::new(&address, nics.clone(), listener).map_err(cannot_start)?;
        let seal = if config.encrypt { Seal::cipher() } else { Seal::Checksum };
        let local = open_local(config, &address)?;
        let offload = Offload::open(config, nics[0].ip)?;
        let note = if leaves_xdp(config) { "; the background class leaves AF_XDP to others" } else { "" };
        let kind = |nic: &LinkInfo| if config.link == LinkChoice::Tcp { LinkKind::Tcp } else { nic.kind };
        nics.iter().for_each(|nic| tracing::info!("link {}: {}{note}", kind(nic), nic.reason));
        let link = if offload.is_open { LinkKind::Rdma } else { kind(&nics[0]) };
        let streams = Streams::new(bulk_link).map_err(cannot_start)?;
        let mut of_shared_links = Vec::from_iter(local.descriptor());
        of_shared_links.extend(streams.tcp.as_ref().map(|tcp| tcp.descriptor()));
        of_shared_links.extend(offload.rdma.as_ref().map(|rdma| rdma.descriptor()));
        let shared =
            Arc::new(Shared::new(State::new(transport, seal, local, streams, offload, notices.clone(), config)));

        let interface = nics.iter().map(|nic| nic.interface.as_str()).collect::<Vec<_>>().join(",");
        let tracer = (nics.len() == 1 && !matches!(link, LinkKind::Rdma | LinkKind::Tcp)).then(|| links[0][0].tracer());
        let mut crew =
            Self { drivers: Vec::new(), threads: Mutex::default(), monitor: notices, address, link, interface, tracer };
        let has_siblings = config.engines > 1;
        for (index, links) in links.into_iter().enumerate() {
            let first = links[0].info();
            let seat = first.queue.map_or(std::process::id() as usize + index, |queue| queue as usize);
            let placement = Placement { numa_node: first.numa_node, seat: has_siblings.then_some(seat) };
            let nics = Nics::new(links);
            let reads_shared = !of_shared_links.is_empty();
            let descriptors = [nics.descriptors(), std::mem::take(&mut of_shared_links)].concat();
            let news = News::default();
            let engine = Engine {
                nics,
                shared: shared.clone(),
                reads_shared,
                news,
                moved: 0,
                is_idle: true,
                watched_until: None,
            };
            let (driver, thread) = Driver::start(Box::new(engine), &descriptors, placement)
                .map_err(cannot_start)
                .inspect_err(|_| crew.stop())?;
            crew.drivers.push(driver);
            crew.threads.get_mut().unwrap_or_else(PoisonError::into_inner).push(thread);
        }
        if has_siblings {
            crew.drivers.iter().for_each(|driver| driver.introduce(&crew.drivers));
        }
        let driver = crew.driver().clone();
        let report = move |report| _ = driver.with_engine(|engine| engine.on_report(report));
        let thread = monitor.start(report).map_err(cannot_start).inspect_err(|_| crew.stop())?;
        crew.threads.get_mut().unwrap_or_else(PoisonError::into_inner).push(thread);
        Ok(crew)
    }

    pub fn driver(&self) -> &Arc<Driver> {
        &self.drivers[0]
    }

    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        for driver in &self.drivers {
            driver.inspect(|engine| engine.count(&mut stats));
        }
        stats
    }

    pub fn peers(&self) -> Vec<PeerStats> {
        let mut peers = Vec::new();
        while let Some(more) = self.driver().inspect(|engine| engine.peers(peers.len())).filter(|more| !more.is_empty())
        {
            peers.extend(more);
        }
        peers
    }

    pub fn class(&self) -> Class {
        self.driver().inspect(|engine| engine.class()).unwrap_or_default()
    }

    /// Sets the class of every connection, present and future.
    pub fn set_class(&self, class: Class) {
        self.driver().share(Sharing::Class { class, scheduled: false });
    }

    /// Like [`set_class`](Self::set_class), for a job that a scheduler has ranked: the normal class then gives way too.
    pub fn set_scheduled_class(&self, class: Class) {
        self.driver().share(Sharing::Class { class, scheduled: true });
    }

    /// Sprays to `peer` only from these source ports, while any of them is healthy; with `None`, from all. False if there
    /// is no connection to it yet.
    pub fn restrict_paths(&self, peer: &Address, ports: Option<&[u16]>) -> bool {
        self.driver().share(Sharing::Ports(peer, ports))
    }

    pub fn traffic(&self) -> Traffic {
        self.driver().inspect(|engine| engine.traffic()).unwrap_or_default()
    }

    /// Closes the links and ends the threads.
    pub fn stop(&self) {
        self.drivers.iter().for_each(|driver| driver.stop());
        self.monitor.send(Notice::Stop);
        for thread in self.threads.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // The thread catches the engine's panics, so there is no error to pass on.
            let _ = thread.join();
        }
    }
}

impl Driver {
    /// False if the change could not be made, as when the engine has stopped.
    pub fn share(&self, change: Sharing) -> bool {
        self.with_engine(|engine| engine.share(change)).unwrap_or(false)
    }
}

fn cannot_start(cause: std::io::Error) -> Error {
    Error::Engine(format!("cannot start the engine: {cause}; check `ulimit -n` and `ulimit -u`"))
}

/// A NIC's queue serves one process, and a job that starts later needs it more than a background copy does.
fn leaves_xdp(config: &Config) -> bool {
    config.link == LinkChoice::Auto && config.class == Class::Background
}

/// By engine, then by NIC.
fn open_links(config: &Config) -> Result<Vec<Vec<Link>>> {
    let names = config.ifnames();
    let count = names.len().max(1);
    let open = |nic: usize| {
        Link::open(&LinkConfig {
            choice: if leaves_xdp(config) { LinkChoice::Udp } else { config.link },
            ifname: names.get(nic).map(|&name| name.into()),
            ifname_patterns: config.ifname_patterns.clone(),
            route_to: config.route_to,
            ports: config.ports.clone(),
            paths: config.paths.div_ceil(count),
            zero_copy: config.zero_copy,
            attach: config.attach,
            agent: config.agent.clone(),
        })
    };
    let mut links = vec![(0..count).map(open).collect::<std::result::Result<Vec<Link>, _>>()?];
    for _ in 1..config.engines {
        let siblings = links[0].iter_mut().map(Link::sibling).collect::<std::result::Result<_, _>>()?;
        links.push(siblings);
    }
    Ok(links)
}

fn open_local(config: &Config, address: &Address) -> Result<Local> {
    match config.uses_shm().then(|| Local::listen(address)) {
        Some(Ok(local)) => return Ok(local),
        Some(Err(cause)) if config.shm == Some(true) => {
            return Err(Error::Engine(format!("cannot use shared memory: {cause}; set BRAID_SHM=0")));
        }
        Some(Err(cause)) => tracing::warn!("peers on this host will be reached by UDP, not shared memory: {cause}"),
        None => {}
    }
    Ok(Local::default())
}

fn settings(config: &Config, nics: &[LinkInfo], presence_port: u16) -> Result<Settings> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|cause| Error::Engine(format!("cannot get random bytes: {cause}")))?;
    let least = |of: fn(&LinkInfo) -> usize| nics.iter().map(of).min().unwrap_or(0);
    let rail = |nic: &LinkInfo| Rail { ip: nic.ip, steered_port: nic.steered_port, plain_port: nic.plain_port };
    let ip = config.advertise.map_or(nics[0].ip, |outside| outside.ip());
    let key = config.key.as_deref().or(config.encrypt.then_some("")).map(|key| Key::new(key.as_bytes()));
    Ok(Settings {
        plain_port: published(nics[0].plain_port, config),
        presence_port: if presence_port == 0 { 0 } else { published(presence_port, config) },
        further_rails: nics[1..].iter().map(rail).collect(),
        sends_steered: nics.iter().all(|nic| nic.kind == LinkKind::Xdp),
        max_datagram: least(|nic| nic.max_datagram) - if config.encrypt { Seal::GROWTH } else { 0 },
        receive_buffer: least(|nic| nic.receive_buffer),
        paths: (least(|nic| nic.paths) * nics.len()).min(config.paths.max(nics.len())),
        peer_timeout: config.peer_timeout,
        key: key.map(|key| if config.encrypt { key.for_encryption() } else { key }),
        ..Settings::new(ip, published(nics[0].steered_port, config), seed)
    })
}

/// The number at which peers find `port`.
fn published(port: u16, config: &Config) -> u16 {
    match (config.advertise, &config.ports) {
        (Some(outside), Some(ports)) if outside.port() != 0 => outside.port() + (port - ports.start()),
        _ => port,
    }
}
