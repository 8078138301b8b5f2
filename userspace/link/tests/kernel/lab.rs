//! Hosts as nameless network namespaces, which vanish with the test, and ways to move datagrams between them.

use std::fs::File;

use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use braid_link::{Arrival, Envelope, Link, LinkChoice, LinkConfig, LinkError, LinkKind, Route};
use nix::libc;
use nix::sched::{CloneFlags, setns, unshare};

pub const A: &str = "198.18.0.1";
pub const B: &str = "198.18.0.2";
pub const NOBODY: u32 = 65534;
pub const MTU: usize = 3498;
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Host(File);

impl Host {
    /// `None`, with a word on why, if the test cannot run here.
    pub fn new() -> Host {
        crate::processes::play_any_role();
        let namespace = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).map(|()| File::open("/proc/thread-self/ns/net").unwrap())
        });
        let host = Host(namespace.join().unwrap().expect("making a namespace needs root"));
        // Without IPv6 nothing chatters, so packet counts are exact.
        host.sh("ip link set lo up; f=/proc/sys/net/ipv6/conf/default/disable_ipv6; [ ! -e $f ] || echo 1 >$f");
        host
    }

    /// Runs `work` on a thread inside this host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn sh(&self, script: &str) -> String {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn try_open(&self, config: LinkConfig) -> Result<Link, LinkError> {
        self.enter(|| Link::open(&config))
    }

    pub fn open(&self, choice: LinkChoice) -> Link {
        self.try_open(config(choice)).unwrap()
    }

    pub fn has_program(&self) -> bool {
        self.sh("ip link show eth0").contains("prog/xdp")
    }

    pub fn program_id(&self) -> u32 {
        let shown = self.sh("ip link show eth0");
        shown.split_once("prog/xdp id ").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Another test's child has every descriptor of this process until it calls `exec`.
    pub fn await_no_program(&self) {
        eventually("the program to go", || !self.has_program());
    }
}

pub fn config(choice: LinkChoice) -> LinkConfig {
    LinkConfig { choice, paths: 16, attach: true, ..LinkConfig::default() }
}

/// Joins two hosts by a veth pair. An end is a host, an interface and an address in a /24.
pub fn cable(near: (&Host, &str, &str), far: (&Host, &str, &str), queues: usize) {
    let namespace = format!("/proc/{}/fd/{}", std::process::id(), far.0.0.as_raw_fd());
    let queues = format!("numrxqueues {queues} numtxqueues {queues}");
    near.0.sh(&format!("ip link add {} {queues} type veth peer name {} netns {namespace} {queues}", near.1, far.1));
    for (host, name, ip) in [near, far] {
        // Offloads are off so that packets have the size and checksum that they would have on a wire.
        host.sh(&format!(
            "ip addr add {ip}/24 dev {name}; ethtool -K {name} tx off tso off gso off tx-udp-segmentation off gro on
             ip link set {name} mtu {MTU} up"
        ));
    }
    for (host, name, _) in [near, far] {
        eventually("the cable to come up", || host.sh(&format!("ip link show {name}")).contains("state UP"));
    }
}

/// Hosts [`A`] and [`B`] on one cable.
pub fn pair() -> (Host, Host) {
    let (a, b) = (Host::new(), Host::new());
    cable((&a, "eth0", A), (&b, "eth0", B), 1);
    (a, b)
}

/// Two hosts and the router between them, at `198.18.1.1` and `198.18.2.1`. The second host has `queues` queues.
pub fn routed(queues: usize) -> (Host, Host, Host) {
    let (a, router, b) = (Host::new(), Host::new(), Host::new());
    cable((&a, "eth0", "198.18.1.2"), (&router, "to-a", "198.18.1.1"), 1);
    cable((&b, "eth0", "198.18.2.2"), (&router, "to-b", "198.18.2.1"), queues);
    router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
    a.sh("ip route add default via 198.18.1.1");
    b.sh("ip route add default via 198.18.2.1");
    (a, router, b)
}

/// Makes this thread alone an ordinary user's; libc's wrappers would change every thread.
#[allow(unsafe_code)]
pub fn become_user(user: u32, groups: &[u32]) {
    // SAFETY: the only pointer comes with its length.
    unsafe {
        assert_eq!(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()), 0);
        assert_eq!(libc::syscall(libc::SYS_setresgid, user, user, user), 0);
        assert_eq!(libc::syscall(libc::SYS_setresuid, user, user, user), 0);
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words) && !text.contains('\n'), "{text}");
}

