//! The buffers from which datagrams leave, and the work requests that carry them.
#![allow(unsafe_code)]

use std::sync::Arc;

use slab::Slab;

use super::{Queue, SEND_DEPTH};
use crate::verbs::abi::*;
use crate::verbs::{AddressHandle, Buffers, Domain};
use crate::{RdmaError, Registration};

pub(super) const COUNT: usize = 512;

/// The id of a chunk's write, which completes only in error. Its head's completion stands for both.
const UNTRACKED: u64 = u64::MAX >> 1;

/// Where a path leads.
#[derive(Clone)]
pub(crate) struct Destination {
    /// The pair to send on.
    pub queue: u32,
    /// For a datagram pair, the peer's port and its pair.
    pub peer: Option<(Arc<AddressHandle>, u32)>,
}

/// A caller's memory that goes with a buffer.
pub(crate) enum Attached {
    Nothing,
    /// It is written to the peer's memory, and the buffer follows as its head.
    Write {
        from: ibv_sge,
        _keys: Registration,
        address: u64,
        key: u32,
    },
}

struct Request {
    /// Tells this use of the buffer from earlier ones, and a chunk's head from the next chunk's.
    serial: u32,
    to: Destination,
    len: usize,
    attached: Attached,
}

impl Request {
    fn work_requests(&self) -> usize {
        if let Attached::Write { .. } = self.attached { 2 } else { 1 }
    }
}

pub(super) struct Sends {
    buffers: Buffers,
    /// By buffer.
    requests: Slab<Request>,
    serial: u32,
}

impl Sends {
    pub fn new(domain: &Arc<Domain>, size: usize) -> Result<Self, RdmaError> {
        Ok(Self { buffers: Buffers::new(domain, COUNT, size)?, requests: Slab::with_capacity(COUNT), serial: 0 })
    }

    pub fn has_room(&self) -> bool {
        self.requests.len() < COUNT
    }

    /// Returns the buffer, and the length that `write` gave.
    #[inline]
    pub fn fill(
        &mut self,
        to: &Destination,
        attached: Attached,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<(usize, usize)> {
        let index = self.has_room().then(|| self.requests.vacant_key())?;
        let len = write(self.buffers.get(index));
        self.serial = self.serial.wrapping_add(1);
        self.requests.insert(Request { serial: self.serial, to: to.clone(), len, attached });
        Some((index, len))
    }

    /// Frees a buffer. Returns its pair and how many work requests it took, unless it was freed with that pair.
    pub fn complete(&mut self, id: u64) -> Option<(u32, usize)> {
        let index = (id >> 32) as usize;
        self.requests.get(index).filter(|request| request.serial == id as u32)?;
        let request = self.requests.remove(index);
        Some((request.to.queue, request.work_requests()))
    }

    pub fn release_all_of(&mut self, queue: u32) {
        self.requests.retain(|_, request| request.to.queue != queue);
    }

    /// Posts as much of what `queue` has staged as fits, a chain at a time.
    pub fn post(&mut self, queue: &mut Queue) -> Result<(), RdmaError> {
        const CHAIN: usize = 16;
        while !queue.staged.is_empty() && queue.posted + 2 <= SEND_DEPTH {
            let (mut entries, mut chain) = ([ibv_sge::default(); CHAIN], [ibv_send_wr::default(); CHAIN]);
            let mut len = 0;
            while len + 2 <= CHAIN.min(SEND_DEPTH - queue.posted)
                && let Some(index) = queue.staged.pop_front()
            {
                len += self.describe(index, &mut entries[len..], &mut chain[len..]);
            }
            let mut first = std::ptr::null_mut();
            for (request, entries) in chain[..len].iter_mut().zip(&mut entries[..len]).rev() {
                (request.next, request.sg_list) = (first, entries);
                first = request;
            }
            queue.posted += len;
            // SAFETY: the chain lies in the two arrays, and each request holds its handle and keys until it is freed.
            unsafe { queue.pair.post_sends(first) }?;
        }
        Ok(())
    }

    /// Writes a buffer's work requests, but for their pointers, and returns how many.
    fn describe(&self, index: usize, entries: &mut [ibv_sge], chain: &mut [ibv_send_wr]) -> usize {
        let request = &self.requests[index];
        let last = request.work_requests() - 1;
        let (wr_id, imm_data) = ((index as u64) << 32 | u64::from(request.serial), request.serial);
        entries[last] = self.buffers.entry(index, request.len);
        chain[last] =
            ibv_send_wr { wr_id, num_sge: 1, opcode: IBV_WR_SEND, send_flags: IBV_SEND_SIGNALED, ..Default::default() };
        match request.attached {
            Attached::Nothing => {}
            Attached::Write { from, address: remote, key: remote_name, .. } => {
                let opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
                entries[0] = from;
                chain[0] = ibv_send_wr {
                    wr_id: UNTRACKED,
                    num_sge: 1,
                    opcode,
                    imm_data,
                    remote,
                    remote_name,
                    ..Default::default()
                };
                (chain[1].opcode, chain[1].imm_data) = (IBV_WR_SEND_WITH_IMM, imm_data);
            }
        }
        if let Some((handle, pair)) = &request.to.peer {
            handle.address(&mut chain[last], *pair);
        }
        last + 1
    }
}
