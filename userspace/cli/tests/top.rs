//! `braid top`, looking at endpoints in this process.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use braid::{Config, Endpoint, LinkChoice, Region};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::tcgetattr;
use nix::unistd::Pid;
use serde_json::Value;

const HOSTILE: &str = "a\x1b[2J\n\"b";

/// Two endpoints, of which the first has sent a mebibyte to the second and calls it by a hostile name.
fn pair() -> [Endpoint; 2] {
    let mut config = Config::default();
    (config.ifname, config.link) = (Some("lo".into()), LinkChoice::Udp);
    let [left, right] = [(); 2].map(|()| Endpoint::listen(&config).unwrap());
    let receiving = right.connect(&left.address()).unwrap().channel(0).recv(0, Region::zeroed(1 << 20).unwrap());
    let channel = left.connect_named(&right.address(), HOSTILE).unwrap().channel(0);
    channel.send(0, Region::zeroed(1 << 20).unwrap()).wait().unwrap();
    receiving.wait().unwrap();
    [left, right]
}

fn top() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command.env_clear().args(["top", "--interval=0.05", &format!("--pid={}", std::process::id())]);
    command
}

/// On a busy machine an endpoint may be late with an answer, so this asks until `wanted` is there.
fn showing(wanted: &str, ask: impl Fn() -> String) -> String {
    (0..30).map(|_| ask()).find(|text| text.contains(wanted)).unwrap_or_else(|| panic!("no {wanted} in {}", ask()))
}

fn printed(flags: &[&str]) -> String {
    let output = top().args(flags).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn json_has_each_peer_and_path() {
    let [left, right] = pair();
    let [own, other] = [&left, &right].map(|endpoint| endpoint.address().socket_addr().to_string());
    let text = showing("\"paths\"", || printed(&["--once", "--json", "--peer", &other]));
    let frame: Value = serde_json::from_str(&text).unwrap();
    let endpoint = frame["endpoints"].as_array().unwrap().iter().find(|endpoint| endpoint["address"] == *own).unwrap();
    let peer = &endpoint["peers"][0];
    assert!(peer["name"] == HOSTILE && peer["state"] == "open" && peer["rtt_us"].as_u64() > Some(0), "{peer}");
    let by_path: u64 = peer["paths"].as_array().unwrap().iter().map(|path| path["bytes_sent"].as_u64().unwrap()).sum();
    assert!(by_path >= 1 << 20 && peer["bytes_sent"] == by_path, "{peer}");
}

#[test]
fn without_a_terminal_it_prints_plain_text_once() {
    let _pair = pair();
    let text = showing("a?[2J?\"b", || printed(&[]));
    assert!(text.contains("    port ") && !text.contains('\x1b'), "{text}");
    assert_eq!(printed(&["--json", "--count=3"]).lines().count(), 3);
}

#[test]
fn each_job_has_a_heading() {
    let jobs = [pair(), pair()];
    for job in &jobs {
        let members = [0, 1].map(|rank| (braid::Rank(rank), job[rank].address()));
        job.iter().zip(members).for_each(|(endpoint, (rank, _))| endpoint.recorder().joined(rank, &members));
    }
    let count = || printed(&[]).lines().filter(|it| it.starts_with("== job ") && it.ends_with("of 2 here")).count();
    showing("2", || count().to_string());
}

#[test]
fn on_a_terminal_it_draws_until_q_and_restores_the_settings() {
    let _pair = pair();
    let terminal =
        nix::pty::openpty(&nix::pty::Winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let before = tcgetattr(&terminal.slave).unwrap().local_flags;
    let side = || terminal.slave.try_clone().unwrap();
    let mut child = top().env("TERM", "xterm").stdin(side()).stdout(side()).spawn().unwrap();
    let mut master = std::fs::File::from(terminal.master);
    let mut screen = BufReader::new(master.try_clone().unwrap()).bytes();
    let mut read_until = |end: &str| {
        let mut drawn = Vec::new();
        while !drawn.ends_with(end.as_bytes()) {
            drawn.push(screen.next().unwrap().unwrap());
        }
    };
    read_until("PEER");
    assert_ne!(tcgetattr(&terminal.slave).unwrap().local_flags, before);
    master.write_all(b"c").unwrap();
    read_until("mitted");
    master.write_all(b"q").unwrap();
    read_until("\x1b[?1049l");
    assert!(child.wait().unwrap().success());
    assert_eq!(tcgetattr(&terminal.slave).unwrap().local_flags, before);
}

#[test]
fn one_port_serves_the_metrics_of_every_endpoint() {
    let endpoints = pair();
    let mut child = top().arg("--prometheus=127.0.0.1:0").stderr(Stdio::piped()).spawn().unwrap();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let log = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let address = log.split('/').nth(2).unwrap();
        let _silent = TcpStream::connect(address).unwrap();
        let scrape = || {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
            std::io::read_to_string(socket).unwrap()
        };
        for endpoint in &endpoints {
            showing(&format!("braid_operations_total{{endpoint=\"{}\"", endpoint.address().socket_addr()), scrape);
        }
    }));
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    let status = child.wait().unwrap();
    outcome.unwrap();
    assert!(status.success(), "SIGTERM has no handler, so a container's first process would ignore it");
}

#[test]
fn a_bad_flag_is_refused_by_name() {
    for flag in ["--pid=4000000000", "--count=-1", "--peer=a\nb", "--prometheus=nowhere"] {
        let output = top().arg(flag).output().unwrap();
        let name = flag.split('=').next().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(name), "{output:?}");
    }
}
