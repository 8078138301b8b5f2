//! A rank that loses its core is slow, not dead.

use std::num::NonZero;
use std::process::Command;
use std::thread::{available_parallelism, sleep};
use std::time::Duration;

use braid_tests::{PATIENCE, Testbed, on_both_links};
use nix::sys::signal::Signal;
use xtask::process::Background;

use crate::MIB;

on_both_links!(a_rank_stopped_for_3_seconds_is_survived, a_cpu_hog_on_each_core_is_survived);

fn a_rank_stopped_for_3_seconds_is_survived(link: &str) {
    let testbed = Testbed::fabric();
    let job = testbed.job("allreduce", link).long();
    let mut ranks = job.start();
    ranks.await_traffic(&testbed, 8 * MIB);
    ranks.0[2].signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(3));
    ranks.assert_running();
    ranks.0[2].signal(Signal::SIGCONT);
    job.assert_exact(ranks);
}

fn a_cpu_hog_on_each_core_is_survived(link: &str) {
    let testbed = Testbed::fabric();
    // The limit ends a hog even if this test is killed.
    let spin = format!("ulimit -t {}; while :; do :; done", 2 * PATIENCE.as_secs());
    let start_hog = |_| Background::start(Command::new("sh").args(["-c", &spin])).unwrap();
    let mut hogs: Vec<Background> = (0..available_parallelism().map_or(1, NonZero::get)).map(start_hog).collect();
    for op in ["allreduce", "alltoall"] {
        testbed.job(op, link).run_exact();
    }
    assert!(hogs.iter_mut().all(Background::is_running));
}
