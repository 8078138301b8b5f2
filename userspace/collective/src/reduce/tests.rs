use ::half::{bf16, f16};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::float::{brain, half};
use super::*;
use crate::element::DataType::*;
use crate::element::ReduceOp::*;

const TYPES: [DataType; 15] = [F16, BF16, F32, F64, I8, U8, I16, U16, I32, U32, I64, U64, Bool, Complex64, Complex128];
const OPS: [ReduceOp; 8] = [Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor];

/// What two ranks would get.
fn reduced<T: Pod>(data_type: DataType, op: ReduceOp, a: &[T], b: &[T]) -> Vec<T> {
    let (reduction, mut a, b) = (Reduction::of(data_type, op).unwrap(), a.to_vec(), cast_slice(b));
    let prepared = reduction.prepare_copy(b).unwrap();
    let own: &mut [u8] = cast_slice_mut(&mut a);
    let mut wide = reduction.prepare(own).unwrap();
    reduction.kernel.apply(wide.as_deref_mut().unwrap_or(own), prepared.as_deref().unwrap_or(b), [1, 1]);
    reduction.finish(wide, own, 2);
    a
}

#[test]
fn every_16_bit_float_is_read_as_the_half_crate_reads_it() {
    for bits in 0..=u16::MAX {
        let (half, brain) = (half::load(bits.to_ne_bytes()), brain::load(bits.to_ne_bytes()));
        for (own, theirs) in [(half, f16::from_bits(bits).to_f32()), (brain, bf16::from_bits(bits).to_f32())] {
            assert!(own.to_bits() == theirs.to_bits() || (own.is_nan() && theirs.is_nan()), "{bits:#x}");
        }
    }
}

#[test]
fn rounding_to_16_bits_is_the_half_crates_at_and_around_every_tie() {
    for bits in (0..=u32::MAX).step_by(1 << 12).flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]) {
        let value = f32::from_bits(bits);
        let expected =
            if value.is_nan() { (f16::NAN, bf16::NAN) } else { (f16::from_f32(value), bf16::from_f32(value)) };
        assert_eq!((half::store(value), brain::store(value)), (expected.0.to_ne_bytes(), expected.1.to_ne_bytes()));
    }
}

#[test]
fn this_cpus_f16_sum_and_average_have_the_bits_of_the_portable_ones() {
    let mut random = fastrand::Rng::with_seed(3);
    let a: Vec<_> = (0..=u16::MAX).cycle().take(1_000_003).collect();
    let b: Vec<_> = a.iter().map(|_| random.u16(..)).collect();
    let add = |(a, b): (&u16, &u16)| half::store(half::load(a.to_ne_bytes()) + half::load(b.to_ne_bytes()));
    assert!(reduced(F16, Sum, &a, &b).into_iter().map(u16::to_ne_bytes).eq(a.iter().zip(&b).map(add)));
    let mut means = a.clone();
    Reduction::of(F16, Average).unwrap().kernel.apply(cast_slice_mut(&mut means), cast_slice(&b), [3, 7]);
    let load = |bits: &u16| half::load(bits.to_ne_bytes());
    let average = |(a, b)| half::store(mean::of_f32(load(a), load(b), [3, 7], half::round));
    assert!(means.into_iter().map(u16::to_ne_bytes).eq(a.iter().zip(&b).map(average)));
}

#[test]
fn the_order_of_operands_their_alignment_and_the_cut_into_packets_never_show() {
    let mut random = fastrand::Rng::with_seed(7);
    // Few distinct bytes make zeros of both signs, infinities and NaNs common.
    let mut bytes =
        || (0..16 * 301).map(|_| random.choice([0, 0, 0x80, 0x7f, 0xff, 0xf0, 0x7c, 0x3f]).unwrap()).collect();
    let (a, b): (Vec<u8>, Vec<u8>) = (bytes(), bytes());
    for (data_type, op) in TYPES.into_iter().flat_map(|data_type| OPS.map(|op| (data_type, op))) {
        let Ok(Reduction { kernel, .. }) = Reduction::of(data_type, op) else { continue };
        let (mut whole, mut swapped) = (a.clone(), [&[0], &b[..]].concat());
        kernel.apply(&mut whole, &b, [3, 2]);
        swapped[1..].chunks_mut(128).zip(a.chunks(128)).for_each(|(own, arrived)| kernel.apply(own, arrived, [2, 3]));
        assert!(whole == swapped[1..] && whole != a, "{op} of {data_type}");
    }
}

