//! Messages arrive exactly, in every version, across the fabric with loss. The cases are in the driver's C files.

use braid_tests::Testbed;

use crate::driver::{Pair, lossy_fabric};
use crate::in_every_version;

const TRAFFIC: [&str; 4] = ["in-flight", "short", "larger", "grouped"];

in_every_version!(every_kind_of_transfer_is_exact_under_loss);

fn every_kind_of_transfer_is_exact_under_loss(version: u32) {
    let testbed = lossy_fabric();
    for link in ["xdp", "udp"] {
        let (struck, crossed) = (testbed.lab().packets_struck().unwrap(), testbed.bytes_crossed());
        let ends = Pair::across(&testbed, version, link).passes(&[&TRAFFIC[..], &["many", "watch"]].concat());
        assert!(ends.iter().all(|end| end.stderr.contains(&format!("NCCL INFO NET/braid: link {link}"))), "{ends:#?}");
        assert!(ends.iter().all(|end| !end.stderr.contains("NCCL WARN")), "{ends:#?}");
        assert!(
            testbed.lab().packets_struck().unwrap() > struck + 50 && testbed.bytes_crossed() > crossed + (10 << 20)
        );
    }
}

#[test]
fn two_ranks_of_one_process_reach_each_other() {
    let _turn = Testbed::loopback();
    for (version, shm) in [(8, "1"), (12, "1"), (12, "0")] {
        let end = Pair::on_loopback(version).env("BRAID_SHM", shm).rank_0_alone("self");
        assert!(end.status.success() && end.stderr.contains("passed self"), "{}", end.stderr);
    }
}

#[test]
fn two_processes_of_one_host_reach_each_other_through_shared_memory() {
    let _turn = Testbed::loopback();
    let cases = [&TRAFFIC[..], &["close-pending", "close-at-once"]].concat();
    Pair::on_loopback(12).env("BRAID_LINK", "auto").env("BRAID_SHM", "1").passes(&cases);
}

#[test]
fn the_benchmarks_check_their_data_and_report_each_size() {
    let _turn = Testbed::loopback();
    let [end, _] = Pair::on_loopback(12).arg("--sizes=0,64,70000").arg("--iters=40").passes(&["pingpong", "stream"]);
    let rows = end.stdout.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let rows: Vec<_> = rows.map(|row| ["bytes", "iters", "wrong"].map(|field| row[field].as_u64().unwrap())).collect();
    assert_eq!(rows, [[0, 40, 0], [64, 40, 0], [70000, 40, 0]].repeat(2));
}

#[test]
#[ignore = "needs root"]
fn tcp_carries_the_traffic_too() {
    let testbed = lossy_fabric();
    let ends = Pair::across(&testbed, 12, "tcp").passes(&["watch", "in-flight", "larger", "grouped", "close-pending"]);
    assert!(ends.iter().all(|end| end.stderr.contains("link tcp")), "{ends:#?}");
}
