//! What keeps small messages quick: priority, copies, and acknowledgements that ride on replies.

use std::time::Duration;

use crate::net::*;

fn ping_pong(net: &mut Net, rounds: usize) {
    ping_pong_of(net, rounds, 64);
}

fn ping_pong_of(net: &mut Net, rounds: usize, len: u64) {
    for _ in 0..rounds {
        for (from, to) in [(A, B), (B, A)] {
            let [_, recv] = net.start(from, to, tag(0), len);
            assert_eq!(net.wait(recv), Ok(len));
        }
    }
}

#[test]
fn a_small_message_overtakes_a_large_one() {
    let mut net = Net::pair().established();
    let large = net.start(A, B, tag(1), 16 * MIB);
    net.run_for(MS);
    net.transfer(A, B, 100);
    assert!((1..4 * MIB).contains(&net.operation(large[1]).placed.as_ref().unwrap().1));
    net.finish(large);
}

#[test]
fn small_messages_do_not_starve_a_large_one() {
    let mut net = Net::pair().established();
    let small: Vec<_> = (0..400).map(|_| net.start(A, B, tag(1), 32 * KIB)).collect();
    net.transfer(A, B, 100 * KIB);
    assert_eq!(net.outcome(small[399][1]), None);
}

#[test]
fn a_ping_pong_settles_to_one_packet_each_way() {
    let mut net = Net::pair().established();
    ping_pong(&mut net, 10);
    net.log.clear();
    ping_pong(&mut net, 100);
    assert_eq!((net.sent_by(A).count(), net.sent_by(B).count()), (100, 100));
}

/// A pair whose hosts are short of CPU, and so send a small message as one chunk.
fn fast_pair() -> Net {
    let mut net = Net::pair().established();
    net.hosts.iter_mut().for_each(|host| host.transport.on_batch_sent(1, Duration::from_nanos(1)));
    net
}

#[test]
fn a_reply_of_many_packets_carries_the_acknowledgement_in_its_last() {
    let mut net = fast_pair();
    ping_pong_of(&mut net, 30, 32 * KIB);
    net.log.clear();
    ping_pong_of(&mut net, 20, 32 * KIB);
    assert_eq!(net.log.iter().filter(|packet| packet.payload.is_none()).count(), 0);
}

#[test]
fn two_idle_ends_do_not_withhold_each_others_acknowledgements() {
    let mut net = Net::pair().established();
    ping_pong(&mut net, 10);
    // Each end has now just replied, and expects to reply again.
    let (there, back) = (net.start(A, B, tag(1), 64), net.start(B, A, tag(1), 64));
    assert!(net.run_until(MS, |net| net.outcome(there[1]).is_some() && net.outcome(back[1]).is_some()));
    net.run_for(Duration::ZERO);
    let (now, sent) = (net.now, net.log.len());
    assert!(net.hosts[A].transport.on_idle(now) && !net.hosts[A].transport.on_idle(now));
    net.run_for(Duration::ZERO);
    assert_eq!(
        net.log[sent..].iter().map(|packet| (packet.from, packet.payload.is_some())).collect::<Vec<_>>(),
        [(A, false)]
    );
    [there, back].into_iter().for_each(|transfer| net.finish(transfer));
}

#[test]
fn an_announcement_that_crosses_its_receive_gets_a_bare_acknowledgement() {
    let mut net = Net::pair().established();
    let transfer = net.start(A, B, tag(1), MIB);
    assert!(net.run_until(MS, |net| net.sent_by(B).count() == 2));
    let (head, trailer, ack) = (20, 4, 31 + 4 + 7);
    assert_eq!(net.sent_by(B).last().unwrap().len, head + ack + trailer);
    net.finish(transfer);
}

#[test]
fn redundant_copies_go_on_another_path_and_only_while_loss_is_seen() {
    let paths_of_one_message = |net: &mut Net| {
        net.run_for(10 * MS);
        net.log.clear();
        net.transfer(A, B, 64);
        net.data_sent_by(A).map(|packet| packet.path).collect::<Vec<_>>()
    };
    let mut net = Net::pair().established();
    assert_eq!(paths_of_one_message(&mut net).len(), 1);

    net.faults.loss = 0.05;
    net.transfer(A, B, MIB);
    net.heal();
    assert!(matches!(paths_of_one_message(&mut net)[..], [first, second] if first != second));

    net.run_for(10 * SECOND);
    assert_eq!(paths_of_one_message(&mut net).len(), 1);
}

#[test]
fn a_lost_last_packet_is_repeated_within_a_few_round_trips() {
    let mut net = Net::pair().established();
    ping_pong(&mut net, 20);
    let mut first = true;
    net.drop_if(move |packet| packet.payload.is_some() && std::mem::take(&mut first));
    let start = net.now;
    net.transfer(A, B, 64);
    assert!(net.now - start < 10 * 2 * net.latency, "{:?}", net.now - start);
}

#[test]
fn a_burst_of_tiny_messages_is_held_to_a_window_of_packets() {
    let mut net = Net::pair().established();
    net.latency = 2 * MS;
    let burst: Vec<_> = (0..2000).map(|_| net.start(A, B, tag(1), 8)).collect();
    net.run_for(MS);
    assert!((50..100).contains(&net.data_sent_by(A).count()), "{}", net.data_sent_by(A).count());
    burst.into_iter().for_each(|transfer| net.finish(transfer));
}
