//! Non-blocking TCP connections that carry sealed frames, for the rendezvous and the scheduler.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;

use super::RendezvousError;
use super::message::{self, Frame, GREETING_LEN, Greeting, Malformed, Protocol, REFUSAL};
use super::seal::{Role, Seal};

/// What the peer said.
pub(crate) enum Heard {
    /// Frames may be sent from now on.
    Greeting(Greeting),
    /// The body of a frame whose seal holds.
    Body(Vec<u8>),
}

/// Why a connection is of no more use.
pub(crate) enum Broken {
    Closed(io::Error),
    Malformed,
    WrongKey,
}

impl From<Malformed> for Broken {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

struct Seals {
    theirs: Greeting,
    outgoing: Seal,
    incoming: Seal,
}

pub(crate) struct Stream {
    pub socket: TcpStream,
    protocol: &'static Protocol,
    role: Role,
    key: Option<String>,
    /// A listener's other key, which takes the place of `key` if the caller's first frame is not sealed with that.
    pub second_key: Option<String>,
    ours: Greeting,
    seals: Option<Seals>,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Stream {
    pub fn new(
        mut socket: TcpStream,
        protocol: &'static Protocol,
        role: Role,
        key: Option<&str>,
        poll: &Poll,
        token: Token,
    ) -> io::Result<Self> {
        poll.registry().register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Self::unregistered(socket, protocol, role, key)
    }

    pub fn unregistered(
        socket: TcpStream,
        protocol: &'static Protocol,
        role: Role,
        key: Option<&str>,
    ) -> io::Result<Self> {
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).map_err(|cause| io::Error::other(cause.to_string()))?;
        socket.set_nodelay(true)?;
        let ours = Greeting { magic: protocol.magic, version: protocol.version, keyed: key.is_some(), nonce };
        let key = key.map(String::from);
        Ok(Self {
            socket,
            protocol,
            role,
            key,
            second_key: None,
            ours,
            seals: None,
            input: Vec::new(),
            output: ours.encode(),
        })
    }

    /// Queues a message, if the peer has greeted. An error in writing shows at the next [`Stream::hear`].
    pub fn send(&mut self, message: &impl Serialize) {
        if let Some(seals) = &mut self.seals {
            self.output.extend(seals.outgoing.frame(&message::encode(message)));
            let _ = self.flush();
        }
    }

    /// Tells the peer that its key is wrong.
    pub fn refuse(&mut self) {
        self.output.extend(REFUSAL);
        let _ = self.flush();
    }

    /// Whether the kernel has taken all that was sent.
    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.socket.write(&self.output) {
                Ok(written) => drop(self.output.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The next thing that the peer said. Readiness is edge-triggered: call it until it gives `None`.
    pub fn hear(&mut self) -> Result<Option<Heard>, Broken> {
        // What the peer said before it closed counts for more than a failed write.
        let flushed = self.flush();
        let mut buffer = [0; 4096];
        loop {
            if let Some(heard) = self.parse()? {
                return Ok(Some(heard));
            }
            match self.socket.read(&mut buffer) {
                Ok(0) => {
                    let closed = || io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection");
                    return Err(Broken::Closed(flushed.err().unwrap_or_else(closed)));
                }
                Ok(len) => self.input.extend(&buffer[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return flushed.map(|()| None).map_err(Broken::Closed);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Broken::Closed(flushed.err().unwrap_or(error))),
            }
        }
    }

    fn parse(&mut self) -> Result<Option<Heard>, Broken> {
        let max_body = if self.role == Role::Master { self.protocol.max_request } else { self.protocol.max_reply };
        let Some(seals) = &mut self.seals else {
            let Some(theirs) = Greeting::parse(&self.input, self.protocol.magic)? else { return Ok(None) };
            self.input.drain(..GREETING_LEN);
            self.make_seals(theirs);
            return Ok(Some(Heard::Greeting(theirs)));
        };
        let Some(frame) = Frame::parse(&self.input, max_body)? else { return Ok(None) };
        let (second_key, len) = (self.second_key.take(), frame.encoded_len());
        let Some(body) = seals.incoming.open(&frame) else {
            let theirs = seals.theirs;
            self.key = Some(second_key.ok_or(Broken::WrongKey)?);
            self.make_seals(theirs);
            return self.parse();
        };
        self.input.drain(..len);
        Ok(Some(Heard::Body(body)))
    }

    fn make_seals(&mut self, theirs: Greeting) {
        let (key, their_role) =
            (self.key.as_deref(), if self.role == Role::Master { Role::Joiner } else { Role::Master });
        let outgoing = Seal::new(key, &self.ours, &theirs, self.role);
        self.seals = Some(Seals { theirs, outgoing, incoming: Seal::new(key, &theirs, &self.ours, their_role) });
    }
}

/// Begins a connection. `None` if the kernel drew the listener's port as the source, so that the socket met itself.
pub(crate) fn connect(to: SocketAddr) -> io::Result<Option<TcpStream>> {
    let socket = TcpStream::connect(to)?;
    if socket.local_addr()? != to {
        return Ok(Some(socket));
    }
    // A reset frees the port at once, for the listener that is yet to start.
    setsockopt(&socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 })?;
    Ok(None)
}

/// The stranger to close for room: the oldest of the host that has most, so that one host's flood does not push out
/// another's caller. A later connection has a greater key.
pub fn stranger_to_evict<K: Ord + Copy>(strangers: impl Iterator<Item = (K, IpAddr)> + Clone) -> Option<K> {
    let mut by_host = HashMap::<IpAddr, usize>::new();
    strangers.clone().for_each(|(_, host)| *by_host.entry(host).or_default() += 1);
    strangers.max_by_key(|&(key, host)| (by_host[&host], Reverse(key))).map(|(key, _)| key)
}

/// Sleeps until a socket is ready, a signal comes or `until` passes.
pub(super) fn wait(poll: &mut Poll, events: &mut Events, until: Instant) -> Result<(), RendezvousError> {
    match poll.poll(events, Some(until.saturating_duration_since(Instant::now()))) {
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(RendezvousError::system("epoll_wait")(error)),
        _ => Ok(()),
    }
}
