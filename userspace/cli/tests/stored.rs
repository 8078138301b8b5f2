//! Files of release 0.1.0 must always open. It wrote or accepted everything in `stored/`, so never write that anew.

use std::process::Command;

use serde_json::{Value, json};

fn braid(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command.env_clear().current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn object(arguments: &str) -> Value {
    serde_json::from_str(&braid(&format!("{arguments} --json"))).unwrap()
}

/// These fields of each item.
fn columns(items: &Value, fields: &[&str]) -> Value {
    items
        .as_array()
        .unwrap()
        .iter()
        .map(|item| fields.iter().map(|&field| item[field].clone()).collect::<Value>())
        .collect()
}

#[test]
fn a_hostfile_gives_its_hosts() {
    let hosts = ["node1", "node1", "node1", "node2", "ubuntu@10.0.0.7", "me@node3", "2001:db8::7"];
    let lines: String = hosts.iter().enumerate().map(|(rank, host)| format!("rank {rank} on {host}\n")).collect();
    assert_eq!(braid("launch --hostfile hosts --dry-run true"), lines);
}

#[test]
fn benchmark_lines_give_their_times() {
    let table = braid("bench compare bench-lines.json bench-lines.json");
    let row = table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(row, "allreduce udp 2 1 KiB 147 µs 147 µs 55.8 Mb/s 55.8 Mb/s 1.00x");
}

#[test]
fn a_scenario_gives_its_network_traffic_and_faults() {
    let report = object("sim scenario.toml");
    assert_eq!(columns(&json!([report]), &["cc", "lb", "seed", "hosts"]), json!([["dctcp", "p2c", 7, 4]]));
    assert_eq!(
        columns(&report["workloads"], &["name", "flows", "unfinished"]),
        json!([["gather", 3, 0], ["ring", 2, 0]])
    );
    // 600 kB and their headers at 10 Gb/s.
    assert!((480.0..500.0).contains(&report["workloads"][0]["line_us"].as_f64().unwrap()), "{report}");
    assert!(report["fault_drops"] != 0 && report["marks"] != 0, "{report}");
}

#[test]
fn clusters_jobs_and_traces_give_their_jobs() {
    let generated =
        json!([["generated-0", 16, 1.0], ["generated-1", 1, 0.1], ["generated-2", 64, 1.5], ["generated-3", 2, 1.0]]);
    let cluster =
        json!([["gpt", 64, 1.4], ["bert", 16, 0.3], ["ranker", 16, 0.1], ["embedder", 16, 0.15], ["resnet", 8, 0.12]]);
    let tables = json!([["made-up-a", 20, 1.0], ["made-up-b", 6, 1.0], ["made-up-c", 16, 0.2]]);
    for (file, hosts, at, jobs) in [
        ("generated-trace.toml", 64, 0.0, generated),
        ("cluster.toml", 16, 0.0, cluster),
        ("lingjun", 8, 7200.0, tables),
    ] {
        let plan = object(&format!("sched plan {file}"));
        assert_eq!((&plan["trace"]["hosts"], &plan["at_seconds"]), (&json!(hosts), &json!(at)), "{file}");
        assert_eq!(columns(&plan["jobs"], &["name", "gpus", "compute_seconds"]), jobs);
    }
    assert_eq!(object("sched simulate generated-trace.toml --schedulers spray")["seconds"], 9779.0);
}

#[test]
fn flight_records_give_their_run() {
    let report = object("diagnose records");
    assert_eq!((&report["cause"], &report["notes"]), (&json!("healthy"), &json!([])));
    assert_eq!(columns(&json!([report["run"]]), &["id", "world", "ranks"]), json!([["ea5ed25ee2c1", 2, [0, 1]]]));
}
