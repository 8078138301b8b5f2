//! Copies in progress. Each owns the memory at both its ends, so nothing can reuse either before the device is done.
//!
//! Pinned memory is copied directly. Any other passes through the reserve, since the driver may block on it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Instant;

use braid::Region;

use crate::Error;
use crate::device::wait_until;
use crate::device::{Direction, Event};
use crate::limits::CHUNK;
use crate::limits::{BOUNCE, BOUNCES_AT_ONCE};
use crate::{DeviceRegion, Result};

/// What the device is working on.
struct Step {
    event: Box<dyn Event>,
    began: Instant,
    /// The reserve's buffer, and the offset that it stands in for.
    bounce: Option<(usize, Region)>,
}

struct Copy {
    direction: Direction,
    /// Valid for the length of `device`, and writable if it is the destination, until this is dropped.
    host: NonNull<u8>,
    device: DeviceRegion,
    /// The offsets that are still to be started.
    next: usize,
    end: usize,
    steps: Vec<Step>,
}

// SAFETY: whoever made the copy keeps the host bytes for it alone, as it would for a `&mut [u8]`.
unsafe impl Send for Copy {}

impl Copy {
    /// # Safety
    /// `host` must keep the field's promise, and nothing else may write it, nor read it if it is the destination.
    unsafe fn new(direction: Direction, host: NonNull<u8>, device: DeviceRegion) -> Self {
        Self { direction, host, next: 0, end: device.len(), device, steps: Vec::new() }
    }

    /// Returns whether it has ended.
    fn advance(&mut self) -> Result<bool> {
        self.reap()?;
        if self.next < self.end && self.device.is_ready()? {
            while self.next < self.end && self.steps.len() < BOUNCES_AT_ONCE && self.start_step()? {}
        }
        Ok(self.next == self.end && self.steps.is_empty())
    }

    fn reap(&mut self) -> Result<()> {
        for at in (0..self.steps.len()).rev() {
            let reached = match self.steps[at].event.is_reached() {
                Ok(false) if self.steps[at].began.elapsed() < self.device.gpu().0.device.patience() => continue,
                Ok(false) => Err(self.device.gpu().give_up()),
                // A copy that was given up on may have written into this one's buffer.
                Ok(true) => self.device.gpu().check(),
                Err(error) => Err(error),
            };
            let step = self.steps.swap_remove(at);
            reached?;
            if let (Direction::Down, Some((offset, bounce))) = (self.direction, step.bounce) {
                // SAFETY: the step's range is within the destination, and the reserve is no part of that.
                unsafe { self.host.add(offset).as_ptr().copy_from_nonoverlapping(bounce.as_ptr(), bounce.len()) };
            }
        }
        Ok(())
    }

    /// Returns false if the reserve is empty for now.
    fn start_step(&mut self) -> Result<bool> {
        let gpu = self.device.gpu();
        gpu.check()?;
        let (pinned, len, bounce) = if let Some(pinned) = gpu.0.pool.find(self.host, self.end) {
            (pinned, self.end, None)
        } else {
            let len = (self.end - self.next).min(BOUNCE);
            let Some(mut bounce) = gpu.0.reserve.take(len) else { return Ok(false) };
            if self.direction != Direction::Down {
                // SAFETY: the step's range is within the source, and the reserve is no part of that.
                unsafe { bounce.as_mut_ptr().copy_from_nonoverlapping(self.host.add(self.next).as_ptr(), len) };
            }
            (NonNull::from(&mut *bounce).cast(), len, Some((self.next, bounce)))
        };
        // SAFETY: both ends are kept until the step is reaped, which dropping the copy waits for.
        let event =
            unsafe { gpu.0.device.copy(self.direction, pinned, self.device.address() + self.next as u64, len) }?;
        self.steps.push(Step { event, began: Instant::now(), bounce });
        self.next += len;
        Ok(true)
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        // Each error removes a step, and whoever drops an unfinished copy has an error to report already.
        while wait_until(|| self.reap().map(|()| self.steps.is_empty())).is_err() {}
    }
}

