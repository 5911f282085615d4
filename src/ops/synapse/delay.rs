//! `ring[now + delay, target] += spike * weight`, for the entries of each row that spiked.
//!
//! An entry without a valid delay adds NaN, after the least delay.

use std::iter;
use std::ops::Range;

use super::ring::{Delays, DeviceDelays, DeviceRing, ReadDelays, Ring, Timing};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::pieces::pieces;
use crate::ops::sparse::csr::{Csr, DeviceCsr, Structure};
use crate::ops::sparse::events::{self, Events};
use crate::ops::sparse::number::{Spike, Sum};
use crate::ops::sparse::parts::for_each_vector;
use crate::ops::sparse::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use crate::ops::sparse::spikes::SpikeBatch;
use crate::simd::prefetch;
use crate::xla::{Call, Device, Host, Input, MAX_AXIS, Op, Output, Pool};

/// Entries whose places the CPU works out, and starts to fetch, before it adds to any.
const STAGE: usize = 128;

pub struct Delay;

struct Arguments<'a, Memory> {
    product: Product<'a, Memory>,
    /// Not empty if the structure is the column-major view, which a GPU sums in order.
    positions: Input<'a, Memory>,
    delays: Delays<'a, Memory>,
    /// The structure that the delays were given on, if it is not known to be the matrix's.
    of_delays: Option<Structure<'a, Memory>>,
    ring: Ring<'a, Memory>,
    sums: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, slots) =
            (call.size("sources", 1..=MAX_AXIS)?, call.size("slots", 1..=MAX_AXIS)?);
        let timing = Timing::new(&call, slots)?;
        let mut names = vec!["data", "spikes", "step", "delays", "indices", "indptr", "positions"];
        if call.flag("compares")? {
            names.extend(["indices of delays", "indptr of delays"]);
        }
        let (inputs, mut outputs) = call.lists(&names, &["ring", "token"], 1)?;
        let (&[data, spikes, step, delays, indices, indptr, positions], given) =
            inputs.split_first_chunk().expect("each name has a buffer");
        let sums = outputs.swap_remove(0);
        let (spikes, ring) = (SpikeBatch::new(spikes, sources)?, Ring::new(&sums, step, slots)?);
        let (from, to) = (spikes.sizes(), (ring.vectors, ring.targets));
        let structure = if positions.len() == 0 {
            Structure::new(indices, indptr, from, to)?
        } else {
            positions.expect(DType::I32, indices.len())?;
            Structure::new(indices, indptr, to, from)?
        };
        ensure!(!structure.has_no_work(), "the matrix must not be empty");
        let delays = Delays::new(delays, structure.entries, timing)?;
        let of_delays = (!given.is_empty()).then(|| {
            given[0].expect_len(structure.entries)?;
            Structure::new(given[0], given[1], from, to)
        });
        let product = Product::new(structure, data, spikes, sums.dtype())?;
        Ok(Self { product, positions, delays, of_delays: of_delays.transpose()?, ring, sums })
    }
}

#[apply(twin)]
struct Parameters {
    events: Events,
    weights: DeviceWeights,
    delays: DeviceDelays,
    ring: DeviceRing,
    of_delays: DeviceCsr,
}

fn by_events(types: [DType; 3], compares: bool) -> Kernel {
    Kernel::new::<Parameters>(source!("synapse/delay.cu"), "delay", &types)
        .with_sizes(&[compares.into()])
}

