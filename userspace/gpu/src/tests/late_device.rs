//! A device whose copies end late and in any order, and which notes each one that is started or disturbed too soon.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use braid_fork::lock;

use crate::device::{Device, Direction, DmaBuf, Event};
use crate::gpu::Shared;
use crate::limits::COPY_LIMIT;
use crate::{DeviceRegion, Error, Gpu, Result};

/// What a download's buffer holds until it ends.
const POISON: u8 = 0xdb;

/// One in this many looks at an event ends a copy, which is seldom the one looked at.
const LATENESS: u32 = 4;

struct Pending {
    id: usize,
    direction: Direction,
    host: Range<usize>,
    address: u64,
    /// What the host buffer must still hold at the end.
    held: Vec<u8>,
}

#[derive(Default)]
struct Memory {
    bytes: Vec<u8>,
    /// If known, the only bytes that may be copied in.
    expected: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct State {
    random: fastrand::Rng,
    gpu: Weak<Shared>,
    memory: BTreeMap<u64, Memory>,
    pending: Vec<Pending>,
    faults: Vec<String>,
    /// Every copy that was started.
    pub copies: Vec<(Direction, usize)>,
    /// How many ended before an older one.
    pub overtakes: usize,
    /// No copy ends meanwhile.
    pub paused: bool,
    /// Callers' streams that have work left.
    pub busy_streams: HashSet<usize>,
    /// The number of a copy that will not start, and of one that will fail.
    pub refuses: Option<usize>,
    pub fails: Option<usize>,
    pub patience: Option<Duration>,
}

#[derive(Clone)]
pub struct LateDevice(Arc<Mutex<State>>);

pub struct TestGpu {
    pub gpu: Gpu,
    device: LateDevice,
}

impl TestGpu {
    pub fn new(seed: u64, pool: usize, reserve: usize) -> Self {
        let device =
            LateDevice(Arc::new(Mutex::new(State { random: fastrand::Rng::with_seed(seed), ..State::default() })));
        let gpu = Gpu::over(0, Box::new(device.clone()), vec![0; pool].leak(), vec![0; reserve].leak(), &mut []);
        lock(&device.0).gpu = Arc::downgrade(&gpu.0);
        Self { gpu, device }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.device.0)
    }

    pub fn holding(&self, bytes: &[u8]) -> DeviceRegion {
        let region = self.gpu.allocate(bytes.len()).unwrap();
        self.overwrite(&region, bytes);
        region
    }

    /// Zeros, into which nothing but the right part of `message` may be copied.
    pub fn expecting(&self, capacity: usize, message: &[u8]) -> DeviceRegion {
        let region = self.gpu.allocate(capacity).unwrap();
        self.state().locate(region.address()).0.expected = Some(message.to_vec());
        region
    }

    /// As a kernel would.
    pub fn overwrite(&self, region: &DeviceRegion, bytes: &[u8]) {
        let mut state = self.state();
        let (memory, at) = state.locate(region.address());
        memory.bytes[at..at + bytes.len()].copy_from_slice(bytes);
    }

    pub fn contents(&self, region: &DeviceRegion) -> Vec<u8> {
        let mut state = self.state();
        let (memory, at) = state.locate(region.address());
        memory.bytes[at..at + region.len()].to_vec()
    }

    pub fn after(&self, region: DeviceRegion, stream: usize) -> DeviceRegion {
        self.state().busy_streams.insert(stream);
        // SAFETY: any number is a stream of this device.
        unsafe { region.after(stream) }.unwrap()
    }

    pub fn faults(&self) -> Vec<String> {
        self.state().faults.clone()
    }

    /// No rule was broken, no copy is left, and every buffer is back.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.faults(), [""; 0]);
        assert_eq!([self.state().pending.len(), self.gpu.0.pool.lent(), self.gpu.0.reserve.lent()], [0; 3]);
    }
}

impl State {
    fn locate(&mut self, address: u64) -> (&mut Memory, usize) {
        let (start, memory) = self.memory.range_mut(..=address).next_back().expect("the address is allocated");
        (memory, (address - start) as usize)
    }

    fn require(&mut self, kept: bool, fault: &str) {
        if !kept {
            self.faults.push(fault.into());
        }
    }

    fn is_on_loan(&self, host: &Range<usize>) -> bool {
        self.gpu.upgrade().is_some_and(|gpu| gpu.pool.is_lent(host) || gpu.reserve.is_lent(host))
    }

