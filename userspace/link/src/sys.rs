//! Small system calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::c_int;
use zerocopy::{FromBytes, IntoBytes};

use crate::LinkState;

pub(crate) type Mac = [u8; 6];

pub(crate) fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(crate) fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads `len` bytes of `value`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) }).map(drop)
}

/// Lets `program` say which of the sockets that share this one's port gets a datagram. A number past the last is ignored.
pub(crate) fn select_by(socket: &impl AsRawFd, program: &[libc::sock_filter]) -> io::Result<()> {
    let value = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let (name, len) = (libc::SO_ATTACH_REUSEPORT_CBPF, size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `value` and the instructions that it points to, and keeps a copy.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, (&raw const value).cast(), len) })
        .map(drop)
}

pub(crate) fn option(socket: &impl AsRawFd, level: c_int, name: c_int) -> io::Result<c_int> {
    let mut value: c_int = 0;
    read_option(socket, level, name, &mut value).map(|_| value)
}

/// Fills the start of `value`, and returns how many bytes that was.
pub(crate) fn read_option<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: &mut T) -> io::Result<usize>
where
    T: FromBytes + IntoBytes + ?Sized,
{
    let bytes = value.as_mut_bytes();
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, bytes.as_mut_ptr().cast(), &mut len) })?;
    Ok(len as usize)
}

/// Asks for a send buffer: past `wmem_max` if privileged, and otherwise up to it.
pub(crate) fn grow_send_buffer(socket: &impl AsRawFd, bytes: c_int) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
        .or_else(|_| set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
}

/// Which descriptors have something to read, or an error to report, right now.
pub(crate) fn readable<const N: usize>(descriptors: [RawFd; N]) -> io::Result<[bool; N]> {
    let mut polls = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    // SAFETY: `polls` has `N` entries.
    while let Err(error) = check(unsafe { libc::poll(polls.as_mut_ptr(), N as libc::nfds_t, 0) }) {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(polls.map(|poll| poll.revents != 0))
}

/// Tells the kernel to send what is in an AF_XDP socket's ring.
pub(crate) fn kick(socket: &impl AsRawFd) -> io::Result<()> {
    let (nothing, nowhere) = (std::ptr::null(), std::ptr::null());
    // SAFETY: both pointers have length 0.
    check(unsafe { libc::sendto(socket.as_raw_fd(), nothing, 0, libc::MSG_DONTWAIT, nowhere, 0) } as c_int).map(drop)
}

/// The first two numbers of the kernel's release.
pub(crate) fn kernel_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub(crate) fn interface_request(ifname: &str) -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut query: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in query.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(ifname.bytes()) {
        *to = from as libc::c_char;
    }
    query
}

fn ask_interface(socket: &impl AsRawFd, mut query: libc::ifreq, request: libc::c_ulong) -> io::Result<libc::ifreq> {
    // SAFETY: every caller's request reads and writes one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw mut query) })?;
    Ok(query)
}

/// The MTU of an interface in the namespace of `socket`.
pub(crate) fn mtu(socket: &impl AsRawFd, ifname: &str) -> io::Result<usize> {
    let answer = ask_interface(socket, interface_request(ifname), libc::SIOCGIFMTU)?;
    // SAFETY: this is the field that the request fills.
    Ok(unsafe { answer.ifr_ifru.ifru_mtu } as usize)
}

/// The address of an interface in the namespace of `socket`, if it is Ethernet.
pub(crate) fn mac(socket: &impl AsRawFd, ifname: &str) -> io::Result<Option<Mac>> {
    let answer = ask_interface(socket, interface_request(ifname), libc::SIOCGIFHWADDR)?;
    // SAFETY: this is the field that the request fills.
    let address = unsafe { answer.ifr_ifru.ifru_hwaddr };
    Ok((address.sa_family == libc::ARPHRD_ETHER).then(|| std::array::from_fn(|i| address.sa_data[i].to_ne_bytes()[0])))
}

/// The state of an interface in the namespace of `socket`, whatever it is called by now.
pub(crate) fn state(socket: &impl AsRawFd, ifindex: u32) -> LinkState {
    let mut query = interface_request("");
    query.ifr_ifru.ifru_ifindex = ifindex as c_int;
    let Ok(named) = ask_interface(socket, query, libc::SIOCGIFNAME) else { return LinkState::Removed };
    // SAFETY: this is the field that the request fills.
    let flags = ask_interface(socket, named, libc::SIOCGIFFLAGS).map(|answer| unsafe { answer.ifr_ifru.ifru_flags });
    if flags.is_ok_and(|flags| c_int::from(flags) & libc::IFF_RUNNING != 0) { LinkState::Up } else { LinkState::Down }
}

/// The inode of a socket's network namespace. It takes `cap_net_admin` there.
pub(crate) fn namespace(socket: &impl AsRawFd) -> io::Result<u64> {
    /// From linux/sockios.h.
    const SIOCGSKNS: libc::c_ulong = 0x894c;
    // SAFETY: the request takes no pointer, and returns a new descriptor that nothing else owns.
    let namespace = unsafe { OwnedFd::from_raw_fd(check(libc::ioctl(socket.as_raw_fd(), SIOCGSKNS as _))?) };
    Ok(nix::sys::stat::fstat(&namespace)?.st_ino)
}

/// Whether nobody else has this file open or mapped: only then does the kernel grant a write lease.
pub(crate) fn is_open_only_here(file: &impl AsRawFd) -> bool {
    /// From asm-generic/fcntl.h.
    const F_SETSIG: c_int = 10;
    // SAFETY: none of these commands takes a pointer.
    let control = |command, argument: c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0;
    // An open during the lease signals its holder, so choose a signal that is ignored.
    control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_WRLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}

/// Waits until every XDP program that is running now has returned, which an RCU grace period ensures.
pub(crate) fn await_running_programs() {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) } < 0 {
        // Kernels with `nohz_full` refuse. A program runs for microseconds.
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}
