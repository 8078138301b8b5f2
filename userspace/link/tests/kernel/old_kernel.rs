//! What needs Debian's Linux 6.1, in a guest: a kernel without multi-buffer AF_XDP, and one that is sure to have VLANs.

use std::{env, thread};

use braid_link::LinkChoice::{Auto, Udp, Xdp};
use braid_link::{LinkConfig, inspect};
use xtask::guest::{Guest, Machine};

use crate::frames::{add_ipv6, assert_carried, assert_jumbo_frames_are_refused, open_towards};
use crate::lab::*;
use crate::{agent, sharing};

const IN_GUEST: &str = "BRAID_TEST_IN_GUEST";

/// One test, since a boot takes ten seconds.
#[test]
#[ignore = "needs root, and QEMU on x86-64"]
fn vlans_sharing_and_the_agent_work_on_linux_6_1_and_jumbo_frames_are_refused() {
    if env::var_os(IN_GUEST).is_some() {
        let (a, b) = pair();
        assert!(!a.enter(|| inspect(&config(Auto))).unwrap().multi_buffer);
        vlans_carry_tagged_frames_by_their_parents_queues(&a, &b);
        assert_jumbo_frames_are_refused(&a, &b);
        sharing::each_link_gets_a_queue_of_one_program_which_stays_until_the_last_has_gone();
        agent::an_ordinary_user_gets_xdp_through_the_agent_job_after_job_and_udp_without_it();
    } else {
        let guest = Guest::boot(&Machine { modules: &["8021q", "veth"], ..Machine::default() }).unwrap();
        let (program, test) = (env::current_exe().unwrap(), thread::current());
        let script = format!("{IN_GUEST}=1 '{}' --include-ignored --exact {}", program.display(), test.name().unwrap());
        let printed = guest.output_of(&script).unwrap();
        assert!(printed.contains("1 passed"), "{printed}");
    }
}

fn vlans_carry_tagged_frames_by_their_parents_queues(a: &Host, b: &Host) {
    for (host, number) in [(a, 1), (b, 2)] {
        // A tag then stays in the frame, where XDP sees it.
        host.sh(&format!(
            "ethtool -K eth0 txvlan off
             ip link add link eth0 name five mtu 1500 up type vlan id 5; ip addr add 198.18.5.{number}/24 dev five
             ip link add link eth0 name outer mtu 1500 up type vlan proto 802.1ad id 600"
        ));
        add_ipv6(host, "outer", &format!("fd00:6::{number}"));
    }
    for (near, far, largest) in [("198.18.5.1", "198.18.5.2", 1472), ("fd00:6::1", "fd00:6::2", 1452)] {
        let (mut from, mut to) = (open_towards(a, Xdp, far), open_towards(b, Xdp, near));
        assert_eq!(assert_carried(&mut from, &mut to, [0, 1, largest]), 3);
        assert!(b.has_program());
        // The kernel takes only frames with the right tag.
        b.sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
        let sent = from.counters().xdp_bytes_sent;
        assert_carried(&mut from, &mut open_towards(b, Udp, near), [largest]);
        assert!(from.counters().xdp_bytes_sent >= sent + largest as u64);
    }
    let seen = a.enter(|| inspect(&LinkConfig { ifname: Some("five".into()), ..config(Auto) })).unwrap();
    assert_eq!((&*seen.interface, seen.mtu, &*seen.device, seen.device_mtu), ("five", 1500, "eth0", MTU));
}
