//! The process's endpoints, one for each device, which are open while NCCL holds anything that needs them.
//!
//! Closing one is what gets the last acknowledgements to the peers under loss, as the kernel would for a TCP socket.
//! NCCL has no `finalize` before version 11, so they close with the last comm, or at exit, and open again on demand.

use std::ffi::c_int;
use std::iter;
use std::net::IpAddr;
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use braid::{Config, Endpoint, LinkKind, RdmaMode};
use braid_config::ConfigExt;
use braid_fork::{Owner, lock};
use braid_gpu::Gpu;

use crate::abi::{Status, UNDEFINED};
use crate::device::{self, Device};
use crate::engine::{self, Engine};
use crate::error::{Error, Result};
use crate::log;
use crate::meeting::Meetings;
use crate::settings::Settings;

/// An endpoint closes in four seconds at worst. Past that, `exit` was called by a thread that is inside the plugin.
const EXIT_LIMIT: Duration = Duration::from_secs(5);
const EXIT_TICK: Duration = Duration::from_millis(1);

const NO_CLASS: c_int = UNDEFINED as c_int;

static PROCESS: Mutex<Process> = Mutex::new(Process { net: None, leases: 0, devices: Vec::new(), exiting: false });
static OPENED_BY: OnceLock<Owner> = OnceLock::new();

struct Process {
    net: Option<Arc<Net>>,
    leases: usize,
    /// NCCL keeps pointers to their strings.
    devices: Vec<&'static Device>,
    exiting: bool,
}

/// One device's endpoint.
pub struct Nic {
    pub engine: Engine,
    pub meetings: Mutex<Meetings>,
}

pub struct Net {
    pub nics: Vec<Nic>,
    pub settings: Settings,
    pub takes_cuda: bool,
    /// An endpoint cannot connect to itself, so comms within the process run between two more, on loopback.
    inner_pair: Mutex<Option<[Engine; 2]>>,
    traffic_class: AtomicI32,
    /// The thread that looks for abandoned connects, which ends when the sender is dropped.
    pub watcher: Mutex<Option<(Sender<()>, JoinHandle<()>)>>,
}

impl Process {
    fn open(&mut self) -> Result<Arc<Net>> {
        if self.exiting {
            return Err(engine::exiting());
        } else if let Some(net) = &self.net {
            return Ok(net.clone());
        }
        let settings = Settings::from_env()?;
        let engines = settings.devices()?.iter().map(Engine::open).collect::<Result<Vec<_>>>()?;
        let takes_cuda = settings.cuda != Some(false) && engines[0].with(has_gpudirect)?;
        if settings.cuda == Some(true) && !takes_cuda {
            tracing::warn!(
                "BRAID_NCCL_CUDA is set, but there is no GPUDirect here, so NCCL stages through host memory"
            );
        }
        let mut devices = Vec::new();
        for (index, engine) in engines.iter().enumerate() {
            let device = engine.with(|endpoint| describe(index, endpoint, takes_cuda))?;
            tracing::info!("{} at {}: {}", env!("CARGO_PKG_VERSION"), engine.address.socket_addr(), device.summary());
            let known = self.devices.iter().copied().find(|known| **known == device);
            devices.push(known.unwrap_or_else(|| Box::leak(Box::new(device))));
        }
        self.devices = devices;
        if OPENED_BY.set(Owner::this_process()).is_ok() {
            close_at_exit();
        }
        let nics = engines.into_iter().map(|engine| Nic { engine, meetings: Mutex::default() }).collect();
        let (inner_pair, traffic_class) = (Mutex::new(None), AtomicI32::new(NO_CLASS));
        Ok(self
            .net
            .insert(Arc::new(Net { nics, settings, takes_cuda, inner_pair, traffic_class, watcher: Mutex::default() }))
            .clone())
    }

    /// Returns the watcher's thread, which has been told to end, and holds the endpoints' last descriptors until it does.
    fn close(&mut self) -> Option<JoinHandle<()>> {
        let net = self.net.take()?;
        let watcher = lock(&net.watcher).take().map(|(_closing, thread)| thread);
        net.nics.iter().for_each(|nic| nic.engine.close());
        lock(&net.inner_pair).iter().flatten().for_each(Engine::close);
        watcher
    }
}

/// A forked child has copies of the endpoints, and none of their threads.
fn is_forked() -> bool {
    OPENED_BY.get().is_some_and(|owner| !owner.is_this_process())
}

fn describe(index: usize, endpoint: &Endpoint, takes_cuda: bool) -> Device {
    let config = endpoint.config();
    let (class, name, speed) = match config.rdma_ports().first().filter(|_| endpoint.link() == LinkKind::Rdma) {
        Some(port) => (device::RDMA_DEVICES, port.name(), config.speed.or(Some(port.speed).filter(|&it| it > 0))),
        None => (device::INTERFACES, endpoint.interface().into(), None),
    };
    Device::describe(index, Path::new(class), &name, speed.unwrap_or(endpoint.speed()), takes_cuda)
}

