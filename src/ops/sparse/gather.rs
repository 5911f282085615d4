//! `sums += W @ spikes`: each row adds up its weights from the columns that spiked.

use std::ops::Range;
use std::{array, iter};

use super::csr::{Csr, DeviceCsr, column};
use super::destination::{Destination, variants};
use super::number::{Spike, Sum};
use super::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use super::spikes::DeviceSpikeBatch;
use crate::cuda::layout::gather::{PER_LANE, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, Source, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Output, Pool};

const SOURCE: Source = source!("sparse/gather.cu");
const WARPS: usize = THREADS / 32;
const TILE: usize = 32 * PER_LANE;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// Below this many entries over the whole batch, the filter does not repay its launch.
const FILTER_FROM_ENTRIES: usize = 1 << 21;

/// Entries that make a CPU task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 16;
const MOST_PARTS: usize = 64;

/// Separate sums within a row on CPU, so that additions overlap.
const LANES: usize = 8;

pub struct Gather;

#[apply(twin)]
struct Filter {
    spikes: DeviceSpikeBatch,
    bits: DevicePointer,
    words: u32,
}

#[apply(twin)]
struct Parameters {
    csr: DeviceCsr,
    weights: DeviceWeights,
    filter: Filter,
    to: Destination,
    short_columns: DevicePointer,
    high_bits: DevicePointer,
    span: usize,
    blocks_per_vector: u32,
}

fn gather_kernel(types: [DType; 3], is_exact: usize, is_short: bool) -> Kernel {
    Kernel::new::<Parameters>(SOURCE, "gather", &types).with_sizes(&[is_exact, is_short.into()])
}

/// Only the commonest types have a kernel for short columns.
fn takes_short_columns([weight, _, sum]: [DType; 3]) -> bool {
    weight == DType::F32 && sum == DType::F32
}

fn filter_kernel(spike: DType) -> Kernel {
    Kernel::new::<Filter>(SOURCE, "build_filter", &[spike])
}

/// The scratch holds the filter: for each vector, a power of two of 32-bit words.
pub fn launch(
    product: &Product<Device>,
    scratch: &Output<Device>,
    to: Destination,
    gpu: &Gpu,
) -> Result<()> {
    let structure = &product.structure;
    let (vectors, entries) = (structure.vectors, structure.entries);
    scratch.expect_dtype(&[DType::U32])?;
    let words = scratch.len() / vectors;
    ensure!(words.is_power_of_two(), "scratch must be 2^k words a vector, got {words}");
    let words = if vectors * entries < FILTER_FROM_ENTRIES { 0 } else { words };

    let filter =
        Filter { spikes: product.spikes.on_device(), bits: scratch.pointer(), words: words as u32 };
    if words > 0 {
        let grid = Grid::covering(vectors * words * 32, THREADS);
        gpu.launch(filter_kernel(product.spikes.dtype()), grid, &filter)?;
    }

    // One wave of blocks for a lone vector. A batch takes several, so that the last is full enough.
    let resident = gpu.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
    let most_blocks = (resident * vectors.min(4)).div_ceil(vectors);
    let span = entries.div_ceil(most_blocks * WARPS).next_multiple_of(TILE);
    let blocks_per_vector = entries.div_ceil(span * WARPS);
    // They must tell every column apart, and a bad one too.
    let short = product.short_columns.filter(|short| {
        let bits = if short.high.len() > 0 { 18 } else { 16 };
        takes_short_columns(product.types())
            && structure.columns < 1 << bits
            && short.low.is_aligned()
    });
    let parameters = Parameters {
        csr: structure.on_device(),
        weights: product.weights(),
        filter,
        to,
        short_columns: short.map_or(DevicePointer::NULL, |short| short.low.pointer()),
        high_bits: short.map_or(DevicePointer::NULL, |short| short.high.pointer()),
        span,
        blocks_per_vector: blocks_per_vector as u32,
    };
    let grid = Grid::new(vectors * blocks_per_vector, THREADS).sharing(4 * words.max(1));
    let start = if words > 0 { Start::Early } else { Start::InOrder };
    gpu.launch_with(
        start,
        gather_kernel(product.types(), to.is_exact(), short.is_some()),
        grid,
        &parameters,
    )
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let filters = [DType::Bool, DType::F32, DType::F64, DType::I32].map(filter_kernel);
    let long = all_types().map(|types| (types, false));
    let short = all_types().filter(|&types| takes_short_columns(types)).map(|types| (types, true));
    long.chain(short)
        .flat_map(|(types, is_short)| {
            variants(types[2], move |is_exact| gather_kernel(types, is_exact, is_short))
        })
        .chain(filters)
}

