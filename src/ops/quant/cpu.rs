//! The INT8 layer on CPU. Counts that fit 16 bits are multiplied as integers; floats, and the rare
//! rows with larger counts, as floats.

use std::{iter, ops::Range};

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::arguments::{Arguments, Shape};
use super::floats;
use super::integers::{Product, TOO_LARGE, compress_section};
use super::weights::{OUTPUTS, Totals, Weights};
use crate::cuda::Tier;
use crate::cuda::layout::int8::SECTION;
use crate::dtype::{DType, Element, with_type};
use crate::error::Result;
use crate::ops::encode::{Rule, count};
use crate::ops::pieces::pieces;
use crate::real::Real;
use crate::simd::vectorized;
use crate::xla::{Host, Output, Pool, Tile, tiles};

/// Products that make a task worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 18;
const TASK_VALUES: usize = 1 << 15;
/// A task takes at least this many rows through its weights, which then stay in the cache.
const TASK_ROWS: usize = 128;

/// Fills the totals of up to `TASK_ROWS` rows and `OUTPUTS` outputs, which start at zero.
type Multiply<'a, R> = &'a (dyn Fn(Range<usize>, Weights<R>, &mut Totals<R>) + Sync);

struct Layer<'a, R> {
    weights: Weights<'a, R>,
    thresholds: &'a [R],
    bias: &'a [R],
    limit: R,
}

pub fn run(arguments: Arguments<Host>, pool: &Pool) -> Result<()> {
    match arguments.input.dtype() {
        DType::I8 => {
            let (layer, counts) = (Layer::new(&arguments)?, arguments.input.slice::<i8>()?);
            let is_portable = arguments.forced == Some(Tier::Plain);
            layer.fill(arguments.result, pool, &|rows, weights, totals| {
                Product { weights, totals, is_portable }.add(layer.rows_of(counts, rows));
            })
        }
        DType::F64 => run_floats::<f64, f64>(arguments, pool),
        dtype => {
            with_type!(dtype, X in [i16, i32, f16, bf16, f32] => run_counts::<X>(arguments, pool))
        }
    }
}

