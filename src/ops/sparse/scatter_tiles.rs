//! `sums += spikes @ W` on a GPU, summed in shared memory a tile of the columns at a time.

use super::destination::{Destination, variants};
use super::product::{DeviceWeights, Product, all_types};
use super::tiles::{self, Tiling};
use super::turn::Turn;
use crate::cuda::{Gpu, Kernel, Start, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Device, Input};

/// `ScatterTiles` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    tiling: Tiling,
    weights: DeviceWeights,
    to: Destination,
    turn: Turn,
}

fn kernel([weight, _, sum]: [DType; 3], column: DType, is_exact: usize) -> Kernel {
    Kernel::new(source!("sparse/scatter_tiles.cu"), "scatter_tiles", &[weight, column, sum])
        .with_sizes(&[is_exact])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    all_types().filter(|&[_, spike, sum]| spike == DType::Bool && sum != DType::F64).flat_map(
        |types| {
            [DType::U16, DType::I32].into_iter().flat_map(move |column| {
                variants(types[2], move |is_exact| kernel(types, column, is_exact))
            })
        },
    )
}

/// Returns false, and does nothing, if tiles do not suit this product. Given a turn, it does that
/// instead when its gate is shut, and so comes before the gather.
pub fn launch(
    product: &Product<Device>,
    cuts: Input<Device>,
    least_entries: usize,
    to: Destination,
    turn: Option<Turn>,
    gpu: &Gpu,
) -> Result<bool> {
    let is_aligned = product.positions.iter().chain([&product.data]).all(|x| x.is_aligned());
    if product.sum == DType::F64 || !is_aligned {
        return Ok(false);
    }
    let indices = product.short_columns.map_or(product.structure.indices, |short| short.low);
    let bytes = if product.sum == DType::I32 { 4 } else { 8 };
    let Some((tiling, grid)) = tiles::plan(
        &product.structure,
        product.spikes,
        [indices, cuts],
        bytes,
        least_entries,
        gpu,
    )?
    else {
        return Ok(false);
    };
    let kernel = kernel(product.types(), indices.dtype(), to.is_exact());
    let start = if turn.is_some() { Start::InOrder } else { to.gate.start_of_scatter() };
    let turn = turn.unwrap_or(Turn::NONE);
    let parameters = Parameters { tiling, weights: product.weights(), to, turn };
    gpu.launch_with(start, kernel, grid, &parameters).map(|()| true)
}
