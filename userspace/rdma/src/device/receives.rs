//! The buffers in which datagrams arrive.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{BATCH, RECEIVE};
use crate::RdmaError;
use crate::verbs::abi::{ibv_recv_wr, ibv_sge};
use crate::verbs::{Buffers, Domain, QueuePair, SharedReceives};

/// With the send buffers, under 7 MiB at the largest MTU, so that they fit the usual `ulimit -l` of 8 MiB.
pub(super) const COUNT: usize = 1024;

/// Requests posted in one call: as many as one poll gives back.
const CHAIN: usize = BATCH;

pub(super) struct Receives {
    /// Before the buffers, so that it is destroyed first.
    pub shared: Option<Arc<SharedReceives>>,
    buffers: Buffers,
    size: usize,
    /// The buffers that the NIC does not have.
    idle: Vec<usize>,
}

impl Receives {
    pub fn new(domain: &Arc<Domain>, size: usize) -> Result<Self, RdmaError> {
        let size = size.next_multiple_of(64);
        let buffers = Buffers::new(domain, COUNT, size)?;
        Ok(Self { shared: SharedReceives::new(domain, COUNT), buffers, size, idle: (0..COUNT).collect() })
    }

    /// The buffer of a request that has completed.
    pub fn bytes(&mut self, id: u64) -> &[u8] {
        self.buffers.get((id & !RECEIVE) as usize)
    }

    pub fn give_back(&mut self, id: u64) {
        self.idle.push((id & !RECEIVE) as usize);
    }

    /// Gives the idle buffers to the shared queue or, on a device without one, to the pair that receives datagrams.
    pub fn post(&mut self, datagram_pair: Option<&QueuePair>) -> Result<(), RdmaError> {
        while !self.idle.is_empty() && (self.shared.is_some() || datagram_pair.is_some()) {
            let (mut entries, mut chain) = ([ibv_sge::default(); CHAIN], [ibv_recv_wr::default(); CHAIN]);
            let mut first = std::ptr::null_mut();
            for ((entry, request), index) in
                entries.iter_mut().zip(&mut chain).zip(std::iter::from_fn(|| self.idle.pop()))
            {
                *entry = self.buffers.entry(index, self.size);
                *request = ibv_recv_wr { wr_id: RECEIVE | index as u64, next: first, sg_list: entry, num_sge: 1 };
                first = request;
            }
            // SAFETY: the chain lies in the two arrays, and a buffer is next read when its completion names it.
            unsafe {
                match (&self.shared, datagram_pair) {
                    (Some(shared), _) => shared.post(first)?,
                    (None, pair) => pair.map_or(Ok(()), |pair| pair.post_receives(first))?,
                }
            }
        }
        Ok(())
    }
}
