//! Where the RDMA tests run, and how they start ranks there.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;
use xtask::cargo;
use xtask::guest::{Guest, Job, Machine};
use xtask::process::{Background, Finished, clear_braid_variables, output_of};

/// For one run of one rank, in seconds. Emulation is some fifty times slower than this machine.
const PATIENCE: u64 = 300;

/// Two devices on the two ends of a cable, and a count of full packets by source port, which tells queue pairs apart.
const SOFT_ROCE: &str = "
    ip link set lo up
    ip link add v0 type veth peer name v1
    for end in 0 1; do
        ip address add 198.19.0.$((end + 1))/24 dev v$end
        echo 1 > /proc/sys/net/ipv4/conf/v$end/accept_local
        ip link set v$end up
        rdma link add r$end type rxe netdev v$end
    done
    nft 'add table ip watch
         add set ip watch pairs { type inet_service; flags dynamic; }
         add chain ip watch in { type filter hook prerouting priority 0; }
         add rule ip watch in iifname v1 udp dport 4791 udp length > 800 add @pairs { udp sport counter }'";

pub struct Rig {
    guest: Option<Guest>,
    /// By rank, going round.
    devices: [String; 2],
    /// Holds the programs.
    programs: PathBuf,
    _scratch: TempDir,
}

impl Rig {
    pub fn find() -> Rig {
        let scratch = stripped_programs();
        let braid = scratch.path().join("braid");
        let doctor = Command::new(&braid).args(["doctor", "--local", "--only", "rdma"]).output().unwrap();
        let report = String::from_utf8_lossy(&doctor.stdout).into_owned();
        if let Some((before, _)) = report.split_once(" (GID ") {
            let device = before.split_whitespace().last().unwrap().to_owned();
            return Rig {
                guest: None,
                devices: [device.clone(), device],
                programs: scratch.path().into(),
                _scratch: scratch,
            };
        }
        let modules = ["veth", "crc32_generic", "rdma_rxe", "ib_uverbs", "nf_tables", "sch_netem"];
        let guest = Guest::boot(&Machine {
            modules: &modules,
            processors: 2,
            limit: Duration::from_secs(1500),
            ..Machine::default()
        })
        .unwrap();
        // Programs start much faster from the guest's own memory.
        guest.output_of(&format!("cp -P {}/* /dev/shm {SOFT_ROCE}", scratch.path().display())).unwrap();
        Rig { guest: Some(guest), devices: ["r0".into(), "r1".into()], programs: "/dev/shm".into(), _scratch: scratch }
    }

    pub fn is_emulated(&self) -> bool {
        self.guest.is_some()
    }

    pub fn braid(&self) -> String {
        self.programs.join("braid").display().to_string()
    }

    /// A line that names the modes of the first device.
    pub fn modes(&self) -> String {
        let report =
            self.output_of(&format!("{} doctor --local --only rdma --rdma-device {}", self.braid(), self.devices[0]));
        let modes = report.split_once("modes ").and_then(|(_, rest)| rest.split_once(';')).unwrap().0;
        assert!(!self.is_emulated() || modes == "rc, ud, uc", "{report}");
        modes.into()
    }

    /// Runs a case, unless `BRAID_TEST_CASE` lists only others; if `lossy`, with 1% of packets lost each way.
    pub fn case(&self, name: &str, lossy: bool, run: impl FnOnce()) {
        if (lossy && !self.is_emulated())
            || env::var("BRAID_TEST_CASE").is_ok_and(|wanted| !wanted.split(',').any(|it| name.contains(it)))
        {
            return;
        }
        println!("case {name}");
        let started = Instant::now();
        if lossy {
            self.output_of("for end in v0 v1; do tc qdisc add dev $end root netem loss 1%; done");
        }
        run();
        if lossy {
            let queues =
                self.output_of("for end in v0 v1; do tc -s qdisc show dev $end; tc qdisc del dev $end root; done");
            assert!(queues.contains("(dropped ") && !queues.contains("(dropped 0,"), "{queues}");
        }
        println!("  passed in {:.0?}", started.elapsed());
    }

