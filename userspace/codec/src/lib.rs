//! Lossless coding of arrays of numbers, whole or as the difference from an earlier array. Both rest on zstd.
//!
//! Weights and gradients have no repeats for zstd to find, but their exponents take few values. So elements are split into
//! *planes* of one byte each, with the exponent in a plane of its own. Decoding checks the form and not the content, which
//! the transport or a hash must vouch for.

mod delta;
mod planes;

use std::fmt;

use zstd::zstd_safe::{CCtx, CParameter, DCtx};

/// The bytes are not what [`Codec`] writes for an array of that length.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("compressed data is malformed; run the same release of braid on every host")
    }
}

impl std::error::Error for Malformed {}

/// Keeps its working memory, which is about as large as the longest array that it has seen. An array has under 4 GiB.
pub struct Codec {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
    scratch: Vec<u8>,
    gaps: Vec<u8>,
    flips: Vec<u8>,
}

impl Default for Codec {
    fn default() -> Self {
        let mut compressor = CCtx::create();
        // A tiny table of long matches: runs of zeros are found, and the rest goes straight to the Huffman coder.
        for parameter in [CParameter::CompressionLevel(1), CParameter::HashLog(6), CParameter::MinMatch(7)] {
            compressor.set_parameter(parameter).expect("zstd has these parameters");
        }
        Self { compressor, decompressor: DCtx::create(), scratch: Vec::new(), gaps: Vec::new(), flips: Vec::new() }
    }
}

/// The most that an array of `len` bytes takes, coded whole.
pub const fn bound(len: usize) -> usize {
    len + len / 128 + 1024
}

/// The width at which to code `len` bytes of elements of `size`.
fn width_of(size: usize, len: usize) -> usize {
    [8, 4, 2].into_iter().find(|&width| size.is_multiple_of(width) && len.is_multiple_of(width)).unwrap_or(1)
}

/// Appends a frame of zstd's, after its length.
fn compress(compressor: &mut CCtx, bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len() + 4;
    out.resize(start + zstd::zstd_safe::compress_bound(bytes.len()), 0);
    let len = compressor.compress2(&mut out[start..], bytes).expect("there is room for any frame");
    out[start - 4..start].copy_from_slice(&(len as u32).to_le_bytes());
    out.truncate(start + len);
}

/// Takes the next frame off `coded`, and returns how much of `out` it fills.
fn decompress(decompressor: &mut DCtx, coded: &mut &[u8], out: &mut [u8]) -> Result<usize, Malformed> {
    let len = take_u32(coded)?;
    decompressor.decompress(out, coded.split_off(..len).ok_or(Malformed)?).or(Err(Malformed))
}

fn take_u32(coded: &mut &[u8]) -> Result<usize, Malformed> {
    let (number, rest) = coded.split_first_chunk().ok_or(Malformed)?;
    *coded = rest;
    Ok(u32::from_le_bytes(*number) as usize)
}

fn take_width(coded: &mut &[u8], len: usize) -> Result<usize, Malformed> {
    let width = usize::from(*coded.split_off_first().ok_or(Malformed)?);
    (width > 0 && width_of(width, len) == width).then_some(width).ok_or(Malformed)
}

/// Feeds `bytes` to both decoders.
pub fn fuzz(bytes: &[u8]) {
    let (mut codec, mut out) = (Codec::default(), [0; 4096]);
    let _ = (codec.decode(bytes, &mut out), codec.apply_delta(bytes, &mut out));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Roughly normal, as bfloat16.
    fn weights(random: &mut fastrand::Rng, count: usize) -> Vec<u8> {
        let mut one = || ((0..6).map(|_| random.f32() - 0.5).sum::<f32>().to_bits() >> 16) as u16;
        (0..count).flat_map(|_| one().to_le_bytes()).collect()
    }

    #[test]
    fn any_bytes_of_any_width_come_back_whole_and_from_a_delta() {
        let (mut random, mut codec) = (fastrand::Rng::with_seed(1), Codec::default());
        for _ in 0..400 {
            let (size, len) =
                (random.choice([1, 2, 3, 4, 8, 16]).unwrap(), random.usize(..3000) * random.choice([1, 8]).unwrap());
            let old: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let (mut new, mut coded, mut back) = (old.clone(), Vec::new(), vec![0; len]);
            (0..len / random.choice([1, 50, 2000]).unwrap()).for_each(|_| new[random.usize(..len)] = random.u8(..));
            codec.encode(&new, size, &mut coded);
            assert!(codec.decode(&coded, &mut back).is_ok() && back == new && coded.len() <= bound(len));
            if let Some(delta) = codec.encode_delta(&old, &new, size) {
                back.copy_from_slice(&old);
                assert!(codec.apply_delta(&delta, &mut back).is_ok() && back == new);
            }
        }
    }

    #[test]
    fn weights_shrink_by_over_a_quarter_and_a_step_of_one_in_a_hundred_to_under_one_percent() {
        let (mut random, mut codec, mut coded) = (fastrand::Rng::with_seed(2), Codec::default(), Vec::new());
        let old = weights(&mut random, 200_000);
        let mut new = old.clone();
        new.chunks_mut(2).filter(|_| random.u8(..100) == 0).for_each(|it| it[0] = it[0].wrapping_add(1));
        codec.encode(&old, 2, &mut coded);
        assert!(coded.len() < old.len() * 7 / 10, "{}", coded.len());
        assert!(codec.encode_delta(&old, &new, 2).unwrap().len() < old.len() / 100);
        assert_eq!(codec.encode_delta(&old, &weights(&mut random, 200_000), 2), None);
    }

    #[test]
    fn mutated_input_is_refused_or_decoded_and_never_panics() {
        let (mut random, mut codec, mut whole) = (fastrand::Rng::with_seed(3), Codec::default(), Vec::new());
        let old = weights(&mut random, 2048);
        let new = [&old[..4000], &[7; 96]].concat();
        codec.encode(&new, 2, &mut whole);
        let (samples, mut refused) = ([whole, codec.encode_delta(&old, &new, 2).unwrap()], 0);
        for sample in samples.iter().cycle().take(10_000) {
            let (mut bytes, mut out) = (sample.clone(), [0; 4096]);
            (0..random.usize(1..4)).for_each(|_| bytes[random.usize(..sample.len().min(60))] = random.u8(..));
            refused +=
                usize::from(codec.decode(&bytes, &mut out).is_err() & codec.apply_delta(&bytes, &mut out).is_err());
        }
        assert!(refused > 2000, "{refused}");
    }
}
