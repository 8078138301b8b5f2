//! What a buffer holds, and how the ranks' elements are combined.

use std::fmt;

pub(crate) const TYPE_NAME_LEN: usize = 16;

/// The type of a buffer's elements, in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    F32,
    F16,
    BF16,
    F64,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    /// One byte, which is true unless it is zero.
    Bool,
    /// Two `f32`: the real part, then the imaginary.
    Complex64,
    /// Two `f64`.
    Complex128,
    /// Bytes that can be moved but not reduced. See [`DataType::opaque`].
    Opaque(TypeName),
}

/// The name of a [`DataType::Opaque`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeName([u8; TYPE_NAME_LEN]);

impl DataType {
    /// A type that braid has no arithmetic for. Ranks compare the first 16 bytes of `name`.
    pub fn opaque(name: &str) -> Self {
        Self::Opaque(TypeName(padded(name)))
    }

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::Opaque(_) => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
        }
    }

    pub(crate) fn padded_name(self) -> [u8; TYPE_NAME_LEN] {
        padded(match self {
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I16 => "i16",
            Self::U16 => "u16",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U64 => "u64",
            Self::Bool => "bool",
            Self::Complex64 => "complex64",
            Self::Complex128 => "complex128",
            Self::Opaque(TypeName(name)) => return name,
        })
    }
}

fn padded(name: &str) -> [u8; TYPE_NAME_LEN] {
    std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(b' '))
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.padded_name().trim_ascii_end()))
    }
}

/// How the ranks' elements are combined. Sums and products of integers wrap, and a NaN on any rank makes the result NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// For booleans, "or".
    Sum,
    /// For booleans, "and".
    Product,
    Min,
    Max,
    /// The mean, which never overflows; for integers, rounded towards zero.
    Average,
    BitAnd,
    BitOr,
    BitXor,
    /// See [`ReduceOp::premultiplied_sum`].
    PremultipliedSum(Factor),
}

/// The factor of a [`ReduceOp::PremultipliedSum`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor(u64);

impl Factor {
    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl ReduceOp {
    pub(crate) const NAMES: [&str; 9] =
        ["sum", "product", "min", "max", "average", "bitwise and", "bitwise or", "bitwise xor", "pre-multiplied sum"];

    /// The sum of each rank's elements times that rank's own `factor`. For floating-point and complex types.
    pub fn premultiplied_sum(factor: f64) -> Self {
        Self::PremultipliedSum(Factor(factor.to_bits()))
    }

    /// Its place in [`NAMES`](Self::NAMES).
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Product => 1,
            Self::Min => 2,
            Self::Max => 3,
            Self::Average => 4,
            Self::BitAnd => 5,
            Self::BitOr => 6,
            Self::BitXor => 7,
            Self::PremultipliedSum(_) => 8,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[usize::from(self.code())])
    }
}
