//! The placement lane: chunks on sockets that stall, break and are replaced, beside datagrams.

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{BulkLink, Class, Discard, Stream};

use crate::net::*;

fn net(seed: u64, link: BulkLink) -> Net {
    Net::build(2, seed, Congestion::default(), Balancing::default(), |_, settings| settings.bulk_link = link)
        .established()
}

/// Of the payload in the log.
fn share_by_sockets(net: &Net) -> f64 {
    let bytes = |packet: &Packet| packet.payload.as_ref().map_or(0.0, |payload| payload.len as f64);
    net.log.iter().filter(|packet| packet.socket.is_some()).map(bytes).sum::<f64>()
        / net.log.iter().map(bytes).sum::<f64>()
}

#[test]
fn large_messages_go_by_one_socket_on_a_healthy_network_and_a_small_one_never() {
    let mut net = net(1, BulkLink::Sockets);
    (0..8).for_each(|_| net.transfer(A, B, 200 * KIB));
    assert!(share_by_sockets(&net) > 0.95 && net.sockets_opened == 1, "{}", net.sockets_opened);
    net.log.clear();
    net.transfer(A, B, 4 * KIB);
    assert_eq!(share_by_sockets(&net), 0.0);
}

/// The host checks that every byte is placed once, and that no buffer is used after its operation has ended.
#[test]
fn every_byte_arrives_once_while_chunks_move_between_sockets_and_datagrams() {
    let mut repeated = 0;
    for seed in 0..40 {
        let mut net = net(seed, if seed % 4 == 0 { BulkLink::Measured } else { BulkLink::Sockets });
        net.faults = Faults::ALL;
        for round in 0..6 {
            net.blocks_tcp = round == 3;
            let start = |index: u32| {
                let (from, len) = (net.rng.usize(..2), [100, 20 * KIB, 64 * KIB, 700 * KIB][net.rng.usize(..4)]);
                let len = net.rng.u64(len / 2..=len);
                net.start(from, 1 - from, tag(index % 3), len)
            };
            (0..8).map(start).collect::<Vec<_>>().into_iter().for_each(|ops| net.finish(ops));
        }
        assert!(net.hosts.iter().all(|host| host.ended.is_empty()), "seed {seed}");
        repeated += net.sockets_opened.saturating_sub(2);
    }
    assert!(repeated > 100, "only {repeated} sockets were replaced");
}

#[test]
fn a_chunk_on_a_dead_socket_is_sent_again_in_milliseconds() {
    let mut net = net(1, BulkLink::Sockets);
    net.transfer(A, B, MIB);
    net.drop_if(|packet| packet.socket.is_some_and(|(_, serial)| serial == 0));
    let began = net.now;
    net.transfer(A, B, MIB);
    assert!(net.now - began < 25 * MS, "{:?}", net.now - began);
}

#[test]
fn a_peer_that_pauses_is_sent_nothing_twice() {
    let mut net = net(1, BulkLink::Sockets);
    net.transfer(A, B, MIB);
    net.reads_every = Some(200 * MS);
    let before = net.hosts[A].transport.stats().bytes_retransmitted;
    net.transfer(A, B, 200 * KIB);
    assert_eq!(net.hosts[A].transport.stats().bytes_retransmitted, before);
}

#[test]
fn sockets_fill_unequal_spines() {
    let mut net = net(1, BulkLink::Sockets);
    (net.carries_payloads, net.nanos_per_byte) = (false, 0);
    net.spines = [80, 80, 80, 800].map(|nanos_per_byte| (nanos_per_byte, net.now)).into();
    net.transfer(A, B, 8 * MIB);
    let began = net.now;
    net.transfer(A, B, 64 * MIB);
    let rate = (64 * MIB) as f64 / (net.now - began).as_nanos() as f64;
    assert!(rate > 0.9 * (3.0 / 80.0 + 1.0 / 800.0), "{rate}");
}

/// As where a cloud caps each flow at 4 Gb/s.
#[test]
fn sockets_are_added_past_a_cap_on_each_flow() {
    let mut net = net(1, BulkLink::Sockets);
    (net.carries_payloads, net.nanos_per_byte) = (false, 0);
    net.spines = vec![(2, net.now); 64];
    net.transfer(A, B, 32 * MIB);
    let began = net.now;
    net.transfer(A, B, 64 * MIB);
    let flows = (2 * 64 * MIB) as f64 / (net.now - began).as_nanos() as f64;
    assert!(flows > 4.0, "{flows}");
}

