//! Two ranks of real NCCL, which take each other for different hosts.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::suites::json_lines;
use super::{Machine, Verdict};

/// Prints the path of the library that pip installed beside torch, or nothing.
const FIND_IN_PYTHON: &str = "
import glob, sys
found = [path for root in sys.path for path in glob.glob(glob.escape(root) + '/nvidia/*/lib/libnccl.so.2')]
print(*found[:1])
";

/// So that one run does not take all that the earlier ones have left.
const SECONDS_MAX: u64 = 90;

const SYSTEM_LIBRARY: &str = "libnccl.so.2";

#[derive(Clone, Copy, PartialEq)]
pub enum Net {
    Sockets,
    Braid,
}

#[derive(Deserialize)]
pub struct Row {
    op: String,
    bytes: u64,
    us: f64,
    wrong: u64,
}

pub fn run(machine: &mut Machine, net: Net, protocol: &'static str) -> Result<Verdict> {
    let Some(library) = find_library(machine) else {
        return Ok(Verdict::Skipped(format!(
            "no {SYSTEM_LIBRARY} in {}'s packages or the system; name one with --nccl",
            machine.args.python.display()
        )));
    };
    machine.report.say(format_args!("NCCL: {}", library.display()));
    // The ranks leave out the sizes that there is no time for.
    let seconds = machine.deadline.saturating_duration_since(Instant::now()).as_secs().min(SECONDS_MAX).to_string();
    let file = |name: &str| machine.scratch.join(format!("nccl-{}-{protocol}-{name}", net as u8));
    let rank = |rank: usize| {
        let mut command = launcher(machine, net);
        command.arg(machine.pack.program("nccl-rank")).arg(&library);
        command.args([machine.args.gpus[rank].to_string(), rank.to_string()]).arg(file("id")).arg(&seconds);
        command.env("NCCL_HOSTID", format!("braid-test-{rank}")).env("NCCL_DEBUG_FILE", file(&rank.to_string()));
        command.env("NCCL_PROTO", protocol);
        command
    };
    let ended = machine.run([rank(0), rank(1)]);
    let logs = ["0", "1"].map(|rank| String::from_utf8_lossy(&fs::read(file(rank)).unwrap_or_default()).into_owned());
    let check = |ended: Vec<xtask::process::Finished>| {
        let mut rows = Vec::new();
        for (end, log) in ended.iter().zip(&logs) {
            rows = json_lines(&end.stdout)?;
            verify(net, &rows, log)?;
        }
        Ok(rows)
    };
    let rows = ended.and_then(check).inspect_err(|_| logs.iter().for_each(|log| machine.report.say(log)))?;
    machine.report.say(format_args!("{} operations and sizes gave the right data on both ranks", rows.len()));
    if net == Net::Sockets {
        machine.nccl_times.insert(protocol, rows);
    } else {
        let sockets = machine.nccl_times.get(protocol).map_or(&[][..], Vec::as_slice);
        machine.report.say(comparison(sockets, &rows, machine.args.gpus[0] == machine.args.gpus[1]));
    }
    Ok(Verdict::Passed)
}

