//! An RDMA carrier, whose NIC writes whatever reaches it. The network fails a test if that lands in a finished receive.

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{Carrier, ConnectionId, Failure, PathId, Target};

use crate::net::*;

const PEER: ConnectionId = ConnectionId(0);

fn bring_up(net: &mut Net, generation: u16) {
    for host in &mut net.hosts {
        let carrier = Carrier { generation, paths: 4, datagram: 1024, places: true, reliable: false };
        host.transport.set_carrier(net.now, PEER, Some(carrier));
        host.transport.void_writes_before(PEER, generation);
        host.nic = Some(generation);
        host.handle_events(net.now, &[]);
    }
}

fn carried(seed: u64) -> Net {
    let mut net = Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {}).established();
    bring_up(&mut net, 0);
    net
}

fn start(net: &mut Net, len: u64, capacity: u64) -> [Op; 2] {
    let (send, recv) = (net.add(A, len, false), net.add(B, capacity, true));
    let target =
        Target { address: 0, capacity, key: recv.id.0 as u32, generation: net.hosts[B].nic.unwrap_or(u16::MAX) };
    net.hosts[B].transport.recv_at(PEER, tag(0), target, recv.id);
    net.hosts[A].transport.send_registered(PEER, tag(0), len, send.id);
    [send, recv]
}

fn bytes_written(net: &Net) -> u64 {
    net.data_sent_by(A)
        .filter(|packet| packet.write.is_some())
        .map(|packet| packet.payload.as_ref().unwrap().len as u64)
        .sum()
}

#[test]
fn a_registered_message_of_any_size_is_written_and_a_refused_one_is_not() {
    let mut net = carried(1);
    let [_, too_short] = start(&mut net, MIB + 1, MIB);
    assert!(matches!(net.wait(too_short), Err(Failure::TooLong { .. })));
    assert_eq!(bytes_written(&net), 0);
    for (len, capacity) in [(MIB - 3, MIB), (0, MIB), (3, KIB), (KIB, MIB)] {
        let operations = start(&mut net, len, capacity);
        net.finish(operations);
    }
    assert_eq!(bytes_written(&net), MIB + KIB);
    assert!(net.log.iter().all(|packet| packet.carrier.is_some() && (packet.write.is_some() || packet.len <= 1024)));
}

#[test]
fn a_receive_waits_for_a_write_that_was_given_up_for_lost_and_is_only_late() {
    let mut net = carried(1);
    let held_until = net.now + 100 * MS;
    net.path_busy_until.insert((A, PathId(0)), held_until);
    let ops = start(&mut net, MIB, MIB);
    net.run_for(90 * MS);
    assert_eq!(net.operation(ops[1]).placed.as_ref().unwrap().1, MIB, "every byte came by the other paths");
    assert_eq!(ops.map(|op| net.outcome(op)), [None, None]);
    net.finish(ops);
    assert!(net.now > held_until && net.hosts[A].nic.is_some());
}

#[test]
fn no_write_lands_in_a_finished_receive_under_any_faults() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut net = carried(seed);
        net.faults = Faults::ALL;
        let start_one = |_| {
            let len = net.rng.u64(..400 * KIB);
            start(&mut net, len, 400 * KIB)
        };
        std::array::from_fn::<_, 6, _>(start_one).into_iter().for_each(|ops| net.finish(ops));
        net.run_for(SECOND);
        assert!(bytes_written(&net) > 0);
    }
}

#[test]
fn a_dead_path_drops_the_carrier_and_the_message_ends_once_the_peer_has_dropped_it_too() {
    let mut net = carried(1);
    net.drop_if(|packet| packet.carrier == Some(0) && packet.path == PathId(1));
    let ops = start(&mut net, MIB, MIB);
    assert!(net.run_until(SECOND, |net| net.hosts[A].nic.is_none()));
    net.hosts[A].transport.void_writes_before(PEER, 0);
    net.run_for(100 * MS);
    assert_eq!(ops.map(|op| net.outcome(op)), [None, None]);
    bring_up(&mut net, 1);
    net.finish(ops);
}

#[test]
fn when_the_carrier_dies_both_ends_go_back_to_udp_and_lose_nothing() {
    let mut net = carried(1);
    let ops = start(&mut net, 8 * MIB, 8 * MIB);
    net.run_for(2 * MS);
    net.drop_if(|packet| packet.carrier.is_some());
    assert!(net.run_until(3 * SECOND, |net| net.hosts.iter().all(|host| host.nic.is_none())));
    net.hosts[A].transport.void_writes_before(PEER, 1);
    net.finish(ops);
    assert!((1..8 * MIB).contains(&bytes_written(&net)) && net.failure_of(A).is_none());
}

#[test]
fn a_target_of_a_closed_channel_is_not_written_by_the_next_carrier() {
    let mut net = carried(1);
    let [_, recv] = start(&mut net, 8 * MIB, 8 * MIB);
    net.run_for(MS);
    net.drop_if(|packet| packet.from == B && packet.bytes.windows(4).any(|bytes| bytes == b"stop"));
    net.hosts[B].transport.close_channel(PEER, 0, "stop");
    net.hosts[B].handle_events(net.now, &[]);
    assert_eq!((net.outcome(recv).map(|outcome| outcome.is_err()), net.hosts[B].nic), (Some(true), None));
    bring_up(&mut net, 1);
    net.run_for(100 * MS);
    assert!(net.data_sent_by(A).any(|packet| packet.carrier == Some(1)), "the sender has not heard of the close");
}

#[test]
fn the_latest_note_arrives_and_no_earlier_one_follows_it() {
    for seed in 0..30 {
        let mut net = carried(seed);
        net.faults = Faults::ALL;
        for number in 0..10 {
            net.hosts[A].transport.tell(PEER, vec![number; 400]);
            net.run_for(MS / 50);
        }
        net.run_for(SECOND);
        let notes = &net.hosts[B].notes;
        assert!(
            notes.is_sorted_by(|earlier, later| earlier < later) && notes.last() == Some(&vec![9; 400]),
            "seed {seed}"
        );
    }
}

#[test]
fn writes_shrink_to_one_packet_under_loss() {
    let mut net = carried(1);
    let largest_write_of_the_second = |net: &mut Net, len| {
        for _ in 0..2 {
            net.log.clear();
            let ops = start(net, len, len);
            net.finish(ops);
        }
        net.data_sent_by(A)
            .filter_map(|packet| packet.write.and(packet.payload.as_ref()))
            .map(|payload| payload.len)
            .max()
    };
    assert!(largest_write_of_the_second(&mut net, MIB) > Some(896));
    net.faults.loss = 0.05;
    assert_eq!(largest_write_of_the_second(&mut net, MIB), Some(896));
}
