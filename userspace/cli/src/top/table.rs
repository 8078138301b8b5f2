//! A frame as lines of text.

use braid::observe::printable;
use braid::observe::status::PathState;

use super::frame::{EndpointRow, Frame, PathRow, PeerRow};
use crate::figures::{bytes, rate, time};

/// Of a peer's hundreds of paths, this many of the busiest and of the worst are listed unasked.
const NOTABLE: usize = 2;

fn row([name, state, send, receive, rtt, loss, rest]: [&str; 7]) -> String {
    format!("  {name:<14.14} {state:<11} {send:>9} {receive:>9} {rtt:>7} {loss:>6}  {rest}").trim_end().into()
}

/// Nothing that a process said can move the cursor.
pub fn lines(frame: &Frame, all_paths: bool) -> Vec<String> {
    let silent = frame.silent.iter().map(|silent| vec![format!("pid {}: {}", silent.pid, silent.error)]);
    let blocks: Vec<_> = silent.chain(frame.endpoints.iter().map(|endpoint| block(endpoint, all_paths))).collect();
    if blocks.is_empty() {
        let hint = match nix::unistd::geteuid().is_root() {
            true => "",
            false => "; other users' processes, and those in containers, are seen by root",
        };
        return vec![format!("no braid process found{hint}")];
    }
    blocks.join(&String::new()).iter().map(|line| printable(line)).collect()
}

fn block(endpoint: &EndpointRow, all_paths: bool) -> Vec<String> {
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
    lines.push(match endpoint.peers.is_empty() {
        true => "  no peers".into(),
        false => row(["PEER / PATH", "STATE", "SEND", "RECEIVE", "RTT", "LOSS", "ADDRESS, LINK, PATHS"]),
    });
    for peer in &endpoint.peers {
        lines.push(peer_row(peer));
        let paths = if all_paths { peer.paths.iter().collect() } else { notable(&peer.paths) };
        lines.extend(paths.into_iter().map(path_row));
    }
    lines
}

fn peer_row(PeerRow { peer, rates, receive_gbit, .. }: &PeerRow) -> String {
    let n = peer.path_counts;
    let counts = [(n.usable, "usable"), (n.quarantined, "quarantined"), (n.misses_xdp, "miss XDP")];
    let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    let rest = format!("{}, {}{}", peer.address, peer.link, counts.collect::<String>());
    let rtt = if peer.rtt_us == 0 { "-".into() } else { time(peer.rtt_us as f64) };
    let loss = format!("{:.1}%", rates.loss * 100.0);
    row([&peer.name, peer.state.name(), &rate(rates.send_gbit), &rate(*receive_gbit), &rtt, &loss, &rest])
}

fn path_row(PathRow { path, rates }: &PathRow) -> String {
    let kind = if path.tcp { "tcp" } else { "port" };
    let name =
        if path.nic == 0 { format!("  {kind} {}", path.port) } else { format!("  nic{}:{}", path.nic, path.port) };
    let rtt = path.rtt_us.map_or("-".into(), |rtt| time(rtt as f64));
    row([&name, path.state.name(), &rate(rates.send_gbit), "", &rtt, &format!("{:.1}%", rates.loss * 100.0), ""])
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
