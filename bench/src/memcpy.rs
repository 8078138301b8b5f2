//! What one core copies in memory, which no transport that copies each byte can pass.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_raw::{Case, cpu_time};
use braid_tcp_peer::ROUND_BYTES;
use braid_tcp_peer::options::{Op, Options};
use braid_tcp_peer::report::{Measurement, Report};

pub fn run(options: &Options) -> Result<()> {
    options.validate()?;
    ensure!(options.op == Op::Stream, "memcpy has only stream");
    ensure!(!options.sizes.contains(&0), "memcpy needs at least 1 byte; raise --sizes");
    if options.rank != 0 {
        return Ok(());
    }
    let report = Report::start(options, "memcpy")?;
    for case in options.cases() {
        let measurement = measure(case);
        report.print(&measurement)?;
        ensure!(measurement.wrong == 0, "{} messages arrived wrong", measurement.wrong);
    }
    Ok(())
}

/// Each message of a round has buffers of its own, as in a stream, so that the cache helps no more than it does there.
fn measure(Case { bytes, iters, warmup }: Case) -> Measurement {
    let round = (ROUND_BYTES / bytes).clamp(1, iters);
    let (mut from, mut to) = (vec![0u8; round * bytes], vec![0u8; round * bytes]);
    let mut measurement = Measurement { bytes, times: Vec::with_capacity(iters), wrong: 0, cpu: Duration::ZERO };
    let mut filler = 0u8;
    for (mut left, is_timed) in [(warmup, false), (iters, true)] {
        while left > 0 {
            let count = left.min(round);
            filler = filler.wrapping_add(1);
            from.fill(filler);
            to.fill(!filler);
            let (cpu, start) = (cpu_time(), Instant::now());
            for (to, from) in to.chunks_mut(bytes).zip(from.chunks(bytes)).take(count) {
                black_box(to).copy_from_slice(from);
            }
            if is_timed {
                measurement.times.extend(std::iter::repeat_n(start.elapsed() / count as u32, count));
                measurement.cpu += cpu_time() - cpu;
            }
            let messages = to.chunks(bytes).zip(from.chunks(bytes)).take(count);
            measurement.wrong += messages.filter(|(to, from)| to != from).count() as u64;
            left -= count;
        }
    }
    measurement
}
