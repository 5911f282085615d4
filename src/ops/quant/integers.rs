//! Counts times INT8 weights on CPU, summed exactly within a span and scaled once for it.

use std::{array, ops::Range};

use super::cpu::{OUTPUTS, Totals, Weights, pieces};
use crate::simd::{Lanes, Portable, Task, with_best_lanes};

const STEP: usize = 16;
/// Short enough that sums cannot overflow.
const SPAN: usize = 128;
/// Counts that stay in the first cache while the weights pass.
const CACHED_COUNTS: usize = 8192;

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

/// Adds to the totals of each row of `counts`.
pub fn multiply<C: Count>(
    counts: &[C],
    weights: Weights<f32>,
    totals: &mut Totals<f32>,
    is_portable: bool,
) {
    let product = Product { counts, weights, totals };
    if is_portable { product.run(Portable) } else { with_best_lanes(product) }
}

struct Product<'a, C> {
    counts: &'a [C],
    weights: Weights<'a, f32>,
    totals: &'a mut Totals<f32>,
}

impl<C: Count> Task for Product<'_, C> {
    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        match self.counts.len() / self.weights.shape.width {
            1 => self.run_rows::<1>(lanes),
            2 => self.run_rows::<2>(lanes),
            3 => self.run_rows::<3>(lanes),
            _ => self.run_rows::<4>(lanes),
        }
    }
}

impl<C: Count> Product<'_, C> {
    #[inline(always)]
    fn run_rows<const R: usize>(self, lanes: impl Lanes) {
        let shape = self.weights.shape;
        let rows: [_; R] = array::from_fn(|row| &self.counts[row * shape.width..][..shape.width]);
        for piece in pieces(0..shape.width, (CACHED_COUNTS / R).next_multiple_of(SPAN)) {
            for output in (0..shape.outputs).step_by(2) {
                // An odd last output is done twice, and its twin's total is never used.
                let pair = [output, (output + 1).min(shape.outputs - 1)];
                let pair = [self.weights.row(pair[0]), self.weights.row(pair[1])];
                let added = dots(lanes, rows, pair, piece.clone(), shape.group);
                for (totals, added) in self.totals.iter_mut().zip(added) {
                    totals[output] += added[0];
                    totals[output + 1] += added[1];
                }
            }
        }
    }
}

const _: () = assert!(OUTPUTS.is_multiple_of(2));

/// The products of each row with two outputs' values and scales, over a piece of the width.
#[inline(always)]
fn dots<L: Lanes, C: Count, const R: usize>(
    lanes: L,
    rows: [&[C]; R],
    pair: [(&[i8], &[f32]); 2],
    piece: Range<usize>,
    group: usize,
) -> [[f32; 2]; R] {
    let (mut totals, mut rests) = ([[lanes.zeros(); 2]; R], [[0.0; 2]; R]);
    let (mut start, mut index) = (piece.start, piece.start / group);
    while start < piece.end {
        let scales = [pair[0].1[index], pair[1].1[index]];
        let left = ((index + 1) * group).min(piece.end) - start;
        let values = [pair[0].0, pair[1].0];
        if left >= SPAN {
            add_span::<L, C, R, { SPAN / STEP }>(lanes, rows, values, start, scales, &mut totals);
            start += SPAN;
        } else if left >= 2 * STEP {
            add_span::<L, C, R, 2>(lanes, rows, values, start, scales, &mut totals);
            start += 2 * STEP;
        } else if left >= STEP {
            add_span::<L, C, R, 1>(lanes, rows, values, start, scales, &mut totals);
            start += STEP;
        } else {
            for i in 0..2 * R {
                let term = |k: usize| rows[i / 2][k].into() * i32::from(values[i % 2][k]);
                rests[i / 2][i % 2] +=
                    (start..start + left).map(term).sum::<i32>() as f32 * scales[i % 2];
            }
            start += left;
        }
        index += usize::from(start == (index + 1) * group);
    }
    for i in 0..2 * R {
        let parts = lanes.to_array(totals[i / 2][i % 2]);
        let four: [f32; 4] = array::from_fn(|i| parts[i] + parts[i + 4]);
        rests[i / 2][i % 2] += (four[0] + four[2]) + (four[1] + four[3]);
    }
    rests
}

#[inline(always)]
fn add_span<L: Lanes, C: Count, const R: usize, const STEPS: usize>(
    lanes: L,
    rows: [&[C]; R],
    values: [&[i8]; 2],
    start: usize,
    scales: [f32; 2],
    totals: &mut [[L::Totals; 2]; R],
) {
    let counts: [&[[C; STEP]; STEPS]; R] = array::from_fn(|row| steps(rows[row], start));
    let values: [&[[i8; STEP]; STEPS]; 2] = [steps(values[0], start), steps(values[1], start)];
    let zero = lanes.load(&[0; STEP]);
    let mut sums = [[lanes.multiply(zero, zero); 2]; R];
    for step in 0..STEPS {
        let weights = [lanes.widen(&values[0][step]), lanes.widen(&values[1][step])];
        for row in 0..R {
            let counts = C::load(lanes, &counts[row][step]);
            for (sum, weights) in sums[row].iter_mut().zip(weights) {
                *sum = lanes.add(*sum, lanes.multiply(counts, weights));
            }
        }
    }
    for i in 0..2 * R {
        totals[i / 2][i % 2] =
            lanes.add_scaled(totals[i / 2][i % 2], sums[i / 2][i % 2], scales[i % 2]);
    }
}

#[inline(always)]
fn steps<T, const STEPS: usize>(row: &[T], start: usize) -> &[[T; STEP]; STEPS] {
    row[start..start + STEPS * STEP].as_chunks().0.try_into().expect("it has that many steps")
}
