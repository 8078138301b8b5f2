//! Completion queues, receive queues and queue pairs.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::*;
use super::{Domain, Owned, Result, check, during, set_nonblocking};
use crate::{Fabric, Port, RdmaError, RdmaMode};

/// Any number with its top bit clear, which would need privileges: "brai".
const QKEY: u32 = 0x6272_6169;

/// RC repeats after 4.096 µs × 2¹³, or 34 ms, seven times; then the queue pair fails, and the session with it.
const RC_TIMEOUT: u8 = 13;
const RC_RETRIES: u8 = 7;
/// When the peer has no receive posted, RC waits 0.64 ms and tries again, for ever.
const RC_RNR_TIMER: u8 = 12;
const RC_RNR_RETRIES: u8 = 7;

/// Linux's default TTL.
const HOP_LIMIT: u8 = 64;

pub(crate) struct Completions {
    queue: Owned,
    channel: Owned,
    domain: Arc<Domain>,
}

impl Completions {
    pub fn new(domain: &Arc<Domain>, capacity: usize) -> Result<Arc<Self>> {
        let (library, context) = (domain.library, domain.context.0);
        // SAFETY: the context is open.
        let channel =
            Owned::new(unsafe { (library.ibv_create_comp_channel)(context) }, library.ibv_destroy_comp_channel);
        let channel = channel.map_err(during("ibv_create_comp_channel"))?;
        // SAFETY: as above, and the channel is the context's.
        let queue = unsafe { (library.ibv_create_cq)(context, capacity as c_int, null_mut(), channel.0, 0) };
        let queue = Owned::new(queue, library.ibv_destroy_cq);
        let queue = queue.map_err(|cause| RdmaError::of_pinning("ibv_create_cq", cause, capacity * 64))?;
        let completions = Self { queue, channel, domain: domain.clone() };
        set_nonblocking(completions.descriptor())?;
        completions.arm();
        Ok(Arc::new(completions))
    }

    /// Readable from the first completion after [`Self::rearm`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel begins with these fields, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0.cast::<ibv_comp_channel>()).fd) }
    }

    fn arm(&self) {
        // SAFETY: the queue is the context's. If the device is gone this fails, and its event says so.
        self.domain.fields().req_notify_cq.map(|request| unsafe { request(self.queue.0, 0) });
    }

    /// Poll after this, since completions from before it raise no event.
    pub fn rearm(&self) {
        let (library, mut queue, mut unused) = (self.domain.library, null_mut(), null_mut());
        // SAFETY: the channel has only this queue, and each event is acknowledged at once.
        unsafe {
            if (library.ibv_get_cq_event)(self.channel.0, &mut queue, &mut unused) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
                self.arm();
            }
        }
    }

    /// Appends up to `most` completions, and returns how many.
    pub fn poll(&self, into: &mut Vec<ibv_wc>, most: usize) -> usize {
        let Some(poll) = self.domain.fields().poll_cq else { return 0 };
        into.reserve(most);
        // SAFETY: there is room for `most`, which are zeroed first since a provider fills in only what applies.
        unsafe {
            let spare = into.as_mut_ptr().add(into.len());
            spare.write_bytes(0, most);
            let count = poll(self.queue.0, most as c_int, spare).max(0) as usize;
            into.set_len(into.len() + count);
            count
        }
    }
}

pub(crate) struct SharedReceives {
    queue: Owned,
    domain: Arc<Domain>,
}

impl SharedReceives {
    /// `None` on a device that has none, such as EFA.
    pub fn new(domain: &Arc<Domain>, capacity: usize) -> Option<Arc<Self>> {
        let mut attributes = ibv_srq_init_attr { max_wr: capacity as u32, max_sge: 1, ..Default::default() };
        // SAFETY: the domain is open.
        let queue = unsafe { (domain.library.ibv_create_srq)(domain.pd.0, &mut attributes) };
        Some(Arc::new(Self { queue: Owned::new(queue, domain.library.ibv_destroy_srq).ok()?, domain: domain.clone() }))
    }

    /// # Safety
    /// `chain` is a valid list, and its buffers are the NIC's until they complete.
    pub unsafe fn post(&self, chain: *mut ibv_recv_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        let code = self.domain.fields().post_srq_recv.map(|post| unsafe { post(self.queue.0, chain, &mut null_mut()) });
        check("ibv_post_srq_recv", code.unwrap_or(-1))
    }
}

/// The way to a peer's port.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub from: &'a Port,
    pub gid: Ipv6Addr,
    pub lid: u16,
    /// RoCE v2 derives the UDP source port from this, so it picks the path.
    pub flow_label: u32,
    pub dscp: u8,
    pub fabric: Fabric,
}

impl Route<'_> {
    fn attributes(&self) -> ibv_ah_attr {
        let octets = self.gid.octets();
        ibv_ah_attr {
            dgid: [0, 1].map(|half| u64::from_ne_bytes(octets.as_chunks().0[half])),
            flow_label: self.flow_label,
            sgid_index: self.from.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: self.fabric.traffic_class.unwrap_or(self.dscp << 2),
            sl: self.fabric.service_level,
            dlid: self.lid,
            is_global: (!self.from.is_infiniband).into(),
            port_num: self.from.number,
            ..Default::default()
        }
    }
}

