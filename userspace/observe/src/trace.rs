//! Records as Chrome trace events, which Perfetto shows.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::record::{Outcome, Record};

/// Writes one trace of several records, each with the microseconds to add to its times.
pub fn write_trace<'a>(out: &mut impl Write, records: impl IntoIterator<Item = (&'a Record, f64)>) -> io::Result<()> {
    write_events(out, records)?;
    out.write_all(b"}\n")
}

/// Leaves the outer object open. The events come first, since viewers tell the format by a file's first bytes.
fn write_events<'a>(out: &mut impl Write, records: impl IntoIterator<Item = (&'a Record, f64)>) -> io::Result<()> {
    let mut separator = "\n";
    out.write_all(b"{\"traceEvents\":[")?;
    for (index, (record, offset_us)) in records.into_iter().enumerate() {
        let mut emit = |mut event: Value| {
            // Process 0 is the kernel's idle task to Perfetto.
            event["pid"] = (index + 1).into();
            if let Some(time) = event["ts"].as_f64() {
                event["ts"] = to_nanosecond(time + offset_us).into();
            }
            out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            Ok(serde_json::to_writer(&mut *out, &event)?)
        };
        let endpoint = &record.status.endpoint;
        let name = format!("{} on {}", endpoint.name(), endpoint.host);
        emit(json!({"ph": "M", "name": "process_name", "args": {"name": name}}))?;
        operations(record, index, &mut emit)?;
        counters(record, &mut emit)?;
        if let Some(cause) = &record.failure {
            let time = record.status.uptime_us;
            emit(json!({"ph": "i", "s": "p", "name": "failure", "ts": time, "args": {"cause": cause}}))?;
        }
    }
    out.write_all(b"\n]")
}

fn to_nanosecond(micros: f64) -> f64 {
    (micros * 1e3).round() / 1e3
}

/// Slices of one track must not overlap, so a group has a track for each operation that ran at one time.
fn operations(record: &Record, index: usize, emit: &mut impl FnMut(Value) -> io::Result<()>) -> io::Result<()> {
    let mut tracks: BTreeMap<usize, Vec<(usize, f64)>> = BTreeMap::new();
    // Perfetto wants a thread's number to be unique in the trace, and no process's.
    let mut threads = (index + 1) << 16..;
    for operation in &record.recent {
        let tracks = tracks.entry(operation.group).or_default();
        let track = match tracks.iter().position(|&(_, free_at)| free_at <= operation.begin_us) {
            Some(free) => &mut tracks[free],
            None => {
                let (group, thread) = (&record.groups[operation.group], threads.next().unwrap_or_default());
                let name = format!("group {:#x} of {}", group.channel, group.members.len());
                emit(json!({"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}))?;
                tracks.push_mut((thread, 0.0))
            }
        };
        track.1 = operation.end_us;
        let name = match operation.outcome {
            Outcome::Done => operation.name.to_string(),
            Outcome::Running => format!("{} (unfinished)", operation.name),
            Outcome::Failed => format!("{} (failed)", operation.name),
        };
        let args = match operation.sequence {
            Some(sequence) => json!({"sequence": sequence, "bytes": operation.bytes}),
            None => json!({"peer": operation.peer, "bytes": operation.bytes}),
        };
        let duration = to_nanosecond(operation.end_us - operation.begin_us);
        emit(
            json!({"ph": "X", "name": name, "tid": track.0, "ts": operation.begin_us, "dur": duration, "args": args}),
        )?;
    }
    Ok(())
}

fn counters(record: &Record, emit: &mut impl FnMut(Value) -> io::Result<()>) -> io::Result<()> {
    let mut counter =
        |name: &str, time: u64, args: Value| emit(json!({"ph": "C", "name": name, "ts": time, "args": args}));
    for (index, sample) in record.samples.iter().enumerate() {
        let length = sample.end_us.saturating_sub(sample.begin_us).max(1) as f64;
        let per_micro = |amount: u64, scale: f64| (amount as f64 * scale / length * 100.0).round() / 100.0;
        let (paused, starved) = (per_micro(sample.paused_us, 100.0), per_micro(sample.starved_us, 100.0));
        counter("process", sample.begin_us, json!({"paused %": paused, "without a core %": starved}))?;
        // A counter holds its value, so one that the next sample does not set is brought back to zero.
        let next = record.samples.get(index + 1).filter(|next| next.begin_us == sample.end_us);
        if next.is_none() {
            counter("process", sample.end_us, json!({"paused %": 0, "without a core %": 0}))?;
        }
        for moved in &sample.peers {
            let peer = &record.status.peers[moved.peer];
            let name = if peer.rank.is_some() { peer.name.clone() } else { format!("{} {}", peer.name, peer.address) };
            let rtt = moved.rtt_us;
            let args = |[sent, received, lost]: [f64; 3]| {
                // Perfetto makes a track of each.
                json!({"sent Mb/s": sent, "received Mb/s": received, "lost Mb/s": lost, "RTT us": rtt})
            };
            counter(&name, sample.begin_us, args([moved.sent, moved.received, moved.lost].map(|n| per_micro(n, 8.0))))?;
            if !next.is_some_and(|next| next.peers.iter().any(|later| later.peer == moved.peer)) {
                counter(&name, sample.end_us, args([0.0; 3]))?;
            }
        }
    }
    Ok(())
}

/// Writes Chrome's trace format, with the record itrecord under one more key.
pub fn write_record(record: &Record, out: &mut impl Write) -> io::Result<()> {
    write_events(out, [(record, 0.0)])?;
    out.write_all(b",\n\"braid\":")?;
    serde_json::to_writer(&mut *out, record)?;
    out.write_all(b"}\n")
}
