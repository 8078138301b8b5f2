//! Collectives on device memory, against the same on the host.

use std::thread;

use braid::Rank;
use braid_collective::{Algorithm, Collective, Communicator, DataType, ReduceOp};
use braid_gpu::{DeviceRegion, Gpu, collective};

use crate::loopback::{groups, noise};
use crate::on_gpu::{gpu, holding};

pub const CHUNK: usize = 8 << 20;
const TYPE: DataType = DataType::U8;
const XOR: ReduceOp = ReduceOp::BitXor;

/// Runs `rank` on a thread for each of the ranks.
pub fn on_ranks<T: Send>(world: usize, rank: impl Fn(usize, &mut Communicator) -> T + Sync) -> Vec<T> {
    let groups = groups(world);
    let run = |group: &braid::Group| {
        let mut communicator = Communicator::on_channel(group.clone(), 0).unwrap();
        communicator.set_deterministic(true);
        (rank(group.rank().0, &mut communicator), communicator)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = groups.iter().map(|group| scope.spawn(|| run(group))).collect();
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        ended.into_iter().map(|(outcome, _)| outcome).collect()
    })
}

/// What rank `from` has for rank `to`.
fn block(from: usize, to: usize, len: usize) -> Vec<u8> {
    noise((from * 8 + to) as u64, len)
}

fn reduced(world: usize, to: usize, len: usize) -> Vec<u8> {
    let xor = |sum: Vec<u8>, next: Vec<u8>| sum.iter().zip(next).map(|(a, b)| a ^ b).collect();
    (0..world).map(|from| block(from, to, len)).reduce(xor).unwrap()
}

fn contents(region: &DeviceRegion) -> Vec<u8> {
    region.read().unwrap().to_vec()
}

/// Any bits at all in the first half, for the NaNs, infinities and subnormals. Values near 1 in the second, for the roundings.
fn floats(seed: u64, data_type: DataType, len: usize) -> Vec<u8> {
    let (mut bytes, size) = (noise(seed, len), data_type.size());
    bytes.chunks_mut(size).skip(len / size / 2).for_each(|it| it[size - 1] = it[size - 1] & 0x80 | 0x3f);
    bytes
}

