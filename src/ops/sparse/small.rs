//! Launches the kernels for a small matrix and a large batch, whose sums are f32.

use super::csr::{DeviceCsr, Structure};
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::cuda::layout::small::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Device, DevicePointer, Output};

const WARP: usize = 32;
const OUTER_BLOCKS_PER_MULTIPROCESSOR: usize = 2;

#[apply(twin)]
struct Parameters {
    csr: DeviceCsr,
    weights: DeviceWeights,
    spikes: DeviceSpikeBatch,
    right: DeviceSpikeBatch,
    sums: DevicePointer,
    count: usize,
}

fn kernel(name: &'static str, weight: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("sparse/small.cu"), name, &[weight])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let types = all_types().filter(|&[_, spike, sum]| spike == sum && sum == DType::F32);
    let products =
        types.flat_map(|[x, ..]| [kernel("scatter_small", x), kernel("gather_small", x)]);
    products.chain([kernel("outer_small", DType::F32)])
}

/// Returns false, and does nothing, if the matrix and so many `cells` do not fit shared memory.
fn launch(
    kernel: Kernel,
    [blocks, cells]: [usize; 2],
    (structure, weights): (&Structure<Device>, DeviceWeights),
    sides: [SpikeBatch<Device>; 2],
    sums: &Output<Device>,
    gpu: &Gpu,
) -> Result<bool> {
    sums.expect_dtype(&[DType::F32])?;
    let bytes = (2 * structure.entries + structure.rows + 1 + cells) * size_of::<f32>();
    if bytes > gpu.most_shared_bytes() {
        return Ok(false);
    }
    let (csr, [spikes, right]) = (structure.on_device(), sides.map(|x| x.on_device()));
    let parameters =
        Parameters { csr, weights, spikes, right, sums: sums.pointer(), count: sums.len() };
    gpu.launch(kernel, Grid::new(blocks, THREADS).sharing(bytes), &parameters).map(|()| true)
}

pub fn multiply(
    product: &Product<Device>,
    is_by_source: bool,
    sums: &Output<Device>,
    gpu: &Gpu,
) -> Result<bool> {
    let Structure { vectors, rows, columns, .. } = product.structure;
    let (name, cells) = match is_by_source {
        true => ("scatter_small", WARP * (columns + 1)),
        false => ("gather_small", (WARP + 1) * (rows + columns + 1)),
    };
    let (kernel, matrix) =
        (kernel(name, product.data.dtype()), (&product.structure, product.weights()));
    launch(kernel, [vectors.div_ceil(WARP), cells], matrix, [product.spikes; 2], sums, gpu)
}

pub fn outer(
    structure: &Structure<Device>,
    sides: [SpikeBatch<Device>; 2],
    sums: &Output<Device>,
    gpu: &Gpu,
) -> Result<bool> {
    sums.expect_len(structure.entries)?;
    let most = gpu.multiprocessors() * OUTER_BLOCKS_PER_MULTIPROCESSOR;
    let sizes = [structure.vectors.div_ceil(WARP).min(most), WARP * (structure.columns + 1)];
    launch(
        kernel("outer_small", DType::F32),
        sizes,
        (structure, DeviceWeights::NONE),
        sides,
        sums,
        gpu,
    )
}
