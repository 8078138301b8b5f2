//! What each collective computes.

use braid::Rank;
use braid_collective::Algorithm::*;
use braid_collective::DataType::{F32, U8};
use braid_collective::{Algorithm, Communicator, ReduceOp};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::{among, block, exclusive, in_groups, on_ranks, shared};

const LENS: [usize; 4] = [0, 1, 777, 300_001];

/// Runs `body` with a rank, the world and a length, under each algorithm.
fn everywhere(algorithms: &[Algorithm], body: impl Fn(&mut Communicator, usize, usize, usize) + Sync) {
    for world in 1..=5 {
        on_ranks(world, |rank, communicator| {
            for (algorithm, len) in algorithms.iter().flat_map(|&algorithm| LENS.map(|len| (algorithm, len))) {
                communicator.set_algorithm(Some(algorithm));
                body(communicator, rank, world, len);
                assert_eq!(communicator.last_algorithm(), Some(algorithm));
            }
        });
    }
}

fn bytes(from: usize, to: usize, len: usize) -> Vec<u8> {
    block(from, to, len).collect()
}

fn sum(world: usize, to: usize, len: usize) -> Vec<u8> {
    let add = |sum: Vec<u8>, from| sum.into_iter().zip(block(from, to, len)).map(|(a, b)| a.wrapping_add(b)).collect();
    (0..world).fold(vec![0; len], add)
}

fn uneven(len: usize, rank: usize) -> usize {
    len * ((rank + 1) % 3)
}

#[test]
fn all_reduce_is_exact_by_every_algorithm() {
    everywhere(&[Ring, RecursiveDoubling, HalvingDoubling, Tree, Hierarchical], |communicator, rank, world, len| {
        let mut buffer = bytes(rank, 0, len);
        communicator.all_reduce_in_place(&mut buffer, U8, ReduceOp::Sum).unwrap();
        assert!(buffer == sum(world, 0, len));
    });
}

#[test]
fn reduce_changes_only_the_root_and_broadcast_only_the_others() {
    everywhere(&[Ring, Tree], |communicator, rank, world, len| {
        let (mut buffer, root) = (bytes(rank, 0, len), world / 2);
        communicator.reduce(&mut buffer, U8, ReduceOp::Sum, Rank(root)).unwrap();
        assert!(buffer == if rank == root { sum(world, 0, len) } else { bytes(rank, 0, len) });
        communicator.broadcast(&mut buffer, U8, Rank(root)).unwrap();
        assert!(buffer == sum(world, 0, len));
    });
}

#[test]
fn all_gather_takes_uneven_blocks() {
    everywhere(&[Ring, RecursiveDoubling], |communicator, rank, world, len| {
        let mut blocks: Vec<_> = (0..world).map(|from| bytes(rank, 0, uneven(len, from))).collect();
        communicator.all_gather_blocks(&mut exclusive(&mut blocks), U8).unwrap();
        assert!((0..world).all(|from| blocks[from] == bytes(from, 0, uneven(len, from))));
    });
}

#[test]
fn reduce_scatter_takes_uneven_blocks_in_place_or_not() {
    everywhere(&[Ring, HalvingDoubling], |communicator, rank, world, len| {
        let mut inputs: Vec<_> = (0..world).map(|to| bytes(rank, to, uneven(len, to))).collect();
        let mut output = if rank % 2 == 1 { std::mem::take(&mut inputs[rank]) } else { vec![9; uneven(len, rank)] };
        communicator.reduce_scatter(&shared(&inputs), &mut output, U8, ReduceOp::Sum).unwrap();
        assert!(output == sum(world, rank, uneven(len, rank)));
    });
}

#[test]
fn all_to_all_takes_a_length_for_each_pair() {
    everywhere(&[Direct], |communicator, rank, world, len| {
        let message = |from, to| bytes(from, to, uneven(len, from + 2 * to));
        let inputs: Vec<_> = (0..world).map(|to| message(rank, to)).collect();
        let mut outputs: Vec<_> = (0..world).map(|from| vec![9; message(from, rank).len()]).collect();
        communicator.all_to_all_blocks(&shared(&inputs), &mut exclusive(&mut outputs), U8).unwrap();
        assert!((0..world).all(|from| outputs[from] == message(from, rank)));
    });
}