/// A command that runs its arguments with the variables that a user would have.
fn launcher(machine: &Machine, net: Net) -> Command {
    let mut command = machine.command("sh");
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"NCCL_")) {
        command.env_remove(name);
    }
    command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "INIT,NET,ENV"), ("NCCL_SOCKET_IFNAME", "=lo")]);
    // NVLink between hosts would go round the network.
    command.env("NCCL_MNNVL_ENABLE", "0");
    let settings = match net {
        Net::Sockets => "export NCCL_NET=Socket NCCL_NET_PLUGIN=none",
        Net::Braid => r#"eval "$("$0" env)""#,
    };
    command.arg("-c").arg(format!(r#"{settings} && exec "$@""#)).arg(machine.pack.program("braid"));
    command
}

fn find_library(machine: &Machine) -> Option<PathBuf> {
    let ask = |mut command: Command, arguments: &[&str]| {
        command.args(arguments);
        machine.run([command]).ok().map(|mut ended| ended.remove(0).stdout)
    };
    let in_python =
        || ask(machine.command(&machine.args.python), &["-c", FIND_IN_PYTHON]).filter(|path| !path.trim().is_empty());
    let on_path = || {
        let directories = env::var_os("LD_LIBRARY_PATH")?;
        env::split_paths(&directories).map(|directory| directory.join(SYSTEM_LIBRARY)).find(|path| path.is_file())
    };
    let in_cache =
        || ask(xtask::process::admin_command("ldconfig"), &["-p"]).filter(|cache| cache.contains(SYSTEM_LIBRARY));
    (machine.args.nccl.clone())
        .or_else(|| in_python().map(|path| path.trim().into()))
        .or_else(on_path)
        .or_else(|| in_cache().map(|_| SYSTEM_LIBRARY.into()))
}

/// Checks one rank's data, and by its log, that it all went the way that was asked for.
fn verify(net: Net, rows: &[Row], log: &str) -> Result<()> {
    for Row { op, bytes, wrong, .. } in rows {
        ensure!(*wrong == 0, "{wrong} elements were wrong in {op} of {bytes} bytes");
    }
    let expected = if net == Net::Sockets { "NET/Socket/" } else { "NET/braid/" };
    let is_route = |line: &&str| line.contains(" Channel ") && line.contains(" -> ");
    let routes: Vec<_> = log.lines().filter(is_route).filter_map(|line| Some(line.split_once(" via ")?.1)).collect();
    ensure!(!routes.is_empty(), "NCCL logged no route between the ranks");
    for route in &routes {
        ensure!(route.starts_with(expected), "NCCL sent data via {route}, and not via {expected}");
    }
    if net != Net::Sockets {
        let sent = |line: &str| line.split_once(" sent ")?.1.split_once(" bytes, received ")?.0.parse::<u64>().ok();
        let counted =
            log.lines().filter_map(sent).reduce(|a, b| a + b).context("the plugin logged no count of its bytes")?;
        let least: u64 = rows.iter().map(|row| row.bytes).sum();
        ensure!(counted >= least, "braid sent {counted} bytes, where the operations need over {least}");
    }
    Ok(())
}

/// A table of times, and of each one's speed-up over the sockets.
fn comparison(sockets: &[Row], braid: &[Row], one_gpu: bool) -> String {
    let mut table = String::from("        op      bytes   sockets µs     braid µs  times faster\n");
    for Row { op, bytes, us, .. } in braid {
        let theirs = sockets.iter().find(|row| (&row.op, row.bytes) == (op, *bytes));
        let [time, ratio] =
            theirs.map_or(["-".into(), "-".into()], |row| [format!("{:.1}", row.us), format!("{:.2}", row.us / us)]);
        table += &format!("{op:>10} {bytes:>10} {time:>12} {us:>12.1} {ratio:>13}\n");
    }
    if one_gpu {
        table += "Two processes take turns on one GPU unless MPS is running, and the turns then set these times: try --gpus 0,1.\n";
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(us: f64, wrong: u64) -> Vec<Row> {
        json_lines(&format!("noise\n{{\"op\":\"allreduce\",\"bytes\":1024,\"us\":{us},\"wrong\":{wrong}}}\n")).unwrap()
    }

    fn log(route: &str, sent: u64) -> String {
        format!(
            "h:1:1 [0] NCCL INFO Channel 00/02 : 0 1\n\
             h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via {route}\n\
             h:1:1 [0] NCCL INFO NET/braid: sent {sent} bytes, received 9 bytes\n"
        )
    }

    #[test]
    fn a_run_passes_only_if_the_data_is_right_and_went_the_way_that_was_asked_for() {
        for (net, route) in [(Net::Sockets, "NET/Socket/0"), (Net::Braid, "NET/braid/0")] {
            verify(net, &rows(1.0, 0), &log(route, 1024)).unwrap();
        }
        for (net, wrong, log, complaint) in [
            (Net::Braid, 3, log("NET/braid/0", 1024), "3 elements were wrong"),
            (Net::Braid, 0, log("NET/Socket/0", 1024), "via NET/Socket/0"),
            (Net::Braid, 0, log("NET/braid/0", 1024) + &log("SHM/direct/direct", 0), "via SHM"),
            (Net::Braid, 0, log("NET/braid/0", 1023), "braid sent 1023 bytes"),
            (Net::Braid, 0, String::new(), "no route"),
        ] {
            let error = verify(net, &rows(1.0, wrong), &log).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn the_comparison_gives_speed_ups_and_leaves_out_what_did_not_run() {
        let cells = |sockets: &[Row]| {
            comparison(sockets, &rows(25.0, 0), false).split_whitespace().skip(8).collect::<Vec<_>>().join(" ")
        };
        assert_eq!([cells(&rows(100.0, 0)), cells(&[])], ["allreduce 1024 100.0 25.0 4.00", "allreduce 1024 - 25.0 -"]);
    }
}
