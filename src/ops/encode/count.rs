//! From a value and its threshold to a count.

use half::{bf16, f16};
use num_traits::{AsPrimitive, Float};

use crate::dtype::Element;

/// What thresholds are computed in.
pub trait Real:
    Element
    + Float
    + AsPrimitive<i8>
    + AsPrimitive<i16>
    + AsPrimitive<i32>
    + AsPrimitive<f16>
    + AsPrimitive<bf16>
    + AsPrimitive<f32>
    + AsPrimitive<f64>
{
    fn of(value: f64) -> Self;

    /// How many thresholds this is, rounded half to even.
    fn count(self, threshold: Self, limit: Self) -> Self;

    /// Rounds a value below 2^22, half to even. Unlike a cast, this vectorises.
    fn nearest_small_integer(self) -> i32;
}

macro_rules! reals {
    ($($real:ty),+) => {$(
        impl Real for $real {
            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn count(self, threshold: Self, limit: Self) -> Self {
                // The limit only takes off what the threshold's own rounding has added.
                let quotient = self / threshold;
                let kept = if quotient.abs() > limit { limit.copysign(quotient) } else { quotient };
                kept.round_ties_even()
            }

            #[inline(always)]
            fn nearest_small_integer(self) -> i32 {
                // At this size a float's last bit is a unit, so the addition rounds.
                const OFFSET: $real = 1.5 / <$real>::EPSILON;
                (self + OFFSET).to_bits().wrapping_sub(OFFSET.to_bits()) as i32
            }
        }
    )+};
}

reals!(f32, f64);
