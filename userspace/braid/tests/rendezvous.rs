//! Groups forming, and failing to, among threads on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use braid::{Config, Error, Group, Membership, Rank, Region, RendezvousError};
use braid_control::{Connection, Protocol};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, socket};

type Joining = JoinHandle<braid::Result<Group>>;

fn listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn free_master() -> SocketAddr {
    listener().1
}

fn config(key: Option<&str>, seconds: u64) -> Config {
    let mut config = Config::default();
    (config.link, config.paths) = ("udp".parse().unwrap(), 2);
    (config.key, config.join_timeout) = (key.map(str::to_owned), Duration::from_secs(seconds));
    config.open = key.is_none();
    config
}

fn start_with(rank: usize, world: usize, master: SocketAddr, config: Config) -> Joining {
    thread::spawn(move || Group::join(&Membership::new(Rank(rank), world, master), &config))
}

fn start(rank: usize, world: usize, master: SocketAddr) -> Joining {
    start_with(rank, world, master, config(None, 20))
}

fn failure(rank: Joining) -> RendezvousError {
    match rank.join().unwrap() {
        Err(Error::Rendezvous(error)) => error,
        other => panic!("expected the rendezvous to fail, but got {other:?}"),
    }
}

/// Checks that every rank joined, and can reach the next under its right number.
fn assert_joined(ranks: impl IntoIterator<Item = Joining>) {
    let mut groups: Vec<_> = ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()).collect();
    groups.sort_by_key(Group::rank);
    for (from, to) in groups.iter().zip(&groups[1..]) {
        assert_eq!(from.world(), groups.len());
        let receive = to.connection(from.rank()).unwrap().channel(0).recv(0, Region::zeroed(2).unwrap());
        from.connection(to.rank()).unwrap().channel(0).send(0, Region::copy_of(b"hi").unwrap()).wait().unwrap();
        assert_eq!(&receive.wait().unwrap().region[..], b"hi");
    }
}

/// Connects to a master that this test has started.
fn call(master: SocketAddr) -> TcpStream {
    for _ in 0..2000 {
        match TcpStream::connect(master) {
            Ok(stream) => return stream,
            Err(_) => thread::sleep(Duration::from_millis(5)),
        }
    }
    panic!("rank 0 never listened");
}

fn greeting(version: u8, keyed: bool) -> Vec<u8> {
    [&b"braid-rv"[..], &[version, keyed.into()], &[7; 16]].concat()
}

const NEWER: Protocol = Protocol { magic: *b"braid-rv", version: 200, max_request: 64, max_reply: 64 };

/// Plays a rank of a future release up to the end of its handshake, and gives the master's version.
fn speak_version_200(master: SocketAddr, key: Option<&str>) -> u8 {
    drop(call(master));
    let mut newer = Connection::connect(master, &NEWER, key.map(String::from).as_slice()).unwrap();
    match newer.receive::<()>(Duration::from_secs(60)) {
        Err(braid_control::Error::Version { theirs, .. }) => theirs,
        other => panic!("{other:?}"),
    }
}

#[test]
fn ranks_start_in_any_order_and_the_port_is_free_again_at_once() {
    let master = free_master();
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        assert_joined(order.map(|rank| {
            thread::sleep(Duration::from_millis(50));
            start(rank, 3, master)
        }));
    }
}

#[test]
fn a_group_has_no_connection_to_itself_or_past_its_world() {
    let group = start(0, 1, free_master()).join().unwrap().unwrap();
    for rank in [Rank(0), Rank(1)] {
        assert!(matches!(group.connection(rank), Err(Error::Rendezvous(RendezvousError::NotAPeer { .. }))));
    }
}

#[test]
fn every_rank_names_the_missing_ones_when_the_first_gives_up() {
    for (masters_timeout, joiners_timeout) in [(2, 60), (60, 2)] {
        let master = free_master();
        let ranks =
            [(0, masters_timeout), (2, joiners_timeout)].map(|(r, s)| start_with(r, 4, master, config(None, s)));
        for error in ranks.map(failure) {
            assert!(error.to_string().starts_with("ranks 1, 3 did not join"), "{error}");
        }
    }
}

#[test]
fn two_ranks_with_one_number_fail_everyone_with_both_addresses() {
    for (ranks, twice) in [([0, 1, 1], 1), ([0, 0, 1], 0)] {
        let master = free_master();
        let first = start(0, 3, master);
        drop(call(master));
        for error in [first, start(ranks[1], 3, master), start(ranks[2], 3, master)].map(failure) {
            let RendezvousError::DuplicateRank { rank, first, second } = error else { panic!("{error}") };
            assert!(rank == Rank(twice) && first != second);
        }
    }
}

