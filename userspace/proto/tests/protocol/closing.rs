//! How a connection ends, and what each end learns.

use braid_proto::Failure;
use braid_proto::limits::CAUSE_MAX;
use braid_proto::policy::{Balancing, Congestion};

use crate::net::*;

fn peer_closed(cause: &str) -> Result<u64, Failure> {
    Err(Failure::PeerClosed { cause: cause.into() })
}

#[test]
fn a_close_fails_both_ends_with_its_cause() {
    let mut net = Net::with(3, |_, _| {});
    let ([send, recv], other) = (net.start(A, B, tag(0), 8 * MIB), net.recv(C, A, tag(0), 1));
    net.run_for(MS);
    net.faults = Faults::ALL;
    net.close(A, "out of memory");
    assert_eq!(net.outcome(send), Some(Err(Failure::Closed { cause: "out of memory".into() })));
    assert_eq!((net.wait(recv), net.wait(other)), (peer_closed("out of memory"), peer_closed("out of memory")));
    assert!(net.run_until(SECOND, |net| net.hosts[A].transport.is_closed()));
    net.run_for(SECOND);
    net.log.clear();
    net.run_for(2 * TIMEOUT);
    assert!(net.log.is_empty() && net.hosts.iter().all(|host| host.transport.deadline().is_none()));
}

#[test]
fn a_cause_is_cut_at_a_character_and_cannot_steer_a_terminal() {
    let mut net = Net::pair().established();
    let recv = net.recv(B, A, tag(0), 1);
    net.close(A, &format!("\x1b{}", "é".repeat(CAUSE_MAX)));
    assert_eq!(net.wait(recv), peer_closed(&format!(" {}", "é".repeat(CAUSE_MAX / 2 - 1))));
}

#[test]
fn a_send_succeeds_when_its_acknowledgement_is_lost_and_the_receiver_closes() {
    let mut net = Net::pair().established();
    let ops = net.start(A, B, tag(0), 10 * KIB);
    net.drop_if(|packet| packet.from == B);
    net.wait(ops[1]).unwrap();
    net.run_for(MS);
    net.close(B, "");
    net.run_for(MS);
    net.heal();
    net.finish(ops);
}

#[test]
fn a_send_succeeds_when_the_receiver_closes_at_once_on_a_network_that_reorders() {
    for seed in 0..300 {
        println!("seed {seed}");
        let mut net = Net::build(2, seed, Congestion::default(), Balancing::default(), |_, _| {}).established();
        net.faults = Faults::ALL;
        let ops = net.start(A, B, tag(0), 100 * KIB);
        net.wait(ops[1]).unwrap();
        net.close(B, "");
        net.finish(ops);
    }
}

#[test]
fn a_send_that_arrives_after_the_close_is_not_reported_delivered() {
    let mut net = Net::pair().established();
    net.drop_if(|packet| packet.from == B);
    net.close(B, "");
    let send = net.send(A, B, tag(0), 10);
    net.run_for(MS);
    net.heal();
    assert_eq!(net.wait(send), peer_closed(""));
}

#[test]
fn a_close_ends_soon_though_nobody_acknowledges_it() {
    for mut net in [Net::pair().established(), Net::pair()] {
        net.connect(A, B);
        net.drop_if(|packet| packet.from == B);
        net.close(A, "");
        assert!(!net.hosts[A].transport.is_closed());
        assert!(net.run_until(SECOND, |net| net.hosts[A].transport.is_closed()));
    }
}

#[test]
fn ends_that_close_at_once_both_finish() {
    for mut net in [Net::pair().established(), Net::pair()] {
        net.start(A, B, tag(0), 10);
        net.close(A, "");
        net.close(B, "");
        assert!(net.run_until(SECOND, |net| net.hosts.iter().all(|host| host.transport.is_closed())));
    }
}

#[test]
fn whole_messages_can_still_be_received_after_the_peer_closed() {
    let mut net = Net::pair().established();
    let sends = [0, 50 * KIB].map(|len| net.send(A, B, tag(0), len));
    sends.into_iter().for_each(|send| drop(net.wait(send)));
    net.drop_if(|packet| packet.payload.as_ref().is_some_and(|payload| payload.offset == 0));
    net.send(A, B, tag(0), 10 * KIB);
    net.run_for(MS);
    net.close(A, "");
    net.run_for(2 * TIMEOUT);

    for send in sends {
        let recv = net.recv(B, A, tag(0), MIB);
        net.finish([send, recv]);
    }
    let partial = net.recv(B, A, tag(0), MIB);
    assert_eq!(net.outcome(partial), Some(peer_closed("")));
    assert_eq!((net.hosts[B].transport.stashed(), net.hosts[B].stashes.len()), (0, 0));
}

#[test]
fn a_peer_that_connects_after_the_close_is_told_the_cause() {
    let mut net = Net::pair();
    net.close(B, "bad input");
    let send = net.send(A, B, tag(0), 10);
    assert_eq!(net.wait(send), peer_closed("bad input"));
}

#[test]
fn a_new_peer_frees_connections_that_are_over_but_not_their_outcome_or_messages() {
    for leaves_a_message in [false, true] {
        let mut net = Net::with(3, |_, _| {}).established();
        let left = leaves_a_message.then(|| net.send(B, A, tag(0), 10));
        net.run_for(SECOND);
        net.close(B, "done");
        net.run_for(SECOND);
        net.transfer(A, C, 10);
        let old = net.connect(A, B);
        assert_eq!(net.hosts[A].transport.report(old).paths.is_empty(), !leaves_a_message);
        if let Some(send) = left {
            let recv = net.recv(A, B, tag(0), 10);
            net.finish([send, recv]);
        }
        let late = [net.send(A, B, tag(0), 10), net.recv(A, B, tag(0), 10)];
        assert_eq!(late.map(|op| net.wait(op)), [peer_closed("done"), peer_closed("done")]);
    }
}
