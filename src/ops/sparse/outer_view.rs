//! The weight gradient on CPU where the spikes run along the columns. If few are active, a
//! column-major view leads to their entries alone.

use std::iter;

use super::csr::{Csr, Structure, column};
use super::number::{Spike, Sum, count_active};
use super::outer::{CpuOuter, Sides};
use super::outer_batch::InPanels;
use super::spikes::SpikeBatch;
use crate::cuda::{Gpu, Kernel};
use crate::error::{Error, Result};
use crate::xla::{Call, Device, Host, Op, Pool};

/// Sums that stay in the cache.
const CACHED_ENTRIES: usize = 1 << 21;
/// A term through the view costs as much as this many in order: in the cache, and beyond it.
const TERM_COST: [usize; 2] = [2, 8];
/// Every task looks at every spike, so there are few.
const MOST_TASKS: usize = 8;
const LEAST_TASK_ENTRIES: usize = 1 << 17;

pub struct OuterView;

impl Op for OuterView {
    const NAME: &'static str = "csr_outer_view";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let inputs =
            ["indices", "indptr", "left", "right", "view indices", "view indptr", "positions"];
        let ([indices, indptr, left, right, rows, offsets, positions], [sums, scratch]) =
            call.buffers(inputs, ["sums", "scratch"], 0)?;
        let (left, right) = (SpikeBatch::unpacked(left)?, SpikeBatch::unpacked(right)?);
        let sides = Sides::new(indices, indptr, left, right, &sums)?.with_work()?;
        rows.expect_len(indices.len())?;
        positions.expect_len(indices.len())?;
        let view = Structure::new(rows, offsets, right.sizes(), left.sizes())?.on_host()?;
        let by_rows = InPanels { scratch };
        sides.run(ByColumns { view, positions: positions.slice()?, by_rows }, sums, pool)
    }

    fn cuda(_: Call<Device>, _: &Gpu) -> Result<()> {
        Err(Error::invalid("a GPU takes csr_outer or csr_outer_batch in its place"))
    }

    fn kernels() -> Vec<Kernel> {
        Vec::new()
    }
}

struct ByColumns<'a> {
    view: Csr<'a>,
    positions: &'a [i32],
    by_rows: InPanels<'a>,
}

impl CpuOuter for ByColumns<'_> {
    /// Each task owns a span of the sums. Positions rise within a column, so it can search for its
    /// own.
    fn run<L: Spike<A>, R: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        left: &[L],
        right: &[R],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let Self { view, positions, by_rows } = self;
        let cost = count_active(right) * TERM_COST[usize::from(sums.len() > CACHED_ENTRIES)];
        if cost >= by_rows.passes(right.len() / csr.columns) * csr.columns {
            return by_rows.run(csr, left, right, sums, pool);
        }
        let width = sums.len().div_ceil(MOST_TASKS).max(LEAST_TASK_ENTRIES);
        pool.for_each(sums.chunks_mut(width).enumerate(), |(task, sums)| {
            sums.fill(A::default());
            let first = task * width;
            for (left, right) in iter::zip(left.chunks(csr.rows), right.chunks(csr.columns)) {
                view.for_each_event(right, 0..positions.len(), |spike, entries| {
                    let (rows, places) = (&view.indices[entries.clone()], &positions[entries]);
                    let start = places.partition_point(|&place| column(place) < first);
                    for (&row, &place) in iter::zip(&rows[start..], &places[start..]) {
                        let Some(sum) = sums.get_mut(column(place).wrapping_sub(first)) else {
                            break;
                        };
                        let value = left.get(column(row)).copied().unwrap_or_default();
                        *sum = sum.plus(value.scale_or_zero(spike.value()));
                    }
                });
            }
        });
        Ok(())
    }
}
