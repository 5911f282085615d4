//! Lays the vectors of a batch side by side, in slabs, so that one read gives a neuron's spikes in
//! many of them.

use std::iter;

use super::destination::Gate;
use super::number::{Spike, Sum};
use super::spikes::{DeviceSpikes, Spikes};
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Output, Pool};

const THREADS: usize = 256;

/// Neurons that the CPU turns at a time. Their values share a cache line in each vector.
pub const BLOCK: usize = 16;
const TASK_NEURONS: usize = 256 * BLOCK;

/// `Turn` in `kernels/sparse/turn.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Turn {
    pub turned: DevicePointer,
    pub width: u32,
    pub has_bits: bool,
}

/// `TurnAlone` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    spikes: DeviceSpikes,
    gate: Gate,
    turn: Turn,
}

fn kernel(sum: DType) -> Kernel {
    Kernel::new(source!("sparse/turn.cu"), "turn", &[sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    [DType::F32, DType::F64, DType::I32].into_iter().map(kernel)
}

impl Turn {
    pub const NONE: Self = Self { turned: DevicePointer::NULL, width: 0, has_bits: false };

    /// `turned` is `[neurons, words]` of bits, or `[slabs, neurons, width]` of `sum`.
    pub fn new(spikes: Spikes<Device>, sum: DType, turned: &Output<Device>) -> Result<Self> {
        turned.expect_dtype(&[DType::U32, sum])?;
        let has_bits = turned.dtype() == DType::U32;
        let width = if has_bits { 32 } else { turned.vectors()?.1 };
        ensure!(
            has_bits || [32, 64, 128].contains(&(width * sum.size())),
            "a slab cannot be {width} wide"
        );
        turned.expect_len(
            spikes.size * spikes.vectors.div_ceil(width) * if has_bits { 1 } else { width },
        )?;
        Ok(Self { turned: turned.pointer(), width: width as u32, has_bits })
    }

    pub fn launch(self, spikes: Spikes<Device>, sum: DType, gate: Gate, gpu: &Gpu) -> Result<()> {
        let thread_vectors = if self.has_bits { 16 } else { 32 / sum.size() };
        let threads =
            spikes.size * spikes.vectors.next_multiple_of(self.width as usize) / thread_vectors;
        let grid = Grid::covering(threads.min(gpu.multiprocessors() * 4 * THREADS), THREADS);
        gpu.launch(kernel(sum), grid, &Parameters { spikes: spikes.on_device(), gate, turn: self })
    }
}

/// Fills `turned`, which is `[slabs, size]`, from vectors of `size`. Missing vectors are silent.
pub fn turn<S: Spike<A>, A: Sum, const L: usize>(
    spikes: &[S],
    size: usize,
    turned: &mut [[A; L]],
    pool: &Pool,
) {
    pool.for_each_piece(turned, size, TASK_NEURONS, |slab, first, turned| {
        for (first, block) in iter::zip((first..).step_by(BLOCK), turned.chunks_mut(BLOCK)) {
            block.fill([A::default(); L]);
            for (lane, vector) in iter::zip(0..L, spikes[slab * L * size..].chunks(size)) {
                for (lanes, spike) in iter::zip(&mut *block, &vector[first..]) {
                    lanes[lane] = spike.scale_or_zero(A::from(1));
                }
            }
        }
    });
}
