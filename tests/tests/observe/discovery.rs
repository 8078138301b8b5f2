//! Which processes `braid top` finds.

use std::process::Command;

use braid_tests::{Testbed, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use xtask::lab::Settings;
use xtask::process::{Background, clear_braid_variables, output_of};

/// A rank that waits for the other to join.
fn waiting_rank(testbed: &Testbed) -> String {
    format!("bench allreduce --link udp --rank 0 --world 2 --master {}", testbed.master())
}

fn top(mut braid: Command, pid: u32) -> Value {
    clear_braid_variables(&mut braid);
    let output = output_of(braid.args(["top", "--json", "--interval=0.05", &format!("--pid={pid}")]), "");
    serde_json::from_str(&output.unwrap()).unwrap()
}

#[test]
#[ignore = "needs root"]
fn root_finds_another_namespaces_process_with_no_set_up() {
    let testbed = Testbed::with(Settings::pair());
    let braid = testbed.braid(0).get_args().last().unwrap().to_owned();
    let look = r#"unshare --net "$0" top --json --interval 0.05"#;
    let script = format!(
        r#""$0" {} & for _ in $(seq 300); do {look} | grep address && exit; sleep 0.1; done"#,
        waiting_rank(&testbed)
    );
    // With processes of its own, the search meets nothing else that runs on this machine.
    let mut command = testbed.lab().command(0, "unshare").unwrap();
    clear_braid_variables(&mut command);
    command.args(["--pid", "--fork", "--mount-proc", "sh", "-c", &script]).arg(braid);
    let frame: Value = serde_json::from_str(&output_of(&mut command, "").unwrap()).unwrap();
    let [endpoint] = &frame["endpoints"].as_array().unwrap()[..] else { panic!("{frame:#}") };
    assert_eq!([&endpoint["rank"], &endpoint["world"], &endpoint["interface"]], [&json!(0), &json!(2), &json!("eth0")]);
}

#[test]
#[ignore = "needs root"]
fn a_process_is_hidden_from_others_shown_when_stopped_and_gone_when_killed() {
    let testbed = Testbed::with(Settings::pair());
    let mut command = testbed.braid(0);
    clear_braid_variables(&mut command);
    let rank = Background::start(command.args(waiting_rank(&testbed).split(' '))).unwrap();
    let pid = rank.id();
    eventually("root sees it", || top(testbed.braid(0), pid)["endpoints"][0]["pid"] == pid);
    let others = top(testbed.unprivileged_braid(0), pid);
    assert_eq!([&others["endpoints"], &others["silent"]], [&json!([]); 2]);

    kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    assert_eq!(top(testbed.braid(0), pid)["silent"][0]["pid"], pid);

    let sockets = || output_of(testbed.lab().command(0, "cat").unwrap().arg("/proc/net/unix"), "").unwrap();
    assert!(sockets().contains("braid/observe"));
    drop(rank);
    assert!(!sockets().contains("braid/observe"));
}
