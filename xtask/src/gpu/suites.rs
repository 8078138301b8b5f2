//! The suites that use no NCCL.

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Machine, Verdict};

/// Prints why torch cannot use the GPU, or nothing.
const TORCH_PROBE: &str = "
try:
    import torch
    print('' if torch.cuda.is_available() else f'torch {torch.__version__} cannot use this driver')
except ImportError as error:
    print(error)
";

pub fn cuda(machine: &mut Machine) -> Result<Verdict> {
    let mut tests = machine.command(machine.pack.program("cuda-tests"));
    // Streams that share a hardware queue wait for each other, and the tests block one on purpose.
    tests.args(["on_gpu", "--include-ignored"]).env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    let said = machine.run([tests])?.remove(0).stdout;
    said.lines().filter(|line| line.starts_with("test ")).for_each(|line| machine.report.say(line));
    ensure!(!said.contains("ok. 0 passed"), "the tests did not use the GPU\n{said}");
    Ok(Verdict::Passed)
}

pub fn pcie(machine: &mut Machine) -> Result<Verdict> {
    let mut command = machine.command(machine.pack.program("pcie"));
    command.arg(machine.args.gpus[0].to_string()).args(machine.args.rehearse.then_some("quick"));
    machine.report.say(&machine.run([command])?[0].stdout);
    Ok(Verdict::Passed)
}

/// torch cannot run on the stand-in driver, so a rehearsal has its tensors on the CPU.
pub fn torch(machine: &mut Machine, script: &str) -> Result<Verdict> {
    let python = &machine.args.python;
    let mut probe = machine.command(python);
    probe.args(["-c", if machine.args.rehearse { "import torch" } else { TORCH_PROBE }]);
    let why = machine.run([probe]).map_or_else(|error| format!("{error:#}"), |ended| ended[0].stdout.trim().into());
    if !why.is_empty() {
        return Ok(Verdict::Skipped(format!("{why}; give --python an interpreter whose torch has CUDA")));
    }
    // The script's directory comes first on the path, so the packed `braid` wins over any that is installed.
    let rank = |rank: usize| {
        let mut command = machine.command(python);
        command.arg("-B").arg(machine.pack.python().join(script));
        let device = if machine.args.rehearse { "cpu".into() } else { format!("cuda:{}", machine.args.gpus[rank]) };
        command.args([device, rank.to_string()]).arg(machine.scratch.join(script));
        command
    };
    machine.report.say(&machine.run([rank(0), rank(1)])?[0].stdout);
    Ok(Verdict::Passed)
}

#[derive(Deserialize)]
struct BenchRow {
    bytes: u64,
    algbw_gbit: f64,
}

/// `braid bench` checks the data, and fails if any is wrong.
pub fn bench(machine: &mut Machine) -> Result<Verdict> {
    machine.report.say("        op      bytes    host Gb/s  device Gb/s  device/host");
    for (op, sizes) in [("stream", "64K,1M,16M"), ("allreduce", "32K,1M,64M")] {
        let [host, device] = [false, true].map(|on_device| bench_rows(machine, op, sizes, on_device));
        for (host, device) in host?.iter().zip(&device?) {
            let (bytes, host, device) = (host.bytes, host.algbw_gbit, device.algbw_gbit);
            machine
                .report
                .say(format_args!("{op:>10} {bytes:>10} {host:>12.2} {device:>12.2} {:>11.0}%", 100.0 * device / host));
        }
    }
    Ok(Verdict::Passed)
}

fn bench_rows(machine: &Machine, op: &str, sizes: &str, on_device: bool) -> Result<Vec<BenchRow>> {
    let master = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let rank = |rank: usize| {
        let memory = if on_device { format!("cuda:{}", machine.args.gpus[rank]) } else { "cpu".into() };
        let mut command = machine.command(machine.pack.program("braid"));
        command
            .args(["bench", op, "--json", "--world", "2", "--master", &master, "--sizes", sizes, "--device", &memory]);
        command.args(["--rank", &rank.to_string(), "--iters", if machine.args.rehearse { "1" } else { "10" }]);
        command
    };
    json_lines(&machine.run([rank(0), rank(1)])?[0].stdout)
}

/// The lines that are objects, of which there must be some.
pub fn json_lines<Row: DeserializeOwned>(text: &str) -> Result<Vec<Row>> {
    let parse = |line: &str| serde_json::from_str(line).with_context(|| format!("cannot read the result {line}"));
    let rows = text.lines().filter(|line| line.starts_with('{')).map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "no result was printed\n{text}");
    Ok(rows)
}
