//! Plans `sums += spikes @ W` with sums in shared memory, a tile of the columns at a time.

use super::csr::{DeviceCsr, Structure};
use super::destination::{Destination, variants};
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::DeviceSpikes;
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Input};

const THREADS: usize = 1024;
const BLOCKS_PER_MULTIPROCESSOR: usize = 1;
/// The kernel's lists, and what the driver keeps for a block.
const OTHER_SHARED_BYTES: usize = 24 * THREADS;
/// Wider tiles take too much from the first cache, which holds the reads that are under way.
const MOST_TILE_BYTES: usize = 132 << 10;

/// A run of a row in a tile must have this many entries on average.
const LEAST_RUN: usize = 12;

// What a block spends, in the time of one entry, where one source in `ASSUMED_SILENCE` spikes.
const ASSUMED_SILENCE: usize = 20;
const BLOCK_COST: usize = 6000;
const RUN_COST: usize = 16;
const TARGET_COST: usize = 1;

/// `ScatterTiles` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    csr: DeviceCsr,
    weights: DeviceWeights,
    spikes: DeviceSpikes,
    to: Destination,
    columns: DevicePointer,
    cuts: DevicePointer,
    pieces: u32,
    pieces_per_tile: u32,
    tile_width: u32,
    parts: u32,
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

#[derive(Clone, Copy)]
struct Shape {
    pieces_per_tile: usize,
    width: usize,
    tiles: usize,
    /// Of the sources.
    parts: usize,
}

/// The quickest of those that fit, where `slots` blocks run at once.
fn choose(
    structure: &Structure<Device>,
    pieces: usize,
    most_width: usize,
    slots: usize,
) -> Option<Shape> {
    let Structure { vectors, rows, columns, entries, .. } = *structure;
    let piece = if pieces == 1 { columns } else { columns.div_ceil(pieces).next_power_of_two() };
    let shapes = (1..=pieces.min(most_width / piece)).flat_map(|pieces_per_tile| {
        let (width, tiles) =
            (columns.min(pieces_per_tile * piece), pieces.div_ceil(pieces_per_tile));
        (1..=8).map(move |waves| {
            let parts = (waves * slots / (vectors * tiles)).clamp(1, rows.div_ceil(16));
            Shape { pieces_per_tile, width, tiles, parts }
        })
    });
    let run = |shape: &Shape| entries * shape.width / (rows * columns);
    shapes
        .filter(|shape| run(shape) >= LEAST_RUN && vectors * shape.tiles <= i32::MAX as usize)
        .min_by_key(|shape| {
            let sources = rows.div_ceil(shape.parts) * (run(shape) + RUN_COST) / ASSUMED_SILENCE;
            let waves = (vectors * shape.tiles * shape.parts).div_ceil(slots);
            waves.saturating_mul(BLOCK_COST + shape.width * TARGET_COST + sources)
        })
}

/// The columns are in pieces, whose width is a power of two. For each piece but the first, `cuts` holds
/// where each row reaches it. Returns false, and does nothing, if tiles do not suit this product.
pub fn launch(
    product: &Product<Device>,
    cuts: Input<Device>,
    to: Destination,
    gpu: &Gpu,
) -> Result<bool> {
    let structure = &product.structure;
    let Structure { vectors, rows, columns, entries, .. } = *structure;
    let pieces = cuts.len() / rows + 1;
    cuts.expect_dtype(&[DType::I32])?;
    cuts.expect_len((pieces - 1) * rows)?;
    let covered = columns.div_ceil(columns.div_ceil(pieces).next_power_of_two());
    ensure!(covered == pieces, "{columns} columns cannot be in {pieces} pieces");
    let indices = product.short_columns.map_or(structure.indices, |short| short.low);

    let is_aligned = [Some(indices), Some(product.data), product.positions]
        .iter()
        .flatten()
        .all(|buffer| buffer.pointer().address().is_multiple_of(16));
    let suits = product.sum != DType::F64 && (4..=i32::MAX as usize).contains(&entries);
    let target_bytes = if product.sum == DType::I32 { 4 } else { 8 };
    let room = gpu.most_shared_bytes().saturating_sub(OTHER_SHARED_BYTES).min(MOST_TILE_BYTES);
    let slots = gpu.multiprocessors() * BLOCKS_PER_MULTIPROCESSOR;
    let shape =
        (suits && is_aligned).then(|| choose(structure, pieces, room / target_bytes - 64, slots));
    let Some(shape) = shape.flatten() else { return Ok(false) };

    let parameters = Parameters {
        csr: structure.on_device(),
        weights: product.weights(),
        spikes: product.spikes.on_device(),
        to,
        columns: indices.pointer(),
        cuts: cuts.pointer(),
        pieces: pieces as u32,
        pieces_per_tile: shape.pieces_per_tile as u32,
        tile_width: shape.width as u32,
        parts: shape.parts as u32,
    };
    let grid = Grid {
        blocks: vectors * shape.tiles * shape.parts,
        threads: THREADS as u32,
        shared_bytes: (shape.width.next_multiple_of(32) + 32) * target_bytes,
    };
    gpu.launch_with(
        to.start_of_scatter(),
        kernel(product.types(), indices.dtype(), to.is_exact()),
        grid,
        &parameters,
    )?;
    Ok(true)
}
