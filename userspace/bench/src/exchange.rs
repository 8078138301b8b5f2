//! What the ranks tell each other outside the timed part: their plans before, and their measurements after.

use std::time::Duration;

use anyhow::{Result, bail};
use braid::Region;
use braid_collective::Communicator;
use serde::{Deserialize, Serialize};

use super::Measurement;
use super::op::Op;
use super::plan::{Case, MAX_SIZES, Plan};
use super::report::{Collective, Row, Times};

/// Holds the longest plan: the flags, and for each size a 20-digit number and two of 9, with their commas.
const PLAN_LEN: usize = 160 + 41 * MAX_SIZES;
/// Holds a [`Summary`] whose numbers all have 20 digits.
const SUMMARY_LEN: usize = 512;
/// Times are gathered this many bytes at once, over all ranks.
const TIMES_LEN: usize = 4 << 20;

/// Every rank's `own`, padded to `len` with spaces, end to end.
fn gather(communicator: &mut Communicator, own: &[u8], len: usize) -> Result<Region> {
    let mut all = Region::zeroed(len * communicator.group().world())?;
    all.fill(b' ');
    all[communicator.group().rank().0 * len..][..len][..own.len()].copy_from_slice(own);
    // Bookkeeping must not set off a measurement of the network.
    communicator.set_deterministic(true);
    let all = communicator.all_gather(all);
    communicator.set_deterministic(false);
    Ok(all?)
}

pub fn ensure_agreement(communicator: &mut Communicator, plan: &Plan) -> Result<()> {
    let all = gather(communicator, plan.describe().as_bytes(), PLAN_LEN)?;
    let plans: Vec<_> = all.chunks(PLAN_LEN).map(|plan| String::from_utf8_lossy(plan.trim_ascii_end())).collect();
    if let Some(rank) = plans.iter().position(|plan| *plan != plans[0]) {
        bail!("rank 0 runs `{}`, but rank {rank} runs `{}`; give every rank the same", plans[0], plans[rank]);
    }
    Ok(())
}

/// The endpoint's counters that the results use.
#[derive(Serialize, Deserialize)]
pub struct Counters {
    sent: u64,
    retransmitted: u64,
    by_xdp: u64,
    by_kernel: u64,
    by_tcp: u64,
    by_shm: u64,
    by_rdma: u64,
    redirected: u64,
}

impl Counters {
    pub fn read(communicator: &Communicator) -> Self {
        let stats = communicator.group().endpoint().stats();
        Self {
            sent: stats.bytes_sent,
            retransmitted: stats.bytes_retransmitted,
            by_xdp: stats.xdp_bytes_received,
            by_kernel: stats.kernel_bytes_received,
            by_tcp: stats.tcp_bytes_received,
            by_shm: stats.shm_bytes_received,
            by_rdma: stats.rdma_bytes_received,
            redirected: stats.xdp_redirected,
        }
    }

    fn since(&self, before: &Self) -> Self {
        Self {
            sent: self.sent.saturating_sub(before.sent),
            retransmitted: self.retransmitted.saturating_sub(before.retransmitted),
            by_xdp: self.by_xdp.saturating_sub(before.by_xdp),
            by_kernel: self.by_kernel.saturating_sub(before.by_kernel),
            by_tcp: self.by_tcp.saturating_sub(before.by_tcp),
            by_shm: self.by_shm.saturating_sub(before.by_shm),
            by_rdma: self.by_rdma.saturating_sub(before.by_rdma),
            redirected: self.redirected.saturating_sub(before.redirected),
        }
    }
}

/// One rank's part of a row.
#[derive(Serialize, Deserialize)]
struct Summary {
    link: String,
    wrong: u64,
    total_ns: u64,
    cpu_ns: u64,
    counters: Counters,
}

