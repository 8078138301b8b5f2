//! Which of two NICs datagrams leave by.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;

use braid_link::LinkChoice::{self, Udp, Xdp};
use braid_link::{Envelope, Link, LinkConfig, reverse_path_fault};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, socket};

use crate::frames::add_ipv6;
use crate::lab::*;

const FAR: [&str; 2] = ["198.18.2.2", "fd00:2::2"];
const DATAGRAM: usize = 1200;
const PATHS: u8 = 32;

/// The first host's default route is by `eth0`, and its `eth1` has more specific ones to the second, by the same router.
fn two_ways() -> (Host, Host, Host) {
    let (a, router, b) = routed(1);
    cable((&a, "eth1", "198.18.9.2"), (&router, "to-a1", "198.18.9.1"), 1);
    router.sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    for (host, nic, leg, net) in [(&a, "eth0", "to-a", 1), (&b, "eth0", "to-b", 2), (&a, "eth1", "to-a1", 9)] {
        add_ipv6(&router, leg, &format!("fd00:{net}::1"));
        add_ipv6(host, nic, &format!("fd00:{net}::2"));
    }
    for host in [&a, &router] {
        host.sh("for f in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$f; done");
    }
    b.sh("ip -6 route add default via fd00:2::1");
    a.sh("ip -6 route add default via fd00:1::1
          ip route add 198.18.2.0/24 via 198.18.9.1; ip -6 route add fd00:2::/64 via fd00:9::1");
    (a, router, b)
}

fn named(ifname: &str, choice: LinkChoice, towards: &str) -> LinkConfig {
    LinkConfig { ifname: Some(ifname.into()), route_to: Some(towards.parse().unwrap()), ..config(choice) }
}

/// Whole datagrams' worth of bytes that `eth0` and `eth1` send during `work`.
fn sent_during(host: &Host, work: impl FnOnce()) -> [usize; 2] {
    let sent = || {
        let counter = |name| host.sh(&format!("sed -n 's/^ *{name}://p' /proc/net/dev | awk '{{print $9}}'"));
        ["eth0", "eth1"].map(|name| counter(name).trim().parse::<usize>().unwrap())
    };
    let before = sent();
    work();
    let after = sent();
    [0, 1].map(|nic| (after[nic] - before[nic]) / DATAGRAM)
}

/// Checks that a datagram on every path arrives, having left by this NIC. The other sends only neighbour discovery.
#[track_caller]
fn assert_leaves_by(nic: usize, host: &Host, from: &mut Link, to: &mut Link) {
    let route = resolved_route(from, to);
    let sent = sent_during(host, || {
        (0..PATHS).for_each(|path| send(from, &[0; DATAGRAM], Envelope { route, path, tos: 0 }));
        receive(to, PATHS.into());
    });
    assert!(sent[nic] >= PATHS.into() && sent[1 - nic] == 0, "{sent:?} from {from:?}");
}

#[test]
#[ignore = "needs root"]
fn datagrams_leave_by_the_named_interface_though_another_has_a_more_specific_route() {
    let (a, _router, b) = two_ways();
    for far in FAR {
        let mut to = b.try_open(named("eth0", Udp, far)).unwrap();
        for choice in [Udp, Xdp] {
            let by_name = named("eth0", choice, far);
            let by_pattern = LinkConfig { ifname: None, ifname_patterns: Some("^eth1".into()), ..by_name.clone() };
            // This range has so few source ports that listeners would send too.
            for config in [by_pattern, LinkConfig { ports: Some(7000..=7019), ..by_name.clone() }, by_name] {
                let mut from = a.try_open(config).unwrap();
                assert_leaves_by(0, &a, &mut from, &mut to);
                assert_eq!(from.counters().xdp_bytes_sent >= DATAGRAM as u64, choice == Xdp, "{from:?}");
            }
        }
        let mut of_a_user = a.enter(|| {
            become_user(NOBODY, &[]);
            Link::open(&named("eth0", Udp, far)).unwrap().sibling(BY_FIRST_BYTE).unwrap()
        });
        assert_leaves_by(0, &a, &mut of_a_user, &mut to);
    }
}

#[test]
#[ignore = "needs root"]
fn an_interface_that_was_only_chosen_leaves_the_way_to_the_kernel() {
    let (a, _router, b) = two_ways();
    let mut from = a.open(Udp);
    assert_eq!(from.info().interface, "eth0");
    assert_leaves_by(1, &a, &mut from, &mut b.open(Udp));
}

#[test]
#[ignore = "needs root"]
fn a_named_link_still_hears_what_arrives_by_the_other_nic_and_reaches_this_hosts_addresses() {
    let (a, router, b) = two_ways();
    router.sh("ip route add 198.18.1.2 via 198.18.9.2; ip -6 route add fd00:1::2 via fd00:9::2");
    for (far, choice) in [(FAR[0], Udp), (FAR[0], Xdp), (FAR[1], Udp), (FAR[1], Xdp)] {
        let mut link = a.try_open(LinkConfig { ports: Some(7000..=7019), ..named("eth0", choice, far) }).unwrap();
        carry(&mut b.try_open(named("eth0", Udp, far)).unwrap(), &mut link);
        for neighbour in ["eth0", "eth1", "lo"] {
            let mut neighbour = a.try_open(named(neighbour, Udp, far)).unwrap();
            carry(&mut link, &mut neighbour);
            carry(&mut neighbour, &mut link);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_named_interface_with_no_route_to_the_peer_says_so() {
    let (a, _router, _b) = two_ways();
    let refusal = |config: LinkConfig| {
        let far = config.route_to.unwrap();
        a.try_open(config).unwrap().route(far, 9, 9).unwrap_err()
    };
    assert_says(refusal(LinkConfig { ports: Some(7000..=7003), ..named("eth0", Udp, FAR[1]) }), "widen --ports");
    a.sh("ip route del default; ip -6 route del default");
    for far in FAR {
        let error = refusal(named("eth0", Udp, far));
        assert_says(&error, &format!("to {far} by eth0, the interface that was named: it has no route there"));
        assert_says(&error, "name eth1, which has a route");
    }
}

#[test]
#[ignore = "needs root"]
fn a_reverse_path_filter_is_blamed_only_if_it_drops_the_peers_packets() {
    let (a, _router, _b) = two_ways();
    let fault = |own: &str| a.enter(|| reverse_path_fault(own.parse().unwrap(), FAR[0].parse().unwrap()));
    assert_eq!(fault("198.18.1.2"), None);
    a.sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
    assert_says(fault("198.18.1.2").unwrap(), "route back is by eth1; use eth1, or run: sysctl -w net/ipv4/conf/eth0/");
    assert_eq!(fault("198.18.9.2"), None);
    a.sh("echo 2 >/proc/sys/net/ipv4/conf/eth0/rp_filter");
    assert_eq!(fault("198.18.1.2"), None);
}

#[test]
#[ignore = "needs root"]
fn a_tcp_socket_can_be_tied_to_the_same_interface() {
    let (a, _router, b) = two_ways();
    for (far, family) in [(FAR[0], AddressFamily::Inet), (FAR[1], AddressFamily::Inet6)] {
        let link = a.try_open(named("eth0", Udp, far)).unwrap();
        let listener = b.enter(|| TcpListener::bind((far, 0))).unwrap();
        let address: SocketAddr = listener.local_addr().unwrap();
        let _stream = a.enter(|| {
            let stream = socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
            link.info().tie(&stream, address.ip()).unwrap();
            connect(stream.as_raw_fd(), &SockaddrStorage::from(address)).unwrap();
            stream
        });
        let source: IpAddr = listener.accept().unwrap().1.ip();
        assert_eq!(source, link.info().ip);
    }
}
