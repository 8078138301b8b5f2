//! Ranks that disagree, give up, leave or never come.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use braid::{Endpoint, Group, Rank};
use braid_collective::DataType::{F32, I32, U8};
use braid_collective::ReduceOp::{Max, Sum};
use braid_collective::{Algorithm, Communicator, DataType, Error};

use crate::{among, config, exclusive, in_groups, on_ranks, shared};

type Call = fn(&mut Communicator) -> Result<(), Error>;

fn assert_shows(error: &Error, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{parts:?} are not all in: {error}");
}

fn sum(communicator: &mut Communicator, len: usize) -> Result<(), Error> {
    communicator.all_reduce_in_place(&mut vec![0; len], F32, Sum)
}

fn gather_all(communicator: &mut Communicator, len: fn(usize) -> usize) -> Result<(), Error> {
    let mut blocks: Vec<_> = (0..communicator.group().world()).map(|rank| vec![0; len(rank)]).collect();
    communicator.all_gather_blocks(&mut exclusive(&mut blocks), U8)
}

fn all_to_all(communicator: &mut Communicator, expected_from_0: usize) -> Result<(), Error> {
    let inputs = vec![vec![0; 100_000]; communicator.group().world()];
    let mut outputs = inputs.clone();
    outputs[0].resize(expected_from_0, 0);
    communicator.all_to_all_blocks(&shared(&inputs), &mut exclusive(&mut outputs), U8)
}

fn by(communicator: &mut Communicator, algorithm: Algorithm) -> Result<(), Error> {
    communicator.set_algorithm(Some(algorithm));
    sum(communicator, 400_000)
}

#[test]
fn every_rank_sees_both_sides_of_any_disagreement() {
    let cases: [(Call, Call, [&str; 2]); 13] = [
        (|c| sum(c, 400), |c| sum(c, 404), ["400 bytes", "404 bytes"]),
        (|c| sum(c, 0), |c| sum(c, 1 << 20), [" 0 bytes", "1048576 bytes"]),
        (|c| sum(c, 1 << 20), |c| sum(c, 2 << 20), ["1048576 bytes", "2097152 bytes"]),
        (|c| sum(c, 8), |c| c.all_reduce_in_place(&mut [0; 8], I32, Sum), ["f32", "i32"]),
        (|c| sum(c, 8), |c| c.all_reduce_in_place(&mut [0; 8], F32, Max), ["(sum)", "(max)"]),
        (|c| sum(c, 1 << 20), |c| c.barrier(), ["all_reduce", "barrier"]),
        (|c| c.broadcast(&mut [0], U8, Rank(0)), |c| c.broadcast(&mut [0], U8, Rank(1)), ["root 0", "root 1"]),
        (
            |c| c.broadcast(&mut [0], U8, Rank(0)),
            |c| c.broadcast(&mut [0], DataType::opaque("fp8"), Rank(0)),
            ["u8", "fp8"],
        ),
        (
            |c| gather_all(c, |_| 2),
            |c| gather_all(c, |rank| [1, 3, 2][rank.min(2)]),
            ["2 bytes in rank 0's", "1 bytes in"],
        ),
        (|c| all_to_all(c, 100_000), |c| all_to_all(c, 7), ["rank 0 sent 100000 bytes", "7 were expected"]),
        (|c| all_to_all(c, 100_000), |c| all_to_all(c, 100_001), ["rank 0 sent 100000 bytes", "100001 were"]),
        (|c| by(c, Algorithm::Ring), |c| by(c, Algorithm::Tree), ["by ring", "by tree"]),
        (|c| c.in_parts(80, |c| sum(c, 8)), |c| c.in_parts(96, |c| sum(c, 8)), ["part of 80", "part of 96"]),
    ];
    for (world, odd_rank) in [(2, 1), (4, 2), (5, 4)] {
        in_groups(world, |rank, group| {
            let mut measured = among(&group, 0..world, 0);
            measured.measure().unwrap();
            // Once as the first call, and once when the ranks have nothing left to measure and start on the data.
            for (channel, (usual, odd, sides)) in (1..).zip(cases.iter().flat_map(|case| [case; 2])) {
                let mut communicator = among(&group, 0..world, channel);
                let prepared = if channel % 2 == 0 { communicator.measure() } else { Ok(()) };
                let error = prepared.and_then(|()| if rank == odd_rank { odd } else { usual }(&mut communicator));
                assert_shows(&error.expect_err(sides[1]), sides);
                assert_shows(&communicator.barrier().unwrap_err(), sides);
            }
            measured.barrier().unwrap();
        });
    }
}

#[test]
fn a_bad_argument_is_refused_and_fails_the_others_with_its_cause() {
    let cases: [(Call, &str); 5] = [
        (|c| c.broadcast(&mut [0], U8, Rank(2)), "ranks are 0 to 1"),
        (|c| c.all_gather_blocks(&mut [&mut [0]], U8), "1 blocks were given for 2 ranks"),
        (|c| c.reduce_scatter(&[&[0], &[0]], &mut [0; 2], U8, Sum), "has 1 bytes and the destination 2"),
        (|c| c.gather(&[0], &mut [&mut [0; 3], &mut [0]], U8, Rank(1)), "has 1 bytes and the destination 3"),
        (|c| c.all_reduce_in_place(&mut [0; 8], DataType::Complex64, Max), "complex64 has no max"),
    ];
    in_groups(2, |rank, group| {
        for (channel, (call, cause)) in (1..).zip(cases) {
            let mut communicator = among(&group, 0..2, channel);
            let outcome = if rank == 1 { call(&mut communicator) } else { communicator.barrier() };
            assert_shows(&outcome.unwrap_err(), &[cause]);
        }
    });
}

