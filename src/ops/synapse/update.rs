//! Adds a value of the neuron at the other end to each weight of a neuron that spiked, and clips
//! it.

use std::iter;

use half::{bf16, f16};
use num_traits::AsPrimitive;

use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType, Element, RealOf, with_type};
use crate::error::{Result, ensure};
use crate::ops::sparse::csr::{Csr, Structure, column};
use crate::ops::sparse::events::{self, Events};
use crate::ops::sparse::number::count_active;
use crate::ops::sparse::spikes::SpikeBatch;
use crate::real::Real;
use crate::simd::prefetch;
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS, Op, Output, Pool};

/// Entries that a GPU thread looks at, where all must be.
const STRIP: usize = 4;

/// Entries that make a CPU task worth handing to another thread: if all are read, and if few are.
const TASK_ENTRIES: usize = 1 << 17;
const QUIET_TASK_ENTRIES: usize = 1 << 21;

pub struct Update;

struct Arguments<'a, Memory> {
    structure: Structure<'a, Memory>,
    /// Whether the spikes are along the rows, and the values along the columns.
    by_row: bool,
    /// Of each entry's weight, if the structure is a column-major view. Otherwise empty.
    positions: Input<'a, Memory>,
    spikes: SpikeBatch<'a, Memory>,
    values: Input<'a, Memory>,
    bounds: Input<'a, Memory>,
    /// Updated in place.
    data: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, by_row) = (call.size("sources", 1..=MAX_AXIS)?, call.flag("by_row")?);
        // These only order the call. See `jax_ops/_ordering.py`.
        let tokens = call.size("tokens", 0..=MAX_AXIS)?;
        let names = ["spikes", "values", "bounds", "indices", "indptr", "positions"];
        let ([spikes, values, bounds, indices, indptr, positions], [data]) =
            call.skipping(tokens).buffers(names, ["data"], 1)?;
        spikes.expect_dtype(&[DType::Bool, DType::U32])?;
        let spikes = SpikeBatch::new(spikes, sources)?;
        let (fired, other) = (spikes.sizes(), (1, values.len()));
        let (rows, columns) = if by_row { (fired, other) } else { (other, fired) };
        let structure = Structure::new(indices, indptr, rows, columns)?;
        ensure!(!structure.has_no_work(), "the matrix must not be empty");
        data.expect_dtype(&DType::FLOATS)?;
        data.expect_len(structure.entries)?;
        values.expect_dtype(&[data.dtype().real()])?;
        bounds.expect(values.dtype(), 2)?;
        if positions.len() > 0 {
            positions.expect(DType::I32, if by_row { structure.entries } else { 0 })?;
        }
        Ok(Self { structure, by_row, positions, spikes, values, bounds, data })
    }
}

#[apply(twin)]
struct Parameters {
    events: Events,
    positions: DevicePointer,
    values: DevicePointer,
    bounds: DevicePointer,
    data: DevicePointer,
}

fn kernel(weight: DType, by_row: bool) -> Kernel {
    let name = if by_row { "update_rows" } else { "update_columns" };
    Kernel::new::<Parameters>(source!("synapse/update.cu"), name, &[weight, weight.real()])
}

impl Op for Update {
    const NAME: &'static str = "csr_update";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.data.dtype(), W in [f16, bf16, f32, f64] => arguments.run::<W, RealOf<W>>(pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { structure, by_row, positions, spikes, values, bounds, data } =
            Arguments::new(call)?;
        let (events, mut grid) = events::plan(&structure, spikes, gpu);
        if !by_row {
            grid = Grid::covering(structure.entries.div_ceil(STRIP), grid.threads);
        }
        let parameters = Parameters {
            events,
            positions: positions.pointer(),
            values: values.pointer(),
            bounds: bounds.pointer(),
            data: data.pointer(),
        };
        gpu.launch(kernel(data.dtype(), by_row), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::FLOATS.into_iter().flat_map(|w| [kernel(w, true), kernel(w, false)]).collect()
    }
}

impl Arguments<'_, Host> {
    fn run<W: Element + AsPrimitive<R>, R: Real + AsPrimitive<W>>(self, pool: &Pool) -> Result<()> {
        let (csr, spikes) = (self.structure.on_host()?, self.spikes.buffer.slice::<Bool>()?);
        let (values, bounds) = (self.values.slice::<R>()?, self.bounds.slice::<R>()?);
        let bounds = [bounds[0], bounds[1]];
        let change = |weight: &mut W, by: R| *weight = (weight.as_() + by).clipped(bounds).as_();
        let data = self.data.into_slice::<W>()?;
        if self.positions.len() > 0 {
            through_view(csr, self.positions.slice()?, spikes, values, data, change);
        } else if self.by_row {
            along_rows(csr, spikes, values, data, change, pool);
        } else if count_active(spikes) > 0 {
            along_columns(csr, spikes, values, data, change, pool);
        }
        Ok(())
    }
}

fn along_rows<W: Element, R: Element>(
    csr: Csr,
    spikes: &[Bool],
    values: &[R],
    data: &mut [W],
    change: impl Fn(&mut W, R) + Sync,
    pool: &Pool,
) {
    pool.for_each(data.chunks_mut(QUIET_TASK_ENTRIES).enumerate(), |(task, data)| {
        let first = task * QUIET_TASK_ENTRIES;
        csr.for_each_event(spikes, first..first + data.len(), |_, entries| {
            let weights = &mut data[entries.start - first..entries.end - first];
            for (weight, &other) in iter::zip(weights, &csr.indices[entries]) {
                values.get(column(other)).inspect(|&&value| change(weight, value));
            }
        });
    });
}

/// Reads every index.
fn along_columns<W: Element, R: Element>(
    csr: Csr,
    spikes: &[Bool],
    values: &[R],
    data: &mut [W],
    change: impl Fn(&mut W, R) + Sync,
    pool: &Pool,
) {
    pool.for_each(data.chunks_mut(TASK_ENTRIES).enumerate(), |(task, data)| {
        let first = task * TASK_ENTRIES;
        let mut remaining = first..first + data.len();
        for row in csr.rows_holding(&remaining) {
            let entries = csr.take_row(row, &mut remaining);
            let weights = &mut data[entries.start - first..entries.end - first];
            for (weight, &fired) in iter::zip(weights, &csr.indices[entries]) {
                if spikes.get(column(fired)).is_some_and(|spike| spike.0 != 0) {
                    change(weight, values[row]);
                }
            }
        }
    });
}

/// The weights of a column lie far apart, so they are fetched a stage ahead.
fn through_view<W: Element, R: Element>(
    view: Csr,
    positions: &[i32],
    spikes: &[Bool],
    values: &[R],
    data: &mut [W],
    change: impl Fn(&mut W, R),
) {
    const STAGE: usize = 128;
    view.for_each_event(spikes, 0..positions.len(), |_, entries| {
        let others = view.indices[entries.clone()].chunks(STAGE);
        for (places, others) in iter::zip(positions[entries].chunks(STAGE), others) {
            places.iter().filter_map(|&place| data.get(column(place))).for_each(prefetch);
            for (&place, &other) in iter::zip(places, others) {
                if let (Some(weight), Some(&value)) =
                    (data.get_mut(column(place)), values.get(column(other)))
                {
                    change(weight, value);
                }
            }
        }
    });
}