#[test]
fn small_messages_go_by_a_socket_only_as_a_batch() {
    let mut net = net(1, BulkLink::Sockets);
    net.transfer(A, B, 200 * KIB);
    for (count, share) in [(20, 1.0), (3, 0.0)] {
        net.log.clear();
        let messages: Vec<_> = (0..count).map(|_| net.start(A, B, tag(1), KIB)).collect();
        messages.into_iter().for_each(|ops| net.finish(ops));
        assert_eq!(share_by_sockets(&net), share);
    }
}

#[test]
fn where_tcp_is_blocked_datagrams_carry_on_and_dials_grow_rare() {
    let mut net = net(1, BulkLink::Sockets);
    net.blocks_tcp = true;
    for _ in 0..200 {
        net.transfer(A, B, 100 * KIB);
        net.run_for(100 * MS);
    }
    assert!(share_by_sockets(&net) == 0.0 && (5..20).contains(&net.sockets_opened), "{}", net.sockets_opened);
}

#[test]
fn measurement_moves_bulk_to_sockets_where_datagrams_do_worse_but_not_a_class_that_gives_way() {
    for (class, expected) in [(Class::Normal, 0.8..=1.0), (Class::Background, 0.0..=0.0)] {
        let mut net = net(1, BulkLink::Measured);
        net.carries_payloads = false;
        net.hosts[A].transport.set_class(class, false);
        let mut count = 0;
        net.drop_if(move |packet| {
            count += 1;
            packet.payload.is_some() && packet.socket.is_none() && count % 4 == 0
        });
        (0..100).for_each(|_| net.transfer(A, B, MIB));
        assert!(expected.contains(&share_by_sockets(&net)), "{class}: {}", share_by_sockets(&net));
    }
}

#[test]
fn on_a_shared_link_each_class_gives_way_to_a_higher_one() {
    use Class::{Background, High, Normal};
    let cases = [([Normal, Normal], false, 0.8..1.25), ([High, Normal], false, 1.6..2.5)];
    let giving_way = [([High, Normal], true, 4.0..100.0), ([Normal, Background], false, 4.0..100.0)];
    for (classes, scheduled, expected) in cases.into_iter().chain(giving_way) {
        let mut net = Net::with(3, |_, settings| settings.bulk_link = BulkLink::Sockets);
        (net.carries_payloads, net.nanos_per_byte, net.spines) = (false, 0, vec![(4, net.now)]);
        for (host, class) in [A, C].into_iter().zip(classes) {
            net.hosts[host].transport.set_class(class, scheduled);
            net.start(host, B, tag(0), 1 << 30);
        }
        net.run_for(200 * MS);
        net.log.clear();
        net.run_for(300 * MS);
        let [higher, lower] = [A, C].map(|host| net.data_sent_by(host).map(|packet| packet.len as f64).sum::<f64>());
        assert!(expected.contains(&(higher / lower)), "{classes:?}, {scheduled}: {}", higher / lower);
    }
}

#[test]
fn a_replayed_or_skipping_chunk_is_refused() {
    let mut net = Net::with(2, |_, it| (it.bulk_link, it.paths) = (BulkLink::Sockets, 1)).established();
    net.transfer(A, B, MIB);
    let replayed = net.log.iter().rfind(|packet| packet.socket.is_some()).unwrap().clone();
    assert_eq!(net.deliver(&replayed), Some(Err(Discard::Duplicate)));
    net.transfer(A, B, MIB);
    net.log.clear();
    net.drop_if(|packet| packet.socket.is_some());
    let ops = net.start(A, B, tag(0), MIB);
    net.run_for(MS);
    let second = net.log.iter().filter(|packet| packet.socket.is_some()).nth(1).unwrap().clone();
    assert_eq!(net.deliver(&second), Some(Err(Discard::Duplicate)));
    net.heal();
    net.finish(ops);
}

#[test]
fn a_send_that_arrived_succeeds_though_its_receiver_closes_at_once() {
    for closes_endpoint in [false, true] {
        let mut net = net(1, BulkLink::Sockets);
        net.transfer(A, B, MIB);
        let [send, recv] = net.start(A, B, Stream { channel: 3, tag: 0 }, 32 * KIB);
        net.wait(recv).unwrap();
        let connection = net.connect(B, A);
        if closes_endpoint {
            net.close(B, "")
        } else {
            net.hosts[B].transport.close_channel(connection, 3, "")
        }
        assert_eq!(net.wait(send), Ok(32 * KIB));
    }
}
