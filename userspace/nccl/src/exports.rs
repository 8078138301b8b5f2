//! The exported tables, and the calls whose form differs between versions. The safety contract is that of `calls`.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::c_int;
use std::ptr;

use crate::abi::{
    CommConfig, Logger, Net, NetTailV9, NetTailV11, NetV8, NetV9, NetV10, NetV11, NetV12, Opaque, Out, Status,
};
use crate::calls::{self, guard, place};
use crate::comm::Comm;
use crate::device::Device;
use crate::listener::{Context, Listener};
use crate::log;
use crate::process::{self, Lease};

/// What `NCCL_NET` must say.
const NAME: &[u8] = b"braid\0";

// SAFETY (of each `no_mangle`): NCCL reserves these names for a plugin's tables, which they are.
#[unsafe(no_mangle)]
static ncclNetPlugin_v8: NetV8 = table(init_v8, calls::listen, calls::connect, calls::isend, calls::irecv, ());
#[unsafe(no_mangle)]
static ncclNetPlugin_v9: NetV9 = table(init_v8, calls::listen, calls::connect, calls::isend, calls::irecv, TAIL_V9);
#[unsafe(no_mangle)]
static ncclNetPlugin_v10: NetV10 = table(init_v10, calls::listen, connect_v10, isend_v10, irecv_v10, TAIL_V9);
#[unsafe(no_mangle)]
static ncclNetPlugin_v11: NetV11 = table(init_v11, calls::listen_in, connect_v11, isend_v10, irecv_v10, TAIL_V11);
#[unsafe(no_mangle)]
static ncclNetPlugin_v12: NetV12 = table(init_v11, calls::listen_in, connect_v11, isend_v10, irecv_v10, TAIL_V11);

const TAIL_V9: NetTailV9 = NetTailV9 { make_v_device: None };
const TAIL_V11: NetTailV11 = NetTailV11 { make_v_device: None, finalize: calls::close::<Context>, set_net_attr: None };

const fn table<Init, Props: From<&'static Device>, Listen, Connect, Isend, Irecv, Tail>(
    init: Init,
    listen: Listen,
    connect: Connect,
    isend: Isend,
    irecv: Irecv,
    tail: Tail,
) -> Net<Init, Props, Listen, Connect, Isend, Irecv, Tail> {
    Net {
        name: &NAME[0],
        init,
        devices: calls::devices,
        get_properties: calls::get_properties,
        listen,
        connect,
        accept: calls::accept,
        reg_mr: calls::reg_mr,
        reg_mr_dma_buf: None,
        dereg_mr: calls::dereg_mr,
        isend,
        irecv,
        iflush: calls::iflush,
        test: calls::test,
        close_send: calls::close::<Comm>,
        close_recv: calls::close::<Comm>,
        close_listen: calls::close::<Listener>,
        get_device_mr: None,
        irecv_consumed: None,
        tail,
    }
}

unsafe extern "C" fn init_v8(logger: Option<Logger>) -> Status {
    guard(|| {
        // SAFETY: it is NCCL's logger.
        unsafe { log::start(logger) };
        process::open()
    })
}

unsafe extern "C" fn init_v10(logger: Option<Logger>, _profiler: Opaque) -> Status {
    // SAFETY: the same contract.
    unsafe { init_v8(logger) }
}

/// Called for each communicator. `finalize` ends its context.
unsafe extern "C" fn init_v11(
    context: Out,
    _comm_id: u64,
    config: *const CommConfig,
    logger: Option<Logger>,
    _profiler: Opaque,
) -> Status {
    guard(|| {
        // SAFETY: it is NCCL's logger, and NCCL's pointers are valid.
        let (context, config) = unsafe {
            log::start(logger);
            (place(context)?, config.as_ref())
        };
        let lease = Lease::take()?;
        config.map_or(Ok(()), |config| lease.set_traffic_class(config.traffic_class))?;
        *context = calls::give(Some(Context(lease)));
        Ok(())
    })
}

unsafe extern "C" fn connect_v10(dev: c_int, config: *const CommConfig, handle: Opaque, comm: Out, _: Out) -> Status {
    // SAFETY: the same contract, and `config` is valid or null.
    unsafe { calls::connect_in(ptr::null_mut(), dev, config.as_ref(), handle, comm) }
}

unsafe extern "C" fn connect_v11(context: Opaque, dev: c_int, handle: Opaque, comm: Out, _: Out) -> Status {
    // SAFETY: the same contract.
    unsafe { calls::connect_in(context, dev, None, handle, comm) }
}

unsafe extern "C" fn isend_v10(
    comm: Opaque,
    data: Opaque,
    size: usize,
    tag: c_int,
    memory: Opaque,
    _profiler: Opaque,
    request: Out,
) -> Status {
    // SAFETY: the same contract.
    unsafe { calls::isend(comm, data, size, tag, memory, request) }
}

unsafe extern "C" fn irecv_v10(
    comm: Opaque,
    count: c_int,
    data: Out,
    sizes: *mut usize,
    tags: *mut c_int,
    memories: Out,
    _profilers: Out,
    request: Out,
) -> Status {
    // SAFETY: the same contract.
    unsafe { calls::irecv(comm, count, data, sizes, tags, memories, request) }
}
