//! Where a test's ranks run.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{LazyLock, OnceLock};
use std::{env, thread};

use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;
use xtask::lab::{Lab, Settings, TemporaryLab};

use crate::Job;

const MASTER_PORT: u16 = 29500;

/// `cargo xtask test` has built the command already; a plain `cargo test` has not.
static BRAID: LazyLock<PathBuf> = LazyLock::new(|| {
    let build = || xtask::cargo::build(&["--package", "braid-cli"]).unwrap().path("braid").unwrap().to_owned();
    env::var_os("BRAID_TEST_PROGRAM").map_or_else(build, PathBuf::from)
});

/// A lab or loopback. Only one exists at a time, since ranks that fight for cores would look like faults.
pub struct Testbed {
    lab: Option<TemporaryLab>,
    master: SocketAddr,
    public_directory: OnceLock<PathBuf>,
    config_home: TempDir,
    turn: File,
}

impl Testbed {
    /// Four hosts on the default fabric.
    pub fn fabric() -> Testbed {
        Testbed::with(Settings::fabric())
    }

    pub fn with(settings: Settings) -> Testbed {
        Lab::check_available().unwrap();
        let turn = wait_for_turn();
        let lab = Lab::temporary(settings).unwrap();
        let master = (lab.address(0).unwrap(), MASTER_PORT).into();
        Testbed {
            lab: Some(lab),
            master,
            public_directory: OnceLock::new(),
            config_home: TempDir::new().unwrap(),
            turn,
        }
    }

    /// Needs no privileges. Its jobs must use the UDP link: loopback is the machine's, not the test's.
    pub fn loopback() -> Testbed {
        let turn = wait_for_turn();
        let master = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        Testbed { lab: None, master, public_directory: OnceLock::new(), config_home: TempDir::new().unwrap(), turn }
    }

    /// Lets other tests run while `wait` does, in which this one's ranks must be idle.
    pub fn meanwhile<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.turn.unlock().unwrap();
        let outcome = wait();
        self.turn.lock().unwrap();
        outcome
    }

    /// Where rank 0 listens for the others.
    pub fn master(&self) -> SocketAddr {
        self.master
    }

    pub fn lab(&self) -> &Lab {
        self.lab.as_ref().expect("this testbed is loopback")
    }

    /// `braid bench OP` with a rank on each host; on loopback, with four ranks.
    pub fn job(&self, op: &str, link: &str) -> Job<'_> {
        let world = self.lab.as_ref().map_or(4, |lab| lab.settings().host_count());
        Job::new(self, op).set("--link", link).set("--world", world).set("--master", self.master)
    }

    /// Bytes that have crossed between the leaves.
    pub fn bytes_crossed(&self) -> u64 {
        self.lab().spine_bytes().unwrap().iter().sum()
    }

    /// Calls `make` inside a host's network namespace; a socket made there stays there.
    pub fn on_host<T: Send>(&self, host: usize, make: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(self.lab().namespace_file(host).unwrap()).unwrap();
        let inside = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            make()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// The hosts share a configuration directory, and so a key file, which is not the user's.
    pub fn braid(&self, host: usize) -> Command {
        let mut braid =
            self.lab.as_ref().map_or_else(|| Command::new(&*BRAID), |lab| lab.command(host, &*BRAID).unwrap());
        braid.env("XDG_CONFIG_HOME", self.config_home.path());
        braid
    }

    /// As `nobody`, with a login shell's usual limits.
    pub fn unprivileged_braid(&self, host: usize) -> Command {
        let mut command = self.lab().command(host, "prlimit").unwrap();
        command.args("--nofile=1024 setpriv --reuid=65534 --regid=65534 --clear-groups".split(' '));
        command.arg(self.public_directory.get_or_init(publish_braid).join("braid"));
        command
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if let Some(directory) = self.public_directory.get() {
            let _ = fs::remove_dir_all(directory);
        }
    }
}

/// A lock on the test binary orders threads and processes alike.
fn wait_for_turn() -> File {
    LazyLock::force(&BRAID);
    let turn = File::open(env::current_exe().unwrap()).unwrap();
    turn.lock().unwrap();
    turn
}

/// The target directory is often under a home that other users cannot enter.
fn publish_braid() -> PathBuf {
    let directory = Path::new("/tmp").join(format!("braid-tests-{}", process::id()));
    fs::DirBuilder::new().mode(0o700).create(&directory).unwrap();
    xtask::process::output_of(Command::new("install").arg(&*BRAID).arg(directory.join("braid")), "").unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    directory
}
