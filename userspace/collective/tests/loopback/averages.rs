//! The mean of finite values is finite, and close to the true one.

use braid::Rank;
use braid_collective::Algorithm::*;
use braid_collective::{Communicator, DataType, ReduceOp};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::on_ranks;

const WORLDS: [usize; 5] = [2, 3, 5, 6, 7];

/// The averages of `own` that this rank gets, by every collective and algorithm. Those of all-reduces come first.
fn averages<T: Pod>(communicator: &mut Communicator, data_type: DataType, own: &[T]) -> Vec<Vec<T>> {
    let (Rank(rank), world, op) = (communicator.group().rank(), communicator.group().world(), ReduceOp::Average);
    let mut results = Vec::new();
    communicator.set_deterministic(true);
    for algorithm in [Ring, RecursiveDoubling, HalvingDoubling, Tree, Hierarchical] {
        communicator.set_algorithm(Some(algorithm));
        // The longer one is too long to travel with the signature.
        let repeats = if algorithm == RecursiveDoubling { vec![1, 70_000 / size_of_val(own)] } else { vec![world * 8] };
        for mut buffer in repeats.into_iter().map(|times| own.repeat(times)) {
            communicator.all_reduce_in_place(cast_slice_mut(&mut buffer), data_type, op).unwrap();
            results.extend([buffer[..own.len()].to_vec(), buffer[buffer.len() - own.len()..].to_vec()]);
        }
    }
    for (algorithm, in_place) in [(Ring, false), (Ring, true), (HalvingDoubling, false), (HalvingDoubling, true)] {
        communicator.set_algorithm(Some(algorithm));
        let mut inputs = vec![cast_slice(own); world];
        let mut output = if in_place { own.to_vec() } else { vec![T::zeroed(); own.len()] };
        inputs[rank] = if in_place { &[] } else { inputs[rank] };
        communicator.reduce_scatter(&inputs, cast_slice_mut(&mut output), data_type, op).unwrap();
        results.push(output);
    }
    for algorithm in [Ring, Tree] {
        communicator.set_algorithm(Some(algorithm));
        let mut buffer = own.to_vec();
        communicator.reduce(cast_slice_mut(&mut buffer), data_type, op, Rank(1)).unwrap();
        assert!(rank == 1 || cast_slice::<T, u8>(&buffer) == cast_slice::<T, u8>(own));
        results.extend((rank == 1).then_some(buffer));
    }
    results
}

/// `limits` are the type's largest value, its least subnormal and its epsilon.
fn check_floats<T: Pod + Send + Into<f64>>(data_type: DataType, from: fn(f64) -> T, limits: [f64; 3]) {
    let [max, tiny, epsilon] = limits;
    for world in WORLDS {
        let equal = [max, -max, max * 0.61, 0.1, tiny, -3.0 * tiny, 0.0, f64::INFINITY];
        let own = |rank: usize| {
            let (sign, on_one) = ([1.0, -1.0][rank % 2], |value| if rank == 1 { value } else { 1.0 });
            let step = (rank + 1) as f64;
            let varied = [max / step, sign * max, 8.0 * step * tiny, step * step - 9.0];
            let special = [on_one(f64::NEG_INFINITY), on_one(f64::NAN), sign * f64::INFINITY, 1.0];
            [&equal[..], &varied, &special].concat().into_iter().map(from).collect::<Vec<_>>()
        };
        let by_rank = on_ranks(world, |rank, communicator| averages(communicator, data_type, &own(rank)));
        let all_reduced = |results: &[Vec<T>]| cast_slice::<T, u8>(&results[..12].concat()).to_vec();
        assert!(by_rank.iter().all(|results| all_reduced(results) == all_reduced(&by_rank[0])));
        for result in by_rank.concat() {
            let result: Vec<f64> = result.into_iter().map(T::into).collect();
            assert_eq!(result[..8], equal.map(|value| from(value).into()), "{data_type} on {world}");
            for (at, &mean) in result.iter().enumerate().skip(8).take(4) {
                let values = || (0..world).map(|rank| own(rank)[at].into());
                let largest = values().map(f64::abs).fold(0.0, f64::max);
                let due = values().map(|value| value / largest).sum::<f64>() / world as f64 * largest;
                let allowed = 2.0 * (largest * epsilon).max(tiny);
                assert!((mean - due).abs() <= allowed, "{data_type} on {world}: {mean:e} for {due:e}");
            }
            assert!(result[12] == f64::NEG_INFINITY && result[13].is_nan() && result[14].is_nan(), "{result:?}");
        }
    }
}

#[test]
fn an_average_of_floats_neither_overflows_nor_loses_small_values() {
    check_floats(DataType::F16, f16::from_f64, [f16::MAX, f16::from_bits(1), f16::EPSILON].map(f64::from));
    check_floats(DataType::BF16, bf16::from_f64, [bf16::MAX, bf16::from_bits(1), bf16::EPSILON].map(f64::from));
    for data_type in [DataType::F32, DataType::Complex64] {
        check_floats(data_type, |value| value as f32, [f32::MAX, f32::from_bits(1), f32::EPSILON].map(f64::from));
    }
    for data_type in [DataType::F64, DataType::Complex128] {
        check_floats(data_type, |value| value, [f64::MAX, f64::from_bits(1), f64::EPSILON]);
    }
}

#[test]
fn an_average_of_small_whole_numbers_among_four_is_exact() {
    on_ranks(4, |rank, communicator| {
        let own = [[1.0, 2.0, 4.0, -7.0][rank], [9.0, -1.0, 5.0, -12.0][rank]].map(bf16::from_f32);
        for result in averages(communicator, DataType::BF16, &own) {
            assert_eq!(result, [0.0, 0.25].map(bf16::from_f32));
        }
    });
}

#[test]
fn an_average_of_integers_is_exact_and_never_wraps() {
    on_ranks(3, |rank, communicator| {
        macro_rules! check {
            ($($data_type:ident $int:ident),*) => {$(
                let own = |rank: usize| [$int::MAX, $int::MIN, $int::MAX - rank as $int, $int::MIN + (rank / 2) as $int, 1];
                let due = [0, 1, 2, 3, 4].map(|at| ((0..3).map(|rank| i128::from(own(rank)[at])).sum::<i128>() / 3) as $int);
                averages(communicator, DataType::$data_type, &own(rank)).iter().for_each(|result| assert_eq!(*result, due));
            )*};
        }
        check!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64);
    });
}
