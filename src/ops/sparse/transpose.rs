//! Lays the vectors of a batch side by side, in panels, so that one read gives a neuron's spikes in
//! many of them.

use std::iter;

use super::destination::Gate;
use super::number::{Spike, Sum};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::cuda::layout::transpose::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Output, Pool};

/// Neurons that the CPU transposes at a time. Their values share a cache line in each vector.
pub const BLOCK: usize = 16;
const TASK_NEURONS: usize = 256 * BLOCK;

#[apply(twin)]
pub struct Transpose {
    pub transposed: DevicePointer,
    pub width: u32,
    pub has_bits: bool,
}

#[apply(twin)]
struct Parameters {
    spikes: DeviceSpikeBatch,
    gate: Gate,
    transpose: Transpose,
}

fn kernel(sum: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/transpose.cu"), "transpose", &[sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    [DType::F32, DType::F64, DType::I32].into_iter().map(kernel)
}

impl Transpose {
    pub const NONE: Self = Self { transposed: DevicePointer::NULL, width: 0, has_bits: false };

    /// `transposed` is `[neurons, words]` of bits, or `[panels, neurons, width]` of `sum`.
    pub fn new(
        spikes: SpikeBatch<Device>,
        sum: DType,
        transposed: &Output<Device>,
    ) -> Result<Self> {
        transposed.expect_dtype(&[DType::U32, sum])?;
        let has_bits = transposed.dtype() == DType::U32;
        let width = if has_bits { 32 } else { transposed.vectors()?.1 };
        ensure!(
            has_bits || [32, 64, 128].contains(&(width * sum.size())),
            "a panel cannot be {width} wide"
        );
        transposed.expect_len(
            spikes.size * spikes.vectors.div_ceil(width) * if has_bits { 1 } else { width },
        )?;
        Ok(Self { transposed: transposed.pointer(), width: width as u32, has_bits })
    }

    pub fn launch(
        self,
        spikes: SpikeBatch<Device>,
        sum: DType,
        gate: Gate,
        gpu: &Gpu,
    ) -> Result<()> {
        let thread_vectors = if self.has_bits { 16 } else { 32 / sum.size() };
        let threads =
            spikes.size * spikes.vectors.next_multiple_of(self.width as usize) / thread_vectors;
        let grid = Grid::covering(threads.min(gpu.multiprocessors() * 4 * THREADS), THREADS);
        gpu.launch(
            kernel(sum),
            grid,
            &Parameters { spikes: spikes.on_device(), gate, transpose: self },
        )
    }
}

/// Fills `transposed`, which is `[panels, size]`, from vectors of `size`. Missing vectors are
/// silent.
pub fn transpose<S: Spike<A>, A: Sum, const L: usize>(
    spikes: &[S],
    size: usize,
    transposed: &mut [[A; L]],
    pool: &Pool,
) {
    pool.for_each_piece(transposed, size, TASK_NEURONS, |panel, first, transposed| {
        for (first, block) in iter::zip((first..).step_by(BLOCK), transposed.chunks_mut(BLOCK)) {
            block.fill([A::default(); L]);
            for (lane, vector) in iter::zip(0..L, spikes[panel * L * size..].chunks(size)) {
                for (lanes, spike) in iter::zip(&mut *block, &vector[first..]) {
                    lanes[lane] = spike.scale_or_zero(A::from(1));
                }
            }
        }
    });
}
