//! Fails if a packet's way through the protocol takes more instructions than it is allowed. It runs itself under callgrind,
//! whose counts do not depend on the machine's load.
//!
//! Payloads are left out: their copy and sum cost what the CPU's vector instructions make them cost.

use std::error::Error;
use std::io::Write;
use std::process::{Command, ExitCode};
use std::{env, fs};

use braid_protocol_bench::{Rig, Setup};

/// For each data packet, in a release build for x86-64: about a tenth above the measured counts.
const BUDGETS: [(&str, u64); 3] = [("send_path", 280), ("receive_path", 310), ("ack_path", 220)];

/// A count under this share of its budget means that the budget is stale, or that the path was not found.
const LEAST_SHARE: f64 = 0.7;

const COUNTED_BYTES: u64 = 128 << 20;

fn main() -> ExitCode {
    if env::args().nth(1).as_deref() == Some("--workload") {
        let mut rig = Rig::new(Setup { senders: 1, receivers: 1, mtu: 3498, payloads: false });
        println!("{}", counted_run(&mut rig));
        return ExitCode::SUCCESS;
    }
    check().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[inline(never)]
fn counted_run(rig: &mut Rig) -> u64 {
    rig.run(COUNTED_BYTES).data_packets
}

fn check() -> Result<(), Box<dyn Error>> {
    if cfg!(any(debug_assertions, not(target_arch = "x86_64"))) {
        return Err("the budgets are those of a release build for x86-64; run `cargo xtask guard` on one".into());
    }
    let mut outcome = Ok(());
    for (path, budget) in BUDGETS {
        let count = instructions_per_packet(path)?;
        writeln!(std::io::stdout(), "{path:12} {count:4} instructions a packet, of {budget} allowed")?;
        if count > budget {
            outcome = Err(format!("{path} has grown past its budget; find the cause with callgrind_annotate"));
        } else if (count as f64) < LEAST_SHARE * budget as f64 {
            outcome = Err(format!("{path} is far under its budget; lower that in {}", file!()));
        }
    }
    Ok(outcome?)
}

fn instructions_per_packet(path: &str) -> Result<u64, Box<dyn Error>> {
    let program = env::current_exe()?;
    let profile = program.with_file_name(format!("callgrind.{path}.out"));
    let mut callgrind = Command::new("valgrind");
    callgrind.args(["--tool=callgrind", "--zero-before=*counted_run*", &format!("--toggle-collect=*Rig*::{path}*")]);
    callgrind.arg(format!("--callgrind-out-file={}", profile.display())).arg(program).arg("--workload");
    let output = callgrind.output().map_err(|cause| format!("cannot run valgrind ({cause}); install it"))?;
    if !output.status.success() {
        return Err(format!("the workload failed:\n{}", String::from_utf8_lossy(&output.stderr)).into());
    }
    let packets: u64 = String::from_utf8(output.stdout)?.trim().parse()?;
    let profile = fs::read_to_string(profile)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals:")).ok_or("callgrind gave no total")?;
    Ok(total.trim().parse::<u64>()? / packets)
}
