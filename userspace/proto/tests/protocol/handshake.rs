//! Who may connect, and whose packets are ignored.

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{ConnectionId, Discard, Encryption, Failure, Key};

use crate::net::*;

#[test]
fn one_ends_wish_encrypts_a_connection_whoever_begins_it() {
    for callers in [&[A][..], &[B], &[A, B]] {
        let mut net =
            Net::with(2, |host, it| it.encryption = if host == A { Encryption::Never } else { Encryption::Always });
        callers.iter().for_each(|&from| _ = net.connect(from, A + B - from));
        net.run_for(SECOND);
        net.transfer(A, B, 10);
        let keys = [(A, true), (B, false)]
            .map(|(host, sends)| net.hosts[host].transport.packet_key(ConnectionId(0), sends, 0));
        assert!(keys[0].is_some() && keys[0] == keys[1], "{callers:?}");
        assert!(net.hosts.iter().all(|host| host.transport.encrypts(ConnectionId(0))), "{callers:?}");
    }
}

#[test]
fn the_peer_accepts_a_connection_that_only_one_end_asked_for() {
    let net = Net::pair().established();
    assert_eq!(net.hosts[A].peers, [(net.hosts[B].transport.address(), false)]);
    assert_eq!(net.hosts[B].peers, [(net.hosts[A].transport.address(), true)]);
}

#[test]
fn ends_that_connect_at_once_share_one_connection_despite_heavy_loss() {
    for seed in 0..100 {
        let mut net = Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {});
        net.faults = Faults { loss: 0.4, ..Faults::ALL };
        let transfers = [net.start(A, B, tag(0), 100), net.start(B, A, tag(0), 100)];
        transfers.into_iter().for_each(|ops| net.finish(ops));
        assert_eq!((net.hosts[A].peers.len(), net.hosts[B].peers.len()), (1, 1));
    }
}

#[test]
fn a_peer_that_starts_late_is_reached() {
    let mut net = Net::pair();
    net.hosts[B].stopped = true;
    let send = net.send(A, B, tag(0), 10);
    net.run_for(TIMEOUT - SECOND);
    net.hosts[B].stopped = false;
    assert_eq!(net.wait(send), Ok(10));
}

#[test]
fn an_endpoint_refuses_its_own_address() {
    let mut net = Net::pair();
    let transport = &mut net.hosts[A].transport;
    assert_eq!(transport.connect(net.now, &transport.address()), Err(Failure::OwnAddress));
}

#[test]
fn packets_of_an_earlier_run_on_the_same_ports_are_strays() {
    let run = |seed| Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {});
    let mut earlier = run(1);
    earlier.transfer(A, B, 10 * KIB);
    earlier.close(A, "the earlier run failed");
    earlier.run_for(SECOND);

    let mut net = run(2).established();
    let recv = net.recv(B, A, tag(0), 10 * KIB);
    earlier.log.iter().for_each(|packet| assert_eq!(net.deliver(packet), Some(Err(Discard::Stray))));
    assert_eq!(net.hosts[B].transport.stats().packets_stray, earlier.sent_by(A).count() as u64);
    let send = net.send(A, B, tag(0), 10 * KIB);
    net.finish([send, recv]);
}

#[test]
fn a_packet_that_reaches_the_wrong_host_is_a_stray() {
    let mut net = Net::with(3, |_, _| {});
    net.transfer(A, C, 10);
    net.log.clear();
    net.transfer(A, B, 10);
    for packet in net.log.clone().into_iter().filter(|packet| packet.to == B) {
        assert_eq!(net.deliver(&Packet { to: C, ..packet }), Some(Err(Discard::Stray)));
    }
}

#[test]
fn a_replayed_handshake_changes_nothing() {
    let mut net = Net::pair();
    net.transfer(A, B, 10);
    for packet in net.log.clone() {
        net.deliver(&packet);
    }
    net.transfer(A, B, 20);
    assert_eq!((net.hosts[A].peers.len(), net.hosts[B].peers.len()), (1, 1));
}

#[test]
fn only_endpoints_with_the_same_key_connect() {
    let keys = [Some("one"), Some("one"), Some("two"), None];
    let mut net = Net::with(4, |host, settings| settings.key = keys[host].map(|key| Key::new(key.as_bytes())));
    net.transfer(A, B, 10);
    for (from, to) in [(0, 2), (0, 3), (3, 0)] {
        let address = net.hosts[to].transport.address();
        assert_eq!(net.hosts[from].transport.connect(net.now, &address), Err(Failure::KeyMismatch));
    }
}
