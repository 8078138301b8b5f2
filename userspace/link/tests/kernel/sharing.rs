//! Several links and processes on one NIC.

use std::collections::HashSet;
use std::net::UdpSocket;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use aya::programs::XdpMode;
use braid_link::LinkChoice::{Auto, Udp, Xdp};
use braid_link::{Link, LinkConfig, LinkKind, ProgramOwner, detach_program, inspect};
use nix::libc;

use crate::lab::*;
use crate::processes::Process;

#[test]
#[ignore = "needs root"]
pub fn each_link_gets_a_queue_of_one_program_which_stays_until_the_last_has_gone() {
    let (a, _router, b) = routed(4);
    let mut from = sprayer(&a);
    let mut links: Vec<_> = (0..4).map(|_| b.open(Xdp)).collect();
    assert!(links.iter().map(|link| link.info().queue).eq((0..4).map(Some)));
    assert_no_xdp(|choice| b.try_open(config(choice)), "no queue is free: braid has all 4");
    let program = b.program_id();
    while !links.is_empty() {
        assert_eq!(b.program_id(), program);
        links.iter_mut().for_each(|link| assert_steered(&mut from, link));
        links.remove(0);
    }
    b.await_no_program();
}

#[test]
#[ignore = "needs root"]
fn of_links_that_start_together_as_many_as_there_are_queues_get_one() {
    let (_a, _router, b) = routed(4);
    // From the second round on, the program and the queues of the round before are still going.
    for _ in 0..3 {
        let barrier = Barrier::new(8);
        let open = || {
            barrier.wait();
            b.open(Auto)
        };
        let links = thread::scope(|scope| [(); 8].map(|()| scope.spawn(open)).map(|thread| thread.join().unwrap()));
        let mut queues: Vec<_> = links.iter().filter_map(|link| link.info().queue).collect();
        queues.sort();
        assert_eq!(queues, [0, 1, 2, 3], "{links:#?}");
    }
}

#[test]
#[ignore = "needs root"]
fn links_that_come_and_go_at_the_same_time_always_get_xdp() {
    let (_a, _router, b) = routed(4);
    thread::scope(|scope| {
        for pause in [0, 7, 23] {
            let b = &b;
            scope.spawn(move || {
                for _ in 0..15 {
                    let info = b.open(Auto).info().clone();
                    assert_eq!(info.kind, LinkKind::Xdp, "{}", info.reason);
                    thread::sleep(Duration::from_millis(pause));
                }
            });
        }
    });
    b.await_no_program();
}

#[test]
#[ignore = "needs root"]
fn what_a_killed_process_left_harms_neither_its_neighbour_nor_the_next_user_of_its_port_or_queue() {
    let (a, _router, b) = routed(4);
    let mut from = sprayer(&a);
    let (mut first, port, queue) = Process::holder(&b);
    let mut neighbour = b.open(Xdp);
    first.kill();
    assert_steered(&mut from, &mut neighbour);

    let bystander = b.enter(|| UdpSocket::bind(("198.18.2.2", port)).unwrap());
    bystander.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let to_port = from.route("198.18.2.2".parse().unwrap(), port, port).unwrap();
    let assert_undisturbed = |from: &mut Link| {
        spray(from, to_port);
        (0..SPRAY).for_each(|_| assert_eq!(bystander.recv(&mut [0; 200]).unwrap(), 100));
    };
    assert_undisturbed(&mut from);
    let mut successors: Vec<_> = (0..3).map(|_| b.open(Xdp)).collect();
    let successor = successors.iter_mut().find(|link| link.info().queue == Some(queue)).unwrap();
    assert_undisturbed(&mut from);
    assert_eq!(successor.counters().xdp_redirected, 0);
    assert_steered(&mut from, successor);

    drop(successors);
    let (mut last, ..) = Process::holder(&b);
    drop(neighbour);
    assert!(b.has_program());
    last.kill();
    b.await_no_program();
}

#[test]
#[ignore = "needs root"]
fn a_forked_child_neither_disturbs_its_parent_nor_keeps_what_that_held() {
    let (a, b) = pair();
    let (mut parent, port, _) = Process::holder(&b);
    parent.fork("drop");
    parent.fork("keep");
    parent.fork("full");
    // The program passes what it does not steer, and the kernel then queues it on the port.
    a.enter(|| UdpSocket::bind((A, 0)).unwrap().send_to(b"steered", (B, port)).unwrap());
    a.sh(&format!("ping -c 1 -w 20 {B}"));
    assert_eq!(b.sh(&format!("ss -Hnua sport = :{port}")).split_whitespace().nth(1), Some("0"));
    parent.kill();
    assert!(!b.has_program());
    let successor = b.try_open(LinkConfig { ports: Some(7000..=7099), ..config(Xdp) }).unwrap();
    assert_eq!(successor.info().steered_port, port);
}

