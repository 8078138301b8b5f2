//! Every byte arrives once, whatever the network does. `host.rs` checks each placement on the way.

use braid_proto::limits::{EAGER_MAX, MESSAGE_MAX};
use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{ConnectionId, Discard, Failure, Stream};

use crate::host::Host;
use crate::net::*;

/// Around a cut, the smallest and the Ethernet packet, a chunk and the eager limit.
const SIZES: [u64; 17] = [
    0,
    1,
    127,
    128,
    129,
    1023,
    1024,
    1025,
    1407,
    1408,
    1409,
    32 * KIB,
    32 * KIB + 1,
    EAGER_MAX - 1,
    EAGER_MAX,
    EAGER_MAX + 1,
    300_001,
];

/// Messages among all hosts, with sends and receives posted in any order and at any time.
fn exchange_at_random(net: &mut Net, messages: usize) {
    let hosts = net.hosts.len();
    let mut transfers = Vec::new();
    for _ in 0..messages {
        let from = net.rng.usize(..hosts);
        let to = (from + net.rng.usize(1..hosts)) % hosts;
        let stream = Stream { channel: net.rng.u32(..2), tag: net.rng.u32(..2) };
        let len = SIZES[net.rng.usize(..SIZES.len())];
        let capacity = len + [0, 1, EAGER_MAX][net.rng.usize(..3)];
        let pause = net.latency * net.rng.u32(..8);
        transfers.push(if net.rng.bool() {
            let send = net.send(from, to, stream, len);
            net.run_for(pause);
            [send, net.recv(to, from, stream, capacity)]
        } else {
            let recv = net.recv(to, from, stream, capacity);
            net.run_for(pause);
            [net.send(from, to, stream, len), recv]
        });
    }
    transfers.into_iter().for_each(|ops| net.finish(ops));
    for host in &net.hosts {
        assert_eq!((host.transport.stashed(), host.stashes.len()), (0, 0));
        assert!(host.ended.is_empty() && !host.transport.has_unfinished_sends());
    }
}

#[test]
fn every_size_arrives_exactly_whether_the_send_or_the_receive_comes_first() {
    let mut net = Net::pair();
    for len in SIZES {
        let send = net.send(A, B, tag(0), len);
        net.run_for(MS);
        let recv = net.recv(B, A, tag(0), len);
        net.finish([send, recv]);

        let recv = net.recv(B, A, tag(0), len + 1);
        net.run_for(MS);
        let send = net.send(A, B, tag(0), len);
        net.finish([send, recv]);
    }
    assert_eq!(net.hosts[A].transport.stats().bytes_retransmitted, 0);
}

#[test]
fn delivery_is_exact_under_each_fault_with_every_policy() {
    let none = Faults::default();
    let faults = [
        Faults { loss: 0.2, ..none },
        Faults { reordering: 0.5, ..none },
        Faults { duplication: 0.5, ..none },
        Faults { corruption: 0.1, ..none },
        Faults::ALL,
    ];
    let mut seed = 0;
    for &cc in Congestion::ALL {
        for &lb in Balancing::ALL {
            for faults in faults {
                seed += 1;
                println!("seed {seed}: {cc}, {lb}, {faults:?}");
                let mut net = Net::build(3, seed, cc, lb, |_, settings| settings.eager_credit = 150_000);
                net.faults = faults;
                exchange_at_random(&mut net, 60);
            }
        }
    }
}

#[test]
fn trains_change_no_packet_and_no_count() {
    let rare = Faults { loss: 0.01, duplication: 0.01, corruption: 0.005, reordering: 0.02 };
    let mut seed = 0;
    for &cc in Congestion::ALL {
        for faults in [Faults::default(), rare, rare, rare, Faults::ALL] {
            seed += 1;
            let [with, without] = [false, true].map(|breaks_trains| {
                let mut net = Net::build(3, seed, cc, Balancing::default(), |_, _| {});
                (net.faults, net.reads_every, net.breaks_trains) = (faults, Some(net.latency), breaks_trains);
                // Hosts that are short of CPU send long chunks.
                net.hosts.iter_mut().for_each(|host| host.transport.on_batch_sent(1 << 20, MS));
                exchange_at_random(&mut net, 60);
                let peers = |host: &Host| [0, 1].map(|id| host.transport.report(ConnectionId(id)));
                let counts: Vec<_> = net.hosts.iter().map(|host| (host.transport.stats(), peers(host))).collect();
                let packets: Vec<_> = net.log.into_iter().map(|packet| (packet.path, packet.bytes)).collect();
                (packets, format!("{counts:?} at {:?}", net.now))
            });
            assert!(with.0 == without.0, "seed {seed}: the packets differ");
            assert_eq!(with.1, without.1, "seed {seed}");
        }
    }
}

