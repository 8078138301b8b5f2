//! A connection between the agent and a client: packets of text, with descriptors.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};

use super::message::Message;
use braid_fork::Descriptor;

/// Far more than the longest refusal.
const MAX_MESSAGE: usize = 2048;

pub(super) struct Wire(pub(super) Descriptor);

/// No call on it blocks: every wait has a limit, and none holds up a fork.
pub(super) fn new_socket() -> io::Result<Descriptor> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    Descriptor::new(|| socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None))
}

/// Waits until there is something to read, or nobody at the other end.
pub(super) fn await_input(socket: &Descriptor, limit: Option<Duration>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
        let timeout = left.and_then(|left| PollTimeout::try_from(left).ok()).unwrap_or(PollTimeout::NONE);
        match poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], timeout) {
            Ok(0) => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, format!("no word in {:.0?}", start.elapsed())));
            }
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

impl Wire {
    pub(super) fn connect(path: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(Self(socket))
    }

    pub(super) fn accept(listener: &Descriptor) -> io::Result<Self> {
        Descriptor::new(|| socket::accept4(listener, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)).map(Self)
    }

    pub(super) fn send(&self, message: &Message, descriptors: &[RawFd]) -> io::Result<()> {
        let (text, rights) = (message.to_string(), [ControlMessage::ScmRights(descriptors)]);
        let control = if descriptors.is_empty() { &[] } else { &rights[..] };
        socket::sendmsg::<()>(
            self.0.as_raw_fd(),
            &[IoSlice::new(text.as_bytes())],
            control,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(())
    }

    /// A refusal is an error with its words.
    pub(super) fn receive(&self, limit: Duration) -> io::Result<(Message, Vec<Descriptor>)> {
        await_input(&self.0, Some(limit))?;
        let mut bytes = [0; MAX_MESSAGE];
        let (len, descriptors) = Descriptor::several(|| read(&self.0, &mut bytes))?;
        if len == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other end hung up"));
        }
        match Message::parse(&bytes[..len]).map_err(io::Error::other)? {
            Message::Refusal(why) => Err(io::Error::other(why)),
            message => Ok((message, descriptors)),
        }
    }
}

pub(super) fn out_of_turn() -> io::Error {
    io::Error::other("a message came out of turn, or without its descriptors; check `ulimit -n`")
}

/// nix's `recvmsg` leaks the descriptors that did arrive when some did not fit.
fn read(socket: &Descriptor, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    // A header and four descriptors, aligned. The kernel closes any beyond them.
    let mut control = [0u64; 4];
    let mut payload = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: zeros are a valid `msghdr`, and its two buffers outlive the call. The kernel leaves a well-formed control
    // message or none, and the descriptors in one are new and nobody else's.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut payload, 1);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        let len = libc::recvmsg(socket.as_raw_fd(), &raw mut header, libc::MSG_CMSG_CLOEXEC);
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        let first = libc::CMSG_FIRSTHDR(&raw const header);
        if first.is_null() || ((*first).cmsg_level, (*first).cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            return Ok((len, Vec::new()));
        }
        let count = ((*first).cmsg_len as usize - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
        let descriptors = std::slice::from_raw_parts(libc::CMSG_DATA(first).cast::<RawFd>(), count);
        Ok((len, descriptors.iter().map(|&descriptor| OwnedFd::from_raw_fd(descriptor)).collect()))
    }
}
