//! From a group of values to its threshold, and from those to counts.

use std::array;

use num_traits::AsPrimitive;

use crate::cuda::layout::threshold::HELD_BYTES;
use crate::dtype::DType;
use crate::real::Real;

const LANES: usize = 16;

/// How many GPU threads measure a group: a power of two within a warp, or whole warps.
pub fn team(group: usize, real: DType) -> usize {
    match group.div_ceil(HELD_BYTES / real.size()) {
        needed @ ..=32 => needed.next_power_of_two(),
        needed => needed.next_multiple_of(32).min(1024),
    }
}

/// The threshold is the largest of `min(mean|x| / k, 1e4)`, `floor` and `max|x| / limit`, or NaN if
/// a value is not finite or `k` is NaN.
pub struct Rule<R> {
    pub k: R,
    pub limit: R,
    pub floor: R,
}

impl<R: Real> Rule<R> {
    /// The threshold, and the largest magnitude.
    #[inline(always)]
    pub fn measure<X: AsPrimitive<R>>(&self, x: &[X]) -> (R, R) {
        let (sum, largest) = magnitudes::<X, R>(x);
        let mean = R::of(sum / x.len() as f64);
        let typical = (mean / self.k).min(R::of(1e4));
        match mean.is_nan() || self.k.is_nan() || largest.is_infinite() {
            true => (R::nan(), largest),
            false => (typical.max(self.floor).max(largest / self.limit), largest),
        }
    }
}

/// How many thresholds a value is, rounded half to even.
#[inline(always)]
pub fn count<R: Real>(value: R, threshold: R, limit: R) -> R {
    // The limit only takes off what the threshold's own rounding has added.
    let quotient = value / threshold;
    let kept = if quotient.abs() > limit { limit.copysign(quotient) } else { quotient };
    kept.round_ties_even()
}

/// The sum and the largest of magnitudes. NaN stays in the sum, and infinity in the largest.
#[inline(always)]
fn magnitudes<X: AsPrimitive<R>, R: Real>(x: &[X]) -> (f64, R) {
    let larger = |a: R, b: R| if b > a { b } else { a };
    let (mut sum, mut largest) = (0.0, [R::zero(); LANES]);
    // Short stretches are summed in lanes, and those in f64, so that long rows do not drift.
    for stretch in x.chunks(256 * LANES) {
        let (blocks, rest) = stretch.as_chunks::<LANES>();
        let mut sums = [R::zero(); LANES];
        for block in blocks {
            let sizes: [R; LANES] = array::from_fn(|i| block[i].as_().abs());
            sums = array::from_fn(|i| sums[i] + sizes[i]);
            largest = array::from_fn(|i| larger(largest[i], sizes[i]));
        }
        for value in rest {
            sums[0] = sums[0] + value.as_().abs();
            largest[0] = larger(largest[0], value.as_().abs());
        }
        sum += sums.into_iter().map(AsPrimitive::<f64>::as_).sum::<f64>();
    }
    (sum, largest.into_iter().fold(R::zero(), larger))
}