#[test]
fn delivery_is_exact_while_sequences_and_packet_numbers_wrap() {
    for (first_sequence, first_packet) in [(u32::MAX - 5, (1 << 32) - 100), (u32::MAX / 2 - 5, (1 << 16) - 100)] {
        for &cc in Congestion::ALL {
            let mut net = Net::build(2, 7, cc, Balancing::default(), |_, settings| {
                (settings.first_sequence, settings.first_packet) = (first_sequence, first_packet);
            });
            net.faults = Faults::ALL;
            exchange_at_random(&mut net, 200);
        }
    }
}

#[test]
fn ends_with_different_packet_sizes_and_few_paths_agree() {
    for paths in [1, 2] {
        let mut net = Net::with(3, |host, settings| {
            (settings.max_datagram, settings.paths) = ([1200, 3470, 8972][host], paths);
        });
        net.faults = Faults::ALL;
        exchange_at_random(&mut net, 100);
        assert!(net.log.iter().all(|packet| packet.len <= if packet.from.min(packet.to) == A { 1200 } else { 3470 }));
        assert!(net.log.iter().all(|packet| packet.path.index() < paths));
    }
}

#[test]
fn a_message_beyond_four_gib_is_placed_in_full() {
    let mut net = Net::with(2, |_, settings| settings.max_datagram = 65_000);
    (net.carries_payloads, net.faults.loss) = (false, 0.001);
    net.transfer(A, B, (4 << 30) + 1_000_001);
}

#[test]
fn a_message_past_the_limit_is_refused_and_takes_no_place_in_its_stream() {
    let mut net = Net::pair().established();
    net.carries_payloads = false;
    let send = net.send(A, B, tag(0), MESSAGE_MAX + 1);
    assert_eq!(net.outcome(send), Some(Err(Failure::MessageTooLarge { len: MESSAGE_MAX + 1 })));
    net.carries_payloads = true;
    net.transfer(A, B, 10);
}

#[test]
fn late_duplicate_never_touches_a_completed_buffer() {
    for len in [0, 100, 20 * KIB, 200 * KIB] {
        let mut net = Net::pair().established();
        // The first packet is held back, so its number is still fresh when the repeat has completed the message.
        let mut first = true;
        net.drop_if(move |packet| packet.payload.is_some() && std::mem::take(&mut first));
        net.transfer(A, B, len);
        let next = net.recv(B, A, tag(0), len);

        let old: Vec<Packet> = net.data_sent_by(A).cloned().collect();
        assert_eq!(net.deliver(&old[0]), Some(Ok(())));
        old.iter().for_each(|packet| assert_eq!(net.deliver(packet), Some(Err(Discard::Duplicate))));
        assert_eq!((net.outcome(next), net.hosts[B].transport.stashed()), (None, 0));
        let send = net.send(A, B, tag(0), len);
        net.finish([send, next]);
    }
}

#[test]
fn packets_that_were_cut_differently_overlap_without_placing_a_byte_twice() {
    let mut net = Net::with(2, |_, settings| settings.max_datagram = 8972).established();
    net.drop_if(|packet| packet.len > 1472);
    let ops = net.start(A, B, tag(0), MIB);
    assert!(net.run_until(TIMEOUT, |net| net.operation(ops[1]).placed.as_ref().unwrap().1 > 0));

    let jumbos: Vec<Packet> = net.data_sent_by(A).filter(|packet| packet.len > 1472).cloned().collect();
    assert!(jumbos.iter().filter(|packet| net.deliver(packet) == Some(Ok(()))).count() > 0);
    net.finish(ops);
}

#[test]
fn eqds_recovers_credit_that_was_lost_or_spent_on_lost_packets() {
    let mut net = Net::build(3, 1, Congestion::Eqds, Balancing::default(), |_, _| {});
    let transfers = [A, C].map(|from| net.start(from, B, tag(0), 8 * MIB));
    for drops in [|packet: &Packet| packet.from == B, |packet: &Packet| packet.payload.is_some()] {
        net.run_for(MS);
        net.drop_if(drops);
        net.run_for(50 * MS);
        assert_eq!(transfers.map(|[_, recv]| net.outcome(recv)), [None, None]);
        net.heal();
    }
    transfers.into_iter().for_each(|ops| net.finish(ops));
}

#[test]
fn eqds_sends_an_empty_message_after_its_credit_ran_out() {
    let mut net = Net::build(2, 1, Congestion::Eqds, Balancing::default(), |_, settings| {
        settings.receive_buffer = 4096;
    })
    .established();
    // The report of demand is overtaken by the data that follows it, so the receiver thinks that is still on the way.
    let mut first = true;
    net.drop_if(move |packet| packet.from == A && std::mem::take(&mut first));
    let ops = net.start(A, B, tag(0), 16 * KIB);
    net.run_for(net.latency + net.latency / 2);
    let demand = net.sent_by(A).next().unwrap().clone();
    assert_eq!((demand.bytes[20], net.deliver(&demand)), (6, Some(Ok(()))));
    net.finish(ops);
    net.transfer(A, B, 0);
}
