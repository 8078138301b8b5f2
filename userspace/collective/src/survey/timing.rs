//! Runs the probes until their times can be trusted.
//!
//! A busy host can make a probe slower than the network allows, but never faster. So each is repeated, and only its
//! quickest runs count. Every decision is taken on figures that all ranks have agreed.

use std::time::{Duration, Instant};

use braid::{Address, PeerStats, Rank, Region};

use super::maximise;
use super::probes::{Hosts, Partners};
use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp};
use crate::error::{Error, filled};
use crate::members::tag;
use crate::model::doubling_rounds;
use crate::reduce::Reduction;
use crate::run::{Buffers, Payload, Runner};
use crate::schedule::{self, Layout, Plan, Task};
use crate::signature::{Kind, Signature};
use crate::tuning::timing::{BARRIERS, CLOSE_PERCENT, CLOSE_RUNS, PASSES_MAX, SPAN_WANTED, TIME_LIMIT, TRAFFIC_LIMIT};

/// A probe starts at this length, which is past the bursts that switches and shapers let through,
const LEN_MIN: usize = 256 << 10;
/// or it is this long: 300 µs at 100 Gb/s, ten times a round trip. Within one host there is no order to find.
const LEN_MAX: usize = 4 << 20;
const LEN_MAX_IN_ONE_HOST: usize = 1 << 20;

/// In nanoseconds.
pub(super) struct Timings {
    /// The bytes in each flow.
    pub len: usize,
    /// For each probe, how long all its flows took together.
    pub spans: Vec<u64>,
    /// For each probe, then each host: how long its flow took, and the least round trip to where it went.
    pub samples: Vec<[u64; 2]>,
    /// One small message, from call to return.
    pub hop: u64,
    /// The runs of some probe between hosts never came to agree.
    pub is_doubtful: bool,
}

#[derive(Clone, Copy)]
struct Record {
    /// The quickest runs, in order: how long each took, and this rank's own flow in it.
    runs: [(u64, u64); CLOSE_RUNS],
}

impl Record {
    const NONE: Self = Self { runs: [(u64::MAX, 0); CLOSE_RUNS] };

    fn span(&self) -> u64 {
        self.runs[0].0
    }

    /// Flows share an uplink unevenly, so in any one run a far flow can be as quick as a near one.
    fn flow(&self) -> u64 {
        let made = self.runs.iter().filter(|&&(span, _)| span != u64::MAX);
        made.clone().map(|&(_, flow)| flow).sum::<u64>() / made.count().max(1) as u64
    }

    fn add(&mut self, span: u64, flow: u64) {
        self.runs[CLOSE_RUNS - 1] = self.runs[CLOSE_RUNS - 1].min((span, flow));
        self.runs.sort_unstable();
    }

