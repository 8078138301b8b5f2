//! How the XDP link follows the kernel's routes and neighbours.

use braid_link::LinkChoice::{Udp, Xdp};
use braid_link::{Link, LinkError, LinkState, Route};

use crate::lab::*;

#[test]
#[ignore = "needs root"]
fn the_kernel_sends_only_until_the_neighbour_is_resolved() {
    let (a, b) = pair();
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    assert_eq!([(); 3].map(|()| carry(&mut from, &mut to).steered), [false, true, true]);
    a.sh("ip neigh flush all");
    assert_eq!([(); 2].map(|()| carry(&mut from, &mut to).steered), [false, true]);
    assert_eq!(route(&mut from, &to), route(&mut from, &to));
}

#[test]
#[ignore = "needs root"]
fn frames_cross_a_gateway() {
    let (a, _router, b) = routed(1);
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    assert_eq!([(); 2].map(|()| carry(&mut from, &mut to).steered), [false, true]);
}

#[test]
#[ignore = "needs root"]
fn a_changed_gateway_address_is_followed() {
    let (a, router, b) = routed(1);
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    resolved_route(&mut from, &mut to);
    // The router now drops frames for its old address.
    router.sh("ip link set to-a address 02:00:00:00:00:77");
    a.sh("ip neigh replace 198.18.1.1 dev eth0 lladdr 02:00:00:00:00:77 nud permanent");
    assert!(carry(&mut from, &mut to).steered);
}

#[test]
#[ignore = "needs root"]
fn a_neighbour_that_changes_without_a_word_is_found_again() {
    let (a, router, b) = routed(1);
    a.sh("cd /proc/sys/net/ipv4/neigh/eth0
          echo 200 >base_reachable_time_ms; echo 0 >delay_first_probe_time; echo 50 >retrans_time_ms");
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    let route = resolved_route(&mut from, &mut to);
    router.sh("ip link set to-a address 02:00:00:00:00:77");
    eventually("frames for the new address", || {
        drain(&mut from);
        send(&mut from, b"anyone there", envelope(route));
        drain(&mut to).iter().any(|(_, arrival)| arrival.steered)
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_routed_by_another_interface_is_reached_through_the_kernel() {
    let (a, b) = pair();
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    resolved_route(&mut from, &mut to);
    cable((&a, "eth1", "198.18.9.1"), (&b, "eth1", "198.18.9.2"), 1);
    b.sh("echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter");
    a.sh(&format!("ip route add {B} via 198.18.9.2"));
    assert_eq!([(); 2].map(|()| carry(&mut from, &mut to).steered), [false, false]);
    a.sh(&format!("ip route del {B}"));
    assert!(carry(&mut from, &mut to).steered);
}

#[test]
#[ignore = "needs root"]
fn a_peer_on_this_host_is_reached_through_the_kernel() {
    let (a, _b) = pair();
    let (mut xdp, mut udp) = (a.open(Xdp), a.open(Udp));
    for _ in 0..2 {
        carry(&mut xdp, &mut udp);
        carry(&mut udp, &mut xdp);
    }
    assert_eq!(xdp.counters().xdp_bytes_sent, 0);
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_cannot_be_addressed_is_an_error() {
    let (a, _b) = pair();
    for choice in [Xdp, Udp] {
        let mut link = a.open(choice);
        let mut refusal = |ip: &str, port| link.route(ip.parse().unwrap(), port, port).unwrap_err();
        assert!(matches!(refusal("198.19.0.1", 9), LinkError::NoRoute { .. }));
        assert!(matches!(refusal("198.18.0.255", 9), LinkError::NoRoute { .. }));
        assert!(matches!(refusal("fd00::1", 9), LinkError::Ipv6(_)));
        assert!(matches!(refusal("0.0.0.0", 9), LinkError::Config(_)));
        assert!(matches!(refusal(B, 0), LinkError::Config(_)));
    }
}

#[test]
#[ignore = "needs root"]
fn a_silent_neighbour_does_not_hold_up_other_peers() {
    let (a, b) = pair();
    // The kernel then keeps everything for the missing neighbour, until the socket is full.
    a.sh("cd /proc/sys/net/ipv4/neigh/eth0; echo 100000000 >unres_qlen_bytes; echo 100000 >retrans_time_ms");
    let (mut from, mut to) = (a.open(Udp), b.open(Udp));
    let nobody = from.route("198.18.0.9".parse().unwrap(), 9, 9).unwrap();
    (0..2000).for_each(|_| queue(&mut from, &[0; 3000], braid_link::Envelope { path: 1, ..envelope(nobody) }));
    carry(&mut from, &mut to);
    assert!(from.counters().kernel_bytes_sent < 2000 * 3000, "the socket never filled");
}

/// Sends more than any ring holds, as an engine would, and returns the errors.
fn flood(link: &mut Link, route: Route) -> Vec<LinkError> {
    let mut errors = Vec::new();
    for _ in 0..2000 {
        link.slot().expect("a link that is down has room")[0] = 0;
        link.commit(1, envelope(route));
        errors.extend(link.flush().err());
        assert!(!link.has_unsent());
    }
    drain(link);
    errors
}

#[test]
#[ignore = "needs root"]
fn a_link_that_is_down_drops_and_recovers_and_its_removal_is_one_error() {
    for choice in [Xdp, Udp] {
        let (a, b) = pair();
        let (mut from, mut to) = (a.open(choice), b.open(Xdp));
        let route = resolved_route(&mut from, &mut to);
        assert_eq!(from.state(), LinkState::Up);
        a.sh("ip link set eth0 down");
        assert!(flood(&mut from, route).is_empty());
        eventually("both ends to be down", || [from.state(), to.state()] == [LinkState::Down; 2]);
        a.sh("ip link set eth0 up");
        eventually("traffic by the way that it came before", || {
            drain(&mut from);
            send(&mut from, b"back", envelope(route));
            drain(&mut to).iter().any(|(payload, arrival)| payload == b"back" && arrival.steered == (choice == Xdp))
        });
        a.sh("ip link del eth0");
        assert!(matches!(&flood(&mut from, route)[..], [LinkError::Removed(name)] if name == "eth0"));
        assert!(flood(&mut from, route).is_empty());
        assert_eq!(from.state(), LinkState::Removed);
    }
}
