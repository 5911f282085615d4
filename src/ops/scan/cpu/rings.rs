//! The transfers of a task's samples through sparse matrices.

use std::ops::Range;
use std::{array, iter, mem};

use bytemuck::{cast_slice, cast_slice_mut};

use super::task::{Exchange, Row};
use crate::ops::scan::wiring::{Kind, Ring, Transfer, Wiring};
use crate::program::BLOCK;
use crate::real::Real;
use crate::simd::{for_each_bit, for_each_nonzero, prefetch, vectorized_with_fma};
use crate::xla::Pool;

/// So many sums hide the latency of an addition.
const DEPTH: usize = 4;

/// The arrays of a transfer. All but the slots are empty if it has no entries.
pub struct Matrix<'a, T> {
    pub slots: &'a [i32],
    pub weights: &'a [T],
    pub places: &'a [u32],
    pub indptr: &'a [i32],
}

impl<T> Matrix<'_, T> {
    /// Traced offsets are unchecked, so they are clamped.
    #[inline(always)]
    fn row(&self, source: usize) -> Range<usize> {
        let [first, end] = [0, 1].map(|k| self.indptr[source + k].max(0) as usize);
        let end = end.min(self.places.len());
        first.min(end)..end
    }
}

/// From an entry's place, counted from the current slot, to one in the ring. -1 stays outside.
#[inline(always)]
fn turned<const TURNS: bool>(place: u32, start: usize, places: usize) -> usize {
    let place = place as usize;
    if TURNS { (place + start).min((place + start).wrapping_sub(places)) } else { place }
}

fn lanes<T: Real, const L: usize>(row: &mut Row) -> &mut [[T; L]] {
    cast_slice_mut::<_, T>(row.get_mut()).as_chunks_mut().0
}

/// `L` samples lie side by side: one forward, and backward as many as share a read of an entry.
pub struct Rings<'a, T, const L: usize> {
    wiring: &'a Wiring,
    matrices: &'a [Matrix<'a, T>],
    width: usize,
    samples: usize,
    pooled: usize,
    /// It shares out a backward step's rows in so many parts.
    pool: (&'a Pool<'a>, usize),
    pulled: Vec<[T; L]>,
    /// For each ring, the places of one group of samples after another.
    sums: Vec<Row>,
    /// For each transfer, this task's pools if it learns.
    gradients: Vec<&'a mut [T]>,
}

impl<'a, T: Real, const L: usize> Rings<'a, T, L> {
    /// `first` has this task's part of each ring that is not private.
    pub fn new(
        wiring: &'a Wiring,
        matrices: &'a [Matrix<'a, T>],
        [samples, width, pooled]: [usize; 3],
        pool: (&'a Pool<'a>, usize),
        first: impl Iterator<Item = &'a [T]>,
        mut gradients: Vec<&'a mut [T]>,
    ) -> Self {
        let zeros = |ring: &Ring| Row::new(T::DTYPE, samples.next_multiple_of(L) * ring.places());
        let sums = wiring.rings.iter().map(zeros).collect();
        gradients.iter_mut().for_each(|own| own.fill(T::zero()));
        let pulled = vec![[T::zero(); L]; width];
        let mut own =
            Self { wiring, matrices, width, samples, pooled, pool, pulled, sums, gradients };
        for ((places, sums), given) in own.given().zip(first) {
            for (sample, values) in given.chunks(places).enumerate() {
                let sums = &mut sums[sample / L * places..];
                iter::zip(sums, values).for_each(|(sum, &value)| sum[sample % L] = value);
            }
        }
        own
    }

    pub fn finish(mut self, last: Vec<&mut [T]>) {
        for ((places, sums), last) in self.given().zip(last) {
            for (sample, values) in last.chunks_mut(places).enumerate() {
                let sums = &sums[sample / L * places..];
                iter::zip(sums, values).for_each(|(sum, value)| *value = sum[sample % L]);
            }
        }
    }

    fn given(&mut self) -> impl Iterator<Item = (usize, &mut [[T; L]])> {
        let rings = iter::zip(&self.wiring.rings, &mut self.sums);
        rings.filter(|(ring, _)| !ring.is_private).map(|(ring, sums)| (ring.places(), lanes(sums)))
    }
}

