//! `sums[entry] = left[:, row] · right[:, column]` for many vectors.
//!
//! One side holds the spikes, and the cost falls with their activity. On a GPU either side may be
//! bits, and the scratch has one bit for each spike; on CPU it holds both sides in panels. Sums are
//! in a fixed order, unless a GPU takes tiles. Where entries are too few to fill a GPU, the sums
//! are `[parts, entries]`: each part takes some of the vectors, and the first ends up with the
//! total.

use std::{array, hint::black_box, iter};

use super::csr::{Csr, column};
use super::destination::{Destination, Gate};
use super::number::{Spike, Sum, count_active};
use super::outer::{self, CpuOuter, Sides};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use super::tasks::{self, Tasks};
use super::tiles::{self, Tiling};
use super::transpose::{Transpose, transpose};
use crate::cuda::layout::outer_batch::DEPTH;
use crate::cuda::layout::product::CPU_LANES as LANES;
use crate::cuda::layout::tasks::TEAM;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS, Op, Output, Pool};

/// Entries that a team of the CUDA kernel takes at a time.
const PASS: usize = DEPTH * TEAM;
const ADDING_THREADS: usize = 256;

/// An entry of a panel costs as much as this many single terms.
const PANEL_COST: usize = 3;
const TASK_ENTRIES: usize = 1 << 14;

pub struct OuterBatch;

#[apply(twin)]
struct Parameters {
    tasks: Tasks,
    left: DeviceSpikeBatch,
    right: DeviceSpikeBatch,
    bits: DevicePointer,
    sums: DevicePointer,
    fractions: u32,
    parts: u32,
    part_words: u32,
    events_are_rows: bool,
}

fn kernel(right: DType, sum: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/outer_batch.cu"), "outer_batch", &[right, sum])
}

fn adding_kernel(sum: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/outer_batch.cu"), "add_parts", &[sum])
}

#[apply(twin)]
struct TileParameters {
    tiling: Tiling,
    right: DeviceSpikeBatch,
    to: Destination,
}

fn tile_kernel(column: DType) -> Kernel {
    Kernel::new::<TileParameters>(source!("sparse/outer_tiles.cu"), "outer_tiles", &[column])
}

struct Arguments<'a, Memory> {
    sides: Sides<'a, Memory>,
    /// The columns, short if there are such, and the tile starts.
    tiled: [Input<'a, Memory>; 2],
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let columns = call.size("columns", 0..=MAX_AXIS)?;
        let inputs = ["indices", "indptr", "left", "right", "short columns", "tile_starts"];
        let ([indices, indptr, left, right, short, tile_starts], [sums, scratch]) =
            call.buffers(inputs, ["sums", "scratch"], 0)?;
        let (left, right) = (
            SpikeBatch::new(left, indptr.len().saturating_sub(1))?,
            SpikeBatch::new(right, columns)?,
        );
        let sides = Sides::new(indices, indptr, left, right, &sums)?.with_work()?;
        let (parts, _) = sums.vectors()?;
        ensure!((1..=left.vectors).contains(&parts), "the vectors cannot be in {parts} parts");
        Ok(Self {
            sides,
            tiled: [if short.len() > 0 { short } else { indices }, tile_starts],
            sums,
            scratch,
        })
    }
}

impl Op for OuterBatch {
    const NAME: &'static str = "csr_outer_batch";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Arguments { sides, sums, scratch, .. } = Arguments::new(call)?;
        sides.run(InPanels { scratch }, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let events_are_rows = call.flag("events_are_rows")?;
        let tiles_from = call.size("tiles_from", 0..=MAX_AXIS)?;
        let Arguments { sides: Sides { structure, left, right }, tiled, sums, scratch } =
            Arguments::new(call)?;
        gpu.clear(&sums)?;
        if events_are_rows
            && sums.dtype() == DType::F32
            && let Some((tiling, grid)) =
                tiles::plan(&structure, left, tiled, size_of::<f32>(), (tiles_from, false), gpu)?
        {
            let parameters =
                TileParameters { tiling, right: right.on_device(), to: Destination::new(&sums) };
            return gpu.launch(tile_kernel(tiled[0].dtype()), grid, &parameters);
        }
        scratch.expect_dtype(&[DType::U32])?;
        let events = if events_are_rows { left } else { right };
        Transpose::new(events, sums.dtype(), &scratch)?.launch(
            events,
            sums.dtype(),
            Gate::OPEN,
            gpu,
        )?;

        // Most fractions are then one pass.
        let tasks = Tasks::new(&structure);
        let fractions =
            (structure.entries * 9 / 8 / structure.rows).clamp(1, 2 * tasks.chunk).div_ceil(PASS);
        let parts = sums.len() / structure.entries;
        let parameters = Parameters {
            tasks,
            left: left.on_device(),
            right: right.on_device(),
            bits: scratch.pointer(),
            sums: sums.pointer(),
            fractions: fractions as u32,
            parts: parts as u32,
            part_words: 2 * left.vectors.div_ceil(64 * parts) as u32,
            events_are_rows,
        };
        let grid = tasks::grid(parts * (fractions * structure.rows + tasks.chunks) * 4, gpu);
        gpu.launch(kernel(right.dtype(), sums.dtype()), grid, &parameters)?;
        if parts == 1 {
            return Ok(());
        }
        let grid = Grid::covering(structure.entries * TEAM, ADDING_THREADS);
        gpu.launch(adding_kernel(sums.dtype()), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::REALS
            .into_iter()
            .flat_map(|sum| [kernel(DType::Bool, sum), kernel(sum, sum), adding_kernel(sum)])
            .chain([DType::U16, DType::I32].map(tile_kernel))
            .collect()
    }
}

/// Writes the sums afresh. With no scratch, it takes the vectors one by one.
pub struct InPanels<'a> {
    pub scratch: Output<'a, Host>,
}

impl InPanels<'_> {
    /// What a dense left side costs, in passes of one vector over the entries.
    pub fn passes(&self, vectors: usize) -> usize {
        if self.scratch.len() == 0 { vectors } else { PANEL_COST * vectors.div_ceil(LANES) }
    }
}

impl CpuOuter for InPanels<'_> {
    fn run<L: Spike<A>, R: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        left: &[L],
        right: &[R],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        pool.for_each(sums.chunks_mut(16 * TASK_ENTRIES), |sums| sums.fill(A::default()));
        let vectors = left.len() / csr.rows;
        let panels = vectors.div_ceil(LANES);
        if count_active(left) <= self.passes(vectors) * csr.rows {
            return outer::ByEvents.run(csr, left, right, sums, pool);
        }
        self.scratch.expect_len(panels * LANES * (csr.rows + csr.columns))?;
        let (transposed, _) = self.scratch.into_slice::<A>()?.as_chunks_mut::<LANES>();
        let (by_row, by_column) = transposed.split_at_mut(panels * csr.rows);
        transpose(left, csr.rows, by_row, pool);
        transpose(right, csr.columns, by_column, pool);
        pool.for_each(sums.chunks_mut(TASK_ENTRIES).enumerate(), |(task, sums)| {
            for (left, right) in iter::zip(by_row.chunks(csr.rows), by_column.chunks(csr.columns)) {
                add_panel(csr, left, right, task * TASK_ENTRIES, sums);
            }
        });
        Ok(())
    }
}

/// `sums` are those of the entries from `first`.
fn add_panel<A: Sum>(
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
