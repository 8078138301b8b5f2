use std::net::Ipv6Addr;

use super::*;

const JOIN: &str = r#"{"join":{"name":7,"process":9,"ip":"10.0.0.1","job":"gpt","gpus":8,"compute":0.25}}"#;
const REPORT: &str = r#"{"report":{"background":false,"iteration":{"period":0.5,"idle":0.25,"quickest":0.125,
    "bytes":4096},"peers":[{"name":8,"ip":"10.0.1.1","share":1.0}]}}"#;
const ROUTES: &str = r#"{"routes":{"peer":8,"routes":[{"hops":["10.9.0.1"],"ports":[7000]}]}}"#;
const ORDERS: &str = r#"{"orders":{"class":"high","paths":[[8,[7000]]]}}"#;

fn is_accepted(text: &str) -> bool {
    exercise(text.as_bytes()) == 1
}

#[test]
fn version_1_is_read_with_or_without_fields_of_a_later_release() {
    for text in [JOIN, REPORT, ROUTES, ORDERS] {
        assert!(is_accepted(text) && is_accepted(&text.replacen(":{", r#":{"new":[1],"#, 1)), "{text}");
    }
}

#[test]
fn a_value_that_could_upset_a_plan_or_a_terminal_is_refused() {
    for (text, good, bad) in [
        (JOIN, "gpt", r"\u001b[2J"),
        (JOIN, "\"gpus\":8", "\"gpus\":0"),
        (JOIN, "0.25", "-1"),
        (REPORT, "0.25", "0.75"),
        (REPORT, "0.125", "0"),
        (REPORT, "4096", "1e300"),
        (REPORT, ":1.0", ":1.5"),
        (ROUTES, "[7000]", "[]"),
        (ROUTES, "[\"10.9.0.1\"]", "[]"),
        (ORDERS, "[7000]", "[]"),
        (ORDERS, "high", "background"),
    ] {
        assert!(!is_accepted(&text.replace(good, bad)), "{bad}");
    }
}

#[test]
fn the_longest_requests_fit_a_frame() {
    let (name, ip) = (Name(u64::MAX), IpAddr::from(Ipv6Addr::from_bits(u128::MAX)));
    let peers = vec![Peer { name, ip, share: 1e-100 / 3.0 }; PEERS_MAX];
    let routes = vec![Route { hops: vec![ip; HOPS_MAX], ports: vec![u16::MAX] }; PATHS_MAX];
    for request in
        [Request::Report(Report { peers, ..Report::default() }), Request::Routes(Routes { peer: name, routes })]
    {
        let body = serde_json::to_vec(&request).unwrap();
        assert!(body.len() + 1024 < PROTOCOL.max_request && request.is_valid(), "{}", body.len());
    }
}

#[test]
fn seeded_mutations_are_refused_or_read_again() {
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for text in [JOIN, REPORT, ROUTES, ORDERS].iter().cycle().take(20_000) {
        let mut bytes = text.as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..8) {
                0 => bytes.truncate(at + 1),
                1 => bytes[at] = rng.u8(..),
                2..5 => bytes.insert(at, rng.choice(*b"-.e[]{},").unwrap()),
                _ => bytes[at] = rng.u8(b'0'..=b'9'),
            }
        }
        accepted += exercise(&bytes);
    }
    assert!((100..10_000).contains(&accepted), "{accepted}");
}
