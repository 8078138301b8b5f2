//! The regions that the engine holds, and every byte that goes into or out of them.

use std::ops::Range;
use std::sync::Arc;

use braid_proto::{OpId, Payload, StashId};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::lease::{Lease, Leased};
use super::prefetch::prefetch;
use crate::engine::tuning::memory::{PREFETCHED_MAX, SPARE_STASHES};

use crate::completion::Slot;
use crate::engine::DeviceMemory;
use crate::{Error, Region, Result};

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send,
    Copy,
    Combine(Combine),
}

#[derive(Clone, Copy)]
pub(crate) enum Combine {
    Plain(fn(&mut [u8], &[u8])),
    Weighted(fn(&mut [u8], &[u8], [u32; 2]), [u32; 2]),
}

impl Combine {
    fn apply(self, destination: &mut [u8], arrived: &[u8]) {
        match self {
            Self::Plain(combine) => combine(destination, arrived),
            Self::Weighted(combine, weights) => combine(destination, arrived, weights),
        }
    }
}

pub(crate) struct Operation {
    pub region: Region,
    pub action: Action,
    pub lease: Option<Box<Lease>>,
    /// It is for the NIC to move, however small it is.
    pub is_direct: bool,
    /// Its part of the shards' loads, which is given back when dropped.
    pub claim: Option<Box<dyn Send + Sync>>,
    pub owner: Owner,
}

/// Who gets an operation's region and outcome.
pub(crate) enum Owner {
    Transfer(Arc<Slot>),
    Range(Arc<dyn Gather>),
}

/// Joins the ranges of a divided message again.
pub(crate) trait Gather: Send + Sync {
    fn finish(&self, range: Region, result: Result<usize>);
}

impl Operation {
    pub fn new(region: Region, action: Action, owner: Owner) -> Self {
        Self { region, action, lease: None, is_direct: false, claim: None, owner }
    }

    pub fn finish(self, result: Result<usize>) {
        // Its caller's next send must not find the shard still loaded.
        drop(self.claim);
        match self.owner {
            Owner::Transfer(slot) => slot.finish(self.region, result),
            Owner::Range(assembly) => assembly.finish(self.region, result),
        }
    }

    pub fn len(&self) -> usize {
        self.device().map_or(self.region.len(), |(_, part)| part.len())
    }

    fn device(&self) -> Option<(&dyn DeviceMemory, &Range<usize>)> {
        if let Leased::Device(memory, part) = &self.lease.as_ref()?.memory { Some((&**memory, part)) } else { None }
    }

    fn place(&mut self, offset: u64, bytes: &[u8]) {
        if let Some((memory, part)) = self.device() {
            return memory.write(part.start + offset as usize, bytes).unwrap_or_else(|cause| device_failed(&cause));
        }
        let destination = &mut self.region[offset as usize..][..bytes.len()];
        match self.action {
            Action::Copy => braid_crc::place(destination, bytes),
            Action::Combine(combine) => {
                combine.apply(destination, bytes);
                // The next packet's place is fetched while its checksum is being verified.
                let after = &self.region[offset as usize + bytes.len()..];
                prefetch(&after[..after.len().min(bytes.len()).min(PREFETCHED_MAX)]);
            }
            Action::Send => unreachable!("the protocol places only in receives"),
        }
    }
}

/// The protocol cannot take a byte back once it has counted it, so this stops the engine, which fails every transfer.
fn device_failed(cause: &str) -> ! {
    std::panic::resume_unwind(Box::new(format!("a copy to or from the GPU failed: {cause}")))
}

#[derive(Default)]
pub(super) struct Memory {
    operations: Slab<Operation>,
    stashes: FxHashMap<StashId, Vec<u8>>,
    spare_stashes: Vec<Vec<u8>>,
}

impl Memory {
    pub fn admit(&mut self, operation: Operation) -> OpId {
        OpId(self.operations.insert(operation) as u64)
    }

    pub fn operation(&mut self, op: OpId) -> &mut Operation {
        &mut self.operations[op.0 as usize]
    }

    pub fn lease(&self, op: OpId) -> Option<&Lease> {
        self.operations[op.0 as usize].lease.as_deref()
    }

    pub fn take_lease(&mut self, op: OpId) -> Option<Box<Lease>> {
        self.operations[op.0 as usize].lease.take()
    }

    #[inline]
    pub fn read(&self, payload: &Payload, into: &mut [u8]) {
        let (operation, offset) = (&self.operations[payload.op.0 as usize], payload.offset as usize);
        match operation.device() {
            Some((memory, part)) => {
                memory.read(part.start + offset, into).unwrap_or_else(|cause| device_failed(&cause))
            }
            None => into.copy_from_slice(&operation.region[offset..][..payload.len]),
        }
    }

    /// The payload's bytes, unless they are on a device.
    #[inline]
    pub fn on_host(&self, payload: &Payload) -> Option<&[u8]> {
        let operation = &self.operations[payload.op.0 as usize];
        operation.device().is_none().then(|| &operation.region[payload.offset as usize..][..payload.len])
    }

    /// The NIC has written `range` to the operation's lease.
    pub fn on_placed(&mut self, op: OpId, range: Range<u64>) {
        let (operation, range) = (&mut self.operations[op.0 as usize], range.start as usize..range.end as usize);
        if let (Action::Combine(combine), Some(Lease { memory: Leased::Staging(staging), .. })) =
            (operation.action, operation.lease.as_deref())
        {
            combine.apply(&mut operation.region[range.clone()], &staging[range]);
        }
    }

    pub fn place(&mut self, op: OpId, offset: u64, bytes: &[u8]) {
        self.operations[op.0 as usize].place(offset, bytes);
    }

    pub fn stash(&mut self, stash: StashId, total: u64, offset: u64, bytes: &[u8]) {
        let buffer = self.stashes.entry(stash).or_insert_with(|| {
            // Credit counts a stash's length, so a small message must not hold a large buffer.
            let fits = |spare: &Vec<u8>| (total..=2 * total).contains(&(spare.len() as u64));
            let spare = self.spare_stashes.iter().rposition(fits);
            spare.map_or_else(|| vec![0; total as usize], |at| self.spare_stashes.remove(at))
        });
        buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn unstash(&mut self, stash: StashId, op: OpId, range: Range<u64>) {
        let bytes = &self.stashes[&stash][range.start as usize..range.end as usize];
        self.operations[op.0 as usize].place(range.start, bytes);
    }

    pub fn release(&mut self, stash: StashId) {
        if self.spare_stashes.len() == SPARE_STASHES {
            self.spare_stashes.remove(0);
        }
        self.spare_stashes.extend(self.stashes.remove(&stash).filter(|spare| spare.len() <= crate::EAGER_MAX));
    }

    pub fn finish(&mut self, op: OpId, result: Result<usize>) {
        self.operations.remove(op.0 as usize).finish(result);
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.operations.drain().for_each(|operation| operation.finish(Err(error.clone())));
    }
}