/// Merges all ranks' measurements of one size. Every rank gets the row.
pub fn combine(
    communicator: &mut Communicator,
    plan: &Plan,
    case: &Case,
    Measurement { mut times, wrong, cpu, algorithm }: Measurement,
    before: &Counters,
) -> Result<Row> {
    let op = plan.op;
    let own = Summary {
        link: communicator.group().endpoint().link().to_string(),
        wrong,
        total_ns: times.iter().sum::<Duration>().as_nanos() as u64,
        cpu_ns: cpu.as_nanos() as u64,
        counters: Counters::read(communicator).since(before),
    };
    let all = gather(communicator, &serde_json::to_vec(&own)?, SUMMARY_LEN)?;
    let all = all.chunks(SUMMARY_LEN).map(serde_json::from_slice).collect::<Result<Vec<Summary>, _>>()?;
    // Streams are not in step, so the longest of their nth intervals would add up to more than any of them took.
    let slowest = (0..all.len()).max_by_key(|&rank| all[rank].total_ns);
    if op == Op::Stream && slowest != Some(communicator.group().rank().0) {
        times.clear();
    }
    times.resize(case.iters, Duration::ZERO);
    keep_slowest(communicator, &mut times)?;

    let total = |field: fn(&Summary) -> u64| all.iter().map(field).sum::<u64>();
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let (by_xdp, world, times) = (total(|rank| rank.counters.by_xdp), all.len(), Times::of(&mut times));
    let (by_shm, by_rdma) = (total(|rank| rank.counters.by_shm), total(|rank| rank.counters.by_rdma));
    let (by_kernel, by_tcp) = (total(|rank| rank.counters.by_kernel), total(|rank| rank.counters.by_tcp));
    let received = by_xdp + by_shm + by_rdma + by_kernel + by_tcp;
    let is_auto = communicator.group().endpoint().config().link == braid::LinkChoice::Auto;
    let (algbw_gbit, busbw_gbit) = op.bandwidths(case.bytes, world, times.mean_us / 1e6);
    Ok(Row {
        op: op.name(),
        link: match &all[0].link {
            _ if 2 * by_shm > received => "shm".into(),
            _ if 2 * by_rdma > received => "rdma".into(),
            _ if 2 * by_tcp > received => "tcp".into(),
            link if all.iter().any(|rank| rank.link != *link) => "mixed".into(),
            // The ranks have RDMA, and did without it.
            link if link == "rdma" && received > 0 => if by_xdp > by_kernel { "xdp" } else { "udp" }.into(),
            _ if is_auto && 2 * by_kernel > received => "udp".into(),
            link => link.clone(),
        },
        world,
        bytes: case.bytes,
        iters: case.iters,
        times,
        algbw_gbit,
        busbw_gbit,
        wrong: total(|rank| rank.wrong),
        cpu_us: total(|rank| rank.cpu_ns) as f64 / 1e3 / case.iters as f64,
        retransmitted: share(total(|rank| rank.counters.retransmitted), total(|rank| rank.counters.sent)),
        xdp_share: share(by_xdp, received - by_shm),
        xdp_redirected: total(|rank| rank.counters.redirected),
        shm_share: share(by_shm, received),
        rdma_share: share(by_rdma, received),
        tcp_share: share(by_tcp, received),
        device: plan.choices.device.name(),
        collective: algorithm.map(|algorithm| Collective {
            algo: algorithm.name(),
            dtype: plan.choices.data_type.to_string(),
            redop: op.reduces().then(|| plan.choices.reduce_op_name()),
            ring: communicator.ring_order().iter().map(|rank| rank.0).collect(),
        }),
    })
}

/// Replaces each iteration's time with the slowest rank's.
fn keep_slowest(communicator: &mut Communicator, times: &mut [Duration]) -> Result<()> {
    for batch in times.chunks_mut(TIMES_LEN / size_of::<u64>() / communicator.group().world()) {
        let own: Vec<_> = batch.iter().flat_map(|time| (time.as_nanos() as u64).to_le_bytes()).collect();
        for theirs in gather(communicator, &own, own.len())?.chunks(own.len()) {
            for (time, nanos) in batch.iter_mut().zip(theirs.as_chunks().0) {
                *time = Duration::from_nanos(u64::from_le_bytes(*nanos)).max(*time);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use braid_collective::{Algorithm, DataType};

    use super::*;
    use crate::plan::{Choices, parse_reduce_op};

    #[test]
    fn the_longest_plan_and_summary_fit_their_messages() {
        let most = &[100_000_000];
        let choices = Choices {
            algorithm: Some(Algorithm::RecursiveDoubling),
            data_type: DataType::Complex128,
            reduce_op: parse_reduce_op("premulsum").unwrap(),
            ..Choices::default()
        };
        let plan = Plan::new(Op::Allreduce, 2, &[usize::MAX; MAX_SIZES], most, most, choices).unwrap();
        assert!(plan.describe().len() <= PLAN_LEN);
        let most = u64::MAX;
        let counters = Counters {
            sent: most,
            retransmitted: most,
            by_xdp: most,
            by_kernel: most,
            by_tcp: most,
            by_shm: most,
            by_rdma: most,
            redirected: most,
        };
        let summary = Summary { link: "rdma".into(), wrong: most, total_ns: most, cpu_ns: most, counters };
        assert!(serde_json::to_vec(&summary).unwrap().len() <= SUMMARY_LEN);
    }
}
