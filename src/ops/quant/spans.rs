//! The CPU kernel for any counts of 16 bits, and any groups.

use std::{array, iter, ops::Range};

use super::arguments::Shape;
use super::weights::{OUTPUTS, Totals, Weights};
use crate::simd::{BLOCK, Lanes, Task};

const STEP: usize = 16;

pub trait Count: Copy + Into<i32> {
    fn load<L: Lanes>(lanes: L, counts: &[Self; STEP]) -> L::Shorts;
}

impl Count for i8 {
    #[inline(always)]
    fn load<L: Lanes>(lanes: L, counts: &[Self; STEP]) -> L::Shorts {
        lanes.widen(counts)
    }
}

impl Count for i16 {
    #[inline(always)]
    fn load<L: Lanes>(lanes: L, counts: &[Self; STEP]) -> L::Shorts {
        lanes.load(counts)
    }
}

/// A span is within one group, and short enough that sums cannot overflow.
pub struct Spans<'a, C, const R: usize> {
    pub counts: [&'a [C]; R],
    pub part: Range<usize>,
    pub weights: Weights<'a, f32>,
    pub totals: &'a mut Totals<f32>,
}

// Outputs go in pairs. An odd last one is done twice, and its twin's total is never used.
const _: () = assert!(OUTPUTS.is_multiple_of(2));

impl<C: Count, const R: usize> Task for Spans<'_, C, R> {
    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        let Shape { outputs, group, .. } = self.weights.shape;
        let first_group = self.part.start / group;
        for output in (0..outputs).step_by(2) {
            let (first, second) =
                (self.weights.row(output), self.weights.row((output + 1).min(outputs - 1)));
            let (mut start, mut index) = (self.part.start, first_group);
            let (mut vectors, mut rests) = ([[lanes.zeros(); 2]; R], [[0.0; 2]; R]);
            while start < self.part.end {
                let (values, scales) = ([first.0, second.0], [first.1[index], second.1[index]]);
                let end = ((index + 1) * group).min(self.part.end).min(start + BLOCK);
                let rest = end - (end - start) % STEP;
                let sums = multiply(lanes, self.counts, values, start..rest);
                for i in 0..2 * R {
                    vectors[i / 2][i % 2] =
                        lanes.add_scaled(vectors[i / 2][i % 2], sums[i / 2][i % 2], scales[i % 2]);
                }
                for i in 0..if rest < end { 2 * R } else { 0 } {
                    let pairs =
                        iter::zip(&self.counts[i / 2][rest..end], &values[i % 2][rest..end]);
                    let sum: i32 = pairs.map(|(&count, &w)| count.into() * i32::from(w)).sum();
                    rests[i / 2][i % 2] += sum as f32 * scales[i % 2];
                }
                (start, index) = (end, index + usize::from(end == (index + 1) * group));
            }
            for i in 0..2 * R {
                self.totals[i / 2][output + i % 2] +=
                    lanes.total(vectors[i / 2][i % 2]) + rests[i / 2][i % 2];
            }
        }
    }
}

/// Over whole steps.
#[inline(always)]
fn multiply<L: Lanes, C: Count, const R: usize>(
    lanes: L,
    counts: [&[C]; R],
    values: [&[i8]; 2],
    span: Range<usize>,
) -> [[L::Sums; 2]; R] {
    let steps = span.len() / STEP;
    let counts: [_; R] = array::from_fn(|row| &counts[row][span.start..].as_chunks().0[..steps]);
    let values: [_; 2] = array::from_fn(|i| &values[i][span.start..].as_chunks().0[..steps]);
    let mut sums = [[lanes.no_sums(); 2]; R];
    for step in 0..steps {
        let weights = [lanes.widen(&values[0][step]), lanes.widen(&values[1][step])];
        for row in 0..R {
            let counts = C::load(lanes, &counts[row][step]);
            for (sum, weights) in sums[row].iter_mut().zip(weights) {
                *sum = lanes.add(*sum, lanes.multiply(counts, weights));
            }
        }
    }
    sums
}
