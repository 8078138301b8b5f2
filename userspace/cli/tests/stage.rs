//! `braid stage` as a user runs it, over the UDP link on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::SystemTime;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

const BRAID: &str = env!("CARGO_BIN_EXE_braid");

fn free_address() -> String {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().to_string()
}

/// Runs `script` in `directory`, with the command as `$0`.
fn shell(directory: &Path, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.env_clear().envs([("BRAID_LINK", "udp"), ("BRAID_PATHS", "4"), ("BRAID_PEER_TIMEOUT", "30")]);
    command.env("PATH", "/usr/bin:/bin").env("TMPDIR", directory).env("HOME", directory).current_dir(directory);
    command.args(["-c", script, BRAID]).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs a rank with each script.
fn job(directory: &Path, scripts: &[&str]) -> Vec<Output> {
    let variables = [("BRAID_WORLD", scripts.len().to_string()), ("BRAID_MASTER", free_address())];
    let start = |(rank, script): (usize, &&str)| {
        shell(directory, script).envs(variables.clone()).env("BRAID_RANK", rank.to_string()).spawn().unwrap()
    };
    let ranks: Vec<Child> = scripts.iter().enumerate().map(start).collect();
    ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
}

fn stdout_of_success(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout.clone()).unwrap()
}

fn scratch() -> (tempfile::TempDir, Vec<u8>) {
    let (scratch, mut bytes) = (tempfile::tempdir().unwrap(), vec![0; 3_000_000]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::create_dir(scratch.path().join("in")).unwrap();
    fs::write(scratch.path().join("in/model"), &bytes).unwrap();
    (scratch, bytes)
}

const STAGE: &str = "exec $0 stage in out$BRAID_RANK";

#[test]
fn rank_0_alone_reports_and_the_class_is_background_unless_another_is_given() {
    let (scratch, bytes) = scratch();
    let outputs = job(scratch.path(), &[&*format!("{STAGE} --json"); 3]);
    assert_eq!([stdout_of_success(&outputs[1]), stdout_of_success(&outputs[2])], ["", ""]);
    let mut row: Value = serde_json::from_str(&stdout_of_success(&outputs[0])).unwrap();
    let [seconds, gbit] = ["seconds", "gbit"].map(|field| row.as_object_mut().unwrap().remove(field).unwrap());
    assert!((seconds.as_f64().unwrap() * gbit.as_f64().unwrap() - 0.024).abs() < 1e-9);
    let expected = json!({
        "world": 3, "class": "background", "files": 1, "bytes": 3_000_000, "ignored": 0, "chain": [0, 1, 2],
        "bytes_sent": 3_000_000, "files_written": 2, "files_skipped": 0, "bytes_received": 6_000_000, "bytes_reused": 0,
    });
    assert_eq!(row, expected);
    assert!(fs::read(scratch.path().join("out2/model")).unwrap() == bytes && !scratch.path().join("out0").exists());

    let again = stdout_of_success(&job(scratch.path(), &[STAGE; 3])[0]);
    assert!(again.starts_with("Staged 1 file (2.86 MiB) to 2 destinations") && again.contains("0 written, 2 already"));
    for script in [format!("{STAGE} --json --class low"), format!("BRAID_CLASS=low {STAGE} --json")] {
        assert!(stdout_of_success(&job(scratch.path(), &[&script])[0]).contains(r#""class":"low""#));
    }
}

#[test]
fn a_limit_on_file_size_fails_every_rank_and_the_next_run_goes_on_from_there() {
    let (scratch, bytes) = scratch();
    // Blocks of 512 bytes, so two batches fit.
    for output in job(scratch.path(), &[STAGE, &format!("ulimit -f 4096; {STAGE}"), STAGE]) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains("\"out1/model\": File too large"), "{stderr}");
    }
    assert!(!scratch.path().join("out1/model").exists() && !scratch.path().join("out2/model").exists());
    let outputs = job(scratch.path(), &[&*format!("{STAGE} --json"); 2]);
    let row: Value = serde_json::from_str(&stdout_of_success(&outputs[0])).unwrap();
    assert_eq!(row["bytes_reused"], 2 << 20);
    assert!(fs::read(scratch.path().join("out1/model")).unwrap() == bytes);
}

#[test]
fn ranks_that_launch_starts_on_one_host_write_once() {
    let (scratch, bytes) = scratch();
    let script = format!("exec $0 launch --hosts localhost:3 --master {} $0 stage in out", free_address());
    let stdout = stdout_of_success(&shell(scratch.path(), &script).output().unwrap());
    assert!(stdout.contains("to 1 destination in") && stdout.contains("1 written"), "{stdout}");
    assert!(fs::read(scratch.path().join("out/model")).unwrap() == bytes);
}

#[test]
fn a_served_directory_is_read_until_the_server_is_told_to_stop() {
    let (scratch, bytes) = scratch();
    // The time-out only bounds a test that fails before it sends its signal.
    let script = "exec timeout 100 $0 stage in --serve 127.0.0.1:0 --json";
    let mut server = shell(scratch.path(), script).spawn().unwrap();
    let (mut stdout, mut line) = (BufReader::new(server.stdout.take().unwrap()), String::new());
    stdout.read_line(&mut line).unwrap();
    let address = serde_json::from_str::<Value>(&line).unwrap()["address"].as_str().unwrap().to_owned();
    let mut config = braid_stage::config_beside(&braid::Config::default());
    config.key = Some(fs::read_to_string(scratch.path().join(".config/braid/key")).unwrap().trim().into());
    let dataset = braid_stage::Dataset::open(&address, scratch.path(), 1 << 30, SystemTime::now(), config).unwrap();
    assert!(fs::read(dataset.file("model".as_ref(), &|| false).unwrap().path()).unwrap() == bytes);

    kill(Pid::from_raw(server.id() as i32), Signal::SIGTERM).unwrap();
    line.clear();
    stdout.read_to_string(&mut line).unwrap();
    assert!(server.wait().unwrap().success() && line.contains(r#""requests":7"#), "{line}");
}

#[test]
fn a_command_line_needs_either_a_destination_or_an_address() {
    let scratch = tempfile::tempdir().unwrap();
    for (args, code) in
        [("in", 2), ("in out --serve 127.0.0.1:0", 2), ("in --serve 127.0.0.1:0", 1), (". --serve x", 1)]
    {
        let output = shell(scratch.path(), &format!("exec $0 stage {args}")).output().unwrap();
        assert_eq!((output.status.code(), output.stderr.starts_with(b"error: ")), (Some(code), true), "{args}");
    }
}
