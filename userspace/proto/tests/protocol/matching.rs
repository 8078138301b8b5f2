//! Which receive gets which message, and what unmatched messages may cost.

use braid_proto::limits::{EAGER_MAX, EAGER_OVERHEAD, STREAMS_MAX};
use braid_proto::{Failure, Stream};

use crate::net::*;

#[test]
fn messages_match_in_posting_order_though_later_ones_arrive_first() {
    let mut net = Net::pair();
    net.faults = Faults::ALL;
    let sends = [MIB, 5, 0, 200 * KIB, EAGER_MAX, 6].map(|len| net.send(A, B, tag(3), len));
    assert_eq!(net.wait(sends[5]), Ok(6));
    assert_eq!(net.outcome(sends[0]), None);
    let recvs = sends.map(|_| net.recv(B, A, tag(3), MIB));
    sends.into_iter().zip(recvs).for_each(|(send, recv)| net.finish([send, recv]));
}

#[test]
fn channels_and_peers_with_the_same_tag_are_independent() {
    let mut net = Net::with(3, |_, _| {});
    let sources = [(A, 0), (A, 1), (C, 0), (C, u32::MAX)].map(|(from, channel)| (from, Stream { channel, tag: 9 }));
    let sends = sources.map(|(from, stream)| net.send(from, B, stream, 500));
    net.run_for(10 * MS);
    for ((from, stream), send) in sources.into_iter().zip(sends).rev() {
        let recv = net.recv(B, from, stream, 500);
        net.finish([send, recv]);
    }
}

#[test]
fn an_unmatched_tag_never_blocks_another() {
    let mut net = Net::pair();
    let unmatched: Vec<Op> = [EAGER_MAX; 40].into_iter().chain([MIB]).map(|len| net.send(A, B, tag(1), len)).collect();
    for len in [0, 100, EAGER_MAX, MIB] {
        net.transfer(A, B, len);
    }
    assert_eq!(net.outcome(unmatched[39]), None, "the credit should have run out");
    for send in unmatched {
        let recv = net.recv(B, A, tag(1), MIB);
        net.finish([send, recv]);
    }
}

#[test]
fn credit_bounds_what_is_stashed_and_comes_back() {
    for len in [0, 1000, EAGER_MAX] {
        let cost = len + EAGER_OVERHEAD;
        let mut net = Net::with(2, |_, settings| settings.eager_credit = (10 * cost + 100) as u32);
        net.faults = Faults::ALL;
        for _ in 0..3 {
            let sends: Vec<Op> = (0..25).map(|_| net.send(A, B, tag(0), len)).collect();
            net.run_for(SECOND);
            assert_eq!(sends.iter().filter(|&&send| net.outcome(send).is_some()).count(), 10);
            assert_eq!(net.hosts[B].transport.stashed(), 10 * cost);
            for send in sends {
                let recv = net.recv(B, A, tag(0), len);
                net.finish([send, recv]);
            }
            assert_eq!((net.hosts[B].transport.stashed(), net.hosts[B].stashes.len()), (0, 0));
        }
    }
}

#[test]
fn an_endpoint_that_gives_no_credit_still_receives() {
    let mut net = Net::with(2, |_, settings| settings.eager_credit = 0);
    net.faults = Faults::ALL;
    [0, 1, EAGER_MAX].into_iter().for_each(|len| net.transfer(A, B, len));
}

#[test]
fn a_receive_takes_over_a_message_that_is_half_stashed() {
    let mut net = Net::pair().established();
    net.drop_if(|packet| packet.payload.as_ref().is_some_and(|payload| payload.offset / 1408 % 3 == 1));
    let send = net.send(A, B, tag(0), 20 * KIB);
    net.run_for(MS);
    let recv = net.recv(B, A, tag(0), 20 * KIB);
    assert!((1..20 * KIB).contains(&net.operation(recv).placed.as_ref().unwrap().1));
    net.heal();
    net.finish([send, recv]);
}

#[test]
fn a_message_that_is_too_long_fails_both_ends_and_the_stream_goes_on() {
    for capacity in [0, 100, MIB - 1] {
        let mut net = Net::pair();
        let (send, recv) = (net.send(A, B, tag(0), MIB), net.recv(B, A, tag(0), capacity));
        let next = net.start(A, B, tag(0), 200 * KIB);
        let failure = Err(Failure::TooLong { message: MIB, capacity });
        assert_eq!((net.wait(send), net.wait(recv)), (failure.clone(), failure));
        assert_eq!(net.operation(recv).placed.as_ref().unwrap().1, 0);
        net.finish(next);
    }
}

#[test]
fn an_eager_message_that_is_too_long_fails_its_receive_and_returns_its_credit() {
    let mut net = Net::with(2, |_, settings| settings.eager_credit = 2000);
    for _ in 0..3 {
        let send = net.send(A, B, tag(0), 1500);
        assert_eq!(net.wait(send), Ok(1500));
        let recv = net.recv(B, A, tag(0), 1499);
        assert_eq!(net.wait(recv), Err(Failure::TooLong { message: 1500, capacity: 1499 }));
        net.transfer(A, B, 1);
    }
}

#[test]
fn a_stream_past_the_limit_is_refused_and_the_others_go_on() {
    let mut net = Net::pair().established();
    for index in 1..STREAMS_MAX as u32 {
        net.recv(B, A, tag(index), 0);
    }
    net.transfer(A, B, 1);
    let refused = net.recv(B, A, tag(u32::MAX), 0);
    assert_eq!(net.outcome(refused), Some(Err(Failure::TooManyStreams)));
    net.transfer(A, B, MIB);
}
