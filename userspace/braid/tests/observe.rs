//! An endpoint's flight record, metrics and local socket.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use braid::{Config, Endpoint, LinkChoice, Rank};
use braid_observe::Survey;
use braid_observe::record::{Outcome, Reason, Record};
use braid_observe::status::Status;
use tempfile::tempdir;

/// Set when a test runs itself again as a second process, to what that process needs to know.
const CHILD: &str = "OBSERVE_TEST_CHILD";

fn child(test: &str, argument: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--include-ignored", "--exact", test, "--quiet"]).env(CHILD, argument).current_dir("/");
    command
}

fn config() -> Config {
    let mut config = Config::default();
    (config.ifname, config.link) = (Some("lo".into()), LinkChoice::Udp);
    config
}

fn recording_in(directory: &Path) -> Endpoint {
    let mut config = config();
    config.record_dir = Some(directory.into());
    Endpoint::listen(&config).unwrap()
}

fn serving(metrics: SocketAddr) -> braid::Result<Endpoint> {
    let mut config = config();
    config.metrics = Some(metrics);
    Endpoint::listen(&config)
}

/// Waits for it, since a busy machine may take longer to write it than a failure waits.
fn only_record(directory: &Path) -> (Record, String) {
    let read = || {
        let files: Vec<_> = fs::read_dir(directory).ok()?.map(|entry| entry.unwrap().path()).collect();
        let is_whole = files.len() == 1 && files[0].extension()? == "json";
        is_whole.then(|| fs::read_to_string(&files[0]).unwrap())
    };
    let text =
        (0..600).find_map(|_| read().ok_or(()).inspect_err(|()| std::thread::sleep(Duration::from_millis(50))).ok());
    let text = text.expect("one record, and no other file");
    (Record::parse(text.as_bytes()).unwrap(), text)
}

fn survey() -> Survey {
    Survey { pids: vec![std::process::id()], patience: Duration::from_secs(30) }
}

fn status_of(endpoint: &Endpoint) -> Status {
    let mut statuses = survey().statuses_with_paths(None).into_iter().filter_map(|reply| reply.answer.ok());
    statuses.find(|status| status.endpoint.address == endpoint.address().socket_addr().to_string()).unwrap()
}

fn metrics_address(endpoint: &Endpoint) -> SocketAddr {
    status_of(endpoint).endpoint.metrics.unwrap().parse().unwrap()
}

/// Empty if the server hangs up.
fn http(address: SocketAddr, request: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    let _ = socket.write_all(request).and_then(|()| socket.shutdown(std::net::Shutdown::Write));
    std::io::read_to_string(socket).unwrap_or_default()
}

#[test]
fn a_failure_writes_the_record_and_a_later_one_keeps_its_cause() {
    let directory = tempdir().unwrap();
    let endpoint = recording_in(directory.path());
    let log = endpoint.recorder().group(7, &[Rank(0), Rank(5)]);
    log.end(log.begin("barrier", 0));
    let _running = log.begin_with("recv", Rank(5), 3);
    log.fail(log.begin("all_reduce", 64), &"the first cause");
    let (record, _) = only_record(directory.path());
    let told: Vec<_> = record.recent.iter().map(|op| (&*op.name, op.sequence, op.bytes, op.outcome)).collect();
    let (done, running, failed) = (Outcome::Done, Outcome::Running, Outcome::Failed);
    assert_eq!(told, [("barrier", Some(0), 0, done), ("recv", None, 3, running), ("all_reduce", Some(1), 64, failed)]);
    endpoint.abort("a later cause");
    drop(endpoint);
    let (record, _) = only_record(directory.path());
    assert_eq!((record.reason, record.failure.as_deref()), (Reason::Failure, Some("the first cause")));
}

#[test]
fn a_process_that_exits_without_dropping_its_endpoint_leaves_a_record() {
    if let Some(directory) = env::var_os(CHILD) {
        let _endpoint = recording_in(directory.as_ref());
        std::process::exit(0);
    }
    let directory = tempdir().unwrap();
    let mut child = child("a_process_that_exits_without_dropping_its_endpoint_leaves_a_record", directory.path());
    assert!(child.output().unwrap().status.success());
    assert_eq!(only_record(directory.path()).0.reason, Reason::Exit);
}

#[test]
fn without_a_directory_only_a_failure_is_written_and_privately() {
    if env::var_os(CHILD).is_some() {
        drop(Endpoint::listen(&config()).unwrap());
        return Endpoint::listen(&config()).unwrap().abort("on purpose");
    }
    let temporary = tempdir().unwrap();
    let mut child = child("without_a_directory_only_a_failure_is_written_and_privately", "");
    assert!(child.env("TMPDIR", temporary.path()).output().unwrap().status.success());
    let directory = temporary.path().join(format!("braid-records-{}", nix::unistd::geteuid()));
    braid_observe::check_private(&directory).unwrap();
    assert_eq!(only_record(&directory).0.failure.as_deref(), Some("on purpose"));
}

