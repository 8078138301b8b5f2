//! Statuses as Prometheus metrics.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use braid_counters::COUNTERS;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::local::Survey;
use crate::server::Server;
use crate::status::{Peer, PeerState, Status};

/// Ports tried, so that the ranks of one host can share a setting: several times the eight that is usual.
pub(crate) const PORTS: u16 = 64;

/// Peers of one endpoint that get series of their own: the first to be connected, so that none comes and goes.
const PEERS_MAX: usize = 64;

/// Characters of a label's value.
const LABEL_MAX: usize = 64;

/// Listens on the first free port from `first` on.
pub(crate) fn bind_from(first: SocketAddr) -> io::Result<TcpListener> {
    let ports = first.port()..=first.port().saturating_add(PORTS - 1);
    let mut attempts = ports.map(|port| TcpListener::bind(SocketAddr::new(first.ip(), port)));
    let settled = attempts.find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse));
    settled.unwrap_or_else(|| Err(ErrorKind::AddrInUse.into()))
}

/// Serves the metrics of the endpoints that `survey` finds, for ever.
pub fn serve_metrics(listener: TcpListener, survey: &Survey) -> io::Result<Infallible> {
    let mut server = Server::new(None, Some(listener))?;
    loop {
        // Requests that came together share one survey.
        let mut page = None;
        for (_, reply) in server.wait(Duration::from_secs(3600)) {
            let gather = || {
                let replies = survey.statuses();
                let silent = replies.iter().filter(|reply| reply.answer.is_err()).count();
                render(&Vec::from_iter(replies.into_iter().filter_map(|reply| reply.answer.ok())), Some(silent))
            };
            let _ = reply.send(page.get_or_insert_with(gather).clone());
        }
    }
}

type Family<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_ENDPOINT: &[Family<Status>] = &[
    ("uptime_seconds", "Time since the endpoint opened.", |s| s.uptime_us as f64 / 1e6),
    ("paused_seconds_total", "Time in which the whole process did not run.", |s| s.paused_us as f64 / 1e6),
    ("operations_total", "Collectives, sends and receives begun.", |s| s.operations.begun as f64),
    ("failed_operations_total", "Operations that failed.", |s| s.operations.failed as f64),
    ("operation_bytes_total", "Sizes of the operations begun.", |s| s.operations.bytes as f64),
    ("operation_seconds_total", "Durations of the operations that ended.", |s| s.operations.time_us / 1e6),
    ("oldest_operation_seconds", "Age of the oldest unfinished operation, or 0.", |s| {
        s.operations.running.as_ref().map_or(0.0, |running| running.for_us as f64 / 1e6)
    }),
    ("unlisted_peers", "Peers past the limit, which have no series.", |s| {
        s.peers.len().saturating_sub(PEERS_MAX) as f64
    }),
];

const OF_PEER: &[Family<Peer>] = &[
    ("peer_up", "1 while the connection is open.", |p| f64::from(p.state == PeerState::Open)),
    ("peer_sent_bytes_total", "Bytes sent to the peer.", |p| p.bytes_sent as f64),
    ("peer_received_bytes_total", "Bytes received from the peer.", |p| p.bytes_received as f64),
    ("peer_lost_bytes_total", "Bytes sent to the peer and taken for lost.", |p| p.bytes_lost as f64),
    ("peer_rtt_seconds", "Smoothed round trip.", |p| p.rtt_us as f64 / 1e6),
    ("peer_min_rtt_seconds", "Shortest round trip.", |p| p.min_rtt_us as f64 / 1e6),
    ("peer_in_flight_bytes", "Bytes sent and not yet acknowledged.", |p| p.in_flight as f64),
    ("peer_backlog_bytes", "Bytes waiting to be sent.", |p| p.backlog as f64),
];

const ENDPOINT_LABELS: [&str; 2] = ["endpoint", "rank"];
const PEER_LABELS: [&str; 4] = ["endpoint", "rank", "peer", "address"];

fn label(text: &str) -> String {
    braid_text::printable(text).chars().take(LABEL_MAX).collect()
}

