//! Each fault is named, and nothing else is.

use std::thread::sleep;
use std::time::Duration;

use braid_tests::{Job, PATIENCE, Ranks, Testbed, on_both_links};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use xtask::lab::Fault;
use xtask::process::{clear_braid_variables, output_of};

on_both_links!(a_healthy_job_has_nothing_wrong, a_slow_spine_is_a_slow_path);

struct Case {
    testbed: Testbed,
    records: TempDir,
}

impl Case {
    fn new() -> Self {
        Self { testbed: Testbed::fabric(), records: tempfile::tempdir().unwrap() }
    }

    fn job(&self, link: &str) -> Job<'_> {
        self.testbed.job("allreduce", link).long().set("BRAID_RECORD_DIR", self.records.path().display())
    }

    /// Checks that the findings are exactly `expected`, each a cause and the ranks that it blames.
    #[track_caller]
    fn assert_finds(&self, expected: &[(&str, &[usize])]) -> Value {
        let mut command = self.testbed.braid(0);
        clear_braid_variables(&mut command);
        let output = output_of(command.args(["diagnose", "--json"]).arg(self.records.path()), "").unwrap();
        let report: Value = serde_json::from_str(&output).unwrap();
        let found: Vec<_> = report["findings"].as_array().unwrap().iter().map(|f| [&f["cause"], &f["ranks"]]).collect();
        assert_eq!(json!(found), json!(expected), "{report:#}");
        report
    }
}

fn a_healthy_job_has_nothing_wrong(link: &str) {
    let case = Case::new();
    case.job(link).run_exact();
    let report = case.assert_finds(&[]);
    assert_eq!((&report["cause"], &report["run"]["ranks"]), (&json!("healthy"), &json!([0, 1, 2, 3])));
    assert!(!report["notes"].to_string().contains("collective"), "the ranks were not compared: {report:#}");
}

fn a_slow_spine_is_a_slow_path(link: &str) {
    let case = Case::new();
    // The spine must be slower than the ranks are, even on an overloaded machine, or it holds nothing up.
    case.testbed.lab().inject(Fault::Slow { spine: 1, mbit: 2 }).unwrap();
    // braid seldom uses a slow path twice, and it takes that to convict one.
    case.job(link).set("--sizes", "4M").set("--iters", 24).run_exact();
    let report = case.assert_finds(&[("slow_path", &[])]);
    for route in report["findings"][0]["routes"].as_array().unwrap() {
        let [from, to] = ["from_rank", "to_rank"].map(|end| route[end].as_u64().unwrap());
        assert_ne!(from % 2, to % 2, "hosts under one leaf cross no spine: {report:#}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_spine_that_drops_everything_is_a_dead_path() {
    let case = Case::new();
    case.testbed.lab().inject(Fault::Blackhole { spine: 2 }).unwrap();
    case.job("udp").set("--iters", 60).run_exact();
    case.assert_finds(&[("dead_path", &[])]);
}

#[test]
#[ignore = "needs root"]
fn on_tcp_the_sockets_that_were_given_up_show_a_slow_or_a_dead_spine() {
    for (fault, cause) in
        [(Fault::Slow { spine: 1, mbit: 2 }, "slow_path"), (Fault::Blackhole { spine: 2 }, "dead_path")]
    {
        let case = Case::new();
        case.testbed.lab().inject(fault).unwrap();
        case.job("tcp").run_exact();
        let report = case.assert_finds(&[(cause, &[])]);
        assert!(report["findings"][0].to_string().contains("TCP from"), "{report:#}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_throttled_rank_is_a_slow_rank() {
    let case = Case::new();
    let job = case.job("udp").set("--iters", 12);
    let mut ranks = job.start();
    ranks.await_traffic(&case.testbed, 1 << 20);
    while ranks.0[2].is_running() {
        for (signal, millis) in [(Signal::SIGSTOP, 300), (Signal::SIGCONT, 100)] {
            ranks.0[2].signal(signal);
            sleep(Duration::from_millis(millis));
        }
    }
    job.assert_exact(ranks);
    case.assert_finds(&[("slow_rank", &[2])]);
}

#[test]
#[ignore = "needs root"]
fn a_killed_rank_is_a_missing_rank() {
    let case = Case::new();
    let mut ranks = case.job("xdp").endless("1M").set("--peer-timeout", 2).start();
    // In a run of one second, a busy machine's hiccup would make some rank a slow one.
    ranks.await_traffic(&case.testbed, 64 << 20);
    ranks.0.remove(3).signal(Signal::SIGKILL);
    ranks.assert_fail(PATIENCE, &["rank 3"]);
    case.assert_finds(&[("missing_rank", &[3])]);
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_never_starts_is_a_missing_rank() {
    let case = Case::new();
    let job = case.job("udp").set("--join-timeout", 3);
    Ranks([0, 1, 3].map(|rank| job.start_rank(rank)).into()).assert_fail(PATIENCE, &["rank 2"]);
    case.assert_finds(&[("missing_rank", &[2])]);
}

#[test]
#[ignore = "needs root"]
fn blocked_udp_blames_no_rank() {
    let case = Case::new();
    case.testbed.lab().inject(Fault::BlockUdp).unwrap();
    case.job("udp").set("--peer-timeout", 2).start().assert_fail(PATIENCE, &["UDP"]);
    case.assert_finds(&[("unreachable", &[])]);
}
