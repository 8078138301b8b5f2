//! `braid doctor` on loopback. `tests/tests/operate` has the tests on broken hosts and networks, and those of `--fix`.

use std::ffi::OsStr;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn doctor(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command.env_clear().arg("doctor").args(arguments.split_whitespace());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(arguments: &str) -> (Option<i32>, String) {
    let Output { status, stdout, stderr } = doctor(arguments).output().unwrap();
    (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

fn free_port() -> std::net::SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

#[test]
fn the_exit_code_tells_a_warning_from_a_failure_from_a_doctor_that_could_not_run() {
    for (arguments, code, text) in [
        ("--ifname lo", 0, "WARN  interface"),
        ("--ifname lo --strict", 3, "Failures: 0."),
        ("--ifname lo --strict --link udp --only interface,link", 0, "udp, as asked"),
        ("--ifname lo --link xdp", 3, "barred by: interface"),
        ("--ifname absent0", 3, "absent0"),
        ("--world 2 --master 127.0.0.1:1", 1, "--rank"),
        ("--only moon", 2, "memlock"),
    ] {
        let (status, output) = run(arguments);
        assert!(status == Some(code) && output.contains(text), "{arguments}: {status:?}\n{output}");
    }
}

#[test]
fn a_reader_that_has_left_does_not_change_the_exit_code() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(doctor("--ifname lo --strict").stdout(writer).output().unwrap().status.code(), Some(3));
}

#[test]
fn a_key_that_is_not_text_is_refused_without_being_shown() {
    let output = doctor("--ifname lo").env("BRAID_KEY", OsStr::from_bytes(b"secret\xff")).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && error.contains("UTF-8") && !error.contains("secret"), "{output:?}");
}

#[test]
fn json_has_its_version_and_every_field() {
    let (_, output) = run("--ifname lo --link udp --only link --json");
    let mut report: Value = serde_json::from_str(&output).unwrap();
    for varying in ["name", "cloud", "mtu", "driver"] {
        report["hosts"][0].as_object_mut().unwrap().remove(varying).unwrap();
    }
    let finding = r#"{"check":"link","status":"ok","summary":"udp, as asked","fix":null,"advice":null,"ranks":[]}"#;
    let host = format!(r#"{{"interface":"lo","address":"127.0.0.1","link":null,"findings":[{finding}]}}"#);
    let expected = format!(r#"{{"version":1,"status":"ok","hosts":[{host}],"pairs":[],"findings":[]}}"#);
    assert_eq!(report, serde_json::from_str::<Value>(&expected).unwrap());
}

#[test]
fn ranks_measure_every_pair_despite_junk_at_the_masters_port() {
    let master = free_port();
    let start = |rank| {
        doctor(&format!("--rank {rank} --world 3 --master {master} --link udp --ports 20000-29000 --json"))
            .spawn()
            .unwrap()
    };
    let mut ranks: Vec<_> = (0..3).map(start).collect();
    let forged = r#"{"rank":1,"address":"guess","host":{"name":"impostor","findings":[]}}"#;
    while ranks[0].try_wait().unwrap().is_none() {
        let _ = TcpStream::connect(master).and_then(|mut stream| writeln!(stream, "{forged}"));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let ends: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(ends.iter().all(|end| end.status.success()) && ends[1].stdout.is_empty(), "{ends:?}");
    let report: Value = serde_json::from_slice(&ends[0].stdout).unwrap();
    assert!(report["hosts"][2].to_string().contains("engines listen on 3,"), "{report}");
    assert_eq!(report["hosts"][1]["name"], report["hosts"][0]["name"]);
    let is_measured =
        |pair: &&Value| ["packet_bytes", "rtt_us", "gbit"].iter().all(|name| pair[name].as_f64() > Some(0.0));
    assert_eq!(report["pairs"].as_array().unwrap().iter().filter(is_measured).count(), 6, "{report}");
}

#[test]
fn a_rank_that_never_comes_is_named_after_this_hosts_findings() {
    let (status, output) = run(&format!("--rank 0 --world 2 --master {} --link udp --join-timeout 0.2", free_port()));
    assert!(
        status == Some(1) && output.contains("udp, as asked") && output.contains("rank 1 did not join"),
        "{output}"
    );
}
