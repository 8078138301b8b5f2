//! The CRC instruction and the carry-less multiplier, side by side.
//!
//! Each takes 8 bytes a cycle, so each gets half of every block. The first half's sum is added to the front of the second
//! half, where a CRC's state belongs, and that is folded into the next block. No constant depends on the length.
//! The second half is four, two or one of the widest vectors that the CPU can multiply.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

const BLOCK: usize = 128;

/// The sum is usually the first to read cold memory, and the next payload or AF_XDP frame lies about this far on. A fused
/// copy from memory then costs what the copy alone does; with no prefetch it costs half as much again.
const PREFETCH: usize = 4096;

/// Castagnoli's, reflected.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The truth table of `a ^ b ^ c`.
const XOR_OF_THREE: i32 = 0x96;

#[derive(Clone, Copy)]
enum Width {
    Bits128,
    Bits256,
    Bits512,
}

/// Proof that the instructions of one width exist.
#[derive(Clone, Copy)]
pub struct Cpu(Width);

impl Cpu {
    #[inline]
    pub fn detect() -> Option<Self> {
        if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq")) {
            return None;
        }
        Some(Self(match (is_x86_feature_detected!("vpclmulqdq"), is_x86_feature_detected!("avx512f")) {
            (false, _) => Width::Bits128,
            (true, false) => Width::Bits256,
            (true, true) => Width::Bits512,
        }))
    }

    #[cfg(test)]
    pub fn narrower(&self) -> Option<Self> {
        match self.0 {
            Width::Bits128 => None,
            Width::Bits256 => Some(Self(Width::Bits128)),
            Width::Bits512 => Some(Self(Width::Bits256)),
        }
    }

    #[inline]
    pub fn crc32c(self, bytes: &[u8]) -> u32 {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.0 {
                Width::Bits128 => crc32c_128(bytes),
                Width::Bits256 => crc32c_256(bytes),
                Width::Bits512 => crc32c_512(bytes),
            }
        }
    }

    #[inline]
    pub fn copy_and_crc32c(self, head: &[u8], payload: &[u8], room: &mut [u8]) -> u32 {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.0 {
                Width::Bits128 => copy_and_crc32c_128(head, payload, room),
                Width::Bits256 => copy_and_crc32c_256(head, payload, room),
                Width::Bits512 => copy_and_crc32c_512(head, payload, room),
            }
        }
    }

    #[inline]
    pub fn place(self, room: &mut [u8], payload: &[u8]) {
        // SAFETY: `self` proves the feature.
        unsafe { place(room, payload) }
    }
}

/// The two entry points for one width of vector. A macro, since a function's features cannot be generic.
macro_rules! entry_points {
    ($features:literal, $add_blocks:ident, $crc32c:ident, $copy_and_crc32c:ident) => {
        #[target_feature(enable = $features)]
        fn $crc32c(bytes: &[u8]) -> u32 {
            let (blocks, tail) = bytes.as_chunks();
            !add_bytes($add_blocks(!0, blocks.iter()), tail)
        }

        #[target_feature(enable = $features)]
        fn $copy_and_crc32c(head: &[u8], payload: &[u8], room: &mut [u8]) -> u32 {
            let ((blocks, tail), (rooms, tail_room)) = (payload.as_chunks::<BLOCK>(), room.as_chunks_mut::<BLOCK>());
            let copied = blocks.iter().zip(rooms).map(|(block, room)| {
                copy_block(block, room);
                block
            });
            if !tail.is_empty() {
                tail_room.copy_from_slice(tail);
            }
            !add_bytes($add_blocks(add_bytes(!0, head), copied), tail)
        }
    };
}

entry_points!("avx2,pclmulqdq", add_blocks_128, crc32c_128, copy_and_crc32c_128);
entry_points!("avx2,vpclmulqdq", add_blocks_256, crc32c_256, copy_and_crc32c_256);
entry_points!("avx512f,vpclmulqdq", add_blocks_512, crc32c_512, copy_and_crc32c_512);

#[target_feature(enable = "avx2")]
fn place(room: &mut [u8], payload: &[u8]) {
    let ((blocks, tail), (rooms, tail_room)) = (payload.as_chunks::<BLOCK>(), room.as_chunks_mut::<BLOCK>());
    for (block, room) in blocks.iter().zip(rooms) {
        prefetch_after(room);
        copy_block(block, room);
    }
    if !tail.is_empty() {
        tail_room.copy_from_slice(tail);
    }
}

