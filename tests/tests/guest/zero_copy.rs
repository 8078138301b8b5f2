//! AF_XDP in zero-copy mode, between two guests with a recent kernel, virtio-net and RSS. A link that asks for that mode
//! opens only if `XDP_OPTIONS` confirms it.

use std::time::{Duration, Instant};

use braid_tests::{Row, Testbed};
use xtask::guest::{Guest, Job, Linux, Machine};
use xtask::lab::{Fabric, Fault, HostSettings, Settings};

use crate::{TIMEOUT_SECONDS, program};

const QUEUES: u8 = 2;
/// At this rate a job of so many iterations lasts 15 s or more, however fast the machine is.
const SPINE_MBIT: u32 = 8;
const ITERATIONS: u32 = 60;
const MIB: u64 = 1 << 20;

struct Guests<'a> {
    testbed: &'a Testbed,
    guests: [Guest; 2],
}

impl Guests<'_> {
    /// The first rank has an engine for each queue, and the second one engine for all. Each leaves its process id in `/run/rank`.
    fn start(&self, iterations: u32) -> [Job<'_>; 2] {
        let (braid, master) = (program(self.testbed), self.testbed.master());
        let command = |rank| {
            let engines = if rank == 0 { QUEUES } else { 1 };
            format!(
                "echo $$ > /run/rank
                 exec {braid} bench allreduce --json --rank {rank} --world 2 --master {master} --zero-copy \
                 --queues all --engines {engines} --sizes 1M --iters {iterations} --warmup 0 --join-timeout {TIMEOUT_SECONDS}"
            )
        };
        [0, 1].map(|rank| self.guests[rank].start(&command(rank)).unwrap())
    }

    /// Emulation needs more patience than the lab's ranks get.
    #[track_caller]
    fn await_traffic(&self, bytes: u64) {
        let (target, began) = (self.testbed.bytes_crossed() + bytes, Instant::now());
        while self.testbed.bytes_crossed() < target {
            assert!(began.elapsed().as_secs() < 2 * u64::from(TIMEOUT_SECONDS), "the job moves no data");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn on_second(&self, script: &str) -> String {
        self.guests[1].output_of(script).unwrap()
    }
}

#[test]
#[ignore = "needs root, and QEMU on x86-64"]
fn zero_copy_is_exact_on_every_queue_through_loss_a_link_flap_and_a_stopped_rank_and_names_a_killed_one() {
    let hosts = HostSettings { queues: QUEUES, ..HostSettings::default() };
    let fabric = Some(Fabric { mbit: SPINE_MBIT, ..Fabric::default() });
    let testbed = Testbed::with(Settings { hosts, fabric, cloud: None });
    let lab = testbed.lab();
    let boot =
        |host| Guest::boot(&Machine { linux: Linux::Recent, in_place_of: Some((lab, host)), ..Machine::default() });
    let pair = Guests { testbed: &testbed, guests: [0, 1].map(|host| boot(host).unwrap()) };

    // The second is set up for speed, and the first is as it comes.
    pair.on_second(
        "echo 16 >/proc/sys/vm/nr_hugepages
         cd /sys/class/net/eth0; echo 2 >napi_defer_hard_irqs; echo 200000 >gro_flush_timeout",
    );

    let [survivor, killed] = pair.start(1_000_000);
    pair.await_traffic(8 * MIB);
    pair.on_second("kill -KILL $(cat /run/rank)");
    killed.finish().unwrap();
    let end = survivor.finish().unwrap();
    assert!(end.stderr.contains("error: rank 1") && end.stderr.contains("is gone"), "{end:#?}");

    // On the queues that those ranks have left.
    let ranks = pair.start(ITERATIONS);
    pair.await_traffic(8 * MIB);
    lab.inject(Fault::Loss { per_10000: 200 }).unwrap();
    pair.await_traffic(4 * MIB);
    assert!(lab.packets_struck().unwrap() > 0);
    lab.heal().unwrap();
    let gateway = lab.gateway(1).unwrap();
    for fault in [
        format!("ip link set eth0 down; sleep 1; ip link set eth0 up; ip route add default via {gateway}"),
        "kill -STOP $(cat /run/rank); sleep 2; kill -CONT $(cat /run/rank)".into(),
    ] {
        pair.on_second(&fault);
        pair.await_traffic(4 * MIB);
    }
    let ends = ranks.map(|rank| rank.finish().unwrap());
    assert!(ends.iter().all(|end| end.status.success() && end.stderr.contains("zero-copy mode")), "{ends:#?}");
    let row: Row = serde_json::from_str(&ends[0].stdout).unwrap();
    assert!((row.wrong, row.iters) == (0, ITERATIONS.into()) && row.xdp_share > 0.95, "{row:?}");
    assert_eq!(
        ends.each_ref().map(|end| end.stderr.contains("(huge pages, busy polling)")),
        [false, true],
        "{ends:#?}"
    );
    let polled = pair.on_second("nstat -asz TcpExtBusyPollRxPackets");
    assert!(polled.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap() > 0, "{polled}");
    let counters = pair.on_second("ethtool -S eth0 | grep 'rx[0-9]*_xdp_redirects'; ip link show eth0");
    assert!(!counters.contains("redirects: 0") && !counters.contains("xdp "), "{counters}");
}
