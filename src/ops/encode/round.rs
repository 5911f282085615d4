//! Cuts rows into groups, gives each a threshold, and rounds its values to multiples of that.
//!
//! The threshold is the largest of `min(mean|x| / k, 1e4)`, `floor` and `max|x| / limit`, or NaN if
//! a value is not finite. Dynamic spikes take whole rows; INT8 takes an infinite `k`. Empty counts ask
//! for the thresholds alone.

use std::{array, iter};

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::Real;
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const PACK: usize = 8;
/// A thread holds as many packs as this has thresholds.
const HELD_BYTES: usize = 16;
/// Of a block that holds several groups.
const THREADS: usize = 256;

/// Values that make a CPU task worth handing to another thread.
const TASK_VALUES: usize = 1 << 15;
const LANES: usize = 16;

const INPUTS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
const COUNTS: [DType; 7] =
    [DType::I8, DType::I16, DType::I32, DType::F16, DType::BF16, DType::F32, DType::F64];

fn real_type(input: DType) -> DType {
    if input == DType::F64 { DType::F64 } else { DType::F32 }
}

pub struct Round;

struct Arguments<'a, Memory> {
    x: Input<'a, Memory>,
    /// `k`, `limit` and `floor`.
    scalars: [Input<'a, Memory>; 3],
    counts: Output<'a, Memory>,
    thresholds: Output<'a, Memory>,
    width: usize,
    group: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there are no values.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let group = call.size("group", 1..=usize::MAX)?;
        let ([x, scalars @ ..], [counts, thresholds]) =
            call.buffers(["x", "k", "limit", "floor"], ["counts", "thresholds"], 0)?;
        let (rows, width) = x.vectors()?;
        ensure!(group <= width.max(1), "group must be at most the width {width}, got {group}");
        x.expect_dtype(&INPUTS)?;
        counts.expect_dtype(&COUNTS)?;
        if counts.len() > 0 {
            counts.expect_len(x.len())?;
        }
        thresholds.expect_dtype(&[real_type(x.dtype())])?;
        thresholds.expect_len(rows * width.div_ceil(group))?;
        for scalar in &scalars {
            scalar.expect_dtype(&[thresholds.dtype()])?;
            scalar.expect_len(1)?;
        }
        Ok((x.len() > 0).then_some(Self { x, scalars, counts, thresholds, width, group }))
    }
}

/// `Round` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    x: DevicePointer,
    scalars: [DevicePointer; 3],
    counts: DevicePointer,
    thresholds: DevicePointer,
    groups: usize,
    groups_per_row: usize,
    width: usize,
    group: usize,
    team: u32,
}

fn kernel(input: DType, count: DType) -> Kernel {
    Kernel::new(source!("encode/round.cu"), "round_groups", &[input, count, real_type(input)])
}

impl Op for Round {
    const NAME: &'static str = "round_groups";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        match arguments.x.dtype() {
            DType::F16 => arguments.run_from::<f16, f32>(pool),
            DType::BF16 => arguments.run_from::<bf16, f32>(pool),
            DType::F32 => arguments.run_from::<f32, f32>(pool),
            _ => arguments.run_from::<f64, f64>(pool),
        }
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { x, scalars, counts, thresholds, width, group }) =
            Arguments::new(call)?
        else {
            return Ok(());
        };
        let groups = thresholds.len();
        let needed = group.div_ceil(PACK * HELD_BYTES / thresholds.dtype().size());
        let (team, threads) = match needed {
            ..=32 => (needed.next_power_of_two(), THREADS),
            _ => [needed.next_multiple_of(32).min(1024); 2].into(),
        };
        let parameters = Parameters {
            x: x.pointer(),
            scalars: scalars.map(|scalar| scalar.pointer()),
            counts: counts.pointer(),
            thresholds: thresholds.pointer(),
            groups,
            groups_per_row: width.div_ceil(group),
            width,
            group,
            team: team as u32,
        };
        let grid = Grid::covering(groups * team, threads);
        gpu.launch(kernel(x.dtype(), counts.dtype()), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        INPUTS.into_iter().flat_map(|input| COUNTS.map(|count| kernel(input, count))).collect()
    }
}