pub(crate) struct AddressHandle {
    handle: Owned,
    _domain: Arc<Domain>,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, route: &Route) -> Result<Arc<Self>> {
        // SAFETY: the domain is open.
        let handle = unsafe { (domain.library.ibv_create_ah)(domain.pd.0, &mut route.attributes()) };
        let handle = Owned::new(handle, domain.library.ibv_destroy_ah).map_err(during("ibv_create_ah"))?;
        Ok(Arc::new(Self { handle, _domain: domain.clone() }))
    }

    pub fn address(&self, request: &mut ibv_send_wr, queue_pair: u32) {
        (request.remote, request.remote_name, request.remote_qkey) = (self.handle.0 as u64, queue_pair, QKEY);
    }
}

pub(crate) struct QueuePair {
    pub number: u32,
    pub mode: RdmaMode,
    pair: Owned,
    completions: Arc<Completions>,
    _receives: Option<Arc<SharedReceives>>,
}

impl QueuePair {
    /// A datagram pair is ready at once; the others must [`connect`](Self::connect).
    pub fn new(
        completions: &Arc<Completions>,
        receives: Option<&Arc<SharedReceives>>,
        mode: RdmaMode,
        port: u8,
        pkey_index: u16,
        cap: ibv_qp_cap,
    ) -> Result<Self> {
        let (domain, queue) = (&completions.domain, completions.queue.0);
        let qp_type = match mode {
            RdmaMode::Uc => IBV_QPT_UC,
            RdmaMode::Rc => IBV_QPT_RC,
            RdmaMode::Ud => IBV_QPT_UD,
        };
        let srq = receives.map_or(null_mut(), |receives| receives.queue.0);
        let mut attributes =
            ibv_qp_init_attr { send_cq: queue, recv_cq: queue, srq, cap, qp_type, ..Default::default() };
        // SAFETY: the queues are the domain's, and the pair keeps them alive.
        let pair = unsafe { (domain.library.ibv_create_qp)(domain.pd.0, &mut attributes) };
        let pair = Owned::new(pair, domain.library.ibv_destroy_qp).map_err(during("ibv_create_qp"))?;
        // SAFETY: a queue pair begins with these fields.
        let number = unsafe { (*pair.0.cast::<ibv_qp>()).qp_num };
        let pair = Self { number, mode, pair, completions: completions.clone(), _receives: receives.cloned() };

        let first = ibv_qp_attr {
            port_num: port,
            pkey_index,
            qkey: QKEY,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        let right = if mode.places() { IBV_QP_ACCESS_FLAGS } else { IBV_QP_QKEY };
        pair.move_to(IBV_QPS_INIT, first, IBV_QP_PKEY_INDEX | IBV_QP_PORT | right)?;
        if !mode.places() {
            pair.move_to(IBV_QPS_RTR, Default::default(), 0)?;
            pair.move_to(IBV_QPS_RTS, Default::default(), IBV_QP_SQ_PSN)?;
        }
        Ok(pair)
    }

    /// `first_packets` are the 24-bit numbers at which this end and the other start, so that a packet of an earlier pair
    /// with the same number does not pass for a new one.
    pub fn connect(&self, route: &Route, other: u32, mtu: u16, first_packets: [u32; 2]) -> Result<()> {
        let attributes = ibv_qp_attr {
            ah_attr: route.attributes(),
            path_mtu: IBV_MTU_1024 + (mtu / 1024).ilog2(),
            dest_qp_num: other,
            sq_psn: first_packets[0],
            rq_psn: first_packets[1],
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: RC_RNR_TIMER,
            timeout: RC_TIMEOUT,
            retry_cnt: RC_RETRIES,
            rnr_retry: RC_RNR_RETRIES,
            ..Default::default()
        };
        let if_reliable = |mask| if self.mode == RdmaMode::Rc { mask } else { 0 };
        let receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.move_to(
            IBV_QPS_RTR,
            attributes,
            receiving | if_reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        )?;
        let repeating = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        self.move_to(IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN | if_reliable(repeating))
    }

    /// Makes it complete what it holds, with errors.
    pub fn fail(&self) {
        // It is about to be destroyed either way.
        let _ = self.move_to(IBV_QPS_ERR, Default::default(), 0);
    }

    fn move_to(&self, qp_state: u32, attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        let (modify, mask) = (self.completions.domain.library.ibv_modify_qp, (mask | IBV_QP_STATE) as c_int);
        // SAFETY: the pair is alive.
        check("ibv_modify_qp", unsafe { modify(self.pair.0, &mut ibv_qp_attr { qp_state, ..attributes }, mask) })
    }

    /// # Safety
    /// `chain` is a valid list, and its address handles live until it completes or the pair is destroyed.
    pub unsafe fn post_sends(&self, chain: *mut ibv_send_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        let code =
            self.completions.domain.fields().post_send.map(|post| unsafe { post(self.pair.0, chain, &mut null_mut()) });
        check("ibv_post_send", code.unwrap_or(-1))
    }

    /// # Safety
    /// As for [`SharedReceives::post`].
    pub unsafe fn post_receives(&self, chain: *mut ibv_recv_wr) -> Result<()> {
        // SAFETY: the caller's promise.
        let code =
            self.completions.domain.fields().post_recv.map(|post| unsafe { post(self.pair.0, chain, &mut null_mut()) });
        check("ibv_post_recv", code.unwrap_or(-1))
    }
}
