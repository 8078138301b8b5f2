//! Lines of JSON between rank 0 and each other rank, at the port that the rendezvous has just left.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid::{Group, Rank};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::super::finding::Status;
use super::super::report::HostReport;
use super::probe::Task;

/// A host's report is a few KiB.
const MAX_LINE: usize = 64 << 10;
/// Callers that have not said who they are; the oldest makes room.
const MAX_STRANGERS: usize = 256;
/// A call that takes longer is made again from another source port, and so on another path.
const CALL_LIMIT: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(20);
/// Every line fits the socket's buffer, so a write waits only if the peer has long stopped reading.
const WRITE_LIMIT: Duration = Duration::from_secs(5);
/// Fits the smallest MTU that braid takes. A hop that drops larger packets in silence is a fault to report, and
/// would otherwise swallow the report.
const SEGMENT: u32 = 1024;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub rank: usize,
    /// The rank's endpoint. It has a random id that only those whom the rendezvous admitted were told.
    pub address: String,
    pub host: HostReport,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Welcome,
    Perform(Task),
    Leave(Status),
}

pub struct Line {
    stream: TcpStream,
    unread: Vec<u8>,
}

impl Line {
    fn new(stream: TcpStream) -> io::Result<Line> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(WRITE_LIMIT))?;
        Ok(Line { stream, unread: Vec::new() })
    }

    /// Calls until rank 0 answers as the doctor: at first the rendezvous may still be there.
    pub fn call(master: SocketAddr, advertised: Option<IpAddr>, hello: &Hello, limit: Duration) -> Result<Line> {
        let deadline = Instant::now() + limit;
        let attempt = |address: SocketAddr| {
            let mut line = Line::new(TcpStream::connect_timeout(&address, CALL_LIMIT)?)?;
            line.send(hello)?;
            match line.receive(deadline.saturating_duration_since(Instant::now()))? {
                Order::Welcome => Ok(line),
                _ => Err(io::Error::from(ErrorKind::InvalidData)),
            }
        };
        let shares_nat = advertised == Some(master.ip()) && UdpSocket::bind((master.ip(), 0)).is_err();
        let mut ways = ways_to(master, shares_nat);
        loop {
            match attempt(ways[0]) {
                Err(_) if Instant::now() + RETRY < deadline => sleep(RETRY),
                line => {
                    return line.with_context(|| {
                        format!("rank 0 at {master} is not taking reports; run `doctor` on every rank")
                    });
                }
            }
            ways.reverse();
        }
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    /// With a `limit` of zero it takes only what has arrived.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> io::Result<T> {
        let deadline = Instant::now() + limit;
        let mut buffer = [0; 4096];
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(serde_json::from_slice(self.unread.drain(..=end).as_slice())?);
            }
            if self.unread.len() > MAX_LINE {
                return Err(ErrorKind::InvalidData.into());
            }
            let left = Some(deadline.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero());
            self.stream.set_nonblocking(left.is_none())?;
            self.stream.set_read_timeout(left)?;
            let read = self.stream.read(&mut buffer);
            self.stream.set_nonblocking(false)?;
            match read {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
                Ok(len) => self.unread.extend(&buffer[..len]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(ErrorKind::TimedOut.into()),
                Err(error) => return Err(error),
            }
        }
    }
}

/// The addresses to call in turn, as at the rendezvous: a NAT that this rank shares with rank 0 may not take calls from
/// inside.
fn ways_to(master: SocketAddr, shares_nat: bool) -> [SocketAddr; 2] {
    let loopback: IpAddr = if master.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let loopback = SocketAddr::new(loopback, master.port());
    if master.ip().is_unspecified() {
        [loopback; 2]
    } else if shares_nat {
        [master, loopback]
    } else {
        [master; 2]
    }
}

/// Where the rendezvous listened. Behind NAT the master's address is not this host's, and that was every interface.
fn listen(master: SocketAddr) -> io::Result<TcpListener> {
    match listen_at(master) {
        Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {
            let any: IpAddr =
                if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            listen_at(SocketAddr::new(any, master.port()))
        }
        listener => listener,
    }
}

