//! A range of ports confines all of them.

use std::collections::HashSet;

use braid_link::LinkChoice::{Auto, Udp, Xdp};
use braid_link::{Envelope, LinkConfig, LinkError};

use crate::lab::*;

fn bound_ports(host: &Host) -> HashSet<u16> {
    let port = |line: &str| line.split_whitespace().nth(3)?.rsplit_once(':')?.1.parse().ok();
    host.sh("ss -Hnua").lines().map(|line| port(line).unwrap()).collect()
}

#[test]
#[ignore = "needs root"]
fn eight_links_of_several_users_get_many_paths_from_one_modest_range_and_use_no_other_port() {
    let (a, _router, b) = routed(4);
    let mut to = a.open(Udp);
    let mut links = Vec::new();
    for user in [0, 0, 0, 0, 0, NOBODY, NOBODY, 1000] {
        links.push(b.enter(|| {
            become_user(user, &[]);
            braid_link::Link::open(&LinkConfig { ports: Some(7000..=7063), paths: 256, ..config(Auto) }).unwrap()
        }));
    }
    let mut listening = HashSet::new();
    for link in &mut links {
        let route = resolved_route(link, &mut to);
        (0..=255).for_each(|path| send(link, &[path], Envelope { route, path, tos: 0 }));
        let sources: HashSet<_> = receive(&mut to, 256).iter().map(|(_, arrival)| arrival.source.port()).collect();
        assert!(sources.len() >= 48 && sources.iter().all(|port| (7000..=7063).contains(port)), "{sources:?}");
        assert_says(&link.info().reason, "of 256 paths fit in --ports");
        assert!(listening.insert(link.info().plain_port));
        carry(&mut to, link);
    }
    assert!(bound_ports(&b).iter().all(|port| (7000..=7063).contains(port)));
}

#[test]
#[ignore = "needs root"]
fn a_range_with_room_only_to_listen_still_works_until_it_runs_out() {
    let (a, b) = pair();
    let open = |choice| a.try_open(LinkConfig { ports: Some(7000..=7002), ..config(choice) });
    let (mut xdp, mut udp, mut to) = (open(Xdp).unwrap(), open(Udp).unwrap(), b.open(Udp));
    assert_eq!([xdp.info().plain_port, xdp.info().steered_port, udp.info().plain_port], [7000, 7001, 7002]);
    assert_eq!([xdp.info().paths, udp.info().paths], [2, 1]);
    assert_eq!([&mut xdp, &mut udp].map(|link| carry(link, &mut to).source.port()), [7000, 7002]);
    // Its port is open to its own siblings, and to no other link.
    let _sibling = a.enter(|| udp.sibling(BY_FIRST_BYTE).unwrap());
    assert!(matches!(open(Udp), Err(LinkError::NoFreePort { .. })));
}
