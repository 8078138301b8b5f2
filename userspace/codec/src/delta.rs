//! A difference: the elements' width, how many changed, a frame of the gaps between those, and the bits that flipped in them.
//!
//! A gap is the number of unchanged elements before a changed one, as bytes that add up to it and end with one under 255.

use crate::{Codec, Malformed, compress, decompress, take_u32, take_width, width_of};

/// Elements that are compared at once, for a mask of one word.
const RUN: usize = 64;
/// Past a change in one element of this many, the whole array is little longer and much quicker.
const SPARSEST_WHOLE: usize = 3;

/// A bit for each element that differs. It is written so that the compiler makes vector comparisons of it.
fn changed<const N: usize>(old: &[[u8; N]], new: &[[u8; N]]) -> u64 {
    let mut differs = [0u8; RUN];
    differs.iter_mut().zip(old.iter().zip(new)).for_each(|(flag, (old, new))| *flag = u8::from(old != new));
    // The product gathers the low bit of each byte in the top byte.
    let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    differs.as_chunks().0.iter().rev().fold(0, |mask, flags| mask << 8 | gather(flags))
}

/// False if too much has changed.
fn scan<const N: usize>(old: &[u8], new: &[u8], gaps: &mut Vec<u8>, flips: &mut Vec<u8>) -> bool {
    let (limit, mut next) = (old.len() / SPARSEST_WHOLE, 0);
    let (old, new) = (old.as_chunks::<N>().0, new.as_chunks::<N>().0);
    for (start, (old_run, new_run)) in (0..).step_by(RUN).zip(old.chunks(RUN).zip(new.chunks(RUN))) {
        let mut mask = changed(old_run, new_run);
        while mask != 0 {
            let at = start + mask.trailing_zeros() as usize;
            gaps.extend(std::iter::repeat_n(u8::MAX, (at - next) / 255).chain([((at - next) % 255) as u8]));
            flips.extend(std::array::from_fn::<u8, N, _>(|byte| old[at][byte] ^ new[at][byte]));
            (next, mask) = (at + 1, mask & (mask - 1));
        }
        if flips.len() > limit {
            return false;
        }
    }
    true
}

impl Codec {
    /// What turns `old` into `new`, which are equally long. `None` if so much differs that the whole is better sent.
    pub fn encode_delta(&mut self, old: &[u8], new: &[u8], size: usize) -> Option<Vec<u8>> {
        assert_eq!(old.len(), new.len(), "a delta is between arrays of one length");
        let (width, mut flips) = (width_of(size, new.len()), std::mem::take(&mut self.flips));
        self.gaps.clear();
        flips.clear();
        let is_sparse =
            [scan::<1>, scan::<2>, scan::<4>, scan::<8>][width.ilog2() as usize](old, new, &mut self.gaps, &mut flips);
        let delta = is_sparse.then(|| {
            let mut out = [&[width as u8][..], &((flips.len() / width) as u32).to_le_bytes()].concat();
            compress(&mut self.compressor, &self.gaps, &mut out);
            self.encode(&flips, width, &mut out);
            out.shrink_to_fit();
            out
        });
        self.flips = flips;
        delta
    }

    /// After an error, a part of it may have been applied.
    pub fn apply_delta(&mut self, mut delta: &[u8], target: &mut [u8]) -> Result<(), Malformed> {
        let (width, count) = (take_width(&mut delta, target.len())?, take_u32(&mut delta)?);
        if count > target.len() / width {
            return Err(Malformed);
        }
        self.gaps.resize(count + target.len() / 255, 0);
        let (gaps, mut flips) =
            (decompress(&mut self.decompressor, &mut delta, &mut self.gaps)?, std::mem::take(&mut self.flips));
        flips.resize(count * width, 0);
        self.decode(delta, &mut flips)?;
        let (mut at, mut each) = (0, flips.chunks(width));
        for &gap in &self.gaps[..gaps] {
            at += usize::from(gap) * width;
            if gap < u8::MAX {
                let (element, flipped) = target.get_mut(at..at + width).zip(each.next()).ok_or(Malformed)?;
                element.iter_mut().zip(flipped).for_each(|(byte, flipped)| *byte ^= flipped);
                at += width;
            }
        }
        let is_spent = each.next().is_none();
        self.flips = flips;
        is_spent.then_some(()).ok_or(Malformed)
    }
}
