//! Rings between threads, and between processes. The tests take turns, since some fork or count descriptors.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use braid_shm::{DATAGRAM_MAX, Ring, Rings};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, Uid, fork, geteuid, setuid};

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn listen() -> (Rings, u64) {
    let name = fastrand::u64(..) ^ u64::from(std::process::id());
    (Rings::listen(name).unwrap(), name)
}

fn connect(name: u64) -> (Rings, Ring) {
    let mut rings = listen().0;
    let ring = rings.connect(name).unwrap().unwrap();
    (rings, ring)
}

fn put(rings: &mut Rings, ring: Ring, datagram: &[u8]) -> bool {
    let Some(slot) = rings.slot(ring, datagram.len()) else { return false };
    slot.copy_from_slice(datagram);
    rings.commit(ring, datagram.len());
    true
}

fn send(rings: &mut Rings, ring: Ring, datagram: &[u8]) {
    assert!(put(rings, ring, datagram));
    rings.flush();
}

fn drain(rings: &mut Rings) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    while rings.receive(Instant::now(), true, |datagram| datagrams.push(datagram.to_vec())) > 0 {}
    datagrams
}

fn is_rung(rings: &Rings, patience_ms: u16) -> bool {
    // SAFETY: `rings` keeps the descriptor open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(rings.descriptor()) };
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], patience_ms).unwrap() == 1
}

/// Open descriptors and mapped rings.
fn held() -> (usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("braid-ring").count())
}

