//! `ring[now + delay, target] += spike * weight`, for the entries of each row that spiked.

use std::iter;
use std::ops::Range;

use super::ring::{Delays, DeviceDelays, DeviceRing, ReadDelays, Ring};
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::pieces::pieces;
use crate::ops::sparse::csr::{Csr, Structure};
use crate::ops::sparse::events::{self, Events};
use crate::ops::sparse::number::{Spike, Sum};
use crate::ops::sparse::parts::for_each_vector;
use crate::ops::sparse::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use crate::ops::sparse::spikes::Spikes;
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
    ring: Ring<'a, Memory>,
    sums: Output<'a, Memory>,
}

impl<'a, Memory: Copy> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (sources, slots) =
            (call.size("sources", 1..=MAX_AXIS)?, call.size("slots", 1..=MAX_AXIS)?);
        let names = ["data", "spikes", "step", "delays", "indices", "indptr", "positions"];
        let ([data, spikes, step, delays, indices, indptr, positions], [sums, _]) =
            call.buffers(names, ["ring", "mark"], 1)?;
        let (spikes, ring) = (Spikes::new(spikes, sources)?, Ring::new(&sums, step, slots)?);
        let (from, to) = (spikes.sizes(), (ring.vectors, ring.targets));
        let structure = if positions.len() == 0 {
            Structure::new(indices, indptr, from, to)?
        } else {
            positions.expect(DType::I32, indices.len())?;
            Structure::new(indices, indptr, to, from)?
        };
        ensure!(!structure.has_no_work(), "the matrix must not be empty");
        let delays = Delays::new(delays, structure.entries, slots)?;
        let product = Product::new(structure, data, spikes, sums.dtype())?;
        Ok(Self { product, positions, delays, ring, sums })
    }
}

/// `Delay` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    events: Events,
    weights: DeviceWeights,
    delays: DeviceDelays,
    ring: DeviceRing,
}

fn by_events(types: [DType; 3]) -> Kernel {
    Kernel::new(source!("synapse/delay.cu"), "delay", &types)
}

fn in_order([weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new(source!("synapse/delay.cu"), "delay_in_order", &[weight, sum])
}

impl Op for Delay {
    const NAME: &'static str = "deliver_delayed";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Arguments { product, positions, delays, ring, sums } = Arguments::new(call)?;
        positions.expect_len(0)?;
        product.run(OnCpu { ring, read_delays: delays.reader()? }, sums, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Arguments { mut product, positions, delays, ring, sums } = Arguments::new(call)?;
        let (events, mut grid) = events::plan(&product.structure, product.spikes, gpu);
        let mut kernel = by_events(product.types());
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
        };
        gpu.launch(kernel, grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        let ordered = all_types().filter(|types| types[1] == types[2] && types[2] != DType::I32);
        all_types().map(by_events).chain(ordered.map(in_order)).collect()
    }
}

struct OnCpu<'a> {
    ring: Ring<'a, Host>,
    read_delays: ReadDelays<'a>,
}

impl OnCpu<'_> {
    /// Where in one vector's ring each entry arrives, or `u32::MAX` if it is dropped.
    fn find_places(&self, csr: &Csr, entries: Range<usize>, now: u32, places: &mut [u32]) {
        let (slots, targets) = (self.ring.slots as u32, self.ring.targets as u32);
        (self.read_delays)(entries.clone(), places);
        for (place, &target) in iter::zip(places, &csr.indices[entries]) {
            let (delay, target) = (*place, target as u32);
            let slot = now.wrapping_add(delay);
            let slot = if slot < slots { slot } else { slot - slots };
            let inside = slot.wrapping_mul(targets).wrapping_add(target);
            *place = if delay < slots && target < targets { inside } else { u32::MAX };
        }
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
                    self.find_places(&csr, staged.clone(), now, places);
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
