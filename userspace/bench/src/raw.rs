//! `braid bench --raw`: the link alone, with no protocol.

use anyhow::{Context, Result, bail, ensure};
use braid::{Config, LinkChoice, Membership};
use braid_config::ConfigExt;
use braid_link::LinkConfig;
use braid_raw::{Case, Member, Outcome, Pair, Routed};
use braid_rendezvous::MembershipExt;

use super::op::Op;
use super::plan::Plan;
use super::report::{Printer, Row, Times};
use crate::device_choice::DeviceChoice;

/// An iteration of a raw stream covers at least 8 MiB whatever the size, so this moves as much as a stream's round.
pub const STREAM_ITERS: usize = 32;

pub fn run(plan: &Plan, config: &Config, membership: &Membership, mut printer: Option<Printer>) -> Result<()> {
    let op = match plan.op {
        Op::Pingpong => braid_raw::Op::Pingpong,
        Op::Stream => braid_raw::Op::Stream,
        other => bail!("--raw has only pingpong and stream, and no {}", other.name()),
    };
    let Membership { rank, world, master, .. } = *membership;
    ensure!(world == 2 && rank.0 < 2, "--raw measures one pair of ranks; give it --world 2, and --rank 0 or 1");
    ensure!(matches!(config.link, LinkChoice::Xdp | LinkChoice::Udp), "--raw needs --link xdp or --link udp");
    ensure!(matches!(plan.choices.device, DeviceChoice::Host), "--raw moves no buffers of a GPU; drop --device");
    ensure!(config.key.is_none(), "--raw has no protocol, so it cannot check a key; unset BRAID_KEY for it");
    ensure!(config.advertise.is_none(), "--raw cannot cross a NAT; drop --advertise");
    let link = LinkConfig {
        choice: config.link,
        ifname: config.ifname.clone(),
        ifname_patterns: config.ifname_patterns.clone(),
        route_to: config.route_to.or(Some(master.ip()).filter(|ip| !ip.is_unspecified())),
        ports: config.ports.clone(),
        paths: config.paths,
        zero_copy: config.zero_copy,
        attach: config.attach,
        queues: config.queues.clone(),
        agent: config.agent.clone(),
    };
    let member =
        Member { rank: rank.0, master, join_timeout: config.join_timeout, peer_timeout: config.short_timeout() };
    let mut pair = Pair::<Routed>::join(member, &link, &membership.describe_job(config), &plan.describe())?;
    let mut all_wrong = 0;
    for case in &plan.cases {
        let (bytes, iters) = (case.bytes, case.iters);
        let Outcome { mut times, wrong, xdp_share, steered_packets, cores } =
            pair.measure(op, Case { bytes, iters, warmup: case.warmup })?;
        let times = Times::of(&mut times);
        let (algbw_gbit, busbw_gbit) = plan.op.bandwidths(bytes, world, times.mean_us / 1e6);
        let row = Row {
            op: plan.op.name(),
            link: format!("raw-{}", config.link),
            world,
            bytes,
            iters,
            cpu_us: cores * times.mean_us,
            times,
            algbw_gbit,
            busbw_gbit,
            wrong,
            retransmitted: 0.0,
            xdp_share,
            xdp_redirected: steered_packets,
            shm_share: 0.0,
            rdma_share: 0.0,
            tcp_share: 0.0,
            device: plan.choices.device.name(),
            collective: None,
        };
        all_wrong += wrong;
        if let Some(printer) = &mut printer {
            printer.print(&mut std::io::stdout(), &row).context("cannot write the results")?;
        }
    }
    ensure!(all_wrong == 0, "{all_wrong} datagrams arrived wrong");
    Ok(())
}
