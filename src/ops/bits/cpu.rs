//! The one-bit product on CPU. A task takes a tile of the result through one span of the bits after
//! another. It copies the span of its rows, so that the counting sees only whole, aligned lines.

use std::{array, iter, ops::Range};

use super::arguments::{Arguments, Mode, Shape};
use crate::error::Result;
use crate::ops::pieces::pieces;
use crate::simd::{Line, MOST_LINES, Popcount};
use crate::xla::{Host, Pool, Tile, tiles};

const LINE_BITS: usize = 32 * Line::WORDS;
const SPAN_BITS: usize = MOST_LINES * LINE_BITS;
const TILE_ROWS: usize = 64;
/// Pairs of lines that make a task worth handing to another thread.
const TASK_LINES: usize = 1 << 16;

type Span = [Line; MOST_LINES];
const ZEROS: Span = [Line([0; Line::WORDS]); MOST_LINES];
static ONES: Span = [Line([!0; Line::WORDS]); MOST_LINES];

pub fn run(arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    let Arguments { a, b, result, shape, mode, tier, .. } = arguments;
    let ways = Popcount::available().take(if tier == 0 { usize::MAX } else { tier });
    let popcount = ways.last().expect("one is portable");
    let product = Product { a: a.slice()?, b: b.slice()?, shape, mode, popcount };
    let column_lines = TILE_ROWS.min(shape.batches * shape.rows) * shape.k.div_ceil(LINE_BITS);
    let columns = TASK_LINES.div_ceil(column_lines).next_multiple_of(32);
    pool.for_each(tiles(result.into_slice()?, shape.columns, [TILE_ROWS, columns]), |tile| {
        product.fill(tile);
    });
    Ok(())
}

struct Product<'a> {
    a: &'a [u32],
    b: &'a [u32],
    shape: Shape,
    mode: Mode,
    popcount: Popcount,
}

impl Product<'_> {
    fn fill(&self, mut tile: Tile<i32>) {
        let (Shape { rows: height, k, .. }, all) = (self.shape, tile.rows());
        all.clone().for_each(|row| tile.row(row).fill(0));
        let mut spans = [ZEROS; TILE_ROWS];
        for batch in all.start / height..all.end.div_ceil(height) {
            let rows = all.start.max(batch * height)..all.end.min((batch + 1) * height);
            for bits in pieces(0..k, SPAN_BITS) {
                for (row, span) in iter::zip(rows.clone(), &mut spans) {
                    self.copy(self.a, row, &bits, span);
                }
                self.add_span(&spans, rows.clone(), &bits, &mut tile);
            }
        }
    }

    /// With zeros to the end of the line.
    fn copy(&self, operand: &[u32], row: usize, bits: &Range<usize>, span: &mut Span) {
        let words = &operand[row * self.shape.stride..][bits.start / 32..bits.end.div_ceil(32)];
        let (whole, rest) = words.as_chunks();
        iter::zip(&mut *span, whole).for_each(|(line, words)| line.0 = *words);
        if !rest.is_empty() {
            span[whole.len()].0 = array::from_fn(|i| rest.get(i).copied().unwrap_or(0));
        }
        let last = words.len() - 1;
        span[last / Line::WORDS].0[last % Line::WORDS] &= !0 >> (bits.end.wrapping_neg() % 32);
    }

    /// `spans` start with those of `rows`, which are in one batch. Any others count for nothing.
    fn add_span(
        &self,
        spans: &[Span; TILE_ROWS],
        rows: Range<usize>,
        bits: &Range<usize>,
        tile: &mut Tile<i32>,
    ) {
        let (lines, columns) = (bits.len().div_ceil(LINE_BITS), tile.columns());
        let ones = |four: &[Span; 4], are_wanted: bool| match are_wanted {
            true => self
                .popcount
                .common([&ONES[..lines]], four.each_ref().map(|span| &span[..lines]))[0],
            false => [0; 4],
        };
        let mut row_ones = [[0; 4]; TILE_ROWS / 4];
        for (counts, four) in
            iter::zip(&mut row_ones[..rows.len().div_ceil(4)], spans.as_chunks().0)
        {
            *counts = ones(four, self.mode != Mode::And);
        }
        let (gain, row_ones) = (1 << self.mode as u32, row_ones.as_flattened());
        let base = if self.mode == Mode::Xnor { bits.len() as i32 } else { 0 };

        let (first_of_b, mut four) =
            (rows.start / self.shape.rows * self.shape.columns, [ZEROS; 4]);
        for first in columns.clone().step_by(4) {
            for (column, span) in iter::zip(first..columns.end, &mut four) {
                self.copy(self.b, first_of_b + column, bits, span);
            }
            let bases = ones(&four, self.mode == Mode::Xnor).map(|ones| base - 2 * i32::from(ones));
            let mut add = |i: usize, common: [u16; 4]| {
                let own = gain / 2 * i32::from(row_ones[i]);
                let terms: [_; 4] =
                    array::from_fn(|j| gain * i32::from(common[j]) + bases[j] - own);
                let sums = &mut tile.row(rows.start + i)[first - columns.start..];
                match sums.first_chunk_mut::<4>() {
                    Some(sums) => *sums = array::from_fn(|j| sums[j] + terms[j]),
                    None => iter::zip(sums, terms).for_each(|(sum, term)| *sum += term),
                }
            };
            let (a, b) =
                (|i: usize| &spans[i][..lines], four.each_ref().map(|span| &span[..lines]));
            for i in (0..rows.len() - 1).step_by(2) {
                let [upper, lower] = self.popcount.common([a(i), a(i + 1)], b);
                add(i, upper);
                add(i + 1, lower);
            }
            if rows.len() % 2 == 1 {
                add(rows.len() - 1, self.popcount.common([a(rows.len() - 1)], b)[0]);
            }
        }
    }
}
