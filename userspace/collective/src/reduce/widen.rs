//! Reductions in a wider type. Integers to be averaged are summed in one that cannot wrap, and divided once.

use braid::Region;

use crate::error::Error;

#[derive(Clone, Copy)]
pub(super) struct Widening {
    pub growth: usize,
    pub widen: fn(&[u8], &mut [u8]),
    /// Narrows the result of so many ranks. Integers' sums become their means, rounded towards zero.
    pub divide: fn(&[u8], &mut [u8], usize),
}

/// `$wide` has at least 16 bits more than `$int`, which is room for 65,536 ranks.
macro_rules! widening {
    ($int:ident, $wide:ident) => {
        Widening {
            growth: size_of::<$wide>() / size_of::<$int>(),
            widen: |from, to| widen::convert(from, to, |x| $wide::from($int::from_ne_bytes(x)).to_ne_bytes()),
            divide: |from, to, ranks| {
                widen::convert(from, to, |sum| (($wide::from_ne_bytes(sum) / ranks as $wide) as $int).to_ne_bytes())
            },
        }
    };
}
pub(super) use widening;

pub(super) fn convert<const M: usize, const N: usize>(from: &[u8], to: &mut [u8], op: impl Fn([u8; M]) -> [u8; N]) {
    to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0).for_each(|(to, from)| *to = op(*from));
}

impl Widening {
    pub fn copy_of(&self, input: &[u8]) -> Result<Region, Error> {
        let mut wide = Region::zeroed(input.len() * self.growth)?;
        (self.widen)(input, &mut wide);
        Ok(wide)
    }
}
