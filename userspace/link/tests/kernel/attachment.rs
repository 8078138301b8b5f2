//! Who attaches and detaches the program. A tap stands for a real NIC.

use braid_link::LinkChoice::{Auto, Xdp};
use braid_link::{Link, LinkConfig, LinkKind, attach_program, detach_program, inspect};

use crate::lab::*;
use crate::processes::{OTHER_USER, Office};

/// Without a reader a tap has no carrier, which binding a queue does not need.
fn host_with_tap() -> Host {
    let host = Host::new();
    host.sh(&format!("ip tuntap add name eth0 mode tap; ip addr add {A}/24 dev eth0; ip link set eth0 up"));
    host
}

fn unasking() -> LinkConfig {
    LinkConfig { attach: false, ..config(Auto) }
}

#[track_caller]
fn open_on_xdp(host: &Host, config: LinkConfig) -> Link {
    let link = host.try_open(config).unwrap();
    assert_eq!(link.info().kind, LinkKind::Xdp, "{}", link.info().reason);
    link
}

#[test]
#[ignore = "needs root"]
fn auto_attaches_nothing_unless_it_is_asked_to_and_says_how_to_get_xdp() {
    let host = host_with_tap();
    let link = host.try_open(unasking()).unwrap();
    host.enter(|| inspect(&config(Xdp))).unwrap();
    assert!(link.info().kind == LinkKind::Udp && !host.has_program());
    assert_says(&link.info().reason, "(driver \"tun\")");
    assert_says(&link.info().reason, "sudo braid xdp attach --ifname eth0");
    for asking in [config(Xdp), config(Auto), LinkConfig { queues: Some(0..=255), ..unasking() }] {
        drop(open_on_xdp(&host, asking));
        host.await_no_program();
    }
    let (veth, _) = &pair();
    assert!(veth.try_open(unasking()).unwrap().info().kind == LinkKind::Udp && !veth.has_program());
}

#[test]
#[ignore = "needs root"]
fn a_program_that_was_attached_once_outlasts_every_job_until_it_is_detached() {
    let host = host_with_tap();
    let attach = || host.enter(|| attach_program(&config(Auto))).unwrap();
    assert_eq!(attach(), "eth0");
    let program = host.program_id();
    for config in [unasking(), config(Xdp), config(Auto)] {
        drop(open_on_xdp(&host, config));
        attach();
        assert_eq!(host.program_id(), program);
    }
    for _ in 0..2 {
        host.enter(|| detach_program(&config(Auto))).unwrap();
        assert!(!host.has_program());
    }
    host.enter(|| {
        become_user(NOBODY, &[]);
        assert_says(attach_program(&config(Auto)).unwrap_err(), "needs root");
    });
}

#[test]
#[ignore = "needs root"]
fn a_lasting_program_steers_and_a_job_that_did_not_ask_is_never_the_one_to_detach() {
    let (a, b) = pair();
    b.enter(|| attach_program(&config(Auto))).unwrap();
    assert_eq!(crate::frames::assert_carried(&mut a.open(Xdp), &mut open_on_xdp(&b, unasking()), [100; 5]), 5);

    let host = Host::new();
    let _queues = tap_with_two_queues(&host);
    let asking = host.open(Xdp);
    let _guest = open_on_xdp(&host, unasking());
    assert_says(host.enter(|| attach_program(&config(Auto))).unwrap_err(), "a running job or agent holds");
    drop(asking);
    host.await_no_program();
}

/// A tap has a queue for each file that is open on it.
#[allow(unsafe_code)]
fn tap_with_two_queues(host: &Host) -> [std::fs::File; 2] {
    use std::os::fd::AsRawFd;

    use nix::libc;

    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"eth0");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TAP | libc::IFF_MULTI_QUEUE) as u16).to_ne_bytes());
    let queues = [(); 2].map(|()| {
        let file = host.enter(|| std::fs::File::open("/dev/net/tun")).unwrap();
        // SAFETY: the kernel reads and writes one `ifreq`: a name, and then flags.
        assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
        file
    });
    host.sh(&format!("ip addr add {A}/24 dev eth0; ip link set eth0 up"));
    queues
}

#[test]
#[ignore = "needs root"]
fn the_agents_program_outlasts_it_and_its_last_job_and_serves_its_successor() {
    let host = host_with_tap();
    let (office, mut programs) = (Office::new(), Vec::new());
    for user in [NOBODY, OTHER_USER] {
        let mut agent = office.agent(&host);
        let link = office.open_as(&host, user, Auto).unwrap();
        assert_says(&link.info().reason, "from the agent");
        agent.kill();
        drop(link);
        programs.push(host.program_id());
    }
    assert_eq!(programs[0], programs[1]);
}
