//! Sums and averages of 16-bit floats that are rounded once, from every rank's values at hand.

use multiversion::multiversion;

/// Combines into the first slice the others' blocks, which lie end to end in the second.
pub(crate) type Fold = fn(&mut [u8], &[u8]);

/// Keeps a sum of up to 65,536 values finite. Every 16-bit float times this is exact in an `f32`, subnormal ones too.
const SCALE: f32 = 1.0 / 65536.0;
/// Elements whose sums stay in the first-level cache while each block is added.
const STRIP: usize = 1024;

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn fold<L: Fn([u8; 2]) -> f32, S: Fn(f32) -> [u8; 2]>(
    own: &mut [u8],
    others: &[u8],
    averages: bool,
    load: L,
    store: S,
) {
    let (own, others) = (own.as_chunks_mut::<2>().0, others.as_chunks::<2>().0);
    let (len, mut sums) = (own.len(), [0.0; STRIP]);
    let divisor = SCALE * if averages { 1 + others.len() / len.max(1) } else { 1 } as f32;
    for (index, own) in own.chunks_mut(STRIP).enumerate() {
        for (sum, own) in sums.iter_mut().zip(&*own) {
            *sum = load(*own) * SCALE;
        }
        for block in others.chunks(len) {
            for (sum, other) in sums.iter_mut().zip(&block[index * STRIP..]) {
                *sum += load(*other) * SCALE;
            }
        }
        for (own, sum) in own.iter_mut().zip(&sums) {
            *own = store(sum / divisor);
        }
    }
}