#[test]
fn floats_follow_torch_and_a_nan_wins_min_and_max() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let (a, b) = ([1.5, -2.0, nan, 1.0, 0.0, infinity], [4.0, 0.5, 1.0, -nan, -0.0, -infinity]);
    for (op, expected) in [
        (Sum, [5.5, -1.5, nan, nan, 0.0, nan]),
        (Product, [6.0, -1.0, nan, nan, -0.0, -infinity]),
        (Min, [1.5, -2.0, nan, nan, -0.0, -infinity]),
        (Max, [4.0, 0.5, nan, nan, 0.0, infinity]),
        (Average, [2.75, -0.75, nan, nan, 0.0, nan]),
        (ReduceOp::premultiplied_sum(0.25), [1.375, -0.375, nan, nan, 0.0, nan]),
    ] {
        fn check<T: Pod + PartialEq>(of: DataType, op: ReduceOp, values: [[f32; 6]; 3], bits: fn(f32) -> T) {
            let [a, b, expected] = values.map(|values| values.map(bits).repeat(20));
            assert!(reduced(of, op, &a, &b) == expected, "{op} of {of}");
        }
        check(F32, op, [a, b, expected], f32::to_bits);
        check(F64, op, [a, b, expected], |value| f64::from(value).to_bits());
        check(F16, op, [a, b, expected], |value| f16::from_f32(value).to_bits());
        check(BF16, op, [a, b, expected], |value| bf16::from_f32(value).to_bits());
    }
}

#[test]
fn integers_wrap_except_in_averages_which_round_towards_zero() {
    macro_rules! check {
        ($($data_type:ident $int:ident),*) => {$(
            let (a, b) = ([$int::MAX, 6, -7i8 as $int], [2, 3, 0]);
            let by = |op: fn($int, $int) -> $int| [0, 1, 2].map(|at| op(a[at], b[at]));
            let expected = [
                by($int::wrapping_add), by($int::wrapping_mul), by(Ord::min), by(Ord::max),
                by(|a, b| ((i128::from(a) + i128::from(b)) / 2) as $int), by(|a, b| a & b), by(|a, b| a | b), by(|a, b| a ^ b),
            ];
            assert_eq!(OPS.map(|op| reduced($data_type, op, &a, &b)), expected);
        )*};
    }
    check!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64);
}

#[test]
fn booleans_stay_zero_or_one() {
    let by = |op| reduced::<u8>(Bool, op, &[0, 0, 1, 1, 2], &[0, 1, 0, 1, 1]);
    assert_eq!([Sum, Max, BitOr].map(by), [[0, 1, 1, 1, 1]; 3]);
    assert_eq!([Product, Min, BitAnd].map(by), [[0, 0, 0, 1, 1]; 3]);
    assert_eq!(by(BitXor), [0, 1, 1, 0, 0]);
}

#[test]
fn complex_numbers_multiply_as_complex_numbers() {
    assert_eq!(reduced(Complex64, Product, &[1f32, 2.0], &[3.0, 4.0]), [-5.0, 10.0]);
    assert_eq!(reduced(Complex128, Product, &[1f64, 2.0], &[3.0, 4.0]), [-5.0, 10.0]);
    assert_eq!(reduced(Complex128, Average, &[1f64, 2.0], &[3.0, 4.0]), [2.0, 3.0]);
}

#[test]
fn an_operation_that_a_type_lacks_is_refused_by_name() {
    let fp8 = DataType::opaque("fp8");
    for (of, op) in
        [(F32, BitAnd), (Complex64, Min), (Bool, Average), (I32, ReduceOp::premultiplied_sum(2.0)), (fp8, Sum)]
    {
        assert!(Reduction::of(of, op).err().unwrap().to_string().starts_with(&format!("{of} has no {op}")));
    }
}
