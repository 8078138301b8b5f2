//! Frames of other shapes: jumbo ones, and IPv6.

use braid_link::LinkChoice::{Auto, Udp, Xdp};
use braid_link::{Envelope, Link, LinkChoice, LinkConfig, LinkError, inspect};

use crate::lab::*;

pub fn set_mtu(hosts: [&Host; 2], mtu: usize) {
    for host in hosts {
        host.sh(&format!("ip link set eth0 mtu {mtu}"));
    }
}

/// Sends each length in turn, and returns how many came by AF_XDP.
pub fn assert_carried(from: &mut Link, to: &mut Link, lens: impl IntoIterator<Item = usize>) -> usize {
    let route = resolved_route(from, to);
    let payloads: Vec<_> = lens.into_iter().map(|len| pattern(len, len)).collect();
    let mut steered = 0;
    for batch in payloads.chunks(50) {
        batch.iter().for_each(|payload| queue(from, payload, envelope(route)));
        flush(from);
        let received = receive(to, batch.len());
        assert!(received.iter().map(|(payload, _)| payload).eq(batch), "{from:?} to {to:?}");
        steered += received.iter().filter(|(_, arrival)| arrival.steered).count();
    }
    steered
}

#[test]
#[ignore = "needs root"]
fn full_datagrams_fit_at_the_mtus_where_the_frames_change() {
    let (a, b) = pair();
    for mtu in [1500, 1778, 1779, 3800, 3826, 3827, 3996, 3997, 7666, 7667, 8092, 8093, 9001] {
        set_mtu([&a, &b], mtu);
        if mtu > MTU && !a.enter(|| inspect(&config(Auto))).unwrap().multi_buffer {
            return assert_jumbo_frames_are_refused(&a, &b);
        }
        assert_eq!(assert_carried(&mut a.open(Xdp), &mut b.open(Xdp), [mtu.min(9000) - 28]), 1, "MTU {mtu}");
        [&a, &b].into_iter().for_each(Host::await_no_program);
    }
}

/// What a kernel without multi-buffer AF_XDP must do.
pub fn assert_jumbo_frames_are_refused(a: &Host, b: &Host) {
    for mtu in [3800, 9000] {
        set_mtu([a, b], mtu);
        assert_no_xdp(|choice| a.try_open(config(choice)), "ip link set eth0 mtu 3498");
    }
}

#[test]
#[ignore = "needs root"]
fn jumbo_datagrams_of_every_length_arrive_whole_and_fill_the_reported_buffer() {
    let (a, b) = pair();
    if !a.enter(|| inspect(&config(Auto))).unwrap().multi_buffer {
        return assert_jumbo_frames_are_refused(&a, &b);
    }
    set_mtu([&a, &b], 9000);
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    assert!(assert_carried(&mut from, &mut to, 0..=8972) == 8973);
    assert_carried(&mut from, &mut b.open(Udp), (1..=8972).rev().step_by(13));
    assert_holds_its_buffer(&mut from, &mut to);
}

/// Sends as much as `to` says that it can hold, before it reads any.
pub fn assert_holds_its_buffer(from: &mut Link, to: &mut Link) {
    let (route, payload) = (resolved_route(from, to), pattern(0, to.info().max_datagram));
    let count = to.info().receive_buffer / payload.len();
    assert!(count >= 64);
    for index in 0..count {
        // Changing the path stops datagrams from being joined, which would make them cheaper to hold.
        queue(from, &payload, Envelope { route, path: index as u8, tos: 0 });
        if index % 64 == 0 {
            // A veth's own ring is short, so let a busy host's softirq thread empty it.
            flush(from);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }
    flush(from);
    receive(to, count);
}

pub fn add_ipv6(host: &Host, ifname: &str, address: &str) {
    host.sh(&format!(
        "cd /proc/sys/net/ipv6/conf/{ifname}; echo 0 >accept_dad; echo 0 >disable_ipv6
         ip addr add {address}/64 dev {ifname} nodad"
    ));
}

pub fn open_towards(host: &Host, choice: LinkChoice, peer: &str) -> Link {
    host.try_open(LinkConfig { route_to: Some(peer.parse().unwrap()), ..config(choice) }).unwrap()
}

fn routed_ipv6() -> (Host, Host, Host) {
    let (a, router, b) = routed(1);
    router.sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    for (host, leg, net) in [(&a, "to-a", "fd00:1"), (&b, "to-b", "fd00:2")] {
        add_ipv6(&router, leg, &format!("{net}::1"));
        add_ipv6(host, "eth0", &format!("{net}::2"));
        host.sh(&format!("ip -6 route add default via {net}::1"));
    }
    (a, router, b)
}

/// A kernel that receives checks the checksums that AF_XDP sent.
#[test]
#[ignore = "needs root"]
fn ipv6_crosses_a_router_between_every_pair_of_links_with_its_marks() {
    let (a, router, b) = routed_ipv6();
    router.sh("nft 'add table ip6 t; add chain ip6 t c { type filter hook forward priority 0; };
                    add rule ip6 t c udp length 108 ip6 dscp != 46 drop'");
    for (sender, receiver) in [(Xdp, Xdp), (Xdp, Udp), (Udp, Xdp), (Udp, Udp)] {
        let (mut from, mut to) = (open_towards(&a, sender, "fd00:2::2"), open_towards(&b, receiver, "fd00:1::2"));
        assert_eq!((from.info().ip.to_string(), from.info().max_datagram), ("fd00:1::2".into(), MTU - 48));
        let steered = assert_carried(&mut from, &mut to, (1..=70).chain([MTU - 48; 30]));
        assert_eq!(steered, if (sender, receiver) == (Xdp, Xdp) { 100 } else { 0 });
        assert_eq!(from.counters().xdp_bytes_sent > 100_000, sender == Xdp);
        let route = route(&mut from, &to);
        for (tos, marked) in [3, 2, 1, 0].map(|ecn| (46 << 2 | ecn, ecn == 3)) {
            send(&mut from, &[0; 100], Envelope { route, path: 3, tos });
            let (_, arrival) = receive(&mut to, 1)[0];
            assert_eq!(arrival.congestion_experienced, marked, "{sender} to {receiver}, TOS {tos}");
            assert_eq!(arrival.source, (from.info().ip, from.source_port(3)).into());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn ipv6_routes_and_neighbours_are_followed_and_may_carry_ipv4() {
    let (a, router, b) = routed_ipv6();
    let (mut from, mut to) = (open_towards(&a, Xdp, "fd00:2::2"), open_towards(&b, Xdp, "fd00:1::2"));
    resolved_route(&mut from, &mut to);
    // The router now drops frames for its old address, which is still the old gateway's.
    router.sh("ip link set to-a address 02:00:00:00:00:77");
    a.sh("ip neigh replace fd00:1::1 dev eth0 lladdr 02:00:00:00:00:66 nud permanent
          ip neigh add fd00:1::9 dev eth0 lladdr 02:00:00:00:00:77 nud permanent
          ip -6 route replace default via fd00:1::9; ip -4 route replace default via inet6 fd00:1::9 dev eth0");
    assert!(carry(&mut from, &mut to).steered);
    assert_says(from.route(B.parse().unwrap(), 9, 9).unwrap_err(), "this end uses IPv6");
    assert!(matches!(from.route("fe80::1".parse().unwrap(), 9, 9), Err(LinkError::NoRoute { .. })));
    drop((from, to));
    assert!(carry(&mut a.open(Xdp), &mut b.open(Xdp)).steered);
    a.sh("ip -4 addr flush dev eth0");
    assert_eq!(a.open(Udp).info().ip.to_string(), "fd00:1::2");
}