#[test]
fn different_worlds_fail_everyone_with_both_sizes() {
    let master = free_master();
    for error in [start(0, 2, master), start(2, 3, master)].map(failure) {
        assert!(
            matches!(error, RendezvousError::WorldMismatch { rank: Rank(2), theirs: 3, masters: 2, .. }),
            "{error}"
        );
    }
}

#[test]
fn a_rank_of_another_version_fails_everyone_with_both_versions() {
    let master = free_master();
    let ranks = [0, 1].map(|rank| start_with(rank, 3, master, config(Some("key"), 20)));
    let ours = speak_version_200(master, Some("key"));
    for error in ranks.map(failure) {
        assert!(matches!(error, RendezvousError::VersionMismatch { theirs: 200, masters, .. } if masters == ours));
    }
}

#[test]
fn a_master_of_another_version_is_reported_with_both_versions() {
    let (listener, master) = listener();
    let rank = start(1, 2, master);
    let mut stream = listener.accept().unwrap().0;
    let mut theirs = [0; 26];
    stream.write_all(&greeting(200, false)).and_then(|()| stream.read_exact(&mut theirs)).unwrap();
    let ours = theirs[8];
    assert!(matches!(failure(rank), RendezvousError::VersionMismatch { theirs, masters: 200, .. } if theirs == ours));
}

#[test]
fn a_process_without_the_key_can_neither_join_nor_abort_the_job() {
    let master = free_master();
    let keyed = |rank, world, key| start_with(rank, world, master, config(key, 20));
    let members = [keyed(0, 3, Some("key")), keyed(1, 3, Some("key"))];
    // A free seat, a taken seat and another world.
    for (rank, world) in [(2, 3), (1, 3), (1, 9)] {
        assert!(matches!(failure(keyed(rank, world, Some("guess"))), RendezvousError::WrongKey { .. }));
        assert!(matches!(failure(keyed(rank, world, None)), RendezvousError::MissingKey { .. }));
    }
    speak_version_200(master, Some("guess"));
    assert_joined(members.into_iter().chain([keyed(2, 3, Some("key"))]));
}

#[test]
fn a_rank_of_another_job_is_told_both_names_and_changes_nothing() {
    let master = free_master();
    let of = |job: Option<&str>, rank, world| {
        let mut config = config(Some("key"), 20);
        config.job = job.map(String::from);
        start_with(rank, world, master, config)
    };
    let members = [of(Some("B"), 0, 3), of(Some("B"), 1, 3)];
    for (job, words) in [(Some("A"), "job \"A\""), (None, "a job with no name")] {
        // A free seat, a taken seat and another world.
        for (rank, world) in [(2, 3), (1, 3), (1, 9)] {
            let error = failure(of(job, rank, world)).to_string();
            assert!(error.contains(&format!("is of job \"B\", and this rank is of {words};")), "{error}");
        }
    }
    assert!(matches!(failure(of(Some("A"), 0, 3)), RendezvousError::PortInUse { .. }));
    assert_joined(members.into_iter().chain([of(Some("B"), 2, 3)]));
}

#[test]
fn ranks_that_spell_their_master_differently_are_one_job() {
    let master = free_master();
    assert_joined([(0, "node1:7"), (1, "node1.example:7")].map(|(rank, spelling)| {
        let vars = [("BRAID_MASTER", spelling), ("BRAID_KEY", "key"), ("BRAID_LINK", "udp")];
        let lookup = |name: &str| vars.iter().find(|var| var.0 == name).map(|var| var.1.into());
        start_with(rank, 2, master, Config::from_vars(lookup).unwrap())
    }));
}

#[test]
fn a_keyed_rank_refuses_an_open_master_which_reports_the_attempt() {
    let master = free_master();
    let open = start_with(0, 2, master, config(None, 2));
    assert!(matches!(
        failure(start_with(1, 2, master, config(Some("key"), 20))),
        RendezvousError::UnkeyedMaster { .. }
    ));
    assert!(failure(open).to_string().contains("BRAID_KEY"));
}

#[test]
fn junk_silent_and_oversized_connections_change_nothing() {
    let master = free_master();
    let first = start(0, 2, master);
    let mut silent: Vec<_> = (0..200).map(|_| call(master)).collect();
    let oversized = [greeting(1, false), vec![0xff; 4096]].concat();
    let unsealed = [greeting(200, false), vec![0; 96]].concat();
    for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &oversized, &unsealed] {
        let mut stream = call(master);
        stream.write_all(junk).unwrap();
        silent.insert(0, stream);
    }
    // The master hangs up on the three at once, and on the oldest silent one to bound its memory.
    for stream in &mut silent[..4] {
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    assert_joined([first, start(1, 2, master)]);
}

