//! An AF_XDP socket and its memory as two descriptors, which one process can make and another use.
#![allow(unsafe_code)]

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use libc::{SO_BUSY_POLL, SO_BUSY_POLL_BUDGET, SO_PREFER_BUSY_POLL};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::mapped::Mapped;
use super::ring::stock;
use super::shape::{LARGE_FRAME, METADATA_BYTES, Shape};
use crate::BATCH;
use crate::sys::{self, check};
use braid_fork::{Descriptor, Mapping};

const HUGE_PAGE: usize = 2 << 20;
/// Receive memory, in the order tried. The first is half a millisecond at 100 Gb/s; the second keeps the whole UMEM
/// within the usual `RLIMIT_MEMLOCK` of 8 MiB.
const RECEIVE_BYTES: [usize; 2] = [8 << 20, 4 << 20];
/// Frames come back as soon as the NIC has sent them, so eight batches keep it busy.
pub(super) const SEND_FRAMES: u32 = 8 * BATCH as u32;
pub(crate) const LEAST_LOCKED_BYTES: usize = RECEIVE_BYTES[1] + SEND_FRAMES as usize * LARGE_FRAME;
/// In copy mode, packets that the NIC has not sent yet are charged to the socket: let every send frame fit.
const SEND_BUFFER: libc::c_int = SEND_FRAMES as libc::c_int * LARGE_FRAME as libc::c_int;
/// From linux/if_xdp.h; older kernels lack them.
const XDP_MAX_TX_SKB_BUDGET: libc::c_int = 9;
const XDP_UMEM_TX_METADATA_LEN: u32 = 1 << 2;

/// The pages to try first for a socket's memory. Huge ones spare the IOMMU's and the CPU's caches of translations.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pages {
    Huge,
    Ordinary,
}

/// The frames to receive into come first in `memory`. They are a power of two, and [`SEND_FRAMES`] follow.
pub(crate) struct Handle {
    pub(crate) socket: Arc<Descriptor>,
    pub(crate) memory: Descriptor,
    pub(crate) shape: Shape,
}

impl Handle {
    /// A socket that is ready to be bound. `ENOBUFS` means that its memory cannot be locked.
    pub(crate) fn new(shape: Shape, pages: Pages) -> io::Result<Self> {
        // Most hosts have set no huge pages aside.
        let with = |bytes| match Self::with_memory(shape, bytes, pages) {
            Err(_) if pages == Pages::Huge => Self::with_memory(shape, bytes, Pages::Ordinary),
            result => result,
        };
        match with(RECEIVE_BYTES[0]) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => with(RECEIVE_BYTES[1]),
            result => result,
        }
    }

    fn with_memory(shape: Shape, receive_bytes: usize, pages: Pages) -> io::Result<Self> {
        let len = receive_bytes + SEND_FRAMES as usize * shape.frame_size;
        let len = if pages == Pages::Huge { len.next_multiple_of(HUGE_PAGE) } else { len };
        let memory = new_memory(len, pages)?;
        let (mapping, socket) = (Mapping::new(&memory, 0, len)?, new_socket()?);
        register(&socket, &mapping, shape)?;
        let receive_frames = (receive_bytes / shape.frame_size) as u32;
        for (ring, size) in [
            (libc::XDP_RX_RING, receive_frames),
            (libc::XDP_UMEM_FILL_RING, receive_frames),
            (libc::XDP_TX_RING, SEND_FRAMES),
            (libc::XDP_UMEM_COMPLETION_RING, SEND_FRAMES),
        ] {
            sys::set_option(&socket, libc::SOL_XDP, ring, size as _)?;
        }
        stock(&Mapped::fill(&socket, receive_frames)?, receive_frames, shape.frame_size);
        sys::grow_send_buffer(&socket, SEND_BUFFER)?;
        if let Err(error) = sys::set_option(&socket, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, SEND_FRAMES as _) {
            tracing::debug!("no XDP_MAX_TX_SKB_BUDGET ({error}), so a system call sends fewer frames");
        }
        if shape.busy_poll {
            // A call that does not block polls once, however many microseconds it is allowed.
            for (option, value) in [(SO_PREFER_BUSY_POLL, 1), (SO_BUSY_POLL, 1), (SO_BUSY_POLL_BUDGET, BATCH as _)] {
                sys::set_option(&socket, libc::SOL_SOCKET, option, value)?;
            }
        }
        Ok(Self { socket: Arc::new(socket), memory, shape })
    }

    /// After `EBUSY`, which means that the queue has a socket, another can be tried.
    pub(crate) fn bind(&self, ifindex: u32, queue: u32) -> io::Result<()> {
        let mode = if self.shape.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        let pieces = if self.shape.multi_buffer { libc::XDP_USE_SG } else { 0 };
        bind(&self.socket, ifindex, queue, mode | pieces | libc::XDP_USE_NEED_WAKEUP)?;
        let options = sys::option(&*self.socket, libc::SOL_XDP, libc::XDP_OPTIONS)? as u32;
        if self.shape.zero_copy && options & libc::XDP_OPTIONS_ZEROCOPY == 0 {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        Ok(())
    }

    /// The same memory as a file opened anew, so that the kernel can tell when its holder has let go of it.
    pub(crate) fn reopen_memory(&self) -> io::Result<Descriptor> {
        let path = format!("/proc/self/fd/{}", self.memory.as_raw_fd());
        Descriptor::new(|| File::options().read(true).write(true).open(path).map(OwnedFd::from))
    }
}

