//! The vector operations of an integer dot product, which the compiler does not find by itself.

use std::array;

use super::{BLOCK, PANEL_OUTPUTS, Panel};

/// A value of such a type shows that the processor can run its methods.
pub trait Lanes: Copy {
    /// 16 of i16.
    type Shorts: Copy;
    /// 8 of i32.
    type Sums: Copy;
    /// 8 of f32.
    type Totals: Copy;
    /// A block of weights.
    type Block: Copy;

    fn load_block(self, weights: &[i8; BLOCK]) -> Self::Block;
    fn multiply_compressed(self, counts: &[i16; BLOCK], weights: &Self::Block) -> Self::Sums;
    /// Adds the scaled products of a compressed block, less the counts set aside.
    fn add_panel(self, counts: &[i16; BLOCK], panel: &Panel, totals: &mut [f32; PANEL_OUTPUTS]);
    fn no_sums(self) -> Self::Sums;
    fn load(self, values: &[i16; 16]) -> Self::Shorts;
    fn widen(self, values: &[i8; 16]) -> Self::Shorts;
    /// Multiplies, and adds the products in pairs.
    fn multiply(self, a: Self::Shorts, b: Self::Shorts) -> Self::Sums;
    fn add(self, a: Self::Sums, b: Self::Sums) -> Self::Sums;
    fn zeros(self) -> Self::Totals;
    fn add_scaled(self, totals: Self::Totals, sums: Self::Sums, scale: f32) -> Self::Totals;
    fn total(self, totals: Self::Totals) -> f32;
}

/// Work that is compiled once for each kind of lanes. `run`, and what it calls in its loops, must
/// be `#[inline(always)]`.
pub trait Task {
    fn run(self, lanes: impl Lanes);
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Lanes for Portable {
    type Shorts = [i16; 16];
    type Sums = [i32; 8];
    type Totals = [f32; 8];
    type Block = [i8; BLOCK];

    #[inline(always)]
    fn load_block(self, weights: &[i8; BLOCK]) -> Self::Block {
        *weights
    }

    #[inline(always)]
    fn multiply_compressed(self, counts: &[i16; BLOCK], weights: &Self::Block) -> Self::Sums {
        let pairs: [_; BLOCK / 2] = array::from_fn(|i| counts[i].to_ne_bytes());
        [dot(pairs.as_flattened(), weights), 0, 0, 0, 0, 0, 0, 0]
    }

    #[inline(always)]
    fn add_panel(self, counts: &[i16; BLOCK], panel: &Panel, totals: &mut [f32; PANEL_OUTPUTS]) {
        let mut sums = [0; PANEL_OUTPUTS];
        for place in 0..BLOCK {
            let count = i32::from(counts[place / 2].to_ne_bytes()[place % 2] as i8);
            sums.iter_mut()
                .zip(panel.column(place))
                .for_each(|(sum, weight)| *sum += weight * count);
        }
        for ((total, sum), scale) in totals.iter_mut().zip(sums).zip(&panel.scales) {
            *total += sum as f32 * scale;
        }
    }

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        [0; 8]
    }

    #[inline(always)]
    fn load(self, values: &[i16; 16]) -> Self::Shorts {
        *values
    }

    #[inline(always)]
    fn widen(self, values: &[i8; 16]) -> Self::Shorts {
        array::from_fn(|i| values[i].into())
    }

    #[inline(always)]
    fn multiply(self, a: Self::Shorts, b: Self::Shorts) -> Self::Sums {
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        array::from_fn(|i| product(2 * i) + product(2 * i + 1))
    }

    #[inline(always)]
    fn add(self, a: Self::Sums, b: Self::Sums) -> Self::Sums {
        array::from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn zeros(self) -> Self::Totals {
        [0.0; 8]
    }

    #[inline(always)]
    fn add_scaled(self, totals: Self::Totals, sums: Self::Sums, scale: f32) -> Self::Totals {
        array::from_fn(|i| totals[i] + sums[i] as f32 * scale)
    }

    #[inline(always)]
    fn total(self, totals: Self::Totals) -> f32 {
        totals.iter().sum()
    }
}

/// On its own, this is a loop that the compiler vectorises.
#[inline(never)]
fn dot(counts: &[u8], weights: &[i8]) -> i32 {
    counts.iter().zip(weights).map(|(&count, &w)| i32::from(count as i8) * i32::from(w)).sum()
}
