use std::thread;

use braid::Rank;
use braid_collective::{Communicator, DataType, ReduceOp};

use super::*;
use crate::device::Direction;
use crate::limits::CHUNK;
use crate::{DeviceRegion, collective};

const WORLD: usize = 3;
const TYPE: DataType = DataType::U8;
const XOR: ReduceOp = ReduceOp::BitXor;

/// Runs `rank` on a thread for each of the ranks, each with a device of its own.
fn on_ranks<T: Send>(
    world: usize,
    pool: usize,
    rank: impl Fn(usize, &TestGpu, &mut Communicator) -> T + Sync,
) -> Vec<T> {
    let groups = groups(world);
    let run = |group: &braid::Group| {
        let test = TestGpu::new(group.rank().0 as u64, pool, 2 * BOUNCE);
        let mut communicator = Communicator::on_channel(group.clone(), 0).unwrap();
        let outcome = rank(group.rank().0, &test, &mut communicator);
        test.assert_clean();
        (outcome, communicator)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = groups.iter().map(|group| scope.spawn(|| run(group))).collect();
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        ended.into_iter().map(|(outcome, _)| outcome).collect()
    })
}

/// What rank `from` has for rank `to`.
fn block(from: usize, to: usize, len: usize) -> Vec<u8> {
    noise((from * WORLD + to) as u64, len)
}

fn reduced(world: usize, to: usize, len: usize) -> Vec<u8> {
    let xor = |sum: Vec<u8>, next: Vec<u8>| sum.iter().zip(next).map(|(a, b)| a ^ b).collect();
    (0..world).map(|from| block(from, to, len)).reduce(xor).unwrap()
}

/// Outputs that may be given nothing but these bytes.
struct Outputs {
    regions: Vec<DeviceRegion>,
    expected: Vec<Vec<u8>>,
}

impl Outputs {
    fn new(test: &TestGpu, expected: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let expected: Vec<_> = expected.into_iter().collect();
        Self { regions: expected.iter().map(|bytes| test.expecting(bytes.len(), bytes)).collect(), expected }
    }

    #[track_caller]
    fn assert_filled(&self, test: &TestGpu) {
        assert!(self.regions.iter().map(|region| test.contents(region)).eq(self.expected.iter().cloned()));
    }
}

#[test]
fn an_average_of_the_largest_values_is_finite() {
    on_ranks(WORLD, 4 * CHUNK, |_, test, communicator| {
        for (data_type, largest) in [(DataType::F16, 0x7bff), (DataType::I16, i16::MAX)] {
            let own = largest.to_ne_bytes().repeat(1000);
            let buffer = test.holding(&own);
            collective::all_reduce(communicator, &buffer, data_type, ReduceOp::Average).unwrap();
            assert!(test.contents(&buffer) == own, "{data_type}");
        }
    });
}

#[test]
fn buffers_are_reduced_and_broadcast_across_the_edges_of_chunks_with_or_without_a_pool() {
    for (pool, lengths) in [(4 * CHUNK, &[0, 5, CHUNK, 2 * CHUNK + 3][..]), (0, &[5, CHUNK + 1])] {
        on_ranks(2, pool, |rank, test, communicator| {
            for &len in lengths {
                let (own, all) = (block(rank, 0, len), reduced(2, 0, len));
                let buffer = test.holding(&own);
                collective::reduce(communicator, &buffer, TYPE, XOR, Rank(1)).unwrap();
                assert!(test.contents(&buffer) == *if rank == 1 { &all } else { &own });
                collective::broadcast(communicator, &buffer, TYPE, Rank(1)).unwrap();
                assert!(test.contents(&buffer) == all);
                test.overwrite(&buffer, &own);
                collective::all_reduce(communicator, &buffer, TYPE, XOR).unwrap();
                assert!(test.contents(&buffer) == all);
            }
        });
    }
}