/// Whether the kernel has `XDP_USE_SG` (Linux 6.6). It checks a bind's flags before it looks for the interface.
pub(crate) fn kernel_has_multi_buffer() -> bool {
    match new_socket() {
        Ok(socket) => {
            bind(&socket, 0, 0, libc::XDP_USE_SG).is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
        }
        // Without privileges, only the version can tell.
        Err(_) => sys::kernel_version() >= (6, 6),
    }
}

fn new_socket() -> io::Result<Descriptor> {
    Descriptor::new(|| {
        // SAFETY: the call takes no pointer, and returns a new descriptor that nothing else owns.
        unsafe {
            check(libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0)).map(|fd| OwnedFd::from_raw_fd(fd))
        }
    })
}

/// Sealed, so that no holder can make another's mapping fault.
fn new_memory(len: usize, pages: Pages) -> io::Result<Descriptor> {
    let size = if pages == Pages::Huge { MFdFlags::MFD_HUGETLB | MFdFlags::MFD_HUGE_2MB } else { MFdFlags::empty() };
    Descriptor::new(|| -> io::Result<_> {
        let file =
            File::from(memfd_create(c"braid-frames", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING | size)?);
        file.set_len(len as u64)?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Ok(file.into())
    })
}

/// The kernel pins the pages, and has no more need of the mapping.
fn register(socket: &Descriptor, memory: &Mapping, shape: Shape) -> io::Result<()> {
    let umem = libc::xdp_umem_reg {
        addr: memory.start().as_ptr() as u64,
        len: memory.len() as u64,
        chunk_size: shape.frame_size as u32,
        headroom: 0,
        flags: if shape.offloads_checksum { XDP_UMEM_TX_METADATA_LEN } else { 0 },
        tx_metadata_len: if shape.offloads_checksum { METADATA_BYTES as u32 } else { 0 },
    };
    let (value, len) = ((&raw const umem).cast(), size_of_val(&umem) as _);
    // SAFETY: the kernel reads `len` bytes, and will write only to the file that they name.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_XDP, libc::XDP_UMEM_REG, value, len) }).map(drop)
}

fn bind(socket: &Descriptor, ifindex: u32, queue: u32, flags: u16) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as _,
        sxdp_flags: flags,
        sxdp_ifindex: ifindex,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    // SAFETY: the kernel reads as many bytes as `address` has.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) }).map(drop)
}
