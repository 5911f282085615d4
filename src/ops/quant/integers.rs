//! Counts times INT8 weights on CPU, summed exactly within a group and scaled once for it.

use std::{array, ops::Range};

use super::arguments::Shape;
use super::blocks::{Block, Blocks, FLAGGED_BLOCKS, Outlier, Panels, is_flagged};
use super::spans::{Count, Spans};
use super::weights::{ROWS, Totals, Weights};
use crate::ops::pieces::pieces;
use crate::simd::{BLOCK, Layout, MOST_ASIDE, compress, set_aside, with_lanes};

/// Counts that stay in the first cache while the weights pass.
const PIECE: usize = 8192;

/// In a row's first flag: it has a count beyond 16 bits.
pub const TOO_LARGE: i8 = 1 << FLAGGED_BLOCKS;

fn blocks_have_one_scale(shape: Shape) -> bool {
    shape.groups == 1 || shape.group.is_multiple_of(BLOCK)
}

/// With this many rows, transposing the weights repays its cost.
fn layout(shape: Shape) -> Layout {
    if shape.rows >= 48 { Layout::Panel } else { Layout::Row }
}

/// Compresses what it can of a section, and returns its flag.
#[inline(always)]
pub fn compress_section(counts: &mut [i16], shape: Shape) -> i8 {
    let mut flag = 0;
    for (i, block) in counts.as_chunks_mut().0.iter_mut().enumerate() {
        flag |= i8::from(blocks_have_one_scale(shape) && compress(block, layout(shape))) << i;
    }
    flag
}

/// Adds to the totals of some rows.
pub struct Product<'a> {
    pub weights: Weights<'a, f32>,
    pub totals: &'a mut Totals<f32>,
    pub is_portable: bool,
}

impl Product<'_> {
    pub fn add<C: Count>(&mut self, counts: &[C]) {
        for some in pieces(0..self.totals.len(), ROWS) {
            for piece in pieces(0..self.weights.shape.width, PIECE / some.len().next_power_of_two())
            {
                self.add_spans(counts, some.clone(), piece);
            }
        }
    }

    /// For counts that have been through `compress_section`.
    pub fn add_flagged(&mut self, counts: &[i16], flags: &[i8]) {
        let (shape, sections) = (self.weights.shape, flags.len() / self.totals.len());
        if !blocks_have_one_scale(shape) {
            return self.add(counts);
        }
        if layout(shape) == Layout::Panel {
            let task = Panels { counts, flags, weights: self.weights, totals: self.totals };
            with_lanes(task, self.is_portable);
        }
        for some in pieces(0..self.totals.len(), ROWS) {
            let counts = &counts[some.start * shape.width..some.end * shape.width];
            let flags = &flags[some.start * sections..some.end * sections];
            let mut few = Product { totals: &mut self.totals[some], ..*self };
            few.add_uncompressed(counts, flags);
            match few.totals.len() {
                _ if layout(shape) == Layout::Panel => {}
                1 => few.add_blocks::<1>(counts, flags),
                2 => few.add_blocks::<2>(counts, flags),
                3 => few.add_blocks::<3>(counts, flags),
                _ => few.add_blocks::<4>(counts, flags),
            }
        }
    }

    fn add_uncompressed(&mut self, counts: &[i16], flags: &[i8]) {
        let (rows, sections) = (self.totals.len(), flags.len() / self.totals.len());
        for (block, span) in pieces(0..self.weights.shape.width, BLOCK).enumerate() {
            let left = (0..rows).filter(|row| !is_flagged(&flags[row * sections..], block));
            if left.clone().count() == rows {
                self.add_spans(counts, 0..rows, span);
            } else {
                left.for_each(|row| self.add_spans(counts, row..row + 1, span.clone()));
            }
        }
    }

    fn add_blocks<const R: usize>(&mut self, counts: &[i16], flags: &[i8]) {
        const ZEROS: &[i16; BLOCK] = &[0; BLOCK];
        let Shape { width, group, .. } = self.weights.shape;
        let (rows, flags) = (rows::<_, R>(counts), rows::<_, R>(flags));
        let mut blocks = [Block { counts: [ZEROS; R], index: 0, group: 0 }; PIECE / BLOCK];
        let mut outliers = [Outlier::default(); PIECE / BLOCK * MOST_ASIDE];
        for piece in pieces(0..width / BLOCK, PIECE / BLOCK / R) {
            let (mut used, mut found) = (0, 0);
            for index in piece.filter(|&index| flags.iter().any(|flags| is_flagged(flags, index))) {
                let mut block = Block { counts: [ZEROS; R], index, group: index * BLOCK / group };
                for (row, own) in block.counts.iter_mut().enumerate() {
                    if !is_flagged(flags[row], index) {
                        continue;
                    }
                    *own = &rows[row].as_chunks().0[index];
                    for (place, count) in set_aside(own) {
                        let (position, group) =
                            ((index * BLOCK + place) as u32, block.group as u32);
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
