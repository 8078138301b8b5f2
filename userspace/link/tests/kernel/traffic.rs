//! What holds for datagrams between every pair of links.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use braid_link::LinkChoice::{Udp, Xdp};
use braid_link::{Envelope, Link};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::lab::*;

/// Runs `test` with a sender and a receiver of each kind, and the sender's host.
fn for_each_mix(test: impl Fn(&mut Link, &mut Link, &Host)) {
    for (sender, receiver) in [(Xdp, Xdp), (Xdp, Udp), (Udp, Xdp), (Udp, Udp)] {
        let (a, b) = pair();
        println!("{sender} to {receiver}");
        test(&mut a.open(sender), &mut b.open(receiver), &a);
    }
}

#[test]
#[ignore = "needs root"]
fn datagrams_of_every_size_arrive_whole_and_are_counted() {
    for_each_mix(|from, to, _| {
        let route = resolved_route(from, to);
        let largest = from.info().max_datagram;
        assert_eq!((largest, from.slot().unwrap().len()), (MTU - 28, MTU - 28));
        let lens = [1, 17, 64, 64, 64, 63, 64, 1472].into_iter().chain([largest; 40]).chain([5, 1]);
        let payloads: Vec<_> = lens.enumerate().map(|(seed, len)| pattern(seed, len)).collect();
        // More than the rings and the staging buffer hold, so that every frame is used again.
        for _ in 0..100 {
            payloads.iter().for_each(|payload| queue(from, payload, envelope(route)));
            flush(from);
            assert!(receive(to, payloads.len()).iter().map(|(payload, _)| payload).eq(&payloads));
        }
        let bytes = (100 * payloads.concat().len() + b"one datagram".len()) as u64;
        let (sent, received) = (from.counters(), to.counters());
        assert_eq!(sent.xdp_bytes_sent + sent.kernel_bytes_sent, bytes);
        assert_eq!(received.xdp_bytes_received + received.kernel_bytes_received, bytes);
    });
}

#[test]
#[ignore = "needs root"]
fn the_reported_receive_buffer_holds_its_bytes_unread() {
    for_each_mix(|from, to, _| (0..2).for_each(|_| crate::frames::assert_holds_its_buffer(from, to)));
}

#[test]
#[ignore = "needs root"]
fn only_both_ecn_bits_mean_congestion() {
    for_each_mix(|from, to, _| {
        let route = resolved_route(from, to);
        for tos in [0, 1, 2, 3, 0xb8, 0xbb] {
            (0..3).for_each(|_| queue(from, &[tos; 100], Envelope { route, path: 0, tos }));
        }
        flush(from);
        for (payload, arrival) in receive(to, 18) {
            assert_eq!(arrival.congestion_experienced, payload[0] & 3 == 3, "TOS {}", payload[0]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_router_sees_the_tos_and_its_mark_reaches_the_receiver() {
    for choice in [Xdp, Udp] {
        let (a, router, b) = routed(1);
        router.sh("nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; };
                        add rule ip t c ip dscp 46 ip ecn ect0 ip frag-off 0x4000 ip ecn set ce'");
        let (mut from, mut to) = (a.open(choice), b.open(choice));
        let route = resolved_route(&mut from, &mut to);
        for (tos, marked) in [(46 << 2 | 2, true), (46 << 2, false), (2, false)] {
            send(&mut from, b"mark me", Envelope { route, path: 0, tos });
            let (_, arrival) = receive(&mut to, 1)[0];
            assert_eq!((arrival.congestion_experienced, arrival.steered), (marked, choice == Xdp));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn each_path_is_its_own_source_port_whichever_way_it_is_sent() {
    for_each_mix(|from, to, _| {
        let first = carry(from, to).source;
        let route = resolved_route(from, to);
        (0..=255).for_each(|path| send(from, &[path], Envelope { route, path, tos: 0 }));
        let mut received = receive(to, 256);
        received.sort_by_key(|(payload, _)| payload[0]);
        let sources: Vec<_> = received.iter().map(|(_, arrival)| arrival.source).collect();
        assert_eq!(sources.iter().collect::<HashSet<_>>().len(), from.info().paths);
        assert!(sources.chunks(from.info().paths).all(|round| round == &sources[..round.len()]));
        assert_eq!((sources[0], first.ip()), (first, from.info().ip));
    });
}

#[test]
#[ignore = "needs root"]
fn a_full_link_offers_no_slot_until_it_is_flushed() {
    for_each_mix(|from, to, _| {
        let route = resolved_route(from, to);
        let mut queued = 0;
        while from.slot().is_some() {
            from.commit(1000, envelope(route));
            queued += 1;
        }
        assert!(queued >= 64 && from.has_unsent());
        flush(from);
        eventually("a slot", || from.slot().is_some());
    });
}

#[test]
#[ignore = "needs root"]
#[allow(unsafe_code)]
fn an_arrival_wakes_a_sleeper_and_a_thorough_receive_quiets_every_descriptor() {
    let any_readable = |link: &Link| {
        // SAFETY: the link keeps its descriptors open.
        let descriptors = link.descriptors().into_iter().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let mut polls: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut polls, PollTimeout::ZERO).unwrap() > 0
    };
    for_each_mix(|from, to, _| {
        let route = resolved_route(from, to);
        drain(to);
        assert!(!any_readable(to));
        send(from, b"wake up", envelope(route));
        eventually("a readable descriptor", || any_readable(to));
        assert_eq!(drain(to).len(), 1);
        assert!(!any_readable(to));
    });
}

#[test]
#[ignore = "needs root"]
fn a_caller_that_is_never_thorough_still_gets_everything() {
    for_each_mix(|from, to, _| {
        let route = route(from, to);
        for _ in 0..3 {
            send(from, b"hello", envelope(route));
            eventually("the datagram", || to.receive(Instant::now(), false, |_, _| {}).unwrap() == 1);
            from.receive(Instant::now(), false, |_, _| {}).unwrap();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn passing_trouble_is_no_error_and_traffic_resumes() {
    let firewall = "nft 'add table ip t; add chain ip t c { type filter hook output priority 0; policy drop; }'";
    let troubles = [
        ("ip link set eth0 down", "ip link set eth0 up"),
        ("ip link set eth0 mtu 1000", "ip link set eth0 mtu 3498"),
        ("ip route add blackhole 198.18.0.2", "ip route del 198.18.0.2"),
        ("ip route add unreachable 198.18.0.2", "ip route del 198.18.0.2"),
        (firewall, "nft flush ruleset"),
    ];
    for_each_mix(|from, to, host| {
        let route = resolved_route(from, to);
        for (round, (trouble, cure)) in troubles.into_iter().enumerate() {
            host.sh(trouble);
            for _ in 0..2 {
                (0..3).for_each(|_| queue(from, &[0; 2000], envelope(route)));
                from.flush().unwrap();
                drain(from);
            }
            host.sh(cure);
            eventually(&format!("traffic after `{cure}`"), || {
                drain(from);
                send(from, &[round as u8], envelope(route));
                drain(to).iter().any(|(payload, _)| payload == &[round as u8])
            });
        }
    });
}
