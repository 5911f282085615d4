//! `sums[entry] = left[:, row] · right[:, column]` for many vectors, summed in a fixed order.
//!
//! One side holds the spikes, and the cost falls with their activity. On a GPU either side may be
//! bits, and the scratch has one bit for each spike. On CPU it holds both sides in slabs.

use std::{array, hint::black_box, iter};

use super::csr::{Csr, DeviceCsr, MAX_AXIS, Structure, column};
use super::number::{Spike, Sum, count_active};
use super::outer::{self, CpuOuter, SUMS, Sides};
use super::spikes::{DeviceSpikes, Spikes};
use super::turn::turn;
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Output, Pool};

const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 6;

/// Vectors in a slab on CPU.
const LANES: usize = 32;
/// An entry of a slab costs as much as this many single terms.
const SLAB_COST: usize = 3;
const TASK_ENTRIES: usize = 1 << 14;

pub struct OuterBatch;

/// `OuterBatch` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    csr: DeviceCsr,
    events: DeviceSpikes,
    other: DeviceSpikes,
    masks: DevicePointer,
    sums: DevicePointer,
    span: usize,
    vectors: u32,
    events_are_rows: bool,
}

fn kernel(name: &'static str, sum: DType) -> Kernel {
    Kernel::new(source!("sparse/outer_batch.cu"), name, &[sum])
}

fn arguments<Memory: Copy>(call: Call<Memory>) -> Result<(Sides<Memory>, [Output<Memory>; 2])> {
    let columns = call.size("columns", 0..=MAX_AXIS)?;
    let ([indices, indptr, left, right], outputs) =
        call.buffers(["indices", "indptr", "left", "right"], ["sums", "scratch"], 0)?;
    let (left, right) =
        (Spikes::new(left, indptr.len().saturating_sub(1))?, Spikes::new(right, columns)?);
    Ok((Sides::new(indices, indptr, left, right, &outputs[0])?, outputs))
}

impl Op for OuterBatch {
    const NAME: &'static str = "csr_outer_batch";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let (sides, [sums, scratch]) = arguments(call)?;
        sides.run(InSlabs { scratch }, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let events_are_rows = call.size("events_are_rows", 0..=1)? == 1;
        let (Sides { structure, left, right }, [sums, scratch]) = arguments(call)?;
        let Structure { vectors, entries, .. } = structure;
        let (events, other) = if events_are_rows { (left, right) } else { (right, left) };
        let masks = events.size * vectors.div_ceil(32);
        scratch.expect_dtype(&[DType::U32])?;
        scratch.expect_len(masks)?;

        let warps = gpu.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR * THREADS / 32;
        let span = entries.div_ceil(warps).next_multiple_of(32);
        let parameters = Parameters {
            csr: structure.on_device(),
            events: events.on_device(),
            other: other.on_device(),
            masks: scratch.pointer(),
            sums: sums.pointer(),
            span,
            vectors: vectors as u32,
            events_are_rows,
        };
        if masks > 0 {
            gpu.launch(kernel("mask", sums.dtype()), Grid::covering(masks, THREADS), &parameters)?;
        }
        if entries == 0 {
            return Ok(());
        }
        gpu.launch(
            kernel("outer_batch", sums.dtype()),
            Grid::covering(entries.div_ceil(span) * 32, THREADS),
            &parameters,
        )
    }

    fn kernels() -> Vec<Kernel> {
        SUMS.into_iter().flat_map(|sum| [kernel("mask", sum), kernel("outer_batch", sum)]).collect()
    }
}

struct InSlabs<'a> {
    scratch: Output<'a, Host>,
}

impl CpuOuter for InSlabs<'_> {
    fn run<L: Spike<A>, R: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        left: &[L],
        right: &[R],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        pool.for_each(sums.chunks_mut(16 * TASK_ENTRIES), |sums| sums.fill(A::default()));
        if left.is_empty() || right.is_empty() {
            return Ok(());
        }
        let slabs = (left.len() / csr.rows).div_ceil(LANES);
        if count_active(left) < SLAB_COST * slabs * csr.rows {
            return outer::ByEvents.run(csr, left, right, sums, pool);
        }
        self.scratch.expect_len(slabs * LANES * (csr.rows + csr.columns))?;
        let (turned, _) = self.scratch.into_slice::<A>()?.as_chunks_mut::<LANES>();
        let (by_row, by_column) = turned.split_at_mut(slabs * csr.rows);
        turn(left, csr.rows, by_row, pool);
        turn(right, csr.columns, by_column, pool);
        pool.for_each(sums.chunks_mut(TASK_ENTRIES).enumerate(), |(task, sums)| {
            for (left, right) in iter::zip(by_row.chunks(csr.rows), by_column.chunks(csr.columns)) {
                add_slab(csr, left, right, task * TASK_ENTRIES, sums);
            }
        });
        Ok(())
    }
}

/// `sums` are those of the entries from `first`.
fn add_slab<A: Sum>(
    csr: Csr,
    left: &[[A; LANES]],
    right: &[[A; LANES]],
    first: usize,
    sums: &mut [A],
) {
    let mut remaining = first..first + sums.len();
    for row in csr.rows_holding(&remaining) {
        let entries = csr.take_row(row, &mut remaining);
        let sums = &mut sums[entries.start - first..entries.end - first];
        for (sums, targets) in iter::zip(sums.chunks_mut(8), csr.indices[entries].chunks(8)) {
            for ((sum, term), &target) in
                iter::zip(sums, dots(&left[row], right, targets)).zip(targets)
            {
                *sum = sum.plus(if term.is_nan() {
                    careful_dot(&left[row], right, target)
                } else {
                    term
                });
            }
        }
    }
}

/// For up to eight targets, whose lanes are then added up together.
fn dots<A: Sum>(left: &[A; LANES], right: &[[A; LANES]], targets: &[i32]) -> [A; 8] {
    vectorized(
        #[inline(always)]
        || {
            let (mut lanes, left) = ([[A::default(); 8]; 8], *left);
            for (lanes, &target) in iter::zip(&mut lanes, targets) {
                let Some(right) = right.get(column(target)) else { continue };
                let term = |k: usize| left[k].times(right[k]);
                *lanes = array::from_fn(|k| {
                    term(k).plus(term(k + 8)).plus(term(k + 16).plus(term(k + 24)))
                });
            }
            let lanes = black_box(&lanes);
            array::from_fn(|i| {
                let pair = |k: usize| lanes[i][k].plus(lanes[i][k + 1]);
                pair(0).plus(pair(2)).plus(pair(4).plus(pair(6)))
            })
        },
    )
}

/// A zero on one side adds nothing, even against a NaN on the other.
#[cold]
fn careful_dot<A: Sum>(left: &[A; LANES], right: &[[A; LANES]], target: i32) -> A {
    let pairs = iter::zip(left, right.get(column(target)).into_iter().flatten());
    pairs.fold(A::default(), |sum, (left, right)| {
        sum.plus(right.scale_or_zero(*left).or_zero(left.is_active()))
    })
}
