//! A device whose memory is the host's, so that any RDMA device can reach it. It notes each copy and flush.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use braid_fork::lock;

use crate::device::{Device, Direction, DmaBuf, Event};
use crate::limits::{COPY_LIMIT, PACKET, RESERVE, WINDOW};
use crate::{DeviceRegion, Error, Gpu, Result};

/// Flipping this bit gives an address at which no process has memory, as a GPU's is without nvidia-peermem.
const UNMAPPED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    ByGpu,
    ByNic,
}

pub struct Copied {
    pub direction: Direction,
    len: usize,
    /// Through the pool or its reserve, and not by the engine.
    is_staged: bool,
}

#[derive(Default)]
pub struct State {
    /// Each allocation, as it was at the last flush.
    pub memory: BTreeMap<u64, Vec<u8>>,
    pub copies: Vec<Copied>,
    pub exposures: usize,
    pub flushes: usize,
    pub refusal: Option<Refusal>,
    pub fails_to_flush: bool,
    /// Whether the callers' streams have work left.
    pub is_busy: bool,
    packet: usize,
}

#[derive(Clone, Default)]
struct HostDevice(Arc<Mutex<State>>);

pub struct HostGpu {
    pub gpu: Gpu,
    device: HostDevice,
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut((address & !UNMAPPED) as usize)
}

/// # Safety
/// The bytes must be allocated.
unsafe fn snapshot(address: u64, len: usize) -> Vec<u8> {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(pointer(address), len) }.to_vec()
}

impl HostGpu {
    pub fn new() -> Self {
        let (device, [pool, reserve, packet]) =
            (HostDevice::default(), [WINDOW, RESERVE, PACKET].map(|len| vec![0; len].leak()));
        lock(&device.0).packet = packet.as_ptr().addr();
        Self { gpu: Gpu::over(0, Box::new(device.clone()), pool, reserve, packet), device }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.device.0)
    }

    pub fn holding(&self, bytes: &[u8]) -> DeviceRegion {
        let region = self.gpu.allocate(bytes.len()).unwrap();
        self.overwrite(&region, bytes);
        region
    }

    /// As a kernel would.
    pub fn overwrite(&self, region: &DeviceRegion, bytes: &[u8]) {
        assert_eq!(region.len(), bytes.len());
        // SAFETY: the region holds its memory.
        unsafe { pointer(region.address()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn contents(&self, region: &DeviceRegion) -> Vec<u8> {
        // SAFETY: the region holds its memory.
        unsafe { snapshot(region.address(), region.len()) }
    }

    /// What a kernel could rely on seeing of a NIC's writes to a whole allocation.
    pub fn flushed(&self, region: &DeviceRegion) -> Vec<u8> {
        self.state().memory[&region.address()].clone()
    }

    /// The region, behind a stream that has work left.
    pub fn busy(&self, region: &DeviceRegion) -> DeviceRegion {
        self.state().is_busy = true;
        // SAFETY: any number is a stream of this device.
        unsafe { region.clone().after(1) }.unwrap()
    }

    /// Bytes that went through the pool.
    pub fn staged(&self) -> usize {
        self.state().copies.iter().filter(|copy| copy.is_staged).map(|copy| copy.len).sum()
    }

    /// Bytes that the engine copied itself.
    pub fn copied(&self) -> usize {
        self.state().copies.iter().filter(|copy| !copy.is_staged).map(|copy| copy.len).sum()
    }
}

/// A fence, or else a copy, which ends at once.
impl Event for Option<HostDevice> {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.as_ref().is_none_or(|device| !lock(&device.0).is_busy))
    }
}

impl Device for HostDevice {
    unsafe fn copy(&self, direction: Direction, host: NonNull<u8>, address: u64, len: usize) -> Result<Box<dyn Event>> {
        let (state, device) = (&mut *lock(&self.0), pointer(address));
        state.copies.push(Copied { direction, len, is_staged: host.addr().get() != state.packet });
        let (from, to) = if direction == Direction::Down { (device, host.as_ptr()) } else { (host.as_ptr(), device) };
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, len) };
        Ok(Box::new(None::<Self>))
    }

    unsafe fn fence(&self, _: usize) -> Result<Box<dyn Event>> {
        Ok(Box::new(Some(self.clone())))
    }

    fn expose(&self, _: Range<u64>) -> Result<Option<DmaBuf>> {
        let state = &mut *lock(&self.0);
        state.exposures += 1;
        if state.refusal == Some(Refusal::ByGpu) { Err(Error::Refused("no GPUDirect".into())) } else { Ok(None) }
    }

    fn flush(&self) -> Result<()> {
        let state = &mut *lock(&self.0);
        state.flushes += 1;
        for (&address, seen) in &mut state.memory {
            // SAFETY: it has not been freed.
            *seen = unsafe { snapshot(address, seen.len()) };
        }
        if state.fails_to_flush { Err(Error::Refused("no flush".into())) } else { Ok(()) }
    }

    fn patience(&self) -> Duration {
        COPY_LIMIT
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let state = &mut *lock(&self.0);
        let start = Box::into_raw(vec![0u8; len].into_boxed_slice()).expose_provenance() as u64;
        let address = if state.refusal == Some(Refusal::ByNic) { start | UNMAPPED } else { start };
        state.memory.insert(address, vec![0; len]);
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        let len = lock(&self.0).memory.remove(&address).expect("it was allocated").len();
        // SAFETY: `allocate` made it from such a box.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(pointer(address), len)) });
    }
}