/// Checks that `auto` falls back to UDP and that `xdp` fails, both with these words.
#[track_caller]
pub fn assert_no_xdp(open: impl Fn(LinkChoice) -> Result<Link, LinkError>, words: &str) {
    let info = open(LinkChoice::Auto).unwrap().info().clone();
    assert_eq!((info.kind, info.steered_port), (LinkKind::Udp, info.plain_port));
    assert_says(info.reason, words);
    assert_says(open(LinkChoice::Xdp).unwrap_err(), words);
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub fn route(from: &mut Link, to: &Link) -> Route {
    let to = to.info();
    from.route(to.ip, to.steered_port, to.plain_port).unwrap()
}

pub fn envelope(route: Route) -> Envelope {
    Envelope { route, path: 0, tos: 0 }
}

pub fn queue(link: &mut Link, payload: &[u8], envelope: Envelope) {
    eventually("a free slot", || {
        if link.slot().is_none() {
            link.flush().unwrap();
        }
        link.slot().map(|slot| slot[..payload.len()].copy_from_slice(payload)).is_some()
    });
    link.commit(payload.len(), envelope);
}

pub fn flush(link: &mut Link) {
    eventually("everything to be sent", || {
        link.flush().unwrap();
        !link.has_unsent()
    });
}

pub fn send(link: &mut Link, payload: &[u8], envelope: Envelope) {
    queue(link, payload, envelope);
    flush(link);
}

pub type Received = Vec<(Vec<u8>, Arrival)>;

/// What is waiting now.
pub fn drain(link: &mut Link) -> Received {
    let mut received = Vec::new();
    while link.receive(Instant::now(), true, |bytes, arrival| received.push((bytes.to_vec(), arrival))).unwrap() > 0 {}
    received
}

/// Waits for exactly `count` datagrams.
pub fn receive(link: &mut Link, count: usize) -> Received {
    let mut received = Vec::new();
    eventually(&format!("{count} datagrams"), || {
        received.extend(drain(link));
        received.len() >= count
    });
    assert_eq!(received.len(), count);
    received
}

/// Sends one datagram, after the sender has heard of any change, and says how it came.
pub fn carry(from: &mut Link, to: &mut Link) -> Arrival {
    drain(from);
    let route = route(from, to);
    send(from, b"one datagram", envelope(route));
    let (payload, arrival) = receive(to, 1).remove(0);
    assert_eq!(payload, b"one datagram");
    arrival
}

/// A route whose neighbour is known.
pub fn resolved_route(from: &mut Link, to: &mut Link) -> Route {
    carry(from, to);
    drain(from);
    route(from, to)
}

/// So many that some reach each of four queues, but for one time in 10¹⁵.
pub const SPRAY: usize = 128;

/// A link that has [`SPRAY`] paths, and knows its gateway.
pub fn sprayer(host: &Host) -> Link {
    let mut link = host.try_open(LinkConfig { paths: SPRAY, ..config(LinkChoice::Xdp) }).unwrap();
    let route = link.route("198.18.2.2".parse().unwrap(), 9, 9).unwrap();
    eventually("the gateway's address", || {
        drain(&mut link);
        send(&mut link, b"discard", envelope(route));
        link.counters().xdp_bytes_sent > 0
    });
    link
}

/// Sends a datagram on every path.
pub fn spray(from: &mut Link, route: Route) {
    (0..SPRAY as u8).for_each(|path| send(from, &[path; 100], Envelope { route, path, tos: 0 }));
}

/// Checks that a spray arrives whole, and in part by AF_XDP.
#[track_caller]
pub fn assert_steered(from: &mut Link, to: &mut Link) {
    let route = route(from, to);
    spray(from, route);
    assert!(receive(to, SPRAY).iter().any(|(_, arrival)| arrival.steered), "{to:?}");
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed * 31 + at) % 251) as u8).collect()
}

pub const BY_FIRST_BYTE: braid_link::Selector = braid_link::Selector { offset: 0, shift: 0 };
