//! The Unix sockets over which rings are handed over and bells are rung. Nothing here blocks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, Shutdown, SockFlag, SockType,
    UnixAddr, sockopt,
};
use nix::unistd::geteuid;

use braid_fork::Owner;

/// Part of every name, so that builds whose rings differ do not find each other.
const LAYOUT_VERSION: u32 = 1;

const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

fn address(name: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("braid-shm-{LAYOUT_VERSION}-{name:016x}").as_bytes())
}

pub(crate) struct Socket {
    descriptor: OwnedFd,
    owner: Owner,
}

impl Socket {
    fn adopt(descriptor: OwnedFd) -> Self {
        Self { descriptor, owner: Owner::this_process() }
    }

    fn new() -> nix::Result<Self> {
        socket::socket(AddressFamily::Unix, SockType::Stream, FLAGS, None).map(Self::adopt)
    }

    fn raw(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    pub fn listen(name: u64) -> io::Result<Self> {
        let listener = Self::new()?;
        socket::bind(listener.raw(), &address(name)?)?;
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        Ok(listener)
    }

    pub fn connect(name: u64) -> io::Result<Option<Self>> {
        let stream = Self::new()?;
        match socket::connect(stream.raw(), &address(name)?) {
            Ok(()) => stream.require_same_user().map(|()| Some(stream)),
            Err(Errno::ECONNREFUSED) => Ok(None),
            Err(Errno::EAGAIN) => {
                Err(io::Error::new(io::ErrorKind::WouldBlock, "the peer's backlog is full; raise net.core.somaxconn"))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn accept(&self) -> io::Result<Option<Self>> {
        match socket::accept4(self, FLAGS) {
            Ok(descriptor) => Ok(Some(Self::adopt(descriptor))),
            Err(Errno::EAGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// An abstract socket has no permissions, so anybody in the namespace may be at its other end.
    pub fn require_same_user(&self) -> io::Result<()> {
        let (theirs, ours) = (socket::getsockopt(self, sockopt::PeerCredentials)?.uid(), geteuid().as_raw());
        if theirs == ours {
            return Ok(());
        }
        let why =
            format!("the peer runs as user {theirs} and this process as user {ours}; only one user shares memory");
        Err(io::Error::new(io::ErrorKind::PermissionDenied, why))
    }

    /// Sends one byte, which wakes the other side, and a file with it if there is one.
    pub fn ring(&self, file: Option<&File>) -> nix::Result<()> {
        let descriptor = file.map(File::as_raw_fd);
        let rights = descriptor.is_some().then_some(ControlMessage::ScmRights(descriptor.as_slice()));
        socket::sendmsg::<()>(self.raw(), &[IoSlice::new(&[0])], rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None)
            .map(drop)
    }

    /// Takes the first byte and its file. `None` if the other side left without sending one.
    pub fn receive_file(&self) -> io::Result<Option<File>> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let message = socket::recvmsg::<()>(self.raw(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let controls =
            message.cmsgs().map_err(|_| io::Error::other("no descriptor is free for it; raise `ulimit -n`"))?;
        let mut files = Vec::new();
        for control in controls {
            if let ControlMessageOwned::ScmRights(descriptors) = control {
                // SAFETY: the kernel made these descriptors for this call, and nothing else owns them.
                files.extend(descriptors.into_iter().map(|descriptor| unsafe { File::from_raw_fd(descriptor) }));
            }
        }
        Ok(files.pop())
    }

    /// Takes the bells that have been rung. False if the other side is gone.
    pub fn hush(&self) -> bool {
        matches!(socket::recv(self.raw(), &mut [0; 64], MsgFlags::empty()), Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Socket {
    /// Closing is not enough while a forked child holds a copy, and a child must not end its parent's socket.
    fn drop(&mut self) {
        if self.owner.is_this_process() {
            let _ = socket::shutdown(self.raw(), Shutdown::Both);
        }
    }
}
