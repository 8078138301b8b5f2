//! Privileged processes share the program among themselves.

use braid_tests::eventually;
use xtask::lab::Fault;

use crate::{MIB, all_to_all, assert_mostly_by_xdp, four_queues, hosts_with_xdp, run_exact, start};

#[test]
#[ignore = "needs root"]
fn four_processes_a_host_get_nine_tenths_of_their_bytes_by_af_xdp() {
    let testbed = four_queues(2);
    let row = run_exact(&testbed, &all_to_all(&testbed, "xdp", 4), 4);
    assert_mostly_by_xdp(&row);
    assert_eq!(hosts_with_xdp(&testbed), 0);
}

#[test]
#[ignore = "needs root"]
fn a_process_with_every_queue_gets_all_by_af_xdp_and_ranks_divide_the_queues_that_they_are_given() {
    let testbed = four_queues(1);
    let job = all_to_all(&testbed, "xdp", 1).set("--sizes", "64,4M");
    for (engines, queues) in [(4, ""), (1, "all"), (3, "0-3")] {
        let row = run_exact(&testbed, &job.clone().set("--engines", engines).set("BRAID_QUEUES", queues), 1);
        assert!(row.xdp_share > 0.99, "{engines} engines on {queues:?}: {row:?}");
    }
    let job = all_to_all(&testbed, "xdp", 2).set("--queues", "all").set("LOCAL_WORLD_SIZE", 2).endless("64K");
    let mut ranks = start(&testbed, &job, 2);
    ranks.await_traffic(&testbed, MIB);
    let claims = testbed.on_host(0, || std::fs::read_to_string("/proc/thread-self/net/unix").unwrap());
    assert_eq!(claims.matches("/queue/").count(), 4);
}

#[test]
#[ignore = "needs root"]
fn auto_sends_small_messages_by_af_xdp_and_large_ones_through_the_kernel_also_past_faults() {
    let testbed = four_queues(1);
    let job = all_to_all(&testbed, "auto", 1).set("--queues", "all").set("--sizes", "4M,64,4K").set("--iters", 8);
    let rows = job.run_exact();
    assert!(rows[0].xdp_share < 0.01 && rows[2].xdp_share > 0.9, "{rows:?}");
    for fault in [Fault::Blackhole { spine: 1 }, Fault::Loss { per_10000: 100 }] {
        testbed.lab().inject(fault).unwrap();
    }
    job.run_exact();
    assert!(testbed.lab().packets_struck().unwrap() > 0);
}

#[test]
#[ignore = "needs root"]
fn eight_processes_a_host_are_exact_on_four_queues_and_64_ports() {
    let testbed = four_queues(1);
    let job = all_to_all(&testbed, "auto", 8).set("--sizes", "64,1M").set("--ports", "7000-7063");
    let row = run_exact(&testbed, &job, 8);
    assert!(row.xdp_redirected > 0, "{row:?}");
    let spines = testbed.lab().spine_bytes().unwrap();
    assert!(spines.iter().all(|&bytes| bytes > spines.iter().sum::<u64>() / 10), "{spines:?}");
}

#[test]
#[ignore = "needs root"]
fn killing_the_job_that_attached_the_program_leaves_another_untouched_and_frees_its_queues() {
    let testbed = four_queues(1);
    let job = |port| all_to_all(&testbed, "xdp", 2).set("--master", format!("{}:{port}", testbed.master().ip()));
    let mut doomed = start(&testbed, &job(29501).endless("64K"), 2);
    doomed.await_traffic(&testbed, MIB);
    let survivor = job(29502).set("--sizes", "4M,4M").set("--iters", 8);
    let mut surviving = start(&testbed, &survivor, 2);
    eventually("both jobs have their queues", || {
        surviving.assert_running();
        let claims = |host| testbed.on_host(host, || std::fs::read_to_string("/proc/thread-self/net/unix").unwrap());
        [0, 1].map(|host| claims(host).matches("/queue/").count()) == [4, 4]
    });
    surviving.await_traffic(&testbed, 4 * MIB);
    drop(doomed);
    assert_eq!(run_exact(&testbed, &job(29503).set("--sizes", "64K"), 2).link, "xdp");
    let row = survivor.assert_exact(surviving).pop().unwrap();
    assert_mostly_by_xdp(&row);
    assert_eq!(hosts_with_xdp(&testbed), 0);
}
