//! `sums += spikes @ W`: each row that spiked adds its weights to its targets.

use std::iter;
use std::ops::Range;

use super::csr::{Csr, column};
use super::destination::{Destination, variants};
use super::events::{self, Events};
use super::number::{Spike, Sum};
use super::parts::{MOST_PARTS, count_parts, for_each_vector, sum_in_parts};
use super::product::{CpuKernel, DeviceWeights, Product, Weight, Weights, all_types};
use crate::cuda::{Gpu, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::pieces::pieces;
use crate::simd::prefetch;
use crate::xla::{Device, Host, Output, Pool};

/// Indices in a cache line.
const LINE: usize = 16;

#[apply(twin)]
struct Parameters {
    events: Events,
    weights: DeviceWeights,
    to: Destination,
}

fn kernel(types: [DType; 3], is_exact: usize) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/scatter.cu"), "scatter", &types)
        .with_sizes(&[is_exact])
}

pub fn launch(product: &Product<Device>, to: Destination, gpu: &Gpu) -> Result<()> {
    let (events, grid) = events::plan(&product.structure, product.spikes, gpu);
    let parameters = Parameters { events, weights: product.weights(), to };
    gpu.launch_with(
        to.gate.start_of_scatter(),
        kernel(product.types(), to.is_exact()),
        grid,
        &parameters,
    )
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    all_types().flat_map(|types| variants(types[2], move |is_exact| kernel(types, is_exact)))
}

pub struct OnCpu<'a> {
    pub scratch: Output<'a, Host>,
}

impl CpuKernel for OnCpu<'_> {
    /// Threads take whole vectors of a batch. They share a lone vector by summing parts of it
    /// into the scratch, which has room for a few more copies of the sums.
    fn run<W: Weight<A>, S: Spike<A>, A: Sum>(
        self,
        csr: Csr,
        weights: Weights<W>,
        spikes: &[S],
        sums: &mut [A],
        pool: &Pool,
    ) -> Result<()> {
        let matrix = Matrix { csr, weights };
        if spikes.len() == csr.rows {
            matrix.deliver_in_parts(spikes, sums, self.scratch.into_slice()?, pool);
            return Ok(());
        }
        let entries = csr.indices.len();
        for_each_vector(spikes, csr.rows, entries, sums, pool, |_, spikes, sums| {
            add_product(csr, weights, spikes, sums);
        });
        Ok(())
    }
}

/// For one vector, in one thread.
pub fn add_product<W: Weight<A>, S: Spike<A>, A: Sum>(
    csr: Csr,
    weights: Weights<W>,
    spikes: &[S],
    sums: &mut [A],
) {
    Matrix { csr, weights }.deliver(spikes, 0..csr.indices.len(), sums);
}

struct Matrix<'a, W> {
    csr: Csr<'a>,
    weights: Weights<'a, W>,
}

impl<W: Copy + Sync> Matrix<'_, W> {
    /// The parts depend on the spikes but not on the number of threads, so neither do the sums.
    fn deliver_in_parts<S: Spike<A>, A: Sum>(
        &self,
        spikes: &[S],
        sums: &mut [A],
        scratch: &mut [A],
        pool: &Pool,
    ) where
        W: Weight<A>,
    {
        let (csr, all) = (self.csr, 0..self.csr.indices.len());
        let mut active = 0;
        if scratch.len() >= csr.columns {
            csr.for_each_event(spikes, all.clone(), |_, entries| active += entries.len());
        }
        let parts = count_parts(active, csr.columns, scratch.len());
        if parts == 1 {
            return self.deliver(spikes, all, sums);
        }

        // Cut the entries where each part gets as many active ones, in the middle of a row if need
        // be.
        let mut bounds = [all.end; MOST_PARTS + 1];
        let (mut part, mut seen) = (0, 0);
        csr.for_each_event(spikes, all, |_, entries| {
            while part < parts && active / parts * part < seen + entries.len() {
                bounds[part] = entries.start + active / parts * part - seen;
                part += 1;
            }
            seen += entries.len();
        });
        sum_in_parts(parts, sums, scratch, pool, |part, copy| {
            self.deliver(spikes, bounds[part]..bounds[part + 1], copy);
        });
    }

    /// Adds the active ones among `entries` to `sums`.
    fn deliver<S: Spike<A>, A: Sum>(&self, spikes: &[S], entries: Range<usize>, sums: &mut [A])
    where
        W: Weight<A>,
    {
        // Active rows lie far apart, so each is fetched while the one before it is delivered.
        let mut pending = (S::default(), 0..0);
        self.csr.for_each_event(spikes, entries, |spike, entries| {
            let upcoming = entries.clone();
            let (spike, entries) = std::mem::replace(&mut pending, (spike, entries));
            self.deliver_row(spike, entries, upcoming, sums);
        });
        self.deliver_row(pending.0, pending.1, 0..0, sums);
    }

    #[inline]
    fn deliver_row<S: Spike<A>, A: Sum>(
        &self,
        spike: S,
        entries: Range<usize>,
        upcoming: Range<usize>,
        sums: &mut [A],
    ) where
        W: Weight<A>,
    {
        // A line at a time: a burst of prefetches would stall until the first ones arrive.
        let mut lines = upcoming.step_by(LINE);
        let mut fetch_line = || {
            if let Some(entry) = lines.next() {
                prefetch(&self.csr.indices[entry]);
                self.weights.fetch_line(entry);
            }
        };
        fetch_line();
        fetch_line();
        let mut add = |target: i32, term: A| {
            if let Some(sum) = sums.get_mut(column(target)) {
                *sum = sum.plus(term);
            }
        };
        let (targets, last_targets) = self.csr.indices[entries.clone()].as_chunks::<LINE>();
        match self.weights {
            Weights::Shared(weight) => {
                let term = spike.scale(weight.as_());
                for targets in targets {
                    fetch_line();
                    targets.iter().for_each(|&target| add(target, term));
                }
                last_targets.iter().for_each(|&target| add(target, term));
            }
            Weights::Each(weights) => {
                let (weights, last_weights) = weights[entries].as_chunks::<LINE>();
                let mut add =
                    |(&target, weight): (&i32, &W)| add(target, spike.scale(weight.as_()));
                for (targets, weights) in iter::zip(targets, weights) {
                    fetch_line();
                    iter::zip(targets, weights).for_each(&mut add);
                }
                iter::zip(last_targets, last_weights).for_each(add);
            }
            // These weights lie far apart. A short loop keeps many of their reads under way.
            Weights::Placed(_) => {
                for line in pieces(entries.clone(), LINE) {
                    fetch_line();
                    for entry in line {
                        let weight =
                            self.weights.fetching(entry, (entry + 2 * LINE).min(entries.end - 1));
                        add(self.csr.indices[entry], spike.scale(weight.as_()));
                    }
                }
            }
        }
    }
}
