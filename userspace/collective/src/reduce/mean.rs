//! Averages of floats. A partial result is the mean of the ranks that are in it, so it is as finite as their values.

/// How many ranks are in a partial result: first the one in the buffer, then the one that arrives.
pub(crate) type Counts = [u32; 2];

macro_rules! mean {
    ($name:ident, $float:ident) => {
        /// The mean of two means. `round` rounds to the significant bits of the format that they are stored in.
        #[inline(always)]
        pub(super) fn $name(a: $float, b: $float, counts: Counts, round: impl Fn($float) -> $float) -> $float {
            let (least, most) = if a < b { (a, b) } else { (b, a) };
            // A power of two changes no digit. It keeps large sums finite, and small ones are left whole.
            let scale = if (least < -1.0) | (most > 1.0) { 1.0 / (1u64 << 32) as $float } else { 1.0 };
            let [of_a, of_b] = counts.map(|count| count as $float * scale);
            // Rounding mostly gives back a sum that was exact before it was divided, such as 3 × (7 / 3).
            let mean = (round(a * of_a) + round(b * of_b)) / (of_a + of_b);
            // So equal values stay as they are, and the largest is not rounded up to infinity. A NaN passes both tests.
            let mean = if mean < least { least } else { mean };
            if mean > most { most } else { mean }
        }
    };
}

mean!(of_f32, f32);
mean!(of_f64, f64);
