//! `braid launch` on this host, which needs no SSH. `tests/tests/operate` has the tests with a real sshd.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn launch(hosts: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command.args(["launch", "--grace", "1", "--hosts", hosts]);
    // No key file can be made there, and a launch does without.
    command.env("XDG_CONFIG_HOME", "/dev/null");
    command
}

fn script(hosts: &str, script: &str) -> Command {
    let mut command = launch(hosts);
    command.args(["sh", "-c", script]);
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort();
    lines
}

fn error_of(output: &Output) -> (Option<i32>, &str) {
    (output.status.code(), str::from_utf8(&output.stderr).unwrap().lines().last().unwrap_or_default())
}

fn is_alive(process: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Two ranks that ignore SIGTERM, each with a child and with a child in another session; and all of their ids.
fn start_stubborn_ranks() -> (Child, Vec<String>) {
    let stubborn = "trap '' TERM; sleep 100 & child=$!; setsid sleep 100 & echo $$ $child $!; wait";
    let mut launcher = script("localhost:2", stubborn).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().take(2).map(Result::unwrap);
    let ids: Vec<_> = lines.flat_map(|line| line.split(' ').skip(2).map(String::from).collect::<Vec<_>>()).collect();
    assert_eq!(ids.iter().filter(|id| is_alive(id)).count(), 6);
    (launcher, ids)
}

#[test]
fn each_rank_gets_braids_and_torchs_variables() {
    let show = "echo $BRAID_RANK/$BRAID_WORLD $BRAID_MASTER $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK \
                $MASTER_ADDR:$MASTER_PORT";
    let output =
        script("localhost:2,127.0.0.1", show).env("BRAID_RANK", "9").env("BRAID_MASTER", ":29501").output().unwrap();
    assert_eq!(
        sorted_lines(&output.stdout),
        [
            "[0 localhost] 0/3 localhost:29501 0/3 0/2 0 localhost:29500",
            "[1 localhost] 1/3 localhost:29501 1/3 1/2 0 localhost:29500",
            "[2 127.0.0.1] 2/3 localhost:29501 2/3 0/1 1 localhost:29500",
        ]
    );
    assert_eq!(error_of(&output), (Some(0), ""));
}

#[test]
fn launches_that_start_at_once_share_no_port_and_no_key() {
    let start = |_| {
        let mut command = script("localhost", "echo $MASTER_PORT ${BRAID_MASTER#*:} $BRAID_LAUNCH_KEY; sleep 100");
        command.envs([("BRAID_NO_LABEL", "1"), ("BRAID_KEY", "shared"), ("BRAID_JOB", "shared")]);
        command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    };
    // Another program may hold it already.
    let taken = TcpListener::bind("127.0.0.1:29500");
    let mut launchers: Vec<Child> = (0..8).map(start).collect();
    let line = |launcher: &mut Child| BufReader::new(launcher.stdout.as_mut()?).lines().next()?.ok();
    let lines: Vec<String> = launchers.iter_mut().filter_map(line).collect();
    for launcher in &mut launchers {
        launcher.kill().and_then(|()| launcher.wait()).unwrap();
    }
    let words: HashSet<&str> = lines.iter().flat_map(|line| line.split(' ')).collect();
    assert!(words.len() == 3 * 8 && (taken.is_err() || !words.contains("29500")), "{lines:?}");
}

#[test]
fn arguments_and_values_arrive_byte_for_byte() {
    let word = b"it's \"$(echo x)\" `echo y` * ~ \\ ; # }\n\xff";
    let mut command = launch("localhost");
    command.args(["--no-label", "-x"]).arg(OsStr::from_bytes(&[b"VALUE=", &word[..]].concat()));
    command.args(["sh", "-c", r#"printf '%s|' "$VALUE" "$@""#, "sh", "", "--hosts"]).arg(OsStr::from_bytes(word));
    assert_eq!(command.output().unwrap().stdout, [word, &b"||--hosts|"[..], word, b"|\n"].concat());
}

#[test]
fn the_key_survives_a_sudo_that_clears_the_environment() {
    let directory = tempfile::tempdir().unwrap();
    let sudo = directory.path().join("sudo");
    // Written by another process: a descriptor of ours could reach a child of another test, and make it "busy".
    let stand_in = "#!/bin/sh\n[ $1 = -n ] && shift && exec env -i PATH=/usr/bin:/bin SUDO_USER=me \"$@\"";
    Command::new("sh").args(["-c", "echo \"$1\" > $0; chmod +x $0"]).arg(sudo).arg(stand_in).status().unwrap();
    let mut command = script("localhost", "echo $SUDO_USER $BRAID_KEY");
    command.env("PATH", format!("{}:/usr/bin:/bin", directory.path().display()));
    let output = command.env("BRAID_SUDO", "1").env("BRAID_KEY", "secret").output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["[0 localhost] me secret"]);
}

#[test]
fn long_lines_from_many_ranks_are_never_torn() {
    let chatter = "for line in 1 2 3 4 5; do head -c 100000 /dev/zero | tr '\\0' $RANK; echo; done; printf end >&2";
    let output = script("localhost:4", chatter).output().unwrap();
    let line = |index: usize| format!("[{0} localhost] {1}", index / 5, (index / 5).to_string().repeat(100_000));
    assert!(sorted_lines(&output.stdout) == (0..20).map(line).collect::<Vec<_>>());
    assert_eq!(sorted_lines(&output.stderr), [0, 1, 2, 3].map(|rank| format!("[{rank} localhost] end")));
}

#[test]
fn the_first_failure_stops_the_rest_and_gives_the_exit_code() {
    for (end, code, cause) in [("exit 7", 7, "7"), ("exit 255", 255, "255"), ("kill -INT $$", 130, "130 (SIGINT)")] {
        let output = script("localhost:3", &format!("[ $RANK = 1 ] && {end}; sleep 100; echo late")).output().unwrap();
        let expected = format!("error: rank 1 on localhost failed with exit code {cause}");
        assert_eq!((error_of(&output), output.stdout.len()), ((Some(code), expected.as_str()), 0));
    }
}

#[test]
fn ctrl_c_returns_only_when_nothing_of_the_ranks_is_left() {
    let (launcher, processes) = start_stubborn_ranks();
    kill(Pid::from_raw(launcher.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(error_of(&launcher.wait_with_output().unwrap()), (Some(130), "error: stopped by SIGINT"));
    assert!(!processes.iter().any(|process| is_alive(process)));
}

#[test]
fn ranks_end_when_the_launcher_is_killed() {
    let (mut launcher, processes) = start_stubborn_ranks();
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(45);
    while processes.iter().any(|process| is_alive(process)) {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_reader_that_leaves_stops_the_job() {
    let mut launcher = launch("localhost:2").arg("yes").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(launcher.stdout.take());
    assert_eq!(launcher.wait().unwrap().code(), Some(141));
}

#[test]
fn a_job_that_cannot_start_says_why() {
    for (arguments, code, cause) in [
        (&["no-such-program"][..], 127, "rank 0 on localhost: no-such-program: command not found"),
        (&["--chdir", "/no/such/place", "true"], 1, "cannot enter /no/such/place"),
        (&["--hostfile", "hosts", "true"], 1, "keep one"),
        (&["-n", "2", "true"], 1, "2 ranks do not fit in 1 slots"),
        (&["--", "-c"], 1, "not a command"),
    ] {
        let output = launch("localhost").args(arguments).output().unwrap();
        assert!(error_of(&output).0 == Some(code) && error_of(&output).1.contains(cause), "{output:?}");
    }
}

#[test]
fn a_host_without_a_tool_is_told_which() {
    let tools = ["setsid", "timeout", "dd", "grep"];
    for missing in tools {
        let path = tempfile::tempdir().unwrap();
        for tool in tools.into_iter().chain(["sh"]).filter(|&tool| tool != missing) {
            let places = ["/usr/bin", "/bin"].map(|directory| Path::new(directory).join(tool));
            symlink(places.iter().find(|place| place.exists()).unwrap(), path.path().join(tool)).unwrap();
        }
        let output = script("localhost", "true").env("PATH", path.path()).output().unwrap();
        let (code, error) = error_of(&output);
        assert!(code == Some(127) && error.contains(&format!("{missing} is missing")), "{output:?}");
    }
}