#[test]
fn uneven_blocks_go_where_each_collective_says() {
    let len_of = |rank: usize| [CHUNK / 2 + 1, 0, 70_001][rank];
    on_ranks(WORLD, 4 * CHUNK, |rank, test, communicator| {
        let (ranks, root) = (|| 0..WORLD, Rank(2));
        let own = test.holding(&block(rank, 0, len_of(rank)));
        let for_each: Vec<_> = ranks().map(|to| test.holding(&block(rank, to, len_of(to)))).collect();
        let at_root = if rank == root.0 { WORLD } else { 0 };

        let outputs = Outputs::new(test, ranks().map(|from| block(from, 0, len_of(from))));
        collective::all_gather(communicator, &own, &outputs.regions, TYPE).unwrap();
        outputs.assert_filled(test);

        let outputs = Outputs::new(test, [reduced(WORLD, rank, len_of(rank))]);
        collective::reduce_scatter(communicator, &for_each, &outputs.regions[0], TYPE, XOR).unwrap();
        outputs.assert_filled(test);

        let outputs = Outputs::new(test, ranks().map(|from| block(from, rank, len_of(rank))));
        collective::all_to_all(communicator, &for_each, &outputs.regions, TYPE).unwrap();
        outputs.assert_filled(test);

        // These two take only equal blocks.
        let even: Vec<_> = ranks().map(|to| test.holding(&block(rank, to, 1001))).collect();
        let outputs = Outputs::new(test, (0..at_root).map(|from| block(from, 0, 1001)));
        collective::gather(communicator, &even[0], &outputs.regions, TYPE, root).unwrap();
        outputs.assert_filled(test);

        let outputs = Outputs::new(test, [block(root.0, rank, 1001)]);
        collective::scatter(communicator, &even[..at_root], &outputs.regions[0], TYPE, root).unwrap();
        outputs.assert_filled(test);
    });
}

#[test]
fn an_output_may_be_its_own_input_but_not_start_inside_one() {
    let len = CHUNK / 2;
    on_ranks(2, 4 * CHUNK, |rank, test, communicator| {
        for is_implied in [false, true] {
            let mut inputs = test.holding(&[block(rank, 0, len), block(rank, 1, len)].concat()).blocks(2).unwrap();
            let output = inputs[rank].clone();
            inputs[rank] = output.slice(0..if is_implied { 0 } else { len });
            collective::reduce_scatter(communicator, &inputs, &output, TYPE, XOR).unwrap();
            assert!(test.contents(&output) == reduced(2, rank, len));
        }
    });
    on_ranks(1, 4 * CHUNK, |_, test, communicator| {
        let both = test.holding(&vec![0; CHUNK + 1]);
        let (inputs, output) = ([both.slice(0..CHUNK)], both.slice(1..CHUNK + 1));
        let error = collective::reduce_scatter(communicator, &inputs, &output, TYPE, XOR).unwrap_err();
        assert!(error.to_string().contains("memory of its own"), "{error}");
    });
}

#[test]
fn the_next_chunk_is_fetched_before_the_present_one_returns() {
    on_ranks(1, 4 * CHUNK, |_, test, communicator| {
        collective::all_reduce(communicator, &test.holding(&noise(0, 2 * CHUNK + 1)), TYPE, XOR).unwrap();
        let ways: Vec<_> = test.state().copies.iter().map(|&(way, _)| way == Direction::Up).collect();
        assert_eq!(ways, [false, false, true, false, true, true]);
    });
}

#[test]
fn ranks_whose_lengths_differ_by_whole_chunks_both_fail() {
    for lengths in [[CHUNK, 2 * CHUNK], [8, CHUNK + 8], [8, 16]] {
        for error in on_ranks(2, 4 * CHUNK, |rank, test, communicator| {
            collective::all_reduce(communicator, &test.holding(&vec![0; lengths[rank]]), TYPE, XOR).unwrap_err()
        }) {
            let error = error.to_string();
            assert!(lengths.iter().all(|len| error.contains(&format!(" {len} "))), "{error}");
        }
    }
}

#[test]
fn a_fault_of_one_device_fails_every_rank() {
    for error in on_ranks(2, 4 * CHUNK, |rank, test, communicator| {
        test.state().fails = (rank == 1).then_some(1);
        collective::all_reduce(communicator, &test.holding(&vec![0; 2 * CHUNK]), TYPE, XOR).unwrap_err()
    }) {
        assert!(error.to_string().contains("an injected fault"), "{error}");
    }
}

#[test]
fn an_abort_ends_the_wait_for_a_stream_that_never_finishes() {
    on_ranks(1, CHUNK, |_, test, communicator| {
        let buffer = test.after(test.holding(b"late"), 1);
        communicator.abort_handle().abort("enough");
        assert!(collective::all_reduce(communicator, &buffer, TYPE, XOR).unwrap_err().to_string().contains("enough"));
        assert_eq!(test.state().copies, []);
    });
}
