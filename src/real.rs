//! The floats that CPU kernels compute in, with arithmetic that vectorises.

use std::f32::consts::LOG2_E;

use half::{bf16, f16};
use num_traits::{AsPrimitive, Float};

use crate::dtype::Element;
use crate::xla::Relaxed;

pub trait Real:
    Element
    + Float
    + Relaxed
    + From<f32>
    + AsPrimitive<f16>
    + AsPrimitive<bf16>
    + AsPrimitive<f32>
    + AsPrimitive<f64>
{
    fn of(value: impl AsPrimitive<f32> + AsPrimitive<f64>) -> Self;

    fn round_ties_even(self) -> Self;

    /// Rounds a value below 2^22, half to even. Unlike a cast, this vectorises.
    fn nearest_small_integer(self) -> i32;

    /// `exp(x)` and `exp(x) - 1`. For f32 it has no call and no branch.
    fn exponentials(self) -> [Self; 2];

    #[inline(always)]
    fn flag(is_set: bool) -> Self {
        if is_set { Self::one() } else { Self::zero() }
    }

    /// A NaN stays one, and a NaN bound makes one.
    #[inline(always)]
    fn clipped(self, [low, high]: [Self; 2]) -> Self {
        let value = if self >= low || self.is_nan() { self } else { low };
        if value <= high || value.is_nan() { value } else { high }
    }
}

macro_rules! roundings {
    () => {
        #[inline(always)]
        fn of(value: impl AsPrimitive<f32> + AsPrimitive<f64>) -> Self {
            value.as_()
        }

        #[inline(always)]
        fn round_ties_even(self) -> Self {
            self.round_ties_even()
        }

        #[inline(always)]
        fn nearest_small_integer(self) -> i32 {
            // At this size a float's last bit is a unit, so the addition rounds.
            let offset = 1.5 / Self::EPSILON;
            (self + offset).to_bits().wrapping_sub(offset.to_bits()) as i32
        }
    };
}

impl Real for f64 {
    roundings!();

    #[inline(always)]
    fn exponentials(self) -> [Self; 2] {
        [self.exp(), self.exp_m1()]
    }
}

impl Real for f32 {
    roundings!();

    #[inline(always)]
    fn exponentials(self) -> [Self; 2] {
        // Adding this leaves the nearest whole number in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // The first has so few bits that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        const FACTORIALS: [f32; 6] = [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0];

        let x = self.clamp(-104.0, 89.0);
        let shifted = x * LOG2_E + ROUNDER;
        let (whole, power) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()));
        let rest = x - whole * LN_2[0] - whole * LN_2[1];
        let series = FACTORIALS.iter().fold(0.0, |sum, factorial| (sum + 1.0 / factorial) * rest);
        let growth = rest + rest * series;
        // In two factors, since the whole power of two may not be a normal float.
        let half = (power as i32 >> 1) as u32;
        let [a, b] =
            [half, power.wrapping_sub(half)].map(|n| Self::from_bits(n.wrapping_add(127) << 23));
        let exp = (growth + 1.0) * a * b;
        [exp, if x > 20.0 { exp } else { growth * (a * b) + (a * b - 1.0) }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exponentials_are_within_two_roundings() {
        let wide = (-87_000..88_700).map(|i| i as f32 / 1000.0);
        let tiny = (1..120).flat_map(|n| [0.7, -0.7].map(|x| x * 0.5f32.powi(n)));
        for x in wide.chain(tiny) {
            for (got, exact) in x.exponentials().into_iter().zip(f64::from(x).exponentials()) {
                assert!((f64::from(got) - exact).abs() <= 2.4e-7 * exact.abs(), "at {x}: {got}");
            }
        }
        assert_eq!(f32::NEG_INFINITY.exponentials(), [0.0, -1.0]);
        assert_eq!(88.8f32.exponentials(), [f32::INFINITY; 2]);
        assert!(f32::NAN.exponentials().iter().all(|x| x.is_nan()));
    }
}
