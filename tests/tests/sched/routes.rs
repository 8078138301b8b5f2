//! What the probes find, against the spines' own counters.

use std::net::IpAddr;

use braid::{PathState, PathStats};
use braid_sched_client::message::{Name, Orders, Priority, Route};
use braid_tests::{Testbed, eventually};
use xtask::lab::Settings;

use crate::rig::{Pair, StandIn, config};

/// The lab's spine S answers leaf L from 198.19.(2S + L).1, or from that address's twin.
fn spine_of(hop: IpAddr) -> usize {
    usize::from(match hop {
        IpAddr::V4(hop) => hop.octets()[2],
        IpAddr::V6(hop) => hop.octets()[7],
    }) / 2
}

#[test]
#[ignore = "needs root"]
fn probes_find_the_four_spines_unnoticed_and_a_path_set_confines_the_bytes_on_every_link_and_families() {
    let mut settings = Settings::fabric();
    settings.hosts.ipv6 = true;
    let testbed = Testbed::with(settings);
    let scheduler = testbed.on_host(0, || StandIn::listen(testbed.master()));
    let cases = [([0, 1], "xdp", false), ([1, 0], "udp", true), ([2, 3], "udp", false), ([3, 2], "xdp", true)];
    let cases = [cases[0], cases[1], cases[2], cases[3], ([0, 3], "tcp", false), ([3, 0], "tcp", true)];
    let pairs = cases.map(|(hosts, link, is_ipv6)| {
        let mut config = config(scheduler.address, "eth0", link);
        config.route_to = is_ipv6.then(|| testbed.lab().ipv6_address(0).unwrap().into());
        let pair = Pair::on_hosts(&testbed, hosts, &config);
        assert_eq!(pair.0[0].address().socket_addr().is_ipv6(), is_ipv6);
        pair
    });
    eventually("all have found four routes", || {
        pairs.iter().for_each(|pair| pair.transfer(20_000));
        pairs.iter().all(|pair| scheduler.routes(&pair.0[0]).len() == 4)
    });
    for (pair, case) in pairs.iter().zip(cases) {
        let [sender, receiver] = &pair.0;
        // The class comes with the paths, and shows that they have arrived.
        let order = |class: Priority, paths| {
            scheduler.order(sender, Orders { class: Some(class), paths });
            eventually("the orders arrive", || sender.class() == class.into());
        };
        // Acknowledgements come back over every spine, so only the data's direction is counted.
        let forwarded = || testbed.lab().spine_bytes_towards(case.0[1]).unwrap();
        let shares = || {
            let before = forwarded();
            pair.transfer(1 << 20);
            let after = forwarded();
            let bytes: Vec<f64> = after.iter().zip(before).map(|(after, before)| (after - before) as f64).collect();
            bytes.iter().map(|spine| spine / bytes.iter().sum::<f64>()).collect::<Vec<_>>()
        };
        let routes = scheduler.routes(sender);
        let confine = |class, route: &Route| {
            let spine = spine_of(route.hops[0]);
            order(class, vec![(Name::of(&receiver.address()), route.ports.clone())]);
            eventually(&format!("{case:?} keeps to spine {spine}"), || shares()[spine] > 0.97);
        };
        confine(Priority::High, &routes[2]);
        // TCP's few sockets may miss a spine by chance, and only a new set of paths draws them again.
        eventually(&format!("{case:?} sprays again"), || {
            confine(Priority::Normal, &routes[3]);
            order(Priority::High, Vec::new());
            let is_confined = |path: &PathStats| {
                path.is_tcp && path.state == PathState::Usable && routes[3].ports.contains(&path.port)
            };
            assert!(!sender.peers()[0].paths.iter().any(is_confined), "{case:?} keeps a socket of the old set");
            (0..5).any(|_| shares().iter().all(|&share| share > 0.02))
        });
        assert_eq!(pair.0.each_ref().map(|endpoint| endpoint.stats().packets_corrupt), [0, 0], "{case:?}");
    }
}