impl CpuKernel for Gather {
    /// Threads share each vector of a large matrix, and take whole vectors of a small one.
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let all = 0..csr.indices.len();
        let parts = (all.len() / TASK_ENTRIES).min(MOST_PARTS);
        if parts > 1 {
            for (spikes, sums) in iter::zip(spikes.chunks(csr.columns), sums.chunks_mut(csr.rows)) {
                Vector { csr, weights, spikes }.add_in_parts(parts, sums, pool);
            }
            return Ok(());
        }
        let per_task = TASK_ENTRIES.div_ceil(all.len() + csr.rows);
        let tasks =
            iter::zip(spikes.chunks(per_task * csr.columns), sums.chunks_mut(per_task * csr.rows));
        pool.for_each(tasks, |(spikes, sums)| {
            for (spikes, sums) in iter::zip(spikes.chunks(csr.columns), sums.chunks_mut(csr.rows)) {
                add_product(csr, weights, spikes, sums);
            }
        });
        Ok(())
    }
}

/// For one vector, in one thread.
pub fn add_product<W: Weight<A>, S: Spike<A>, A: Sum>(
    csr: Csr,
    weights: Weights<W>,
    spikes: &[S],
    sums: &mut [A],
) {
    Vector { csr, weights, spikes }.add_rows(0, 0..csr.indices.len(), sums);
}

/// The product with one vector of spikes.
struct Vector<'a, W, S> {
    csr: Csr<'a>,
    weights: Weights<'a, W>,
    spikes: &'a [S],
}

impl<W: Copy + Sync, S: Sync> Vector<'_, W, S> {
    /// Gives each part as many entries. A part owns the rows that start in it; what it finds of
    /// the row before them is added afterwards, in order, so the sums do not depend on the threads.
    fn add_in_parts<A: Sum>(&self, parts: usize, sums: &mut [A], pool: &Pool)
    where
        W: Weight<A>,
        S: Spike<A>,
    {
        let (csr, entries) = (self.csr, self.csr.indices.len());
        let cut = |part: usize| entries * part / parts;
        let mut carries = [(None, A::default()); MOST_PARTS];
        let mut unowned = &mut *sums;
        let tasks = carries[..parts].iter_mut().enumerate().map(|(part, carry)| {
            let first_row = csr.rows - unowned.len();
            let rows = csr.first_row_from(cut(part + 1)).saturating_sub(first_row);
            let owned = unowned.split_off_mut(..rows).expect("no part ends past the last row");
            (first_row, cut(part)..cut(part + 1), owned, carry)
        });
        pool.for_each(tasks, |(first_row, mut entries, owned, carry)| {
            if let Some(row) = first_row.checked_sub(1) {
                *carry = (Some(row), self.dot(csr.take_row(row, &mut entries)));
            }
            self.add_rows(first_row, entries, owned);
        });
        for (row, carry) in carries {
            if let Some(row) = row {
                sums[row] = sums[row].plus(carry);
            }
        }
    }

    fn add_rows<A: Sum>(&self, first_row: usize, mut entries: Range<usize>, sums: &mut [A])
    where
        W: Weight<A>,
        S: Spike<A>,
    {
        for (row, sum) in iter::zip(first_row.., sums) {
            *sum = sum.plus(self.dot(self.csr.take_row(row, &mut entries)));
        }
    }

    #[inline]
    fn dot<A: Sum>(&self, entries: Range<usize>) -> A
    where
        W: Weight<A>,
        S: Spike<A>,
    {
        let (sources, last_sources) = self.csr.indices[entries.clone()].as_chunks();
        match self.weights {
            Weights::Shared(weight) => self.sum_terms(
                sources.iter().zip(iter::repeat(&[weight; LANES])),
                last_sources.iter().zip(iter::repeat(&weight)),
            ),
            Weights::Each(weights) => {
                let (weights, last_weights) = weights[entries].as_chunks();
                self.sum_terms(iter::zip(sources, weights), iter::zip(last_sources, last_weights))
            }
            Weights::Placed(_) => unreachable!("only a batch gathers from a column-major view"),
        }
    }

    /// Reads every weight: a branch on the spikes would cost more than it saves.
    #[inline]
    fn sum_terms<'a, A: Sum>(
        &self,
        blocks: impl Iterator<Item = (&'a [i32; LANES], &'a [W; LANES])>,
        rest: impl Iterator<Item = (&'a i32, &'a W)>,
    ) -> A
    where
        W: Weight<A>,
        S: Spike<A>,
    {
        let spike_of = |source| self.spikes.get(column(source)).copied().unwrap_or_default();
        let lanes = blocks.fold([A::default(); LANES], |lanes, (sources, weights)| {
            let spikes = sources.map(spike_of);
            array::from_fn(|k| lanes[k].plus(spikes[k].scale_or_zero(weights[k].as_())))
        });
        let rest = rest.map(|(&source, weight)| spike_of(source).scale_or_zero(weight.as_()));
        lanes.into_iter().chain(rest).fold(A::default(), A::plus)
    }
}
