//! The path MTU, and paths that die and heal.

use std::collections::HashSet;

use braid_proto::Failure;
use braid_proto::policy::{Balancing, Congestion};

use crate::net::*;

fn jumbo_pair() -> Net {
    Net::with(2, |_, settings| settings.max_datagram = 8972)
}

/// The largest datagram that a new transfer uses for its data.
fn datagram_in_use(net: &mut Net) -> usize {
    net.log.clear();
    net.transfer(A, B, 100 * KIB);
    net.data_sent_by(A).map(|packet| packet.len).max().unwrap()
}

#[test]
fn a_jumbo_host_finds_the_largest_packet_that_a_small_hop_carries() {
    for hop in [1200, 1472, 3470, 8972] {
        let mut net = jumbo_pair();
        net.drop_if(move |packet| packet.len > hop);
        net.transfer(A, B, MIB);
        net.run_for(SECOND / 2);
        let datagram = datagram_in_use(&mut net);
        assert!((hop - 127..=hop).contains(&datagram), "{datagram} bytes through a hop of {hop}");
    }
}

#[test]
fn a_transfer_survives_the_mtu_shrinking_and_finds_it_grown_again() {
    let mut net = jumbo_pair().established();
    let ops = net.start(A, B, tag(0), 8 * MIB);
    net.run_for(MS);
    net.drop_if(|packet| packet.len > 1472);
    net.finish(ops);
    assert_eq!(datagram_in_use(&mut net), 1458);

    net.heal();
    net.run_for(10 * SECOND);
    net.transfer(A, B, MIB);
    assert_eq!(datagram_in_use(&mut net), 8882);
}

#[test]
fn many_controls_get_through_after_the_mtu_shrank() {
    let mut net = jumbo_pair().established();
    net.drop_if(|packet| packet.len > 1472);
    let transfers: Vec<_> = (0..120).map(|index| net.start(A, B, tag(index), 65 * KIB)).collect();
    transfers.into_iter().for_each(|ops| net.finish(ops));
}

#[test]
fn an_mtu_below_the_minimum_is_an_error_at_both_ends() {
    let mut net = Net::pair();
    net.drop_if(|packet| packet.len > 600);
    let [send, recv] = net.start(A, B, tag(0), 10 * KIB);
    net.latency = MS;
    net.run_for(TIMEOUT + 2 * SECOND);
    assert_eq!(net.outcome(send), Some(Err(Failure::Stalled { datagram: 1074 })));
    assert!(matches!(net.outcome(recv), Some(Err(Failure::PeerAbandoned { cause })) if cause.contains("MTU")));
}

#[test]
fn small_messages_that_get_through_do_not_hide_an_mtu_below_the_minimum() {
    for &cc in Congestion::ALL {
        let mut net = Net::build(2, 1, cc, Balancing::default(), |_, _| {});
        net.latency = MS;
        net.drop_if(|packet| packet.len > 600);
        let [send, _] = net.start(A, B, tag(0), KIB);
        for _ in 0..10 {
            net.start(A, B, tag(1), 8);
            net.run_for(TIMEOUT / 8);
        }
        assert_eq!(net.outcome(send), Some(Err(Failure::Stalled { datagram: 1074 })), "{cc}");
    }
}

#[test]
fn a_packet_that_is_always_lost_does_not_multiply_and_crowd_out_other_messages() {
    let mut net = Net::pair().established();
    net.drop_if(|packet| packet.len > 600);
    net.send(A, B, tag(1), KIB);
    net.run_for(100 * MS);
    // A repair, its copy and a tail probe or two in each round trip of 100 µs, at the very most.
    assert!(net.data_sent_by(A).count() < 4000, "{} packets", net.data_sent_by(A).count());
    net.transfer(A, B, 8);
}

