//! What cannot work fails in bounded time, with one error that names the cause.

use std::time::{Duration, Instant};

use braid_tests::{Ranks, Testbed, on_both_links, on_every_link};
use nix::sys::signal::Signal;
use xtask::lab::{Fault, Settings};

use crate::MIB;

const TIMEOUT_SECONDS: u64 = 2;
/// The time-out and some slack for a busy machine; still below the defaults, so an ignored flag shows.
const SOON: Duration = Duration::from_secs(TIMEOUT_SECONDS + 4);

on_every_link!(a_killed_rank_is_named_by_all_the_others);
on_both_links!(a_killed_rank_0_is_named_by_all_the_others, blocked_udp_is_named_as_the_cause,);

/// In a ring, one of the survivors exchanges no data with the victim, and must still learn who it was.
fn kill_mid_run(link: &str, victim: usize) {
    let testbed = Testbed::fabric();
    let mut ranks = testbed.job("allreduce", link).endless("1M").start();
    ranks.await_traffic(&testbed, 8 * MIB);
    ranks.0.remove(victim).signal(Signal::SIGKILL);
    ranks.assert_fail(SOON, &[&format!("rank {victim} ({}", testbed.lab().address(victim).unwrap()), "is gone"]);
}

fn a_killed_rank_is_named_by_all_the_others(link: &str) {
    kill_mid_run(link, 3);
}

fn a_killed_rank_0_is_named_by_all_the_others(link: &str) {
    kill_mid_run(link, 0);
}

fn blocked_udp_is_named_as_the_cause(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::BlockUdp).unwrap();
    let job = testbed.job("allreduce", link).set("--world", 2).set("--peer-timeout", TIMEOUT_SECONDS);
    // The second is still waiting when the first gives up and exits.
    let ranks = Ranks(vec![job.start_rank(0), job.set("--peer-timeout", 60).start_rank(1)]);
    ranks.assert_fail(SOON, &["UDP is blocked", "rank "]);
}

#[test]
#[ignore = "needs root"]
fn the_xdp_link_is_refused_without_privileges() {
    let testbed = Testbed::with(Settings::pair());
    testbed.job("pingpong", "xdp").unprivileged().start().assert_fail(SOON, &["privileges", "as root"]);
}

#[test]
fn a_missing_rank_is_named() {
    let testbed = Testbed::loopback();
    let job = testbed.job("allreduce", "udp").set("--join-timeout", TIMEOUT_SECONDS);
    Ranks([0, 1, 3].map(|rank| job.start_rank(rank)).into()).assert_fail(SOON, &["rank 2"]);
}

#[test]
fn a_missing_rank_0_is_named() {
    let testbed = Testbed::loopback();
    let rank = testbed.job("allreduce", "udp").set("--join-timeout", TIMEOUT_SECONDS).start_rank(1);
    rank.assert_fails(Instant::now() + SOON, &["rank 0", "--master"]);
}

#[test]
fn two_processes_with_one_rank_are_refused() {
    let testbed = Testbed::loopback();
    let job = testbed.job("allreduce", "udp").set("--world", 3);
    Ranks([0, 1, 1].map(|rank| job.start_rank(rank)).into()).assert_fail(SOON, &["rank 1", "--rank"]);
}

#[test]
fn ranks_that_disagree_on_the_world_are_refused() {
    let testbed = Testbed::loopback();
    let start = |(rank, world)| testbed.job("allreduce", "udp").set("--world", world).start_rank(rank);
    Ranks([(0, 2), (1, 3)].map(start).into()).assert_fail(SOON, &["world 2", "world 3"]);
}

#[test]
fn only_ranks_with_the_same_key_run_together() {
    let testbed = Testbed::loopback();
    let job = testbed.job("allreduce", "udp").set("--world", 2).set("BRAID_KEY", "one key");
    job.run_exact();
    let job = job.set("--join-timeout", TIMEOUT_SECONDS);
    Ranks(vec![job.start_rank(0), job.set("BRAID_KEY", "another").start_rank(1)]).assert_fail(SOON, &["BRAID_KEY"]);
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let testbed = Testbed::loopback();
    for (name, value) in [
        ("--world", "0"),
        ("--master", "127.0.0.1"),
        ("--sizes", "4X"),
        ("--iters", "0"),
        ("--link", "pigeon"),
        ("--cc", "reno"),
        ("--lb", "ecmp"),
        ("--paths", "0"),
        ("--paths", "257"),
        ("--ports", "9-8"),
        ("--peer-timeout", "-1"),
        ("--no-such-flag", "1"),
    ] {
        testbed.job("allreduce", "udp").set(name, value).start_rank(0).assert_fails(Instant::now() + SOON, &[name]);
    }
}

#[test]
fn a_job_that_cannot_run_is_refused_before_it_waits_for_others() {
    let testbed = Testbed::loopback();
    let allreduce = || testbed.job("allreduce", "udp");
    // One at a time, or two ranks 0 would race for the master's port.
    for (job, rank, cause) in [
        (testbed.job("allreduse", "udp"), 0, "allreduse"),
        (testbed.job("pingpong", "udp").set("--world", 3), 0, "even"),
        (allreduce(), 4, "--rank"),
        (allreduce().set("--link", "rdma"), 0, "RDMA"),
        (allreduce().set("--ifname", "braidnosuch0"), 0, "braidnosuch0"),
        (allreduce().set("BRAID_PATHS", "many"), 0, "many"),
    ] {
        job.start_rank(rank).assert_fails(Instant::now() + SOON, &[cause]);
    }
}
