//! Sealed messages between rank 0 and each other rank, at the port that the rendezvous has just left.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use braid::sealed::Protocol;
pub use braid::sealed::Socket as Line;
use braid::{Group, Rank};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt};
use serde::{Deserialize, Serialize};

use super::super::finding::Status;
use super::super::report::HostReport;
use super::probe::Task;

/// A host's report is a few KiB.
const PROTOCOL: Protocol = Protocol { magic: *b"braid-dr", version: 1, max_request: 64 << 10, max_reply: 64 << 10 };
/// Callers that have not said who they are; the oldest makes room.
const MAX_STRANGERS: usize = 256;
/// A call that takes longer is made again from another source port, and so on another path.
const CALL_LIMIT: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(20);
/// Fits the smallest MTU that braid takes. A hop that drops larger packets in silence is a fault to report, and
/// would otherwise swallow the report.
const SEGMENT: u32 = 1024;

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    host: HostReport,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Welcome,
    Perform(Task),
    Leave(Status),
}

/// Rank 0's address is a secret that only those whom the rendezvous admitted were told, so it serves as the key.
fn key(group: &Group) -> String {
    group.address(Rank(0)).expect("every group has a rank 0").to_string()
}

/// Calls until this job's rank 0 answers as the doctor: at first the rendezvous may still be there.
pub fn call(group: &Group, master: SocketAddr, host: HostReport, limit: Duration) -> Result<Line> {
    let (deadline, key, hello) = (Instant::now() + limit, key(group), Hello { rank: group.rank().0, host });
    let left = || deadline.saturating_duration_since(Instant::now());
    let attempt = |address: SocketAddr| {
        let mut line = Line::calling(TcpStream::connect_timeout(&address, CALL_LIMIT)?, &PROTOCOL, Some(&key), left())?;
        line.send(&hello);
        match line.receive(left())? {
            Order::Welcome => Ok(line),
            _ => Err(io::Error::from(ErrorKind::InvalidData)),
        }
    };
    let advertised = group.endpoint().config().advertise.map(|address| address.ip());
    let shares_nat = advertised == Some(master.ip()) && UdpSocket::bind((master.ip(), 0)).is_err();
    let mut ways = ways_to(master, shares_nat);
    loop {
        match attempt(ways[0]) {
            Err(_) if left() > RETRY => sleep(RETRY),
            line => {
                return line
                    .with_context(|| format!("rank 0 at {master} is not taking reports; run `doctor` on every rank"));
            }
        }
        ways.reverse();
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
    let (deadline, key) = (Instant::now() + limit, key(group));
    while ranks[1..].iter().any(Option::is_none) && Instant::now() < deadline {
        sleep(RETRY);
        let callers = listener.incoming().take(MAX_STRANGERS).map_while(Result::ok);
        strangers.extend(callers.filter_map(|stream| Line::accepted(stream, &PROTOCOL, Some(&key), None).ok()));
        for mut line in strangers.split_off(0).into_iter().rev().take(MAX_STRANGERS).rev() {
            match line.receive(Duration::ZERO) {
                Ok(Hello { rank: rank @ 1.., host }) if rank < ranks.len() => {
                    line.send(&Order::Welcome);
                    ranks[rank] = Some((line, host));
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
    use std::io::Read;
    use std::sync::Arc;
    use std::thread;

    use braid::{Config, Endpoint, LinkChoice};

    use super::*;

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

    fn pair() -> [Group; 2] {
        let mut config = Config::default();
        (config.ifname, config.link, config.paths) = (Some("lo".into()), LinkChoice::Udp, 1);
        let endpoints = [(); 2].map(|()| Arc::new(Endpoint::listen(&config).unwrap()));
        let members = [0, 1].map(|rank| (Rank(rank), endpoints[rank].address()));
        endpoints.map(|endpoint| Group::over(endpoint, &members).unwrap())
    }

    #[test]
    fn a_rank_tells_nothing_to_another_jobs_rank_0_and_takes_no_seat_there() {
        let (ours, theirs, limit) = (pair(), pair(), Duration::from_secs(60));
        let master = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        thread::scope(|scope| {
            let seats = scope.spawn(|| answer(&ours[0], master, limit).unwrap());
            assert!(call(&theirs[1], master, HostReport::default(), CALL_LIMIT).is_err());
            call(&ours[1], master, HostReport::default(), limit).unwrap();
            assert!(seats.join().unwrap()[1].is_some());
        });

        let impostor = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        assert!(call(&ours[1], impostor.local_addr().unwrap(), HostReport::default(), RETRY).is_err());
        let mut heard = Vec::new();
        impostor.accept().unwrap().0.read_to_end(&mut heard).unwrap();
        assert_eq!(heard.len(), 26, "a greeting, and nothing more");
    }
}
