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

/// `Turn` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    spikes: DeviceSpikes,
    gate: Gate,
    turned: DevicePointer,
    width: u32,
}

fn kernel(name: &'static str, sum: DType) -> Kernel {
    Kernel::new(source!("sparse/turn.cu"), name, &[sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    [DType::F32, DType::F64, DType::I32]
        .into_iter()
        .flat_map(|sum| [kernel("turn_values", sum), kernel("turn_bits", sum)])
}

/// `turned` is `[neurons, words]` of bits, or `[slabs, neurons, width]` of `sum`. Returns the width.
pub fn launch(
    spikes: Spikes<Device>,
    sum: DType,
    gate: Gate,
    turned: &Output<Device>,
    gpu: &Gpu,
) -> Result<usize> {
    turned.expect_dtype(&[DType::U32, sum])?;
    let (name, width, threads) = if turned.dtype() == DType::U32 {
        turned.expect_len(spikes.size * spikes.vectors.div_ceil(32))?;
        ("turn_bits", 32, 2 * turned.len())
    } else {
        let (_, width) = turned.vectors()?;
        ensure!([32, 64, 128].contains(&(width * sum.size())), "a slab cannot be {width} wide");
        turned.expect_len(spikes.size * spikes.vectors.next_multiple_of(width))?;
        ("turn_values", width, turned.len() * sum.size() / 32)
    };
    let parameters = Parameters {
        spikes: spikes.on_device(),
        gate,
        turned: turned.pointer(),
        width: width as u32,
    };
    let grid = Grid::covering(threads.min(gpu.multiprocessors() * 4 * THREADS), THREADS);
    gpu.launch(kernel(name, sum), grid, &parameters).map(|()| width)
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
