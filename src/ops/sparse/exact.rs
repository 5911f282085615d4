//! The kernels that come before and after a product with exact sums, on a GPU.

use super::csr::DeviceCsr;
use super::destination::Destination;
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::DeviceSpikes;
use crate::cuda::{Gpu, Grid, Kernel, Start, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, Output};

const THREADS: usize = 1024;
const FINDING_WORDS: usize = 2;
/// Targets or spikes that make one more block of the survey worth while.
const BLOCK_VALUES: usize = 2 * THREADS;

/// `Exact` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Exact {
    by_target: DeviceCsr,
    weights: DeviceWeights,
    spikes: DeviceSpikes,
    pub to: Destination,
}

fn kernel(name: &'static str, [weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new(source!("sparse/exact.cu"), name, &[weight, sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let types = all_types().filter(|&[_, spike, sum]| spike == DType::Bool && sum != DType::I32);
    types.flat_map(|types| [kernel("survey", types), kernel("finish", types)])
}

impl Exact {
    pub fn begin(
        by_target: &Product<Device>,
        [sums, findings, digits]: [&Output<Device>; 3],
        gpu: &Gpu,
    ) -> Result<Self> {
        sums.expect_dtype(&DType::REALS)?;
        findings.expect_dtype(&[DType::U32])?;
        digits.expect(DType::U32, 4 * sums.len())?;
        ensure!(findings.len() >= FINDING_WORDS, "a survey needs room for its findings");
        let wanted = sums.len().max(by_target.spikes.buffer.len()).div_ceil(BLOCK_VALUES);
        let blocks = wanted.min(findings.len() / FINDING_WORDS);
        let exact = Self {
            by_target: by_target.structure.on_device(),
            weights: by_target.weights(),
            spikes: by_target.spikes.on_device(),
            to: Destination {
                digits: digits.pointer(),
                findings: findings.pointer(),
                surveyors: blocks as u32,
                ..Destination::new(sums)
            },
        };
        gpu.launch(kernel("survey", by_target.types()), Grid::new(blocks, THREADS), &exact)?;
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