impl Arguments<'_, Host> {
    fn run_from<X: Element + AsPrimitive<R>, R: Real>(self, pool: &Pool) -> Result<()>
    where
        f64: AsPrimitive<R>,
    {
        match self.counts.dtype() {
            DType::I8 => self.run::<X, i8, R>(pool),
            DType::I16 => self.run::<X, i16, R>(pool),
            DType::I32 => self.run::<X, i32, R>(pool),
            DType::F16 => self.run::<X, f16, R>(pool),
            DType::BF16 => self.run::<X, bf16, R>(pool),
            DType::F32 => self.run::<X, f32, R>(pool),
            _ => self.run::<X, f64, R>(pool),
        }
    }

    fn run<X: Element + AsPrimitive<R>, C: Element, R: Real + AsPrimitive<C>>(
        self,
        pool: &Pool,
    ) -> Result<()>
    where
        i32: AsPrimitive<C>,
        f64: AsPrimitive<R>,
    {
        let (width, group) = (self.width, self.group);
        let [k, limit, floor] = self.scalars.map(|scalar| scalar.slice::<R>().map(|one| one[0]));
        let rule = Rule { k: k?, limit: limit?, floor: floor? };
        let (rows, groups) = (TASK_VALUES.div_ceil(width), width.div_ceil(group));
        let mut counts = self.counts.into_slice::<C>()?.chunks_mut(rows * width);
        let tasks = self.x.slice::<X>()?.chunks(rows * width);
        let tasks = tasks.map(|x| (x, counts.next().unwrap_or_default()));
        let tasks = tasks.zip(self.thresholds.into_slice::<R>()?.chunks_mut(rows * groups));
        pool.for_each(tasks, |((x, counts), thresholds)| {
            let x = x.chunks(width).flat_map(|row| row.chunks(group));
            let mut counts = counts.chunks_mut(width).flat_map(|row| row.chunks_mut(group));
            for (x, threshold) in x.zip(thresholds) {
                let counts = counts.next().unwrap_or_default();
                *threshold = vectorized(
                    #[inline(always)]
                    || rule.round(x, counts),
                );
            }
        });
        Ok(())
    }
}

struct Rule<R> {
    k: R,
    limit: R,
    floor: R,
}

impl<R: Real> Rule<R>
where
    f64: AsPrimitive<R>,
{
    /// Returns the threshold.
    #[inline(always)]
    fn round<X: AsPrimitive<R>, C: Element>(&self, x: &[X], counts: &mut [C]) -> R
    where
        R: AsPrimitive<C>,
        i32: AsPrimitive<C>,
    {
        let (sum, largest) = magnitudes::<X, R>(x);
        let mean: R = (sum / x.len() as f64).as_();
        let typical = if self.k.is_infinite() { R::zero() } else { (mean / self.k).min(1e4.as_()) };
        let threshold = match mean.is_nan() || largest.is_infinite() {
            true => R::nan(),
            false => typical.max(self.floor).max(largest / self.limit),
        };
        if largest / threshold < 1e6.as_() {
            for (count, value) in iter::zip(counts, x) {
                *count = (value.as_() / threshold).nearest_small_integer().as_();
            }
            return threshold;
        }
        for (count, value) in iter::zip(counts, x) {
            *count = value.as_().count(threshold, self.limit).as_();
        }
        threshold
    }
}

/// The sum and the largest of magnitudes. NaN stays in the sum, and infinity in the largest.
#[inline(always)]
fn magnitudes<X: AsPrimitive<R>, R: Real>(x: &[X]) -> (f64, R) {
    let larger = |a: R, b: R| if b > a { b } else { a };
    let (mut sum, mut largest) = (0.0, [R::zero(); LANES]);
    // Short stretches are summed in lanes, and those in f64, so that long rows do not drift.
    for stretch in x.chunks(256 * LANES) {
        let (blocks, rest) = stretch.as_chunks::<LANES>();
        let mut sums = [R::zero(); LANES];
        for block in blocks {
            let sizes: [R; LANES] = array::from_fn(|i| block[i].as_().abs());
            sums = array::from_fn(|i| sums[i] + sizes[i]);
            largest = array::from_fn(|i| larger(largest[i], sizes[i]));
        }
        for value in rest {
            sums[0] = sums[0] + value.as_().abs();
            largest[0] = larger(largest[0], value.as_().abs());
        }
        sum += sums.into_iter().map(AsPrimitive::<f64>::as_).sum::<f64>();
    }
    (sum, largest.into_iter().fold(R::zero(), larger))
}
