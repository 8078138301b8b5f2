//! What the XDP program redirects, passes and counts, and how it comes and goes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use braid_link::Envelope;
use braid_link::LinkChoice::Xdp;
use nix::libc;

use crate::lab::*;

fn socket(host: &Host, address: (&str, u16)) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(address).unwrap());
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

#[test]
#[ignore = "needs root"]
fn the_program_counts_what_it_steers_into_the_socket() {
    let (a, b) = pair();
    let (mut from, mut to) = (a.open(Xdp), b.open(Xdp));
    let route = resolved_route(&mut from, &mut to);
    let before = to.counters();
    (0..100).for_each(|seed| queue(&mut from, &pattern(seed, 1000), envelope(route)));
    flush(&mut from);
    assert!(receive(&mut to, 100).iter().all(|(_, arrival)| arrival.steered));
    let after = to.counters();
    assert_eq!((after.xdp_redirected, after.xdp_other_queue, after.xdp_bytes_received), (100, 0, 100_000));
    assert_eq!(after.kernel_bytes_received, before.kernel_bytes_received);
    assert_eq!(from.counters().xdp_bytes_sent, 100_000);
}

#[test]
#[ignore = "needs root"]
fn other_ports_addresses_and_protocols_pass_through() {
    let (a, b) = pair();
    b.sh("ip addr add 198.18.0.3/24 dev eth0");
    let mut link = b.open(Xdp);
    let port = link.info().steered_port;
    let sender = socket(&a, (A, 0));
    for bystander in [socket(&b, (B, 0)), socket(&b, ("198.18.0.3", port))] {
        sender.send_to(b"not braid's", bystander.local_addr().unwrap()).unwrap();
        assert_eq!(bystander.recv(&mut [0; 64]).unwrap(), 11);
    }
    let listener = b.enter(|| TcpListener::bind((B, port)).unwrap());
    let address = listener.local_addr().unwrap();
    a.enter(|| TcpStream::connect_timeout(&address, Duration::from_secs(20)).unwrap().write_all(b"tcp").unwrap());
    let mut text = String::new();
    listener.accept().unwrap().0.read_to_string(&mut text).unwrap();
    assert_eq!(text, "tcp");
    assert_eq!(drain(&mut link), []);
    let counters = link.counters();
    assert!(counters.xdp_redirected == 0 && counters.xdp_passed >= 5, "{counters:?}");
}

#[test]
#[ignore = "needs root"]
#[allow(unsafe_code)]
fn fragments_and_ip_options_reach_the_steered_port_through_the_kernel() {
    use std::os::fd::AsRawFd;

    let (a, b) = pair();
    let mut link = b.open(Xdp);
    let (sender, port) = (socket(&a, (A, 0)), link.info().steered_port);
    let mut comes_steered = |payload: &[u8]| {
        sender.send_to(payload, (B, port)).unwrap();
        let (received, arrival) = receive(&mut link, 1).remove(0);
        assert_eq!(received, payload);
        arrival.steered
    };
    // Every pair of bytes is the port, so a later fragment or an option in the UDP header's place looks like it.
    let lookalike = port.to_be_bytes().repeat(2 * MTU);
    assert!(comes_steered(&lookalike[..100]));
    assert!(!comes_steered(&lookalike));
    let options = [libc::IPOPT_NOP, libc::IPOPT_END, lookalike[0], lookalike[1]];
    let fd = sender.as_raw_fd();
    // SAFETY: the kernel reads four bytes.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_OPTIONS, options.as_ptr().cast(), 4) }, 0);
    assert!(!comes_steered(&lookalike[..100]));
    assert_eq!(link.counters().xdp_redirected, 1);
}

#[test]
#[ignore = "needs root"]
fn what_lands_on_another_queue_arrives_through_the_kernel() {
    let (a, _router, b) = routed(4);
    let mut from = a.try_open(braid_link::LinkConfig { paths: 128, ..config(Xdp) }).unwrap();
    let mut to = b.open(Xdp);
    let route = resolved_route(&mut from, &mut to);
    (0..128).for_each(|path| send(&mut from, &[path; 100], Envelope { route, path, tos: 0 }));
    let steered = receive(&mut to, 128).iter().filter(|(_, arrival)| arrival.steered).count() as u64;
    let counters = to.counters();
    assert!((1..128).contains(&steered), "{steered} of 128 paths hash to one queue of four");
    assert_eq!((counters.xdp_redirected, counters.xdp_other_queue), (steered, 128 - steered));
}

