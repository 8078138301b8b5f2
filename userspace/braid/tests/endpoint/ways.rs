//! The ways that bytes can take: shared memory, TCP, and under encryption.

use braid::{LinkChoice, LinkKind, PeerState};

use super::*;

pub const LEN: usize = (6 << 20) + 5;

pub fn endpoint_with(adjust: impl Fn(&mut Config)) -> Endpoint {
    let mut config = config();
    adjust(&mut config);
    Endpoint::listen(&config).unwrap()
}

/// Sends small and large messages both ways at once, and checks them.
pub fn trade(left: &Endpoint, right: &Endpoint) {
    let (out, back) = channels(left, right);
    for len in [0, 1, 65_536, LEN] {
        let sends = [out.send(0, pattern(len, 1)), back.send(0, pattern(len, 2))];
        let receives = [(&back, 1), (&out, 2)].map(|(at, seed)| (at.recv(0, Region::zeroed(len).unwrap()), seed));
        for (receive, seed) in receives {
            assert!(succeeds(receive) == *pattern(len, seed), "{len} bytes");
        }
        sends.into_iter().for_each(|send| drop(succeeds(send)));
    }
}

#[test]
fn endpoints_on_one_host_use_shared_memory_and_no_socket() {
    let (left, right) = (endpoint_with(|config| config.shm = None), endpoint_with(|config| config.shm = None));
    trade(&left, &right);
    for end in [&left, &right] {
        let (stats, peer) = (end.stats(), &end.peers()[0]);
        assert!(stats.shm_bytes_received > LEN as u64 && stats.shm_bytes_sent > LEN as u64, "{stats:?}");
        assert_eq!(
            (stats.kernel_bytes_sent, peer.link, peer.state, peer.bytes_lost),
            (0, LinkKind::Shm, PeerState::Open, 0)
        );
    }
}

#[test]
fn asking_for_udp_at_either_end_keeps_both_off_shared_memory() {
    let left = endpoint_with(|config| (config.shm, config.link) = (None, LinkChoice::Udp));
    let right = endpoint_with(|config| config.shm = None);
    trade(&left, &right);
    assert_eq!([&left, &right].map(|end| end.stats().shm_bytes_sent), [0, 0]);
    assert_eq!((left.stats().tcp_bytes_sent, left.peers()[0].link), (0, LinkKind::Udp));
}

#[test]
fn the_tcp_link_carries_everything_with_or_without_encryption_and_on_any_engine() {
    for (encrypt, engines) in [(false, 1), (true, 1), (false, 3)] {
        let with =
            |config: &mut Config| (config.link, config.encrypt, config.engines) = (LinkChoice::Tcp, encrypt, engines);
        let (left, right) = (endpoint_with(with), endpoint_with(with));
        trade(&left, &right);
        trade(&left, &right);
        for end in [&left, &right] {
            let (stats, peer) = (end.stats(), &end.peers()[0]);
            assert_eq!((stats.kernel_bytes_sent, stats.packets_corrupt, peer.link), (0, 0, LinkKind::Tcp));
            let in_chunks: u64 = peer.paths.iter().filter(|path| path.is_tcp).map(|path| path.bytes_sent).sum();
            assert!(stats.tcp_bytes_sent > 2 * LEN as u64 && in_chunks > LEN as u64 / 2, "{stats:?} {peer:?}");
        }
        let waiting = channels(&left, &right).0.recv(0, Region::default());
        right.abort("out of memory");
        assert!(fails(waiting).to_string().ends_with("gave up: out of memory"));
    }
}

#[test]
fn an_end_on_tcp_talks_to_one_on_udp() {
    let [left, right] = [LinkChoice::Tcp, LinkChoice::Udp].map(|link| endpoint_with(|config| config.link = link));
    trade(&left, &right);
    assert_eq!((left.stats().kernel_bytes_sent, right.stats().tcp_bytes_sent), (0, 0));
}

#[test]
fn a_caller_at_the_tcp_port_without_the_address_is_not_read() {
    use std::io::{Read, Write};
    let end = endpoint();
    let mut stranger = std::net::TcpStream::connect(("127.0.0.1", end.address().presence_port().unwrap())).unwrap();
    stranger.set_read_timeout(Some(PATIENCE)).unwrap();
    stranger.read_exact(&mut [0; 8]).unwrap();
    stranger.write_all(&[7; 16]).unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_peer_on_this_host_is_told_of_an_abort() {
    let (left, right) = (endpoint_with(|config| config.shm = None), endpoint_with(|config| config.shm = None));
    let waiting = channels(&left, &right).0.recv(0, Region::default());
    right.abort("out of memory");
    drop(right);
    assert!(fails(waiting).to_string().ends_with("gave up: out of memory"));
}

#[test]
fn a_panic_on_any_engine_fails_the_transfer() {
    let (left, right) = (endpoint_with(|config| config.engines = 3), endpoint());
    let (out, back) = channels(&left, &right);
    let receiving = out.recv_with(0, Region::zeroed(LEN).unwrap(), |_, _| panic!("a faulty kernel"));
    drop(back.send(0, pattern(LEN, 1)));
    assert!(fails(receiving).to_string().contains("stopped on a panic"));
    assert!(fails(out.send(0, Region::default())).to_string().contains("stopped on a panic"));
    right.abort("");
}

#[test]
fn encrypting_ends_talk_to_each_other_and_refuse_a_plain_one_at_once() {
    let keyed = |encrypt| endpoint_with(|config| (config.key, config.encrypt) = (Some("secret".into()), encrypt));
    let (left, right) = (keyed(true), keyed(true));
    trade(&left, &right);
    assert_eq!((left.stats().packets_corrupt, right.stats().packets_corrupt), (0, 0));
    let refusal = left.connect(&keyed(false).address()).unwrap_err().to_string();
    assert!(refusal.contains("BRAID_ENCRYPT"), "{refusal}");
}

#[test]
fn the_paths_account_for_every_byte_sent() {
    let (left, right) = (endpoint(), endpoint());
    trade(&left, &right);
    let peer = &left.peers()[0];
    assert!(peer.bytes_sent > LEN as u64 && peer.bytes_received > LEN as u64 && peer.min_rtt <= peer.rtt, "{peer:?}");
    assert_eq!(peer.paths.iter().map(|path| path.bytes_sent).sum::<u64>(), peer.bytes_sent);
}

#[test]
fn an_advertised_address_replaces_the_interfaces_and_shifts_its_ports() {
    let end = endpoint_with(|config| {
        (config.ports, config.advertise) = (Some(23_400..=23_499), "127.0.0.9:500".parse().ok())
    });
    let address = end.address().socket_addr();
    assert_eq!(address.ip().to_string(), "127.0.0.9");
    assert!(UdpSocket::bind(("127.0.0.1", address.port() - 500 + 23_400)).is_err());
}
