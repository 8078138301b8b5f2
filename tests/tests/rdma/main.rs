//! The RDMA link: on this host's own device if it has one, and otherwise on soft-RoCE in a guest.
//!
//! Booting is slow, so one test runs every case and names each. Nothing here is a measurement.

mod faults;
mod rig;

use rig::{Rig, rows, succeed};

const MODES: [&str; 3] = ["uc", "rc", "ud"];
const COLLECTIVES: [&str; 5] = ["allreduce", "alltoall", "allgather", "reducescatter", "broadcast"];

/// Each rank's share is large enough to be written.
const LARGE: u64 = 384 << 10;

#[test]
#[ignore = "needs root, and QEMU on x86-64"]
fn rdma_carries_every_workload_and_survives_every_fault() {
    let rig = Rig::find();
    let modes = rig.modes();
    for lossy in [false, true] {
        for mode in MODES.into_iter().filter(|mode| modes.contains(mode)) {
            let conditions = if lossy { "with_loss" } else { "without_loss" };
            rig.case(&format!("collectives_in_{mode}_{conditions}"), lossy, || collectives_are_exact(&rig, mode));
            rig.case(&format!("the_plugin_in_{mode}_{conditions}"), lossy, || the_plugin_passes(&rig, mode, lossy));
        }
    }
    rig.case("device_memory", false, || device_memory_is_written_by_the_nic(&rig));
    rig.case("the_plugin_with_gpudirect", false, || the_plugin_takes_device_pointers_and_copies_nothing(&rig));
    rig.case("encryption", false, || encryption_leaves_only_datagrams(&rig));
    rig.case("mixed_modes_and_links", false, || ranks_with_other_modes_or_none_work_together(&rig));
    rig.case("auto", false, || auto_takes_only_a_real_device(&rig));
    faults::run(&rig);
}

fn collectives_are_exact(rig: &Rig, mode: &str) {
    let traffic = rig.watch_traffic();
    for op in COLLECTIVES {
        let flags = format!("--link rdma --rdma-mode {mode}");
        for row in rows(&succeed(rig.bench(op, &format!("8,{LARGE}"), &[&flags, &flags]))) {
            assert_eq!(row["wrong"], 0, "{row}");
            assert!(row["bytes"] != LARGE || row["link"] == "rdma", "{row}");
        }
    }
    traffic.assert_carried(COLLECTIVES.len() as u64 * LARGE);
}

fn the_plugin_passes(rig: &Rig, mode: &str, lossy: bool) {
    let traffic = rig.watch_traffic();
    let cases = ["in-flight", "short", "larger", "grouped", "watch", "too-long", "close-pending", "close-at-once"];
    for end in succeed(rig.plugin(if lossy { 12 } else { 8 }, mode, &cases)) {
        assert!(cases.iter().all(|case| end.stderr.contains(&format!("passed {case} "))), "{}", end.stderr);
    }
    if !lossy {
        let survivor = rig.plugin(12, mode, &["dead-peer"]).remove(0);
        assert!(survivor.stderr.contains("passed dead-peer"), "{}", survivor.stderr);
    }
    traffic.assert_carried(2 << 20);
}

fn device_memory_is_written_by_the_nic(rig: &Rig) {
    let said = rig.gpu_tests();
    assert!(said.contains("test result: ok.") && said.contains(" 0 ignored") && !said.contains(" 0 passed"), "{said}");
}

fn the_plugin_takes_device_pointers_and_copies_nothing(rig: &Rig) {
    for end in succeed(rig.plugin(12, "rc", &["--cuda", "properties", "short", "larger", "grouped"])) {
        assert!(end.stdout.contains(" ptrSupport=3 ") && end.stderr.contains("passed grouped"), "{end:#?}");
    }
}

fn encryption_leaves_only_datagrams(rig: &Rig) {
    let ends = succeed(rig.bench("allreduce", &LARGE.to_string(), &["--link rdma --encrypt"; 2]));
    assert_eq!(rows(&ends)[0]["link"], "rdma");
    assert!(ends[0].stderr.contains("modes ud,"), "{}", ends[0].stderr);
}

fn ranks_with_other_modes_or_none_work_together(rig: &Rig) {
    let traffic = rig.watch_traffic();
    let ends = succeed(rig.bench(
        "alltoall",
        &(3 * LARGE).to_string(),
        &["--link rdma", "--link rdma --rdma-mode ud", "--link udp"],
    ));
    assert_eq!(rows(&ends)[0]["wrong"], 0);
    assert!(ends[0].stderr.contains("is reached without RDMA for now: its link is udp"), "{}", ends[0].stderr);
    traffic.assert_carried(LARGE);
}

fn auto_takes_only_a_real_device(rig: &Rig) {
    let named = succeed(rig.bench("stream", &LARGE.to_string(), &["--shm 0 --iters 8"; 2]));
    assert_eq!(rows(&named)[0]["link"], "rdma");
    let unnamed = succeed(rig.bench("stream", &LARGE.to_string(), &["--shm 0 --iters 8 --rdma-device="; 2]));
    assert_eq!(rows(&unnamed)[0]["link"], if rig.is_emulated() { "udp" } else { "rdma" });
    assert_eq!(unnamed[0].stderr.contains("is RDMA in software"), rig.is_emulated());
}