pub(crate) fn read(device: DeviceRegion, bytes: &mut [u8]) -> Result<()> {
    assert_eq!(device.len(), bytes.len());
    // SAFETY: the copy is dropped within the borrow.
    let mut copy = unsafe { Copy::new(Direction::Down, NonNull::from(bytes).cast(), device) };
    wait_until(|| copy.advance())
}

pub(crate) fn write(device: DeviceRegion, bytes: &[u8]) -> Result<()> {
    assert_eq!(device.len(), bytes.len());
    // SAFETY: the copy is dropped within the borrow, and only reads.
    let mut copy = unsafe { Copy::new(Direction::Up, NonNull::from(bytes).cast(), device) };
    wait_until(|| copy.advance())
}

/// Copies between one stretch of host memory and ranges of a device's. Dropping them waits for what has been started.
pub(crate) struct Copies {
    /// Dropped before the regions.
    copies: Vec<Copy>,
    regions: Vec<Region>,
}

impl Copies {
    /// `parts` gives each device range's offset in `host`; they must not overlap there. Nothing starts yet.
    pub fn new(direction: Direction, mut host: Region, parts: impl IntoIterator<Item = (usize, DeviceRegion)>) -> Self {
        let (len, start) = (host.len(), NonNull::from(&mut *host).cast::<u8>());
        let copy = |(offset, device): (usize, DeviceRegion)| {
            assert!(offset + device.len() <= len);
            // SAFETY: the range is within the region, which is not touched again until the copies are dropped.
            unsafe { Copy::new(direction, start.add(offset), device) }
        };
        Self { copies: parts.into_iter().map(copy).collect(), regions: vec![host] }
    }

    /// Lengthens a single copy that has not started, if `host` and `device` both follow on from it. Else returns `host`.
    pub fn merge(&mut self, host: Region, device: &DeviceRegion, whole: &DeviceRegion) -> Option<Region> {
        let [copy] = &mut self.copies[..] else { return Some(host) };
        let len = copy.end + device.len();
        let follows = copy.next == 0
            && copy.host.addr().get() + copy.end == host.as_ptr().addr()
            && copy.device.address() + copy.end as u64 == device.address();
        if !follows || host.len() < device.len() || copy.device.gpu().0.pool.find(copy.host, len).is_none() {
            return Some(host);
        }
        let start = (copy.device.address() - whole.address()) as usize;
        (copy.device, copy.end) = (whole.slice(start..start + len), len);
        self.regions.push(host);
        None
    }

    /// Starts what it can, without blocking, and returns whether all have ended.
    pub fn advance(&mut self) -> Result<bool> {
        self.copies.iter_mut().try_fold(true, |ended, copy| Ok(copy.advance()? && ended))
    }

    /// Starts no more, and returns whether the device has let go. For a caller that has an error to report already.
    pub fn wind_down(&mut self) -> bool {
        self.copies.iter_mut().for_each(|copy| copy.end = copy.next);
        self.advance().unwrap_or(false)
    }

    /// Waits for the end, and returns the region that `new` took.
    pub fn finish(mut self) -> Result<Region> {
        wait_until(|| self.advance())?;
        self.copies.clear();
        Ok(self.regions.swap_remove(0))
    }
}

impl DeviceRegion {
    /// Copies it to the host, and waits. A small region arrives in a pinned buffer of the pool, so don't keep it for long.
    pub fn read(&self) -> Result<Region> {
        let mut host = if self.len() <= CHUNK { self.gpu().stage(self.len())? } else { Region::zeroed(self.len())? };
        self.read_into(&mut host)?;
        Ok(host)
    }

    /// Fills `bytes` from its start, and waits.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        read(self.first(bytes.len())?, bytes)
    }

    /// Copies `bytes` to its start, and waits.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        write(self.first(bytes.len())?, bytes)
    }

    fn first(&self, len: usize) -> Result<Self> {
        if len > self.len() {
            return Err(Error::Refused(format!("cannot copy {len} bytes with {} bytes of device memory", self.len())));
        }
        Ok(self.slice(0..len))
    }
}
