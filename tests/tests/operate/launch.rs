use std::fs;

use braid_tests::{Row, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xtask::lab::Settings;
use xtask::process::{Background, Finished};

use crate::sshd::Cluster;
use crate::{finish, run, shell};

/// Ignores SIGTERM, starts a child and a child in another session, and lists all three. Rank 1 fails when told to.
const STUBBORN: &str = "trap '' TERM; sleep 100 & child=$!; setsid sleep 100 & echo $$ $child $! >> processes
                        until [ -e fail$RANK ]; do sleep 0.1; done; exit 9";

/// Returns when both ranks run.
fn start_stubborn_ranks(cluster: &Cluster, flags: &str) -> Background {
    let mut command = cluster.launch(&format!("--hosts node0,node1 {flags} sh -c"));
    let launcher = Background::start(command.arg(STUBBORN).env("BRAID_KEY", key())).unwrap();
    eventually("both ranks run", || survivors(cluster).len() == 6);
    launcher
}

fn survivors(cluster: &Cluster) -> Vec<String> {
    let listed = fs::read_to_string(cluster.directory().join("processes")).unwrap_or_default();
    let is_alive = |id: &&str| fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    listed.split_whitespace().filter(is_alive).map(String::from).collect()
}

fn key() -> String {
    format!("key-of-test-{}", std::process::id())
}

fn assert_failed(end: &Finished, code: i32, cause: &str) {
    let error = end.stderr.lines().last().unwrap_or_default();
    assert!(end.status.code() == Some(code) && error.starts_with("error: ") && error.contains(cause), "{end:#?}");
}

#[test]
#[ignore = "needs root and sshd"]
fn a_copied_benchmark_runs_exactly_on_hosts_that_only_ssh_can_name() {
    let cluster = Cluster::start(Settings::pair());
    fs::write(cluster.directory().join("hosts"), "\u{feff}node0 slots=2\r\n# the other\r\nroot@node1:2\r\n").unwrap();
    let copy = || fs::read_dir(cluster.directory().join("cache1/braid")).unwrap().next().unwrap().unwrap().path();
    let copied = [(); 2].map(|()| {
        let mut command =
            cluster.launch("--hostfile hosts --copy --no-label bench allreduce --sizes 1M --iters 2 --json");
        let end = run(command.env("BRAID_KEY", key()).env("BRAID_LINK", "udp"));
        assert!(end.status.success(), "{end:#?}");
        let row: Row = serde_json::from_str(&end.stdout).unwrap();
        assert_eq!((row.world, row.link.as_str(), row.wrong), (4, "udp", 0));
        fs::metadata(copy().join("braid")).unwrap().modified().unwrap()
    });
    assert_eq!(copied[0], copied[1], "the second launch finds the copy");
    let found = run(cluster.launch("--hosts node1 --copy --no-label sh -c").arg("command -v braid"));
    assert_eq!(found.stdout.trim(), copy().join("braid").to_str().unwrap());
}

#[test]
#[ignore = "needs root and sshd"]
fn many_slots_on_a_host_stay_within_sshds_limits_and_arguments_stay_text() {
    let cluster = Cluster::start(Settings::pair());
    let word = "a  b;'$(echo c)' \"*\"";
    let end = run(cluster.launch("--hosts node1:32 --fanout 64 echo").arg(word));
    assert!(end.status.success(), "{end:#?}");
    assert!((0..32).all(|rank| end.stdout.contains(&format!("[{rank} node1] {word}\n"))), "{end:#?}");
}

#[test]
#[ignore = "needs root and sshd"]
fn the_key_reaches_the_ranks_in_no_argument_list_and_a_failure_stops_them_all() {
    let cluster = Cluster::start(Settings::pair());
    let launcher = start_stubborn_ranks(&cluster, "");
    let shows_key =
        |path: &std::path::Path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(&key());
    // A process shows no environment while it is in `exec`.
    eventually("every rank has the key", || {
        survivors(&cluster).iter().all(|id| shows_key(format!("/proc/{id}/environ").as_ref()))
    });
    assert!(!fs::read_dir("/proc").unwrap().any(|entry| shows_key(&entry.unwrap().path().join("cmdline"))));

    fs::write(cluster.directory().join("fail1"), "").unwrap();
    assert_failed(&finish(launcher), 9, "rank 1 on node1 failed with exit code 9");
    assert_eq!(survivors(&cluster), [""; 0]);
}

#[test]
#[ignore = "needs root and sshd"]
fn remote_ranks_end_when_the_launcher_is_killed() {
    let cluster = Cluster::start(Settings::pair());
    let launcher = start_stubborn_ranks(&cluster, "--lost-after 600");
    kill(Pid::from_raw(launcher.id() as i32), Signal::SIGKILL).unwrap();
    eventually("the ranks have ended", || survivors(&cluster).is_empty());
}

#[test]
#[ignore = "needs root and sshd"]
fn both_ends_stop_when_the_network_between_them_falls_silent() {
    let cluster = Cluster::start(Settings::pair());
    let launcher = start_stubborn_ranks(&cluster, "--lost-after 4");
    // Longer than the limit, which heartbeats must bridge.
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert_eq!(survivors(&cluster).len(), 6);
    shell(
        &cluster.testbed,
        1,
        "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; policy drop; }'",
    );
    assert_failed(&finish(launcher), 255, "lost rank 1 on node1");
    eventually("the ranks have ended", || survivors(&cluster).is_empty());
}

#[test]
#[ignore = "needs root and sshd"]
fn no_rank_starts_unless_every_host_lets_the_launcher_in() {
    let cluster = Cluster::start(Settings::pair());
    let refused = run(&mut cluster.launch("--hosts node0,no-such-user@node1 touch started"));
    assert_failed(&refused, 255, "Permission denied (publickey); check that `ssh no-such-user@node1 true` works");
    let address = cluster.testbed.lab().address(1).unwrap();
    let _mute = cluster.testbed.on_host(1, || std::net::TcpListener::bind((address, 2222)).unwrap());
    let unanswered = run(cluster.launch("--connect-timeout 1 --hosts").args(["node1 port=2222", "touch", "started"]));
    assert_failed(&unanswered, 255, "cannot start rank 0 on node1: no login in 1 s");
    assert!(!cluster.directory().join("started").exists());
}

#[test]
#[ignore = "needs root and sshd"]
fn the_guides_commands_check_and_time_two_hosts() {
    let (cluster, guide) = (Cluster::start(Settings::pair()), include_str!("../../../docs/start.md"));
    let commands: Vec<_> = guide.lines().filter_map(|line| line.strip_prefix("braid launch --hosts a,b ")).collect();
    assert_eq!(commands.len(), 2);
    for command in commands {
        let end = run(&mut cluster.launch(&format!("--hosts node0,node1 {command}")));
        assert!(end.status.success(), "{command}: {end:#?}");
    }
}
