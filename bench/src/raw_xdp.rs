//! The limit of AF_XDP between two ranks: no protocol, checksum or retransmission, busy-polling.

mod bare;

use anyhow::{Result, bail, ensure};
use braid_link::{LinkChoice, LinkConfig};
use braid_raw::{Member, Outcome, Pair, Routed, Wire};
use braid_tcp_peer::options::{Op, Options};
use braid_tcp_peer::report::{Measurement, Report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The interface; by default, the one that reaches --master
    #[arg(long, env = "BRAID_IFNAME")]
    ifname: Option<String>,
    /// Take the NIC's queue for zero-copy mode
    #[arg(long)]
    zero_copy: bool,
    /// Whose AF_XDP sockets to use
    #[arg(long, value_enum, default_value = "xsk-rs")]
    sockets: Sockets,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Sockets {
    /// xsk-rs on libxdp, which shares only the XDP program with braid: IPv4, queue 0, and one buffer a packet
    XskRs,
    /// braid's own link
    Braid,
}

pub fn run(args: &Args) -> Result<()> {
    match args.sockets {
        Sockets::XskRs => measure::<bare::Bare>(args),
        Sockets::Braid => measure::<Routed>(args),
    }
}

fn measure<W: Wire>(args: &Args) -> Result<()> {
    let options @ &Options { rank, master, join_timeout, peer_timeout, .. } = &args.options;
    options.validate()?;
    let op = match options.op {
        Op::Pingpong => braid_raw::Op::Pingpong,
        Op::Stream => braid_raw::Op::Stream,
        _ => bail!("raw-xdp has only pingpong and stream"),
    };
    ensure!(options.world == 2, "raw-xdp measures one pair of ranks; give it --world 2");
    let config = LinkConfig {
        choice: LinkChoice::Xdp,
        ifname: args.ifname.clone(),
        route_to: Some(master.ip()),
        zero_copy: args.zero_copy,
        ..LinkConfig::default()
    };
    let plan = format!("{} on {:?}", options.plan(), args.sockets);
    let mut pair =
        Pair::<W>::join(Member { rank, master, join_timeout, peer_timeout }, &config, &options.job(), &plan)?;
    let report = Report::start(options, "raw-xdp")?;
    let mut all_wrong = 0;
    for case in options.cases() {
        let Outcome { times, wrong, cores, .. } = pair.measure(op, case)?;
        let cpu = times.iter().sum::<std::time::Duration>().mul_f64(cores);
        report.print(&Measurement { bytes: case.bytes, times, wrong, cpu })?;
        all_wrong += wrong;
    }
    ensure!(all_wrong == 0, "{all_wrong} datagrams arrived wrong");
    Ok(())
}
