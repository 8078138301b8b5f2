//! Several processes and jobs on each host's one NIC, with and without privileges.

mod agent;
mod queues;

use braid_tests::{Job, Ranks, Row, Testbed};
use xtask::lab::{Fabric, HostSettings, Settings};

const MIB: u64 = 1 << 20;

/// The fabric with four queues a host, and `hosts` on each of its two leaves.
fn four_queues(hosts: u8) -> Testbed {
    let hosts_of_a_leaf = Fabric { hosts, ..Fabric::default() };
    Testbed::with(Settings {
        cloud: None,
        hosts: HostSettings { queues: 4, ..HostSettings::default() },
        fabric: Some(hosts_of_a_leaf),
    })
}

/// An all-to-all of `per_host` ranks on each host. The last size is counted after the others have tried the paths.
fn all_to_all<'a>(testbed: &'a Testbed, link: &str, per_host: usize) -> Job<'a> {
    let world = per_host * testbed.lab().settings().host_count();
    testbed.job("alltoall", link).set("--world", world).set("--sizes", "64,4M,1M").set("--join-timeout", 40)
}

fn start(testbed: &Testbed, job: &Job<'_>, per_host: usize) -> Ranks {
    let world = per_host * testbed.lab().settings().host_count();
    Ranks((0..world).map(|rank| job.start_on(rank / per_host, rank)).collect())
}

/// The row of the last size.
fn run_exact(testbed: &Testbed, job: &Job<'_>, per_host: usize) -> Row {
    job.assert_exact(start(testbed, job, per_host)).pop().unwrap()
}

/// Checks that nine tenths of what crossed the network came by AF_XDP. A rank's neighbours reach it by shared memory.
#[track_caller]
fn assert_mostly_by_xdp(row: &Row) {
    assert!(row.link == "xdp" && row.xdp_share >= 0.9 && row.xdp_redirected > 0, "{row:?}");
}

fn hosts_with_xdp(testbed: &Testbed) -> usize {
    (0..testbed.lab().settings().host_count()).filter(|&host| testbed.lab().has_xdp_program(host).unwrap()).count()
}