fn run_floats<X: Element + AsPrimitive<R>, R: Real>(
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()>
where
    i8: AsPrimitive<R>,
{
    let (mut layer, input) = (Layer::<R>::new(&arguments)?, arguments.input.slice::<X>()?);
    layer.measure(input, arguments.k.slice()?, arguments.thresholds.into_slice()?, pool);
    layer.fill(arguments.result, pool, &|rows, weights, totals| {
        let read =
            |row, start, staged: &mut [R]| layer.read(input, rows.start + row, start, staged);
        floats::multiply(&read, weights, totals);
    })
}

fn run_counts<X: Element + AsPrimitive<f32>>(
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()> {
    if !arguments.needs_narrowing() {
        return run_floats::<X, f32>(arguments, pool);
    }
    let (mut layer, input) = (Layer::new(&arguments)?, arguments.input.slice::<X>()?);
    layer.measure(input, arguments.k.slice()?, arguments.thresholds.into_slice()?, pool);
    let (counts, flags) = (arguments.counts.into_slice()?, arguments.flags.into_slice()?);
    layer.narrow(input, counts, flags, pool);
    let sections = arguments.shape.width.div_ceil(SECTION);
    let is_portable = arguments.forced == Some(Tier::Plain);
    layer.fill(arguments.result, pool, &|rows, weights, totals| {
        let (counts, own) = (
            layer.rows_of(counts, rows.clone()),
            &flags[rows.start * sections..rows.end * sections],
        );
        Product { weights, totals, is_portable }.add_flagged(counts, own);
        for (row, totals) in
            iter::zip(rows, totals).filter(|(row, _)| flags[row * sections] & TOO_LARGE != 0)
        {
            let read = |_, start, staged: &mut [f32]| layer.read(input, row, start, staged);
            totals.fill(0.0);
            floats::multiply(&read, weights, std::slice::from_mut(totals));
        }
    })
}

impl<'a, R: Real> Layer<'a, R> {
    fn new(arguments: &Arguments<'a, Host>) -> Result<Self> {
        let (values, scales) = (arguments.values.slice()?, arguments.scales.slice()?);
        Ok(Self {
            weights: Weights { shape: arguments.shape, values, scales },
            thresholds: &[],
            bias: arguments.bias.slice()?,
            limit: R::of(arguments.limit),
        })
    }

    fn rows_of<'b, T>(&self, matrix: &'b [T], rows: Range<usize>) -> &'b [T] {
        let width = self.weights.shape.width;
        &matrix[rows.start * width..rows.end * width]
    }

    /// Finds each row's threshold, if there is a `k`.
    fn measure<X: Element + AsPrimitive<R>>(
        &mut self,
        input: &[X],
        k: &[R],
        thresholds: &'a mut [R],
        pool: &Pool,
    ) {
        let (&[k], width) = (k, self.weights.shape.width) else { return };
        let (rule, rows) =
            (Rule { k, limit: self.limit, floor: R::of(1e-5) }, TASK_VALUES.div_ceil(width));
        pool.for_each(
            iter::zip(input.chunks(rows * width), thresholds.chunks_mut(rows)),
            |(input, thresholds)| {
                for (row, threshold) in input.chunks(width).zip(thresholds) {
                    (*threshold, _) = vectorized(
                        #[inline(always)]
                        || rule.measure(row),
                    );
                }
            },
        );
        self.thresholds = thresholds;
    }

    /// Part of a row, rounded to counts if there are thresholds.
    fn read<X: AsPrimitive<R>>(&self, input: &[X], row: usize, start: usize, staged: &mut [R]) {
        let pairs = iter::zip(staged, &self.rows_of(input, row..row + 1)[start..]);
        vectorized(
            #[inline(always)]
            || match self.thresholds.get(row) {
                Some(&threshold) => {
                    pairs.for_each(|(staged, x)| *staged = count(x.as_(), threshold, self.limit));
                }
                None => pairs.for_each(|(staged, x)| *staged = x.as_()),
            },
        );
    }

    fn narrow<X: Element + AsPrimitive<R>>(
        &self,
        input: &[X],
        counts: &mut [i16],
        flags: &mut [i8],
        pool: &Pool,
    ) {
        let shape = self.weights.shape;
        let (rows, sections) = (TASK_VALUES.div_ceil(shape.width), shape.width.div_ceil(SECTION));
        let tasks =
            iter::zip(counts.chunks_mut(rows * shape.width), flags.chunks_mut(rows * sections));
        pool.for_each(tasks.enumerate(), |(task, (counts, flags))| {
            let mut staged = [R::zero(); SECTION];
            for (i, (counts, flags)) in
                iter::zip(counts.chunks_mut(shape.width), flags.chunks_mut(sections)).enumerate()
            {
                let mut is_too_large = false;
                for (section, counts) in counts.chunks_mut(SECTION).enumerate() {
                    self.read(input, task * rows + i, section * SECTION, &mut staged);
                    flags[section] = vectorized(
                        #[inline(always)]
                        || {
                            for (count, value) in iter::zip(&mut *counts, &staged) {
                                is_too_large |= value.abs() > R::of(i16::MAX);
                                *count = value.nearest_small_integer() as i16;
                            }
                            compress_section(counts, shape)
                        },
                    );
                }
                flags[0] |= if is_too_large { TOO_LARGE } else { 0 };
            }
        });
    }

    fn fill(&self, result: Output<Host>, pool: &Pool, multiply: Multiply<R>) -> Result<()> {
        with_type!(result.dtype(), Y in [f16, bf16, f32, f64] => {
            result.into_slice::<Y>().map(|result| self.fill_as(result, pool, multiply))
        })
    }

    fn fill_as<Y: Element>(&self, result: &mut [Y], pool: &Pool, multiply: Multiply<R>)
    where
        R: AsPrimitive<Y>,
    {
        let Shape { rows, outputs, width, .. } = self.weights.shape;
        let tile_rows = TASK_PRODUCTS.div_ceil(width * outputs).next_multiple_of(TASK_ROWS);
        let tile_outputs =
            TASK_PRODUCTS.div_ceil(width * rows.min(tile_rows)).next_multiple_of(OUTPUTS);
        pool.for_each(tiles(result, outputs, [tile_rows, tile_outputs]), |mut tile| {
            let mut totals = [[R::zero(); OUTPUTS]; TASK_ROWS];
            for outputs in pieces(tile.columns(), OUTPUTS) {
                for rows in pieces(tile.rows(), TASK_ROWS) {
                    totals[..rows.len()].fill([R::zero(); OUTPUTS]);
                    multiply(
                        rows.clone(),
                        self.weights.part(outputs.clone()),
                        &mut totals[..rows.len()],
                    );
                    self.store(&totals, rows, outputs.clone(), &mut tile);
                }
            }
        });
    }

    fn store<Y: Element>(
        &self,
        totals: &Totals<R>,
        rows: Range<usize>,
        outputs: Range<usize>,
        tile: &mut Tile<Y>,
    ) where
        R: AsPrimitive<Y>,
    {
        let skipped = outputs.start - tile.columns().start;
        for (row, totals) in iter::zip(rows, totals) {
            let threshold = self.thresholds.get(row).copied().unwrap_or(R::one());
            for ((y, &total), output) in
                tile.row(row)[skipped..].iter_mut().zip(totals).zip(outputs.clone())
            {
                *y =
                    (total * threshold + self.bias.get(output).copied().unwrap_or(R::zero())).as_();
            }
        }
    }
}
