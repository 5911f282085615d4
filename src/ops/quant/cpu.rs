//! The INT8 layer on CPU. Counts that fit 16 bits are multiplied as integers; floats, and the rare
//! rows with larger counts, as floats.

use std::{iter, ops::Range};

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::linear::{Arguments, Shape};
use super::{floats, integers};
use crate::cuda::Tier;
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::ops::encode::Real;
use crate::simd::vectorized;
use crate::xla::{Host, Output, Pool, Tile, tiles};

/// The rows and outputs that a kernel takes at once.
pub const ROWS: usize = 4;
pub const OUTPUTS: usize = 48;
pub type Totals<R> = [[R; OUTPUTS]; ROWS];

/// Products that make a task worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 18;
/// A task takes at least this many rows through its weights, which then stay in the cache.
const TASK_ROWS: usize = 128;

/// Some outputs' weights.
#[derive(Clone, Copy)]
pub struct Weights<'a, R> {
    pub shape: Shape,
    values: &'a [i8],
    scales: &'a [R],
}

impl<'a, R> Weights<'a, R> {
    #[inline(always)]
    pub fn row(&self, output: usize) -> (&'a [i8], &'a [R]) {
        let Shape { width, groups, .. } = self.shape;
        (&self.values[output * width..][..width], &self.scales[output * groups..][..groups])
    }

    fn part(&self, outputs: Range<usize>) -> Self {
        Self {
            shape: Shape { outputs: outputs.len(), ..self.shape },
            values: &self.values[outputs.start * self.shape.width..],
            scales: &self.scales[outputs.start * self.shape.groups..],
        }
    }
}

/// Fills the totals of up to `ROWS` rows and `OUTPUTS` outputs, which start at zero.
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
            let is_portable = arguments.tier == Tier::Plain;
            layer.fill(arguments.result, pool, &|rows, weights, totals| {
                integers::multiply(layer.rows_of(counts, rows), weights, totals, is_portable);
            })
        }
        DType::I16 => run_counts::<i16>(arguments, pool),
        DType::I32 => run_counts::<i32>(arguments, pool),
        DType::F16 => run_counts::<f16>(arguments, pool),
        DType::BF16 => run_counts::<bf16>(arguments, pool),
        DType::F32 => run_counts::<f32>(arguments, pool),
        _ => run_floats::<f64, f64>(arguments, pool),
    }
}

fn run_floats<X: Element + AsPrimitive<R>, R: Real>(
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()>
where
    i8: AsPrimitive<R>,
{
    let (layer, input) = (Layer::<R>::new(&arguments)?, arguments.input.slice::<X>()?);
    layer.fill(arguments.result, pool, &|rows, weights, totals| {
        let read =
            |row, start, staged: &mut [R]| layer.read(input, rows.start + row, start, staged);
        floats::multiply(&read, weights, &mut totals[..rows.len()]);
    })
}

fn run_counts<X: Element + AsPrimitive<f32>>(
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()> {
    if !arguments.needs_narrowing() {
        return run_floats::<X, f32>(arguments, pool);
    }
    let (layer, input) = (Layer::new(&arguments)?, arguments.input.slice::<X>()?);
    let (counts, too_large) = (arguments.counts.into_slice()?, arguments.marks.into_slice()?);
    layer.narrow(input, counts, too_large, pool);
    let is_portable = arguments.tier == Tier::Plain;
    layer.fill(arguments.result, pool, &|rows, weights, totals| {
        integers::multiply(layer.rows_of(counts, rows.clone()), weights, totals, is_portable);
        for (row, totals) in iter::zip(rows, totals).filter(|(row, _)| too_large[*row] != 0) {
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
            thresholds: arguments.thresholds.slice()?,
            bias: arguments.bias.slice()?,
            limit: R::from(arguments.limit).expect("floats hold any integer"),
        })
    }

    fn rows_of<'b, T>(&self, matrix: &'b [T], rows: Range<usize>) -> &'b [T] {
        let width = self.weights.shape.width;
        &matrix[rows.start * width..rows.end * width]
    }

    /// Part of a row, rounded to counts if there are thresholds.
    fn read<X: AsPrimitive<R>>(&self, input: &[X], row: usize, start: usize, staged: &mut [R]) {
        let pairs = iter::zip(staged, &self.rows_of(input, row..row + 1)[start..]);
        vectorized(
            #[inline(always)]
            || match self.thresholds.get(row) {
                Some(&threshold) => {
                    pairs.for_each(|(staged, x)| *staged = x.as_().count(threshold, self.limit));
                }
                None => pairs.for_each(|(staged, x)| *staged = x.as_()),
            },
        );
    }

    fn narrow<X: Element + AsPrimitive<R>>(
        &self,
        input: &[X],
        counts: &mut [i16],
        too_large: &mut [i8],
        pool: &Pool,
    ) {
        let (width, largest) = (self.weights.shape.width, R::from(i16::MAX).expect("it fits"));
        let rows = (TASK_PRODUCTS / 8).div_ceil(width);
        let tasks = iter::zip(counts.chunks_mut(rows * width), too_large.chunks_mut(rows));
        pool.for_each(tasks.enumerate(), |(task, (counts, too_large))| {
            let mut staged = [R::zero(); 256];
            for (i, (counts, too_large)) in counts.chunks_mut(width).zip(too_large).enumerate() {
                let mut any = false;
                for (piece, counts) in counts.chunks_mut(staged.len()).enumerate() {
                    self.read(input, task * rows + i, piece * staged.len(), &mut staged);
                    for (count, value) in iter::zip(counts, &staged) {
                        any |= value.abs() > largest;
                        *count = value.nearest_small_integer() as i16;
                    }
                }
                *too_large = any.into();
            }
        });
    }

    fn fill(&self, result: Output<Host>, pool: &Pool, multiply: Multiply<R>) -> Result<()> {
        match result.dtype() {
            DType::F16 => self.fill_as::<f16>(result.into_slice()?, pool, multiply),
            DType::BF16 => self.fill_as::<bf16>(result.into_slice()?, pool, multiply),
            DType::F32 => self.fill_as::<f32>(result.into_slice()?, pool, multiply),
            _ => self.fill_as::<f64>(result.into_slice()?, pool, multiply),
        }
        Ok(())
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
            for outputs in pieces(tile.columns(), OUTPUTS) {
                for rows in pieces(tile.rows(), ROWS) {
                    let mut totals = [[R::zero(); OUTPUTS]; ROWS];
                    multiply(rows.clone(), self.weights.part(outputs.clone()), &mut totals);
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

#[inline(always)]
pub fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}
