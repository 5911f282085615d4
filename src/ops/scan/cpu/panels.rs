//! The CPU's product of a few vectors with a square matrix that is used in every step.

use std::{array, iter};

use bytemuck::{cast_slice, cast_slice_mut};

use super::task::{Exchange, Row};
use crate::real::Real;
use crate::simd::{for_each_nonzero, vectorized_with_fma};
use crate::xla::Pool;

/// The vectors that share each read of the weights, if they are dense.
pub const SAMPLES: usize = 6;
/// The panels that a sparse vector is taken through at once.
const PANELS: usize = 4;

/// One cache line of a row.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line<T, const N: usize>([T; N]);

/// `N` columns of all rows, then the next, with zeros up to a multiple of `PANELS`.
pub struct Panels<T, const N: usize> {
    width: usize,
    lines: Vec<Line<T, N>>,
    /// If not, a zero cannot be skipped.
    is_finite: bool,
}

impl<T: Real, const N: usize> Panels<T, N> {
    pub fn new(matrix: &[T], width: usize, pool: &Pool) -> Self {
        let mut lines = vec![Line([T::zero(); N]); width.div_ceil(PANELS * N) * PANELS * width];
        pool.for_each(lines.chunks_mut(PANELS * width).enumerate(), |(task, panels)| {
            for (k, row) in matrix.chunks(width).enumerate() {
                for (panel, part) in row[task * PANELS * N..].chunks(N).take(PANELS).enumerate() {
                    panels[panel * width + k].0[..part.len()].copy_from_slice(part);
                }
            }
        });
        Self { width, lines, is_finite: matrix.iter().fold(true, |all, x| all & x.is_finite()) }
    }

    /// Each sum goes through the rows in order, so skipping zeros or not gives the same bits.
    fn multiply(&self, vectors: &[T], results: &mut [T], active: &mut Vec<(usize, T)>) {
        vectorized_with_fma(
            #[inline(always)]
            |is_wide| {
                let nonzero: usize = vectors.iter().map(|&x| usize::from(x != T::zero())).sum();
                if self.is_finite && 4 * nonzero < vectors.len() {
                    self.multiply_sparse(vectors, results, active);
                } else if is_wide {
                    self.multiply_dense::<PANELS>(vectors, results);
                } else {
                    self.multiply_dense::<1>(vectors, results);
                }
            },
        );
    }

    #[inline(always)]
    fn multiply_sparse(&self, vectors: &[T], results: &mut [T], active: &mut Vec<(usize, T)>) {
        for (vector, result) in
            iter::zip(vectors.chunks(self.width), results.chunks_mut(self.width))
        {
            active.clear();
            for_each_nonzero(vector, |k| active.push((k, vector[k])));
            for (part, first) in iter::zip(result.chunks_mut(PANELS * N), (0..).step_by(PANELS)) {
                let (panels, mut sums) = (self.panels::<PANELS>(first), [[T::zero(); N]; PANELS]);
                for &(k, value) in active.iter() {
                    for panel in 0..PANELS {
                        add_scaled(&mut sums[panel], value, &panels[panel][k]);
                    }
                }
                store(sums, part);
            }
        }
    }

    #[inline(always)]
    fn multiply_dense<const P: usize>(&self, vectors: &[T], results: &mut [T]) {
        for first in (0..self.width.div_ceil(N)).step_by(P) {
            let size = SAMPLES * self.width;
            for (some, results) in iter::zip(vectors.chunks(size), results.chunks_mut(size)) {
                match some.len() / self.width {
                    1 => self.multiply_tile::<1, P>(first, some, results),
                    2 => self.multiply_tile::<2, P>(first, some, results),
                    3 => self.multiply_tile::<3, P>(first, some, results),
                    4 => self.multiply_tile::<4, P>(first, some, results),
                    5 => self.multiply_tile::<5, P>(first, some, results),
                    _ => self.multiply_tile::<SAMPLES, P>(first, some, results),
                }
            }
        }
    }

    /// `S` vectors by `P` panels, with the sums in registers.
    #[inline(always)]
    fn multiply_tile<const S: usize, const P: usize>(
        &self,
        first: usize,
        vectors: &[T],
        results: &mut [T],
    ) {
        let (width, panels) = (self.width, self.panels::<P>(first));
        let vectors: [_; S] = array::from_fn(|sample| &vectors[sample * width..][..width]);
        let mut sums = [[[T::zero(); N]; P]; S];
        for k in 0..width {
            for sample in 0..S {
                for panel in 0..P {
                    add_scaled(&mut sums[sample][panel], vectors[sample][k], &panels[panel][k]);
                }
            }
        }
        for (result, sums) in iter::zip(results.chunks_mut(width), sums) {
            store(sums, &mut result[first * N..]);
        }
    }

    #[inline(always)]
    fn panels<const P: usize>(&self, first: usize) -> [&[Line<T, N>]; P] {
        array::from_fn(|panel| &self.lines[(first + panel) * self.width..][..self.width])
    }
}

/// The transfers of a task.
pub struct Products<'a, T, const N: usize> {
    matrices: &'a [Panels<T, N>],
    active: Vec<(usize, T)>,
}

impl<'a, T, const N: usize> Products<'a, T, N> {
    pub fn new(matrices: &'a [Panels<T, N>]) -> Self {
        Self { matrices, active: Vec::new() }
    }
}

impl<T: Real, const N: usize> Exchange for Products<'_, T, N> {
    fn transfer(&mut self, k: usize, _: usize, operands: &[Row], results: &mut [Row]) {
        let results = cast_slice_mut(results[0].get_mut());
        self.matrices[k].multiply(cast_slice(operands[0].get()), results, &mut self.active);
    }
}

#[inline(always)]
fn add_scaled<T: Real, const N: usize>(sums: &mut [T; N], scale: T, line: &Line<T, N>) {
    for (sum, weight) in iter::zip(sums, line.0) {
        *sum = scale.mul_add(weight, *sum);
    }
}

/// As many as have a place.
#[inline(always)]
fn store<T: Real, const N: usize, const P: usize>(sums: [[T; N]; P], results: &mut [T]) {
    match results.get_mut(..P * N) {
        Some(whole) => whole.copy_from_slice(sums.as_flattened()),
        None => results.copy_from_slice(&sums.as_flattened()[..results.len()]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tile_gives_the_plain_product() {
        let (width, samples) = (70, 11);
        let weight = |row: usize, column: usize| ((row * 7 + column * 3) % 11) as f32;
        let line = |k: usize| Line(array::from_fn(|i| weight(k % width, k / width * 16 + i)));
        let lines = (0..2 * PANELS * width).map(line).collect();
        let panels = Panels::<f32, 16> { width, lines, is_finite: true };
        let vectors = Vec::from_iter((0..samples * width).map(|k| (k % 3) as f32));
        let sum = |k: usize| {
            (0..width).map(|row| vectors[k / width * width + row] * weight(row, k % width)).sum()
        };
        let mut results = [(); 3].map(|()| vec![0.0; vectors.len()]);
        panels.multiply_sparse(&vectors, &mut results[0], &mut Vec::new());
        panels.multiply_dense::<1>(&vectors, &mut results[1]);
        panels.multiply_dense::<PANELS>(&vectors, &mut results[2]);
        assert_eq!(results, [(); 3].map(|()| (0..vectors.len()).map(sum).collect::<Vec<f32>>()));
    }
}
