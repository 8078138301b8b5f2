//! `braid agent`, and jobs of an ordinary user.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Instant;

use braid_tests::{Job, PATIENCE, Ranks, Testbed, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use xtask::process::{Background, Finished, clear_braid_variables};

use crate::{MIB, all_to_all, assert_mostly_by_xdp, four_queues, hosts_with_xdp};

/// The lab's hosts share a file system, so each agent has a socket of its own.
struct Agents<'a> {
    testbed: &'a Testbed,
    directory: TempDir,
}

impl<'a> Agents<'a> {
    fn new(testbed: &'a Testbed) -> Self {
        let directory = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir_in("/tmp");
        Self { testbed, directory: directory.unwrap() }
    }

    fn socket(&self, host: usize) -> PathBuf {
        self.directory.path().join(format!("{host}.sock"))
    }

    fn spawn(&self, host: usize, flags: &str) -> Background {
        let mut command = self.testbed.braid(host);
        clear_braid_variables(&mut command);
        Background::start(command.arg("agent").args(flags.split(' ')).env("BRAID_AGENT", self.socket(host))).unwrap()
    }

    fn start(&self, flags: &str) -> [Background; 2] {
        [0, 1].map(|host| {
            let mut agent = self.spawn(host, flags);
            let sockets = || std::fs::read_to_string("/proc/thread-self/net/unix").unwrap();
            eventually("the agent listens", || {
                assert!(agent.is_running());
                // The flag is `__SO_ACCEPTCON`.
                let listens = |line: &str| line.contains(" 00010000 ") && line.ends_with(".sock");
                self.testbed.on_host(host, sockets).lines().any(listens)
            });
            agent
        })
    }

    fn ranks(&self, job: &Job<'_>, per_host: usize) -> Ranks {
        let on = |host| job.clone().unprivileged().set("BRAID_AGENT", self.socket(host).display());
        Ranks((0..2 * per_host).map(|rank| on(rank / per_host).start_on(rank / per_host, rank)).collect())
    }
}

fn stop(agent: Background) -> Finished {
    kill(Pid::from_raw(agent.id() as i32), Signal::SIGTERM).unwrap();
    agent.finish(Instant::now() + PATIENCE).unwrap()
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_gets_af_xdp_through_the_agent_and_udp_without_it() {
    let testbed = four_queues(1);
    let (agents, job) = (Agents::new(&testbed), all_to_all(&testbed, "auto", 4));
    let short = job.clone().set("--sizes", "64K");
    assert_eq!(short.assert_exact(agents.ranks(&short, 4))[0].link, "udp");

    let running = agents.start("--users nobody --interfaces eth0");
    let all_by_xdp = all_to_all(&testbed, "xdp", 4);
    assert_mostly_by_xdp(&all_by_xdp.assert_exact(agents.ranks(&all_by_xdp, 4)).pop().unwrap());
    // A job that is killed hands its sockets back in whatever state they were.
    let mut killed = agents.ranks(&job.clone().endless("1M"), 4);
    killed.await_traffic(&testbed, 8 * MIB);
    drop(killed);
    assert_eq!(short.assert_exact(agents.ranks(&short, 4))[0].link, "xdp");
    for end in running.map(stop) {
        assert!(end.status.success() && end.stderr.matches("kept bound").count() >= 4, "{end:#?}");
    }
    assert!(hosts_with_xdp(&testbed) == 0 && !agents.socket(0).exists());
}

#[test]
#[ignore = "needs root"]
fn a_job_outlives_its_agent_and_the_next_agent_serves_another_beside_it() {
    let testbed = four_queues(1);
    let agents = Agents::new(&testbed);
    let running = agents.start("--groups 65534");
    let first = all_to_all(&testbed, "xdp", 2).set("--sizes", "4M,4M").set("--iters", 8);
    let mut ranks = agents.ranks(&first, 2);
    ranks.await_traffic(&testbed, 4 * MIB);
    drop(running);
    ranks.await_traffic(&testbed, MIB);
    let _running = agents.start("--groups 65534");
    let second = all_to_all(&testbed, "xdp", 2).set("--sizes", "64K");
    let second = second.set("--master", format!("{}:29501", testbed.master().ip()));
    second.assert_exact(agents.ranks(&second, 2));
    let row = first.assert_exact(ranks).pop().unwrap();
    assert_mostly_by_xdp(&row);
}

#[test]
#[ignore = "needs root"]
fn a_refused_user_is_told_why_and_a_mistaken_flag_stops_the_agent() {
    let testbed = four_queues(1);
    let agents = Agents::new(&testbed);
    for (flags, words) in
        [("--groups no-such-group", "groupadd no-such-group"), ("--interfaces eth9", "one of: lo, eth0")]
    {
        let end = agents.spawn(0, flags).finish(Instant::now() + PATIENCE).unwrap();
        assert!(end.status.code() == Some(1) && end.stderr.contains(words), "{end:#?}");
    }
    let _running = agents.start("--users 1000");
    let job = all_to_all(&testbed, "xdp", 1).set("--join-timeout", 2);
    agents.ranks(&job, 1).assert_fail(PATIENCE, &["user 65534 is not permitted"]);
    assert_eq!(hosts_with_xdp(&testbed), 0);
}
