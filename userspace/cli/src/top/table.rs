//! A frame as lines of text.

use braid_counters::COUNTERS;
use braid_observe::rates::{EndpointRow, Frame, PathRow, PeerRow};
use braid_observe::status::PathState;
use braid_text::printable;

use braid_text::show::{bytes, percent, ranks, rate, time};

/// Of a peer's hundreds of paths, this many of the busiest and of the worst are listed unasked.
const NOTABLE: usize = 2;
/// Characters of a peer's name, so that the figures fit the screen.
const NAME_MAX: usize = 14;

#[derive(Clone, Copy)]
pub struct Detail {
    pub all_paths: bool,
    pub counters: bool,
}

type Row = [String; 7];

/// Nothing that a process said can move the cursor.
pub fn lines<'a>(frame: &'a Frame, detail: Detail) -> Vec<String> {
    let silent = frame.silent.iter().map(|silent| vec![format!("pid {}: {}", silent.pid, silent.error)]);
    let jobs = frame.endpoints.chunk_by(|one, other| one.identity.job == other.identity.job);
    let job = |endpoints: &'a [EndpointRow]| {
        [vec![heading(endpoints)]].into_iter().chain(endpoints.iter().map(|it| block(it, detail)))
    };
    let blocks: Vec<_> = silent.chain(jobs.flat_map(job)).collect();
    if blocks.is_empty() {
        let hint = match nix::unistd::geteuid().is_root() {
            true => "",
            false => "; other users' processes, and those in containers, are seen by root",
        };
        return vec![format!("no braid process found{hint}")];
    }
    blocks.join(&String::new()).iter().map(|line| printable(line)).collect()
}

fn heading(endpoints: &[EndpointRow]) -> String {
    let (first, here) = (&endpoints[0].identity, ranks(endpoints.iter().filter_map(|it| it.identity.rank)));
    match first.job.as_ref().zip(first.world) {
        Some((job, world)) => format!("== job {job} ({}): {here} of {world} here", first.program),
        None => "== in no job".into(),
    }
}

fn block(endpoint: &EndpointRow, detail: Detail) -> Vec<String> {
    let (own, operations) = (&endpoint.identity, &endpoint.operations);
    let rank = own.rank.zip(own.world).map(|(rank, world)| format!("rank {rank} of {world}, ")).unwrap_or_default();
    let up = time(endpoint.uptime_us as f64);
    let (pid, program) = (own.pid, &own.program);
    let mut lines =
        vec![format!("{rank}pid {pid} ({program}), {} by {} on {}, up {up}", own.address, own.link, own.interface)];
    if operations.begun > 0 {
        let running = operations.running.as_ref().map(|running| {
            format!("; in {} of {} for {}", running.name, bytes(running.bytes), time(running.for_us as f64))
        });
        let (begun, pace, failed) = (operations.begun, endpoint.operations_per_s, operations.failed);
        lines.push(format!("  {begun} operations, {pace:.1}/s, {failed} failed{}", running.unwrap_or_default()));
    }
    let mut rows =
        vec![["PEER / PATH", "STATE", "SEND", "RECEIVE", "RTT", "LOSS", "ADDRESS, LINK, PATHS"].map(String::from)];
    for peer in &endpoint.peers {
        rows.push(peer_row(peer));
        let paths = if detail.all_paths { peer.paths.iter().collect() } else { notable(&peer.paths) };
        rows.extend(paths.into_iter().map(path_row));
    }
    let peers = if endpoint.peers.is_empty() { vec!["no peers".into()] } else { braid_text::table(rows, 2..6) };
    let counters =
        COUNTERS.iter().filter(|_| detail.counters).map(|it| [it.name.into(), (it.get)(&endpoint.totals).to_string()]);
    lines.extend(peers.iter().chain(&braid_text::table(counters, 1..2)).map(|line| format!("  {line}")));
    lines
}

fn peer_row(PeerRow { peer, rates, receive_gbit, .. }: &PeerRow) -> Row {
    let n = peer.path_counts;
    let counts = [(n.usable, "usable"), (n.quarantined, "quarantined"), (n.misses_xdp, "miss XDP")];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    let rest = format!("{}, {}{}", peer.address, peer.link, counts.collect::<String>());
    let rtt = if peer.rtt_us == 0 { "-".into() } else { time(peer.rtt_us as f64) };
    let name = peer.name.chars().take(NAME_MAX).collect();
    [name, peer.state.name().into(), rate(rates.send_gbit), rate(*receive_gbit), rtt, percent(rates.loss), rest]
}

fn path_row(PathRow { path, rates }: &PathRow) -> Row {
    let kind = if path.tcp { "tcp" } else { "port" };
    let name =
        if path.nic == 0 { format!("  {kind} {}", path.port) } else { format!("  nic{}:{}", path.nic, path.port) };
    let rtt = path.rtt_us.map_or("-".into(), |rtt| time(rtt as f64));
    [name, path.state.name().into(), rate(rates.send_gbit), String::new(), rtt, percent(rates.loss), String::new()]
}

/// The busiest paths, and then the worst: quarantined, or else slowest.
fn notable(paths: &[PathRow]) -> Vec<&PathRow> {
    let mut rest: Vec<_> = paths.iter().collect();
    rest.sort_by(|a, b| b.rates.send_gbit.total_cmp(&a.rates.send_gbit));
    let mut chosen: Vec<_> = rest.drain(..NOTABLE.min(rest.len())).collect();
    rest.sort_by_key(|row| (row.path.state == PathState::Quarantined, row.path.rtt_us));
    chosen.extend(rest.iter().rev().take(NOTABLE));
    chosen
}
