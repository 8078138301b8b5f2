//! Queues that are borrowed from the agent.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use braid_link::LinkChoice::{Auto, Xdp};
use braid_link::{Link, LinkConfig, LinkKind, inspect};

use crate::frames::{assert_carried, assert_holds_its_buffer, set_mtu};
use crate::lab::*;
use crate::processes::{GROUP, OTHER_USER, Office};

/// The AF_XDP socket's inode.
fn socket_of(link: &Link) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{}", link.descriptors()[0])).unwrap()
}

/// The memory that holds the link's frames.
fn memory_of(link: &mut Link) -> File {
    let slot = link.slot().unwrap().as_ptr() as usize;
    let holds_slot = |name: &str| {
        let [start, end] =
            <[_; 2]>::from(name.split_once('-').unwrap()).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&slot)
    };
    let mut mappings = fs::read_dir("/proc/self/map_files").unwrap().flatten();
    File::open(mappings.find(|mapping| holds_slot(mapping.file_name().to_str().unwrap())).unwrap().path()).unwrap()
}

fn is_blank(memory: &File) -> bool {
    let mut bytes = vec![1; memory.metadata().unwrap().len() as usize];
    memory.read_exact_at(&mut bytes, 0).unwrap();
    bytes == vec![0; bytes.len()]
}

#[test]
#[ignore = "needs root"]
pub fn an_ordinary_user_gets_xdp_through_the_agent_job_after_job_and_udp_without_it() {
    let (a, b) = pair();
    let (office, mut peer) = (Office::new(), a.open(Xdp));
    assert_no_xdp(|choice| office.open_as(&b, NOBODY, choice), "no agent listens at");
    let _agent = office.agent(&b);
    for user in [NOBODY, NOBODY, OTHER_USER, 0] {
        let mut link = office.open_as(&b, user, Auto).unwrap();
        assert_says(&link.info().reason, "on queue 0 from the agent");
        assert_eq!(assert_carried(&mut peer, &mut link, [MTU - 28; 60]), 60);
        assert_eq!(assert_carried(&mut link, &mut peer, [MTU - 28; 60]), 60);
        assert!((60..=61).contains(&link.counters().xdp_redirected));
    }
}

#[test]
#[ignore = "needs root"]
fn only_permitted_users_and_groups_are_served_and_only_as_the_operator_allows() {
    let (a, b) = pair();
    let office = Office::new();
    let _agent = office.agent(&b);
    assert_no_xdp(|choice| office.open_as(&b, 1000, choice), "user 1000 is not permitted");
    assert_no_xdp(|choice| office.open_as(&a, NOBODY, choice), "another network namespace");
    assert_says(&office.open_as(&a, 0, Xdp).unwrap().info().reason, "by its own privileges (the agent at");
    b.enter(|| {
        become_user(1000, &[7, GROUP]);
        let zero_copy = LinkConfig { zero_copy: true, ..office.config(Xdp) };
        assert_says(Link::open(&zero_copy).unwrap_err(), "the driver has no zero-copy");
        assert_eq!(Link::open(&office.config(Auto)).unwrap().info().kind, LinkKind::Xdp);
    });
}

#[test]
#[ignore = "needs root"]
fn a_socket_stays_bound_for_the_users_next_job_with_every_frame_and_none_of_the_data() {
    let (a, b) = pair();
    let (office, mut peer) = (Office::new(), a.open(Xdp));
    let _agent = office.agent(&b);
    let keeps = b.enter(|| inspect(&config(Auto))).unwrap().multi_buffer;
    let mut first = office.open_as(&b, NOBODY, Xdp).unwrap();
    let (there, back) = (resolved_route(&mut peer, &mut first), resolved_route(&mut first, &mut peer));
    // Some are read and some are not; some are sent and some only queued.
    assert_carried(&mut peer, &mut first, [999; 45]);
    (0..100).for_each(|_| send(&mut peer, b"a secret", envelope(there)));
    (0..10).for_each(|_| queue(&mut first, b"a secret", envelope(back)));
    a.sh(&format!("ping -c 1 -w 20 {B}"));
    assert!(!is_blank(&memory_of(&mut first)));
    let socket = socket_of(&first);
    drop(first);

    let mut second = office.open_as(&b, NOBODY, Xdp).unwrap();
    assert_eq!(socket_of(&second) == socket, keeps);
    assert!(is_blank(&memory_of(&mut second)));
    assert_eq!((drain(&mut second), second.counters().xdp_redirected), (vec![], 0));
    carry(&mut second, &mut peer);
    assert_holds_its_buffer(&mut peer, &mut second);
}

#[test]
#[ignore = "needs root"]
fn a_socket_is_not_lent_again_to_another_user_nor_while_anyone_has_its_memory() {
    let (_a, b) = pair();
    let office = Office::new();
    let _agent = office.agent(&b);
    let first = socket_of(&office.open_as(&b, NOBODY, Xdp).unwrap());
    let mut second = office.open_as(&b, OTHER_USER, Xdp).unwrap();
    let (socket, _memory) = (socket_of(&second), memory_of(&mut second));
    assert_ne!(socket, first);
    drop(second);
    assert_ne!(socket_of(&office.open_as(&b, OTHER_USER, Xdp).unwrap()), socket);
}

#[test]
#[ignore = "needs root"]
fn the_agents_death_slows_no_job_and_its_successor_serves_beside_them() {
    let (a, _router, b) = routed(4);
    let (office, mut from) = (Office::new(), sprayer(&a));
    let mut agent = office.agent(&b);
    let mut early = office.open_as(&b, NOBODY, Xdp).unwrap();
    let program = b.program_id();
    agent.kill();
    assert_steered(&mut from, &mut early);
    assert_no_xdp(|choice| office.open_as(&b, NOBODY, choice), "no agent listens");

    let mut agent = office.agent(&b);
    let (mut late, mut privileged) = (office.open_as(&b, NOBODY, Xdp).unwrap(), b.open(Xdp));
    let sibling = b.enter(|| {
        become_user(NOBODY, &[]);
        late.sibling(BY_FIRST_BYTE).unwrap()
    });
    assert_no_xdp(|choice| office.open_as(&b, NOBODY, choice), "no queue is free");
    drop(sibling);
    assert_eq!(b.program_id(), program);
    [&mut early, &mut late, &mut privileged].into_iter().for_each(|link| assert_steered(&mut from, link));
    drop((early, late, privileged));
    assert!(b.has_program());
    agent.kill();
    b.await_no_program();
}

#[test]
#[ignore = "needs root"]
fn the_agent_follows_an_interface_that_is_made_anew_with_jumbo_frames() {
    let (a, b) = pair();
    let office = Office::new();
    let _agent = office.agent(&b);
    office.open_as(&b, NOBODY, Xdp).unwrap();
    a.sh("ip link del eth0");
    cable((&a, "eth0", A), (&b, "eth0", B), 1);
    let mtu = if b.enter(|| inspect(&config(Auto))).unwrap().multi_buffer { 9000 } else { 1500 };
    set_mtu([&a, &b], mtu);
    let mut peer = a.open(Xdp);
    for _ in 0..2 {
        let mut link = office.open_as(&b, NOBODY, Xdp).unwrap();
        assert_eq!(assert_carried(&mut peer, &mut link, [mtu - 28; 7]), 7);
        assert_eq!(assert_carried(&mut link, &mut peer, [mtu - 28; 7]), 7);
    }
}