#[test]
#[ignore = "needs root"]
fn a_program_attached_by_netlink_is_not_replaced_in_either_mode() {
    let (_a, b) = pair();
    // Borrows a loaded program from a link on another host.
    let (lender, _peer) = pair();
    let _link = lender.open(Xdp);
    let id = lender.program_id();
    for mode in ["xdpdrv", "xdpgeneric"] {
        attach_by_hand(&b, id, "eth0", mode);
        let error = b.try_open(config(Xdp)).unwrap_err().to_string();
        assert!(error.contains("another XDP program"), "{mode}: {error}");
        assert_eq!(b.program_id(), id);
        b.sh(&format!("ip link set eth0 {mode} off"));
    }
}

/// netvsc hands its program to the virtual function beneath it in this way, and so does a bond.
#[test]
#[ignore = "needs root"]
fn what_arrives_by_another_device_that_runs_the_program_comes_through_the_kernel() {
    let (a, b) = pair();
    cable((&a, "eth1", "198.18.9.1"), (&b, "eth1", "198.18.9.2"), 1);
    let mut link = b.open(Xdp);
    attach_by_hand(&b, b.program_id(), "eth1", "xdpdrv");
    let port = link.info().steered_port;
    let mut comes_steered = |from| {
        socket(&a, (from, 0)).send_to(b"for the socket", (B, port)).unwrap();
        receive(&mut link, 1)[0].1.steered
    };
    assert!(comes_steered(A));
    a.sh(&format!("ip route add {B} via 198.18.9.2"));
    assert!(!comes_steered("198.18.9.1"));
}

#[test]
#[ignore = "needs root and Linux 6.6"]
fn frames_of_several_buffers_pass_through_a_program_that_was_attached_for_small_ones() {
    let (a, b) = pair();
    assert!(b.enter(|| braid_link::inspect(&config(Xdp))).unwrap().multi_buffer);
    let _link = b.open(Xdp);
    crate::frames::set_mtu([&a, &b], 9000);
    let bystander = socket(&b, (B, 0));
    socket(&a, (A, 0)).send_to(&pattern(1, 8972), bystander.local_addr().unwrap()).unwrap();
    let mut received = [0; 9000];
    let len = bystander.recv(&mut received).unwrap();
    assert_eq!(received[..len], pattern(1, 8972));
}

fn attach_by_hand(host: &Host, id: u32, ifname: &str, mode: &str) {
    host.enter(|| {
        use std::os::fd::{AsFd, AsRawFd};
        let info = aya::programs::loaded_programs().flatten().find(|program| program.id() == id).unwrap();
        let program = info.fd().unwrap();
        // A mount that only this thread and its children see.
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        let sh = |script: &str| assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success());
        sh("mount --make-rprivate /; mount -t bpf bpf /mnt");
        pin(program.as_fd().as_raw_fd(), c"/mnt/program");
        sh(&format!("ip link set {ifname} {mode} pinned /mnt/program"));
    });
}

#[allow(unsafe_code)]
fn pin(program: std::os::fd::RawFd, path: &std::ffi::CStr) {
    const BPF_OBJ_PIN: libc::c_int = 6;
    #[repr(C)]
    struct Request(u64, i32, u32);
    let request = Request(path.as_ptr() as u64, program, 0);
    // SAFETY: these are the first fields of the command's `bpf_attr`, and the path outlives the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_bpf, BPF_OBJ_PIN, &raw const request, size_of::<Request>()) }, 0);
}

#[test]
#[ignore = "needs root"]
fn dropping_the_link_detaches_and_a_new_one_opens_straight_away() {
    let (a, _b) = pair();
    for _ in 0..3 {
        let link = a.open(Xdp);
        assert!(a.has_program());
        drop(link);
        drop(a.open(Xdp));
        a.await_no_program();
    }
}

#[test]
#[ignore = "needs root"]
fn no_descriptor_survives_exec() {
    let (a, _b) = pair();
    let link = a.open(Xdp);
    let inherited = a.sh("ls -l /proc/self/fd/");
    assert!(!inherited.contains("bpf"), "{inherited}");
    for descriptor in link.descriptors() {
        let target = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap();
        assert!(!inherited.contains(target.to_str().unwrap()), "{inherited}");
    }
}
