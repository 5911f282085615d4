//! `sums += spikes @ W` on a GPU, summed in shared memory a tile of the columns at a time.

use super::destination::{Destination, variants};
use super::product::{DeviceWeights, Product, all_types};
use super::regroup::{self, Copies};
use super::tiles::{self, Tiling};
use super::transpose::Transpose;
use crate::cuda::{Gpu, Kernel, Start, apply, source, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Device, DevicePointer, Input};

#[apply(twin)]
struct Parameters {
    tiling: Tiling,
    weights: DeviceWeights,
    samples: DevicePointer,
    to: Destination,
    transpose: Transpose,
}

fn kernel([weight, _, sum]: [DType; 3], column: DType, is_exact: usize) -> Kernel {
    Kernel::new::<Parameters>(
        source!("sparse/scatter_tiles.cu"),
        "scatter_tiles",
        &[weight, column, sum],
    )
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

/// Returns false, and does nothing, if tiles do not suit this product. Given a transpose, it does
/// that instead when its gate is shut, and so comes before the gather. Given room for copies, it
/// takes the rows to be unsorted.
pub fn launch(
    product: &Product<Device>,
    tile_starts: Input<Device>,
    (least_entries, searches): (usize, bool),
    to: Destination,
    transpose: Option<Transpose>,
    copies: Option<Copies>,
    gpu: &Gpu,
) -> Result<bool> {
    let is_aligned = product.positions.iter().chain([&product.data]).all(|x| x.is_aligned());
    if product.sum == DType::F64 || !is_aligned {
        return Ok(false);
    }
    let indices = product.short_columns.map_or(product.structure.indices, |short| short.low);
    let bytes = if product.sum == DType::I32 { 4 } else { 8 };
    let Some((mut tiling, grid)) = tiles::plan(
        &product.structure,
        product.spikes,
        [indices, tile_starts],
        bytes,
        (least_entries, searches && to.is_exact() == 0),
        gpu,
    )?
    else {
        return Ok(false);
    };
    let (mut weights, mut column) = (product.weights(), indices.dtype());
    if let Some(copies) = copies.filter(|_| tiling.tiles() > 1) {
        if tiling.tiles() > regroup::MOST_TILES {
            return Ok(false);
        }
        copies.fill(product, tiling, gpu)?;
        (tiling, weights.data, column) =
            (tiling.regrouped(copies.columns), copies.weights, DType::U16);
    }
    let kernel = kernel(product.types(), column, to.is_exact());
    let start = if transpose.is_some() { Start::InOrder } else { to.gate.start_of_scatter() };
    let transpose = transpose.unwrap_or(Transpose::NONE);
    let parameters = Parameters { tiling, weights, samples: product.data.pointer(), to, transpose };
    gpu.launch_with(start, kernel, grid, &parameters).map(|()| true)
}
