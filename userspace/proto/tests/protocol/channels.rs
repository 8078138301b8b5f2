//! Closing one channel of a connection.

use braid_proto::limits::CAUSE_MAX;
use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{Failure, Stream};

use crate::net::*;

fn on(channel: u32) -> Stream {
    Stream { channel, tag: 0 }
}

fn close(net: &mut Net, host: usize, peer: usize, channel: u32, cause: &str) {
    let connection = net.connect(host, peer);
    net.hosts[host].transport.close_channel(connection, channel, cause);
    net.hosts[host].handle_events(net.now, &[]);
}

#[test]
fn closing_a_channel_fails_it_at_both_ends_and_spares_the_others() {
    for mut net in [Net::pair().established(), Net::pair()] {
        let cause = "x".repeat(2 * CAUSE_MAX);
        let ([send, recv], [back, echo]) = (net.start(A, B, on(1), 8 * MIB), net.start(B, A, on(1), 8 * MIB));
        let spared = net.start(A, B, on(2), 8 * MIB);
        net.faults = Faults::ALL;
        close(&mut net, A, B, 1, &cause);
        let later = net.send(A, B, on(1), 1);
        for op in [send, echo, later] {
            assert_eq!(net.outcome(op), Some(Err(Failure::ClosedChannel { cause: cause.clone() })));
        }
        let told = Err(Failure::PeerClosedChannel { cause: cause[..CAUSE_MAX].into() });
        assert_eq!((net.wait(recv), net.wait(back)), (told.clone(), told.clone()));
        let later = net.recv(B, A, on(1), 1);
        assert_eq!(net.outcome(later), Some(told));
        net.finish(spared);
    }
}

#[test]
fn messages_that_arrived_before_the_peer_closed_the_channel_are_received_in_order() {
    let mut net = Net::pair().established();
    net.transfer(A, B, 1);
    let sends = [10, 50 * KIB].map(|len| net.send(A, B, tag(0), len));
    sends.into_iter().for_each(|send| drop(net.wait(send)));
    close(&mut net, A, B, 0, "");
    net.run_for(SECOND);
    for send in sends {
        let recv = net.recv(B, A, tag(0), MIB);
        net.finish([send, recv]);
    }
    let beyond = net.recv(B, A, tag(0), MIB);
    assert_eq!(net.outcome(beyond), Some(Err(Failure::PeerClosedChannel { cause: String::new() })));
}

#[test]
fn closed_channels_give_back_exactly_the_credit_that_they_took() {
    const MESSAGE: u64 = 64 * KIB - 256;
    for seed in 0..20 {
        println!("seed {seed}");
        let mut net = Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {}).established();
        net.faults = Faults::ALL;
        for channel in 1..12 {
            for _ in 0..net.rng.usize(..6) {
                let len = net.rng.u64(..MESSAGE);
                net.send(A, B, on(channel), len);
                if net.rng.bool() {
                    net.recv(B, A, on(channel), MESSAGE);
                }
            }
            let (first, second) = if net.rng.bool() { (A, B) } else { (B, A) };
            for (host, peer) in [(first, second), (second, first)] {
                let pause = MS.mul_f64(net.rng.f64() / 4.0);
                net.run_for(pause);
                close(&mut net, host, peer, channel, "");
            }
        }
        net.run_for(2 * SECOND);
        assert_eq!((net.hosts[B].transport.stashed(), net.hosts[B].stashes.len()), (0, 0));

        let sends: Vec<Op> = (0..17).map(|_| net.send(A, B, on(0), MESSAGE)).collect();
        net.run_for(2 * SECOND);
        assert_eq!(sends.iter().filter(|&&send| net.outcome(send) == Some(Ok(MESSAGE))).count(), 16);
        assert_eq!(net.failure_of(B), None);
    }
}
