//! Non-blocking sockets, and the loop that drives many of them at once.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

/// What is set on every socket.
#[derive(Clone, Copy)]
pub struct Tuning<'a> {
    pub congestion: Option<&'a str>,
    /// With balancing, a socket is ready only while less than a chunk waits in it, so a slow one cannot hoard.
    pub chunk: Option<usize>,
}

/// One connection to one rank.
pub struct Socket {
    stream: TcpStream,
    peer: String,
}

impl Socket {
    pub fn new(stream: TcpStream, rank: usize, tuning: Tuning) -> Result<Socket> {
        if let Some(name) = tuning.congestion {
            setsockopt(&stream, sockopt::TcpCongestion, &name.into()).with_context(|| {
                format!("cannot use --congestion {name}; see the sysctl net.ipv4.tcp_allowed_congestion_control")
            })?;
        }
        if let Some(chunk) = tuning.chunk {
            limit_unsent(&stream, chunk).context("cannot set TCP_NOTSENT_LOWAT")?;
        }
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Socket { peer: format!("rank {rank} ({})", stream.peer_addr()?.ip()), stream })
    }

    /// Returns how many bytes the kernel took, which may be none. `bytes` must not be empty.
    pub fn send_some(&self, bytes: &[u8]) -> Result<usize> {
        self.moved((&self.stream).write(bytes))
    }

    /// As `send_some`, of two pieces in one call.
    pub fn send_some_of(&self, pieces: [&[u8]; 2]) -> Result<usize> {
        self.moved((&self.stream).write_vectored(&pieces.map(IoSlice::new)))
    }

    /// Returns how many bytes had arrived, which may be none. `space` must not be empty.
    pub fn receive_some(&self, space: &mut [u8]) -> Result<usize> {
        self.moved((&self.stream).read(space))
    }

    fn moved(&self, result: io::Result<usize>) -> Result<usize> {
        match result {
            Ok(0) => bail!("{} closed its connection; see its output", self.peer),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            other => other.with_context(|| format!("lost the connection to {}", self.peer)),
        }
    }
}

#[allow(unsafe_code)]
fn limit_unsent(stream: &TcpStream, bytes: usize) -> nix::Result<()> {
    let value = bytes as libc::c_int;
    let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the option is an int, and the pointer and the length are those of one.
    Errno::result(unsafe {
        libc::setsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, pointer, len)
    })
    .map(drop)
}

/// Work that proceeds as its sockets allow.
pub trait Task {
    /// Does what can be done without blocking, and says whether any byte moved.
    fn advance(&mut self) -> Result<bool>;

    /// The events that would let it go on. A finished task has none.
    fn awaited(&self) -> impl Iterator<Item = (&Socket, PollFlags)>;
}

/// What to do while no socket is ready.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub busy_poll: bool,
    pub timeout: Duration,
}

impl Waiting {
    /// Runs every task to its end.
    pub fn finish(self, mut tasks: Vec<impl Task>) -> Result<()> {
        let mut stalled_since = None;
        loop {
            tasks.retain(|task| task.awaited().next().is_some());
            if tasks.is_empty() {
                return Ok(());
            }
            let mut moved = false;
            for task in &mut tasks {
                moved |= task.advance()?;
            }
            if moved {
                stalled_since = None;
            } else {
                self.pause(&tasks, stalled_since.get_or_insert_with(Instant::now).elapsed())?;
            }
        }
    }

    fn pause(self, tasks: &[impl Task], stalled_for: Duration) -> Result<()> {
        let awaited = tasks.iter().flat_map(Task::awaited);
        let Some(left) = self.timeout.checked_sub(stalled_for) else {
            let mut peers: Vec<&str> = awaited.map(|(socket, _)| socket.peer.as_str()).collect();
            peers.sort_unstable();
            peers.dedup();
            bail!("nothing moved to or from {} for {:?} (--peer-timeout)", peers.join(", "), self.timeout);
        };
        if self.busy_poll {
            return Ok(());
        }
        let mut events: Vec<_> = awaited.map(|(socket, flags)| PollFd::new(socket.stream.as_fd(), flags)).collect();
        match poll(&mut events, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error).context("poll"),
        }
    }
}
