//! Counts times INT8 weights on CPU, summed exactly within a group and scaled once for it.

use std::{array, iter, ops::Range};

use super::cpu::{OUTPUTS, Weights, pieces};
use super::linear::{SECTION, Shape};
use crate::simd::{BLOCK, Lanes, MOST_ASIDE, Task, compress, prefetch, set_aside, with_lanes};

const STEP: usize = 16;
/// Counts that stay in the first cache while the weights pass.
const PIECE: usize = 8192;

/// A row has a mark for each section, with a bit for each block that is compressed.
const MARKED_BLOCKS: usize = SECTION / BLOCK;
/// In a row's first mark: it has a count beyond 16 bits.
pub const TOO_LARGE: i8 = 1 << MARKED_BLOCKS;

type Totals = [[f32; OUTPUTS]];

fn blocks_have_one_scale(shape: Shape) -> bool {
    shape.groups == 1 || shape.group.is_multiple_of(BLOCK)
}

/// Compresses what it can of a section, and returns its mark.
#[inline(always)]
pub fn compress_section(counts: &mut [i16], shape: Shape) -> i8 {
    let mut mark = 0;
    for (i, block) in counts.as_chunks_mut().0.iter_mut().enumerate() {
        mark |= i8::from(blocks_have_one_scale(shape) && compress(block)) << i;
    }
    mark
}

/// Adds to the totals of one to four rows.
pub struct Product<'a> {
    pub weights: Weights<'a, f32>,
    pub totals: &'a mut Totals,
    pub is_portable: bool,
}

impl Product<'_> {
    pub fn add<C: Count>(&mut self, counts: &[C]) {
        for piece in
            pieces(0..self.weights.shape.width, PIECE / self.totals.len().next_power_of_two())
        {
            self.add_spans(counts, 0..self.totals.len(), piece);
        }
    }

    /// For counts that have been through `compress_section`.
    pub fn add_marked(&mut self, counts: &[i16], marks: &[i8]) {
        match self.totals.len() {
            _ if !blocks_have_one_scale(self.weights.shape) => self.add(counts),
            1 => self.add_blocks::<1>(counts, marks),
            2 => self.add_blocks::<2>(counts, marks),
            3 => self.add_blocks::<3>(counts, marks),
            _ => self.add_blocks::<4>(counts, marks),
        }
    }

    fn add_blocks<const R: usize>(&mut self, counts: &[i16], marks: &[i8]) {
        const ZEROS: &[i16; BLOCK] = &[0; BLOCK];
        let Shape { width, group, .. } = self.weights.shape;
        let (rows, marks) = (rows::<_, R>(counts), rows::<_, R>(marks));
        let mut blocks = [Block { counts: [ZEROS; R], index: 0, group: 0 }; PIECE / BLOCK];
        let mut outliers = [Outlier::default(); PIECE / BLOCK * MOST_ASIDE];
        for piece in pieces(0..width / BLOCK, PIECE / BLOCK / R) {
            let (mut used, mut found) = (0, 0);
            for index in piece {
                let is_compressed = |row: usize| {
                    marks[row][index / MARKED_BLOCKS] >> (index % MARKED_BLOCKS) & 1 == 1
                };
                let span = index * BLOCK..(index + 1) * BLOCK;
                if !(0..R).any(is_compressed) {
                    self.add_spans(counts, 0..R, span);
                    continue;
                }
                let mut block = Block { counts: [ZEROS; R], index, group: span.start / group };
                for (row, own) in block.counts.iter_mut().enumerate() {
                    if !is_compressed(row) {
                        self.add_spans(counts, row..row + 1, span.clone());
                        continue;
                    }
                    *own = &rows[row].as_chunks().0[index];
                    for (place, count) in set_aside(own) {
                        let (position, group) = ((span.start + place) as u32, block.group as u32);
                        outliers[found] = Outlier { position, group, row: row as u8, count };
                        found += 1;
                    }
                }
                blocks[used] = block;
                used += 1;
            }
            let (blocks, outliers) = (&blocks[..used], &outliers[..found]);
            let task = Blocks { blocks, outliers, weights: self.weights, totals: self.totals };
            with_lanes(task, self.is_portable);
        }
        if width % BLOCK > 0 {
            self.add_spans(counts, 0..R, width / BLOCK * BLOCK..width);
        }
    }

    fn add_spans<C: Count>(&mut self, counts: &[C], some: Range<usize>, part: Range<usize>) {
        let (weights, width) = (self.weights, self.weights.shape.width);
        let (counts, totals) =
            (&counts[some.start * width..some.end * width], &mut self.totals[some]);
        match totals.len() {
            1 => with_lanes(
                Spans::<C, 1> { counts: rows(counts), part, weights, totals },
                self.is_portable,
            ),
            2 => with_lanes(
                Spans::<C, 2> { counts: rows(counts), part, weights, totals },
                self.is_portable,
            ),
            3 => with_lanes(
                Spans::<C, 3> { counts: rows(counts), part, weights, totals },
                self.is_portable,
            ),
            _ => with_lanes(
                Spans::<C, 4> { counts: rows(counts), part, weights, totals },
                self.is_portable,
            ),
        }
    }
}

fn rows<T, const R: usize>(matrix: &[T]) -> [&[T]; R] {
    let width = matrix.len() / R;
    array::from_fn(|row| &matrix[row * width..][..width])
}

/// Compressed counts, or zeros for a row whose counts are not.
#[derive(Clone, Copy)]
struct Block<'a, const R: usize> {
    counts: [&'a [i16; BLOCK]; R],
    index: usize,
    group: usize,
}

/// A count that compressing set aside.
#[derive(Clone, Copy, Default)]
struct Outlier {
    position: u32,
    group: u32,
    row: u8,
    count: i16,
}

struct Blocks<'a, const R: usize> {
    outliers: &'a [Outlier],
    blocks: &'a [Block<'a, R>],
    weights: Weights<'a, f32>,
    totals: &'a mut Totals,
}

impl<const R: usize> Task for Blocks<'_, R> {
    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        for output in 0..self.weights.shape.outputs {
            let (values, scales) = self.weights.row(output);
            let mut vectors = [lanes.zeros(); R];
            let (ahead, _) = self.weights.row((output + 2).min(self.weights.shape.outputs - 1));
            for block in self.blocks {
                let later = &ahead.as_chunks::<BLOCK>().0[block.index];
                prefetch(&later[0]);
                prefetch(&later[BLOCK / 2]);
                let weights = lanes.load_block(&values.as_chunks().0[block.index]);
                for (vector, counts) in iter::zip(&mut vectors, block.counts) {
                    let sums = lanes.multiply_compressed(counts, &weights);
                    *vector = lanes.add_scaled(*vector, sums, scales[block.group]);
                }
            }
            for (totals, vector) in iter::zip(&mut *self.totals, vectors) {
                totals[output] += lanes.total(vector);
            }
            for &Outlier { position, group, row, count } in self.outliers {
                let product = i32::from(count) * i32::from(values[position as usize]);
                self.totals[usize::from(row)][output] += product as f32 * scales[group as usize];
            }
        }
    }
}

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

/// Any counts and groups. A span is within one group, and short enough that sums cannot overflow.
struct Spans<'a, C, const R: usize> {
    counts: [&'a [C]; R],
    part: Range<usize>,
    weights: Weights<'a, f32>,
    totals: &'a mut Totals,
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
