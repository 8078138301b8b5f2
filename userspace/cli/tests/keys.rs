//! Who gets in when nothing is set, over loopback. Each directory that is given as a home stands for a host.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

struct Rig {
    scratch: tempfile::TempDir,
    master: String,
}

/// Killed when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Running {
    fn end(mut self) -> (bool, String) {
        let mut said = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        (self.0.wait().unwrap().success(), said)
    }

    #[track_caller]
    fn succeeds(self) {
        let (is_success, said) = self.end();
        assert!(is_success, "{said}");
    }

    #[track_caller]
    fn fails(self, cause: &str) {
        let (is_success, said) = self.end();
        assert!(!is_success && said.contains(cause), "{said}");
    }

    /// The first thing that it says of the scheduler.
    fn on_the_scheduler(&mut self) -> String {
        let mut lines = BufReader::new(self.0.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        lines.find(|line| line.contains("the scheduler at")).unwrap()
    }
}

impl Rig {
    /// The directories `A` and `B` each have a file `f` that holds their name.
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        for name in ["A", "B"] {
            fs::create_dir(scratch.path().join(name)).unwrap();
            fs::write(scratch.path().join(name).join("f"), name).unwrap();
        }
        Self { scratch, master: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().to_string() }
    }

    /// Runs `script`, with the command as `$0` and a free address as `$1`.
    fn start(&self, home: &str, script: &str) -> Running {
        let mut command = Command::new("sh");
        command.env_clear().envs([("BRAID_LINK", "udp"), ("BRAID_PATHS", "4"), ("PATH", "/usr/bin:/bin")]);
        command.env("HOME", self.path(home)).env("TMPDIR", self.path("")).current_dir(self.path(""));
        command.args(["-c", script, env!("CARGO_BIN_EXE_braid"), &self.master]);
        Running(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn rank(&self, home: &str, rank: usize, arguments: &str) -> Running {
        self.start(home, &format!("exec $0 {arguments} --rank {rank} --world 2 --master $1"))
    }

    fn await_listener(&self) {
        let deadline = Instant::now() + Duration::from_secs(45);
        while TcpStream::connect(&self.master).is_err() {
            assert!(Instant::now() < deadline);
            sleep(Duration::from_millis(10));
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn key_file(&self, home: &str) -> PathBuf {
        self.path(home).join(".config/braid/key")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

#[test]
fn a_stranger_takes_no_ranks_place_and_is_told_which_file_to_copy() {
    let rig = Rig::new();
    let first = rig.rank("ours", 0, "stage A out");
    let advice = format!("copy ~/.config/braid/key from rank 0's host to {}", rig.key_file("other").display());
    rig.rank("other", 1, "stage A loot").fails(&advice);
    rig.rank("other", 1, "stage A loot --open").fails("requires a key");
    assert!(!rig.path("loot").exists());

    fs::copy(rig.key_file("ours"), rig.key_file("other")).unwrap();
    [rig.rank("other", 1, "stage A out"), first].into_iter().for_each(Running::succeeds);
    assert_eq!(rig.read("out/f"), "A");
}

#[test]
fn a_stranger_as_rank_0_overwrites_nothing() {
    for (flag, cause) in [("", "has a different key"), ("--open", "has no key")] {
        let rig = Rig::new();
        let _stranger = rig.rank("other", 0, &format!("stage A B {flag}"));
        rig.rank("ours", 1, "stage A B").fails(cause);
        assert_eq!(rig.read("B/f"), "B");
    }
}

#[test]
fn the_text_of_the_key_file_does_as_braid_key() {
    let rig = Rig::new();
    let first = rig.rank("ours", 0, "stage A out");
    rig.await_listener();
    let script = "BRAID_KEY=$(cat ours/.config/braid/key) exec $0 stage A out --rank 1 --world 2 --master $1";
    [rig.start("other", script), first].into_iter().for_each(Running::succeeds);
    assert!(rig.read("out/f") == "A" && !rig.path("other").exists());
}

#[test]
fn one_users_copies_at_one_master_are_told_apart_by_their_names_or_else_their_sources() {
    for (ours, other, cause, member) in [
        ("A out", "B loot", r#"(staging "A"), and this rank is of a job with no name (staging "B")"#, "./A/ out"),
        ("A out --job a", "A loot --job b", r#"job "a", and this rank is of job "b""#, "unread out --job a"),
    ] {
        let rig = Rig::new();
        let first = rig.rank("home", 0, &format!("stage {ours}"));
        rig.rank("home", 1, &format!("stage {other}")).fails(cause);
        [rig.rank("home", 1, &format!("stage {member}")), first].into_iter().for_each(Running::succeeds);
        assert!(rig.read("out/f") == "A" && !rig.path("loot").exists());
    }
}

#[test]
fn launches_side_by_side_each_deliver_their_own_files() {
    let rig = Rig::new();
    let names = ["A", "B", "A", "B"].into_iter().zip(0..);
    let launch = |(name, at)| rig.start("home", &format!("exec $0 launch -H localhost:2 stage {name} out{at}"));
    names.clone().map(launch).collect::<Vec<_>>().into_iter().for_each(Running::succeeds);
    names.for_each(|(name, at)| assert_eq!(rig.read(&format!("out{at}/f")), name));
}

#[test]
fn a_launch_lets_no_other_launch_in_whatever_they_share() {
    let rig = Rig::new();
    let launch = |script: &str| {
        let launch = "BRAID_KEY=shared BRAID_JOB=shared exec $0 launch -H localhost:2 --master $1";
        rig.start("home", &format!("{launch} sh -c '{script}' $0"))
    };
    let ours = launch("until [ $RANK = 0 -o -e go ]; do sleep 0.05; done; exec $0 stage A out");
    launch("[ $RANK = 0 ] || exec $0 stage A loot").fails("not of this launch");
    fs::write(rig.path("go"), "").unwrap();
    ours.succeeds();
    assert!(rig.read("out/f") == "A" && !rig.path("loot").exists());
}

const BENCH: &str = "bench allreduce --sizes 8 --iters 1";

#[test]
fn bench_doctor_and_open_ranks_make_no_key_file() {
    let rig = Rig::new();
    for job in [BENCH, "doctor --only link", "stage A out --open"] {
        [rig.rank("one", 0, job), rig.rank("other", 1, job)].into_iter().for_each(Running::succeeds);
    }
    rig.start("one", &format!("exec $0 launch -H localhost:2 {BENCH}")).succeeds();
    assert!(!rig.path("one").exists() && !rig.path("other").exists());
}

#[test]
fn a_raw_benchmark_turns_another_jobs_rank_away_and_goes_on() {
    let rig = Rig::new();
    let rank = |rank, job| rig.rank("home", rank, &format!("bench pingpong --raw --sizes 8 --iters 1 --job {job}"));
    let first = rank(0, "a");
    rank(1, "b").fails(r#"is of job "a", and this rank is of job "b""#);
    [rank(1, "a"), first].into_iter().for_each(Running::succeeds);
}

#[test]
fn a_key_file_that_cannot_be_had_or_trusted_is_an_error_that_gives_the_fix() {
    let rig = Rig::new();
    rig.rank("/dev/null", 1, "stage A out").fails("set BRAID_KEY");
    rig.start("home", "exec $0 launch -H localhost true").succeeds();
    fs::set_permissions(rig.key_file("home"), Permissions::from_mode(0o644)).unwrap();
    for command in ["stage A --serve $1", "sched serve --listen $1", "launch -H localhost true"] {
        rig.start("home", &format!("exec $0 {command}")).fails("chmod 600");
    }
}

#[test]
fn the_scheduler_hears_its_users_jobs_however_they_were_started_and_nobody_elses() {
    let rig = Rig::new();
    let _scheduler = rig.start("head", "exec $0 sched serve --listen $1");
    rig.await_listener();
    let status = "$0 sched status --scheduler $1";
    rig.start("head", status).succeeds();
    rig.start("other", status).fails("copy ~/.config/braid/key from the scheduler's host");
    rig.start("other", &format!("{status} --open")).fails("requires a key");

    // It waits for a rank that never comes, with its endpoint open.
    let job = "$0 bench allreduce --rank 1 --world 2 --master 127.0.0.1:$port --scheduler $1";
    let mute = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let job = job.replace("$port", &mute.local_addr().unwrap().port().to_string());
    let launched_on = |home| format!("$0 launch -H localhost -x HOME=$PWD/{home}");
    for (home, launch, outcome) in [
        ("head", String::new(), "joined"),
        ("other", String::new(), "has a different key"),
        ("none", String::new(), "there is no key file"),
        ("head", launched_on("other"), "joined"),
        ("other", launched_on("head"), "joined"),
        ("other", launched_on("none"), "has a different key"),
    ] {
        let said = rig.start(home, &format!("exec {launch} {job}")).on_the_scheduler();
        assert!(said.contains(outcome), "{home} {launch}: {said}");
    }
}
