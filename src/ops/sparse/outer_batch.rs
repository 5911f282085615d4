//! `sums[entry] = left[:, row] · right[:, column]` for many vectors, summed in a fixed order.
//!
//! The sums are updated in place, and must start at zero. One side holds the spikes, and the cost falls with their activity. On a GPU either side may be
//! bits, and the scratch has one bit for each spike. On CPU it holds both sides in slabs.

use std::{array, hint::black_box, iter};

use super::csr::{Csr, MAX_AXIS, column};
use super::destination::Gate;
use super::number::{Spike, Sum, count_active};
use super::outer::{self, CpuOuter, SUMS, Sides};
use super::spikes::{DeviceSpikes, Spikes};
use super::tasks::{self, TEAM, Tasks};
use super::turn::{self, turn};
use crate::cuda::{Gpu, Kernel, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Output, Pool};

/// Entries that a team of the CUDA kernel takes at a time.
const PASS: usize = 4 * TEAM;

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
    tasks: Tasks,
    left: DeviceSpikes,
    right: DeviceSpikes,
    bits: DevicePointer,
    sums: DevicePointer,
    fractions: u32,
    events_are_rows: bool,
}

fn kernel(right: DType, sum: DType) -> Kernel {
    Kernel::new(source!("sparse/outer_batch.cu"), "outer_batch", &[right, sum])
}

type Arguments<'a, Memory> = (Sides<'a, Memory>, [Output<'a, Memory>; 2]);

/// `None` if the sums stay as they are.
fn arguments<Memory: Copy>(call: Call<Memory>) -> Result<Option<Arguments<Memory>>> {
    let columns = call.size("columns", 0..=MAX_AXIS)?;
    let ([indices, indptr, left, right], outputs) =
        call.buffers(["indices", "indptr", "left", "right"], ["sums", "scratch"], 1)?;
    let (left, right) =
        (Spikes::new(left, indptr.len().saturating_sub(1))?, Spikes::new(right, columns)?);
    let sides = Sides::new(indices, indptr, left, right, &outputs[0])?;
    Ok((!sides.structure.has_no_work()).then_some((sides, outputs)))
}

impl Op for OuterBatch {
    const NAME: &'static str = "csr_outer_batch";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some((sides, [sums, scratch])) = arguments(call)? else { return Ok(()) };
        sides.run(InSlabs { scratch }, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let events_are_rows = call.size("events_are_rows", 0..=1)? == 1;
        let Some((Sides { structure, left, right }, [sums, scratch])) = arguments(call)? else {
            return Ok(());
        };
        scratch.expect_dtype(&[DType::U32])?;
        turn::launch(
            if events_are_rows { left } else { right },
            sums.dtype(),
            Gate::OPEN,
            &scratch,
            gpu,
        )?;

        // Most fractions are then one pass.
        let tasks = Tasks::new(&structure);
        let fractions =
            (structure.entries * 9 / 8 / structure.rows).clamp(1, 2 * tasks.chunk).div_ceil(PASS);
        let parameters = Parameters {
            tasks,
            left: left.on_device(),
            right: right.on_device(),
            bits: scratch.pointer(),
            sums: sums.pointer(),
            fractions: fractions as u32,
            events_are_rows,
        };
        let grid = tasks::grid((fractions * structure.rows + tasks.chunks) * 4, gpu);
        gpu.launch(kernel(right.dtype(), sums.dtype()), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        SUMS.into_iter().flat_map(|sum| [kernel(DType::Bool, sum), kernel(sum, sum)]).collect()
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
