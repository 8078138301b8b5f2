//! Floating-point formats, in arithmetic and selections alone so that loops over them vectorise on every target.
//!
//! Every NaN is stored as the one quiet NaN: hardware keeps the first operand's payload, and that differs by rank.

macro_rules! native {
    ($name:ident, $float:ident, $bits:ident, $quiet_nan:literal) => {
        pub mod $name {
            pub type Float = $float;
            const SIZE: usize = size_of::<Float>();

            #[inline(always)]
            pub fn load(bytes: [u8; SIZE]) -> Float {
                Float::from_ne_bytes(bytes)
            }

            /// The test is on bits, because the compiler may equate any two NaNs.
            #[inline(always)]
            pub fn is_nan(value: Float) -> bool {
                value.to_bits() & ($bits::MAX >> 1) > Float::INFINITY.to_bits()
            }

            #[inline(always)]
            pub fn store(value: Float) -> [u8; SIZE] {
                if is_nan(value) { $quiet_nan } else { value.to_bits() }.to_ne_bytes()
            }

            #[inline(always)]
            pub fn round(value: Float) -> Float {
                value
            }

            /// -0 is below +0, so that the order of the operands does not show.
            #[inline(always)]
            pub fn min(a: Float, b: Float) -> Float {
                let (one_way, other_way) = (if a < b { a } else { b }, if b < a { b } else { a });
                // They differ only for zeros and NaNs, where "or" keeps the minus sign and the NaN.
                Float::from_bits(one_way.to_bits() | other_way.to_bits())
            }

            #[inline(always)]
            pub fn max(a: Float, b: Float) -> Float {
                -min(-a, -b)
            }

            #[inline(always)]
            pub fn complex_product(x: [u8; 2 * SIZE], y: [u8; 2 * SIZE]) -> [u8; 2 * SIZE] {
                let ([a, b], [c, d]): ([Float; 2], [Float; 2]) = (bytemuck::cast(x), bytemuck::cast(y));
                bytemuck::cast([store(a * c - b * d), store(a * d + b * c)])
            }
        }
    };
}

native!(single, f32, u32, 0x7fc0_0000);
native!(double, f64, u64, 0x7ff8_0000_0000_0000);

/// Drops the low `count` bits, rounding to the nearest and ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// bfloat16: the upper half of an `f32`.
pub mod brain {
    const QUIET_NAN: u32 = 0x7fc0;

    #[inline(always)]
    pub fn load(bytes: [u8; 2]) -> f32 {
        f32::from_bits(u32::from(u16::from_ne_bytes(bytes)) << 16)
    }

    #[inline(always)]
    pub fn store(value: f32) -> [u8; 2] {
        (if super::single::is_nan(value) { QUIET_NAN } else { super::round_off(value.to_bits(), 16) } as u16)
            .to_ne_bytes()
    }

    /// To this format's significant bits.
    #[inline(always)]
    pub fn round(value: f32) -> f32 {
        f32::from_bits(super::round_off(value.to_bits(), 16) << 16)
    }
}

/// IEEE binary16.
pub mod half {
    const SIGN: u32 = 0x8000;
    pub const INFINITY: u32 = 0x7c00;
    pub const QUIET_NAN: u32 = 0x7e00;
    const LEAST_NORMAL: u32 = 0x0400;
    /// The bits of fraction that an `f32` has beyond this format's.
    const WIDENING: u32 = 13;
    /// The difference between the two formats' exponent biases, in an `f32`'s exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    /// From here to 1, neighbouring `f32`s are 2⁻²⁴ apart, as this format's subnormals are.
    const SUBNORMAL_GRID: f32 = 0.5;

    #[inline(always)]
    pub fn load(bytes: [u8; 2]) -> f32 {
        let bits = u32::from(u16::from_ne_bytes(bytes));
        let magnitude = bits & !SIGN;
        let subnormal = f32::from_bits(SUBNORMAL_GRID.to_bits() + magnitude) - SUBNORMAL_GRID;
        let normal = (magnitude << WIDENING) + if magnitude >= INFINITY { 2 * REBIAS } else { REBIAS };
        f32::from_bits((bits & SIGN) << 16 | if magnitude < LEAST_NORMAL { subnormal.to_bits() } else { normal })
    }

    #[inline(always)]
    pub fn store(value: f32) -> [u8; 2] {
        let magnitude = value.abs().to_bits();
        let subnormal = (value.abs() + SUBNORMAL_GRID).to_bits().wrapping_sub(SUBNORMAL_GRID.to_bits());
        let normal = super::round_off(magnitude.wrapping_sub(REBIAS), WIDENING).min(INFINITY);
        let rounded = if magnitude < (LEAST_NORMAL << WIDENING) + REBIAS { subnormal } else { normal };
        let signed = value.to_bits() >> 16 & SIGN | rounded;
        (if super::single::is_nan(value) { QUIET_NAN } else { signed } as u16).to_ne_bytes()
    }

    /// To this format's significant bits, in the range of an `f32`.
    #[inline(always)]
    pub fn round(value: f32) -> f32 {
        f32::from_bits(super::round_off(value.to_bits(), WIDENING) << WIDENING)
    }
}
