//! Statuses in Prometheus's text format, and the HTTP around it.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fmt::Write;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use mio::net::TcpListener;

use super::server::Server;
use super::status::{Peer, PeerState, Status};

/// Ports tried, so that the ranks of one host can share a setting: several times the eight that is usual.
pub(super) const PORTS: u16 = 64;
/// Peers of one endpoint that get series of their own: the first to be connected, so that none comes and goes.
const PEERS_MAX: usize = 64;
/// Characters of a label's value.
const LABEL_MAX: usize = 64;

/// Listens on the first free port from `first` on.
pub(super) fn bind_from(first: SocketAddr) -> io::Result<TcpListener> {
    let ports = first.port()..=first.port().saturating_add(PORTS - 1);
    let mut attempts = ports.map(|port| TcpListener::bind(SocketAddr::new(first.ip(), port)));
    let settled = attempts.find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse));
    settled.unwrap_or_else(|| Err(ErrorKind::AddrInUse.into()))
}

/// Serves `/metrics` for ever. `gather` gives the endpoints that answered, and the number that did not.
pub fn serve_metrics(
    listener: std::net::TcpListener,
    mut gather: impl FnMut() -> (Vec<Status>, usize),
) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    let mut server = Server::new(None, Some(TcpListener::from_std(listener)))?;
    loop {
        server.wait(Duration::from_secs(1))?;
        // Requests that came together share one survey.
        let mut page = None;
        let mut survey = || {
            let (statuses, silent) = gather();
            let mut page = Page { text: render(&statuses), name: "" };
            page.family("silent_endpoints", "Endpoints on this host that did not answer.").series("", silent as f64);
            page.text
        };
        server.attend(&mut |_, request| respond(request, || page.get_or_insert_with(&mut survey).clone()));
    }
}

/// The reply to an HTTP request's first line.
pub(super) fn respond(request: &str, metrics: impl FnOnce() -> String) -> Vec<u8> {
    let mut words = request.split(' ');
    let (method, path) = (words.next(), words.next().and_then(|target| target.split('?').next()));
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", metrics()),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "braid's metrics are at /metrics\n".into()),
        _ => ("405 Method Not Allowed\r\nAllow: GET, HEAD", String::new()),
    };
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body }
    )
    .into_bytes()
}

fn label(name: &str, value: &str) -> String {
    let value: String = value.chars().take(LABEL_MAX).collect();
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{}\"", super::printable(&escaped))
}

struct Page {
    text: String,
    name: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# HELP braid_{name} {help}\n# TYPE braid_{name} {kind}");
        self.name = name;
        self
    }

    fn series(&mut self, labels: &str, value: f64) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(self.text, "braid_{}{labels} {value}", self.name);
    }

    fn plain<T>(&mut self, families: &[Family<T>], rows: &[(String, &T)]) {
        for (name, help, value) in families {
            self.family(name, help);
            rows.iter().for_each(|(labels, row)| self.series(labels, value(row)));
        }
    }

    /// A family with one more label, `by`.
    fn split<T, const N: usize>(&mut self, by: &str, rows: &[(String, &T)], parts: fn(&T) -> [(&'static str, u64); N]) {
        for (labels, row) in rows {
            for (part, value) in parts(row) {
                self.series(&format!("{labels},{}", label(by, part)), value as f64);
            }
        }
    }
}

type Family<T> = (&'static str, &'static str, fn(&T) -> f64);

const OF_ENDPOINT: &[Family<Status>] = &[
    ("uptime_seconds", "Time since the endpoint opened.", |s| s.uptime_us as f64 / 1e6),
    ("paused_seconds_total", "Time in which the whole process did not run.", |s| s.paused_us as f64 / 1e6),
    ("sent_bytes_total", "Bytes of messages sent, repeats included.", |s| s.totals.bytes_sent as f64),
    ("retransmitted_bytes_total", "Bytes of messages sent again.", |s| s.totals.bytes_retransmitted as f64),
    ("sent_packets_total", "Packets sent.", |s| s.totals.packets_sent as f64),
    ("received_packets_total", "Packets that passed their checksum.", |s| s.totals.packets_received as f64),
    ("corrupt_packets_total", "Datagrams that failed their checksum.", |s| s.totals.packets_corrupt as f64),
    ("stray_packets_total", "Packets dropped as malformed, repeated or unknown.", |s| s.totals.packets_stray as f64),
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

pub(super) fn render(statuses: &[Status]) -> String {
    let (mut endpoints, mut peers, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for status in statuses {
        let rank = status.endpoint.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let own = format!("{},{}", label("endpoint", &status.endpoint.address), label("rank", &rank));
        // The newest first: a peer that came back at the same address replaces its former self.
        for peer in status.peers.iter().take(PEERS_MAX).rev() {
            peers.push((format!("{own},{},{}", label("peer", &peer.name), label("address", &peer.address)), peer));
        }
        endpoints.push((own, status));
    }
    // One series twice would make Prometheus complain of the whole page.
    endpoints.retain(|(labels, _)| seen.insert(labels.clone()));
    peers.retain(|(labels, _)| seen.insert(labels.clone()));

    let mut page = Page { text: String::new(), name: "" };
    page.family("endpoint_info", "Always 1; the labels describe the endpoint.");
    for (labels, Status { endpoint, .. }) in &endpoints {
        let facts = [("program", &endpoint.program), ("link", &endpoint.link), ("interface", &endpoint.interface)];
        let facts = facts.map(|(name, value)| label(name, value)).join(",");
        page.series(&format!("{labels},{facts},{}", label("pid", &endpoint.pid.to_string())), 1.0);
    }
    page.plain(OF_ENDPOINT, &endpoints);
    page.family("link_sent_bytes_total", "Bytes sent, by the way it took.").split("via", &endpoints, |s| {
        [
            ("xdp", s.totals.xdp_bytes_sent),
            ("kernel", s.totals.kernel_bytes_sent),
            ("tcp", s.totals.tcp_bytes_sent),
            ("shm", s.totals.shm_bytes_sent),
            ("rdma", s.totals.rdma_bytes_sent),
        ]
    });
    page.family("link_received_bytes_total", "Bytes received, by the way it took.").split("via", &endpoints, |s| {
        [
            ("xdp", s.totals.xdp_bytes_received),
            ("kernel", s.totals.kernel_bytes_received),
            ("tcp", s.totals.tcp_bytes_received),
            ("shm", s.totals.shm_bytes_received),
            ("rdma", s.totals.rdma_bytes_received),
        ]
    });
    page.plain(OF_PEER, &peers);
    page.family("peer_paths", "Paths to the peer, by state.").split(
        "state",
        &peers,
        |Peer { path_counts: n, .. }| {
            [("untried", n.untried), ("usable", n.usable), ("misses_xdp", n.misses_xdp), ("quarantined", n.quarantined)]
                .map(|(state, count)| (state, count as u64))
        },
    );
    page.text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(names: impl Iterator<Item = String>) -> String {
        render(&[Status { peers: names.map(|name| Peer { name, ..Peer::default() }).collect(), ..Status::default() }])
    }

    #[test]
    fn a_peers_name_cannot_leave_its_label() {
        let text = page(["a\"} 1\nbraid_forged \\\r".to_owned()].into_iter());
        assert!(
            text.contains(r#"braid_peer_up{endpoint="",rank="",peer="a\"} 1\nbraid_forged \\?",address=""} 0"#),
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