/// Without GPUDirect the plugin would have to copy on NCCL's proxy thread, and that deadlocks once the program waits for the GPU.
///
/// Whether the NIC can reach the GPU on which NCCL is starting. It is asked once, since NCCL keeps the answer, and a later
/// opening may be on a thread that has no GPU. Without RDMA, CUDA is not even loaded.
fn has_gpudirect(endpoint: &Endpoint) -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let config = endpoint.config();
    let may_place = endpoint.link() == LinkKind::Rdma && !config.encrypt && config.rdma_mode != Some(RdmaMode::Ud);
    let probe = || Gpu::current().and_then(|gpu| gpu.probe_direct(endpoint));
    let explain = |why: &_| tracing::info!("no GPUDirect, so NCCL will stage through host memory: {why}");
    *ANSWER.get_or_init(|| may_place && probe().inspect_err(explain).is_ok())
}

/// Opens the endpoint without holding it, so that `init` fails if it cannot be had.
pub fn open() -> Result<()> {
    lock(&PROCESS).open().map(drop)
}

pub fn device_count() -> usize {
    lock(&PROCESS).devices.len()
}

pub fn device(dev: c_int) -> Result<&'static Device> {
    let devices = &lock(&PROCESS).devices;
    let unknown =
        || Error::new(Status::InvalidArgument, format!("there is no device {dev}; braid offers {}", devices.len()));
    devices.get(dev as usize).copied().ok_or_else(unknown)
}

/// Keeps the endpoints open.
pub struct Lease(Arc<Net>);

impl Lease {
    pub fn take() -> Result<Self> {
        let mut process = lock(&PROCESS);
        let net = process.open()?;
        process.leases += 1;
        Ok(Self(net))
    }

    /// The same endpoints, without keeping them open.
    pub fn net(&self) -> Arc<Net> {
        self.0.clone()
    }
}

impl Deref for Lease {
    type Target = Net;

    fn deref(&self) -> &Net {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut process = lock(&PROCESS);
        process.leases -= 1;
        let watcher = if process.leases == 0 { process.close() } else { None };
        drop(process);
        // The watcher may itself drop the last lease, with an abandoned connect.
        let Some(watcher) = watcher.filter(|it| it.thread().id() != thread::current().id()) else { return };
        if is_forked() { std::mem::forget(watcher) } else { drop(watcher.join()) }
    }
}

impl Net {
    /// As on RoCE, the class is the IP header's whole byte, whose top six bits are the DSCP.
    pub fn set_traffic_class(&self, class: c_int) -> Result<()> {
        if class == NO_CLASS {
            return Ok(());
        }
        let bad = |_| format!("bad traffic class {class}: expected 0 to 255, which is four times the DSCP");
        let dscp = u8::try_from(class).map_err(|error| Error::new(Status::InvalidUsage, bad(error)))? >> 2;
        match self.traffic_class.swap(class, Relaxed) {
            before if before == class => return Ok(()),
            before if before == NO_CLASS => tracing::info!("traffic class {class}: DSCP {dscp}"),
            before => tracing::warn!("traffic class {class} replaces {before}: a process's communicators share one"),
        }
        self.nics.iter().try_for_each(|nic| nic.engine.with(|endpoint| endpoint.set_dscp(dscp)))
    }

    /// The device from which to reach `peer`. NCCL may pair two that are on different networks, and leave it to the kernel.
    pub fn nic_towards(&self, dev: usize, peer: IpAddr) -> &Nic {
        let is_on_link =
            |nic: &&Nic| nic.engine.with(|it| braid_link::is_on_link(it.interface(), peer)).unwrap_or(false);
        let has_route = |nic: &&Nic| {
            let own = nic.engine.address.socket_addr().ip();
            nic.engine.with(|it| braid_link::has_route(it.interface(), own, peer)).unwrap_or(false)
        };
        let own = &self.nics[dev];
        let all = || iter::once(own).chain(&self.nics).filter(|_| self.nics.len() > 1);
        all().find(is_on_link).or_else(|| all().find(has_route)).unwrap_or(own)
    }

    /// The sending and the receiving engine for a comm within this process.
    pub fn inner_pair(&self) -> Result<[Engine; 2]> {
        let mut pair = lock(&self.inner_pair);
        if let Some(pair) = &*pair {
            return Ok(pair.clone());
        }
        let mut config = Config::default();
        let outer = &self.settings.config;
        (config.ifname, config.paths) = (Some("lo".into()), 1);
        (config.shm, config.peer_timeout) = (outer.shm, outer.peer_timeout);
        let open = || Engine::open(&config).map_err(|error| error.during("connecting two ranks of one process"));
        Ok(pair.insert([open()?, open()?]).clone())
    }
}

/// Handlers run in reverse order, so this one stops the engine before CUDA's frees the buffers that it may be using.
#[allow(unsafe_code)]
fn close_at_exit() {
    extern "C" fn handler() {
        if is_forked() {
            return;
        }
        let close = || {
            log::stop();
            let mut process = lock(&PROCESS);
            process.exiting = true;
            process.close();
        };
        let Ok(closer) = thread::Builder::new().name("braid-exit".into()).spawn(close) else { return };
        let deadline = Instant::now() + EXIT_LIMIT;
        while !closer.is_finished() && Instant::now() < deadline {
            thread::sleep(EXIT_TICK);
        }
    }
    // SAFETY: the library is linked with `nodelete`, so the handler is still there at exit.
    unsafe { libc::atexit(handler) };
}
