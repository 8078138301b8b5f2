//! A fast lane whose host is short of CPU.

use std::time::Duration;

use crate::net::*;

/// A pair with open windows, for which sending costs `cost` nanoseconds a byte.
fn warm_pair(cost: u64) -> Net {
    let mut net = Net::pair().established();
    net.hosts.iter_mut().for_each(|host| host.transport.on_batch_sent(1, Duration::from_nanos(cost)));
    net.transfer(A, B, 4 * MIB);
    net
}

/// Gives `A` a message to send and a receive to tell of at one moment. Returns the bytes of data that went before the
/// first packet without any, and whether all of those packets took one path.
fn exchange(net: &mut Net) -> (u64, bool) {
    let at_b = net.recv(B, A, tag(1), MIB);
    net.run_for(10 * MS);
    net.log.clear();
    let (there, back) = ([net.send(A, B, tag(1), MIB), at_b], net.start(B, A, tag(1), MIB));
    net.finish(there);
    net.finish(back);
    let sent: Vec<_> = net.sent_by(A).collect();
    let run = sent.split_inclusive(|packet| packet.payload.is_none()).next().unwrap();
    let bytes = run.iter().flat_map(|packet| &packet.payload).map(|payload| payload.len as u64).sum();
    (bytes, run.iter().all(|packet| packet.path == run[0].path))
}

#[test]
fn its_chunks_fill_a_gso_send_and_take_signals_along() {
    assert_eq!(exchange(&mut warm_pair(1)), (44 * 1408, true));
    assert_eq!(exchange(&mut warm_pair(0)), (0, true));
}

#[test]
fn among_many_busy_peers_a_chunk_need_not_leave_half_of_the_window() {
    let longest_turn = |peers: usize| {
        let mut net = Net::with(peers + 1, |_, _| {});
        net.hosts[A].transport.on_batch_sent(1, Duration::from_nanos(1));
        (net.carries_payloads, net.nanos_per_byte) = (false, 0);
        (1..=peers).for_each(|peer| _ = net.connect(A, peer));
        net.run_for(200 * MS);
        net.log.clear();
        // With their receives known, all peers have data ready at one moment.
        (1..=peers).for_each(|peer| _ = net.recv(peer, A, tag(1), MIB));
        net.run_for(10 * MS);
        (1..=peers).for_each(|peer| _ = net.send(A, peer, tag(1), MIB));
        net.run_for(Duration::ZERO);
        let sent: Vec<_> = net.data_sent_by(A).collect();
        sent.chunk_by(|a, b| a.to == b.to && a.path == b.path).map(<[_]>::len).max().unwrap()
    };
    assert_eq!((longest_turn(8), longest_turn(80)), (23, 44));
}

#[test]
fn it_stays_exact_under_faults() {
    let mut net = warm_pair(1);
    net.faults = Faults { loss: 0.01, duplication: 0.01, ..Faults::default() };
    assert!((0..10).map(|_| exchange(&mut net).0).max() > Some(32 * KIB));
}
