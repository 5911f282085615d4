//! The arithmetic of the CPU kernels.

use crate::dtype::{Bool, Element};

/// A type that products are summed in. Integers wrap, as they do in XLA and on the GPU.
pub trait Sum: Element + From<u8> {
    /// What stands for a result of bad input.
    const SPOILED: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn is_nan(self) -> bool;

    /// This or zero, by masking: for floats the compiler turns a select back into a branch.
    fn or_zero(self, keep: bool) -> Self;
}

macro_rules! float_sums {
    ($($float:ty: $bits:ty),+) => {$(
        impl Sum for $float {
            const SPOILED: Self = Self::NAN;
            fn plus(self, other: Self) -> Self { self + other }
            fn times(self, other: Self) -> Self { self * other }
            fn is_nan(self) -> bool { self.is_nan() }
            fn or_zero(self, keep: bool) -> Self {
                Self::from_bits(self.to_bits() & <$bits>::from(keep).wrapping_neg())
            }
        }
    )+};
}

float_sums!(f32: u32, f64: u64);

impl Sum for i32 {
    const SPOILED: Self = Self::MIN;

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn is_nan(self) -> bool {
        false
    }

    fn or_zero(self, keep: bool) -> Self {
        self * Self::from(keep)
    }
}

/// Spikes are bools, or already have the type of the sum.
pub trait Spike<A: Sum>: Element {
    /// `weight` times this spike, given that it is active.
    fn scale(self, weight: A) -> A;

    fn value(self) -> A;

    fn is_active(self) -> bool {
        self != Self::default()
    }

    /// Zero for a silent spike, even if `weight` is NaN. No branch, since spikes defeat prediction.
    fn scale_or_zero(self, weight: A) -> A {
        self.scale(weight).or_zero(self.is_active())
    }
}

impl<A: Sum> Spike<A> for Bool {
    fn scale(self, weight: A) -> A {
        weight
    }

    fn value(self) -> A {
        // The compiler turns a conversion into a branch.
        [A::from(0), A::from(1)][usize::from(self.0 != 0)]
    }
}

impl<A: Sum> Spike<A> for A {
    fn scale(self, weight: A) -> A {
        self.times(weight)
    }

    fn value(self) -> A {
        self
    }
}

pub fn count_active<S: Element>(spikes: &[S]) -> usize {
    // In bytes, so that it vectorises.
    let count = |some: &[S]| some.iter().map(|&spike| u8::from(spike != S::default())).sum::<u8>();
    spikes.chunks(128).map(|some| usize::from(count(some))).sum()
}

/// Estimated from some blocks of the spikes, which must not be empty.
pub fn active_thousandths<S: Element>(spikes: &[S]) -> usize {
    const BLOCK: usize = 64;
    const SAMPLED: usize = 64;
    let (blocks, _) = spikes.as_chunks::<BLOCK>();
    if blocks.len() <= SAMPLED {
        return 1000 * count_active(spikes) / spikes.len();
    }
    // Multiples of the golden ratio keep step with no layout of the spikes.
    let place = |i: usize| (i as f64 * 0.618_033_988_75).fract() * blocks.len() as f64;
    let active: usize = (0..SAMPLED).map(|i| count_active(&blocks[place(i) as usize])).sum();
    1000 * active / (SAMPLED * BLOCK)
}
