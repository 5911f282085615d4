//! The floats that CPU kernels compute in, with arithmetic that vectorises.

use bytemuck::Pod;
use half::{bf16, f16};
use num_traits::{AsPrimitive, Float};

use crate::dtype::Element;
use crate::xla::Relaxed;

pub trait Real:
    Element
    + Pod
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

    /// A NaN stays one, and a NaN bound makes one.
    #[inline(always)]
    fn clipped(self, [low, high]: [Self; 2]) -> Self {
        let value = if self >= low || self.is_nan() { self } else { low };
        if value <= high || value.is_nan() { value } else { high }
    }
}

macro_rules! conversions {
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

impl Real for f32 {
    conversions!();
}

impl Real for f64 {
    conversions!();
}
