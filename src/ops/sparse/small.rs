//! Launches the kernels for a small matrix and a large batch, whose sums are f32.

use super::csr::{DeviceCsr, Structure};
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::cuda::layout::small::{MOST_CELLS, MOST_SIDES, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Output};

const WARP: usize = 32;
const WARPS: usize = THREADS / WARP;
const OUTER_BLOCKS_PER_MULTIPROCESSOR: usize = 4;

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

fn parameters(
    structure: &Structure<Device>,
    weights: DeviceWeights,
    [spikes, right]: [SpikeBatch<Device>; 2],
    sums: &Output<Device>,
) -> Result<Parameters> {
    sums.expect_dtype(&[DType::F32])?;
    let is_small =
        structure.rows + structure.columns <= MOST_SIDES && structure.entries <= MOST_CELLS;
    ensure!(is_small, "the matrix is not small");
    let (csr, spikes, right) = (structure.on_device(), spikes.on_device(), right.on_device());
    Ok(Parameters { csr, weights, spikes, right, sums: sums.pointer(), count: sums.len() })
}

/// Returns false, and does nothing, if this GPU has too little shared memory.
pub fn multiply(
    product: &Product<Device>,
    is_by_source: bool,
    sums: &Output<Device>,
    gpu: &Gpu,
) -> Result<bool> {
    let Structure { vectors, rows, columns, .. } = product.structure;
    let (name, each, cells) = match is_by_source {
        true => ("scatter_small", WARPS, WARPS * columns),
        false => ("gather_small", WARP, (WARP + 1) * (rows + columns + 1)),
    };
    let grid = Grid::new(vectors.div_ceil(each), THREADS).sharing(cells * size_of::<f32>());
    if grid.shared_bytes > gpu.most_shared_bytes() {
        return Ok(false);
    }
    let parameters = parameters(&product.structure, product.weights(), [product.spikes; 2], sums)?;
    gpu.launch(kernel(name, product.data.dtype()), grid, &parameters).map(|()| true)
}

pub fn outer(
    structure: &Structure<Device>,
    sides: [SpikeBatch<Device>; 2],
    sums: &Output<Device>,
    gpu: &Gpu,
) -> Result<()> {
    let most = gpu.multiprocessors() * OUTER_BLOCKS_PER_MULTIPROCESSOR;
    let grid = Grid::new(structure.vectors.div_ceil(WARPS).min(most), THREADS);
    let parameters = parameters(structure, DeviceWeights::NONE, sides, sums)?;
    let bytes = structure.entries * size_of::<f32>();
    gpu.launch(kernel("outer_small", DType::F32), grid.sharing(bytes), &parameters)
}
