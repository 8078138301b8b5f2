//! `braid stage` across the fabric: the way that its data takes, and what a failure leaves on the disks.

use std::fs::{self, File};
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use braid_tests::{PATIENCE, Testbed, eventually};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, setsockopt, socket, sockopt};
use serde_json::Value;
use tempfile::TempDir;
use xtask::lab::Fault;
use xtask::process::{Background, Finished, clear_braid_variables};

const MIB: usize = 1 << 20;

struct Copy {
    testbed: Testbed,
    scratch: TempDir,
    bytes: Vec<u8>,
}

impl Copy {
    fn of(len: usize) -> Self {
        let (testbed, scratch, mut bytes) = (Testbed::fabric(), tempfile::tempdir().unwrap(), vec![0; len]);
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        fs::create_dir(scratch.path().join("0")).unwrap();
        fs::write(scratch.path().join("0/model"), &bytes).unwrap();
        Self { testbed, scratch, bytes }
    }

    fn directory(&self, rank: usize) -> PathBuf {
        self.scratch.path().join(rank.to_string())
    }

    fn start_by(&self, mut braid: Command, rank: usize, world: usize) -> Background {
        clear_braid_variables(&mut braid);
        let job = format!("--json --rank {rank} --world {world} --master {}", self.testbed.master());
        braid.arg("stage").args([self.directory(0), self.directory(rank)]).args(job.split(' '));
        Background::start(braid.env("TMPDIR", self.scratch.path()).env("XDG_CONFIG_HOME", self.scratch.path())).unwrap()
    }

    fn start(&self, world: usize) -> Vec<Background> {
        (0..world).map(|rank| self.start_by(self.testbed.braid(rank), rank, world)).collect()
    }

    /// Returns the summary, once every rank has the file and nothing else.
    fn succeed(&self, world: usize) -> Value {
        let ends = finish(self.start(world));
        assert!(ends.iter().all(|end| end.status.success()), "{ends:#?}");
        for directory in (1..world).map(|rank| self.directory(rank)) {
            assert!(fs::read(directory.join("model")).unwrap() == self.bytes);
            assert_eq!(fs::read_dir(directory).unwrap().count(), 1);
        }
        serde_json::from_str(&ends[0].stdout).unwrap()
    }

    fn await_partial(&self, rank: usize, len: usize) {
        let partials = || fs::read_dir(self.directory(rank).join(".braid-stage")).into_iter().flatten().flatten();
        eventually("data is written", || partials().any(|it| it.metadata().is_ok_and(|it| it.len() >= len as u64)));
    }

    fn assert_fail(&self, ranks: Vec<Background>, cause: &str) {
        for end in finish(ranks) {
            assert!(end.status.code() == Some(1) && end.stderr.lines().last().unwrap().contains(cause), "{end:#?}");
        }
        assert!((1..4).all(|rank| !self.directory(rank).join("model").exists()));
    }

    /// Makes the copy outlast any test, with zeros that take no room.
    fn lengthen(&self, len: usize) -> File {
        let file = File::options().write(true).open(self.directory(0).join("model")).unwrap();
        file.set_len(len as u64).unwrap();
        file
    }
}

fn finish(ranks: Vec<Background>) -> Vec<Finished> {
    let deadline = Instant::now() + PATIENCE;
    ranks.into_iter().map(|rank| rank.finish(deadline).unwrap()).collect()
}

#[test]
#[ignore = "needs root"]
fn no_byte_of_a_file_can_be_read_on_the_wire_unless_encryption_is_turned_off() {
    const TEXT: &[u8] = b"the model's weights ";
    let copy = Copy::of(0);
    fs::write(copy.directory(0).join("model"), TEXT.repeat(5000)).unwrap();
    let is_readable = |encrypt: &str| {
        let every_packet =
            || socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_NONBLOCK, SockProtocol::EthAll);
        let tap = copy.testbed.on_host(1, every_packet).unwrap();
        setsockopt(&tap, sockopt::RcvBufForce, &(64 * MIB)).unwrap();
        let start = |rank| {
            let mut braid = Command::new("env");
            let inner = copy.testbed.braid(rank);
            braid.args(["BRAID_LINK=udp", encrypt]).arg(inner.get_program()).args(inner.get_args());
            copy.start_by(braid, rank, 2)
        };
        let ends = finish([0, 1].map(start).into());
        assert!(ends.iter().all(|end| end.status.success()), "{ends:#?}");
        fs::remove_dir_all(copy.directory(1)).unwrap();
        let (mut tap, mut packet, mut heard) = (File::from(tap), vec![0; MIB], Vec::<u8>::new());
        while let Ok(len) = tap.read(&mut packet) {
            heard.extend(&packet[..len]);
        }
        assert!(heard.len() > 5000 * TEXT.len());
        heard.windows(TEXT.len()).any(|window| window == TEXT)
    };
    assert_eq!(["BRAID_ENCRYPT=", "BRAID_ENCRYPT=0"].map(is_readable), [false, true]);
}