fn in_child(body: impl FnOnce()) -> Pid {
    // SAFETY: the other tests are waiting for their turn, and glibc's allocator survives a fork.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
            // SAFETY: this ends the child without running the harness's code.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

fn assert_succeeds(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}

#[test]
fn a_name_is_found_only_while_its_listener_lives() {
    let _turn = alone();
    let (listener, name) = listen();
    assert!(Rings::listen(name).is_err());
    let (mut writer, ring) = connect(name);
    drop(listener);
    assert_eq!(writer.connect(name).unwrap(), None);
    drain(&mut writer);
    assert!(!writer.is_connected(ring) && writer.slot(ring, 1).is_none());

    let (_other, name) = listen();
    let successor = writer.connect(name).unwrap().unwrap();
    writer.disconnect(ring);
    assert!(writer.is_connected(successor) && writer.slot(ring, 1).is_none());
}

#[test]
fn only_a_reader_that_asked_is_rung_and_only_once() {
    let _turn = alone();
    let (mut reader, name) = listen();
    let (mut writer, ring) = connect(name);
    assert!(is_rung(&reader, 0) && drain(&mut reader).is_empty() && !is_rung(&reader, 0));
    for round in 1..=3 {
        assert!(reader.prepare_to_sleep());
        assert_eq!(reader.receive(Instant::now(), true, |_| ()), 0, "polling must leave the request in force");
        send(&mut writer, ring, b"wake");
        assert!(is_rung(&reader, 0));
        for _ in 0..100 {
            assert_eq!(drain(&mut reader).len(), 1);
            send(&mut writer, ring, b"more");
        }
        assert_eq!(drain(&mut reader), [b"more"]);
        assert_eq!(writer.counters().bells, round);
    }
    send(&mut writer, ring, b"wait");
    assert!(!reader.prepare_to_sleep());
    assert_eq!((writer.counters().bytes_sent, reader.counters().bytes_received), (304 * 4, 303 * 4));
}

#[test]
fn a_late_bell_that_another_thread_takes_leaves_the_sleeper_s_request_in_force() {
    let _turn = alone();
    let (mut reader, name) = listen();
    let (mut writer, ring) = connect(name);
    assert!(put(&mut writer, ring, b"early"));
    assert_eq!(drain(&mut reader).len(), 1);
    assert!(reader.prepare_to_sleep());
    writer.flush();
    assert!(drain(&mut reader).is_empty() && !is_rung(&reader, 0));
    send(&mut writer, ring, b"next");
    assert!(is_rung(&reader, 0));
}

#[test]
fn two_sleepers_never_miss_a_datagram() {
    let _turn = alone();
    let ((first, first_name), (second, second_name)) = (listen(), listen());
    let play = |mut rings: Rings, peer: u64| {
        let (ring, mut heard) = (rings.connect(peer).unwrap().unwrap(), 0u32);
        for round in 0..5000u32 {
            send(&mut rings, ring, &round.to_le_bytes());
            while heard <= round {
                let taken = rings.receive(Instant::now(), true, |datagram| {
                    assert_eq!(datagram, heard.to_le_bytes());
                    heard += 1;
                });
                assert!(taken > 0 || !rings.prepare_to_sleep() || is_rung(&rings, 30_000), "nobody rang");
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(first, second_name));
        play(second, first_name);
    });
}

#[test]
fn full_rings_take_turns_in_bounded_batches() {
    let _turn = alone();
    let (mut reader, name) = listen();
    let mut writers: Vec<_> = (0..8).map(|_| connect(name)).collect();
    let mut taken = [0; 8];
    for _ in 0..40 {
        for (index, (writer, ring)) in writers.iter_mut().enumerate() {
            while put(writer, *ring, &vec![index as u8; DATAGRAM_MAX]) {}
        }
        assert!(reader.receive(Instant::now(), true, |datagram| taken[usize::from(datagram[0])] += 1) <= 16);
    }
    assert!(taken[0] > 0 && taken.iter().all(|&count| count == taken[0]), "{taken:?}");
}

#[test]
fn a_killed_writer_s_ring_is_drained_and_then_freed() {
    let _turn = alone();
    let (mut reader, name) = listen();
    let before = held();
    let child = in_child(|| {
        let (mut writer, ring) = connect(name);
        (0..100).for_each(|index| send(&mut writer, ring, &[index]));
        raise(Signal::SIGKILL).unwrap();
    });
    waitpid(child, None).unwrap();
    assert_eq!(drain(&mut reader), (0..100).map(|index| vec![index]).collect::<Vec<_>>());
    assert_eq!(held(), before);
    assert!(!is_rung(&reader, 0));
}

#[test]
fn a_forked_child_neither_disturbs_its_parent_s_rings_nor_keeps_them_alive() {
    let _turn = alone();
    let (mut reader, name) = listen();
    let (writer, ring) = connect(name);
    let mut writer = Some(writer);
    send(writer.as_mut().unwrap(), ring, b"before");
    assert_succeeds(in_child(|| {
        assert_eq!(held().1, 0);
        assert!(drain(&mut reader).is_empty() && !put(writer.as_mut().unwrap(), ring, b"child"));
        writer = None;
    }));
    send(writer.as_mut().unwrap(), ring, b"after");
    assert_eq!(drain(&mut reader), [&b"before"[..], b"after"]);

    let lingering = in_child(|| raise(Signal::SIGSTOP).unwrap());
    waitpid(lingering, Some(WaitPidFlag::WUNTRACED)).unwrap();
    drop(writer);
    drain(&mut reader);
    let (rung, mapped) = (is_rung(&reader, 0), held().1);
    drop(reader);
    let found = listen().0.connect(name).unwrap();
    kill(lingering, Signal::SIGCONT).unwrap();
    assert_succeeds(lingering);
    assert_eq!((rung, mapped, found), (false, 0, None));
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused_by_both_sides() {
    let _turn = alone();
    assert!(geteuid().is_root(), "only root can become another user");
    let (mut reader, name) = listen();
    assert_succeeds(in_child(|| {
        setuid(Uid::from_raw(4242)).unwrap();
        let error = listen().0.connect(name).unwrap_err();
        assert!(error.to_string().contains("user 0 and this process as user 4242"), "{error}");
    }));
    drain(&mut reader);
    assert_eq!(reader.counters().refused, 1);
}

#[test]
fn more_rings_than_a_user_may_have_on_their_way_all_arrive() {
    let _turn = alone();
    assert_succeeds(in_child(|| {
        // Root is exempt from the limit.
        let _ = setuid(Uid::from_raw(4243));
        let (mut reader, name) = listen();
        let (mut writer, ring) = connect(name);
        let parked = listen();
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
        for _ in 0..70 {
            let ring = writer.connect(parked.1).unwrap().unwrap();
            writer.disconnect(ring);
        }
        let late = writer.connect(name).unwrap().unwrap();
        send(&mut writer, ring, b"first");
        send(&mut writer, late, b"late");
        assert_eq!(drain(&mut reader), [b"first"]);
        drop(parked);
        writer.flush();
        assert_eq!(drain(&mut reader), [b"late"]);
    }));
}