fn in_order([weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new::<Parameters>(source!("synapse/delay.cu"), "delay_in_order", &[weight, sum])
}

impl Op for Delay {
    const NAME: &'static str = "deliver_delayed";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Arguments { product, positions, delays, of_delays, ring, sums } = Arguments::new(call)?;
        positions.expect_len(0)?;
        let of_delays = of_delays.map(|structure| structure.on_host()).transpose()?;
        let (timing, read_delays) = (delays.timing, delays.reader()?);
        product.run(OnCpu { ring, timing, read_delays, of_delays }, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { mut product, positions, delays, of_delays, ring, sums } =
            Arguments::new(call)?;
        let (events, mut grid) = events::plan(&product.structure, product.spikes, gpu);
        let mut kernel = by_events(product.types(), of_delays.is_some());
        if positions.len() > 0 {
            // Even a shared weight needs them here, for the delays.
            product.positions = Some(positions);
            kernel = in_order(product.types());
            grid = Grid::covering(32 * ring.vectors * ring.targets, grid.threads);
        }
        let parameters = Parameters {
            events,
            weights: product.weights(),
            delays: delays.on_device(),
            ring: ring.on_device(&sums),
            of_delays: of_delays.map_or(DeviceCsr::NONE, |structure| structure.on_device()),
        };
        gpu.launch(kernel, grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        let ordered = all_types().filter(|types| types[1] == types[2] && types[2] != DType::I32);
        let both = |types| [false, true].map(|compares| by_events(types, compares));
        all_types().flat_map(both).chain(ordered.map(in_order)).collect()
    }
}

struct OnCpu<'a> {
    ring: Ring<'a, Host>,
    timing: Timing,
    read_delays: ReadDelays<'a>,
    of_delays: Option<Csr<'a>>,
}

/// The place of an entry that is padding.
const NOWHERE: u32 = u32::MAX;
/// Set in the place of an entry without a valid delay.
const INVALID: u32 = 1 << 31;

impl OnCpu<'_> {
    /// Where in one vector's ring some entries of one row arrive. Returns whether all are valid.
    fn find_places(&self, csr: &Csr, entries: Range<usize>, now: u32, places: &mut [u32]) -> bool {
        let (slots, targets) = (self.ring.slots as u32, self.ring.targets as u32);
        let (Timing { least, limit, .. }, columns) = (self.timing, &csr.indices[entries.clone()]);
        (self.read_delays)(entries.clone(), places);
        if let Some(given) = self.of_delays {
            let row = csr.first_row_from(entries.start + 1).saturating_sub(1);
            let is_in_row =
                given.offset(row) <= entries.start && entries.end <= given.offset(row + 1);
            if !is_in_row || given.indices[entries] != *columns {
                places.fill(limit);
            }
        }
        let mut are_valid = true;
        for (place, &target) in iter::zip(places, columns) {
            let (is_valid, target) = ((least <= *place) & (*place < limit), target as u32);
            let slot = now.wrapping_add(if is_valid { *place } else { least });
            let slot = if slot < slots { slot } else { slot - slots };
            let inside = slot.wrapping_mul(targets).wrapping_add(target);
            let marked = inside | if is_valid { 0 } else { INVALID };
            *place = if target < targets { marked } else { NOWHERE };
            are_valid &= is_valid;
        }
        are_valid
    }
}

impl CpuKernel for OnCpu<'_> {
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let (now, all) = (self.ring.clock()?, 0..csr.indices.len());
        for_each_vector(spikes, csr.rows, all.len(), sums, pool, |vector, spikes, sums| {
            let (now, mut places) = (now(vector) as u32, [0; STAGE]);
            csr.for_each_event(spikes, all.clone(), |spike, entries| {
                for staged in pieces(entries, STAGE) {
                    let places = &mut places[..staged.len()];
                    if !self.find_places(&csr, staged.clone(), now, places) {
                        for place in
                            places.iter().filter(|&&place| place != NOWHERE && place >= INVALID)
                        {
                            sums[(place - INVALID) as usize] = A::SPOILED;
                        }
                    }
                    places.iter().filter_map(|&place| sums.get(place as usize)).for_each(prefetch);
                    for (entry, &place) in iter::zip(staged, &*places) {
                        if let Some(sum) = sums.get_mut(place as usize) {
                            *sum = sum.plus(spike.scale(weights.at(entry).as_()));
                        }
                    }
                }
            });
        });
        Ok(())
    }
}
