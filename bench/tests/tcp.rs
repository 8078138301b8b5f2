//! The TCP peer, as processes on loopback.

use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

/// Starts a process for each of `ranks` and waits for them; the peer's own time-outs bound the wait.
fn run(ranks: &[usize], world: usize, arguments: &str) -> Vec<Output> {
    let master = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let start = |rank| {
        let line = format!("tcp {arguments} --rank {rank} --world {world} --master {master} --json");
        let mut command = Command::new(env!("CARGO_BIN_EXE_braid-peers"));
        command.args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = ranks.iter().map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

fn assert_exact(op: &str, world: usize, flags: &str) {
    let ranks: Vec<usize> = (0..world).rev().collect();
    let outputs = run(&ranks, world, &format!("{op} --sizes 20,70001,1M --iters 2 --warmup 1 {flags}"));
    assert!(outputs.iter().all(|output| output.status.success()), "{op} {flags}: {outputs:?}");
    let lines = str::from_utf8(&outputs[world - 1].stdout).unwrap().lines();
    let rows: Vec<serde_json::Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len(), 3);
    for row in rows {
        assert!(row["op"] == op && row["link"] == "tcp" && row["iters"] == 2 && row["wrong"] == 0, "{row}");
    }
}

fn assert_refused(outputs: &[Output], cause: &str) {
    assert!(outputs.iter().all(|output| output.status.code() == Some(1)), "{outputs:?}");
    assert!(String::from_utf8_lossy(&outputs[0].stderr).contains(cause), "{outputs:?}");
}

#[test]
fn every_operation_is_exact_on_one_socket_and_on_several() {
    for op in ["pingpong", "stream", "incast", "allreduce", "alltoall"] {
        assert_exact(op, 4, "--sockets 1");
        assert_exact(op, 2, "--sockets 5");
    }
}

#[test]
fn a_ring_is_exact_when_the_world_does_not_divide_the_vector() {
    assert_exact("allreduce", 3, "--sockets 3");
    assert_exact("allreduce", 7, "--sockets 2");
}

#[test]
fn balancing_is_exact() {
    for op in ["pingpong", "stream", "incast", "allreduce", "alltoall"] {
        assert_exact(op, 4, "--sockets 3 --balance 5 --congestion reno");
    }
    assert_exact("allreduce", 3, "--sockets 16 --balance 64");
}

#[test]
fn an_unknown_congestion_control_is_refused() {
    assert_refused(&run(&[0, 1], 2, "stream --congestion nonesuch"), "--congestion nonesuch");
}

#[test]
fn busy_polling_is_exact() {
    assert_exact("pingpong", 2, "--busy-poll");
}

#[test]
fn a_missing_rank_is_named() {
    assert_refused(&run(&[0], 2, "allreduce --join-timeout 0.2"), "rank 1 did not join");
}

#[test]
fn two_processes_with_one_rank_are_refused() {
    assert_refused(&run(&[0, 1, 1], 3, "allreduce --join-timeout 10"), "two processes have --rank 1");
}

#[test]
fn a_rank_of_another_job_is_turned_away_and_the_job_goes_on() {
    let master = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let start = |rank, job, launch| {
        let line = format!("tcp allreduce --sizes 8 --rank {rank} --world 2 --master {master} --job {job}");
        let mut command = Command::new(env!("CARGO_BIN_EXE_braid-peers"));
        command.args(line.split(' ')).env("BRAID_LAUNCH_ID", launch);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let first = start(0, "a", "1");
    for (job, launch) in [("b", "1"), ("a", "2")] {
        let cause = format!("is of job \"a\" (launch 1), and this rank is of job \"{job}\" (launch {launch})");
        assert_refused(&[start(1, job, launch).wait_with_output().unwrap()], &cause);
    }
    let ends = [start(1, "a", "1"), first].map(|rank| rank.wait_with_output().unwrap());
    assert!(ends.iter().all(|end| end.status.success()), "{ends:?}");
}

#[test]
fn paired_operations_refuse_an_odd_world() {
    assert_refused(&run(&[0], 3, "stream"), "even --world");
}