#[test]
fn no_output_holds_an_endpoints_id_or_the_key() {
    let (directory, mut config) = (tempdir().unwrap(), config());
    config.key = Some("open sesame".into());
    let peer = Endpoint::listen(&config).unwrap();
    (config.record_dir, config.metrics) = (Some(directory.path().into()), Some(([127, 0, 0, 1], 0).into()));
    let endpoint = Endpoint::listen(&config).unwrap();
    endpoint.connect_named(&peer.address(), &peer.address().to_string()).unwrap();
    let status = serde_json::to_string(&status_of(&endpoint)).unwrap();
    let metrics = http(metrics_address(&endpoint), b"GET /metrics HTTP/1.0\r\n\r\n");
    endpoint.abort(&format!("lost {}", peer.address()));
    for output in [status, metrics, only_record(directory.path()).1] {
        assert!(output.contains(&peer.address().socket_addr().to_string()) && !output.contains("sesame"), "{output}");
        for address in [endpoint.address().to_string(), peer.address().to_string()] {
            let secrets: Vec<_> =
                address.split(|c: char| !c.is_ascii_hexdigit()).filter(|part| part.len() > 10).collect();
            assert!(
                !secrets.is_empty() && !secrets.iter().any(|secret| output.contains(secret)),
                "{address}: {output}"
            );
        }
    }
}

#[test]
fn endpoints_that_are_given_one_metrics_port_take_the_following_ones() {
    let first = serving(([127, 0, 0, 1], 0).into()).unwrap();
    let taken = metrics_address(&first);
    let second = serving(taken).unwrap();
    assert!((1..64).contains(&(metrics_address(&second).port() - taken.port())));
    let error = serving(([192, 0, 2, 1], 9400).into()).unwrap_err().to_string();
    assert!(error.contains("BRAID_METRICS") && error.contains("192.0.2.1:9400"), "{error}");
}

#[test]
fn silent_and_garbled_clients_do_not_keep_a_scrape_from_its_answer() {
    let endpoint = serving(([127, 0, 0, 1], 0).into()).unwrap();
    let address = metrics_address(&endpoint);
    let silent: Vec<_> = (0..40).map(|_| TcpStream::connect(address).unwrap()).collect();
    let request = b"GET /metrics?x=1 HTTP/1.1\r\nHost: h\r\n\r\n";
    assert!(http(address, request).contains("\nbraid_sent_bytes_total{endpoint=\"127.0.0.1:"));
    assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0, "the oldest silent client makes room");

    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut garbled = request.to_vec();
        (0..3).for_each(|_| garbled[rng.usize(..request.len())] = rng.u8(..));
        let reply = http(address, &garbled);
        assert!(reply.is_empty() || reply.starts_with("HTTP/1.1 "), "{reply}");
    }
    let reply = http(address, &[b'x'; 100_000]);
    assert!(reply.is_empty() || reply.starts_with("HTTP/1.1 431"), "{reply}");
    assert!(http(address, b"GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(http(address, b"HEAD /metrics HTTP/1.1\n\n").ends_with("\r\n\r\n"));
}

#[test]
#[ignore = "needs root"]
fn another_user_gets_no_answer_from_the_local_socket() {
    let ask = |name: &str| {
        let mut socket = UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(name).ok()?).ok()?;
        let _ = socket.write_all(b"record\n");
        Some(std::io::read_to_string(socket).unwrap_or_default())
    };
    if let Ok(name) = env::var(CHILD) {
        return assert_eq!(ask(&name).as_deref(), Some(""));
    }
    assert!(nix::unistd::geteuid().is_root(), "only root can become another user");
    let endpoint = Endpoint::listen(&config()).unwrap();
    let (table, prefix) = (fs::read("/proc/net/unix").unwrap(), format!("braid/observe/{}/", std::process::id()));
    let table = String::from_utf8_lossy(&table);
    let mut names = table.lines().filter_map(|line| line.split_once('@')).map(|(_, name)| name);
    let own = format!("\"address\":\"{}\",\"link\":\"udp\",\"interface\"", endpoint.address().socket_addr());
    let name = names.find(|name| name.starts_with(&prefix) && ask(name).is_some_and(|reply| reply.contains(&own)));
    let mut child = child("another_user_gets_no_answer_from_the_local_socket", name.unwrap());
    let output = child.uid(65533).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}