/// The segment size is set first, since the handshake passes it on to both ends of each connection.
fn listen_at(master: SocketAddr) -> io::Result<TcpListener> {
    let family = if master.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let listener = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    setsockopt(&listener, sockopt::TcpMaxSeg, &SEGMENT)?;
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(master))?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}

/// Waits at most `limit` for the other ranks. Rank 0's own place, and those of ranks that did not call, are `None`.
pub fn answer(group: &Group, master: SocketAddr, limit: Duration) -> Result<Vec<Option<(Line, HostReport)>>> {
    let listener = listen(master).with_context(|| format!("cannot listen on {master} for the ranks' reports"))?;
    let mut ranks: Vec<_> = (0..group.world()).map(|_| None).collect();
    let mut strangers: Vec<Line> = Vec::new();
    let deadline = Instant::now() + limit;
    while ranks[1..].iter().any(Option::is_none) && Instant::now() < deadline {
        sleep(RETRY);
        let callers = listener.incoming().take(MAX_STRANGERS).map_while(Result::ok);
        strangers.extend(callers.filter_map(|stream| Line::new(stream).ok()));
        for mut line in strangers.split_off(0).into_iter().rev().take(MAX_STRANGERS).rev() {
            match line.receive(Duration::ZERO) {
                Ok(Hello { rank: rank @ 1.., address, host })
                    if group.address(Rank(rank)).is_some_and(|known| known.to_string() == address) =>
                {
                    ranks[rank] = line.send(&Order::Welcome).ok().map(|()| (line, host));
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => strangers.push(line),
                _ => {}
            }
        }
    }
    Ok(ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connected() -> (TcpStream, Line) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), Line::new(listener.accept().unwrap().0).unwrap())
    }

    #[test]
    fn rank_0_behind_nat_listens_though_the_masters_address_is_not_its_own() {
        let listener = listen("192.0.2.1:0".parse().unwrap()).unwrap();
        assert!(listener.local_addr().unwrap().ip().is_unspecified());
    }

    #[test]
    fn only_a_rank_behind_the_masters_nat_also_calls_loopback() {
        let [master, loopback, any] = ["192.0.2.1:7", "127.0.0.1:7", "0.0.0.0:7"].map(|text| text.parse().unwrap());
        assert_eq!(ways_to(master, true), [master, loopback]);
        assert_eq!(ways_to(master, false), [master; 2]);
        assert_eq!(ways_to(any, false), [loopback; 2]);
    }

    #[test]
    fn a_silent_or_endless_line_is_an_error() {
        let (mut far, mut line) = connected();
        let mut failure = |limit| line.receive::<Hello>(limit).err().map(|error| error.kind());
        assert_eq!(failure(Duration::ZERO), Some(ErrorKind::TimedOut));
        assert_eq!(failure(RETRY), Some(ErrorKind::TimedOut));
        std::thread::spawn(move || far.write_all(&vec![b'['; 2 * MAX_LINE]));
        assert_eq!(failure(Duration::from_secs(60)), Some(ErrorKind::InvalidData));
    }

    #[test]
    fn a_damaged_line_does_not_spoil_the_next() {
        let (mut far, mut line) = connected();
        let hello = Hello { rank: 3, address: "a".into(), host: HostReport::default() };
        let (good, mut random) = (serde_json::to_vec(&hello).unwrap(), fastrand::Rng::with_seed(4));
        for _ in 0..300 {
            let mut bad = good.clone();
            bad[random.usize(..good.len())] = random.u8(b'\n' + 1..);
            far.write_all(&[&bad[..], b"\n", &good, b"\n"].concat()).unwrap();
            let _ = line.receive::<Hello>(Duration::from_secs(60));
            assert_eq!(line.receive::<Hello>(Duration::from_secs(60)).unwrap().rank, 3);
        }
    }
}
