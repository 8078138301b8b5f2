//! Every operation is exact on each link, and the bytes go where the link says they do.

use braid_tests::{Job, Ranks, Testbed, on_both_links, on_every_link};
use xtask::lab::{HostSettings, Settings};

use crate::OPS;

on_every_link!(every_operation_is_exact_on_the_fabric, ipv6_is_exact, one_stream_uses_every_spine);
on_both_links!(
    every_operation_is_exact_on_one_cable,
    results_are_exact_with_four_receive_queues,
    results_are_exact_at_mtu_1500,
    jumbo_frames_are_exact,
    a_world_of_three_is_exact,
    ranks_that_share_a_host_are_exact,
);

fn run_every_operation(settings: Settings, link: &str) {
    let testbed = Testbed::with(settings);
    for op in OPS {
        let rows = testbed.job(op, link).run_exact();
        assert!(rows.iter().all(|row| row.link == link), "{rows:?}");
    }
}

fn fabric_with(hosts: HostSettings) -> Settings {
    Settings { hosts, ..Settings::fabric() }
}

fn every_operation_is_exact_on_the_fabric(link: &str) {
    run_every_operation(Settings::fabric(), link);
}

fn every_operation_is_exact_on_one_cable(link: &str) {
    run_every_operation(Settings::pair(), link);
}

fn results_are_exact_with_four_receive_queues(link: &str) {
    run_every_operation(fabric_with(HostSettings { queues: 4, ..HostSettings::default() }), link);
}

fn results_are_exact_at_mtu_1500(link: &str) {
    run_every_operation(fabric_with(HostSettings { mtu: 1500, ..HostSettings::default() }), link);
}

/// Checks that the link carries nearly everything, so that nothing passes by falling back to the kernel.
fn assert_carried_by(link: &str, job: Job<'_>) {
    let row = job.run_exact().pop().unwrap();
    assert!(row.link == link && (row.xdp_share > 0.9) == (link == "xdp"), "{row:?}");
}

fn jumbo_frames_are_exact(link: &str) {
    let testbed = Testbed::with(fabric_with(HostSettings { mtu: 9000, ..HostSettings::default() }));
    assert_carried_by(link, testbed.job("allreduce", link));
}

fn ipv6_is_exact(link: &str) {
    let testbed = Testbed::with(fabric_with(HostSettings { ipv6: true, ..HostSettings::default() }));
    let master = format!("[{}]:29500", testbed.lab().ipv6_address(0).unwrap());
    assert_carried_by(link, testbed.job("allreduce", link).set("--master", master));
}

fn a_world_of_three_is_exact(link: &str) {
    let testbed = Testbed::fabric();
    for op in ["incast", "allreduce", "alltoall"] {
        testbed.job(op, link).set("--world", 3).run_exact();
    }
}

/// Ranks 0 and 1 have `link`; the two that join them find their interface's one queue taken, or not, and choose for
/// themselves.
fn ranks_that_share_a_host_are_exact(link: &str) {
    let testbed = Testbed::with(Settings::pair());
    let job = testbed.job("alltoall", link).set("--world", 4);
    let mut ranks = vec![job.start_rank(0), job.start_rank(1)];
    if link == "xdp" {
        braid_tests::eventually("the first two ranks hold their interfaces", || {
            [0, 1].iter().all(|&host| testbed.lab().has_xdp_program(host).unwrap())
        });
    }
    ranks.extend([0, 1].map(|host| job.clone().set("--link", "auto").start_on(host, host + 2)));
    job.assert_exact(Ranks(ranks));
}

fn one_stream_uses_every_spine(link: &str) {
    let testbed = Testbed::fabric();
    testbed.job("stream", link).set("--world", 2).set("--sizes", "4M").run_exact();
    let spines = testbed.lab().spine_bytes().unwrap();
    let total: u64 = spines.iter().sum();
    assert!(spines.iter().all(|&bytes| bytes > total / 10), "{spines:?}");
}

#[test]
#[ignore = "needs root"]
fn the_counters_show_which_link_carried_the_data() {
    let testbed = Testbed::fabric();
    let run = |link| testbed.job("allreduce", link).set("--sizes", "1M").run_exact().remove(0);
    let (xdp, udp) = (run("xdp"), run("udp"));
    // A ring of four moves six times its vector, and no packet holds more than the MTU.
    let fewest_packets = 6 * xdp.bytes * xdp.iters / u64::from(testbed.lab().settings().hosts.mtu);
    assert!(xdp.xdp_share > 0.99 && xdp.xdp_redirected >= fewest_packets, "{xdp:?}");
    assert!(udp.xdp_share == 0.0 && udp.xdp_redirected == 0, "{udp:?}");
}

#[test]
#[ignore = "needs root"]
fn ranks_on_different_links_are_exact() {
    let testbed = Testbed::fabric();
    for op in OPS {
        let links = ["xdp", "udp", "udp", "xdp"].into_iter().enumerate();
        let ranks = Ranks(links.map(|(rank, link)| testbed.job(op, link).start_rank(rank)).collect());
        let rows = testbed.job(op, "auto").assert_exact(ranks);
        assert!(rows.iter().all(|row| row.link == "mixed"), "{rows:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_udp_link_needs_no_privileges() {
    let testbed = Testbed::fabric();
    for op in OPS {
        testbed.job(op, "udp").unprivileged().run_exact();
    }
}

#[test]
#[ignore = "needs root"]
fn auto_takes_the_udp_link_for_an_ordinary_user() {
    let testbed = Testbed::fabric();
    let rows = testbed.job("allreduce", "auto").unprivileged().run_exact();
    assert!(rows.iter().all(|row| row.link == "udp"), "{rows:?}");
}

#[test]
fn every_operation_is_exact_on_loopback() {
    let testbed = Testbed::loopback();
    for op in OPS {
        testbed.job(op, "udp").run_exact();
    }
}