#[test]
fn a_rank_whose_connections_go_dead_retries_from_new_ports_and_is_no_duplicate() {
    let (master, (relay, relayed)) = (free_master(), listener());
    let ranks = [start(0, 3, master), start(1, 3, relayed)];
    let pipe = |from: &TcpStream, to: &TcpStream, limit: u64| {
        let (from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            if std::io::copy(&mut from.take(limit), &mut to).is_ok_and(|copied| copied < limit) {
                let _ = to.shutdown(Shutdown::Write);
            }
        });
    };
    // Dead from the start; dead after the master's handshake, so that it seats the rank unheard; and healthy.
    let _connections = [(0, 0), (1024, 26 + 48), (u64::MAX, u64::MAX)].map(|(to_master, to_rank)| {
        let (rank_side, master_side) = (relay.accept().unwrap().0, call(master));
        pipe(&rank_side, &master_side, to_master);
        pipe(&master_side, &rank_side, to_rank);
        (rank_side, master_side)
    });
    assert_joined(ranks.into_iter().chain([start(2, 3, master)]));
}

/// Forms a group of two through a relay, and tells whether either endpoint's id can be read in what passed.
fn ids_show_on_the_wire(key: Option<&str>) -> bool {
    let (master, (relay, relayed)) = (free_master(), listener());
    let ranks = [(0, master), (1, relayed)].map(|(rank, at)| start_with(rank, 2, at, config(key, 20)));
    let heard = Arc::new(Mutex::new(Vec::new()));
    let pipe = |from: &TcpStream, to: &TcpStream| {
        let (mut from, mut to, heard) = (from.try_clone().unwrap(), to.try_clone().unwrap(), heard.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                heard.lock().unwrap().extend(&buffer[..len]);
                let _ = to.write_all(&buffer[..len]);
            }
        });
    };
    drop(call(master));
    relay.set_nonblocking(true).unwrap();
    while !ranks[1].is_finished() {
        match relay.accept().and_then(|(rank_side, _)| Ok((rank_side, TcpStream::connect(master)?))) {
            Ok((rank_side, master_side)) => {
                pipe(&rank_side, &master_side);
                pipe(&master_side, &rank_side);
            }
            Err(_) => thread::sleep(Duration::from_millis(1)),
        }
    }
    let addresses = ranks.map(|rank| rank.join().unwrap().unwrap().endpoint().address().to_string());
    let heard = String::from_utf8_lossy(&heard.lock().unwrap()).into_owned();
    assert!(heard.contains("braid-rv"));
    addresses.iter().any(|address| heard.contains(address.split('/').nth(3).unwrap()))
}

#[test]
fn the_traffic_shows_no_endpoints_id() {
    assert!(!ids_show_on_the_wire(None) && !ids_show_on_the_wire(Some("key")));
}

#[test]
fn one_hosts_flood_does_not_push_out_another_hosts_slow_caller() {
    let master = free_master();
    let first = start(0, 2, master);
    drop(call(master));
    let mut slow =
        TcpStream::from(socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap());
    bind(slow.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 2, 0)).unwrap();
    connect(slow.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, master.port())).unwrap();
    // Each greeting shows that the master has taken that connection.
    let greeted = |_| Some(call(master)).filter(|stream| (&mut &*stream).read_exact(&mut [0; 26]).is_ok());
    let _flood: Vec<_> = (0..150).map(greeted).collect();
    // Only a connection that is still there gets the refusal of its handshake.
    slow.write_all(&[greeting(braid_proto::wire::VERSION, false), vec![0; 96]].concat()).unwrap();
    assert_eq!(slow.read_to_end(&mut Vec::new()).unwrap(), 26 + 48);
    assert_joined([first, start(1, 2, master)]);
}

#[test]
fn a_port_in_use_is_reported() {
    let (_holder, master) = listener();
    assert!(matches!(failure(start(0, 2, master)), RendezvousError::PortInUse { .. }));
}

#[test]
fn an_absent_or_silent_master_is_reported_with_the_cause() {
    let (_holder, silent) = listener();
    for (master, cause) in [(free_master(), "refused"), (silent, "no answer")] {
        let error = failure(start_with(1, 2, master, config(None, 1))).to_string();
        assert!(error.contains(&format!("cannot reach rank 0 at {master}")) && error.contains(cause), "{error}");
    }
}

#[test]
fn another_service_on_the_masters_port_is_reported() {
    let (listener, master) = listener();
    let rank = start(1, 2, master);
    let mut stream = listener.accept().unwrap().0;
    stream.write_all(b"220 some other server\r\n").unwrap();
    assert!(matches!(failure(rank), RendezvousError::NotBraid { .. }));
}

#[test]
fn ranks_that_know_the_master_only_as_this_host_settle_on_an_interface() {
    let master = SocketAddr::from((Ipv4Addr::UNSPECIFIED, free_master().port()));
    assert_joined([2, 0, 1].map(|rank| start(rank, 3, master)));
}
