//! A live peer is never given up, and a dead one always is, in bounded time.

use std::time::Duration;

use braid_proto::policy::{Balancing, Congestion};
use braid_proto::{ConnectionId, Failure};

use crate::net::*;

#[test]
fn keep_alives_keep_a_quiet_peer_alive_under_loss() {
    let mut net = Net::pair().established();
    net.faults = Faults { loss: 0.3, ..Faults::ALL };
    let recv = net.recv(B, A, tag(0), MIB);
    net.run_for(100 * TIMEOUT);
    let send = net.send(A, B, tag(0), MIB);
    net.finish([send, recv]);
}

#[test]
fn an_idle_connection_sends_only_keep_alives() {
    for &cc in Congestion::ALL {
        let mut net = Net::build(2, 1, cc, Balancing::default(), |_, _| {});
        net.faults = Faults::ALL;
        net.transfer(A, B, MIB);
        net.heal();
        net.send(A, B, tag(1), MIB);
        net.run_for(SECOND);
        net.log.clear();
        net.run_for(10 * TIMEOUT);
        // Eight pings in each time-out, from one end or both, with their answers and a few pings on those.
        assert!((80..=360).contains(&net.log.len()), "{cc}: {} packets", net.log.len());
        assert!(net.log.iter().all(|packet| packet.payload.is_none() && packet.len < 200));
    }
}

#[test]
fn a_dead_peer_fails_its_operations_within_the_time_out_and_spares_the_others() {
    let mut net = Net::with(3, |_, _| {}).established();
    let [send, _] = net.start(A, B, tag(0), 8 * MIB);
    let ops = [send, net.send(A, B, tag(1), MIB), net.recv(A, B, tag(0), 10)];
    net.transfer(A, C, 10);
    net.hosts[B].stopped = true;

    net.run_for(TIMEOUT - 10 * MS);
    assert_eq!(net.failure_of(A), None);
    net.run_for(20 * MS);
    let later = [false, true].map(|is_receive| net.add(A, 1, is_receive));
    net.hosts[A].transport.send(ConnectionId(0), tag(0), 1, later[0].id);
    net.hosts[A].transport.recv(ConnectionId(0), tag(0), 1, later[1].id);
    net.hosts[A].handle_events(net.now, &[]);
    for op in ops.into_iter().chain(later) {
        assert_eq!(net.outcome(op), Some(Err(Failure::Silent { waited: TIMEOUT })));
    }
    net.transfer(A, C, MIB);
    assert_eq!(net.hosts[A].ended.len(), 1);
}

#[test]
fn blocked_udp_is_unreachable_within_the_time_out() {
    for blocked in [|_: &Packet| true, |packet: &Packet| packet.from == A, |packet: &Packet| packet.from == B] {
        let mut net = Net::pair();
        net.drop_if(blocked);
        let ops = net.start(A, B, tag(0), 10);
        net.run_for(TIMEOUT + MS);
        ops.into_iter().for_each(|op| assert_eq!(net.outcome(op), Some(Err(Failure::Unreachable { waited: TIMEOUT }))));
    }
}

#[test]
fn a_connection_times_out_even_if_the_link_never_takes_a_packet() {
    let mut net = Net::pair();
    let send = net.send(A, B, tag(0), 10);
    let host = &mut net.hosts[A];
    while let Some(deadline) = host.transport.deadline() {
        host.transport.on_timeout(deadline);
        host.handle_events(deadline, &[]);
    }
    assert_eq!(net.outcome(send), Some(Err(Failure::Unreachable { waited: TIMEOUT })));
}

#[test]
fn blocking_one_way_fails_both_ends_within_one_time_out() {
    let mut net = Net::pair().established();
    net.drop_if(|packet| packet.from == A);
    let (hears, deaf) = (net.recv(A, B, tag(0), 10), net.recv(B, A, tag(0), 10));
    net.run_for(TIMEOUT + MS);
    assert_eq!(net.outcome(deaf), Some(Err(Failure::Silent { waited: TIMEOUT })));
    let told = net.outcome(hears);
    assert!(matches!(&told, Some(Err(Failure::PeerAbandoned { cause })) if cause.contains("both ways")), "{told:?}");
}

#[test]
fn a_transfer_outlasts_an_outage_of_three_seconds() {
    for &cc in Congestion::ALL {
        let mut net = Net::build(2, 1, cc, Balancing::default(), |_, _| {}).established();
        let transfers = [net.start(A, B, tag(0), 4 * MIB), net.start(B, A, tag(0), 4 * MIB)];
        net.run_for(MS);
        net.drop_if(|_| true);
        net.log.clear();
        net.run_for(3 * SECOND);
        assert!(net.log.len() < 2000, "{cc} sent {} packets into the outage", net.log.len());
        net.heal();
        let healed = net.now;
        transfers.into_iter().for_each(|ops| net.finish(ops));
        assert!(net.now - healed < SECOND, "{cc} took {:?} to recover", net.now - healed);
    }
}

#[test]
fn hosts_that_were_suspended_together_do_not_blame_each_other() {
    let mut net = Net::pair().established();
    let ops = net.start(A, B, tag(0), 4 * MIB);
    net.run_for(MS);
    let gap = Duration::from_secs(60);
    net.hosts.iter_mut().for_each(|host| host.stopped = true);
    net.run_for(gap);
    for host in &mut net.hosts {
        host.stopped = false;
        host.transport.on_polling_gap(net.now, gap);
    }
    net.finish(ops);
}

#[test]
fn a_peer_that_owes_an_answer_is_reported_and_one_that_is_only_idle_is_not() {
    let mut net = Net::pair().established();
    net.run_for(10 * TIMEOUT);
    assert_eq!(net.hosts[A].overdue_since, None);
    net.hosts[B].stopped = true;
    let stopped = net.now;
    net.run_for(1400 * MS);
    assert!(net.hosts[A].overdue_since.is_some_and(|since| since >= stopped));
}

#[test]
fn silence_that_is_excused_does_not_count() {
    for mut net in [Net::pair(), Net::pair().established()] {
        let ops = net.start(A, B, tag(0), 4 * MIB);
        net.hosts[B].stopped = true;
        for _ in 0..10 {
            net.run_for(TIMEOUT / 2);
            net.hosts[A].transport.restart_timeout(net.now, ConnectionId(0));
        }
        net.hosts[B].stopped = false;
        net.hosts[B].transport.on_polling_gap(net.now, 5 * TIMEOUT);
        net.finish(ops);
    }
}

#[test]
fn a_refusal_ends_a_connection_at_once_unless_the_peer_answers() {
    let mut net = Net::pair().established();
    let recv = net.recv(A, B, tag(0), 10);
    for (stopped, outcome) in [(false, None), (true, Some(Err(Failure::Gone)))] {
        net.hosts[B].stopped = stopped;
        net.hosts[A].transport.on_refusal(net.now, ConnectionId(0));
        net.run_for(25 * MS);
        assert_eq!(net.outcome(recv), outcome);
    }
}
