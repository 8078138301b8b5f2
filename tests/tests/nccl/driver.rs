//! Runs the C driver in `userspace/nccl/driver` against the built plugin.

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Instant;

use braid_tests::{PATIENCE, Testbed};
use tempfile::TempDir;
use xtask::cargo;
use xtask::lab::{Fault, Settings};
use xtask::process::{Background, Finished, clear_braid_variables, output_of};

/// `cargo xtask test` has built the command and the plugin already; a plain `cargo test` has not.
pub static BRAID: LazyLock<PathBuf> = LazyLock::new(|| {
    let packages = ["--package", "braid-cli", "--package", "braid-nccl"];
    let build = || cargo::build(&packages).unwrap().path("braid").unwrap().to_owned();
    env::var_os("BRAID_TEST_PROGRAM").map_or_else(build, PathBuf::from)
});

pub static PLUGIN: LazyLock<PathBuf> = LazyLock::new(|| BRAID.with_file_name("libnccl_net_braid.so"));

/// Tests may be processes of their own, so it is built apart and then moved into place.
pub static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let (sources, program) = (cargo::root().join("userspace/nccl/driver"), BRAID.with_file_name("nccl-driver"));
    let changed = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if changed(&program) <= sources.read_dir().unwrap().filter_map(|entry| changed(&entry.unwrap().path())).max() {
        let apart = program.with_extension(std::process::id().to_string());
        output_of(Command::new(sources.join("build")).arg(&apart), "").unwrap();
        std::fs::rename(apart, &program).unwrap();
    }
    program
});

/// Keeps the caller's settings out of a run.
pub fn isolated(mut command: Command) -> Command {
    clear_braid_variables(&mut command);
    let foreign = |name: &OsString| {
        [&b"NCCL_"[..], b"MASTER_", b"CUDA_"].iter().any(|start| name.as_encoded_bytes().starts_with(start))
    };
    for name in env::vars_os().map(|(name, _)| name).filter(foreign) {
        command.env_remove(name);
    }
    command
}

pub fn finish(command: &mut Command) -> Finished {
    Background::start(command).unwrap().finish(Instant::now() + PATIENCE).unwrap()
}

/// The default fabric, with 2% of packets lost each way.
pub fn lossy_fabric() -> Testbed {
    LazyLock::force(&DRIVER);
    let testbed = Testbed::fabric();
    testbed.lab().inject(Fault::Loss { per_10000: 200 }).unwrap();
    testbed
}

pub fn with_two_nics() -> Testbed {
    let mut settings = Settings::fabric();
    settings.hosts.second_nic = true;
    Testbed::with(settings)
}

/// Ranks 0 and 1 of the driver.
pub struct Pair {
    ranks: [Command; 2],
    _scratch: TempDir,
}

impl Pair {
    /// On different leaves.
    pub fn across(testbed: &Testbed, version: u32, link: &str) -> Pair {
        let last = testbed.lab().settings().host_count() - 1;
        Pair::of([0, last].map(|host| testbed.lab().command(host, &*DRIVER).unwrap()), version).env("BRAID_LINK", link)
    }

    pub fn on_loopback(version: u32) -> Pair {
        Pair::of([(); 2].map(|()| Command::new(&*DRIVER)), version).env("BRAID_IFNAME", "lo").env("BRAID_LINK", "udp")
    }

    fn of(commands: [Command; 2], version: u32) -> Pair {
        let (mut ranks, place) = (commands.map(isolated), TempDir::new().unwrap());
        for (rank, command) in ranks.iter_mut().enumerate() {
            command.arg("--plugin").arg(&*PLUGIN).arg("--meet").arg(place.path().join("socket"));
            command.args([format!("--rank={rank}"), format!("--abi={version}")]);
            command.env("BRAID_RECORD_DIR", place.path());
        }
        Pair { ranks, _scratch: place }
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Pair {
        self.each(|_, command| command.env(name, &value))
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Pair {
        self.each(|_, command| command.arg(&argument))
    }

    pub fn each(mut self, change: impl Fn(usize, &mut Command) -> &mut Command) -> Pair {
        self.ranks.iter_mut().enumerate().for_each(|(rank, command)| _ = change(rank, command));
        self
    }

    pub fn run(mut self, cases: &[&str]) -> [Finished; 2] {
        let running = self.ranks.each_mut().map(|command| Background::start(command.args(cases)).unwrap());
        let deadline = Instant::now() + PATIENCE;
        let ends = running.map(|rank| rank.finish(deadline).unwrap());
        assert!(ends.iter().all(|end| !end.overdue && !end.stderr.contains("panicked")), "{}", said(&ends));
        ends
    }

    pub fn passes(self, cases: &[&str]) -> [Finished; 2] {
        let ends = self.run(cases);
        let passed = |end: &Finished| cases.iter().all(|case| end.stderr.contains(&format!("passed {case} ")));
        assert!(ends.iter().all(|end| end.status.success() && passed(end)), "{}", said(&ends));
        ends
    }

    /// For a case that needs no second rank.
    pub fn rank_0_alone(mut self, case: &str) -> Finished {
        finish(self.ranks[0].arg(case))
    }

    pub fn properties(self) -> HashMap<String, String> {
        let end = self.rank_0_alone("properties");
        assert!(end.status.success(), "{}", end.stderr);
        let fields = end.stdout.split_whitespace().map(|field| field.split_once('=').unwrap());
        fields.map(|(name, value)| (name.into(), value.into())).collect()
    }
}

pub fn said(ends: &[Finished]) -> String {
    let one = |(rank, end): (usize, &Finished)| format!("rank {rank}, {}:\n{}{}", end.status, end.stdout, end.stderr);
    ends.iter().enumerate().map(one).collect()
}

/// Checks that NCCL's logger got a warning that mentions each of `causes`.
pub fn assert_warned(end: &Finished, causes: &[&str]) {
    let mut warnings = end.stderr.lines().filter(|line| line.starts_with("NCCL WARN NET/braid: "));
    assert!(warnings.any(|line| causes.iter().all(|cause| line.contains(cause))), "no {causes:?} in:\n{}", end.stderr);
}
