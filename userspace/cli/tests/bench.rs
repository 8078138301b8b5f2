//! `braid bench` as a user runs it, over the UDP link on loopback.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

fn free_master() -> String {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().to_string()
}

fn bench(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command.env_clear().envs([("BRAID_LINK", "udp"), ("BRAID_PATHS", "4"), ("BRAID_JOIN_TIMEOUT", "20")]);
    command.arg("bench").args(args.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts one rank for each of `args`.
fn start(args: &[&str]) -> Vec<Child> {
    let job = format!("--world {} --master {}", args.len(), free_master());
    args.iter().enumerate().map(|(rank, args)| bench(&format!("{args} {job} --rank {rank}")).spawn().unwrap()).collect()
}

fn finish(ranks: Vec<Child>) -> Vec<Output> {
    ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
}

fn stdout_of_success(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout.clone()).unwrap()
}

/// The one error line of a run that failed.
fn error_of(output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{:?}: {stderr}", output.status);
    let lines: Vec<_> = stderr.lines().skip_while(|line| !line.starts_with("error: ")).collect();
    assert_eq!(lines.len(), 1, "{stderr}");
    lines[0].to_owned()
}

#[test]
fn every_operation_reports_checked_rows_from_rank_0_alone() {
    let worlds = [("pingpong", 2), ("pingpong", 4), ("stream", 2), ("stream", 4), ("incast", 3), ("alltoall", 3)];
    let collectives = ["allreduce", "allgather", "reducescatter", "broadcast", "reduce", "gather", "scatter"];
    for (op, world) in
        worlds.into_iter().chain([("allreduce", 1), ("allreduce", 4)]).chain(collectives.map(|op| (op, 3)))
    {
        let args = format!("{op} --sizes 0,12,300K --iters 6 --warmup 2 --json");
        let outputs: Vec<_> = finish(start(&vec![args.as_str(); world])).iter().map(stdout_of_success).collect();
        assert!(outputs[1..].iter().all(String::is_empty));
        let rows: Vec<Value> = outputs[0].lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(), [0, 12, 307_200]);
        for row in rows {
            let number = |field: &str| row[field].as_f64().unwrap_or_else(|| panic!("no {field} in {row}"));
            assert_eq!((row["op"].as_str(), row["link"].as_str()), (Some(op), Some("udp")));
            assert_eq!(["world", "iters", "wrong"].map(number), [world as f64, 6.0, 0.0]);
            assert_eq!(["xdp_share", "xdp_redirected"].map(number), [0.0, 0.0]);
            assert!([0.0, number("p50_us"), number("p99_us"), number("max_us")].is_sorted(), "{row}");
            assert!((0.0..=1.0).contains(&number("retransmitted")) && number("busbw_gbit") >= 0.0);
            assert_eq!(row["algo"].is_string(), !matches!(op, "pingpong" | "stream" | "incast"), "{row}");
            let copies = match op {
                "incast" => world - 1,
                "pingpong" => 2,
                _ => 1,
            };
            let bits = number("algbw_gbit") * number("mean_us") * 1e3;
            assert!((bits - 8.0 * number("bytes") * copies as f64).abs() < 1.0, "{row}");
        }
    }
}

/// The one row of a run that succeeded on every rank.
fn only_row(args: &str, world: usize) -> Value {
    let args = format!("{args} --iters 1 --warmup 0 --json");
    let outputs: Vec<_> = finish(start(&vec![args.as_str(); world])).iter().map(stdout_of_success).collect();
    serde_json::from_str(&outputs[0]).unwrap()
}

#[test]
fn every_type_reduction_and_algorithm_is_checked_and_reported() {
    let algorithms = ["ring", "recursive-doubling", "halving-doubling", "tree", "hierarchical"].into_iter().cycle();
    let pairs = "f16 avg,bf16 sum,f32 premulsum,f64 min,i8 prod,u8 and,i16 max,u16 or,i32 avg,u32 xor,i64 min,u64 sum,\
                 bool prod,complex64 prod,complex128 avg";
    for ((dtype, op), algo) in pairs.split(',').filter_map(|pair| pair.split_once(' ')).zip(algorithms) {
        let row = only_row(&format!("allreduce --sizes 20K --dtype {dtype} --op {op} --algo {algo}"), 3);
        assert_eq!([&row["dtype"], &row["redop"], &row["algo"]], [dtype, op, algo]);
    }
}

#[test]
fn runs_longer_than_one_batch_are_checked_throughout() {
    for args in ["pingpong --sizes 64 --iters 700 --json", "stream --sizes 5 --iters 70000 --json"] {
        let outputs: Vec<_> = finish(start(&[args; 2])).iter().map(stdout_of_success).collect();
        assert_eq!(serde_json::from_str::<Value>(&outputs[0]).unwrap()["wrong"], 0);
    }
}

