//! The CPU kernels for compressed blocks of counts: one for a few rows, and one for many.

use std::iter;

use super::arguments::Shape;
use super::weights::{Totals, Weights};
use crate::cuda::layout::int8::SECTION;
use crate::simd::{BLOCK, Lanes, Panel, Task, prefetch, set_aside};

/// A row has a flag for each section, with a bit for each block that is compressed.
pub const FLAGGED_BLOCKS: usize = SECTION / BLOCK;

pub fn is_flagged(flags: &[i8], block: usize) -> bool {
    flags[block / FLAGGED_BLOCKS] >> (block % FLAGGED_BLOCKS) & 1 == 1
}

/// Compressed counts, or zeros for a row whose counts are not.
#[derive(Clone, Copy)]
pub struct Block<'a, const R: usize> {
    pub counts: [&'a [i16; BLOCK]; R],
    pub index: usize,
    pub group: usize,
}

/// A count that compressing set aside.
#[derive(Clone, Copy, Default)]
pub struct Outlier {
    pub position: u32,
    pub group: u32,
    pub row: u8,
    pub count: i16,
}

pub struct Blocks<'a, const R: usize> {
    pub outliers: &'a [Outlier],
    pub blocks: &'a [Block<'a, R>],
    pub weights: Weights<'a, f32>,
    pub totals: &'a mut Totals<f32>,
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

/// The compressed blocks of many rows.
pub struct Panels<'a> {
    pub counts: &'a [i16],
    pub flags: &'a [i8],
    pub weights: Weights<'a, f32>,
    pub totals: &'a mut Totals<f32>,
}

impl Task for Panels<'_> {
    #[inline(always)]
    fn run(self, lanes: impl Lanes) {
        let Shape { outputs, width, group, .. } = self.weights.shape;
        let (mut panel, sections) = (Panel::EMPTY, self.flags.len() / self.totals.len());
        for block in 0..width / BLOCK {
            let index = block * BLOCK / group;
            for output in 0..outputs {
                let (values, scales) = self.weights.row(output);
                panel.set(output, &values.as_chunks().0[block], scales[index]);
            }
            for (row, totals) in self.totals.iter_mut().enumerate() {
                // Neither the counts of later rows nor the next weights follow in memory.
                let later = self.counts.get((row + 4) * width + block * BLOCK..).unwrap_or(&[]);
                later.iter().step_by(32).take(3).for_each(prefetch);
                let next = &self.weights.row((row / 2).min(outputs - 1)).0[(block + 1) * BLOCK..];
                next.get(row % 2 * BLOCK / 2).into_iter().for_each(prefetch);

                if is_flagged(&self.flags[row * sections..], block) {
                    let counts = &self.counts[row * width..].as_chunks().0[block];
                    lanes.add_panel(counts, &panel, totals);
                    for (place, count) in set_aside(counts) {
                        panel.add_one(place, count, totals);
                    }
                }
            }
        }
    }
}
