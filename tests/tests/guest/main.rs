//! braid on a second driver and an older kernel: virtio-net under Debian's 6.1, with its peer on veth under this one.
//!
//! It is one test, since a boot costs as much as the rest.

mod zero_copy;

use braid_tests::{Ranks, Row, Testbed};
use xtask::guest::{Guest, Machine};
use xtask::lab::{HostSettings, Settings};
use xtask::process::output_of;

const SIZES: &str = "64,20000,70000,1M";
/// Emulation is slow, and slower on a busy machine.
const TIMEOUT_SECONDS: u32 = 90;

/// Host 0 of a pair, and a guest in place of host 1.
struct Pair<'a> {
    testbed: &'a Testbed,
    guest: Guest,
}

/// Quoted for a guest's shell.
fn program(testbed: &Testbed) -> String {
    format!("'{}'", testbed.braid(0).get_args().last().unwrap().to_str().unwrap().replace('\'', r"'\''"))
}

impl Pair<'_> {
    /// The command line of a rank in the guest.
    fn rank(&self, op: &str, rank: usize, world: usize, flags: &str) -> String {
        let braid = program(self.testbed);
        format!(
            "{braid} bench {op} --rank {rank} --world {world} --master {} --sizes {SIZES} --iters 3 --warmup 1 \
             --join-timeout {TIMEOUT_SECONDS} --peer-timeout {TIMEOUT_SECONDS} {flags}",
            self.testbed.master()
        )
    }

    /// Runs rank 0 on the host with the XDP link, and a rank in the guest for each of `flags`.
    fn run_exact(&self, op: &str, flags: &[&str]) -> Vec<Row> {
        let world = flags.len() + 1;
        let job = self.testbed.job(op, "xdp").set("--world", world).set("--sizes", SIZES);
        let job = job.set("--join-timeout", TIMEOUT_SECONDS).set("--peer-timeout", TIMEOUT_SECONDS);
        let first = job.start_rank(0);
        let start = |(flags, rank): (&&str, _)| self.guest.start(&self.rank(op, rank, world, flags)).unwrap();
        let ranks: Vec<_> = flags.iter().zip(1..).map(start).collect();
        let ends: Vec<_> = ranks.into_iter().map(|rank| rank.finish().unwrap()).collect();
        assert!(ends.iter().all(|end| end.status.success()), "{op} with {flags:?}: {ends:#?}");
        job.assert_exact(Ranks(vec![first]))
    }

    /// The packets that XDP has redirected on each queue, as the driver counts them.
    fn redirected(&self) -> Vec<u64> {
        let counters = self.guest.output_of("ethtool -S eth0").unwrap();
        counters
            .lines()
            .filter_map(|line| line.split_once("_xdp_redirects: "))
            .map(|(_, n)| n.parse().unwrap())
            .collect()
    }

    /// Checks that AF_XDP took `share` of the largest size's bytes, from just `queues` of the guest's queues.
    fn assert_on_xdp(&self, op: &str, flags: &[&str], share: f64, queues: usize) {
        let (before, rows) = (self.redirected(), self.run_exact(op, flags));
        let packets: Vec<_> = self.redirected().iter().zip(&before).map(|(after, before)| after - before).collect();
        let seen = rows.last().unwrap().xdp_share;
        println!("{op} with {flags:?}: AF_XDP took {seen:.3}, and the guest's queues redirected {packets:?} packets");
        assert!(rows.iter().all(|row| row.link == "xdp") && seen > share, "{rows:?}");
        // Each job brings the guest at least 2 MiB.
        let fewest = (256 << 10) / u64::from(self.testbed.lab().settings().hosts.mtu);
        assert_eq!(packets.iter().filter(|&&count| count >= fewest).count(), queues);
    }
}

#[test]
#[ignore = "needs root, and QEMU on x86-64"]
fn the_xdp_link_is_exact_on_virtio_net_under_linux_6_1() {
    let hosts = HostSettings { queues: 2, ..HostSettings::default() };
    let testbed = Testbed::with(Settings { hosts, ..Settings::pair() });
    // Only the guest is to have several queues.
    for (host, way) in [(1, "tx"), (0, "rx")] {
        output_of(testbed.lab().command(host, "ethtool").unwrap().args(["-L", "eth0", way, "1"]), "").unwrap();
    }
    let guest = Guest::boot(&Machine { in_place_of: Some((testbed.lab(), 1)), ..Machine::default() }).unwrap();
    let pair = Pair { testbed: &testbed, guest };
    let shell = |script: &str| pair.guest.output_of(script).unwrap();
    let facts = shell("uname -r; ethtool -i eth0");
    assert!(facts.starts_with("6.1.") && facts.contains("driver: virtio_net"), "{facts}");

    pair.assert_on_xdp("allreduce", &["--link xdp --engines 2"], 0.99, 2);
    // A process with one of two queues gets some packets through the kernel, until the sender has found the paths that
    // hash to it. Fewer queues would not help: this driver turns a spare one on when it is given a program.
    pair.assert_on_xdp("allreduce", &["--link xdp"], 0.65, 1);
    // A third of this job's bytes stay in the guest, and go through shared memory.
    pair.assert_on_xdp("alltoall", &["--link xdp", "--link xdp"], 0.65 * 2.0 / 3.0, 2);
    assert!(!shell("ip link show eth0").contains("xdp"), "a program outlived its processes");

    let before = pair.redirected();
    // This driver turns offloads off for a program, and drops what they had merged, so `auto` attaches none.
    pair.run_exact("allreduce", &["--link auto"]);
    assert_eq!(pair.redirected(), before);
    shell(&format!("{} xdp attach", program(&testbed)));
    let rows = pair.run_exact("allreduce", &["--link auto --engines 2"]);
    assert!(rows[0].xdp_share > 0.5 && pair.redirected() != before, "{rows:?}");
    assert!(shell("ip link show eth0").contains("xdp"), "a job took the lasting program with it");
    shell(&format!("{} xdp detach; ! ip link show eth0 | grep xdp", program(&testbed)));

    // This driver has no multi-buffer XDP yet.
    shell("ip link set eth0 mtu 9000");
    let refused = pair.guest.start(&pair.rank("allreduce", 1, 2, "--link xdp")).unwrap().finish().unwrap();
    assert!(!refused.status.success() && refused.stderr.contains("ip link set eth0 mtu 3"), "{refused:#?}");
}
