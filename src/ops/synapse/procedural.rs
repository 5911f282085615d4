//! Products with a matrix whose entries are drawn again whenever they are needed.

use super::draws::Draws;
use crate::cuda::layout::procedural::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType, with_type};
use crate::error::{Result, ensure};
use crate::ops::sparse::number::{Spike, Sum};
use crate::ops::sparse::parts::share_sources;
use crate::ops::sparse::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::real::Real;
use crate::simd::for_each_nonzero;
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS, Op, Output, Pool};

/// The most entries of a row that one block takes.
const PIECE: usize = 2048;
/// Blocks beyond these would only look for spikes, which a loop does for less.
const BLOCKS_PER_MULTIPROCESSOR: usize = 64;

/// Entries that make a CPU task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 15;

pub struct Procedural;

struct Arguments<'a, Memory> {
    seed: Input<'a, Memory>,
    /// One for all, or the two ends of a range.
    weights: Input<'a, Memory>,
    spikes: SpikeBatch<'a, Memory>,
    rows: usize,
    columns: usize,
    outdegree: usize,
    /// Whether the rows are the sources.
    scatter: bool,
    /// Updated in place.
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let size = |name| call.size(name, 1..=MAX_AXIS);
        let (sources, outdegree, scatter) =
            (size("sources")?, size("outdegree")?, call.flag("scatter")?);
        let ([weights, spikes, seed], [sums, scratch]) =
            call.buffers(["weights", "spikes", "seed"], ["sums", "scratch"], 1)?;
        let (spikes, (_, targets)) = (SpikeBatch::new(spikes, sources)?, sums.vectors()?);
        let sizes = [spikes.vectors, targets];
        ensure!(
            sizes.iter().all(|size| (1..=MAX_AXIS).contains(size)),
            "sums must not be {sizes:?}"
        );
        sums.expect_len(spikes.vectors * targets)?;
        sums.expect_dtype(&DType::REALS)?;
        spikes.buffer.expect_dtype(&[DType::Bool, DType::U32, sums.dtype()])?;
        weights.expect_dtype(&[sums.dtype()])?;
        weights.expect_either_len(1, 2)?;
        seed.expect(DType::U32, 2)?;
        let (rows, columns) = if scatter { (sources, targets) } else { (targets, sources) };
        Ok(Self { seed, weights, spikes, rows, columns, outdegree, scatter, sums, scratch })
    }
}

#[apply(twin)]
struct Parameters {
    spikes: DeviceSpikeBatch,
    seed: DevicePointer,
    weights: DevicePointer,
    sums: DevicePointer,
    rows: u32,
    columns: u32,
    outdegree: u32,
    pieces: u32,
    has_range: bool,
}

fn kernel(sum: DType, scatter: bool) -> Kernel {
    let name = if scatter { "procedural_scatter" } else { "procedural_gather" };
    Kernel::new::<Parameters>(source!("synapse/procedural.cu"), name, &[sum])
}

impl Op for Procedural {
    const NAME: &'static str = "procedural_product";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.sums.dtype(), A in [f32, f64] => {
            with_type!(arguments.spikes.dtype(), S in [Bool, A] => arguments.run::<S, A>(pool))
        })
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { seed, weights, spikes, rows, columns, outdegree, scatter, sums, .. } =
            Arguments::new(call)?;
        let groups = spikes.vectors * rows.div_ceil(THREADS);
        // Few rows are cut finer, to fill the device.
        let filling = (8 * gpu.multiprocessors() / groups).min(outdegree / 32);
        let pieces = outdegree.div_ceil(PIECE).max(filling);
        let most_blocks = gpu.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
        let threads = match scatter {
            true => groups.saturating_mul(pieces).min(most_blocks) * THREADS,
            false => 32 * sums.len(),
        };
        let parameters = Parameters {
            spikes: spikes.on_device(),
            seed: seed.pointer(),
            weights: weights.pointer(),
            sums: sums.pointer(),
            rows: rows as u32,
            columns: columns as u32,
            outdegree: outdegree as u32,
            pieces: pieces as u32,
            has_range: weights.len() == 2,
        };
        gpu.launch(kernel(sums.dtype(), scatter), Grid::covering(threads, THREADS), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::REALS.into_iter().flat_map(|sum| [kernel(sum, true), kernel(sum, false)]).collect()
    }
}

impl Arguments<'_, Host> {
    fn run<S: Spike<A>, A: Sum + Real>(self, pool: &Pool) -> Result<()> {
        let Self { rows, columns, outdegree, .. } = self;
        let (seed, weights) = (self.seed.slice::<u32>()?, self.weights.slice::<A>()?);
        let draws = Draws {
            seed: [seed[0], seed[1]],
            low: weights[0],
            spread: weights.get(1).map_or(A::zero(), |&high| high - weights[0]),
            columns: columns as u32,
            outdegree,
        };
        let (spikes, sums) = (self.spikes.buffer.slice::<S>()?, self.sums.into_slice::<A>()?);
        if self.scatter {
            let outputs = [sums, self.scratch.into_slice()?];
            share_sources(spikes, rows, rows * outdegree, outputs, pool, |spikes, rows, sums| {
                for_each_nonzero(&spikes[rows.clone()], |i| {
                    let (row, spike) = (rows.start + i, spikes[rows.start + i]);
                    draws.for_each_entry(row, |to, weight| {
                        sums[to] = sums[to] + spike.scale(weight)
                    });
                });
            });
            return Ok(());
        }
        pool.for_each_piece(sums, rows, TASK_ENTRIES.div_ceil(outdegree), |vector, first, sums| {
            let spikes = &spikes[vector * columns..][..columns];
            for (row, sum) in (first..).zip(sums) {
                let mut total = A::zero();
                draws.for_each_entry(row, |from, weight| {
                    total = total + spikes[from].scale_or_zero(weight);
                });
                *sum = *sum + total;
            }
        });
        Ok(())
    }
}
