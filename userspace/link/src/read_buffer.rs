//! Memory for the kernel to copy received bytes into.

use std::ops::{Deref, DerefMut};

const CACHE_LINE: usize = 64;

/// Zeroed bytes that start on a cache line.
///
/// The kernel copies with `rep movsb`, which on Zen 3 runs at a twentieth of its speed when the destination lies 1 to 31
/// bytes further into its page than the source. A socket's data often starts a page, and `malloc` puts a large block 16
/// bytes into one. This pads a `calloc`, since an aligned allocation is zeroed by hand, which makes all of it resident.
pub(crate) struct ReadBuffer {
    padded: Box<[u8]>,
    start: usize,
}

impl ReadBuffer {
    pub fn new(len: usize) -> Self {
        let padded: Box<[u8]> = vec![0; len + CACHE_LINE].into();
        Self { start: padded.as_ptr().addr().wrapping_neg() % CACHE_LINE, padded }
    }

    fn end(&self) -> usize {
        self.start + self.padded.len() - CACHE_LINE
    }
}

impl Deref for ReadBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded[self.start..self.end()]
    }
}

impl DerefMut for ReadBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let end = self.end();
        &mut self.padded[self.start..end]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_on_a_cache_line_and_has_the_length_asked_for() {
        for len in [0, 1, 1000, 68 << 10, 64 << 20] {
            let mut buffer = ReadBuffer::new(len);
            assert_eq!((buffer.as_ptr().addr() % CACHE_LINE, buffer.len()), (0, len));
            assert_eq!(buffer.as_ptr_range().end, buffer.as_mut_ptr_range().end);
        }
    }
}