/// Runs a reduction on the device, `skew` bytes off its best alignment, and then on the host.
fn assert_same_bits(gpu: &Gpu, on: &mut Communicator, what: Collective, data_type: DataType, len: usize, skew: usize) {
    let (rank, world) = (on.group().rank().0, on.group().world());
    let count = if let Collective::ReduceScatter(_) = what { world } else { 0 };
    let blocks: Vec<_> = (0..=count).map(|at| floats((8 * rank + at) as u64, data_type, len)).collect();
    let placed = |bytes: &Vec<u8>| holding(gpu, &[&vec![0; skew], &bytes[..]].concat()).slice(skew..skew + len);
    let regions: Vec<_> = blocks.iter().map(placed).collect();
    match what {
        Collective::AllReduce(op) => collective::all_reduce(on, &regions[0], data_type, op),
        Collective::Reduce(op, root) => collective::reduce(on, &regions[0], data_type, op, root),
        Collective::ReduceScatter(op) => collective::reduce_scatter(on, &regions[1..], &regions[0], data_type, op),
        _ => unreachable!("it is a reduction"),
    }
    .unwrap();
    let (mut expected, inputs) = (blocks[0].clone(), blocks[1..].iter().map(Vec::as_slice).collect::<Vec<_>>());
    on.perform(what, data_type, &inputs, &mut [&mut expected]).unwrap();
    assert!(contents(&regions[0]) == expected, "{what:?} of {data_type} by {:?}", on.last_algorithm());
    assert!(regions[1..].iter().map(contents).eq(inputs), "{what:?} changed an input");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_float_and_operation_gives_the_hosts_bits() {
    let (gpu, _application, _turn) = gpu();
    on_ranks(3, |rank, on| {
        for data_type in [DataType::F16, DataType::BF16, DataType::F32, DataType::F64] {
            for op in [ReduceOp::Sum, ReduceOp::Average, ReduceOp::premultiplied_sum(0.3 + rank as f64)] {
                for algorithm in [Algorithm::Ring, Algorithm::Direct] {
                    let (len, skew) = (70_000 + data_type.size(), rank * data_type.size());
                    on.set_algorithm(Some(algorithm));
                    for what in
                        [Collective::AllReduce(op), Collective::ReduceScatter(op), Collective::Reduce(op, Rank(1))]
                    {
                        assert_same_bits(&gpu, on, what, data_type, len, skew);
                    }
                }
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_algorithm_gives_the_hosts_bits() {
    let (gpu, _application, _turn) = gpu();
    for world in [1, 2, 4, 5] {
        on_ranks(world, |_, on| {
            for &algorithm in Algorithm::FOR_ALL_REDUCE {
                on.set_algorithm(Some(algorithm));
                let op = ReduceOp::Average;
                assert_same_bits(&gpu, on, Collective::AllReduce(op), DataType::F32, 2_500_004, 0);
                assert_same_bits(&gpu, on, Collective::ReduceScatter(op), DataType::F32, 300_004, 0);
                assert_same_bits(&gpu, on, Collective::Reduce(op, Rank(world / 2)), DataType::F32, 300_004, 0);
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_buffers_are_reduced_and_broadcast_across_the_edges_of_chunks() {
    let (gpu, _application, _turn) = gpu();
    on_ranks(2, |rank, on| {
        for len in [0, 5, CHUNK, 4 * CHUNK + 3] {
            let (own, all) = (block(rank, 0, len), reduced(2, 0, len));
            let buffer = holding(&gpu, &own);
            collective::reduce(on, &buffer, TYPE, XOR, Rank(1)).unwrap();
            assert!(contents(&buffer) == *if rank == 1 { &all } else { &own });
            collective::broadcast(on, &buffer, TYPE, Rank(1)).unwrap();
            assert!(contents(&buffer) == all);
        }
        // Between two ranks no order shows in a sum, however it is cut.
        assert_same_bits(&gpu, on, Collective::AllReduce(ReduceOp::Sum), DataType::F32, 2 * CHUNK + 8, 0);
        assert_same_bits(
            &gpu,
            on,
            Collective::ReduceScatter(ReduceOp::premultiplied_sum(0.5)),
            DataType::F32,
            CHUNK,
            0,
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_uneven_blocks_go_where_each_collective_says() {
    let (gpu, _application, _turn) = gpu();
    let len_of = |rank: usize| [CHUNK / 2 + 1, 0, 70_001][rank];
    let filled = |expected: Vec<Vec<u8>>, run: &mut dyn FnMut(&[DeviceRegion]) -> braid_gpu::Result<()>| {
        let outputs: Vec<_> = expected.iter().map(|bytes| gpu.allocate(bytes.len()).unwrap()).collect();
        run(&outputs).unwrap();
        assert!(outputs.iter().map(contents).eq(expected));
    };
    on_ranks(3, |rank, on| {
        let (root, at_root) = (Rank(2), if rank == 2 { 3 } else { 0 });
        let own = holding(&gpu, &block(rank, 0, len_of(rank)));
        let for_each: Vec<_> = (0..3).map(|to| holding(&gpu, &block(rank, to, len_of(to)))).collect();
        filled((0..3).map(|from| block(from, 0, len_of(from))).collect(), &mut |to| {
            collective::all_gather(on, &own, to, TYPE)
        });
        filled(vec![reduced(3, rank, len_of(rank))], &mut |to| {
            collective::reduce_scatter(on, &for_each, &to[0], TYPE, XOR)
        });
        filled((0..3).map(|from| block(from, rank, len_of(rank))).collect(), &mut |to| {
            collective::all_to_all(on, &for_each, to, TYPE)
        });
        // These two take only equal blocks.
        let even: Vec<_> = (0..3).map(|to| holding(&gpu, &block(rank, to, 1001))).collect();
        filled((0..at_root).map(|from| block(from, 0, 1001)).collect(), &mut |to| {
            collective::gather(on, &even[0], to, TYPE, root)
        });
        filled(vec![block(root.0, rank, 1001)], &mut |to| {
            collective::scatter(on, &even[..at_root], &to[0], TYPE, root)
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_output_may_be_its_own_input_but_not_start_inside_one() {
    let (gpu, _application, _turn) = gpu();
    let (count, ones) = (CHUNK / 8, |times: usize, count| (times as f32).to_ne_bytes().repeat(count));
    on_ranks(2, |rank, on| {
        for is_implied in [false, true] {
            let mut inputs =
                holding(&gpu, &[ones(1 + rank, count), ones(10 + rank, count)].concat()).blocks(2).unwrap();
            let output = inputs[rank].clone();
            inputs[rank] = output.slice(0..if is_implied { 0 } else { output.len() });
            collective::reduce_scatter(on, &inputs, &output, DataType::F32, ReduceOp::Sum).unwrap();
            assert!(contents(&output) == ones([3, 21][rank], count));
        }
    });
    on_ranks(1, |_, on| {
        let both = gpu.allocate(CHUNK + 1).unwrap();
        let (inputs, output) = ([both.slice(0..CHUNK)], both.slice(1..CHUNK + 1));
        let error = collective::reduce_scatter(on, &inputs, &output, TYPE, XOR).unwrap_err();
        assert!(error.to_string().contains("memory of its own"), "{error}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_ranks_whose_lengths_differ_by_whole_chunks_both_fail() {
    let (gpu, _application, _turn) = gpu();
    for lengths in [[CHUNK, 2 * CHUNK], [8, CHUNK + 8], [8, 16]] {
        let buffers = lengths.map(|len| gpu.allocate(len).unwrap());
        for error in on_ranks(2, |rank, on| {
            collective::all_reduce(on, &buffers[rank], DataType::F32, ReduceOp::Sum).unwrap_err()
        }) {
            assert!(lengths.iter().all(|len| error.to_string().contains(&format!(" {len} "))), "{error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_abort_ends_the_wait_for_a_stream_that_never_finishes() {
    let (gpu, application, _turn) = gpu();
    let buffer = holding(&gpu, b"late");
    let (_spinning, buffer) = (application.spin(), application.hand_over(&buffer).unwrap());
    on_ranks(1, |_, on| {
        on.abort_handle().abort("enough");
        assert!(collective::all_reduce(on, &buffer, TYPE, XOR).unwrap_err().to_string().contains("enough"));
    });
}
