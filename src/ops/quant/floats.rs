//! Floats times INT8 weights on CPU. A piece of a row of weights is scaled on the stack, and used
//! for several rows.

use std::{array, hint::black_box, iter};

use num_traits::AsPrimitive;

use super::weights::{OUTPUTS, ROWS, Weights};
use crate::ops::pieces::pieces;
use crate::real::Real;
use crate::simd::vectorized;

const PIECE: usize = 1024;
const LANES: usize = 32;

/// From this many rows it pays to transpose the weights, so that one vector holds neighbouring
/// outputs.
const TRANSPOSE_FROM_ROWS: usize = 24;
const TRANSPOSED_PIECE: usize = 128;

/// Fills a slice from a position in a row.
type Read<'a, R> = &'a dyn Fn(usize, usize, &mut [R]);

/// Adds to the totals of each row.
pub fn multiply<R: Real>(read: Read<R>, weights: Weights<R>, totals: &mut [[R; OUTPUTS]])
where
    i8: AsPrimitive<R>,
{
    if totals.len() >= TRANSPOSE_FROM_ROWS {
        return multiply_transposed(read, weights, totals);
    }
    for (i, totals) in totals.chunks_mut(ROWS).enumerate() {
        multiply_few(&|row, start, staged| read(i * ROWS + row, start, staged), weights, totals);
    }
}

fn multiply_transposed<R: Real>(read: Read<R>, weights: Weights<R>, totals: &mut [[R; OUTPUTS]])
where
    i8: AsPrimitive<R>,
{
    let shape = weights.shape;
    let (mut transposed, mut inputs) =
        ([[R::zero(); OUTPUTS]; TRANSPOSED_PIECE], [[R::zero(); TRANSPOSED_PIECE]; 2]);
    for piece in pieces(0..shape.width, TRANSPOSED_PIECE) {
        let (first_group, skipped) = (piece.start / shape.group, piece.start % shape.group);
        for output in 0..shape.outputs {
            let ((values, scales), scaled) = (weights.row(output), &mut inputs[0]);
            scale(&values[piece.clone()], &scales[first_group..], shape.group, skipped, scaled);
            iter::zip(&mut transposed, scaled)
                .for_each(|(column, weight)| column[output] = *weight);
        }
        for (i, totals) in totals.chunks_mut(2).enumerate() {
            for (row, input) in inputs[..totals.len()].iter_mut().enumerate() {
                read(2 * i + row, piece.start, input);
            }
            vectorized(
                #[inline(always)]
                || {
                    let (mut first, mut second) = ([R::zero(); OUTPUTS], [R::zero(); OUTPUTS]);
                    for (column, (&a, &b)) in
                        iter::zip(&transposed[..piece.len()], iter::zip(&inputs[0], &inputs[1]))
                    {
                        for o in 0..OUTPUTS {
                            first[o] = first[o] + column[o] * a;
                            second[o] = second[o] + column[o] * b;
                        }
                    }
                    for (totals, sums) in iter::zip(totals, black_box(&[first, second])) {
                        iter::zip(totals, sums).for_each(|(total, &sum)| *total = *total + sum);
                    }
                },
            );
        }
    }
}

fn multiply_few<R: Real>(read: Read<R>, weights: Weights<R>, totals: &mut [[R; OUTPUTS]])
where
    i8: AsPrimitive<R>,
{
    let shape = weights.shape;
    let (mut inputs, mut scaled) = ([[R::zero(); PIECE]; ROWS], [R::zero(); PIECE]);
    for piece in pieces(0..shape.width, PIECE) {
        let scaled = &mut scaled[..piece.len()];
        for (row, input) in inputs[..totals.len()].iter_mut().enumerate() {
            read(row, piece.start, input);
        }
        let (first_group, skipped) = (piece.start / shape.group, piece.start % shape.group);
        vectorized(
            #[inline(always)]
            || {
                for output in 0..shape.outputs {
                    let (values, scales) = weights.row(output);
                    scale(
                        &values[piece.clone()],
                        &scales[first_group..],
                        shape.group,
                        skipped,
                        scaled,
                    );
                    for (totals, input) in iter::zip(&mut *totals, &inputs) {
                        totals[output] = totals[output] + dot(scaled, &input[..scaled.len()]);
                    }
                }
            },
        );
    }
}

/// The first group began `skipped` values earlier.
#[inline(always)]
fn scale<R: Real>(values: &[i8], scales: &[R], group: usize, skipped: usize, scaled: &mut [R])
where
    i8: AsPrimitive<R>,
{
    let (mut start, mut end) = (0, group - skipped);
    for &scale in scales {
        let part = start..end.min(values.len());
        iter::zip(&mut scaled[part.clone()], &values[part]).for_each(|(w, v)| *w = v.as_() * scale);
        if end >= values.len() {
            break;
        }
        (start, end) = (end, end + group);
    }
}

#[inline(always)]
fn dot<R: Real>(a: &[R], b: &[R]) -> R {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [R::zero(); LANES];
    for (a, b) in iter::zip(a, b) {
        for i in 0..LANES {
            sums[i] = sums[i] + a[i] * b[i];
        }
    }
    // Otherwise the compiler lays out the loop to suit what follows, and it runs five times slower.
    let sums = black_box(sums);
    let eight: [R; 8] = array::from_fn(|i| (sums[i] + sums[i + 8]) + (sums[i + 16] + sums[i + 24]));
    let rest = iter::zip(a_rest, b_rest).map(|(&a, &b)| a * b);
    eight.into_iter().chain(rest).fold(R::zero(), |sum, term| sum + term)
}
