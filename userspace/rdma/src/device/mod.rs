//! An open port: one completion queue, one shared receive queue, and the queue pairs that use them.

mod receives;
mod sends;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;
pub(crate) use sends::{Attached, Destination};

use self::receives::Receives;
use self::sends::Sends;
use crate::verbs::abi::*;
use crate::verbs::{Completions, Domain, QueuePair};
use crate::{Fabric, Modes, PATHS_MAX, Port, RdmaError, RdmaMode};

/// Completions taken at once.
const BATCH: usize = 32;

/// Work requests that one queue pair holds: 32 chunks with their heads, a megabyte.
const SEND_DEPTH: usize = 64;

/// The routing header that precedes a datagram in its receive buffer.
const GRH: usize = 40;

/// Set in the ids of receive requests.
const RECEIVE: u64 = 1 << 63;

struct Queue {
    pair: QueuePair,
    /// Send buffers that wait to be posted.
    staged: VecDeque<usize>,
    /// Work requests that are posted and not complete.
    posted: usize,
    /// The immediate and length of a write whose head should come next.
    written: Option<(u32, usize)>,
}

/// What a poll finds.
pub(crate) enum Found<'a> {
    /// With the length of the chunk that was written for it, if it is the head of one.
    Datagram(&'a [u8], Option<usize>),
    /// This queue pair is of no more use.
    Broken(u32, String),
}

pub(crate) struct Device {
    /// By number. First, so that the NIC stops before its buffers go.
    queues: FxHashMap<u32, Queue>,
    /// Datagram pairs, which all peers share; the first one receives.
    pub datagram_queues: Vec<u32>,
    /// Pairs with something staged.
    due: Vec<u32>,
    sends: Sends,
    receives: Receives,
    completions: Arc<Completions>,
    /// Completions that were taken while waiting for others.
    backlog: Vec<ibv_wc>,
    broken: Vec<(u32, String)>,
    pub domain: Arc<Domain>,
    pub port: Port,
    pub fabric: Fabric,
    pub modes: Modes,
    pub mtu: u16,
    pub lid: u16,
}

impl Device {
    pub fn open(port: Port, fabric: Fabric) -> Result<Self, RdmaError> {
        let domain = Domain::open(&port.device)?;
        let attributes = domain.port(port.number)?;
        // Verbs numbers the MTUs from 1 for 256 bytes to 5 for 4,096.
        let mtu = 128 << attributes.active_mtu.min(5);
        if mtu < 1024 {
            return Err(RdmaError::SmallMtu { port: port.name(), mtu });
        }
        if fabric.pkey_index >= attributes.pkey_tbl_len.max(1) {
            return Err(RdmaError::NoPartition {
                port: port.name(),
                index: fabric.pkey_index,
                count: attributes.pkey_tbl_len,
            });
        }
        let (sends, receives) = (Sends::new(&domain, mtu)?, Receives::new(&domain, GRH + mtu)?);
        let mut device = Self {
            queues: FxHashMap::default(),
            datagram_queues: Vec::new(),
            due: Vec::new(),
            // A failing pair completes a chunk's write as well as its head.
            completions: Completions::new(&domain, 2 * sends::COUNT + receives::COUNT)?,
            sends,
            receives,
            backlog: Vec::new(),
            broken: Vec::new(),
            domain,
            port,
            fabric,
            modes: Modes(0),
            mtu: mtu as u16,
            lid: attributes.lid,
        };
        // A device does not list its kinds of queue pair.
        let has_shared = device.receives.shared.is_some();
        device.modes = RdmaMode::ALL
            .into_iter()
            .filter(|&mode| (has_shared || !mode.places()) && device.pair(mode, 0).is_ok())
            .collect();
        device.receives.post(None)?;
        Ok(device)
    }

    fn pair(&self, mode: RdmaMode, own_receives: usize) -> Result<QueuePair, RdmaError> {
        let shared = self.receives.shared.as_ref();
        let (max_recv_wr, max_recv_sge) = if shared.is_some() { (0, 0) } else { (own_receives.max(1) as u32, 1) };
        let cap = ibv_qp_cap {
            max_send_wr: SEND_DEPTH as u32,
            max_send_sge: 1,
            max_recv_wr,
            max_recv_sge,
            max_inline_data: 0,
        };
        QueuePair::new(&self.completions, shared, mode, self.port.number, self.fabric.pkey_index, cap)
    }

    /// Returns the new pair's number.
    pub fn add_queue(&mut self, mode: RdmaMode) -> Result<u32, RdmaError> {
        let pair = self.pair(mode, if self.datagram_queues.is_empty() { receives::COUNT } else { 0 })?;
        let number = pair.number;
        self.queues.insert(number, Queue { pair, staged: VecDeque::new(), posted: 0, written: None });
        Ok(number)
    }