#[test]
fn threads_may_differ_unless_they_cross_and_callbacks_may_not() {
    on_ranks(5, |rank, communicator| {
        for odd in 0..=5 {
            communicator.set_origin(Some("hook"), if rank == odd { "helper" } else { "main" });
            communicator.barrier().unwrap();
        }
        communicator.set_busy_threads(|| vec!["main".into(), "helper".into()]);
        communicator.set_origin(None, if rank == 3 { "helper" } else { "main" });
        assert_shows(&communicator.barrier().unwrap_err(), &["ranks 0 and 3", "different threads"]);
    });
    on_ranks(2, |rank, communicator| {
        communicator.set_origin((rank == 1).then_some("hook"), "main");
        let sides = ["rank 0 called barrier outside any callback", "rank 1 called barrier from callback"];
        assert_shows(&communicator.barrier().unwrap_err(), &sides);
    });
}

#[test]
fn a_time_out_lists_every_rank_that_never_arrived_and_tells_the_latecomers() {
    // Job rank 6 is not a member. The absent ones cut rank 0 of the group off from all its partners.
    let (members, absent, over) = ([5, 4, 3, 2, 1, 0], [1, 3, 4], Barrier::new(6));
    in_groups(7, |rank, group| {
        if !members.contains(&rank) {
            return;
        }
        let mut communicator = among(&group, members, 1);
        communicator.set_name("dp");
        let early = (!absent.contains(&rank)).then(|| match rank {
            5 => communicator.monitored_barrier(Duration::from_millis(500)),
            _ => communicator.barrier(),
        });
        over.wait();
        let error = early.unwrap_or_else(|| communicator.barrier()).unwrap_err();
        assert_shows(&error, &["barrier (call 1 of group \"dp\") timed out", "ranks 1, 3, 4 never arrived"]);
        assert_eq!(matches!(&error, Error::TimedOut { missing, .. } if *missing == absent.map(Rank)), rank == 5);
    });
}

#[test]
fn a_rank_that_comes_during_the_roll_call_is_still_the_one_named() {
    on_ranks(2, |rank, communicator| {
        // The roll call has begun once rank 0 has sent more than its signature.
        while rank == 1 && communicator.group().endpoint().peers().iter().all(|peer| peer.bytes_received < 80) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let timeout = Duration::from_millis(if rank == 0 { 100 } else { 60_000 });
        let outcome = communicator.monitored_barrier(timeout).and_then(|()| communicator.barrier());
        assert_shows(&outcome.unwrap_err(), &["rank 1 never arrived"]);
    });
}

#[test]
fn a_rank_whose_endpoint_is_gone_is_named_on_every_other() {
    in_groups(8, |rank, group| {
        let mut communicator = among(&group, (0..8).rev(), 1);
        if rank == 5 {
            communicator.barrier().unwrap();
            return group.endpoint().abort("out of memory");
        }
        let error = communicator.barrier().and_then(|()| sum(&mut communicator, 1 << 20)).unwrap_err();
        assert_shows(&error, &["rank 5 (127.0.0.1:", "out of memory"]);
    });
}

#[test]
fn a_rank_that_never_answers_is_named_even_by_ranks_that_are_not_its_partners() {
    let mut config = config();
    config.peer_timeout = Duration::from_secs(3);
    let mut endpoints: Vec<_> = (0..8).map(|_| Arc::new(Endpoint::listen(&config).unwrap())).collect();
    let members: Vec<_> = endpoints.iter().zip(10..).map(|(it, job_rank)| (Rank(job_rank), it.address())).collect();
    endpoints.remove(5);
    let groups: Vec<_> = endpoints.into_iter().map(|endpoint| Group::over(endpoint, &members).unwrap()).collect();
    std::thread::scope(|scope| {
        for group in &groups {
            let failure = || sum(&mut among(group, 0..8, 1), 400).unwrap_err();
            scope.spawn(move || assert_shows(&failure(), &["rank 15 (127.0.0.1:", "did not answer"]));
        }
    });
}

#[test]
fn a_rank_that_drops_its_communicator_fails_those_that_go_on() {
    on_ranks(3, |rank, communicator| {
        communicator.barrier().unwrap();
        let mut second = among(communicator.group(), 0..3, 2);
        second.barrier().unwrap();
        communicator.barrier().unwrap();
        if rank != 0 {
            assert_shows(&second.barrier().unwrap_err(), &["rank 0 (127.0.0.1:"]);
        }
    });
}

#[test]
fn an_abort_or_an_interrupt_ends_a_wait_and_spares_other_groups() {
    in_groups(3, |rank, group| {
        let [mut bystander, mut aborted, mut interrupted] = [1, 2, 3].map(|channel| among(&group, 0..3, channel));
        if rank == 0 {
            let handle = aborted.abort_handle();
            aborted.set_interrupt(move || {
                std::thread::scope(|scope| scope.spawn(|| handle.abort("enough")).join().is_err())
            });
            assert!(matches!(sum(&mut aborted, 60_000), Err(Error::Aborted(_))));
            interrupted.set_interrupt(|| true);
            assert!(matches!(all_to_all(&mut interrupted, 100_000), Err(Error::Interrupted)));
        }
        bystander.barrier().unwrap();
        assert_shows(&aborted.barrier().unwrap_err(), &["enough"]);
        assert_shows(&interrupted.barrier().unwrap_err(), &["interrupted"]);
        assert!(aborted.abort_handle().failure().is_some() && bystander.abort_handle().failure().is_none());
        sum(&mut bystander, 400).unwrap();
    });
}
