//! One GPU and its pinned memory.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{env, fmt};

use braid::Region;
use braid_fork::lock;

use crate::cuda::{self, Cuda};
use crate::device::Device;
use crate::limits::{PACKET, POOL_MIB, POOL_MIB_DEFAULT, RESERVE};
use crate::pool::Pool;
use crate::{Error, Result};

const POOL_VARIABLE: &str = "BRAID_GPU_POOL_MIB";

/// Never emptied: freeing pinned memory waits for every kernel, and at exit the driver may be gone already.
static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

/// A CUDA device, in the primary context that PyTorch and NCCL use too. Clones are the same, and it stays open for the
/// life of the process.
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    ordinal: usize,
    pub device: Box<dyn Device>,
    /// May be lent to the network, and so for as long as a peer likes.
    pub pool: Arc<Pool>,
    /// Lent only to copies. So whoever finds the pool empty can go on, from ordinary memory.
    pub reserve: Arc<Pool>,
    /// For the packets that the engine copies when the NIC has the rest of a message.
    pub packet: Mutex<&'static mut [u8]>,
    /// Whether the log says that a NIC cannot reach its memory.
    pub has_warned: AtomicBool,
    /// A copy that was given up on may yet touch its buffer, so no buffer may be used again.
    stuck: AtomicBool,
}

impl Gpu {
    /// How many GPUs this process can see: at least one, or else the error says why there is none.
    pub fn count() -> Result<usize> {
        cuda::count()
    }

    /// The names of those GPUs, in order. Unlike [`open`](Self::open), it makes no context and pins nothing.
    pub fn names() -> Result<Vec<String>> {
        (0..Self::count()?).map(cuda::name).collect()
    }

    /// The GPU with this number, among those that `CUDA_VISIBLE_DEVICES` shows.
    ///
    /// The first call for a GPU pins `BRAID_GPU_POOL_MIB` of host memory (64 by default), which may wait for running
    /// kernels. Make it before starting one that waits for the network.
    pub fn open(ordinal: usize) -> Result<Self> {
        let setting = env::var_os(POOL_VARIABLE).unwrap_or_default();
        Self::open_with_pool(ordinal, parse_pool(&setting.to_string_lossy())?)
    }

    /// Like [`open`](Self::open), with the pool's size in MiB. The first call for a GPU decides it.
    pub fn open_with_pool(ordinal: usize, pool_mib: usize) -> Result<Self> {
        if !POOL_MIB.contains(&pool_mib) {
            return Err(bad_pool(&pool_mib.to_string()));
        }
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let device = Cuda::open(ordinal)?;
        let (reserve, pool) = device.pin(pool_mib << 20)?.split_at_mut(RESERVE);
        let (packet, pool) = pool.split_at_mut(PACKET);
        tracing::info!("gpu {ordinal}: {}, with {pool_mib} MiB of pinned buffers", cuda::name(ordinal)?);
        Ok(open.entry(ordinal).or_insert(Self::over(ordinal, Box::new(device), pool, reserve, packet)).clone())
    }

    /// Opens the GPU that holds this device memory.
    pub fn of_pointer(address: u64) -> Result<Self> {
        Self::open(cuda::ordinal_of(address)?)
    }

    /// Opens the GPU that is current in this thread, as after `cudaSetDevice`.
    pub fn current() -> Result<Self> {
        Self::open(cuda::current()?)
    }

    pub(crate) fn over(
        ordinal: usize,
        device: Box<dyn Device>,
        pool: &'static mut [u8],
        reserve: &'static mut [u8],
        packet: &'static mut [u8],
    ) -> Self {
        let (pool, reserve, packet) = (Pool::new(pool), Pool::new(reserve), Mutex::new(packet));
        let (has_warned, stuck) = Default::default();
        Self(Arc::new(Shared { ordinal, device, pool, reserve, packet, has_warned, stuck }))
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// A host buffer for a copy: a pinned one, or if the pool has none, an ordinary one.
    pub(crate) fn stage(&self, len: usize) -> Result<Region> {
        Ok(self.0.pool.take(len).map_or_else(|| Region::zeroed(len), Ok)?)
    }

    pub(crate) fn give_up(&self) -> Error {
        self.0.stuck.store(true, Ordering::SeqCst);
        Error::Stuck
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.0.stuck.load(Ordering::SeqCst) { Err(Error::Stuck) } else { Ok(()) }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.ordinal())
    }
}

fn parse_pool(text: &str) -> Result<usize> {
    match text.trim() {
        "" => Ok(POOL_MIB_DEFAULT),
        number => number.parse().map_err(|_| bad_pool(text)),
    }
}

fn bad_pool(text: &str) -> Error {
    let (least, most) = (POOL_MIB.start(), POOL_MIB.end());
    Error::Refused(format!("{POOL_VARIABLE} is {text:?}; give a whole number of MiB, from {least} to {most}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_pool_size_is_refused_by_name_before_the_driver_is_loaded() {
        assert_eq!([parse_pool("").unwrap(), parse_pool(" 128\r\n").unwrap()], [POOL_MIB_DEFAULT, 128]);
        for error in [parse_pool("64M").unwrap_err(), Gpu::open_with_pool(0, 7).unwrap_err()] {
            assert!(error.to_string().starts_with("BRAID_GPU_POOL_MIB is \""), "{error}");
        }
    }
}
