//! Registered memory, and the grants that open parts of it to peers.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use braid::{Allocation, Region};
use braid_fork::lock;
use braid_gpu::Buffer;

use crate::wire::{Block, Descriptor, PeerId, within};
use crate::{Error, Result};

/// How often a withdrawal looks whether the agent has let go, which takes it one pass.
const LETTING_GO: Duration = Duration::from_micros(200);

/// What a peer may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

/// The bytes. Transfers may overlap each other and the owner's copies, as on any RDMA NIC, so no slice of them is given out.
struct Bytes {
    buffer: Buffer,
    host: Option<(Allocation, NonNull<u8>)>,
}

// SAFETY: the pointer is into the region beside it, which any thread may use.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

/// Some bytes of this process's registered memory. It keeps them allocated.
#[derive(Clone)]
pub struct View {
    bytes: Arc<Bytes>,
    range: Range<usize>,
}

impl View {
    /// In bytes.
    pub fn size(&self) -> usize {
        self.range.len()
    }

    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let Range { start, end } = within(range, self.size())?;
        Ok(Self { bytes: self.bytes.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// Bytes that a transfer is writing meanwhile may be old or new.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        Ok(match self.lend() {
            Buffer::Host(region) => region.to_vec(),
            Buffer::Device(region) => region.read()?.to_vec(),
        })
    }

    /// Overwrites its start.
    pub fn copy_from(&self, bytes: &[u8]) -> Result<()> {
        match self.slice(0..bytes.len())?.lend() {
            Buffer::Host(mut region) => region.copy_from_slice(bytes),
            Buffer::Device(region) => region.write(bytes)?,
        }
        Ok(())
    }

    pub(crate) fn is_on_device(&self) -> bool {
        matches!(self.bytes.buffer, Buffer::Device(_))
    }

    pub(crate) fn lend(&self) -> Buffer {
        match (&self.bytes.buffer, &self.bytes.host) {
            (Buffer::Device(region), _) => region.slice(self.range.clone()).into(),
            // SAFETY: the range is within the region, which the allocation keeps alive and which is never itself used. The loans
            // are only ever the source or the destination of a copy, where a race gives old or new bytes.
            (_, Some((allocation, start))) => unsafe {
                allocation.lend(NonNull::slice_from_raw_parts(start.add(self.range.start), self.size())).into()
            },
            (_, None) => Region::default().into(),
        }
    }
}

pub(crate) struct Grant {
    view: View,
    access: Access,
    pub is_withdrawn: AtomicBool,
}

/// One agent's, by their keys.
pub(crate) struct Grants {
    pub own: PeerId,
    table: Mutex<HashMap<u128, Arc<Grant>>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Grants {
    pub fn new(own: PeerId, wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { own, table: Mutex::default(), wake: Box::new(wake) })
    }

    /// The bytes of each block, and the grants that allow them; or why one is refused.
    pub fn check(&self, blocks: &[Block], writes: bool) -> std::result::Result<(Vec<View>, Vec<Arc<Grant>>), String> {
        let (table, mut used) = (lock(&self.table), HashMap::new());
        let check = |(index, block): (usize, &Block)| {
            let refuse = |why: &str| format!("block {index} of the batch {why}");
            let grant = table
                .get(&block.key.get())
                .ok_or_else(|| refuse("has a descriptor that was withdrawn, or never given"))?;
            if grant.access == if writes { Access::Read } else { Access::Write } {
                return Err(refuse(if writes { "may only be read" } else { "may only be written" }));
            }
            used.entry(block.key.get()).or_insert_with(|| grant.clone());
            let (start, len) = (block.offset.get() as usize, block.len.get() as usize);
            grant.view.slice(start..start.wrapping_add(len)).map_err(|_| refuse("is outside what was granted"))
        };
        let views = blocks.iter().enumerate().map(check).collect::<std::result::Result<_, _>>()?;
        Ok((views, used.into_values().collect()))
    }

    fn withdraw(&self, is_meant: impl Fn(u128, &Grant) -> bool) {
        let gone: Vec<_> =
            lock(&self.table).extract_if(|&key, grant| is_meant(key, grant)).map(|(_, grant)| grant).collect();
        gone.iter().for_each(|grant| grant.is_withdrawn.store(true, SeqCst));
        while gone.iter().any(|grant| Arc::strong_count(grant) > 1) {
            (self.wake)();
            std::thread::sleep(LETTING_GO);
        }
    }
}

/// Memory that is registered with an [`Agent`](crate::Agent). No peer reaches it without a grant. Dropping it withdraws all.
pub struct Memory {
    whole: View,
    grants: Arc<Grants>,
}

impl Memory {
    pub(crate) fn new(mut buffer: Buffer, grants: Arc<Grants>) -> Self {
        let (len, host) = match &mut buffer {
            Buffer::Host(region) => {
                (region.len(), region.allocation().map(|it| (it, NonNull::from(&mut **region).cast())))
            }
            Buffer::Device(region) => (region.len(), None),
        };
        Self { whole: View { bytes: Arc::new(Bytes { buffer, host }), range: 0..len }, grants }
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.whole.size()
    }

    pub fn view(&self, range: Range<usize>) -> Result<View> {
        self.whole.slice(range)
    }

    /// Opens these bytes to whoever is given the result.
    pub fn grant(&self, range: Range<usize>, access: Access) -> Result<Descriptor> {
        let (view, mut key) = (self.view(range)?, [0; 16]);
        getrandom::fill(&mut key).map_err(|cause| Error::Failed(format!("cannot get random bytes: {cause}")))?;
        let descriptor = Descriptor::new(self.grants.own, u128::from_le_bytes(key), view.size(), view.is_on_device());
        let grant = Arc::new(Grant { view, access, is_withdrawn: AtomicBool::new(false) });
        lock(&self.grants.table).insert(u128::from_le_bytes(key), grant);
        Ok(descriptor)
    }

    /// When this returns, no byte moves by that descriptor or a slice of it. A batch that is using it fails.
    pub fn withdraw(&self, descriptor: &Descriptor) {
        self.grants.withdraw(|key, _| key == descriptor.block.key.get());
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.grants.withdraw(|_, grant| Arc::ptr_eq(&grant.view.bytes, &self.whole.bytes));
    }
}
