//! `sums += spikes @ W`, given the matrix by source, by target or both.
//!
//! By source, spikes are scattered, at a cost that follows activity. By target they are gathered,
//! which wins once `busy_from` thousandths of the sources are active. `jax_ops/_sparse/dispatch.py`
//! chooses the kernels by what it gives.

use super::csr::Structure;
use super::destination::{Destination, Gate, When};
use super::exact::{self, Exact};
use super::gather::{self, Gather};
use super::gather_batch::{self, GatherBatch};
use super::product::{Product, ShortColumns};
use super::regroup::{self, Copies};
use super::scatter;
use super::scatter_tiles;
use super::small;
use super::spikes::SpikeBatch;
use super::transpose::{self, Transpose};
use crate::cuda::layout::product::NEVER;
use crate::cuda::{Gpu, Kernel};
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, Host, Input, MAX_AXIS, Op, Output, Pool};

pub struct Multiply;

struct Arguments<'a, Memory> {
    by_source: Option<Product<'a, Memory>>,
    tile_starts: Input<'a, Memory>,
    by_target: Option<Product<'a, Memory>>,
    busy_from: usize,
    /// Whether gathering takes all vectors at once.
    is_batched: bool,
    /// Updated in place.
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
    /// For exact sums on a GPU.
    bounds: Output<'a, Memory>,
    digits: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    #[inline(always)]
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, busy_from) =
            (call.size("sources", 1..=MAX_AXIS)?, call.size("busy_from", 0..=NEVER)?);
        let is_batched = call.flag("is_batched")?;
        let inputs = [
            "data",
            "spikes",
            "short_indices",
            "high_bits",
            "tile_starts",
            "source_indices",
            "source_indptr",
            "source_positions",
            "target_indices",
            "target_indptr",
            "target_positions",
        ];
        let ([data, spikes, low, high, tile_starts, views @ ..], [sums, scratch, bounds, digits]) =
            call.by_name(&inputs, &["sums", "scratch", "bounds", "digits"], 1)?;
        let spikes = SpikeBatch::new(spikes, sources)?;
        let (from, to) = (spikes.sizes(), sums.vectors()?);
        let view = |[indices, indptr, positions]: [Input<'a, Memory>; 3], by_row, by_column| {
            if indptr.len() == 0 {
                return Ok(None);
            }
            let structure = Structure::new(indices, indptr, by_row, by_column)?;
            ensure!(!structure.has_no_work(), "the product must not be empty");
            let product = Product::new(structure, data, spikes, sums.dtype())?;
            match positions.len() {
                0 => product.with_short_columns(ShortColumns { low, high }).map(Some),
                _ => product.with_positions(positions).map(Some),
            }
        };
        let views = views.as_chunks().0;
        let (by_source, by_target) = (view(views[0], from, to)?, view(views[1], to, from)?);
        let needs_targets = busy_from < NEVER || digits.len() > 0;
        ensure!(
            by_source.is_some() == (busy_from > 0),
            "busy_from must be 0 exactly when there is no matrix by source"
        );
        ensure!(by_target.is_some() || !needs_targets, "the matrix must be given by target");
        let is_view = by_target.as_ref().is_some_and(|product| product.positions.is_some());
        ensure!(
            is_batched || busy_from == NEVER || !is_view,
            "only a batch gathers from a column-major view"
        );
        Ok(Self {
            by_source,
            tile_starts,
            by_target,
            busy_from,
            is_batched,
            sums,
            scratch,
            bounds,
            digits,
        })
    }
}

impl Op for Multiply {
    const NAME: &'static str = "csr_product";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Arguments { by_source, by_target, busy_from, is_batched, sums, scratch, .. } =
            Arguments::new(call)?;
        match (by_source, by_target) {
            (Some(product), _)
                if busy_from == NEVER || product.active_thousandths()? < busy_from =>
            {
                product.run(scatter::OnCpu { scratch }, sums, pool)
            }
            (_, Some(product)) if is_batched => product.run(GatherBatch { scratch }, sums, pool),
            (_, product) => product.expect("`new` has checked").run(Gather, sums, pool),
        }
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let tiles_from = (call.size("tiles_from", 0..=MAX_AXIS)?, call.flag("searches")?);
        let is_small = call.flag("is_small")?;
        let arguments = Arguments::new(call)?;
        let Arguments { by_source, by_target, busy_from, sums, scratch, bounds, digits, .. } =
            &arguments;
        if let Some(product) = by_source.as_ref().or(by_target.as_ref()).filter(|_| is_small)
            && small::multiply(product, by_source.is_some(), sums, gpu)?
        {
            return Ok(());
        }
        let exactly = by_target.as_ref().filter(|_| digits.len() > 0);
        let exact = exactly
            .map(|product| Exact::begin(product, [sums, bounds, digits], gpu))
            .transpose()?;
        let to = |when| {
            let is_choice = (1..NEVER).contains(busy_from);
            let gate =
                if is_choice { Gate { when, busy_from: *busy_from as u32 } } else { Gate::OPEN };
            Destination { gate, ..exact.map_or(Destination::new(sums), |exact| exact.to) }
        };
        let (quiet, busy) = (to(When::Quiet), to(When::Busy));
        let try_tiles = |transpose: Option<Transpose>| match by_source {
            Some(product) => {
                let is_scratch_free = *busy_from == NEVER && product.positions.is_none();
                let copies = Copies::within(scratch, product).filter(|_| is_scratch_free);
                scatter_tiles::launch(
                    product,
                    arguments.tile_starts,
                    tiles_from,
                    quiet.followed_if(transpose.is_some()),
                    transpose,
                    copies,
                    gpu,
                )
            }
            None => Ok(false),
        };
        let is_tiled = match by_target.as_ref().filter(|_| *busy_from < NEVER) {
            Some(product) if arguments.is_batched => {
                // An idle kernel costs a microsecond, so tiles transpose if they have no other
                // work.
                let transpose = Transpose::new(product.spikes, product.sum, scratch)?;
                let is_tiled = try_tiles(Some(transpose))?;
                if !is_tiled {
                    transpose.launch(product.spikes, product.sum, busy.gate, gpu)?;
                }
                let busy = busy.followed_if(by_source.is_some() && !is_tiled);
                gather_batch::launch(product, transpose, busy, gpu)?;
                is_tiled
            }
            Some(product) => {
                gather::launch(product, scratch, busy.followed_if(by_source.is_some()), gpu)?;
                try_tiles(None)?
            }
            None => try_tiles(None)?,
        };
        if let Some(product) = by_source.as_ref().filter(|_| !is_tiled) {
            scatter::launch(product, quiet, gpu)?;
        }
        exact.zip(exactly).map_or(Ok(()), |(exact, product)| exact.finish(product, gpu))
    }

    fn kernels() -> Vec<Kernel> {
        scatter::kernels()
            .chain(gather::kernels())
            .chain(exact::kernels())
            .chain(transpose::kernels())
            .chain(regroup::kernels())
            .chain(scatter_tiles::kernels())
            .chain(gather_batch::kernels())
            .chain(small::kernels())
            .collect()
    }
}
