//! Messages that are divided among shards. Hosts `A` and `B` are two endpoints' first shards, and the rest their others.

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{BulkLink, Division, Failure, Stream};

use crate::net::*;

const SHARDS: usize = 3;

fn net(seed: u64, link: BulkLink) -> Net {
    let net = Net::build(2 * SHARDS, seed, Congestion::default(), Balancing::default(), |index, settings| {
        (settings.ip, settings.seed) = ([10, 0, 0, index as u8 % 2].into(), [seed as u8 * 2 + index as u8 % 2; 32]);
        (settings.shard, settings.shards, settings.bulk_link) = (index as u8 / 2, SHARDS as u8, link);
    });
    net.established()
}

fn send_divided(net: &mut Net, from: usize, stream: Stream, division: Division) -> Op {
    let (connection, op) = (net.connect(from, 1 - from), net.add(from, division.len, false));
    net.hosts[from].transport.send_divided(connection, stream, division, op.id);
    op
}

/// Does the engine's part for the operations that have been divided, and returns each with its ranges' offsets and operations.
fn post_ranges(net: &mut Net) -> Vec<(Op, usize, Op)> {
    let mut posted = Vec::new();
    for first in [A, B] {
        let (peer, bond) = (net.hosts[1 - first].transport.address(), net.hosts[first].bonds[0]);
        for (id, stream, division) in std::mem::take(&mut net.hosts[first].divided) {
            let (whole, stream) = (Op { host: first, id }, Stream { tag: division.ticket, ..stream });
            for (shard, range) in division.further() {
                let (host, len, is_receive) =
                    (2 * shard + first, range.end - range.start, net.operation(whole).placed.is_some());
                let (op, bytes) = (net.add(host, len, is_receive), &net.operation(whole).buffer);
                net.hosts[host].operations[op.id.0 as usize].buffer =
                    bytes[range.start as usize..range.end as usize].into();
                let transport = &mut net.hosts[host].transport;
                let connection = transport.join(net.now, &peer, bond).unwrap();
                if is_receive {
                    transport.recv(connection, stream, len, op.id)
                } else {
                    transport.send(connection, stream, len, op.id)
                }
                net.hosts[host].handle_events(net.now, &[]);
                posted.push((whole, range.start as usize, op));
            }
        }
    }
    posted
}

/// Runs until all have ended, and puts the received ranges in their places.
fn finish_with_ranges(net: &mut Net, ops: &[Op]) {
    let (mut ranges, has_news) = (Vec::new(), |net: &Net| net.hosts.iter().any(|host| !host.divided.is_empty()));
    let is_over = |net: &Net| ops.iter().all(|&op| net.outcome(op).is_some());
    while has_news(net) || !is_over(net) {
        assert!(net.run_until(8 * TIMEOUT, |net| has_news(net) || is_over(net)), "a message hangs");
        ranges.extend(post_ranges(net));
    }
    for (whole, offset, range) in ranges {
        let (len, bytes) = (net.wait(range).unwrap() as usize, net.operation(range).buffer.clone());
        net.hosts[whole.host].operations[whole.id.0 as usize].buffer[offset..][..len].copy_from_slice(&bytes);
    }
}

/// Each host checks that every byte is placed once, and that no buffer is used after its operation has ended.
#[test]
fn every_byte_arrives_once_while_ranges_go_by_several_shards_and_move_between_their_links() {
    for seed in 0..40 {
        let mut net = net(seed, if seed % 2 == 0 { BulkLink::Datagrams } else { BulkLink::Sockets });
        net.faults = Faults::ALL;
        for _ in 0..3 {
            let mut messages = Vec::new();
            for ticket in 0..8 {
                let (from, stream, len) =
                    (net.rng.usize(..2), tag(ticket % 2), net.rng.u64(1..600 * KIB) >> net.rng.u32(..8));
                let (division, is_short) =
                    (Division { len, shards: net.rng.u32(1..1 << SHARDS), ticket }, net.rng.u32(..8) == 0);
                let send = match division.shards {
                    1 => net.send(from, 1 - from, stream, len),
                    _ => send_divided(&mut net, from, stream, division),
                };
                let (pause, room) = (net.rng.u32(..3) * MS, net.rng.u64(..=len) + len);
                net.run_for(pause);
                messages.push((
                    send,
                    net.recv(1 - from, from, stream, if is_short { len - 1 } else { room }),
                    len,
                    is_short,
                ));
            }
            finish_with_ranges(&mut net, &Vec::from_iter(messages.iter().flat_map(|&(send, recv, ..)| [send, recv])));
            for (send, recv, len, is_short) in messages {
                if is_short {
                    assert_eq!(
                        net.wait(recv),
                        Err(Failure::TooLong { message: len, capacity: len - 1 }),
                        "seed {seed}"
                    );
                } else {
                    assert!(net.wait(send).is_ok() && net.wait(recv).is_ok(), "seed {seed}");
                    assert!(net.operation(recv).buffer.starts_with(&net.operation(send).buffer), "seed {seed}");
                }
            }
        }
        assert!(net.hosts.iter().all(|host| host.ended.is_empty()), "seed {seed}");
        assert!((2..2 * SHARDS).any(|host| net.data_sent_by(host).count() > 0));
    }
}

#[test]
fn a_divided_message_that_is_too_long_fails_at_both_ends_and_holds_up_no_earlier_one() {
    let mut net = Net::with(2, |_, settings| (settings.shards, settings.eager_credit) = (2, 0)).established();
    let divided_receive = [net.recv(B, A, tag(0), 8), net.recv(B, A, tag(0), MIB - 1)];
    net.drop_if(|packet| packet.from == B);
    let sends =
        [net.send(A, B, tag(0), 8), send_divided(&mut net, A, tag(0), Division { len: MIB, shards: 3, ticket: 0 })];
    net.run_for(MS);
    net.heal();
    net.finish([sends[0], divided_receive[0]]);
    let too_long = Err(Failure::TooLong { message: MIB, capacity: MIB - 1 });
    assert_eq!([net.wait(sends[1]), net.wait(divided_receive[1])], [too_long.clone(), too_long]);
    assert!(net.hosts.iter().all(|host| host.divided.is_empty()));
}

#[test]
fn a_division_among_shards_that_the_receiver_lacks_is_a_violation() {
    for (shards, mask) in [(1, 1), (2, 0b100)] {
        let mut net =
            Net::with(2, |index, settings| settings.shards = if index == B { shards } else { 3 }).established();
        let recv = net.recv(B, A, tag(0), MIB);
        send_divided(&mut net, A, tag(0), Division { len: MIB, shards: mask, ticket: 0 });
        assert!(matches!(net.wait(recv), Err(Failure::Violation { .. })));
    }
}

#[test]
fn a_further_shards_connection_is_never_opened_again() {
    let mut net = net(1, BulkLink::Datagrams);
    let (peer, bond) = (net.hosts[B].transport.address(), net.hosts[A].bonds[0]);
    assert_eq!(net.hosts[B].bonds, [bond]);
    let first = net.hosts[2].transport.join(net.now, &peer, bond).unwrap();
    net.hosts[2].handle_events(net.now, &[]);
    net.hosts[3].stopped = true;
    net.run_for(2 * TIMEOUT);
    assert!(net.failure_of(2).is_some_and(Failure::is_transient));
    assert_eq!(net.hosts[2].transport.join(net.now, &peer, bond), Ok(first));
}
