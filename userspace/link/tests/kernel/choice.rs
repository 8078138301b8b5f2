//! Which interface, link and ports are chosen, and what is said when one cannot be had.

use std::process::Command;

use braid_link::LinkChoice::{self, Auto, Udp, Xdp};
use braid_link::{Link, LinkConfig, LinkError, LinkKind};
use nix::sys::resource::{Resource, setrlimit};

use crate::lab::*;

#[test]
fn link_names_parse_in_any_case_and_print_back() {
    for choice in [Auto, Xdp, Udp, LinkChoice::Tcp, LinkChoice::Rdma] {
        assert_eq!(choice.to_string().to_uppercase().parse::<LinkChoice>().unwrap(), choice);
    }
    assert!("sctp".parse::<LinkChoice>().unwrap_err().to_string().contains("auto, xdp, udp, tcp or rdma"));
}

#[test]
#[ignore = "needs root"]
fn auto_takes_xdp_where_it_can() {
    let (a, _b) = pair();
    let info = a.open(Auto).info().clone();
    assert_eq!((info.kind, info.ip.to_string()), (LinkKind::Xdp, A.into()));
    assert_ne!(info.steered_port, info.plain_port);
    assert!(info.reason.contains("eth0") && info.reason.contains("copy mode"), "{}", info.reason);
}

#[test]
#[ignore = "needs root"]
fn loopback_gets_udp_with_jumbo_datagrams() {
    let host = Host::new();
    assert_no_xdp(|choice| host.try_open(config(choice)), "loopback");
    assert_eq!(host.open(Auto).info().max_datagram, 8972);
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_gets_udp_and_it_works() {
    let (a, b) = pair();
    let open = |choice| {
        a.enter(|| {
            become_user(NOBODY, &[]);
            Link::open(&config(choice))
        })
    };
    assert_no_xdp(open, "setcap");
    carry(&mut open(Auto).unwrap(), &mut b.open(Xdp));
}

#[test]
#[ignore = "needs root"]
fn refused_zero_copy_is_an_error_even_for_auto() {
    let (a, _b) = pair();
    let error = a.try_open(LinkConfig { zero_copy: true, ..config(Auto) }).unwrap_err().to_string();
    assert!(error.contains("drop --zero-copy"), "{error}");
    a.await_no_program();
}

#[test]
#[ignore = "needs root"]
fn patterns_narrow_the_choice_and_a_local_bridge_or_loopback_comes_last() {
    let (a, b) = pair();
    cable((&a, "docker0", "198.18.7.1"), (&b, "guest", "198.18.7.2"), 1);
    cable((&a, "ens5", "198.18.9.1"), (&b, "ens5", "198.18.9.2"), 1);
    a.sh("ip route add default via 198.18.7.2");
    let chosen = |patterns: &str, route_to: Option<&str>| {
        let (ifname_patterns, route_to) = (Some(patterns.into()), route_to.map(|ip| ip.parse().unwrap()));
        a.try_open(LinkConfig { ifname_patterns, route_to, ..config(Udp) }).map(|link| link.info().interface.clone())
    };
    let cases = [
        ("", None, "eth0"),
        ("ens,eth", None, "ens5"),
        ("ens,eth", Some(B), "eth0"),
        ("ens", Some(B), "ens5"),
        ("^eth", None, "ens5"),
        ("^e", None, "docker0"),
        ("=lo,eth", None, "lo"),
    ];
    for (patterns, route_to, expected) in cases {
        assert_eq!(chosen(patterns, route_to).unwrap(), expected, "{patterns:?} towards {route_to:?}");
    }
    assert_says(chosen("ib", None).unwrap_err(), "matches \"ib\"; give --ifname one of: lo, eth0");
    a.sh("ip route replace default via 198.18.9.2");
    assert_eq!(chosen("e", None).unwrap(), "ens5");
}

#[test]
#[ignore = "needs root"]
fn the_interface_is_the_named_one_the_one_on_the_route_or_the_obvious_one() {
    let (a, b) = pair();
    let chosen = |ifname: Option<&str>, route_to: Option<&str>| {
        let (ifname, route_to) = (ifname.map(String::from), route_to.map(|ip| ip.parse().unwrap()));
        a.try_open(LinkConfig { ifname, route_to, ..config(Udp) }).map(|link| link.info().ip.to_string())
    };
    assert_eq!(chosen(None, None).unwrap(), A);
    cable((&a, "eth1", "198.18.9.1"), (&b, "eth1", "198.18.9.2"), 1);
    a.sh("ip addr add 198.18.8.1/24 dev eth1 label eth1:1; ip link add bare type veth");
    assert_eq!(chosen(None, None).unwrap(), A);
    assert!(matches!(chosen(None, Some("198.19.0.1")), Err(LinkError::NoRoute { .. })));
    a.sh("ip route add default via 198.18.9.2");
    assert_eq!(chosen(None, None).unwrap(), "198.18.9.1");
    assert_eq!(chosen(None, Some(B)).unwrap(), A);
    assert_eq!(chosen(None, Some(A)).unwrap(), A);
    assert_eq!(chosen(None, Some("127.0.1.1")).unwrap(), "127.0.0.1");
    assert_eq!(chosen(Some("eth1"), Some(B)).unwrap(), "198.18.9.1");
    assert_eq!(chosen(Some("eth1"), Some("198.18.8.2")).unwrap(), "198.18.8.1");
    a.sh("ip link set eth0 down");
    for (ifname, words) in [("eth7", "one of: lo, eth0, eth1"), ("bare", "no IPv4"), ("eth0", "ip link set eth0 up")] {
        let error = chosen(Some(ifname), None).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert_eq!(chosen(None, Some("::1")).unwrap(), "::1");
}

#[test]
fn settings_out_of_range_are_refused() {
    let udp = || LinkConfig { ifname: Some("lo".into()), ..config(Udp) };
    let bad = [
        LinkConfig { paths: 0, ..udp() },
        LinkConfig { paths: 257, ..udp() },
        LinkConfig { ports: Some(0..=10), ..udp() },
        LinkConfig { ports: Some(std::ops::RangeInclusive::new(9, 8)), ..udp() },
        LinkConfig { zero_copy: true, ..udp() },
    ];
    for config in bad {
        assert!(matches!(Link::open(&config), Err(LinkError::Config(_))), "{config:?}");
    }
}

#[test]
fn all_paths_fit_in_1024_descriptors_and_fewer_are_taken_below_that() {
    const ALONE: &str = "BRAID_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        // The limit is the whole process's.
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args(["--include-ignored", "--exact", std::thread::current().name().unwrap()])
            .env(ALONE, "1")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains("1 passed"), "{printed}");
    }
    let open = |limit| {
        setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
        Link::open(&LinkConfig { ifname: Some("lo".into()), ..LinkConfig::default() }).unwrap()
    };
    assert_eq!(open(1024).info().paths, 256);
    let (mut from, mut to) = (open(128), open(128));
    assert!(from.info().paths <= 64 && from.info().reason.contains("ulimit -n"), "{from:?}");
    let route = route(&mut from, &to);
    send(&mut from, b"last path", braid_link::Envelope { route, path: 255, tos: 0 });
    receive(&mut to, 1);
}
