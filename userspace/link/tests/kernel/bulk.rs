//! Which way each path takes, and which queues a link receives on.

use braid_link::LinkChoice::{Auto, Xdp};
use braid_link::{Envelope, LinkConfig};

use crate::lab::*;
use crate::processes::Office;

#[test]
#[ignore = "needs root"]
fn under_auto_the_odd_paths_go_through_the_kernel_to_the_plain_port_whatever_they_carry() {
    for choice in [Auto, Xdp] {
        let (a, b) = pair();
        let (mut from, mut to) = (a.open(choice), b.open(choice));
        let route = resolved_route(&mut from, &mut to);
        let payloads: Vec<_> = [64].into_iter().chain([3400; 18]).chain([64]).map(|len| pattern(len, len)).collect();
        for path in 0..4 {
            for payload in &payloads {
                from.send(Envelope { route, path, tos: 0 }, |slot| {
                    slot[..payload.len()].copy_from_slice(payload);
                    payload.len()
                });
            }
            flush(&mut from);
            let received = receive(&mut to, payloads.len());
            assert!(received.iter().map(|(payload, _)| payload).eq(&payloads));
            assert!(received.iter().all(|(_, arrival)| arrival.steered == (choice == Xdp || path % 2 == 0)));
        }
        assert_eq!(to.counters().xdp_other_queue, 0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_stale_neighbour_is_checked_without_a_datagram_leaving_its_way() {
    let (a, b) = pair();
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    resolved_route(&mut from, &mut to);
    a.sh(&format!("ip neighbour change {B} dev eth0 nud stale"));
    assert!(carry(&mut from, &mut to).steered);
    assert!(!a.sh("ip neighbour show").contains("STALE"));
}

#[test]
#[ignore = "needs root"]
fn a_link_takes_only_the_queues_that_braid_was_given_and_with_all_of_them_every_path_is_steered() {
    for by_agent in [false, true] {
        let (a, _router, b) = routed(4);
        let (office, mut from) = (Office::new(), sprayer(&a));
        let _agent = by_agent.then(|| office.agent(&b));
        b.enter(|| {
            become_user(if by_agent { NOBODY } else { 0 }, &[]);
            let open = |queues| braid_link::Link::open(&LinkConfig { queues: Some(queues), ..office.config(Xdp) });
            assert_says(open(4..=7).unwrap_err(), "--queues names none of its queues, which are 0-3");
            let mut some = open(2..=7).unwrap();
            some.add_queue().unwrap();
            assert_eq!((some.info().queue, some.info().queues), (Some(2), 2));
            assert_says(some.add_queue().unwrap_err(), "no queue is free among those in --queues");
            drop(some);

            let mut all = open(0..=255).unwrap();
            (1..4).for_each(|_| eventually("a queue", || all.add_queue().is_ok()));
            let route = route(&mut from, &all);
            spray(&mut from, route);
            assert!(receive(&mut all, SPRAY).iter().all(|(_, arrival)| arrival.steered));
            assert_eq!(all.counters().xdp_redirected, SPRAY as u64);
        });
    }
}
