//! The kernels that combine arriving bytes into a buffer, and what is done to an input before them.

#[cfg(target_arch = "x86_64")]
mod f16c;
mod float;
mod fold;
mod mean;
#[cfg(test)]
mod tests;
mod widen;

use braid::Region;
use multiversion::multiversion;

use self::float::{brain, double, half, single};
use self::fold::{Fold, fold};
pub(crate) use self::mean::Counts;
use self::widen::{Widening, widening};
use crate::element::{DataType, ReduceOp};
use crate::error::Error;

type Combine = fn(&mut [u8], &[u8]);
type Scale = fn(&mut [u8], f64);

/// Combines the second slice into the first; either may be unaligned. Swapping the two, with their counts, must give
/// the same bits, because partners in recursive doubling each put their own operand first.
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    Plain(Combine),
    Weighted(fn(&mut [u8], &[u8], Counts)),
}

impl Kernel {
    pub fn apply(self, own: &mut [u8], arrived: &[u8], counts: Counts) {
        match self {
            Self::Plain(combine) => combine(own, arrived),
            Self::Weighted(combine) => combine(own, arrived, counts),
        }
    }
}

/// All the arithmetic of one type and operation.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub kernel: Kernel,
    /// There is one where the kernel would round each partial sum to 16 bits.
    pub fold: Option<Fold>,
    premultiply: Option<(Scale, f64)>,
    /// If there is one, the kernel works on widened copies.
    widening: Option<Widening>,
}

