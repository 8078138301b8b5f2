//! A session on a socket. Only [`Connection::receive`] ever waits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use braid_fork::Descriptor;
use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::session::{Role, Session};
use crate::{Error, Protocol};

pub struct Connection {
    socket: Descriptor<TcpStream>,
    session: Session,
}

impl Connection {
    /// Begins to connect, and to prove either of up to two `keys`. With none, it talks only to a server that has none.
    pub fn connect(to: SocketAddr, protocol: &'static Protocol, keys: &[String]) -> io::Result<Self> {
        let socket = Descriptor::new(|| TcpStream::connect(to))?;
        // With nothing listening, the kernel may draw that port as the source, and the socket meets itself.
        if socket.local_addr()? == to {
            // A reset frees the port at once, for the server that is yet to start.
            setsockopt(&socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 })?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Self::new(socket, protocol, Role::Client, keys)
    }

    pub(crate) fn new(
        socket: Descriptor<TcpStream>,
        protocol: &'static Protocol,
        role: Role,
        keys: &[String],
    ) -> io::Result<Self> {
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).map_err(|cause| io::Error::other(cause.to_string()))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, session: Session::new(protocol, role, keys, nonce) })
    }

    /// Readiness is edge-triggered: after an event, call [`try_receive`](Self::try_receive) until it has nothing.
    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, Interest::READABLE | Interest::WRITABLE)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Whether the handshake is over, and the kernel has taken all that was sent.
    pub fn is_ready(&self) -> bool {
        self.session.is_open() && self.session.output.is_empty()
    }

    /// Queues a message. What cannot go at once goes, or fails, while the caller receives.
    pub fn send(&mut self, message: &impl Serialize) {
        self.session.send(message);
        if self.session.is_open() {
            let _ = self.flush();
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let output = &mut self.session.output;
        while !output.is_empty() {
            match (&*self.socket).write(output) {
                Ok(written) => drop(output.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The next message, if all of it has arrived.
    pub fn try_receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        // What the peer said before it closed counts for more than a failed write.
        let (mut failed_write, mut buffer) = (self.flush().err(), [0; 16 << 10]);
        loop {
            let received = self.session.receive();
            failed_write = failed_write.or_else(|| self.flush().err());
            if !matches!(received, Ok(None)) {
                return received;
            }
            let cause = match (&*self.socket).read(&mut buffer) {
                Ok(0) => io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"),
                Ok(len) => {
                    self.session.input.extend(&buffer[..len]);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && failed_write.is_none() => return Ok(None),
                Err(error) => error,
            };
            return Err(failed_write.unwrap_or(cause).into());
        }
    }

    /// Waits at most `limit` for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T, Error> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(message) = self.try_receive()? {
                return Ok(message);
            }
            self.wait(PollFlags::POLLIN, deadline)?;
        }
    }

    /// Waits at most `limit` for the kernel to take all that was sent on an open connection.
    pub fn drain(&mut self, limit: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + limit;
        while self.flush().map(|()| !self.session.output.is_empty())? {
            self.wait(PollFlags::empty(), deadline)?;
        }
        Ok(())
    }

    /// Whether the peer has begun a message, or has gone.
    pub fn is_readable(&self) -> bool {
        !self.session.input.is_empty()
            || !self.socket.peek(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    }

    fn wait(&self, mut wanted: PollFlags, deadline: Instant) -> Result<(), Error> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or_else(Error::no_answer)?;
        wanted.set(PollFlags::POLLOUT, !self.session.output.is_empty());
        // `poll` counts whole milliseconds.
        let timeout = PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.socket.as_fd(), wanted)], timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(cause) => Err(Error::Closed(cause.into())),
        }
    }
}
