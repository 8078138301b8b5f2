//! Checked collectives between four ranks, over braid and over kernel TCP, in one table.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use xtask::lab::{Fabric, Lab, Settings, TemporaryLab};
use xtask::process::{Background, POLL_INTERVAL, clear_braid_variables};

use crate::interruption;

const WORLD: usize = 4;
const OPS: [&str; 2] = ["allreduce", "alltoall"];
const WORKLOAD: [&str; 7] = ["--sizes", "4M", "--warmup", "2", "--iters", "7", "--json"];
/// A run takes under ten seconds on two cores.
const RUN_LIMIT: Duration = Duration::from_secs(120);
const MASTER_PORT: u16 = 29500;

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Tcp { sockets: u8 },
    Braid { link: &'static str },
}

/// TCP goes first, while no XDP program is attached. Sixteen sockets give ECMP flows to spread, as NCCL's do.
const TRANSPORTS: [Transport; 5] = [
    Transport::Tcp { sockets: 1 },
    Transport::Tcp { sockets: 16 },
    Transport::Braid { link: "tcp" },
    Transport::Braid { link: "udp" },
    XDP,
];
const XDP: Transport = Transport::Braid { link: "xdp" };

impl Transport {
    fn label(self) -> String {
        match self {
            Transport::Tcp { sockets: 1 } => "TCP, 1 socket".into(),
            Transport::Tcp { sockets } => format!("TCP, {sockets} sockets"),
            Transport::Braid { link } => format!("braid --link {link}"),
        }
    }
}

/// What the table needs of rank 0's JSON.
#[derive(Deserialize)]
struct Outcome {
    link: String,
    p50_us: f64,
    busbw_gbit: f64,
    wrong: u64,
    xdp_share: Option<f64>,
}

struct Row {
    op: &'static str,
    transport: Transport,
    outcome: Outcome,
}

struct Demo<'a> {
    braid: &'a Path,

    /// Without one, the ranks talk over loopback.
    lab: Option<TemporaryLab>,
}

pub fn run(braid: &Path) -> Result<()> {
    interruption::catch()?;
    let no_lab = Lab::check_available().err();
    let lab = no_lab.is_none().then(|| Lab::temporary(Settings::fabric())).transpose()?;
    let demo = Demo { braid, lab };

    let mut rows = Vec::new();
    for transport in TRANSPORTS.into_iter().filter(|&transport| demo.lab.is_some() || transport != XDP) {
        for op in OPS {
            let label = format!("{op} over {}", transport.label());
            eprintln!("Running {label}.");
            rows.push(Row { op, transport, outcome: demo.measure(op, transport).context(label)? });
        }
    }

    let Fabric { spines, mbit, .. } = Fabric::default();
    let (place, note) = match no_lab {
        None => (format!("four hosts, with {spines} paths of {mbit} Mb/s between their two switches"), String::new()),
        Some(reason) => (
            "four ranks on loopback".into(),
            format!(
                "\nSkipped: the lab with several paths, and the XDP link ({reason:#}).\nLoopback has one path and no wire, so these times say little about a network.\n"
            ),
        ),
    };
    Ok(write!(io::stdout(), "\n4 MiB between {place}.\n\n{}{note}", table(&rows))?)
}

