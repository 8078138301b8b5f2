//! The parts of libibverbs's ABI that braid uses, under the names of `infiniband/verbs.h`.
//!
//! A test compiles their sizes, offsets and values against that header. A structure that only the library allocates is
//! declared as far as the last field that is read.
#![allow(non_camel_case_types, reason = "the header's names")]

use std::ffi::{c_int, c_void};

macro_rules! structures {
    ($($whole:ident $name:ident { $($field:ident $(= $c_name:literal)?: $type:ty),+ $(,)? })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            pub struct $name { $(pub $field: $type),+ }
        )+

        /// C expressions that hold if the layouts are right. Fields that begin with `_` are padding.
        #[cfg(test)]
        pub fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = stringify!($name);
                if stringify!($whole) == "whole" {
                    claims.push(format!("sizeof(struct {name}) == {}", size_of::<$name>()));
                }
                $(
                    let field = [$($c_name,)? stringify!($field)][0];
                    if !field.starts_with('_') {
                        claims.push(format!("offsetof(struct {name}, {field}) == {}", std::mem::offset_of!($name, $field)));
                    }
                )+
            )+
            claims
        }
    };
}

macro_rules! constants {
    ($($name:ident = $value:expr),+ $(,)?) => {
        $(pub const $name: u32 = $value;)+

        #[cfg(test)]
        pub fn value_claims() -> Vec<String> {
            vec![$(format!("{} == {}", stringify!($name), $name)),+]
        }
    };
}

/// A pointer to something that only the library looks into.
pub type Opaque = *mut c_void;

type Post<Request> = Option<unsafe extern "C" fn(Opaque, *mut Request, *mut *mut Request) -> c_int>;

structures! {
    part ibv_context {
        _before: [usize; 12],
        poll_cq = "ops.poll_cq": Option<unsafe extern "C" fn(Opaque, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq = "ops.req_notify_cq": Option<unsafe extern "C" fn(Opaque, c_int) -> c_int>,
        _cq_and_srq: [usize; 7],
        post_srq_recv = "ops.post_srq_recv": Post<ibv_recv_wr>,
        _qp: [usize; 4],
        post_send = "ops.post_send": Post<ibv_send_wr>,
        post_recv = "ops.post_recv": Post<ibv_recv_wr>,
        _after: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
    }
    part ibv_comp_channel { context: Opaque, fd: c_int }
    part ibv_qp { _pointers: [usize; 6], handle: u32, qp_num: u32 }
    whole ibv_mr { context: Opaque, pd: Opaque, addr: Opaque, length: usize, handle: u32, lkey: u32, rkey: u32 }
    part ibv_port_attr { state: u32, max_mtu: u32, active_mtu: u32, _counters: [u32; 5], pkey_tbl_len: u16, lid: u16, _rest: [u32; 16] }
    whole ibv_async_event { port_num = "element.port_num": c_int, _pointer: u32, event_type: u32, _end: [u64; 0] }
    whole ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, src_qp: u32,
        wc_flags: u32, _rest: [u16; 3],
    }
    whole ibv_ah_attr {
        dgid = "grh.dgid": [u64; 2], flow_label = "grh.flow_label": u32, sgid_index = "grh.sgid_index": u8,
        hop_limit = "grh.hop_limit": u8, traffic_class = "grh.traffic_class": u8, _grh_end: u8,
        dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    whole ibv_srq_init_attr { srq_context: Opaque, max_wr = "attr.max_wr": u32, max_sge = "attr.max_sge": u32, _limit: u32 }
    whole ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    whole ibv_qp_init_attr {
        qp_context: Opaque, send_cq: Opaque, recv_cq: Opaque, srq: Opaque, cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    whole ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, _draining: [u8; 2], max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _alternate: [u8; 2], rate_limit: u32,
    }
    whole ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32, imm_data: u32,
        // `wr.rdma` and `wr.ud` overlay each other: an address or a handle, then a key or a queue pair.
        remote = "wr.ud.ah": u64, remote_name = "wr.rdma.rkey": u32, remote_qkey = "wr.ud.remote_qkey": u32, _rest: [u64; 9],
    }
}

constants! {
    IBV_QPT_RC = 2, IBV_QPT_UC = 3, IBV_QPT_UD = 4,
    IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
    IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5, IBV_QP_QKEY = 1 << 6,
    IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9, IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12, IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16, IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
    IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_SEND_SIGNALED = 2,
    IBV_WC_SUCCESS = 0, IBV_WC_RECV_RDMA_WITH_IMM = 129, IBV_WC_WITH_IMM = 2,
    IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ERR = 10, IBV_EVENT_SRQ_ERR = 14,
    IBV_MTU_1024 = 3,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    fn compiles(source: &str) -> Result<(), String> {
        let mut cc = Command::new("cc");
        cc.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut cc = cc.spawn().map_err(|cause| cause.to_string())?;
        write!(cc.stdin.take().unwrap(), "#include <stddef.h>\n#include <infiniband/verbs.h>\n{source}").unwrap();
        let output = cc.wait_with_output().unwrap();
        output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    #[test]
    #[ignore = "needs libibverbs-dev"]
    fn every_layout_and_value_matches_the_real_header() {
        let mut claims = [super::layout_claims(), super::value_claims()].concat();
        claims.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<super::ibv_port_attr>()));
        claims
            .push("offsetof(struct ibv_send_wr, wr.ud.ah) == offsetof(struct ibv_send_wr, wr.rdma.remote_addr)".into());
        claims.push(
            "offsetof(struct ibv_send_wr, wr.ud.remote_qpn) == offsetof(struct ibv_send_wr, wr.rdma.rkey)".into(),
        );
        let source: String = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")).collect();
        compiles(&source).unwrap_or_else(|errors| panic!("{errors}"));
    }
}