/// Kills a quarter of the paths of `host` while `A` streams to `B`, and then heals them.
fn dead_paths_are_avoided_and_return(host: usize) {
    let on_dead_link = move |packet: &Packet| packet.from == host && packet.path.0.is_multiple_of(4);
    let share_on_dead_link = |net: &mut Net| {
        net.run_for(2 * SECOND);
        net.log.clear();
        net.run_for(2 * SECOND);
        // Probes have no frames, and so nothing after the header but padding.
        let useful = || net.sent_by(host).filter(|packet| packet.bytes.len() > 24 && packet.bytes[20] != 0);
        assert!(useful().count() > 1000);
        useful().filter(|packet| on_dead_link(packet)).count() as f64 / useful().count() as f64
    };
    let mut net = Net::with(2, |_, settings| settings.paths = 32).established();
    (net.carries_payloads, net.nanos_per_byte) = (false, 40);
    net.start(A, B, tag(0), 1 << 30);
    net.run_for(100 * MS);

    net.drop_if(on_dead_link);
    let while_dead = share_on_dead_link(&mut net);
    net.heal();
    let once_healed = share_on_dead_link(&mut net);
    assert!(while_dead < 0.01 && once_healed > 0.05, "{while_dead} while dead, {once_healed} once healed");
}

#[test]
fn data_leaves_dead_paths_and_returns_when_they_heal() {
    dead_paths_are_avoided_and_return(A);
}

#[test]
fn acknowledgements_leave_dead_paths_and_return_when_they_heal() {
    dead_paths_are_avoided_and_return(B);
}

#[test]
fn a_connection_is_made_and_used_with_most_paths_dead() {
    let mut net = Net::pair();
    net.drop_if(|packet| packet.path.0 % 4 != 3);
    [8, MIB, 8].into_iter().for_each(|len| net.transfer(A, B, len));
}

#[test]
fn paths_per_peer_fall_as_peers_grow() {
    let mut net = Net::with(9, |_, settings| settings.flow_budget = 256);
    let flows_used = |net: &mut Net, peers| {
        (1..=peers).for_each(|peer| _ = net.connect(A, peer));
        net.run_for(10 * MS);
        net.log.clear();
        (1..=peers).for_each(|peer| net.transfer(A, peer, 2 * MIB));
        net.sent_by(A).map(|packet| (packet.to, packet.path.index())).collect::<HashSet<_>>()
    };
    assert!(flows_used(&mut net, 1).iter().any(|&(_, path)| path >= 128));
    let flows = flows_used(&mut net, 8);
    assert!(flows.len() > 8 * 8 && flows.iter().all(|&(_, path)| path < 32));
}

#[test]
fn a_slow_link_does_not_set_the_pace_for_hosts_that_keep_pausing() {
    let mut net = Net::pair().established();
    (net.spines, net.hosts_pause) = ([80, 80, 80, 800].map(|nanos| (nanos, net.now)).into(), true);
    let began = net.now;
    for _ in 0..32 {
        net.transfer(A, B, 256 * KIB);
    }
    let share_of_capacity = (8 * MIB * 80) as f64 / 3.1 / (net.now - began).as_nanos() as f64;
    assert!(share_of_capacity > 0.7, "{share_of_capacity}");
}

#[test]
fn a_slow_link_that_heals_soon_carries_its_share_again() {
    let mut net = Net::pair().established();
    net.spines = [80, 80, 80, 4000].map(|nanos| (nanos, net.now)).into();
    net.transfer(A, B, 32 * MIB);
    net.spines[3].0 = 80;
    net.transfer(A, B, 16 * MIB);
    net.log.clear();
    net.transfer(A, B, 4 * MIB);
    let on_healed = net.data_sent_by(A).filter(|packet| packet.path.index() % 4 == 3).count();
    assert!(5 * on_healed > net.data_sent_by(A).count(), "{on_healed}");
}

#[test]
fn the_single_path_baseline_leaves_its_path_only_for_tail_probes() {
    let mut net = Net::build(2, 1, Congestion::default(), Balancing::Single, |_, _| {}).established();
    let mut rng = fastrand::Rng::with_seed(1);
    net.drop_if(move |packet| packet.payload.is_some() && rng.u32(..20) == 0);
    (0..64).for_each(|_| net.transfer(A, B, 100 * KIB));
    let sent: Vec<_> = net.data_sent_by(A).collect();
    let strayed = sent.iter().filter(|packet| packet.path.index() != 0).count();
    // One packet in 20 is lost, but only the last of a message waits for a probe.
    assert!(strayed * 200 < sent.len(), "{strayed} of {}", sent.len());
}
