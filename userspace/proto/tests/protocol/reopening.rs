//! Two endpoints can talk again after a time-out, and nothing of the old connection reaches the new.

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{ConnectionId, Failure};

use crate::net::*;

/// `A` has given `B` up, and `B`, which was stopped, has missed being told.
fn given_up(mut net: Net) -> Net {
    net.hosts[B].stopped = true;
    net.drop_if(|_| true);
    let send = net.send(A, B, tag(0), 10);
    net.run_for(TIMEOUT + SECOND);
    assert!(matches!(net.outcome(send), Some(Err(Failure::Silent { .. } | Failure::Unreachable { .. }))));
    net.heal();
    net.hosts[B].stopped = false;
    net.hosts[B].transport.on_polling_gap(net.now, TIMEOUT + SECOND);
    net
}

#[test]
fn ends_that_both_timed_out_connect_again_under_heavy_loss() {
    for seed in 0..50 {
        let mut net = Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {});
        for round in 1..=3 {
            net.faults = Faults { loss: 0.3, ..Faults::ALL };
            let transfers = [net.start(A, B, tag(0), 100), net.start(B, A, tag(0), 100 * KIB)];
            transfers.into_iter().for_each(|ops| net.finish(ops));
            assert_eq!((net.hosts[A].peers.len(), net.hosts[B].peers.len()), (round, round));
            net.drop_if(|_| true);
            net.run_for(TIMEOUT + SECOND);
            net.heal();
        }
    }
}

#[test]
fn a_peer_that_was_given_up_is_told_as_soon_as_it_is_heard() {
    let mut net = given_up(Net::pair().established());
    let send = net.send(B, A, tag(0), 10);
    net.run_for(5 * MS);
    assert!(matches!(net.outcome(send), Some(Err(Failure::PeerAbandoned { .. }))));
    net.transfer(B, A, MIB);
}

#[test]
fn a_new_connection_ends_the_one_that_the_peer_still_had() {
    let mut net = given_up(Net::pair().established());
    let old = net.recv(B, A, tag(0), 10);
    let send = net.send(A, B, tag(0), 10);
    assert!(matches!(net.wait(old), Err(Failure::PeerAbandoned { .. })));
    let recv = net.recv(B, A, tag(0), 10);
    net.finish([send, recv]);
}

#[test]
fn a_peer_that_heard_none_of_the_first_attempt_needs_no_second() {
    let mut net = given_up(Net::pair());
    net.transfer(B, A, MIB);
    assert_eq!((net.hosts[A].peers.len(), net.hosts[B].peers.len()), (2, 1));
}

#[test]
fn a_hello_that_waited_out_the_time_out_leaves_no_half_open_connection() {
    let mut net = given_up(Net::pair());
    net.deliver(&net.log[0].clone());
    net.run_for(5 * MS);
    assert!(matches!(net.failure_of(B), Some(Failure::PeerAbandoned { .. })));
    net.transfer(B, A, MIB);
}

#[test]
fn packets_of_the_old_connection_change_nothing_on_the_new() {
    let mut net = Net::pair();
    net.transfer(A, B, 10 * KIB);
    net.drop_if(|_| true);
    net.run_for(TIMEOUT + SECOND);
    net.heal();
    let (old, recv) = (net.log.clone(), net.recv(B, A, tag(0), 10 * KIB));
    for _before_and_after_the_handshake in 0..2 {
        old.iter().for_each(|packet| assert!(net.deliver(packet).unwrap().is_err() || packet.to == A));
        net.run_for(SECOND);
    }
    assert_eq!(net.outcome(recv), None);
    let send = net.send(A, B, tag(0), 10 * KIB);
    net.finish([send, recv]);
}

#[test]
fn each_connection_and_direction_has_its_own_packet_keys() {
    let mut net = Net::with(2, |_, settings| settings.encryption = braid_proto::Encryption::Always);
    let mut keys = std::collections::HashSet::new();
    for id in [0, 1].map(ConnectionId) {
        net.transfer(A, B, 10);
        for (from, to, epoch) in [(A, B, 0), (B, A, 0), (A, B, 1)] {
            let key = net.hosts[from].transport.packet_key(id, true, epoch).unwrap();
            assert_eq!(net.hosts[to].transport.packet_key(id, false, epoch), Some(key));
            assert!(keys.insert(key));
        }
        net.drop_if(|_| true);
        net.run_for(TIMEOUT + SECOND);
        net.heal();
    }
}

#[test]
fn a_peer_that_closed_is_not_called_again() {
    let mut net = Net::pair().established();
    net.close(B, "its work is done");
    net.run_for(SECOND);
    assert_eq!(net.connect(A, B), ConnectionId(0));
}