impl<T: Real, const L: usize> Exchange for Rings<'_, T, L> {
    fn transfer(&mut self, k: usize, row: usize, operands: &[Row], results: &mut [Row]) {
        let (Transfer { kind, width: own, ring }, matrix) =
            (self.wiring.transfers[k], &self.matrices[k]);
        let (sums, ring, width) =
            (lanes::<T, L>(&mut self.sums[ring]), self.wiring.rings[ring], self.width);
        let slot = (matrix.slots[row] as usize).min(ring.slots - 1);
        // One thread needs no second slot.
        let start = if ring.is_private { 0 } else { slot * ring.targets };
        for (first, sums) in (0..self.samples).step_by(L).zip(sums.chunks_mut(ring.places())) {
            let group = first * width..self.samples.min(first + L) * width;
            let operand =
                |k: usize| operands.get(k).map_or(&[][..], |x| &cast_slice(x.get())[group.clone()]);
            let result: &mut [T] = results
                .first_mut()
                .map_or(&mut [], |x| &mut cast_slice_mut(x.get_mut())[group.clone()]);
            let current = &mut sums[start..][..ring.targets];
            match kind {
                Kind::Deliver => {
                    let sums = &mut sums.as_flattened_mut()[..ring.reach().end];
                    let deliver = if start == 0 { deliver::<T, false> } else { deliver::<T, true> };
                    deliver(matrix, start, &operand(0)[..own], sums);
                }
                Kind::Take => {
                    result[..ring.targets].copy_from_slice(current.as_flattened());
                    current.fill([T::zero(); L]);
                }
                Kind::Put => {
                    for (lane, values) in operand(0).chunks(width).enumerate() {
                        iter::zip(&mut *current, values).for_each(|(sum, &x)| sum[lane % L] = x);
                    }
                }
                _ => {
                    let step = Pull {
                        matrix,
                        start,
                        sums: &sums[..ring.reach().end],
                        width,
                        needs: operand(0),
                        spikes: operand(1),
                        gradients: T::share(self.gradients[k]),
                        pools: array::from_fn(|lane| (first + lane) / self.pooled),
                    };
                    let (pool, parts) = self.pool;
                    let rows = own.div_ceil(parts).max(1);
                    pool.for_each(
                        self.pulled[..own].chunks_mut(rows).enumerate(),
                        |(part, pulled)| {
                            vectorized_with_fma(
                                #[inline(always)]
                                |_| match start {
                                    0 => step.rows::<false>(part * rows, pulled),
                                    _ => step.rows::<true>(part * rows, pulled),
                                },
                            )
                        },
                    );
                    for (lane, result) in result.chunks_mut(width).enumerate() {
                        iter::zip(result, &self.pulled[..own])
                            .for_each(|(x, sums)| *x = sums[lane % L]);
                    }
                }
            }
        }
    }
}

fn deliver<T: Real, const TURNS: bool>(
    matrix: &Matrix<T>,
    start: usize,
    spikes: &[T],
    sums: &mut [T],
) {
    let mut add = |(entries, size): (Range<usize>, T)| {
        let count = sums.len();
        for (&place, &weight) in
            iter::zip(&matrix.places[entries.clone()], &matrix.weights[entries])
        {
            if let Some(sum) = sums.get_mut(turned::<TURNS>(place, start, count)) {
                *sum = *sum + weight * size;
            }
        }
    };
    // A row is fetched while the one before is added.
    let mut waiting = (0..0, T::zero());
    for_each_nonzero(spikes, |source| {
        let entries = matrix.row(source);
        for entry in entries.clone().step_by(16).take(8) {
            prefetch(&matrix.places[entry]);
            prefetch(&matrix.weights[entry]);
        }
        add(mem::replace(&mut waiting, (entries, spikes[source])));
    });
    add(waiting);
}

