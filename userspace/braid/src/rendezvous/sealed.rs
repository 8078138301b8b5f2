//! The rendezvous's sealed connections, for braid's other crates: one at a time, with no event loop.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use super::message::Protocol;
use super::seal::Role;
pub use super::stream::stranger_to_evict;
use super::stream::{Broken, Heard, Stream};
pub use crate::config::{Keyring, random_key};

/// JSON messages that only holders of a key can read or write. The caller speaks first.
///
/// The keys differ if an error is `PermissionDenied`, and the protocols if it is `InvalidData`.
pub struct Socket {
    stream: Stream,
    version: u8,
    is_keyed: bool,
}

impl Socket {
    /// The caller's end. Waits at most `limit` for the listener's greeting.
    pub fn calling(
        socket: TcpStream,
        protocol: &'static Protocol,
        key: Option<&str>,
        limit: Duration,
    ) -> io::Result<Self> {
        // With nothing listening, the kernel may draw that port as the source, and the socket meets itself.
        if socket.local_addr()? == socket.peer_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let mut socket = Self::new(socket, protocol, Role::Joiner, key)?;
        socket.hear(Instant::now() + limit).map(|_| socket)
    }

    /// The listener's end, for a caller that proves either key.
    pub fn accepted(
        socket: TcpStream,
        protocol: &'static Protocol,
        key: Option<&str>,
        second_key: Option<&str>,
    ) -> io::Result<Self> {
        let mut socket = Self::new(socket, protocol, Role::Master, key)?;
        socket.stream.second_key = second_key.map(String::from);
        Ok(socket)
    }

    fn new(socket: TcpStream, protocol: &'static Protocol, role: Role, key: Option<&str>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let stream = Stream::unregistered(mio::net::TcpStream::from_std(socket), protocol, role, key)?;
        Ok(Self { stream, version: protocol.version, is_keyed: key.is_some() })
    }

    /// Never waits. What the kernel does not take at once goes, or fails, at the next [`receive`](Self::receive).
    pub fn send(&mut self, message: &impl Serialize) {
        self.stream.send(message);
    }

    /// With a `limit` of zero it takes only what has arrived.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> io::Result<T> {
        let deadline = Instant::now() + limit;
        loop {
            if let Heard::Body(body) = self.hear(deadline)? {
                return serde_json::from_slice(&body).map_err(|_| foreign());
            }
        }
    }

    fn hear(&mut self, deadline: Instant) -> io::Result<Heard> {
        let refusal = |text| io::Error::new(ErrorKind::PermissionDenied, text);
        loop {
            return match self.stream.hear() {
                Ok(Some(Heard::Greeting(theirs))) if theirs.version != self.version => Err(foreign()),
                Ok(Some(Heard::Greeting(theirs))) if theirs.keyed != self.is_keyed => {
                    Err(refusal(if theirs.keyed { "requires a key" } else { "has no key" }))
                }
                Ok(Some(heard)) => Ok(heard),
                Ok(None) => {
                    self.wait(deadline)?;
                    continue;
                }
                Err(Broken::Closed(cause)) => Err(cause),
                Err(Broken::Malformed) => Err(foreign()),
                Err(Broken::WrongKey) => {
                    self.stream.refuse();
                    Err(refusal("has a different key"))
                }
            };
        }
    }

    fn wait(&self, deadline: Instant) -> io::Result<()> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        let wanted = if self.stream.is_flushed() { PollFlags::POLLIN } else { PollFlags::POLLIN | PollFlags::POLLOUT };
        // `poll` counts whole milliseconds.
        let timeout = PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.stream.socket.as_fd(), wanted)], timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }
}

fn foreign() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it speaks another protocol, or another release's")
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Ipv4Addr, TcpListener};
    use std::thread;

    use super::*;

    const PROTOCOL: Protocol = Protocol { magic: *b"braid-te", version: 1, max_request: 1 << 20, max_reply: 1 << 20 };
    const PATIENCE: Duration = Duration::from_secs(60);

    fn connected() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    /// What the listener hears of a caller with `key`, and the caller of the listener.
    fn exchange(key: Option<&'static str>) -> [Result<String, ErrorKind>; 2] {
        let (near, far) = connected();
        let listener = thread::spawn(move || {
            let mut socket = Socket::accepted(far, &PROTOCOL, Some("first"), Some("second"))?;
            socket.receive(PATIENCE).inspect(|_| socket.send(&"answer"))
        });
        let caller = Socket::calling(near, &PROTOCOL, key, PATIENCE).and_then(|mut socket| {
            socket.send(&"question");
            socket.receive(PATIENCE)
        });
        [listener.join().unwrap(), caller].map(|heard| heard.map_err(|error| error.kind()))
    }

    #[test]
    fn only_a_caller_with_one_of_the_keys_is_heard_or_answered() {
        for key in ["first", "second"] {
            assert_eq!(exchange(Some(key)), [Ok("question".into()), Ok("answer".into())]);
        }
        assert_eq!(exchange(Some("third")), [const { Err(ErrorKind::PermissionDenied) }; 2]);
        let [heard, answer] = exchange(None);
        assert!(heard.is_err() && answer == Err(ErrorKind::PermissionDenied));
    }

    #[test]
    fn a_silent_or_endless_caller_is_an_error() {
        let (mut near, far) = connected();
        let mut socket = Socket::accepted(far, &PROTOCOL, None, None).unwrap();
        let mut failure = |limit| socket.receive::<String>(limit).unwrap_err().kind();
        assert_eq!([Duration::ZERO, Duration::from_millis(20)].map(&mut failure), [ErrorKind::TimedOut; 2]);
        near.write_all(&[&b"braid-te\x01\x00"[..], &[7; 16], &u32::MAX.to_le_bytes()].concat()).unwrap();
        assert_eq!(failure(PATIENCE), ErrorKind::InvalidData);
    }
}
