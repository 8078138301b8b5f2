//! f16 kernels with x86's conversion instructions, which the compiler does not find in the portable loops.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::float::half;
use super::{Counts, Kernel, mean};
use crate::element::ReduceOp;

/// Gives the same bits as the portable kernel.
pub(super) fn kernel(op: ReduceOp) -> Option<Kernel> {
    let kernel = match op {
        // SAFETY: the kernel is handed out only if the CPU has the features that `add` is compiled for.
        ReduceOp::Sum | ReduceOp::PremultipliedSum(_) => Kernel::Plain(|own, arrived| unsafe { add(own, arrived) }),
        // SAFETY: likewise for `average`.
        ReduceOp::Average => Kernel::Weighted(|own, arrived, counts| unsafe { average(own, arrived, counts) }),
        _ => return None,
    };
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(kernel)
}

#[target_feature(enable = "avx2,f16c")]
fn add(destination: &mut [u8], arrived: &[u8]) {
    combine(destination, arrived, |a, b| _mm256_add_ps(a, b), |a, b| a + b);
}

#[target_feature(enable = "avx2,f16c")]
fn average(destination: &mut [u8], arrived: &[u8], counts: Counts) {
    let of_one = |a, b| mean::of_f32(a, b, counts, half::round);
    let of_eight = |a, b| {
        let [mut a, b]: [[f32; 8]; 2] = bytemuck::cast([a, b]);
        a.iter_mut().zip(b).for_each(|(a, b)| *a = of_one(*a, b));
        bytemuck::cast(a)
    };
    combine(destination, arrived, of_eight, of_one);
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn combine(
    destination: &mut [u8],
    arrived: &[u8],
    of_eight: impl Fn(__m256, __m256) -> __m256,
    of_one: impl Fn(f32, f32) -> f32,
) {
    let (vectors, tail) = destination.as_chunks_mut::<16>();
    let (arrived, arrived_tail) = arrived.as_chunks::<16>();
    for (own, other) in vectors.iter_mut().zip(arrived) {
        let result = of_eight(_mm256_cvtph_ps(bytemuck::cast(*own)), _mm256_cvtph_ps(bytemuck::cast(*other)));
        let result = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(result);
        let is_nan =
            _mm_cmpgt_epi16(_mm_and_si128(result, _mm_set1_epi16(i16::MAX)), _mm_set1_epi16(half::INFINITY as i16));
        *own = bytemuck::cast(_mm_blendv_epi8(result, _mm_set1_epi16(half::QUIET_NAN as i16), is_nan));
    }
    for (own, other) in tail.as_chunks_mut().0.iter_mut().zip(arrived_tail.as_chunks().0) {
        *own = half::store(of_one(half::load(*own), half::load(*other)));
    }
}
