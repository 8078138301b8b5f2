//! Collectives that are started, and run together.

use std::sync::Barrier;
use std::sync::mpsc::channel;
use std::time::Duration;

use braid::{Rank, Region};
use braid_collective::{Collective, DataType, Operation, ReduceOp, Work};

use crate::on_ranks;

fn sum_of(value: usize, count: usize) -> Operation {
    let words: Vec<_> = (0..count).map(|at| (value + at % 251) as u32).collect();
    Operation::all_reduce(Region::copy_of(bytemuck::cast_slice(&words)).unwrap(), DataType::U32, ReduceOp::Sum)
}

fn assert_sum(work: Work, value: usize, world: usize) {
    let done = work.wait().unwrap();
    let words: &[u32] = bytemuck::cast_slice(&done.outputs[0]);
    assert!(words.iter().enumerate().all(|(at, &word)| word as usize == world * (value + at % 251)));
}

#[test]
fn hundreds_in_flight_are_exact_in_whatever_order_each_rank_waits() {
    for world in [1, 2, 5] {
        on_ranks(world, |rank, communicator| {
            let (mut sizes, mut pace) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(rank as u64));
            let mut works = Vec::new();
            for value in 0..300 {
                let count =
                    [1, 1, 300, 5000, 40_000, 1, 0, if value % 7 == 0 { 1_500_000 } else { 9 }][sizes.usize(..8)];
                works.push((communicator.start(sum_of(value, count)), value));
                if sizes.usize(..40) == 0 {
                    let mut word = [rank as u8];
                    communicator.broadcast(&mut word, DataType::U8, Rank(world - 1)).unwrap();
                    assert_eq!(word, [world as u8 - 1]);
                }
                if pace.usize(..8) == 0 {
                    let (work, value) = works.swap_remove(pace.usize(..works.len()));
                    assert_sum(work, value, world);
                }
            }
            communicator.barrier().unwrap();
            assert!(works.iter().all(|(work, _)| work.is_done()));
            works.into_iter().for_each(|(work, value)| assert_sum(work, value, world));
        });
    }
}

#[test]
fn a_small_one_ends_while_an_earlier_large_one_cannot() {
    on_ranks(3, |rank, communicator| {
        let (collective, mut large) = (Collective::AllReduce(ReduceOp::Sum), vec![1; 8 << 20]);
        let (mut reserved, progress) = communicator.reserve(collective, large.len());
        let small = communicator.start(sum_of(7, 16));
        // Only the last rank holds the large one back.
        assert!(rank < 2 || small.wait_for(Duration::MAX));
        assert!(!progress.is_done());
        reserved.all_reduce_in_place(&mut large, DataType::U8, ReduceOp::Sum).unwrap();
        drop(reserved);
        assert!(progress.is_done() && large.iter().all(|&byte| byte == 3));
        assert_sum(small, 7, 3);
    });
}

#[test]
fn one_goes_on_with_no_further_call_and_past_its_handle() {
    on_ranks(3, |_, communicator| {
        let (ended, news) = channel();
        communicator.start(sum_of(1, 1 << 20)).on_done(move || ended.send(()).unwrap());
        news.recv_timeout(Duration::from_secs(60)).unwrap();
    });
}

#[test]
fn a_mismatch_fails_every_one_in_flight_and_gives_the_buffers_back() {
    on_ranks(3, |rank, communicator| {
        let works = [1 + usize::from(rank == 1), 1 << 20].map(|count| communicator.start(sum_of(1, count)));
        for work in works {
            let failure = work.wait().unwrap_err();
            assert!(failure.to_string().contains("of 8 bytes") && failure.buffers.is_some(), "{failure}");
        }
    });
}

#[test]
fn a_reserved_one_that_is_never_run_fails_the_others() {
    let waited = Barrier::new(2);
    on_ranks(2, |rank, communicator| {
        let work = (rank == 0).then(|| communicator.start(sum_of(1, 1)));
        assert!(work.as_ref().is_none_or(|work| !work.wait_for(Duration::from_millis(60))));
        waited.wait();
        match work {
            Some(work) => {
                assert!(work.wait().unwrap_err().to_string().contains("rank 1 failed: a collective was given up"))
            }
            None => drop(communicator.reserve(Collective::Barrier, 0)),
        }
    });
}
