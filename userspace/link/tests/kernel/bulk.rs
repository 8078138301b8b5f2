//! What `auto` does with long runs of datagrams.

use std::iter::repeat_n;
use std::thread::sleep;
use std::time::{Duration, Instant};

use braid_link::LinkChoice::{self, Auto, Xdp};
use braid_link::{Envelope, Link};

use crate::lab::*;

const RUN: usize = 18;
const LEN: usize = 3400;

fn put(link: &mut Link, payload: &[u8], envelope: Envelope, bulk: bool) {
    link.send(envelope, bulk, |slot| {
        slot[..payload.len()].copy_from_slice(payload);
        payload.len()
    });
}

/// Sends `count` datagrams and returns whether each arrival was steered. The clock stands still, so any rate is fast.
fn carry_run(from: &mut Link, to: &mut Link, now: Instant, count: usize) -> Vec<bool> {
    let (envelope, payload) = (envelope(route(from, to)), pattern(count, LEN));
    (0..count).for_each(|_| put(from, &payload, envelope, count > 1));
    flush(from);
    let mut steered = Vec::new();
    eventually("the run", || {
        let each = |bytes: &[u8], arrival: braid_link::Arrival| {
            assert_eq!(bytes, payload);
            steered.push(arrival.steered);
        };
        to.receive(now, true, each).unwrap();
        steered.len() == count
    });
    steered
}

fn links(choice: LinkChoice) -> Option<(Link, Link, Host, Host)> {
    let (a, b) = pair()?;
    let (mut from, mut to) = (a.open(choice), b.open(choice));
    resolved_route(&mut from, &mut to);
    Some((from, to, a, b))
}

#[test]
fn only_auto_sends_bulk_through_the_kernel_and_a_path_keeps_its_order() {
    for (choice, through_kernel) in [(Auto, RUN * LEN + 64), (Xdp, 0)] {
        let Some((mut from, mut to, _a, _b)) = links(choice) else { return };
        let (envelope, before) = (envelope(route(&mut from, &to)), from.counters().kernel_bytes_sent);
        let payloads: Vec<_> = [64].into_iter().chain([LEN; RUN]).chain([64]).map(|len| pattern(len, len)).collect();
        payloads.iter().for_each(|payload| put(&mut from, payload, envelope, payload.len() == LEN));
        flush(&mut from);
        let received = receive(&mut to, payloads.len());
        assert!(received.iter().map(|(payload, _)| payload).eq(&payloads));
        assert!(received.iter().all(|(_, arrival)| arrival.steered));
        assert_eq!(from.counters().kernel_bytes_sent - before, through_kernel as u64);
    }
}

#[test]
fn the_program_leaves_a_veth_during_bulk_and_returns_for_small_datagrams() {
    let Some((mut from, mut to, _a, b)) = links(Auto) else { return };
    let (mut steered, now) = (to.counters().xdp_redirected, Instant::now());
    for _ in 0..2 {
        for (count, ends_steered) in [(RUN, false), (1, true)] {
            // By the last of these a change has begun, which another thread makes.
            let pauses = repeat_n(Duration::ZERO, 2000).chain(repeat_n(Duration::from_millis(100), 100));
            let mut runs = pauses.map(sleep).map(|()| carry_run(&mut from, &mut to, now, count));
            let changed = |run: Vec<bool>| {
                steered += run.iter().filter(|&&steered| steered).count() as u64;
                run[0] == ends_steered
            };
            assert!(b.enter(|| runs.any(changed)));
            eventually("the kernel to follow", || b.has_program() == ends_steered);
            assert_eq!(to.counters().xdp_redirected, steered);
        }
    }
}

#[test]
fn the_program_stays_if_xdp_was_asked_for_or_it_could_not_be_put_back() {
    for (choice, is_inside) in [(Xdp, true), (Auto, false)] {
        let Some((mut from, mut to, a, b)) = links(choice) else { return };
        let now = Instant::now();
        let all_steered = || (0..200).all(|_| !carry_run(&mut from, &mut to, now, RUN).contains(&false));
        assert!(if is_inside { &b } else { &a }.enter(all_steered) && b.has_program());
    }
}
