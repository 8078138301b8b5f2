//! Connections between rank 0 and each other rank, at the port that the rendezvous has just left.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use braid::{Group, Rank};
use braid_control::{Connection, Error, Protocol, Server};
use braid_rendezvous::{addresses_of_master, any_interface};
use serde::{Deserialize, Serialize};

use super::probe::Task;
use crate::finding::Status;
use crate::report::HostReport;

/// A host's report is a few KiB.
const PROTOCOL: Protocol = Protocol { magic: *b"braid-dr", version: 2, max_request: 64 << 10, max_reply: 64 << 10 };
/// A handshake that takes longer is begun again from another source port, and so on another path.
const CALL_LIMIT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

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
fn keys(group: &Group) -> [String; 1] {
    [group.address(Rank(0)).expect("every group has a rank 0").to_string()]
}

/// Calls until this job's rank 0 answers as the doctor: at first the rendezvous may still be there.
pub fn call(group: &Group, master: SocketAddr, host: HostReport, limit: Duration) -> Result<Connection> {
    let (deadline, hello) = (Instant::now() + limit, Hello { rank: group.rank().0, host });
    let left = || deadline.saturating_duration_since(Instant::now());
    let attempt = |address| {
        let mut connection = Connection::connect(address, &PROTOCOL, &keys(group))?;
        connection.send(&hello);
        let order = match connection.receive(CALL_LIMIT.min(left())) {
            // Rank 0 may have the report, and would then keep this connection.
            Err(Error::Closed(cause)) if cause.kind() == ErrorKind::TimedOut && connection.is_ready() => {
                connection.receive(left())
            }
            order => order,
        };
        if let Order::Welcome = order? { Ok(connection) } else { Err(Error::Foreign) }
    };
    let mut addresses = addresses_of_master(master, group.endpoint().config().advertise.map(|address| address.ip()));
    loop {
        match attempt(addresses[0]) {
            Ok(connection) => return Ok(connection),
            Err(_) if left() > RETRY => sleep(RETRY),
            Err(error) => bail!("rank 0 at {master} is not taking reports: it {error}; run `doctor` on every rank"),
        }
        addresses.reverse();
    }
}

/// Where the rendezvous listened. Behind NAT the master's address is not this host's, and that was every interface.
fn listen(group: &Group, master: SocketAddr) -> std::io::Result<Server> {
    let bind = |address| Server::bind(address, &PROTOCOL, &keys(group));
    bind(master).or_else(|error| {
        if error.kind() == ErrorKind::AddrNotAvailable { bind(any_interface(master)) } else { Err(error) }
    })
}

/// Waits at most `limit` for the other ranks. Rank 0's own place, and those of ranks that did not call, are `None`.
pub fn answer(group: &Group, master: SocketAddr, limit: Duration) -> Result<Vec<Option<(Connection, HostReport)>>> {
    let mut server =
        listen(group, master).with_context(|| format!("cannot listen on {master} for the ranks' reports"))?;
    let mut ranks: Vec<_> = (0..group.world()).map(|_| None).collect();
    let deadline = Instant::now() + limit;
    while ranks[1..].iter().any(Option::is_none) && Instant::now() < deadline {
        server.wait(RETRY)?;
        while let Some((client, hello)) = server.receive() {
            if let (Some(mut connection), Ok(Hello { rank: rank @ 1.., host })) = (server.remove(client.id), hello)
                && rank < ranks.len()
            {
                connection.send(&Order::Welcome);
                ranks[rank] = Some((connection, host));
            }
        }
    }
    Ok(ranks)
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};
    use std::sync::Arc;
    use std::thread;

    use braid::{Config, Endpoint, LinkChoice};

    use super::*;

    fn pair() -> [Group; 2] {
        let mut config = Config::default();
        (config.ifname, config.link, config.paths) = (Some("lo".into()), LinkChoice::Udp, 1);
        let endpoints = [(); 2].map(|()| Arc::new(Endpoint::listen(&config).unwrap()));
        let members = [0, 1].map(|rank| (Rank(rank), endpoints[rank].address()));
        endpoints.map(|endpoint| Group::over(endpoint, &members).unwrap())
    }

    #[test]
    fn rank_0_behind_nat_listens_though_the_masters_address_is_not_its_own() {
        let server = listen(&pair()[0], "192.0.2.1:0".parse().unwrap()).unwrap();
        assert!(server.address().unwrap().ip().is_unspecified());
    }

    #[test]
    fn another_jobs_rank_gets_no_place() {
        let (ours, theirs, limit) = (pair(), pair(), Duration::from_secs(60));
        let master = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        thread::scope(|scope| {
            let places = scope.spawn(|| answer(&ours[0], master, limit).unwrap());
            assert!(call(&theirs[1], master, HostReport::default(), CALL_LIMIT).is_err());
            call(&ours[1], master, HostReport::default(), limit).unwrap();
            assert!(places.join().unwrap()[1].is_some());
        });
    }
}