impl Demo<'_> {
    fn measure(&self, op: &str, transport: Transport) -> Result<Outcome> {
        let master = self.master()?;
        if let (Some(lab), Transport::Tcp { .. }) = (&self.lab, transport) {
            for host in 0..WORLD {
                ensure!(!lab.has_xdp_program(host)?, "host {host} has an XDP program, which would slow TCP");
            }
        }
        let start = |rank| Background::start(&mut self.rank_command(op, transport, rank, master)?);
        let mut ranks = (0..WORLD).map(start).collect::<Result<Vec<_>>>()?;
        let deadline = Instant::now() + RUN_LIMIT;
        while ranks.iter_mut().any(Background::is_running) && Instant::now() < deadline && interruption::check().is_ok()
        {
            thread::sleep(POLL_INTERVAL);
        }
        interruption::check()?;

        let ends = ranks.into_iter().map(|rank| rank.finish(deadline)).collect::<Result<Vec<_>>>()?;
        if let Some((rank, end)) =
            ends.iter().enumerate().filter(|(_, end)| !end.status.success()).min_by_key(|(_, end)| end.overdue)
        {
            let how =
                if end.overdue { format!("ran for over {RUN_LIMIT:?}") } else { format!("ended with {}", end.status) };
            bail!("rank {rank} {how}\n{}", end.stderr.trim_end());
        }
        serde_json::from_str(&ends[0].stdout).with_context(|| format!("rank 0 printed {:?}", ends[0].stdout))
    }

    fn master(&self) -> Result<SocketAddr> {
        Ok(match &self.lab {
            Some(lab) => (lab.address(0)?, MASTER_PORT).into(),
            None => TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?,
        })
    }

    fn rank_command(&self, op: &str, transport: Transport, rank: usize, master: SocketAddr) -> Result<Command> {
        let (program, arguments) = match transport {
            Transport::Tcp { sockets } => (self.braid, format!("tcp-peer {op} --sockets {sockets}")),
            Transport::Braid { link } => (self.braid, format!("bench {op} --link {link}")),
        };
        let mut command = match &self.lab {
            Some(lab) => lab.command(rank, program)?,
            None => Command::new(program),
        };
        clear_braid_variables(&mut command);
        command.args(format!("{arguments} --rank {rank} --world {WORLD} --master {master}").split(' ')).args(WORKLOAD);
        Ok(command)
    }
}

fn table(rows: &[Row]) -> String {
    let mut text = String::from("operation  transport          median ms  bus Mb/s  vs best TCP  wrong  carried by\n");
    for op in OPS {
        let of_op = || rows.iter().filter(|row| row.op == op);
        let over_tcp = of_op().filter(|row| matches!(row.transport, Transport::Tcp { .. }));
        let best_tcp = over_tcp.map(|row| row.outcome.p50_us).fold(f64::INFINITY, f64::min);
        for Row { transport, outcome, .. } in of_op() {
            let (millis, mbit, ratio) = (outcome.p50_us / 1e3, outcome.busbw_gbit * 1e3, best_tcp / outcome.p50_us);
            let (label, wrong, carrier) = (transport.label(), outcome.wrong, carrier(outcome));
            text += &format!("{op:11}{label:18}{millis:10.1}{mbit:10.0}{ratio:12.2}x{wrong:7}  {carrier}\n");
        }
    }
    text
}

/// From the receivers' counters, not from the link that was asked for.
fn carrier(outcome: &Outcome) -> String {
    match outcome.xdp_share.filter(|_| outcome.link != "tcp") {
        Some(share) if share >= 1.0 => "AF_XDP".into(),
        Some(share) if share > 0.0 => format!("AF_XDP {:.1}%, kernel UDP {:.1}%", share * 100.0, (1.0 - share) * 100.0),
        Some(_) => "kernel UDP".into(),
        None => format!("kernel {}", outcome.link.to_uppercase()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(transport: Transport, link: &str, p50_us: f64, xdp_share: Option<f64>) -> Row {
        let outcome = Outcome { link: link.into(), p50_us, busbw_gbit: 0.1, wrong: 0, xdp_share };
        Row { op: OPS[0], transport, outcome }
    }

    #[test]
    fn ratios_are_to_the_faster_tcp_and_the_carrier_comes_from_the_counters() {
        let text = table(&[
            row(TRANSPORTS[0], "tcp", 900.0, None),
            row(TRANSPORTS[1], "tcp", 600.0, None),
            row(XDP, "xdp", 300.0, Some(0.0)),
            row(TRANSPORTS[2], "tcp", 300.0, Some(0.0)),
        ]);
        let lines: Vec<&str> = text.lines().collect();
        assert!(lines[1].contains("0.67x") && lines[1].ends_with("kernel TCP"), "{text}");
        assert!(lines[3].contains("2.00x") && lines[3].ends_with("kernel UDP"), "{text}");
        assert!(lines[4].ends_with("kernel TCP"), "{text}");
    }
}