#[test]
fn scatter_undoes_gather() {
    everywhere(&[Direct], |communicator, rank, world, len| {
        let (root, mut back) = (world - 1, vec![9; len]);
        let mut blocks = vec![back.clone(); if rank == root { world } else { 0 }];
        communicator.gather(&bytes(rank, 0, len), &mut exclusive(&mut blocks), U8, Rank(root)).unwrap();
        assert!(blocks.iter().enumerate().all(|(from, block)| *block == bytes(from, 0, len)));
        communicator.scatter(&shared(&blocks), &mut back, U8, Rank(root)).unwrap();
        assert!(back == bytes(rank, 0, len));
    });
}

#[test]
fn all_to_all_among_more_ranks_than_are_watched_at_once_completes() {
    on_ranks(20, |rank, communicator| {
        let (inputs, mut outputs): (Vec<_>, Vec<_>) =
            (0..20).map(|to| (bytes(rank, to, 33_000), vec![9; 33_000])).unzip();
        communicator.all_to_all_blocks(&shared(&inputs), &mut exclusive(&mut outputs), U8).unwrap();
        assert!((0..20).all(|from| outputs[from] == bytes(from, rank, 33_000)));
    });
}

#[test]
fn each_rank_has_its_own_factor_and_an_average_counts_each_once() {
    on_ranks(3, |rank, communicator| {
        for (op, expected) in [(ReduceOp::premultiplied_sum(rank as f64), 24.0), (ReduceOp::Average, 6.0)] {
            let own = [3.0 * (rank + 1) as f32; 5];
            let (mut all, mut rooted, mut apart, mut in_place) = (own, own, [0f32; 5], own);
            communicator.all_reduce_in_place(cast_slice_mut(&mut all), F32, op).unwrap();
            communicator.reduce(cast_slice_mut(&mut rooted), F32, op, Rank(1)).unwrap();
            let mut inputs: [&[u8]; 3] = [cast_slice(&own); 3];
            communicator.reduce_scatter(&inputs, cast_slice_mut(&mut apart), F32, op).unwrap();
            inputs[rank] = &[];
            communicator.reduce_scatter(&inputs, cast_slice_mut(&mut in_place), F32, op).unwrap();
            assert_eq!([all, apart, in_place], [[expected; 5]; 3]);
            assert_eq!(rooted, if rank == 1 { [expected; 5] } else { own });
        }
    });
}

fn sent_by(communicator: &mut Communicator, call: impl FnOnce(&mut Communicator)) -> u64 {
    let sent = |it: &Communicator| {
        let stats = it.group().endpoint().stats();
        stats.bytes_sent - stats.bytes_retransmitted
    };
    let before = sent(communicator);
    call(communicator);
    sent(communicator).saturating_sub(before)
}

#[test]
fn the_network_is_measured_once_for_all_subgroups_and_never_in_deterministic_mode() {
    in_groups(4, |rank, group| {
        let probes = |communicator: &mut Communicator| sent_by(communicator, |it| it.measure().unwrap()) >= 256 << 10;
        let mut all = among(&group, 0..4, 1);
        all.set_deterministic(true);
        assert!(!probes(&mut all));
        all.set_deterministic(false);
        assert!(probes(&mut all) && !probes(&mut all));
        if rank > 0 {
            let mut some = among(&group, [3, 2, 1], 2);
            assert!(!probes(&mut some));
            assert_eq!(some.ring_order(), [2, 1, 0].map(Rank));
            some.set_deterministic(true);
            assert_eq!(some.ring_order(), [0, 1, 2].map(Rank));
        }
    });
}

#[test]
fn overlapping_groups_run_at_once_from_several_threads() {
    in_groups(4, |rank, group| {
        std::thread::scope(|scope| {
            for (channel, ranks) in (1..).zip([vec![0, 1, 2, 3], vec![3, 1, 0], vec![2, 1]]) {
                let Some(place) = ranks.iter().position(|&member| member == rank) else { continue };
                let mut communicator = among(&group, ranks.clone(), channel);
                scope.spawn(move || {
                    for len in LENS.repeat(5) {
                        let mut buffer = bytes(place, channel as usize, len);
                        communicator.all_reduce_in_place(&mut buffer, U8, ReduceOp::Sum).unwrap();
                        assert!(buffer == sum(ranks.len(), channel as usize, len));
                    }
                });
            }
        });
    });
}