#[test]
fn variables_stand_in_for_flags_and_flags_win() {
    let mut command = bench("allreduce --iters 3");
    command.envs([("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", "29500")]);
    let output = command.envs([("BRAID_SIZES", "1K,2K"), ("BRAID_ITERS", "9"), ("BRAID_JSON", "0")]).output().unwrap();
    let table = stdout_of_success(&output);
    let rows = table.lines().filter(|line| !line.starts_with('#')).map(|row| row.split_whitespace().take(2).collect());
    assert_eq!(rows.collect::<Vec<Vec<_>>>(), [["1024", "3"], ["2048", "3"]]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("udp"), "the link is logged by default");
}

#[test]
fn bad_input_is_one_line_that_names_the_cause() {
    for (args, cause) in [
        ("", "<OP>"),
        ("gossip", "no such operation"),
        ("broadcast --algo hierarchical", "one of auto, ring, tree"),
        ("allreduce --algo star", "no algorithm"),
        ("allreduce --dtype f8", "bf16"),
        ("allreduce --op mean", "avg"),
        ("allreduce --device tpu", "cuda"),
        ("allreduce --device cuda:4096", "--device cuda"),
        ("stream --frobnicate", "--frobnicate"),
        ("stream --sizes 1X", "256KiB"),
        ("stream --iters 0", "--iters"),
        ("stream --paths 257", "--paths"),
        ("stream --peer-timeout -1", "--peer-timeout"),
        ("stream --cc reno", "--cc"),
        ("allreduce --link rdma --rdma-device none", "RDMA"),
        ("stream", "must be even"),
        ("allreduce --sizes 1000000G", "MiB of memory"),
    ] {
        let output = bench(&format!("{args} --rank 0 --world 1 --master {}", free_master())).output().unwrap();
        assert!(error_of(&output).contains(cause), "{args}: {}", error_of(&output));
        assert_eq!((output.stdout.len(), output.stderr.iter().filter(|&&byte| byte == b'\n').count()), (0, 1));
    }
}

#[test]
fn ranks_that_disagree_all_fail_showing_both_plans() {
    for output in finish(start(&["allreduce --sizes 8", "allreduce --sizes 8", "allreduce --sizes 16"])) {
        let error = error_of(&output);
        assert!(error.contains("--sizes 8 ") && error.contains("rank 2 runs `allreduce --sizes 16 "), "{error}");
    }
}

#[test]
fn a_closed_stdout_is_an_error_and_no_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = bench(&format!("allreduce --sizes 8 --rank 0 --world 1 --master {}", free_master()));
    assert!(error_of(&command.stdout(writer).output().unwrap()).contains("cannot write the results"));
}

#[test]
fn a_killed_rank_fails_the_others_by_name() {
    let args = format!("allreduce --json --peer-timeout 2 --iters 100 --sizes 8{}", ",4M".repeat(63));
    let mut ranks = start(&[args.as_str(); 4]);
    let mut rows = BufReader::new(ranks[0].stdout.take().unwrap());
    rows.read_line(&mut String::new()).unwrap();
    let mut victim = ranks.remove(2);
    victim.kill().unwrap();
    victim.wait().unwrap();
    for output in finish(ranks) {
        assert!(error_of(&output).contains("rank 2 (127.0.0.1:"), "{}", error_of(&output));
    }
}

#[test]
fn the_raw_link_runs_with_no_protocol_and_refuses_what_needs_one() {
    for op in ["pingpong", "stream"] {
        let row = only_row(&format!("{op} --raw --sizes 3000"), 2);
        assert!(row["link"] == "raw-udp" && row["wrong"] == 0 && row["algbw_gbit"].as_f64() > Some(0.0), "{row}");
    }
    for (args, cause) in [("allreduce", "only pingpong and stream"), ("stream --link auto", "--link xdp or --link udp")]
    {
        let refused = bench(&format!("{args} --raw --rank 0 --world 2 --master {}", free_master())).output().unwrap();
        assert!(error_of(&refused).contains(cause));
    }
}

#[test]
fn compare_sets_two_saved_runs_side_by_side() {
    let directory = tempfile::tempdir().unwrap();
    let save = |name: &str, bytes: Vec<u8>| std::fs::write(directory.path().join(name), bytes).unwrap();
    let compare = |files: &str| bench(&format!("compare {files}")).current_dir(directory.path()).output().unwrap();
    let mut row = only_row("allreduce --sizes 1K", 2);
    row["p50_us"] = 300.into();
    save("a", format!("\u{feff}{row}\r\n\r\n").into());
    (row["p50_us"], row["link"]) = (100.into(), "xdp\u{1b}".into());
    save("b", format!("\u{feff}{row}\r{row}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect());
    let table = stdout_of_success(&compare("a b"));
    let cells = table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(cells, "allreduce udp / xdp? 2 1 KiB 300 µs 100 µs 27.3 Mb/s 81.9 Mb/s 3.00x");

    save("run", include_bytes!("../../results/tests/version-1.json").into());
    let table = stdout_of_success(&compare("run run"));
    assert!(table.lines().skip(4).all(|line| line.contains("1.00x")) && table.contains("pair-3498"), "{table}");
    save("cut", format!("{row}\n{{\"op\":").into());
    for (files, cause) in [("a cut", "cut: line 2"), ("none a", "cannot read none"), ("a run", "no case in common")] {
        assert!(error_of(&compare(files)).contains(cause), "{files}");
    }
}
