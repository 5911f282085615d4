//! `sums += W @ spikes` for many vectors at once, at a cost that does not depend on activity.
//!
//! The scratch is `[slabs, columns, width]`: the spikes, with `width` vectors side by side.

use std::{array, hint::black_box, iter, ops::Range};

use super::csr::{Csr, DeviceCsr, Structure, column};
use super::number::{Spike, Sum};
use super::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use super::spikes::DeviceSpikes;
use super::survey::{Destination, adding, each_adding};
use super::turn::{BLOCK, turn};
use crate::cuda::{Gpu, Grid, Kernel, Source, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::simd::{prefetch, vectorized};
use crate::xla::{Device, DevicePointer, Host, Output, Pool, Tile, tiles};

const SOURCE: Source = source!("sparse/gather_batch.cu");
const THREADS: usize = 1024;
const TEAM: usize = 8;
const LANE_BYTES: usize = 16;
const LEAST_CHUNK: usize = 128;

/// Entries that make a CPU task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 14;
/// Beyond a slab of this size, which a core's own cache holds, reads are prefetched.
const CACHED_BYTES: usize = 1 << 19;
const ENTRIES_AHEAD: usize = 12;

pub struct GatherBatch;

/// `Turned` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Turned {
    spikes: DeviceSpikes,
    to: Destination,
    values: DevicePointer,
    vectors: u32,
    slabs: u32,
    lanes: u32,
}

/// `GatherBatch` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    csr: DeviceCsr,
    weights: DeviceWeights,
    turned: Turned,
    chunk: usize,
    chunks: usize,
}

fn kernel([weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new(SOURCE, "gather_batch", &[weight, sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let turns = [DType::F32, DType::F64, DType::I32].map(|sum| Kernel::new(SOURCE, "turn", &[sum]));
    let types = all_types().filter(|types| types[1] == DType::Bool);
    types.flat_map(|types| each_adding(kernel(types), types[2])).chain(turns)
}

pub fn launch(
    product: &Product<Device>,
    scratch: &Output<Device>,
    to: Destination,
    gpu: &Gpu,
) -> Result<()> {
    let Structure { vectors, rows, columns, entries, .. } = product.structure;
    let (_, width) = scratch.vectors()?;
    let bytes = width * product.sum.size();
    ensure!([32, 64, TEAM * LANE_BYTES].contains(&bytes), "a slab cannot be {bytes} bytes wide");
    let (slabs, lanes) = (vectors.div_ceil(width), bytes / LANE_BYTES);
    scratch.expect_dtype(&[product.sum])?;
    scratch.expect_len(slabs * columns * width)?;

    let turned = Turned {
        spikes: product.spikes.on_device(),
        to,
        values: scratch.pointer(),
        vectors: vectors as u32,
        slabs: slabs as u32,
        lanes: lanes as u32,
    };
    let resident = gpu.multiprocessors() * THREADS;
    let grid = Grid::covering((slabs * columns * lanes / 2).min(2 * resident), THREADS);
    gpu.launch(Kernel::new(SOURCE, "turn", &[product.sum]), grid, &turned)?;

    // Rows of the usual length stay whole, so that they keep pace with each other.
    let chunk = (entries * 5 / 4 / rows).next_power_of_two().clamp(LEAST_CHUNK, 2048);
    let chunks = (entries - 1) / chunk;
    let parameters = Parameters {
        csr: product.structure.on_device(),
        weights: product.weights(),
        turned,
        chunk,
        chunks,
    };
    let threads = slabs
        * ((rows * TEAM).next_multiple_of(THREADS) + (chunks * TEAM).next_multiple_of(THREADS));
    gpu.launch(
        adding(kernel(product.types()), to.is_exact()),
        Grid::covering(threads.min(resident), THREADS),
        &parameters,
    )
}

impl CpuKernel for GatherBatch {
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        scratch: Output<Host>,
        pool: &Pool,
    ) -> Result<()> {
        let (vectors, (_, width)) = (spikes.len() / csr.columns, scratch.vectors()?);
        ensure!([8, 32].contains(&width), "a slab cannot be {width} vectors wide");
        scratch.expect_len(vectors.next_multiple_of(width) * csr.columns)?;
        match width {
            8 => in_slabs::<_, _, _, 8>(csr, weights, spikes, sums, scratch.into_slice()?, pool),
            _ => in_slabs::<_, _, _, 32>(csr, weights, spikes, sums, scratch.into_slice()?, pool),
        }
        Ok(())
    }
}

/// A task takes some rows of one slab.
fn in_slabs<W: Weight<A>, S: Spike<A>, A: Sum, const L: usize>(
    csr: Csr,
    weights: Weights<W>,
    spikes: &[S],
    sums: &mut [A],
    scratch: &mut [A],
    pool: &Pool,
) {
    let (turned, _) = scratch.as_chunks_mut::<L>();
    turn(spikes, csr.columns, turned, pool);
    let rows =
        (TASK_ENTRIES * csr.rows / (csr.indices.len() + csr.rows) + 1).next_multiple_of(BLOCK);
    pool.for_each(tiles(sums, csr.rows, [L, rows]), |tile| {
        let spikes = &turned[tile.rows().start / L * csr.columns..][..csr.columns];
        Slab { csr, weights, spikes }.add_rows(tile);
    });
}

struct Slab<'a, W, A, const L: usize> {
    csr: Csr<'a>,
    weights: Weights<'a, W>,
    spikes: &'a [[A; L]],
}

impl<W: Weight<A>, A: Sum, const L: usize> Slab<'_, W, A, L> {
    /// The tile's rows are vectors, and its columns are rows of the matrix.
    fn add_rows(&self, mut tile: Tile<A>) {
        let rows = tile.columns();
        let mut entries =
            self.csr.offset(rows.start)..self.csr.offset(rows.end).max(self.csr.offset(rows.start));
        let mut totals = [[A::default(); L]; BLOCK];
        for first in rows.clone().step_by(BLOCK) {
            let totals = &mut totals[..BLOCK.min(rows.end - first)];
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