// The compiler vectorises these loops once for each target, and the first call picks. NEON is aarch64's baseline.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn combine<const N: usize, F: Fn([u8; N], [u8; N]) -> [u8; N]>(destination: &mut [u8], arrived: &[u8], op: F) {
    for (own, other) in destination.as_chunks_mut::<N>().0.iter_mut().zip(arrived.as_chunks::<N>().0) {
        *own = op(*own, *other);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn transform<const N: usize, F: Fn([u8; N]) -> [u8; N]>(buffer: &mut [u8], op: F) {
    for element in buffer.as_chunks_mut::<N>().0 {
        *element = op(*element);
    }
}

macro_rules! kernel {
    ($load:path, $store:path, $op:expr) => {
        |destination, arrived| combine(destination, arrived, |a, b| $store($op($load(a), $load(b))))
    };
}

/// `$format` stores the elements, and `$math` is the precision that they are computed in.
macro_rules! floating {
    ($op:expr, $format:ident, $math:ident, $mean:path) => {{
        let plain = Reduction::plain;
        let sum = plain(kernel!($format::load, $format::store, std::ops::Add::add));
        let multiply: Scale = |all, by| transform(all, move |x| $format::store($format::load(x) * by as $math::Float));
        let average = Kernel::Weighted(|own, arrived, counts| {
            combine(own, arrived, move |a, b| {
                $format::store($mean($format::load(a), $format::load(b), counts, $format::round))
            })
        });
        match $op {
            ReduceOp::Sum => Some(sum),
            ReduceOp::Average => Some(Reduction { kernel: average, ..sum }),
            ReduceOp::PremultipliedSum(by) => Some(Reduction { premultiply: Some((multiply, by.get())), ..sum }),
            ReduceOp::Product => Some(plain(kernel!($format::load, $format::store, std::ops::Mul::mul))),
            ReduceOp::Min => Some(plain(kernel!($format::load, $format::store, $math::min))),
            ReduceOp::Max => Some(plain(kernel!($format::load, $format::store, $math::max))),
            ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => None,
        }
    }};
}

macro_rules! folding {
    ($op:expr, $format:ident) => {
        match $op {
            ReduceOp::Sum | ReduceOp::PremultipliedSum(_) => {
                Some((|own, others| fold(own, others, false, $format::load, $format::store)) as Fold)
            }
            ReduceOp::Average => Some((|own, others| fold(own, others, true, $format::load, $format::store)) as Fold),
            _ => None,
        }
    };
}

macro_rules! in_f32 {
    ($format:ident) => {
        Widening {
            growth: 2,
            widen: |from, to| widen::convert(from, to, |x| $format::load(x).to_ne_bytes()),
            divide: |from, to, _| widen::convert(from, to, |x| $format::store(f32::from_ne_bytes(x))),
        }
    };
}

macro_rules! integer {
    ($op:expr, $int:ident, $wide:ident) => {{
        let plain = |kernel: Combine| Some(Reduction::plain(kernel));
        match $op {
            ReduceOp::Sum => plain(kernel!($int::from_ne_bytes, $int::to_ne_bytes, $int::wrapping_add)),
            ReduceOp::Average => Some(Reduction {
                widening: Some(widening!($int, $wide)),
                ..Reduction::plain(kernel!($wide::from_ne_bytes, $wide::to_ne_bytes, $wide::wrapping_add))
            }),
            ReduceOp::Product => plain(kernel!($int::from_ne_bytes, $int::to_ne_bytes, $int::wrapping_mul)),
            ReduceOp::Min => plain(kernel!($int::from_ne_bytes, $int::to_ne_bytes, Ord::min)),
            ReduceOp::Max => plain(kernel!($int::from_ne_bytes, $int::to_ne_bytes, Ord::max)),
            op => bitwise(op),
        }
    }};
}

fn accelerated_f16(op: ReduceOp, portable: Reduction) -> Reduction {
    #[cfg(target_arch = "x86_64")]
    let kernel = f16c::kernel(op);
    #[cfg(not(target_arch = "x86_64"))]
    let (kernel, _) = (None, op);
    Reduction { kernel: kernel.unwrap_or(portable.kernel), ..portable }
}

fn bitwise(op: ReduceOp) -> Option<Reduction> {
    Some(Reduction::plain(match op {
        ReduceOp::BitAnd => |own, arrived| combine(own, arrived, |[a], [b]| [a & b]),
        ReduceOp::BitOr => |own, arrived| combine(own, arrived, |[a], [b]| [a | b]),
        ReduceOp::BitXor => |own, arrived| combine(own, arrived, |[a], [b]| [a ^ b]),
        _ => return None,
    }))
}

fn logical(op: ReduceOp) -> Option<Reduction> {
    use ReduceOp::*;
    Some(Reduction::plain(match op {
        Sum | Max | BitOr => |own, arrived| combine(own, arrived, |[a], [b]| [u8::from(a | b != 0)]),
        Product | Min | BitAnd => |own, arrived| combine(own, arrived, |[a], [b]| [u8::from((a != 0) & (b != 0))]),
        BitXor => |own, arrived| combine(own, arrived, |[a], [b]| [u8::from((a != 0) ^ (b != 0))]),
        Average | PremultipliedSum(_) => return None,
    }))
}

/// Sums treat the two parts as numbers of their own.
fn complex(op: ReduceOp, part: DataType, product: Combine) -> Option<Reduction> {
    match op {
        ReduceOp::Product => Some(Reduction::plain(product)),
        ReduceOp::Min | ReduceOp::Max => None,
        _ => Reduction::of(part, op).ok(),
    }
}

impl Reduction {
    fn plain(kernel: Combine) -> Self {
        Self { kernel: Kernel::Plain(kernel), fold: None, premultiply: None, widening: None }
    }

    pub fn of(data_type: DataType, op: ReduceOp) -> Result<Self, Error> {
        let reduction = match data_type {
            DataType::F16 => floating!(op, half, single, mean::of_f32)
                .map(|it| Self { fold: folding!(op, half), ..accelerated_f16(op, it) }),
            DataType::BF16 => {
                floating!(op, brain, single, mean::of_f32).map(|it| Self { fold: folding!(op, brain), ..it })
            }
            DataType::F32 => floating!(op, single, single, mean::of_f32),
            DataType::F64 => floating!(op, double, double, mean::of_f64),
            DataType::I8 => integer!(op, i8, i32),
            DataType::U8 => integer!(op, u8, u32),
            DataType::I16 => integer!(op, i16, i32),
            DataType::U16 => integer!(op, u16, u32),
            DataType::I32 => integer!(op, i32, i64),
            DataType::U32 => integer!(op, u32, u64),
            DataType::I64 => integer!(op, i64, i128),
            DataType::U64 => integer!(op, u64, u128),
            DataType::Bool => logical(op),
            DataType::Complex64 => complex(op, DataType::F32, |own, new| combine(own, new, single::complex_product)),
            DataType::Complex128 => complex(op, DataType::F64, |own, new| combine(own, new, double::complex_product)),
            DataType::Opaque(_) => None,
        };
        reduction.ok_or_else(|| Error::Invalid(format!("{data_type} has no {op}; use another type or operation")))
    }

    /// What the kernel is to work on in place of an `input` that may not change, unless the input itself will do.
    pub fn prepare_copy(&self, input: &[u8]) -> Result<Option<Region>, Error> {
        let Some((multiply, factor)) = self.premultiply else {
            return self.widening.map(|widening| widening.copy_of(input)).transpose();
        };
        let mut copy = Region::copy_of(input)?;
        multiply(&mut copy, factor);
        Ok(Some(copy))
    }

    /// The same reduction on `f32` copies, if that saves it from rounding at each step. Only for [`prepare`](Self::prepare).
    pub fn in_32_bits(self, data_type: DataType, op: ReduceOp) -> Result<Self, Error> {
        if self.fold.is_none() {
            return Ok(self);
        }
        let widening = Some(if data_type == DataType::F16 { in_f32!(half) } else { in_f32!(brain) });
        Ok(Self { kernel: Self::of(DataType::F32, op)?.kernel, fold: None, widening, ..self })
    }

    /// Readies a buffer that has this rank's input, and returns what the kernel is to work on if not the buffer itself.
    pub fn prepare(&self, buffer: &mut [u8]) -> Result<Option<Region>, Error> {
        self.premultiply.into_iter().for_each(|(multiply, factor)| multiply(buffer, factor));
        self.widening.map(|widening| widening.copy_of(buffer)).transpose()
    }

    /// Leaves the reduction of `world` ranks in the buffer that `wide` was [prepared](Self::prepare) from.
    pub fn finish(&self, wide: Option<Region>, buffer: &mut [u8], world: usize) {
        wide.zip(self.widening).into_iter().for_each(|(sums, widening)| (widening.divide)(&sums, buffer, world));
    }

    /// `others` are blocks as long as `own`, each of one rank.
    pub fn fold_into(&self, own: &mut [u8], others: &[u8]) {
        match self.fold {
            Some(fold) => fold(own, others),
            None => (1..).zip(others.chunks(own.len())).for_each(|(count, it)| self.kernel.apply(own, it, [count, 1])),
        }
    }
}
