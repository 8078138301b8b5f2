//! Whether a pattern could be chance. A *surprise* is minus the logarithm of a probability.

use crate::tuning::chance::CONVINCING;

/// The surprise that chance gives to any of `count` candidates once in a thousand times.
pub fn to_name_one_of(count: usize) -> f64 {
    (1000.0 * count as f64).ln()
}

fn ln_choose(n: usize, k: usize) -> f64 {
    (0..k.min(n - k)).map(|at| ((n - at) as f64 / (at + 1) as f64).ln()).sum()
}

/// Of `all` paths, `before` were bad at first, `after` later, and `both` both times. The surprise of so large an
/// overlap, were each time a random draw (Fisher's exact test).
pub fn of_overlap(all: usize, before: usize, after: usize, both: usize) -> f64 {
    let ways = |overlap| ln_choose(before, overlap) + ln_choose(all - before, after - overlap) - ln_choose(all, after);
    -(both..=before.min(after)).map(|overlap| ways(overlap).exp()).sum::<f64>().max(f64::MIN_POSITIVE).ln()
}

/// Whether some of these independent surprises are too much together, allowing for their having been picked from so
/// many. A fault may show a little between many ranks, or much between two.
pub fn is_convincing(mut surprises: Vec<f64>) -> bool {
    surprises.sort_by(|a, b| b.total_cmp(a));
    let (mut sum, mut ln_picks) = (0.0, 0.0);
    surprises.iter().enumerate().any(|(at, surprise)| {
        let count = (at + 1) as f64;
        sum += surprise;
        ln_picks += ((surprises.len() - at) as f64 / count).ln();
        // Chernoff's bound on a sum of exponential variables.
        sum > count && sum - count - count * (sum / count).ln() - ln_picks >= CONVINCING
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lady_tasting_tea_has_one_chance_in_seventy() {
        assert!((of_overlap(8, 4, 4, 4) - 70_f64.ln()).abs() < 1e-9);
        assert!((of_overlap(8, 4, 4, 3) - (70_f64 / 17.0).ln()).abs() < 1e-9);
        assert!(of_overlap(8, 4, 4, 0).abs() < 1e-9);
    }

    #[test]
    fn many_tries_at_chance_do_not_convince() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut chance = |count| (0..count).map(|_| -rng.f64().ln()).collect::<Vec<_>>();
        assert!((1..300).all(|count| !is_convincing(chance(count * 10))));
        assert!(is_convincing([chance(3000), vec![30.0]].concat()) && is_convincing(vec![7.0; 4]));
    }
}
