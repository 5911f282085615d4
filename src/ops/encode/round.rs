//! Cuts rows into groups, gives each a threshold, and rounds its values to multiples of that.
//!
//! Dynamic spikes take whole rows; INT8 takes an infinite `k`.

use std::iter;

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::{Rule, count, team};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{DType, Element, RealOf, with_type};
use crate::error::{Result, ensure};
use crate::real::Real;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

/// Of a block that holds several groups.
const THREADS: usize = 256;

/// Values that make a CPU task worth handing to another thread.
const TASK_VALUES: usize = 1 << 15;

const COUNTS: [DType; 7] =
    [DType::I8, DType::I16, DType::I32, DType::F16, DType::BF16, DType::F32, DType::F64];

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
        x.expect_dtype(&DType::FLOATS)?;
        counts.expect_dtype(&COUNTS)?;
        counts.expect_len(x.len())?;
        thresholds.expect(x.dtype().real(), rows * width.div_ceil(group))?;
        for scalar in &scalars {
            scalar.expect(thresholds.dtype(), 1)?;
        }
        Ok((x.len() > 0).then_some(Self { x, scalars, counts, thresholds, width, group }))
    }
}

#[apply(twin)]
struct Parameters {
    x: DevicePointer,
    k: DevicePointer,
    limit: DevicePointer,
    floor: DevicePointer,
    counts: DevicePointer,
    thresholds: DevicePointer,
    groups: usize,
    groups_per_row: usize,
    width: usize,
    group: usize,
    team: u32,
}

fn kernel(input: DType, count: DType) -> Kernel {
    Kernel::new::<Parameters>(
        source!("encode/round.cu"),
        "round_groups",
        &[input, count, input.real()],
    )
}

impl Op for Round {
    const NAME: &'static str = "round_groups";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        with_type!(arguments.x.dtype(), X in [f16, bf16, f32, f64] => {
            with_type!(arguments.counts.dtype(), C in [i8, i16, i32, f16, bf16, f32, f64] => {
                arguments.run::<X, C, RealOf<X>>(pool)
            })
        })
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { x, scalars, counts, thresholds, width, group }) =
            Arguments::new(call)?
        else {
            return Ok(());
        };
        let groups = thresholds.len();
        let team = team(group, thresholds.dtype());
        let threads = if team <= 32 { THREADS } else { team };
        let [k, limit, floor] = scalars.map(|scalar| scalar.pointer());
        let parameters = Parameters {
            x: x.pointer(),
            k,
            limit,
            floor,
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
        DType::FLOATS
            .into_iter()
            .flat_map(|input| COUNTS.map(|count| kernel(input, count)))
            .collect()
    }
}

impl Arguments<'_, Host> {
    fn run<X: Element + AsPrimitive<R>, C: Element, R: Real + AsPrimitive<C>>(
        self,
        pool: &Pool,
    ) -> Result<()>
    where
        i32: AsPrimitive<C>,
    {
        let (width, group) = (self.width, self.group);
        let [k, limit, floor] = self.scalars.map(|scalar| scalar.slice::<R>().map(|one| one[0]));
        let rule = Rule { k: k?, limit: limit?, floor: floor? };
        let (rows, groups) = (TASK_VALUES.div_ceil(width), width.div_ceil(group));
        let tasks = iter::zip(
            self.x.slice::<X>()?.chunks(rows * width),
            self.counts.into_slice::<C>()?.chunks_mut(rows * width),
        );
        let tasks = tasks.zip(self.thresholds.into_slice::<R>()?.chunks_mut(rows * groups));
        pool.for_each(tasks, |((x, counts), thresholds)| {
            let x = x.chunks(width).flat_map(|row| row.chunks(group));
            let counts = counts.chunks_mut(width).flat_map(|row| row.chunks_mut(group));
            for ((x, counts), threshold) in x.zip(counts).zip(thresholds) {
                *threshold = vectorized(
                    #[inline(always)]
                    || round(&rule, x, counts),
                );
            }
        });
        Ok(())
    }
}

/// Returns the threshold.
#[inline(always)]
fn round<X: AsPrimitive<R>, C: Element, R: Real + AsPrimitive<C>>(
    rule: &Rule<R>,
    x: &[X],
    counts: &mut [C],
) -> R
where
    i32: AsPrimitive<C>,
{
    let (threshold, largest) = rule.measure(x);
    if largest / threshold < R::of(1e6) {
        for (rounded, value) in iter::zip(counts, x) {
            *rounded = (value.as_() / threshold).nearest_small_integer().as_();
        }
    } else {
        for (rounded, value) in iter::zip(counts, x) {
            *rounded = count(value.as_(), threshold, rule.limit).as_();
        }
    }
    threshold
}