    pub fn open_datagram_queues(&mut self) -> Result<(), RdmaError> {
        while self.datagram_queues.len() < PATHS_MAX {
            let number = self.add_queue(RdmaMode::Ud)?;
            self.datagram_queues.push(number);
        }
        self.post_receives()
    }

    pub fn queue_pair(&self, number: u32) -> &QueuePair {
        &self.queues[&number].pair
    }

    /// Destroys these pairs. When it returns, the NIC neither reads nor writes memory for them.
    pub fn remove_queues(&mut self, numbers: &[u32]) {
        numbers.iter().for_each(|number| self.queues[number].pair.fail());
        // Destroying a pair may purge its completions, and the receive buffers in them would be lost.
        while self.completions.poll(&mut self.backlog, BATCH) == BATCH {}
        for number in numbers {
            self.queues.remove(number);
            self.sends.release_all_of(*number);
        }
        for completion in self.backlog.extract_if(.., |completion| numbers.contains(&completion.qp_num)) {
            if completion.wr_id & RECEIVE != 0 {
                self.receives.give_back(completion.wr_id);
            }
        }
        self.broken.retain(|(number, _)| !numbers.contains(number));
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.completions.descriptor(), self.domain.event_descriptor()]
    }

    pub fn has_room(&self) -> bool {
        self.sends.has_room()
    }

    /// Queues what `write` puts in a buffer, and returns its length. Without a free buffer, the datagram is lost.
    #[inline]
    pub fn stage(&mut self, to: &Destination, attached: Attached, write: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let Some(queue) = self.queues.get_mut(&to.queue) else { return 0 };
        let Some((buffer, len)) = self.sends.fill(to, attached, write) else { return 0 };
        if queue.staged.is_empty() {
            self.due.push(to.queue);
        }
        queue.staged.push_back(buffer);
        len
    }

    /// Posts what is staged, as one chain for each pair. What does not fit waits for completions.
    pub fn flush(&mut self) {
        self.due.retain(|number| {
            let Some(queue) = self.queues.get_mut(number) else { return false };
            if let Err(error) = self.sends.post(queue) {
                self.broken.push((*number, error.to_string()));
            }
            !queue.staged.is_empty()
        });
    }

    /// Whether a poll would find something that no descriptor announces.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || !self.broken.is_empty()
    }

    /// The events that concern the whole port. Poll after this.
    pub fn take_events(&self) -> impl Iterator<Item = u32> {
        self.completions.rearm();
        let of_this_port = |event: &ibv_async_event| {
            event.event_type != IBV_EVENT_PORT_ERR || event.port_num == self.port.number.into()
        };
        std::iter::from_fn(|| self.domain.next_event()).filter(of_this_port).map(|event| event.event_type)
    }

    /// Takes a batch of completions, and returns how many.
    pub fn poll(&mut self, mut each: impl FnMut(Found)) -> Result<usize, RdmaError> {
        self.completions.poll(&mut self.backlog, BATCH);
        let mut batch = std::mem::take(&mut self.backlog);
        let count = batch.len() + self.broken.len();
        for completion in batch.drain(..) {
            if completion.wr_id & RECEIVE == 0 {
                self.on_sent(&completion);
            } else {
                self.on_received(&completion, &mut each);
                self.receives.give_back(completion.wr_id);
            }
        }
        self.backlog = batch;
        self.broken.drain(..).for_each(|(number, why)| each(Found::Broken(number, why)));
        self.post_receives().map(|()| count)
    }

    fn post_receives(&mut self) -> Result<(), RdmaError> {
        self.receives.post(self.datagram_queues.first().map(|number| &self.queues[number].pair))
    }

    fn on_sent(&mut self, completion: &ibv_wc) {
        let Some((number, requests)) = self.sends.complete(completion.wr_id) else { return };
        if let Some(queue) = self.queues.get_mut(&number) {
            queue.posted -= requests;
        }
        if completion.status != IBV_WC_SUCCESS {
            self.broken.push((number, self.domain.describe_status(completion.status)));
        }
    }

    /// A head counts only if its chunk's write completed just before it: either may be lost without the other.
    fn on_received(&mut self, completion: &ibv_wc, each: &mut impl FnMut(Found)) {
        let Some(queue) = self.queues.get_mut(&completion.qp_num).filter(|_| completion.status == IBV_WC_SUCCESS)
        else {
            return;
        };
        let (len, written) = (completion.byte_len as usize, queue.written.take());
        if completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
            queue.written = Some((completion.imm_data, len));
            return;
        }
        let start = if queue.pair.mode.places() { 0 } else { GRH };
        let Some(datagram) = self.receives.bytes(completion.wr_id).get(start..len) else { return };
        match (completion.wc_flags & IBV_WC_WITH_IMM != 0, written) {
            (false, _) => each(Found::Datagram(datagram, None)),
            (true, Some((serial, placed))) if serial == completion.imm_data => {
                each(Found::Datagram(datagram, Some(placed)))
            }
            (true, _) => {}
        }
    }
}
