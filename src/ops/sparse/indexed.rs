//! `sums += spikes @ W`, given the matrix by source, by target or both.
//!
//! By source, spikes are scattered, at a cost that follows activity. By target they are gathered,
//! which wins once `busy_from` thousandths of the sources are active. Whatever is not given is empty,
//! and `jax_ops/_sparse/plan.py` decides what to give.

use super::csr::Structure;
use super::destination::{Destination, Gate, When};
use super::exact::{self, Exact};
use super::gather::{self, Gather};
use super::gather_batch::{self, GatherBatch};
use super::product::{Product, ShortColumns};
use super::scatter;
use super::scatter_tiles;
use super::spikes::Spikes;
use super::turn::{self, Turn};
use crate::cuda::{Gpu, Kernel};
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, Host, Input, MAX_AXIS, Op, Output, Pool};

/// A `busy_from` that no activity reaches. The matrix by target then serves only exact sums.
const NEVER: usize = 1001;

pub struct Indexed;

struct Arguments<'a, Memory> {
    by_source: Option<Product<'a, Memory>>,
    cuts: Input<'a, Memory>,
    by_target: Option<Product<'a, Memory>>,
    busy_from: usize,
    /// Whether gathering takes all vectors at once.
    is_batched: bool,
    /// Updated in place.
    sums: Output<'a, Memory>,
    scratch: Output<'a, Memory>,
    /// For exact sums on a GPU.
    findings: Output<'a, Memory>,
    digits: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, busy_from) =
            (call.size("sources", 1..=MAX_AXIS)?, call.size("busy_from", 0..=NEVER)?);
        let is_batched = call.flag("is_batched")?;
        let inputs = [
            "data",
            "spikes",
            "short columns",
            "high bits",
            "cuts",
            "indices by source",
            "indptr by source",
            "positions by source",
            "indices by target",
            "indptr by target",
            "positions by target",
        ];
        let ([data, spikes, low, high, cuts, views @ ..], [sums, scratch, findings, digits]) =
            call.buffers(inputs, ["sums", "scratch", "findings", "digits"], 1)?;
        let spikes = Spikes::new(spikes, sources)?;
        let (from, to) = (spikes.sizes(), sums.vectors()?);
        let view = |first: usize, by_row, by_column| {
            let [indices, indptr, positions] = [0, 1, 2].map(|i| views[first + i]);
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
        let (by_source, by_target) = (view(0, from, to)?, view(3, to, from)?);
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
            cuts,
            by_target,
            busy_from,
            is_batched,
            sums,
            scratch,
            findings,
            digits,
        })
    }
}

impl Op for Indexed {
    const NAME: &'static str = "csr_indexed";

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
        let tiles_from = call.size("tiles_from", 0..=MAX_AXIS)?;
        let arguments = Arguments::new(call)?;
        let Arguments { by_source, by_target, busy_from, sums, scratch, findings, digits, .. } =
            &arguments;
        let exactly = by_target.as_ref().filter(|_| digits.len() > 0);
        let exact = exactly
            .map(|product| Exact::begin(product, [sums, findings, digits], gpu))
            .transpose()?;
        let to = |when| {
            let is_choice = (1..NEVER).contains(busy_from);
            let gate =
                if is_choice { Gate { when, busy_from: *busy_from as u32 } } else { Gate::OPEN };
            Destination { gate, ..exact.map_or(Destination::new(sums), |exact| exact.to) }
        };
        let (quiet, busy) = (to(When::Quiet), to(When::Busy));
        let try_tiles = |turn| match by_source {
            Some(product) => {
                scatter_tiles::launch(product, arguments.cuts, tiles_from, quiet, turn, gpu)
            }
            None => Ok(false),
        };
        let is_tiled = match by_target.as_ref().filter(|_| *busy_from < NEVER) {
            Some(product) if arguments.is_batched => {
                // An idle kernel costs a microsecond, so tiles do the turn if they have no other work.
                let turn = Turn::new(product.spikes, product.sum, scratch)?;
                let is_tiled = try_tiles(Some(turn))?;
                if !is_tiled {
                    turn.launch(product.spikes, product.sum, busy.gate, gpu)?;
                }
                gather_batch::launch(product, turn, busy, gpu)?;
                is_tiled
            }
            Some(product) => {
                gather::launch(product, scratch, busy, gpu)?;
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
        exact::kernels()
            .chain(turn::kernels())
            .chain(scatter_tiles::kernels())
            .chain(gather_batch::kernels())
            .collect()
    }
}