/// One backward step of one matrix, for a group of samples.
struct Pull<'a, T: Real, const L: usize> {
    matrix: &'a Matrix<'a, T>,
    start: usize,
    sums: &'a [[T; L]],
    /// Of each sample in the next two.
    width: usize,
    needs: &'a [T],
    spikes: &'a [T],
    gradients: &'a [T::Cell],
    pools: [usize; L],
}

impl<T: Real, const L: usize> Pull<'_, T, L> {
    #[inline(always)]
    fn rows<const TURNS: bool>(&self, first: usize, pulled: &mut [[T; L]]) {
        for (pulled, first) in iter::zip(pulled.chunks_mut(BLOCK), (first..).step_by(BLOCK)) {
            let [needs, spikes] = [self.needs, self.spikes].map(
                #[inline(always)]
                |values| {
                    // For each source, a bit for each sample.
                    let mut masks = [0u32; BLOCK];
                    for (lane, values) in values.chunks(self.width).enumerate() {
                        let pairs = iter::zip(&mut masks, &values[first..][..pulled.len()]);
                        pairs.for_each(|(mask, &x)| *mask |= u32::from(x != T::zero()) << lane);
                    }
                    masks
                },
            );
            for (k, pulled) in pulled.iter_mut().enumerate() {
                *pulled = self.row::<TURNS>(first + k, needs[k] != 0, spikes[k]);
            }
        }
    }

    #[inline(always)]
    fn row<const TURNS: bool>(&self, source: usize, is_needed: bool, fired: u32) -> [T; L] {
        let entries = self.matrix.row(source);
        let gradients = |lane: usize| {
            &self.gradients[self.pools[lane] * self.matrix.places.len()..][entries.clone()]
        };
        for_each_bit(fired.into(), |lane| {
            gradients(lane).iter().step_by(16).take(8).for_each(prefetch)
        });
        let sum = if is_needed { self.sum::<TURNS>(entries.clone()) } else { [T::zero(); L] };
        for_each_bit(
            fired.into(),
            #[inline(always)]
            |lane| {
                let size = self.spikes[lane * self.width + source];
                for (&place, cell) in
                    iter::zip(&self.matrix.places[entries.clone()], gradients(lane))
                {
                    if let Some(values) = self.at::<TURNS>(place) {
                        size.mul_add(values[lane % L], T::load(cell)).store(cell);
                    }
                }
            },
        );
        sum
    }

    #[inline(always)]
    fn at<const TURNS: bool>(&self, place: u32) -> Option<&[T; L]> {
        self.sums.get(turned::<TURNS>(place, self.start, self.sums.len()))
    }

    #[inline(always)]
    fn sum<const TURNS: bool>(&self, entries: Range<usize>) -> [T; L] {
        let (places, last_places) = self.matrix.places[entries.clone()].as_chunks::<DEPTH>();
        let (weights, last_weights) = self.matrix.weights[entries].as_chunks::<DEPTH>();
        let mut totals = [[T::zero(); L]; DEPTH];
        for (places, weights) in iter::zip(places, weights) {
            for k in 0..DEPTH {
                self.add::<TURNS>(&mut totals[k], places[k], weights[k]);
            }
        }
        for (&place, &weight) in iter::zip(last_places, last_weights) {
            self.add::<TURNS>(&mut totals[0], place, weight);
        }
        let [a, b, c, d] = totals;
        array::from_fn(|lane| (a[lane] + b[lane]) + (c[lane] + d[lane]))
    }

    #[inline(always)]
    fn add<const TURNS: bool>(&self, total: &mut [T; L], place: u32, weight: T) {
        if let Some(values) = self.at::<TURNS>(place) {
            for lane in 0..L {
                total[lane] = weight.mul_add(values[lane], total[lane]);
            }
        }
    }
}