#[test]
#[ignore = "needs root"]
fn the_chain_crosses_the_spines_at_most_once_each_way() {
    let copy = Copy::of(33 * MIB);
    let chain: Vec<usize> = serde_json::from_value(copy.succeed(4)["chain"].clone()).unwrap();
    assert!(chain.windows(2).filter(|hop| hop[0] % 2 != hop[1] % 2).count() <= 2, "{chain:?}");
}

/// For each thread, whether it is at nice 10 or more under `SCHED_BATCH`: fields 19 and 41 of proc_pid_stat(5).
fn threads_giving_way(process: &Background) -> Vec<bool> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    let field = |stat: &str, number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<i32>().ok();
    stats.map(|stat| field(&stat, 19) >= Some(10) && field(&stat, 41) == Some(nix::libc::SCHED_BATCH)).collect()
}

#[test]
#[ignore = "needs root"]
fn every_thread_gives_way_on_the_cpu_but_only_once_the_network_is_measured() {
    let copy = Copy::of(MIB);
    copy.lengthen(512 * MIB);
    let ranks = copy.start(4);
    eventually("a thread gives way", || ranks.iter().flat_map(threads_giving_way).any(|gives_way| gives_way));
    // The shortest survey sends this much across the spines.
    assert!(copy.testbed.bytes_crossed() >= MIB as u64);
    (1..4).for_each(|rank| copy.await_partial(rank, MIB));
    for threads in ranks.iter().map(threads_giving_way) {
        assert!(threads.len() > 1 && !threads.contains(&false), "{threads:?}");
    }
}

#[test]
fn a_server_gives_way_on_the_cpu() {
    let (testbed, scratch) = (Testbed::loopback(), tempfile::tempdir().unwrap());
    let mut braid = testbed.braid(0);
    clear_braid_variables(&mut braid);
    braid.arg("stage").arg(scratch.path()).args(["--link", "udp", "--serve", &testbed.master().to_string()]);
    let server = Background::start(&mut braid).unwrap();
    eventually("it listens", || TcpStream::connect(testbed.master()).is_ok());
    assert!(!threads_giving_way(&server).contains(&false));
}

#[test]
#[ignore = "needs root"]
fn a_killed_receiver_fails_the_others_and_the_next_run_resumes_under_loss() {
    let copy = Copy::of(8 * MIB);
    copy.lengthen(512 * MIB);
    let mut ranks = copy.start(3);
    copy.await_partial(2, 4 * MIB);
    drop(ranks.remove(1));
    copy.assert_fail(ranks, "rank 1 (");

    copy.lengthen(8 * MIB).write_all_at(b"new", 0).unwrap();
    let copy = Copy { bytes: fs::read(copy.directory(0).join("model")).unwrap(), ..copy };
    copy.testbed.lab().inject(Fault::Loss { per_10000: 200 }).unwrap();
    let sent = copy.succeed(3)["bytes_sent"].as_u64().unwrap() as usize;
    assert!((MIB..=5 * MIB).contains(&sent), "{sent}");
}

#[test]
#[ignore = "needs root"]
fn a_source_that_is_written_to_fails_every_rank() {
    let copy = Copy::of(MIB);
    let (source, ranks) = (copy.lengthen(512 * MIB), copy.start(3));
    copy.await_partial(2, MIB);
    source.write_all_at(b"late", 0).unwrap();
    copy.assert_fail(ranks, "changed while it was read");
}

/// `braid` on `host`, with a file system of 64 KiB on `directory` that no other process sees. It lists it at the end.
fn with_small_disk(testbed: &Testbed, host: usize, directory: &Path) -> Command {
    let script = r#"mount -t tmpfs -o size=64k none "$0" && "$@"; code=$?; ls "$0"; exit $code"#;
    let (braid, mut command) = (testbed.braid(host), Command::new("unshare"));
    fs::create_dir_all(directory).unwrap();
    command.args(["--mount", "sh", "-c", script]).arg(directory).arg(braid.get_program()).args(braid.get_args());
    command
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_fails_every_rank_whether_it_shows_before_the_writing_or_during_it() {
    for len in [3 * MIB, MIB / 2] {
        let copy = Copy::of(len);
        let full = copy.start_by(with_small_disk(&copy.testbed, 1, &copy.directory(1)), 1, 3);
        let others = [0, 2].map(|rank| copy.start_by(copy.testbed.braid(rank), rank, 3));
        copy.assert_fail(others.into(), "No space left on device");
        let end = &finish(vec![full])[0];
        assert!(end.stdout.is_empty() && end.stderr.contains("free some space"), "{end:#?}");
    }
}
