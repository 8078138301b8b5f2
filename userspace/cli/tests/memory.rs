//! A simulation that does not fit in memory ends with an error that states the limit.

use std::process::Command;

/// Runs `command` on a file that holds `toml`, with 64 MiB of memory.
fn error_of(command: &str, toml: &str) -> String {
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("large.toml"), format!("version = 1\n{toml}")).unwrap();
    let script = format!("ulimit -d 65536; exec $0 {command} large.toml");
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().current_dir(&scratch).args(["-c", &script, env!("CARGO_BIN_EXE_braid")]);
    let output = shell.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_scenario_whose_connections_do_not_fit_is_refused_before_it_runs() {
    let scenario = "network = { leaves = 16, spines = 2, hosts_per_leaf = 16 }
        links = { rate = '100Gb/s', delay = '1us', queue = '256KiB' }
        workload = [{ kind = 'all-to-all', size = 1 }]";
    let error = error_of("sim", scenario);
    assert!(
        error.starts_with("error: the simulation needs at least 1") && error.contains(" 64 MiB is available"),
        "{error}"
    );
}

#[test]
fn a_trace_that_outgrows_the_memory_ends_cleanly() {
    let trace = "network = { leaves = 2048, spines = 256, hosts_per_leaf = 1, rate = '100Gb/s' }
        job = [{ name = 'a', hosts = 'all', model = 'gpt' }]";
    for command in ["sched simulate", "sched plan"] {
        let error = error_of(command, trace);
        assert!(error.starts_with("error: the simulation needs more than the 64 MiB of memory available; "), "{error}");
    }
}