#[test]
#[ignore = "needs root"]
fn a_foreign_program_or_another_releases_is_left_alone_with_the_reason() {
    let cases = [
        ("someones_own_x", "another XDP program (\"someones_own_x\"", ProgramOwner::Foreign),
        (
            "braid_steer_v9",
            "another release of braid has its XDP program attached (layout 9",
            ProgramOwner::OtherRelease,
        ),
    ];
    for (name, words, owner) in cases {
        let (a, b) = pair();
        let mut bytes = include_bytes!("../../../../ebpf/braid-xdp.o").to_vec();
        let at = bytes.windows(name.len()).position(|window| window == braid_ebpf_maps::PROGRAM.as_bytes()).unwrap();
        bytes[at..][..name.len()].copy_from_slice(name.as_bytes());
        let mut object = aya::EbpfLoader::new().btf(None).load(&bytes).unwrap();
        let program: &mut aya::programs::Xdp = object.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        b.enter(|| program.attach("eth0", XdpMode::Driver).unwrap());
        let id = b.program_id();
        assert_no_xdp(|choice| b.try_open(config(choice)), words);
        carry(&mut a.open(Xdp), &mut b.open(Auto));
        let refusal = if owner == ProgramOwner::Foreign { words } else { "a running job or agent holds" };
        assert_says(b.enter(|| detach_program(&config(Auto))).unwrap_err(), refusal);
        let found = b.enter(|| inspect(&config(Auto))).unwrap().program.unwrap();
        assert_eq!((b.program_id(), found.id, found.owner), (id, id, owner));
    }
}

#[test]
#[ignore = "needs root"]
#[allow(unsafe_code)]
fn the_documented_capabilities_attach_and_add_siblings_but_do_not_share() {
    let (_a, _router, b) = routed(4);
    b.enter(|| {
        // cap_net_admin, cap_net_raw and cap_ipc_lock; then cap_perfmon and cap_bpf.
        let (header, low, high) = ([0x2008_0522u32, 0], 0b111u32 << 12, 0b11u32 << 6);
        let sets = [low, low, 0, high, high, 0];
        // SAFETY: version 3 of the call reads a header, and two triples of effective, permitted and inheritable.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) }, 0);
        let mut first = Link::open(&config(Xdp)).unwrap();
        assert_eq!(first.sibling(BY_FIRST_BYTE).unwrap().info().queue, Some(1));
        assert_no_xdp(|choice| Link::open(&config(choice)), "sharing it needs `braid agent`, root or cap_sys_admin");
    });
}

#[test]
#[ignore = "needs root"]
fn siblings_have_the_same_ports_share_what_arrives_and_count_nothing_twice() {
    for choice in [Xdp, Udp] {
        let (a, _router, b) = routed(4);
        let mut from = sprayer(&a);
        let mut links = vec![b.open(choice)];
        for _ in 0..3 {
            let sibling = b.enter(|| links[0].sibling(BY_FIRST_BYTE).unwrap());
            links.push(sibling);
        }
        let ports = |link: &Link| (link.info().steered_port, link.info().plain_port, link.source_port(5));
        assert_eq!(links.iter().map(ports).collect::<HashSet<_>>().len(), 1);
        if choice == Xdp {
            assert_says(b.enter(|| links[1].sibling(BY_FIRST_BYTE)).unwrap_err(), "no queue is free");
        }
        let route = route(&mut from, &links[0]);
        spray(&mut from, route);
        let mut shares = [0; 4];
        eventually("the whole spray", || {
            for (index, link) in links.iter_mut().enumerate() {
                for (datagram, _) in drain(link) {
                    let named = usize::from(datagram[0]);
                    assert!(choice == Xdp || named == index || named >= shares.len(), "{named} came to {index}");
                    shares[index] += 1;
                }
            }
            shares.iter().sum::<usize>() == SPRAY
        });
        assert!(shares.iter().all(|&share| share > 0), "{shares:?}");
        let redirected: u64 = links.iter().map(|link| link.counters().xdp_redirected).sum();
        assert_eq!(redirected, if choice == Xdp { SPRAY as u64 } else { 0 });

        let mut last = links.pop().unwrap();
        assert_eq!(carry(&mut last, &mut from).source.port(), links[0].source_port(0));
        drop(links);
        eventually("the last sibling to get what the others did", || {
            spray(&mut from, route);
            drain(&mut last).len() >= SPRAY
        });
    }
}