    pub fn start(&self, script: &str) -> Job<'_> {
        self.guest.as_ref().expect("only the guest is tampered with").start(script).unwrap()
    }

    pub fn run(&self, script: &str) -> Finished {
        self.run_together(&[script.into()]).remove(0)
    }

    pub fn output_of(&self, script: &str) -> String {
        succeed(vec![self.run(script)]).remove(0).stdout
    }

    fn run_together(&self, scripts: &[String]) -> Vec<Finished> {
        if self.is_emulated() {
            let jobs: Vec<Job> = scripts.iter().map(|script| self.start(script)).collect();
            return jobs.into_iter().map(|job| job.finish().unwrap()).collect();
        }
        let start = |script: &String| {
            let mut shell = Command::new("sh");
            clear_braid_variables(&mut shell);
            Background::start(shell.args(["-ec", script])).unwrap()
        };
        let running: Vec<Background> = scripts.iter().map(start).collect();
        running.into_iter().map(|rank| rank.finish(Instant::now() + Duration::from_secs(PATIENCE)).unwrap()).collect()
    }

    fn environment(&self, rank: usize) -> String {
        let (device, records) = (&self.devices[rank % 2], self.programs.join("records"));
        format!(
            "timeout {PATIENCE} env BRAID_IFNAME=lo BRAID_KEY=secret BRAID_PEER_TIMEOUT=30 BRAID_RDMA_DEVICE={device} \
             BRAID_RECORD_DIR={}",
            records.display()
        )
    }

    fn rank(&self, op: &str, rank: usize, world: usize, flags: &str) -> String {
        let iterations = if flags.contains("--iters") { "" } else { "--iters 1" };
        let job = format!("--rank {rank} --world {world} --master 127.0.0.1:29617 --warmup 1 {iterations} --json");
        format!("{} {} bench {op} {job} {flags}", self.environment(rank), self.braid())
    }

    /// The command of a job with one rank that asks for RDMA.
    pub fn alone(&self, flags: &str) -> String {
        self.rank("allreduce", 0, 1, &format!("--link rdma {flags}"))
    }

    /// `braid bench`, with each rank's own flags.
    pub fn bench(&self, op: &str, sizes: &str, flags: &[&str]) -> Vec<Finished> {
        let rank = |(rank, own): (usize, &&str)| self.rank(op, rank, flags.len(), &format!("--sizes {sizes} {own}"));
        self.run_together(&flags.iter().enumerate().map(rank).collect::<Vec<_>>())
    }

    /// The NCCL plugin's own test driver. With `--cuda` it is on the stand-in driver, which lets the plugin copy nothing.
    pub fn plugin(&self, abi: u32, mode: &str, cases: &[&str]) -> Vec<Finished> {
        let here = self.programs.display();
        let more = match cases {
            ["dead-peer"] => "BRAID_PEER_TIMEOUT=5".into(),
            ["--cuda", ..] => format!("LD_LIBRARY_PATH={here} STAND_IN_CUDA_UNIFIED=1 STAND_IN_CUDA_NO_COPIES=1"),
            _ => String::new(),
        };
        let rank = |rank| {
            format!(
                "{} {more} BRAID_LINK=rdma BRAID_RDMA_MODE={mode} {here}/nccl-driver --plugin {here}/libnccl_net_braid.so \
                 --meet 127.0.0.1:29618 --rank={rank} --abi={abi} {}",
                self.environment(rank),
                cases.join(" ")
            )
        };
        self.run_together(&[rank(0), rank(1)])
    }

    /// What `braid-gpu`'s tests of GPUDirect say.
    pub fn gpu_tests(&self) -> String {
        let devices = self.devices.join(",");
        self.output_of(&format!(
            "BRAID_TEST_RDMA={devices} timeout {PATIENCE} {}/direct --include-ignored",
            self.programs.display()
        ))
    }

    pub fn watch_traffic(&self) -> Traffic<'_> {
        if self.is_emulated() {
            self.output_of("nft flush set ip watch pairs");
        }
        Traffic { rig: self, before: self.bytes_sent() }
    }

    /// By the first device's own count. Soft-RoCE counts packets, so for it this is an upper bound.
    fn bytes_sent(&self) -> u64 {
        let (device, port) = self.devices[0].split_once(':').unwrap_or((&self.devices[0], "1"));
        let (counter, unit) =
            if self.is_emulated() { ("hw_counters/sent_pkts", 1024) } else { ("counters/port_xmit_data", 4) };
        self.output_of(&format!("cat /sys/class/infiniband/{device}/ports/{port}/{counter}"))
            .trim()
            .parse::<u64>()
            .unwrap()
            * unit
    }
}

pub struct Traffic<'a> {
    rig: &'a Rig,
    before: u64,
}

impl Traffic<'_> {
    /// The first device has sent this many bytes, and no queue pair carried more than half of them.
    #[track_caller]
    pub fn assert_carried(self, bytes: u64) {
        // Between processes of one host a real NIC may loop packets back before it counts them.
        let counted = self.rig.bytes_sent() - self.before;
        if !self.rig.is_emulated() {
            return println!("  the port counted {counted} bytes");
        }
        assert!(counted >= bytes, "{counted} of {bytes}");
        let set = self.rig.output_of("nft list set ip watch pairs");
        let count = |rest: &str| rest.split([' ', ',', '\n']).next().unwrap().parse::<u64>().unwrap();
        let by_pair: Vec<u64> = set.split(" bytes ").skip(1).map(count).collect();
        let (total, most) = (by_pair.iter().sum::<u64>(), by_pair.iter().max().unwrap());
        assert!(total >= bytes && 2 * most < total, "{by_pair:?}");
    }
}

/// Copies of the command, the plugin, its driver and the GPUDirect tests, without their debugging information.
fn stripped_programs() -> TempDir {
    let scratch = TempDir::new().unwrap();
    let given = |name| env::var_os(name).map(PathBuf::from);
    let (braid, direct) = given("BRAID_TEST_PROGRAM").zip(given("BRAID_TEST_DIRECT")).unwrap_or_else(|| {
        let built = cargo::build(&[
            "-p",
            "braid-cli",
            "-p",
            "braid-nccl",
            "-p",
            "braid-gpu",
            "--lib",
            "--bins",
            "--test",
            "direct",
        ])
        .unwrap();
        (built.path("braid").unwrap().into(), built.test("direct").unwrap().into())
    });
    let copy = |from: &Path, name: &str| {
        output_of(Command::new("strip").arg(from).arg("-o").arg(scratch.path().join(name)), "").unwrap()
    };
    copy(&braid, "braid");
    copy(&direct, "direct");
    copy(&braid.with_file_name("libnccl_net_braid.so"), "libnccl_net_braid.so");
    output_of(
        Command::new(cargo::root().join("userspace/nccl/driver/build")).arg(scratch.path().join("nccl-driver")),
        "",
    )
    .unwrap();
    output_of(Command::new(cargo::root().join("tests/gpu/stand-in")).arg(scratch.path()), "").unwrap();
    scratch
}

#[track_caller]
pub fn succeed(ends: Vec<Finished>) -> Vec<Finished> {
    assert!(ends.iter().all(|end| end.status.success()), "{ends:#?}");
    ends
}

/// What rank 0 reported.
pub fn rows(ends: &[Finished]) -> Vec<Value> {
    let rows: Vec<Value> = ends[0].stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!rows.is_empty(), "{ends:#?}");
    rows
}