    fn is_trusted(&self) -> bool {
        self.runs[CLOSE_RUNS - 1].0 <= self.span() / 100 * CLOSE_PERCENT
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

async fn barrier(runner: &mut Runner) -> Result<(), Error> {
    maximise(runner, &mut [0]).await
}

/// Of two ranks, with no probe: the calls before this one have timed their round trip.
pub(super) async fn distance(runner: &mut Runner) -> Result<Timings, Error> {
    let group = runner.members().group.clone();
    let mut rtt = [min_rtt(&group.endpoint().peers(), group.address(Rank(1 - group.rank().0)))];
    maximise(runner, &mut rtt).await?;
    Ok(Timings { len: 0, spans: Vec::new(), samples: vec![[0, rtt[0]]; 2], hop: 0, is_doubtful: false })
}

fn min_rtt(peers: &[PeerStats], to: Option<Address>) -> u64 {
    peers.iter().find(|peer| Some(peer.address) == to).map_or(0, |peer| nanos(peer.min_rtt))
}

pub(super) async fn run(runner: &mut Runner, hosts: &Hosts) -> Result<Timings, Error> {
    let (started, probes) = (Instant::now(), hosts.partners(runner.members().group.rank()));
    let (len_max, passes_max) =
        if hosts.ranks.len() == 1 { (LEN_MAX_IN_ONE_HOST, CLOSE_RUNS) } else { (LEN_MAX, PASSES_MAX) };
    let (mut len, mut passes, mut traffic) = (LEN_MIN, 0, 0);
    let (mut records, mut regions) = (vec![Record::NONE; probes.len()], None);
    loop {
        let (mut spans, mut flows) = (Vec::new(), Vec::new());
        if passes == 0 && probes.iter().any(Option::is_some) {
            regions = Some([touched(len)?, touched(len)?]);
        }
        barrier(runner).await?;
        for &partners in &probes {
            let began = Instant::now();
            flows.push(if let Some(partners) = partners { flow(runner, partners, &mut regions).await? } else { 0 });
            barrier(runner).await?;
            spans.push(nanos(began.elapsed()));
        }
        spans.push(nanos(started.elapsed()));
        maximise(runner, &mut spans).await?;
        records.iter_mut().zip(&spans).zip(flows).for_each(|((record, &span), flow)| record.add(span, flow));
        (passes, traffic) = (passes + 1, traffic + len * probes.len());

        let slowest = records.iter().map(Record::span).max().unwrap_or(0).max(1);
        let elapsed = spans[probes.len()];
        if elapsed >= nanos(TIME_LIMIT) || traffic >= TRAFFIC_LIMIT {
            break;
        } else if slowest < nanos(SPAN_WANTED) && len < len_max && elapsed < nanos(TIME_LIMIT / 2) {
            len = len_max.min(len * nanos(SPAN_WANTED).div_ceil(slowest).next_power_of_two() as usize);
            (records, passes) = (vec![Record::NONE; probes.len()], 0);
        } else if passes == passes_max || records.iter().all(Record::is_trusted) {
            break;
        }
    }
    let (samples, hop) = (share(runner, hosts, &probes, &records).await?, time_hop(runner).await?);
    let spans: Vec<_> = records.iter().map(Record::span).collect();
    tracing::debug!("probes of {len} bytes took {spans:?} ns in {passes} passes, {:.0?} in all", started.elapsed());
    let is_doubtful = !records[..hosts.shifts().len()].iter().all(Record::is_trusted);
    Ok(Timings { len, spans, samples, hop, is_doubtful })
}

/// A region whose page faults are behind it.
fn touched(len: usize) -> braid::Result<Region> {
    Region::zeroed(len).map(|mut region| {
        region.fill(1);
        region
    })
}

/// Sends one region while it receives the other, and returns how long the send took.
async fn flow(
    runner: &mut Runner,
    Partners { to, from }: Partners,
    regions: &mut Option<[Region; 2]>,
) -> Result<u64, Error> {
    let ([outgoing, incoming], began) = (regions.take().expect("a rank with partners has regions"), Instant::now());
    let receive = runner.members().channel(from)?.recv(tag::PROBE, incoming);
    let send = runner.members().channel(to)?.send(tag::PROBE, outgoing);
    let signature = Signature::new(Kind::Survey);
    runner.finish(&signature, &send).await?;
    let took = nanos(began.elapsed());
    let outgoing = send.wait().map_err(braid::Error::from)?.region;
    runner.finish(&signature, &receive).await?;
    *regions = Some([outgoing, filled(receive, runner.members().job_rank(from))?]);
    Ok(took)
}

async fn time_hop(runner: &mut Runner) -> Result<u64, Error> {
    let mut times = [0; BARRIERS];
    for time in &mut times {
        let began = Instant::now();
        barrier(runner).await?;
        *time = nanos(began.elapsed());
    }
    maximise(runner, &mut times).await?;
    Ok(times.into_iter().min().unwrap_or(0) / u64::from(doubling_rounds(runner.members().group.world())))
}

/// Gives every rank every host's samples.
async fn share(
    runner: &mut Runner,
    hosts: &Hosts,
    probes: &[Option<Partners>],
    records: &[Record],
) -> Result<Vec<[u64; 2]>, Error> {
    let group = runner.members().group.clone();
    let (peers, host, count) = (group.endpoint().peers(), hosts.host_of(group.rank()), hosts.ranks.len());
    let mut samples = vec![[0; 2]; probes.len() * count];
    for (probe, (partners, record)) in probes.iter().zip(records).enumerate() {
        let Some(Partners { to, .. }) = *partners else { continue };
        samples[probe * count + host] = [record.flow(), min_rtt(&peers, group.address(to))];
    }
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut samples);
    let (task, layout) = (Task::AllReduce { len: bytes.len() }, Layout::in_rank_order(group.world()));
    let plan = Plan::new(schedule::build(&task, Algorithm::HalvingDoubling, &layout, group.rank()));
    let reduction = Some(Reduction::of(DataType::U64, ReduceOp::Max)?);
    let buffers = Buffers { inputs: &[], outputs: &mut [bytes], reduction };
    runner.run(Signature::new(Kind::Survey), Payload::None, &plan, buffers).await?;
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flows_time_is_its_mean_in_the_quickest_runs() {
        let mut record = Record::NONE;
        record.add(9000, 8000);
        assert_eq!((record.span(), record.flow(), record.is_trusted()), (9000, 8000, false));
        [(4900, 4800), (4700, 2500), (5000, 4700)].into_iter().for_each(|(span, flow)| record.add(span, flow));
        assert_eq!((record.span(), record.flow(), record.is_trusted()), (4700, 4000, true));
    }
}
