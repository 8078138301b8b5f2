use std::net::TcpListener;
use std::process::{Command, Stdio};

fn example() -> Command {
    Command::new(env!("CARGO_BIN_EXE_braid-policy-example"))
}

#[test]
fn the_policy_runs_in_the_simulator() {
    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/../../userspace/sim/scenarios/incast-15.toml");
    let output = example().arg(scenario).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(table.contains("custom") && table.contains("bystanders") && !table.contains("unfinished"), "{table}");
}

#[test]
fn the_policy_runs_on_the_wire() {
    let master = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let ranks = ["0", "1"].map(|rank| {
        let place = [("BRAID_RANK", rank), ("BRAID_WORLD", "2"), ("BRAID_MASTER", &master), ("BRAID_KEY", "a key")];
        // Shared memory would leave the policy out.
        example().envs(place).env("BRAID_SHM", "0").stdout(Stdio::piped()).spawn().unwrap()
    });
    for output in ranks.map(|rank| rank.wait_with_output().unwrap()) {
        assert!(output.status.success());
        assert!(String::from_utf8(output.stdout).unwrap().contains("exchanged 16777216 bytes, exact"));
    }
}

#[test]
fn every_policy_finishes_bursts_of_training() {
    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/../../userspace/sim/scenarios/bursts-near.toml");
    let program = env!("CARGO_BIN_EXE_braid-policy-example");
    let output = std::process::Command::new(program).args(["--compare", scenario]).output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(["reno", "pudica", "acc", "swift"].iter().all(|name| table.contains(name)), "{table}");
    assert!(output.status.success() && !table.contains("unfinished"), "{table}");
}