/// Adds a family. It is a counter if its name says so.
fn add(page: &Registry, name: &str, help: &str, labels: &[&str], series: impl Iterator<Item = (Vec<String>, f64)>) {
    let options = Opts::new(name, help).namespace("braid");
    let added = if name.ends_with("_total") {
        CounterVec::new(options, labels).and_then(|family| {
            series.for_each(|(labels, value)| family.with_label_values(&labels).inc_by(value.max(0.0)));
            page.register(Box::new(family))
        })
    } else {
        GaugeVec::new(options, labels).and_then(|family| {
            series.for_each(|(labels, value)| family.with_label_values(&labels).set(value));
            page.register(Box::new(family))
        })
    };
    added.expect("each family has a valid name of its own");
}

/// `silent` counts the endpoints of a host that did not answer.
pub(crate) fn render(statuses: &[Status], silent: Option<usize>) -> String {
    let (mut endpoints, mut peers, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let with = |labels: &[String], more: &[&str]| {
        labels.iter().cloned().chain(more.iter().copied().map(label)).collect::<Vec<_>>()
    };
    for status in statuses {
        let own = with(
            &[],
            &[&status.endpoint.address, &status.endpoint.rank.map(|rank| rank.to_string()).unwrap_or_default()],
        );
        // The newest first: a peer that came back at the same address replaces its former self.
        peers.extend(
            status.peers.iter().take(PEERS_MAX).rev().map(|peer| (with(&own, &[&peer.name, &peer.address]), peer)),
        );
        endpoints.push((own, status));
    }
    endpoints.retain(|(labels, _)| seen.insert(labels.clone()));
    peers.retain(|(labels, _)| seen.insert(labels.clone()));

    let page = &Registry::new();
    let facts = endpoints.iter().map(|(labels, Status { endpoint: it, .. })| {
        (with(labels, &[&it.program, &it.link, &it.interface, &it.pid.to_string()]), 1.0)
    });
    let names = [&ENDPOINT_LABELS[..], &["program", "link", "interface", "pid"]].concat();
    add(page, "endpoint_info", "Always 1; the labels describe the endpoint.", &names, facts);
    for (name, help, value) in OF_ENDPOINT {
        add(page, name, help, &ENDPOINT_LABELS, endpoints.iter().map(|(labels, it)| (labels.clone(), value(it))));
    }
    for first in COUNTERS.iter().filter(|counter| seen.insert(vec![counter.metric.into()])) {
        let series = COUNTERS.iter().filter(|counter| counter.metric == first.metric).flat_map(|counter| {
            endpoints
                .iter()
                .map(|(labels, it)| (with(labels, counter.via.as_slice()), (counter.get)(&it.totals) as f64))
        });
        let (help, by) = first.via.map_or((first.help, None), |_| ("Bytes, by the link that they took.", Some("via")));
        add(page, first.metric, help, &[&ENDPOINT_LABELS, by.as_slice()].concat(), series);
    }
    for (name, help, value) in OF_PEER {
        add(page, name, help, &PEER_LABELS, peers.iter().map(|(labels, it)| (labels.clone(), value(it))));
    }
    let paths = peers.iter().flat_map(|(labels, Peer { path_counts: n, .. })| {
        [("untried", n.untried), ("usable", n.usable), ("misses_xdp", n.misses_xdp), ("quarantined", n.quarantined)]
            .map(|(state, count)| (with(labels, &[state]), count as f64))
    });
    add(page, "peer_paths", "Paths to the peer, by state.", &[&PEER_LABELS[..], &["state"]].concat(), paths);
    let silent = silent.into_iter().map(|count| (Vec::new(), count as f64));
    add(page, "silent_endpoints", "Endpoints on this host that did not answer.", &[], silent);
    TextEncoder::new().encode_to_string(&page.gather()).expect("no family is empty or unnamed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(names: impl Iterator<Item = String>) -> String {
        render(
            &[Status { peers: names.map(|name| Peer { name, ..Peer::default() }).collect(), ..Status::default() }],
            None,
        )
    }

    #[test]
    fn a_peers_name_cannot_leave_its_label() {
        let text = page(["a\"} 1\nbraid_forged \\\r".to_owned()].into_iter());
        assert!(
            text.contains(r#"braid_peer_up{address="",endpoint="",peer="a\"} 1?braid_forged \\?",rank=""} 0"#),
            "{text}"
        );
    }

    #[test]
    fn series_are_bounded_and_never_repeated() {
        let text = page((0..1000).map(|peer| (peer / 2).to_string()));
        assert_eq!(text.lines().filter(|line| line.starts_with("braid_peer_up")).count(), PEERS_MAX / 2);
        assert!(text.contains("braid_unlisted_peers{endpoint=\"\",rank=\"\"} 936\n"));
    }
}
