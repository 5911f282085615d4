//! `sums += W @ spikes` for many vectors at once, at a cost that does not depend on activity.
//!
//! The scratch holds the spikes as `transpose` lays them out. On a GPU, it may hold bools as bits.

use std::{array, hint::black_box, iter, ops::Range};

use super::csr::{Csr, column};
use super::destination::{Destination, variants};
use super::number::{Spike, Sum};
use super::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use super::spikes::DeviceSpikeBatch;
use super::tasks::{self, Tasks};
use super::transpose::{BLOCK, Transpose, transpose};
use crate::cuda::{Gpu, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::pieces::pieces;
use crate::simd::{prefetch, vectorized};
use crate::xla::{Device, DevicePointer, Host, Output, Pool, Tile, tiles};

/// Entries that make a CPU task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 14;
/// Beyond a panel of this size, which a core's own cache holds, reads are prefetched.
const CACHED_BYTES: usize = 1 << 19;
const ENTRIES_AHEAD: usize = 12;

pub struct GatherBatch<'a> {
    pub scratch: Output<'a, Host>,
}

#[apply(twin)]
struct Parameters {
    tasks: Tasks,
    weights: DeviceWeights,
    spikes: DeviceSpikeBatch,
    to: Destination,
    transposed: DevicePointer,
    width: u32,
}

fn kernel([weight, _, sum]: [DType; 3], has_bits: bool, is_exact: usize) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/gather_batch.cu"), "gather_batch", &[weight, sum])
        .with_sizes(&[has_bits.into(), is_exact])
}

/// A lane's 32 sums of f64 would not fit its registers.
fn may_have_bits([_, spike, sum]: [DType; 3]) -> bool {
    spike == DType::Bool && sum != DType::F64
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    all_types().filter(|&types| types[1] != DType::Bool || may_have_bits(types)).flat_map(|types| {
        variants(types[2], move |is_exact| kernel(types, may_have_bits(types), is_exact))
    })
}

/// The kernel launched last must be the one that does the transpose.
pub fn launch(
    product: &Product<Device>,
    transpose: Transpose,
    to: Destination,
    gpu: &Gpu,
) -> Result<()> {
    let (spikes, Transpose { transposed, width, has_bits }) = (product.spikes, transpose);
    ensure!(!has_bits || may_have_bits(product.types()), "these spikes cannot be taken as bits");
    let tasks = Tasks::new(&product.structure);
    let parameters = Parameters {
        tasks,
        weights: product.weights(),
        spikes: spikes.on_device(),
        to,
        transposed,
        width,
    };
    let grid = tasks::grid(
        spikes.vectors.div_ceil(width as usize) * (product.structure.rows + tasks.chunks),
        gpu,
    );
    gpu.launch_with(
        Start::Early,
        kernel(product.types(), has_bits, to.is_exact()),
        grid,
        &parameters,
    )
}

impl CpuKernel for GatherBatch<'_> {
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let scratch = self.scratch;
        let (vectors, (_, width)) = (spikes.len() / csr.columns, scratch.vectors()?);
        ensure!([8, 32].contains(&width), "a panel cannot be {width} vectors wide");
        scratch.expect_len(vectors.next_multiple_of(width) * csr.columns)?;
        match width {
            8 => in_panels::<_, _, _, 8>(csr, weights, spikes, sums, scratch.into_slice()?, pool),
            _ => in_panels::<_, _, _, 32>(csr, weights, spikes, sums, scratch.into_slice()?, pool),
        }
        Ok(())
    }
}

/// A task takes some rows of one panel.
fn in_panels<W: Weight<A>, S: Spike<A>, A: Sum, const L: usize>(
    csr: Csr,
    weights: Weights<W>,
    spikes: &[S],
    sums: &mut [A],
    scratch: &mut [A],
    pool: &Pool,
) {
    let (transposed, _) = scratch.as_chunks_mut::<L>();
    transpose(spikes, csr.columns, transposed, pool);
    let rows =
        (TASK_ENTRIES * csr.rows / (csr.indices.len() + csr.rows) + 1).next_multiple_of(BLOCK);
    pool.for_each(tiles(sums, csr.rows, [L, rows]), |tile| {
        let spikes = &transposed[tile.rows().start / L * csr.columns..][..csr.columns];
        Panel { csr, weights, spikes }.add_rows(tile);
    });
}

struct Panel<'a, W, A, const L: usize> {
    csr: Csr<'a>,
    weights: Weights<'a, W>,
    spikes: &'a [[A; L]],
}

impl<W: Weight<A>, A: Sum, const L: usize> Panel<'_, W, A, L> {
    /// The tile's rows are vectors, and its columns are rows of the matrix.
    fn add_rows(&self, mut tile: Tile<A>) {
        let rows = tile.columns();
        let mut entries =
            self.csr.offset(rows.start)..self.csr.offset(rows.end).max(self.csr.offset(rows.start));
        let mut totals = [[A::default(); L]; BLOCK];
        for block in pieces(rows.clone(), BLOCK) {
            let (first, totals) = (block.start, &mut totals[..block.len()]);
            for (row, total) in iter::zip(first.., &mut *totals) {
                *total = self.sum_row(self.csr.take_row(row, &mut entries));
            }
            for (lane, vector) in iter::zip(0..L, tile.rows()) {
                for (sum, total) in iter::zip(&mut tile.row(vector)[first - rows.start..], &*totals)
                {
                    *sum = sum.plus(total[lane]);
                }
            }
        }
    }

    fn sum_row(&self, entries: Range<usize>) -> [A; L] {
        let total = match self.weights {
            Weights::Shared(weight) => self.sum_terms(entries.clone(), iter::repeat(weight)),
            Weights::Each(each) => {
                self.sum_terms(entries.clone(), each[entries.clone()].iter().copied())
            }
            Weights::Placed(_) => {
                let weights = entries
                    .clone()
                    .map(|entry| self.weights.fetching(entry, entry + ENTRIES_AHEAD));
                self.sum_terms(entries.clone(), weights)
            }
        };
        if !total.iter().fold(false, |any, sum| any | sum.is_nan()) {
            return total;
        }
        // The NaN may have come through a silent source, which must add nothing.
        entries.fold([A::default(); L], |total, entry| {
            let Some(spikes) = self.spikes.get(column(self.csr.indices[entry])) else {
                return total;
            };
            array::from_fn(|k| total[k].plus(spikes[k].scale_or_zero(self.weights.at(entry).as_())))
        })
    }

    fn sum_terms(&self, entries: Range<usize>, weights: impl Iterator<Item = W>) -> [A; L] {
        let is_large = size_of_val(self.spikes) > CACHED_BYTES;
        vectorized(
            #[inline(always)]
            || {
                let mut total = [A::default(); L];
                let sources = &self.csr.indices[entries.clone()];
                for (i, (&source, weight)) in iter::zip(sources, weights).enumerate() {
                    if is_large
                        && let Some(&later) =
                            self.csr.indices.get(entries.start + i + ENTRIES_AHEAD)
                        && let Some(spikes) = self.spikes.get(column(later))
                    {
                        spikes.iter().step_by(64 / size_of::<A>()).for_each(prefetch);
                    }
                    let Some(spikes) = self.spikes.get(column(source)) else { continue };
                    let weight = weight.as_();
                    for k in 0..L {
                        total[k] = total[k].plus(spikes[k].times(weight));
                    }
                }
                // Otherwise the compiler lays out the loop to suit what follows.
                black_box(total)
            },
        )
    }
}
