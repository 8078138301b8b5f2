//! The `bpf` calls by which processes share a program. aya has no way to find a link, and its own attach falls back to
//! netlink in a way that can replace another's program, and that outlives a killed job.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::c_int;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::ethtool::text;
use crate::netlink::XDP_FLAGS_DRV_MODE;
use crate::sys::check;
use braid_fork::Descriptor;

// From linux/bpf.h.
const MAP_UPDATE_ELEM: c_int = 2;
const MAP_DELETE_ELEM: c_int = 3;
const PROG_GET_FD_BY_ID: c_int = 13;
const MAP_GET_FD_BY_ID: c_int = 14;
const OBJ_GET_INFO_BY_FD: c_int = 15;
const LINK_CREATE: c_int = 28;
const LINK_GET_FD_BY_ID: c_int = 30;
const BPF_XDP: u32 = 37;
const MAX_USED_MAPS: usize = 64;

/// # Safety
/// `attributes` must be the first fields of the command's `bpf_attr`, and any pointer in them valid for its use.
unsafe fn call<T>(command: c_int, attributes: &mut T) -> io::Result<c_int> {
    // SAFETY: the caller vouches for the fields, and the kernel takes the rest as zeros.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) } as c_int)
}

/// For the commands that take only numbers, and return a descriptor.
fn open(command: c_int, mut attributes: [u32; 4]) -> io::Result<Descriptor> {
    // SAFETY: there is no pointer, and the result is a new descriptor, close-on-exec, that nothing else owns.
    Descriptor::new(|| unsafe { call(command, &mut attributes).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) })
}

/// Attaches in the driver by a bpf_link, which the kernel removes when its last descriptor closes.
pub(super) fn attach(program: RawFd, ifindex: u32) -> io::Result<Descriptor> {
    open(LINK_CREATE, [program as u32, ifindex, BPF_XDP, XDP_FLAGS_DRV_MODE])
}

/// Opening anything by its id takes `cap_sys_admin`.
pub(super) fn open_link(id: u32) -> io::Result<Descriptor> {
    open(LINK_GET_FD_BY_ID, [id, 0, 0, 0])
}

pub(super) fn open_program(id: u32) -> io::Result<Descriptor> {
    open(PROG_GET_FD_BY_ID, [id, 0, 0, 0])
}

pub(super) fn open_map(id: u32) -> io::Result<Descriptor> {
    open(MAP_GET_FD_BY_ID, [id, 0, 0, 0])
}

/// Where a descriptor and a length, or a descriptor and padding, share the first word of the attributes.
fn pair(first: RawFd, second: u32) -> u64 {
    zerocopy::transmute!([first as u32, second])
}

/// # Safety
/// `info` must be the first fields of the object's info, and any pointer in them valid for the length beside it.
unsafe fn describe<T: FromBytes + IntoBytes>(object: &impl AsRawFd, mut info: T) -> io::Result<T> {
    let mut attributes = [pair(object.as_raw_fd(), size_of::<T>() as u32), &raw mut info as u64];
    // SAFETY: the kernel writes at most a `T`, for which any bytes are valid, and where the caller's pointers lead.
    unsafe { call(OBJ_GET_INFO_BY_FD, &mut attributes) }?;
    Ok(info)
}

pub(super) struct ProgramInfo {
    pub(super) name: String,
    pub(super) maps: Vec<u32>,
}

/// Of a program or a link.
pub(super) fn id(object: &impl AsRawFd) -> io::Result<u32> {
    // SAFETY: the info of either begins with a type and an id.
    Ok(unsafe { describe(object, [0u32; 2]) }?[1])
}

pub(super) fn program_info(id: u32) -> io::Result<ProgramInfo> {
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Info {
        _earlier: [u32; 13],
        map_count: u32,
        maps: u64,
        name: [u8; 16],
    }
    let mut maps = [0u32; MAX_USED_MAPS];
    let request = Info { map_count: MAX_USED_MAPS as u32, maps: maps.as_mut_ptr() as u64, ..Info::new_zeroed() };
    // SAFETY: this is how `bpf_prog_info` begins, and `maps` has room for `map_count` ids.
    let info = unsafe { describe(&open_program(id)?, request) }?;
    Ok(ProgramInfo { name: text(&info.name), maps: maps.into_iter().take(info.map_count as usize).collect() })
}

pub(super) struct MapInfo {
    pub(super) name: String,
    pub(super) bytes: usize,
}

pub(super) fn map_info(map: &impl AsRawFd) -> io::Result<MapInfo> {
    // SAFETY: `bpf_map_info` begins with a type, an id, a key size, a value size, a count, flags and a name.
    let info = unsafe { describe(map, [0u32; 10]) }?;
    Ok(MapInfo { name: text(info[6..].as_bytes()), bytes: info[3] as usize * info[4] as usize })
}

/// Puts a socket in an XSK map, or takes one out.
pub(super) fn set_socket(map: &Descriptor, queue: u32, socket: Option<RawFd>) -> io::Result<()> {
    let value = socket.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let mut attributes = [pair(map.as_raw_fd(), 0), &raw const queue as u64, value as u64];
    // SAFETY: the kernel reads a key, and for an update a value, each of four bytes in such a map.
    unsafe { call(if socket.is_some() { MAP_UPDATE_ELEM } else { MAP_DELETE_ELEM }, &mut attributes) }.map(drop)
}
