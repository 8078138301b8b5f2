//! A whole array: its elements' width, and then a frame for each plane.

use crate::{Codec, Malformed, compress, decompress, take_width, width_of};

/// Turning an element left by one bit moves the sign away, and leaves the top byte of a bfloat16 or an `f32` its exponent.
macro_rules! planes_of {
    ($split:ident, $join:ident, $int:ty) => {
        fn $split(elements: &[u8], shift: usize, plane: &mut [u8]) {
            let byte = |element: &_| (<$int>::from_le_bytes(*element).rotate_left(1) >> shift) as u8;
            plane.iter_mut().zip(elements.as_chunks().0).for_each(|(to, element)| *to = byte(element));
        }

        /// The first plane replaces what was there.
        fn $join(elements: &mut [u8], shift: usize, plane: &[u8]) {
            let kept = if shift == 0 { 0 } else { <$int>::MAX };
            for (element, &byte) in elements.as_chunks_mut().0.iter_mut().zip(plane) {
                *element = (<$int>::from_le_bytes(*element) & kept | (<$int>::from(byte) << shift).rotate_right(1))
                    .to_le_bytes();
            }
        }
    };
}

planes_of!(split_1, join_1, u8);
planes_of!(split_2, join_2, u16);
planes_of!(split_4, join_4, u32);
planes_of!(split_8, join_8, u64);

impl Codec {
    /// Appends `bytes`, which are elements of `size` bytes. It takes at most [`bound`](crate::bound).
    pub fn encode(&mut self, bytes: &[u8], size: usize, out: &mut Vec<u8>) {
        let width = width_of(size, bytes.len());
        out.push(width as u8);
        self.scratch.resize(bytes.len() / width, 0);
        for plane in 0..width {
            [split_1, split_2, split_4, split_8][width.ilog2() as usize](bytes, 8 * plane, &mut self.scratch);
            compress(&mut self.compressor, &self.scratch, out);
        }
    }

    /// `out` must be as long as the array was.
    pub fn decode(&mut self, mut coded: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
        let width = take_width(&mut coded, out.len())?;
        self.scratch.resize(out.len() / width, 0);
        for plane in 0..width {
            if decompress(&mut self.decompressor, &mut coded, &mut self.scratch)? != self.scratch.len() {
                return Err(Malformed);
            }
            [join_1, join_2, join_4, join_8][width.ilog2() as usize](out, 8 * plane, &self.scratch);
        }
        coded.is_empty().then_some(()).ok_or(Malformed)
    }
}
