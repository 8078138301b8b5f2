//! Other processes for a test to kill: this program again, in a role.

use std::io::{BufRead, BufReader, Write, stdin};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::{env, fs, iter, thread};

use braid_link::LinkChoice::Xdp;
use braid_link::{Agent, AgentConfig, Link, LinkChoice, LinkConfig, LinkError};
use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use tempfile::TempDir;

use crate::lab::*;

const ROLE: &str = "BRAID_TEST_ROLE";
const READY: &str = "ready:";

/// The agent serves [`NOBODY`], this user, and this group.
pub const OTHER_USER: u32 = 65533;
pub const GROUP: u32 = 2723;

/// Never returns in a process that was started for a role. That lasts until it is killed, or its test has gone.
pub fn play_any_role() {
    let Ok(role) = env::var(ROLE) else { return };
    match role.split_once(' ') {
        Some(("agent", socket)) => {
            let mut config = AgentConfig::default();
            (config.socket, config.users, config.groups) = (socket.into(), vec![NOBODY, OTHER_USER], vec![GROUP]);
            let agent = Agent::listen(config).unwrap();
            thread::spawn(move || agent.serve());
            println!("{READY}");
            stdin().lines().count();
        }
        _ => hold_a_link(),
    }
    std::process::exit(0);
}

/// For each line of input, forks a child that lingers. `drop` has it drop the link first, and `full` forks with no
/// descriptor to spare.
#[allow(unsafe_code)]
fn hold_a_link() {
    let link = Link::open(&LinkConfig { ports: Some(7000..=7099), ..config(Xdp) }).unwrap();
    println!("{READY}{} {}", link.info().steered_port, link.info().queue.unwrap());
    for order in stdin().lines().map(Result::unwrap) {
        let _fillers = (order == "full").then(use_up_descriptors);
        // SAFETY: no other thread of this process is doing anything.
        if unsafe { libc::fork() } == 0 {
            let _kept = (order != "drop").then_some(link);
            println!("{READY}");
            let mut input = libc::pollfd { fd: 0, events: 0, revents: 0 };
            // SAFETY: there is one entry, which reports only the end of the input.
            unsafe { libc::_exit(libc::poll(&raw mut input, 1, -1)) };
        }
    }
}

fn use_up_descriptors() -> Vec<fs::File> {
    setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
    iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Process {
    fn start(host: &Host, role: &str) -> (Self, String) {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--include-ignored", "--exact", "--nocapture", thread::current().name().unwrap()])
            .env(ROLE, role);
        let mut child = host.enter(|| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let (input, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let mut process = Self { child, input, output };
        let said = process.await_ready();
        (process, said)
    }

    /// One that holds an XDP link with ports from 7000, with its steered port and its queue.
    pub fn holder(host: &Host) -> (Self, u16, u32) {
        let (process, said) = Self::start(host, "holder");
        let (port, queue) = said.split_once(' ').unwrap();
        (process, port.parse().unwrap(), queue.parse().unwrap())
    }

    pub fn fork(&mut self, order: &str) {
        writeln!(self.input, "{order}").unwrap();
        self.await_ready();
    }

    /// Its children live on until this is dropped.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    fn await_ready(&mut self) -> String {
        let mut lines = (&mut self.output).lines();
        lines.find_map(|line| Some(line.unwrap().split_once(READY)?.1.to_owned())).expect("the process has failed")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A place for an agent's socket, which any user can reach.
pub struct Office(TempDir);

impl Office {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir_in("/tmp").unwrap())
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("braid/agent.sock")
    }

    pub fn agent(&self, host: &Host) -> Process {
        Process::start(host, &format!("agent {}", self.socket().display())).0
    }

    pub fn config(&self, choice: LinkChoice) -> LinkConfig {
        LinkConfig { agent: Some(self.socket()), ..config(choice) }
    }

    pub fn open_as(&self, host: &Host, user: u32, choice: LinkChoice) -> Result<Link, LinkError> {
        host.enter(|| {
            become_user(user, &[]);
            Link::open(&self.config(choice))
        })
    }
}