    fn end_one(&mut self) {
        let at = self.random.usize(..self.pending.len());
        let Pending { direction, host, address, held, .. } = self.pending.remove(at);
        self.overtakes += usize::from(at > 0);
        self.require(self.is_on_loan(&host), "a buffer went back to the pool before its copy ended");
        // SAFETY: pinned memory is never freed, and if anything else is using it, that is the fault being looked for.
        let host = unsafe { slice::from_raw_parts_mut(host.start as *mut u8, host.len()) };
        self.require(*host == *held, "a buffer was written before its copy ended");
        let (memory, at) = self.locate(address);
        let device = &mut memory.bytes[at..at + host.len()];
        if direction == Direction::Down { host.copy_from_slice(device) } else { device.copy_from_slice(host) }
    }
}

fn injected() -> Error {
    Error::Cuda { call: "a copy", code: 719, description: "an injected fault".into() }
}

enum LateEvent {
    Copy(LateDevice, usize),
    Fence(LateDevice, usize),
}

impl Event for LateEvent {
    fn is_reached(&self) -> Result<bool> {
        match self {
            Self::Fence(device, stream) => Ok(!lock(&device.0).busy_streams.contains(stream)),
            Self::Copy(device, id) => {
                let mut state = lock(&device.0);
                if !state.paused && !state.pending.is_empty() && state.random.u32(..LATENESS) == 0 {
                    state.end_one();
                }
                let ended = state.pending.iter().all(|pending| pending.id != *id);
                if ended && state.fails == Some(*id) { Err(injected()) } else { Ok(ended) }
            }
        }
    }
}

impl Device for LateDevice {
    unsafe fn copy(&self, direction: Direction, host: NonNull<u8>, address: u64, len: usize) -> Result<Box<dyn Event>> {
        let state = &mut *lock(&self.0);
        let id = state.copies.len();
        state.copies.push((direction, len));
        if state.refuses == Some(id) {
            return Err(injected());
        }
        let range = host.as_ptr() as usize..host.as_ptr() as usize + len;
        state.require(state.is_on_loan(&range), "a copy used memory that is not pinned, or not its own");
        let overlaps = state.pending.iter().any(|other| other.host.start < range.end && range.start < other.host.end);
        state.require(!overlaps, "two copies used one buffer at once");
        // SAFETY: the caller's promise.
        let host = unsafe { slice::from_raw_parts_mut(host.as_ptr(), len) };
        if direction == Direction::Down {
            host.fill(POISON);
        } else {
            let (memory, at) = state.locate(address);
            let whole = memory.expected.as_ref().is_none_or(|expected| expected.get(at..at + len) == Some(host));
            state.require(whole, "a range was copied before it was whole");
        }
        state.pending.push(Pending { id, direction, host: range, address, held: host.to_vec() });
        Ok(Box::new(LateEvent::Copy(self.clone(), id)))
    }

    unsafe fn fence(&self, stream: usize) -> Result<Box<dyn Event>> {
        Ok(Box::new(LateEvent::Fence(self.clone(), stream)))
    }

    fn expose(&self, _: Range<u64>) -> Result<Option<DmaBuf>> {
        Err(Error::Refused("this device has no GPUDirect".into()))
    }

    fn flush(&self) -> Result<()> {
        unreachable!("no NIC writes to this device")
    }

    fn patience(&self) -> Duration {
        lock(&self.0).patience.unwrap_or(COPY_LIMIT)
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let mut state = lock(&self.0);
        let address = (state.memory.len() as u64 + 1) << 32;
        state.memory.insert(address, Memory { bytes: vec![0; len], expected: None });
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        let state = &mut *lock(&self.0);
        let in_use = state.pending.iter().any(|pending| pending.address >> 32 == address >> 32);
        state.require(!in_use, "device memory was freed before its copy ended");
        if !in_use {
            *state.locate(address).0 = Memory::default();
        }
    }
}

/// The other tests mean something only if this one passes.
#[test]
fn the_test_device_notices_a_copy_that_starts_early_or_a_buffer_that_is_reused() {
    let test = TestGpu::new(0, 4096, 0);
    let region = test.expecting(4, b"good");
    let mut buffer = test.gpu.0.pool.take(4).unwrap();
    buffer.copy_from_slice(b"go..");
    // SAFETY: the test device only notes what is wrong.
    let event = unsafe { test.device.copy(Direction::Up, NonNull::from(&mut buffer[0]), region.address(), 4) }.unwrap();
    buffer.copy_from_slice(b"next");
    drop((buffer, region));
    while !event.is_reached().unwrap() {}
    let faults = test.faults().join("; ");
    for fault in ["before it was whole", "freed before", "went back to the pool", "written before"] {
        assert!(faults.contains(fault), "{faults}");
    }
}
