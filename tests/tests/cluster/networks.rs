//! Hosts with two NICs, and with IPv6.

use std::net::SocketAddr;
use std::time::Duration;

use braid_tests::{Testbed, eventually, on_both_links, on_every_link};
use nix::sys::signal::Signal;
use xtask::lab::{Fault, HostSettings, Lab, Settings};
use xtask::process::output_of;

use crate::child::{ask_all, finish_all, set_to_work};
use crate::messages::Order;
use crate::workers;

/// Far more than probes and keep-alives add up to.
const REAL_TRAFFIC: u64 = 2 << 20;

on_every_link!(a_job_starts_with_its_first_nic_dead);
on_both_links!(
    a_job_survives_the_silent_loss_of_either_nic_and_uses_it_again,
    a_job_keeps_to_the_named_nic_though_the_other_has_more_specific_routes,
    a_job_runs_over_ipv6,
);

fn fabric_with(hosts: HostSettings) -> Testbed {
    Testbed::with(Settings { hosts, ..Settings::fabric() })
}

fn with_two_nics() -> Testbed {
    fabric_with(HostSettings { second_nic: true, queues: 2, ..HostSettings::default() })
}

fn a_job_survives_the_silent_loss_of_either_nic_and_uses_it_again(link: &str) {
    let testbed = with_two_nics();
    let lab = testbed.lab();
    let ranks =
        workers(&testbed, &[0, 1, 2], &[("BRAID_LINK", link), ("BRAID_IFNAME", "eth0,eth1"), ("BRAID_ENGINES", "2")]);
    set_to_work(&ranks, 0).unwrap();
    let await_both_in_use = || {
        let carried = || [testbed.bytes_crossed(), lab.rail_bytes().unwrap()];
        let before = carried();
        eventually("both NICs carry data", || {
            ranks[0].await_rounds(1).unwrap();
            carried().iter().zip(before).all(|(&now, before)| now > before + REAL_TRAFFIC)
        });
    };
    for (nic, host) in [(0, None), (1, None), (0, Some(1))] {
        await_both_in_use();
        lab.inject(Fault::Cut { nic, host }).unwrap();
        ranks[0].await_rounds(20).unwrap();
        assert!(lab.packets_struck().unwrap() > 0);
        lab.heal().unwrap();
    }
    for report in ask_all(&ranks, &Order::Report).unwrap() {
        assert_eq!(report.xdp_bytes_received > REAL_TRAFFIC, link == "xdp", "{report:?}");
    }
    finish_all(ranks).unwrap();
}

fn a_job_starts_with_its_first_nic_dead(link: &str) {
    let testbed = with_two_nics();
    testbed.lab().inject(Fault::Cut { nic: 0, host: None }).unwrap();
    let master = SocketAddr::from((testbed.lab().second_address(0).unwrap(), testbed.master().port()));
    testbed.job("allreduce", link).set("--ifname", "eth0,eth1").set("--master", master).run_exact();
    assert!(testbed.bytes_crossed() < REAL_TRAFFIC && testbed.lab().rail_bytes().unwrap() > REAL_TRAFFIC);
}

fn prefer_the_second_nic(lab: &Lab) {
    for host in 0..4 {
        let route = |to| format!("ip route add {} via {}\n", lab.address(to).unwrap(), lab.second_address(to).unwrap());
        let routes: String = (0..4).filter(|&to| to != host).map(route).collect();
        let script = format!("echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter\n{routes}");
        output_of(lab.command(host, "sh").unwrap().arg("-e"), &script).unwrap();
    }
}

fn a_job_keeps_to_the_named_nic_though_the_other_has_more_specific_routes(link: &str) {
    let testbed = with_two_nics();
    let lab = testbed.lab();
    prefer_the_second_nic(lab);
    let rows = testbed.job("allreduce", link).set("--ifname", "eth0").run_exact();
    assert!(testbed.bytes_crossed() > REAL_TRAFFIC && lab.rail_bytes().unwrap() < REAL_TRAFFIC / 16);
    assert_eq!(rows.last().unwrap().xdp_share > 0.0, link == "xdp", "{rows:?}");
}

#[test]
#[ignore = "needs root"]
fn a_killed_rank_is_named_by_whichever_nic_is_left_to_the_job() {
    for (ifname, dead) in [("eth0,eth1", 0), ("eth0", 1)] {
        let testbed = with_two_nics();
        if dead == 1 {
            prefer_the_second_nic(testbed.lab());
        }
        let mut ranks =
            testbed.job("allreduce", "udp").set("--world", 2).set("--ifname", ifname).endless("256K").start();
        ranks.await_traffic(&testbed, 4 * REAL_TRAFFIC);
        std::thread::sleep(Duration::from_millis(500));
        testbed.lab().inject(Fault::Cut { nic: dead, host: None }).unwrap();
        ranks.0.remove(1).signal(Signal::SIGKILL);
        ranks.assert_fail(Duration::from_secs(8), &["rank 1", "is gone"]);
    }
}

/// The hosts have IPv4 too, which a job with an IPv6 master must not need.
fn a_job_runs_over_ipv6(link: &str) {
    let testbed = fabric_with(HostSettings { ipv6: true, ..HostSettings::default() });
    for host in 0..4 {
        output_of(testbed.lab().command(host, "ip").unwrap().args(["-4", "route", "flush", "all"]), "").unwrap();
    }
    let master = SocketAddr::from((testbed.lab().ipv6_address(0).unwrap(), testbed.master().port()));
    let rows = testbed.job("alltoall", link).set("--master", master).set("BRAID_KEY", "a secret").run_exact();
    assert!(rows.iter().all(|row| (row.xdp_share > 0.9) == (link == "xdp")), "{rows:?}");
}
