//! The kernels that come before and after a product with exact sums, on a GPU.

use super::csr::DeviceCsr;
use super::destination::Destination;
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::DeviceSpikeBatch;
use crate::cuda::layout::exact::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, Output};

const BOUND_WORDS: usize = 2;
/// Targets or spikes that make one more block of `find_bounds` worth while.
const BLOCK_VALUES: usize = 2 * THREADS;

#[apply(twin)]
pub struct Exact {
    by_target: DeviceCsr,
    weights: DeviceWeights,
    spikes: DeviceSpikeBatch,
    pub to: Destination,
}

fn kernel(name: &'static str, [weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new::<Exact>(source!("sparse/exact.cu"), name, &[weight, sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let types = all_types().filter(|&[_, spike, sum]| spike == DType::Bool && sum != DType::I32);
    types.flat_map(|types| [kernel("find_bounds", types), kernel("finish", types)])
}

impl Exact {
    pub fn begin(
        by_target: &Product<Device>,
        [sums, bounds, digits]: [&Output<Device>; 3],
        gpu: &Gpu,
    ) -> Result<Self> {
        sums.expect_dtype(&DType::REALS)?;
        bounds.expect_dtype(&[DType::U32])?;
        digits.expect(DType::U32, 4 * sums.len())?;
        ensure!(bounds.len() >= BOUND_WORDS, "bounds must have room for one");
        let wanted = sums.len().max(by_target.spikes.buffer.len()).div_ceil(BLOCK_VALUES);
        let blocks = wanted.min(bounds.len() / BOUND_WORDS);
        let exact = Self {
            by_target: by_target.structure.on_device(),
            weights: by_target.weights(),
            spikes: by_target.spikes.on_device(),
            to: Destination {
                digits: digits.pointer(),
                bounds: bounds.pointer(),
                bound_count: blocks as u32,
                is_followed: true,
                ..Destination::new(sums)
            },
        };
        gpu.launch(kernel("find_bounds", by_target.types()), Grid::new(blocks, THREADS), &exact)?;
        Ok(exact)
    }

    /// Adds the exact sums to the result.
    pub fn finish(&self, by_target: &Product<Device>, gpu: &Gpu) -> Result<()> {
        let threads = self.to.count.min(gpu.multiprocessors() * THREADS);
        gpu.launch_with(
            Start::Early,
            kernel("finish", by_target.types()),
            Grid::covering(threads, THREADS),
            self,
        )
    }
}
