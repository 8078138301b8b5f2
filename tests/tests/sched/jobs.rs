//! Jobs under the real scheduler, on the fabric.

use std::net::SocketAddr;
use std::time::Duration;

use braid::{Class, Endpoint};
use braid_tests::{Testbed, eventually};
use serde_json::Value;
use xtask::process::output_of;

use crate::rig::{KEY, Pair, Scheduler, config};

fn address(testbed: &Testbed) -> SocketAddr {
    (testbed.master().ip(), 29700).into()
}

#[test]
#[ignore = "needs root"]
fn jobs_are_measured_ranked_kept_through_a_restart_and_replanned_when_one_leaves() {
    let testbed = Testbed::fabric();
    let job = |name: &str, hosts, gpus, compute| {
        let mut config = config(address(&testbed), "eth0", "udp");
        (config.job, config.gpus, config.compute) = (Some(name.into()), gpus, compute);
        Pair::on_hosts(&testbed, hosts, &config)
    };
    let await_class = |pair: &Pair, class| {
        eventually(&format!("a job is {class}"), || pair.0.each_ref().map(Endpoint::class) == [class; 2]);
    };
    // The jobs start first: a scheduler that is away holds nobody up.
    let (large, small) = (job("large", [0, 1], 4096, Some(Duration::from_millis(50))), job("small", [2, 3], 1, None));
    large.transfer(1000);
    let (large_work, _small_work) = (large.iterate(60, 300_000), small.iterate(60, 600_000));
    let scheduler = Scheduler::start(&testbed, address(&testbed));
    let is_measured = |job: &Value, bytes: f64| (job["bytes"].as_f64().unwrap() / bytes - 1.0).abs() < 0.2;
    let is_planned = |jobs: &[Value]| matches!(jobs, [large, small] if is_measured(large, 3e5) && is_measured(small, 6e5) && large["class"] == "high");
    let jobs = scheduler.await_jobs("both jobs are measured and planned", is_planned);
    assert_eq!(
        (&jobs[0]["endpoints"], &jobs[0]["gpus"], &jobs[0]["compute_s"]),
        (&2.into(), &4096.into(), &0.05.into())
    );
    // A sleep can take longer than was asked, never less.
    assert!(jobs[1]["compute_s"].as_f64().unwrap() > 0.04, "{jobs:?}");
    await_class(&large, Class::High);
    await_class(&small, Class::Low);
    let log = scheduler.kill();
    assert!(log.contains("large is high: priority") && log.contains("small is low: priority"), "{log}");

    let scheduler = Scheduler::start(&testbed, address(&testbed));
    scheduler.await_jobs("both jobs have rejoined", is_planned);
    await_class(&small, Class::Low);
    drop((large_work, large));
    await_class(&small, Class::Normal);
    let log = scheduler.kill();
    // On a busy machine, a plan may come between the leaving of the sender and that of the receiver.
    assert!(log.contains("large left") || log.contains("large fell idle"), "{log}");
}

#[test]
#[ignore = "needs root"]
fn bench_traces_its_routes_without_root_and_where_hops_are_hidden_gets_a_class_alone() {
    let testbed = Testbed::fabric();
    for host in [2, 3] {
        let rules = "table ip hide { chain in { type filter hook input priority 0; icmp type time-exceeded drop; }; }";
        output_of(testbed.lab().command(host, "nft").unwrap().args(["-f", "-"]), rules).unwrap();
    }
    let scheduler = Scheduler::start(&testbed, address(&testbed));
    let start = |name: &str, first: usize, gpus: u32| {
        let job = testbed.job("allreduce", "udp").endless("256K").unprivileged().set("BRAID_KEY", KEY);
        let job = job.set("--world", 2).set("--master", format!("{}:29500", testbed.lab().address(first).unwrap()));
        let job =
            job.set("--scheduler", scheduler.address).set("--job", name).set("--gpus", gpus).set("--compute", 0.01);
        [0, 1].map(|rank| job.start_on(first + rank, rank))
    };
    let _ranks = (start("hidden", 2, 4), start("seen", 0, 65_536));
    let says = |job: &Value, text: &str| job["reason"].as_str().unwrap().contains(text) && !job["class"].is_null();
    let jobs = scheduler.await_jobs("both are traced", |jobs| {
        matches!(jobs, [hidden, seen] if says(hidden, "hops are hidden") && says(seen, "not known") && seen["routes"] == 4)
    });
    assert_eq!((&jobs[0]["routes"], &jobs[0]["gpus"], &jobs[1]["endpoints"]), (&0.into(), &8.into(), &2.into()));
    let table = String::from_utf8(scheduler.run("status --scheduler", Some(KEY)).stdout).unwrap();
    assert!(table.contains("unseen") && table.contains("4 of 4"), "{table}");
}
