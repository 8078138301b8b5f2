//! Every built-in policy works on the wire.

use braid_tests::{Testbed, on_both_links};
use xtask::lab::Fault;

on_both_links!(
    every_congestion_control_is_exact_under_loss,
    every_path_choice_is_exact_under_loss,
    dctcp_sends_packets_that_a_switch_can_mark,
    the_single_path_baseline_keeps_to_one_spine,
);

fn run_each_under_loss(link: &str, flag: &'static str, names: [&str; 4]) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Loss { per_10000: 100 }).unwrap();
    for name in names {
        for op in ["incast", "allreduce"] {
            eprintln!("{op} {flag} {name}");
            testbed.job(op, link).set(flag, name).set("--sizes", "64,70000,512K").run_exact();
        }
    }
}

fn every_congestion_control_is_exact_under_loss(link: &str) {
    run_each_under_loss(link, "--cc", ["swift", "cubic", "dctcp", "eqds"]);
}

fn every_path_choice_is_exact_under_loss(link: &str) {
    run_each_under_loss(link, "--lb", ["recycle", "p2c", "random", "single"]);
}

fn dctcp_sends_packets_that_a_switch_can_mark(link: &str) {
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Ecn { per_10000: 500 }).unwrap();
    testbed.job("allreduce", link).set("--cc", "dctcp").run_exact();
    // About 8,000 packets of data cross the spines; the rendezvous's TCP could account for only a few marks.
    assert!(testbed.lab().packets_struck().unwrap() > 100);
}

fn the_single_path_baseline_keeps_to_one_spine(link: &str) {
    let testbed = Testbed::fabric();
    testbed.job("incast", link).set("--world", 2).set("--lb", "single").set("--sizes", "2M").run_exact();
    let spines = testbed.lab().spine_bytes().unwrap();
    let total: u64 = spines.iter().sum();
    assert!(spines.iter().any(|&bytes| bytes > total * 9 / 10), "{spines:?}");
}
