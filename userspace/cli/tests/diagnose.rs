//! `braid diagnose` on the records of real jobs, whose ranks are threads on loopback.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Barrier;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use braid::{Config, Group, LinkChoice, Membership, Rank};
use braid_collective::Communicator;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Runs `work` on each of three ranks, which leave their records in `directory`.
fn job(directory: &Path, work: impl Fn(usize, &mut Communicator) + Sync) {
    let master = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut config = Config::default();
    (config.link, config.record_dir, config.open) = (LinkChoice::Udp, Some(directory.into()), true);
    let all_done = Barrier::new(3);
    let rank = |rank| {
        let mut communicator =
            Communicator::new(Group::join(&Membership::new(Rank(rank), 3, master), &config).unwrap());
        communicator.barrier().unwrap();
        work(rank, &mut communicator);
        all_done.wait();
    };
    scope(|scope| (0..3).for_each(|number| drop(scope.spawn(move || rank(number)))));
}

fn healthy_job() -> TempDir {
    let directory = tempdir().unwrap();
    job(directory.path(), |_, communicator| (0..5).for_each(|_| communicator.barrier().unwrap()));
    directory
}

fn diagnose(path: &Path, flags: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_braid")).env_clear().arg("diagnose").arg(path).args(flags).output().unwrap()
}

fn report(path: &Path, flags: &[&str]) -> Value {
    let output = diagnose(path, &[flags, &["--json"]].concat());
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
fn assert_blames(report: &Value, cause: &str, rank: usize) {
    assert_eq!((&report["cause"], &report["findings"][0]["ranks"]), (&json!(cause), &json!([rank])), "{report:#}");
}

#[test]
fn records_and_traces_are_private_even_in_place_of_a_public_file() {
    let (records, elsewhere) = (healthy_job(), tempdir().unwrap());
    let traces = ["new", "old"].map(|name| elsewhere.path().join(name));
    fs::write(&traces[1], "").and_then(|()| fs::set_permissions(&traces[1], Permissions::from_mode(0o644))).unwrap();
    traces.iter().for_each(|trace| drop(report(records.path(), &["--trace", trace.to_str().unwrap()])));
    let files = fs::read_dir(&records).unwrap().map(|entry| entry.unwrap().path()).chain(traces);
    let modes: Vec<_> = files.map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600; 5]);
}

#[test]
fn a_rank_that_computes_longer_is_named() {
    let directory = tempdir().unwrap();
    job(directory.path(), |rank, communicator| {
        for _ in 0..10 {
            sleep(Duration::from_millis(if rank == 1 { 200 } else { 10 }));
            communicator.barrier().unwrap();
        }
    });
    assert_blames(&report(directory.path(), &[]), "slow_rank", 1);
    let text = String::from_utf8(diagnose(directory.path(), &[]).stdout).unwrap();
    assert!(text.contains("slow rank: rank 1 (pid ") && text.contains("Next: "), "{text}");
}

#[test]
fn a_rank_that_makes_another_call_is_named() {
    let directory = tempdir().unwrap();
    let all_began = Barrier::new(3);
    job(directory.path(), |rank, communicator| {
        all_began.wait();
        match rank {
            2 => communicator.all_gather(braid::Region::zeroed(3).unwrap()).map(drop).map_err(drop).unwrap_err(),
            _ => communicator.barrier().map_err(drop).unwrap_err(),
        }
    });
    assert_blames(&report(directory.path(), &[]), "mismatch", 2);
}

#[test]
fn a_hung_job_is_asked_while_it_runs() {
    let (directory, saved) = (tempdir().unwrap(), tempdir().unwrap());
    let (pid, last) = (std::process::id().to_string(), std::sync::Mutex::new(Value::Null));
    job(directory.path(), |rank, communicator| {
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut replies =
            braid_observe::Survey { pids: vec![std::process::id()], patience: Duration::from_secs(30) }.statuses();
        let address = communicator.group().endpoint().address().socket_addr().to_string();
        replies.retain(|reply| reply.answer.as_ref().is_ok_and(|status| status.endpoint.address == address));
        let run = replies.remove(0).answer.unwrap().endpoint.job.unwrap();
        while rank == 2 && last.lock().unwrap()["cause"] != "missing_rank" && Instant::now() < deadline {
            sleep(Duration::from_millis(500));
            let flags = ["--pid", &pid, "--run", &run, "--save", saved.path().to_str().unwrap()];
            *last.lock().unwrap() = report(directory.path(), &flags);
        }
        communicator.barrier().unwrap();
    });
    let live = last.into_inner().unwrap();
    assert_blames(&live, "missing_rank", 2);
    assert_blames(&report(saved.path(), &["--run", live["run"]["id"].as_str().unwrap()]), "missing_rank", 2);
}

#[test]
fn other_runs_and_bad_files_are_set_aside_and_named() {
    let (old, new) = (healthy_job(), healthy_job());
    let old_id = report(old.path(), &[])["run"]["id"].clone();
    fs::rename(old.path(), new.path().join("earlier")).unwrap();
    let mut files = fs::read_dir(&new).unwrap().map(|entry| entry.unwrap().path());
    let cut = files.find(|path| path.to_string_lossy().contains(".rank1.")).unwrap();
    let whole = fs::read_to_string(&cut).unwrap();
    fs::write(&cut, &whole[..whole.len() / 2]).unwrap();
    fs::write(new.path().join("config.json"), "{\"lr\": 0.1}").unwrap();
    fs::write(new.path().join("later.json"), "{\"braid\": {\"version\": 2, \"recent\": 1}}").unwrap();
    fs::write(new.path().join("train.log"), "loss 0.3").unwrap();
    nix::unistd::mkfifo(&new.path().join("pipe.json"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    let newest = report(new.path(), &[]);
    assert_eq!((&newest["run"]["ranks"], &newest["other_runs"][0]["id"]), (&json!([0, 2]), &old_id), "{newest:#}");
    let notes = newest["notes"].to_string();
    for words in ["no record of rank 1", "cut short", "config.json: it is not", "has version 2", "not a file"] {
        assert!(notes.contains(words) && !notes.contains("train.log"), "{words}: {notes}");
    }
    assert_eq!(report(new.path(), &["--run", &old_id.as_str().unwrap()[..8]])["run"]["ranks"], json!([0, 1, 2]));

    fs::write(&cut, format!("\u{feff}{}", whole.replace('\n', "\r\n"))).unwrap();
    assert_eq!(report(new.path(), &[])["run"]["ranks"], json!([0, 1, 2]));
}

#[test]
fn nothing_to_read_is_an_error() {
    let directory = tempdir().unwrap();
    for (path, words) in [(directory.path(), "no flight record"), (&directory.path().join("gone"), "cannot read")] {
        let output = diagnose(path, &[]);
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}

#[test]
fn the_trace_has_every_ranks_collectives() {
    let directory = healthy_job();
    let file = directory.path().join("merged.trace");
    assert!(diagnose(directory.path(), &["--trace", file.to_str().unwrap()]).status.success());
    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    for pid in 1..=3 {
        let events = || trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["pid"] == pid);
        let name = &events().find(|event| event["name"] == "process_name").unwrap()["args"]["name"];
        assert!(name.as_str().unwrap().starts_with(&format!("rank {} on ", pid - 1)), "{name}");
        let barriers: Vec<_> = events().filter(|event| event["ph"] == "X" && event["name"] == "barrier").collect();
        assert_eq!(barriers.len(), 6);
        assert!(barriers.iter().all(|event| event["ts"].as_f64() >= Some(0.0) && event["dur"].as_f64() > Some(0.0)));
    }
}
