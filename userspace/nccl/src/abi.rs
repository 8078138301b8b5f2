//! The C types of NCCL's net plugin interface. Fields have NCCL's names, in snake case.
//!
//! The layout tests compile this file by itself, so it uses nothing else of the crate.

use std::ffi::{c_char, c_int, c_ulong, c_void};

pub const HANDLE_MAXSIZE: usize = 128;
pub const MAX_REQUESTS: usize = 32;
/// What a request's place may hold when `irecv` is called.
pub const OPTIONAL_RECV_COMPLETION: usize = 1;
pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const SUBSYSTEM_INIT: c_ulong = 0x01;
pub const SUBSYSTEM_NET: c_ulong = 0x10;
/// An unset traffic class, rail or plane.
pub const UNDEFINED: i16 = -1;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

/// Level, subsystems, file, line, and the arguments of `printf`.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

pub type Opaque = *mut c_void;
/// Where a call leaves an object.
pub type Out = *mut Opaque;
/// A function that NCCL calls only if it is there.
pub type Absent = Option<unsafe extern "C" fn()>;

#[repr(C)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

#[repr(C)]
pub struct PropertiesV8 {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

/// Since version 9.
#[repr(C)]
pub struct Properties<const DEVS: usize, Tail> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub v_props: VDeviceProps<DEVS>,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub tail: Tail,
}

#[repr(C)]
pub struct VDeviceProps<const DEVS: usize> {
    pub ndevs: c_int,
    pub devs: [c_int; DEVS],
}

#[repr(C)]
pub struct PropertiesTailV11 {
    pub max_multi_request_size: c_int,
}

#[repr(C)]
pub struct PropertiesTailV12 {
    pub max_multi_request_size: c_int,
    pub rail_id: i16,
    pub plane_id: i16,
}

pub type PropertiesV9 = Properties<4, ()>;
pub type PropertiesV10 = PropertiesV9;
pub type PropertiesV11 = Properties<4, PropertiesTailV11>;
pub type PropertiesV12 = Properties<8, PropertiesTailV12>;

/// The table that a plugin exports. Its parameters are what has changed between versions.
#[repr(C)]
pub struct Net<Init, Props, Listen, Connect, Isend, Irecv, Tail> {
    pub name: &'static u8,
    pub init: Init,
    pub devices: unsafe extern "C" fn(*mut c_int) -> Status,
    pub get_properties: unsafe extern "C" fn(c_int, *mut Props) -> Status,
    pub listen: Listen,
    pub connect: Connect,
    pub accept: unsafe extern "C" fn(Opaque, Out, Out) -> Status,
    pub reg_mr: unsafe extern "C" fn(Opaque, Opaque, usize, c_int, Out) -> Status,
    pub reg_mr_dma_buf: Absent,
    pub dereg_mr: Dereg,
    pub isend: Isend,
    pub irecv: Irecv,
    pub iflush: unsafe extern "C" fn(Opaque, c_int, Out, *mut c_int, Out, Out) -> Status,
    pub test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
    pub tail: Tail,
}

#[repr(C)]
pub struct NetTailV9 {
    pub make_v_device: Absent,
}

#[repr(C)]
pub struct NetTailV11 {
    pub make_v_device: Absent,
    pub finalize: Close,
    pub set_net_attr: Absent,
}

type Close = unsafe extern "C" fn(Opaque) -> Status;
type Dereg = unsafe extern "C" fn(Opaque, Opaque) -> Status;

type InitV8 = unsafe extern "C" fn(Option<Logger>) -> Status;
type InitV10 = unsafe extern "C" fn(Option<Logger>, Opaque) -> Status;
type InitV11 = unsafe extern "C" fn(Out, u64, *const CommConfig, Option<Logger>, Opaque) -> Status;
type ListenV8 = unsafe extern "C" fn(c_int, Opaque, Out) -> Status;
type ListenV11 = unsafe extern "C" fn(Opaque, c_int, Opaque, Out) -> Status;
type ConnectV8 = unsafe extern "C" fn(c_int, Opaque, Out, Out) -> Status;
type ConnectV10 = unsafe extern "C" fn(c_int, *const CommConfig, Opaque, Out, Out) -> Status;
type ConnectV11 = unsafe extern "C" fn(Opaque, c_int, Opaque, Out, Out) -> Status;
type IsendV8<Size> = unsafe extern "C" fn(Opaque, Opaque, Size, c_int, Opaque, Out) -> Status;
type IsendV10 = unsafe extern "C" fn(Opaque, Opaque, usize, c_int, Opaque, Opaque, Out) -> Status;
type IrecvV8<Size> = unsafe extern "C" fn(Opaque, c_int, Out, *mut Size, *mut c_int, Out, Out) -> Status;
type IrecvV10 = unsafe extern "C" fn(Opaque, c_int, Out, *mut usize, *mut c_int, Out, Out, Out) -> Status;

pub type NetV8 = Net<InitV8, PropertiesV8, ListenV8, ConnectV8, IsendV8<c_int>, IrecvV8<c_int>, ()>;
pub type NetV9 = Net<InitV8, PropertiesV9, ListenV8, ConnectV8, IsendV8<usize>, IrecvV8<usize>, NetTailV9>;
pub type NetV10 = Net<InitV10, PropertiesV10, ListenV8, ConnectV10, IsendV10, IrecvV10, NetTailV9>;
pub type NetV11 = Net<InitV11, PropertiesV11, ListenV11, ConnectV11, IsendV10, IrecvV10, NetTailV11>;
pub type NetV12 = Net<InitV11, PropertiesV12, ListenV11, ConnectV11, IsendV10, IrecvV10, NetTailV11>;

/// Buffers in a grouped receive: one for each GPU of a host whose ranks share a comm, as in NCCL's own RDMA transport.
pub const GROUP_MAX: usize = 8;
