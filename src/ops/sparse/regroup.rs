//! Lets tiles take unsorted rows: the active ones are copied to scratch, in the order of the tiles.

use super::product::Product;
use super::tiles::Tiling;
use crate::cuda::layout::regroup::IN_FLIGHT;
use crate::cuda::layout::tiles::THREADS;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Device, DevicePointer, Output};

/// A warp has a lane for each.
pub const MOST_TILES: usize = 32;
/// Of blocks, so that they even out the rows.
const WAVES: usize = 8;

#[apply(twin)]
struct Parameters {
    tiling: Tiling,
    weights: DevicePointer,
    to_columns: DevicePointer,
    to_weights: DevicePointer,
    rows: u32,
    tiles: u32,
    per_column: u32,
}

#[derive(Clone, Copy)]
pub struct Copies {
    /// The low 16 bits of each.
    pub columns: DevicePointer,
    /// The matrix's own, if all entries share one.
    pub weights: DevicePointer,
}

fn kernel(weight_bytes: usize, sum: DType) -> Kernel {
    let bits = match weight_bytes {
        1 => DType::U8,
        2 => DType::U16,
        _ => DType::U32,
    };
    Kernel::new::<Parameters>(source!("sparse/regroup.cu"), "regroup", &[bits, sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    [DType::F32, DType::I32].into_iter().flat_map(|sum| [1, 2, 4].map(|bytes| kernel(bytes, sum)))
}

impl Copies {
    /// `None` if the scratch has no room for them, which is how a caller says that rows are sorted.
    pub fn within(scratch: &Output<Device>, product: &Product<Device>) -> Option<Self> {
        let columns = (product.structure.entries * size_of::<u16>()).next_multiple_of(16);
        let (weights, bytes) = match product.data.len() {
            1 => (product.data.pointer(), columns),
            _ => (scratch.pointer().plus(columns), columns + product.data.bytes()),
        };
        let fits = scratch.is_aligned() && scratch.bytes() >= bytes;
        fits.then_some(Self { columns: scratch.pointer(), weights })
    }

    pub fn fill(self, product: &Product<Device>, tiling: Tiling, gpu: &Gpu) -> Result<()> {
        let data = product.data;
        let weights = if data.len() == 1 { DevicePointer::NULL } else { data.pointer() };
        let (all_rows, tiles) = (product.structure.rows, tiling.tiles());
        let rows = all_rows.div_ceil(WAVES * gpu.multiprocessors());
        let rows = rows.clamp(32, THREADS);
        let parameters = Parameters {
            tiling,
            weights,
            to_columns: self.columns,
            to_weights: self.weights,
            rows: rows as u32,
            tiles: tiles as u32,
            per_column: (1u64 << 32).div_ceil(tiling.width.max(2).into()) as u32,
        };
        let staged = THREADS * IN_FLIGHT * (size_of::<u32>() + data.dtype().size());
        let grid = Grid::new(all_rows.div_ceil(rows), THREADS).sharing(staged);
        gpu.launch(kernel(data.dtype().size(), product.sum), grid, &parameters)
    }
}
