//! Sums and averages of 16-bit floats that are rounded once.

use braid_collective::{Algorithm, DataType, ReduceOp};
use half::{bf16, f16};

use crate::on_ranks;

const WORLD: usize = 8;

/// Each is exact in both formats, and so is their sum in an `f32`. Partial sums in 16 bits are not.
fn value(rank: usize, at: usize) -> f32 {
    let mut random = fastrand::Rng::with_seed((at * WORLD + rank) as u64);
    random.i32(-255..=255) as f32 / (1 << random.u32(..8)) as f32
}

#[test]
fn the_direct_schedule_and_tiny_all_reduces_round_once() {
    let round = |data_type, x| {
        if data_type == DataType::F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() }
    };
    on_ranks(WORLD, |rank, communicator| {
        for data_type in [DataType::F16, DataType::BF16] {
            let round = |x| round(data_type, x);
            let own = |count| (0..count).map(|at| round(value(rank, at))).collect::<Vec<_>>();
            let exact = |at, by: f32| round((0..WORLD).map(|rank| value(rank, at)).sum::<f32>() / by);
            for (op, by) in [(ReduceOp::Sum, 1.0), (ReduceOp::Average, WORLD as f32)] {
                for (algorithm, count) in
                    [(None, 2000), (Some(Algorithm::Direct), 50_001), (Some(Algorithm::Ring), 50_001)]
                {
                    let mut sums = own(count);
                    communicator.set_algorithm(algorithm);
                    communicator.all_reduce_in_place(bytemuck::cast_slice_mut(&mut sums), data_type, op).unwrap();
                    let is_exact = sums.iter().enumerate().all(|(at, &sum)| sum == exact(at, by));
                    assert_eq!(is_exact, algorithm != Some(Algorithm::Ring), "{data_type} {op} by {algorithm:?}");
                }
                let (inputs, mut sums) = (own(WORLD * 3000), [0u16; 3000]);
                let blocks: Vec<_> = inputs.chunks(3000).map(bytemuck::cast_slice).collect();
                communicator.set_algorithm(Some(Algorithm::Direct));
                communicator.reduce_scatter(&blocks, bytemuck::cast_slice_mut(&mut sums), data_type, op).unwrap();
                assert!(sums.iter().enumerate().all(|(at, &sum)| sum == exact(rank * 3000 + at, by)));
            }
        }
    });
}