/// The compiler would take plain stores out of their loop and make one `memcpy` of them, which overlaps nothing.
#[inline]
#[target_feature(enable = "avx2")]
fn copy_block(block: &[u8; BLOCK], room: &mut [u8; BLOCK]) {
    // SAFETY: a block is four vectors, `room` is ours to write, and no access needs alignment.
    unsafe {
        let [first, second, third, fourth] = block.as_ptr().cast::<[__m256i; 4]>().read_unaligned();
        asm!(
            "vmovdqu [{room}], {}",
            "vmovdqu [{room} + 32], {}",
            "vmovdqu [{room} + 64], {}",
            "vmovdqu [{room} + 96], {}",
            in(ymm_reg) first,
            in(ymm_reg) second,
            in(ymm_reg) third,
            in(ymm_reg) fourth,
            room = in(reg) room.as_mut_ptr(),
            options(nostack, preserves_flags),
        );
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_bytes(state: u32, bytes: &[u8]) -> u32 {
    let (words, tail) = bytes.as_chunks();
    let state = words.iter().fold(state.into(), |state, &word| _mm_crc32_u64(state, u64::from_le_bytes(word)));
    let (pairs, last) = tail.as_chunks();
    let state = pairs.iter().fold(state as u32, |state, &pair| _mm_crc32_u16(state, u16::from_le_bytes(pair)));
    last.iter().fold(state, |state, &byte| _mm_crc32_u8(state, byte))
}

#[inline]
#[target_feature(enable = "avx2,pclmulqdq")]
fn add_blocks_128<'a>(mut state: u32, blocks: impl ExactSizeIterator<Item = &'a [u8; BLOCK]>) -> u32 {
    if blocks.len() == 0 {
        return state;
    }
    let (factors, mut sums) = (factors::<BLOCK>(), [_mm_setzero_si128(); 4]);
    for block in blocks {
        prefetch_after(block);
        let first_half = add_bytes(std::mem::take(&mut state), &block[..BLOCK / 2]);
        // SAFETY: this is the block's second half, the read needs no alignment, and any bytes are a vector.
        let mut later = unsafe { block.as_ptr().cast::<[__m128i; 4]>().add(1).read_unaligned() };
        later[0] = _mm_xor_si128(later[0], _mm_cvtsi32_si128(first_half.cast_signed()));
        for (sum, later) in sums.iter_mut().zip(later) {
            let low = _mm_clmulepi64_si128::<0x00>(*sum, factors);
            *sum = _mm_xor_si128(_mm_xor_si128(low, later), _mm_clmulepi64_si128::<0x11>(*sum, factors));
        }
    }
    // SAFETY: both types are 64 bytes, with no invalid value.
    add_bytes(0, &unsafe { std::mem::transmute::<[__m128i; 4], [u8; 64]>(sums) })
}

#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn add_blocks_256<'a>(mut state: u32, blocks: impl ExactSizeIterator<Item = &'a [u8; BLOCK]>) -> u32 {
    if blocks.len() == 0 {
        return state;
    }
    let (mut front, mut back) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    for block in blocks {
        prefetch_after(block);
        let first_half = add_bytes(std::mem::take(&mut state), &block[..BLOCK / 2]);
        // SAFETY: these are the block's last two quarters, and the loads need no alignment.
        let (third, fourth) = unsafe {
            let quarters = block.as_ptr().cast::<__m256i>();
            (_mm256_loadu_si256(quarters.add(2)), _mm256_loadu_si256(quarters.add(3)))
        };
        let first_half = _mm256_zextsi128_si256(_mm_cvtsi32_si128(first_half.cast_signed()));
        (front, back) = (fold::<BLOCK>(front, _mm256_xor_si256(third, first_half)), fold::<BLOCK>(back, fourth));
    }
    finish(front, back)
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn add_blocks_512<'a>(mut state: u32, blocks: impl ExactSizeIterator<Item = &'a [u8; BLOCK]>) -> u32 {
    if blocks.len() == 0 {
        return state;
    }
    let (factors, mut sum) = (_mm512_broadcast_i32x4(factors::<BLOCK>()), _mm512_setzero_si512());
    for block in blocks {
        prefetch_after(block);
        let first_half = add_bytes(std::mem::take(&mut state), &block[..BLOCK / 2]);
        // SAFETY: this is the block's second half, and the load needs no alignment.
        let second_half = unsafe { _mm512_loadu_si512(block.as_ptr().cast::<__m512i>().add(1)) };
        let later = _mm512_xor_si512(second_half, _mm512_zextsi128_si512(_mm_cvtsi32_si128(first_half.cast_signed())));
        let low = _mm512_clmulepi64_epi128::<0x00>(sum, factors);
        sum = _mm512_ternarylogic_epi64::<XOR_OF_THREE>(low, _mm512_clmulepi64_epi128::<0x11>(sum, factors), later);
    }
    finish(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum))
}

#[inline]
#[target_feature(enable = "avx2")]
fn prefetch_after(block: &[u8; BLOCK]) {
    _mm_prefetch::<_MM_HINT_T0>(block.as_ptr().wrapping_add(PREFETCH).cast());
    _mm_prefetch::<_MM_HINT_T0>(block.as_ptr().wrapping_add(PREFETCH + BLOCK / 2).cast());
}

/// The CRC's state after the 64 bytes that all blocks were folded into.
#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn finish(front: __m256i, back: __m256i) -> u32 {
    // SAFETY: both types are 32 bytes, with no invalid value.
    let rest = unsafe { std::mem::transmute::<__m256i, [u8; 32]>(fold::<32>(front, back)) };
    add_bytes(0, &rest)
}

/// Moves `earlier` on by `BYTES`, modulo the polynomial, and adds it to what is there.
#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold<const BYTES: usize>(earlier: __m256i, later: __m256i) -> __m256i {
    let factors = _mm256_broadcastsi128_si256(factors::<BYTES>());
    let low = _mm256_clmulepi64_epi128::<0x00>(earlier, factors);
    _mm256_xor_si256(_mm256_xor_si256(low, later), _mm256_clmulepi64_epi128::<0x11>(earlier, factors))
}

#[inline]
#[target_feature(enable = "avx2")]
fn factors<const BYTES: usize>() -> __m128i {
    // A lane's halves are 64 bits apart, and a reflected product with a 32-bit factor comes out 33 bits further on.
    let (low, high) = const { (power_of_x(8 * BYTES + 64 - 33), power_of_x(8 * BYTES - 33)) };
    _mm_set_epi64x(high, low)
}

const fn power_of_x(mut exponent: usize) -> i64 {
    let mut remainder = 1_u32 << 31;
    while exponent > 0 {
        remainder = (remainder >> 1) ^ ((remainder & 1) * POLYNOMIAL);
        exponent -= 1;
    }
    remainder as i64
}
