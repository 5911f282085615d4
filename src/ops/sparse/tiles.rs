//! Plans a launch of `visit_tile` in `kernels/sparse/tiles.cuh`.

use super::csr::{DeviceCsr, Structure};
use super::spikes::{DeviceSpikeBatch, SpikeBatch};
use crate::cuda::layout::tiles::THREADS;
use crate::cuda::{Gpu, Grid, apply, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Input, MAX_AXIS};

/// The kernel's lists, and what the driver keeps for a block.
const OTHER_SHARED_BYTES: usize = 24 * THREADS;
/// Wider tiles take too much from the first cache, which holds the reads that are under way.
const MOST_TILE_BYTES: usize = 176 << 10;

/// A run of a row in a tile must have this many entries on average.
const LEAST_RUN: usize = 12;
/// The same where finding the run takes a search, and the columns of a piece there.
const LEAST_SEARCHED_RUN: usize = 32;
const SEARCHED_PIECE: usize = 1024;

// What a block spends, in the time of one entry, where one source in `ASSUMED_SILENCE` spikes.
const ASSUMED_SILENCE: usize = 20;
const BLOCK_COST: usize = 6000;
const RUN_COST: usize = 40;
const TARGET_COST: usize = 1;

#[apply(twin)]
pub struct Tiling {
    csr: DeviceCsr,
    spikes: DeviceSpikeBatch,
    columns: DevicePointer,
    tile_starts: DevicePointer,
    pieces: u32,
    pieces_per_tile: u32,
    pub width: u32,
    parts: u32,
    is_regrouped: bool,
    is_searched: bool,
}

impl Tiling {
    pub fn tiles(&self) -> usize {
        self.pieces.div_ceil(self.pieces_per_tile) as usize
    }

    pub fn regrouped(self, columns: DevicePointer) -> Self {
        Self { columns, is_regrouped: true, ..self }
    }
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
    [least_run, least_entries]: [usize; 2],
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
        .filter(|shape| {
            run(shape) >= least_run
                && rows * run(shape) >= least_entries
                && vectors * shape.tiles <= MAX_AXIS
        })
        .min_by_key(|shape| {
            let sources = rows.div_ceil(shape.parts) * (run(shape) + RUN_COST) / ASSUMED_SILENCE;
            let waves = (vectors * shape.tiles * shape.parts).div_ceil(slots);
            waves.saturating_mul(BLOCK_COST + shape.width * TARGET_COST + sources)
        })
}

/// For tiles with `column_bytes` for each column, and `least_entries` or more on average. `None` if
/// there are no such tiles, or if `least_entries` is 0.
///
/// `indices` are the columns, or their low 16 bits. The columns are in pieces, whose width is a
/// power of two. For each piece but the first, `tile_starts` holds where each row reaches it.
/// Without those, the rows may be searched.
pub fn plan(
    structure: &Structure<Device>,
    spikes: SpikeBatch<Device>,
    [indices, tile_starts]: [Input<Device>; 2],
    column_bytes: usize,
    (least_entries, is_searched): (usize, bool),
    gpu: &Gpu,
) -> Result<Option<(Tiling, Grid)>> {
    let Structure { vectors, rows, columns, entries, .. } = *structure;
    let mut pieces = tile_starts.len() / rows + 1;
    indices.expect_dtype(&[DType::U16, DType::I32])?;
    indices.expect_len(entries)?;
    tile_starts.expect(DType::I32, (pieces - 1) * rows)?;
    let covered = columns.div_ceil(columns.div_ceil(pieces).next_power_of_two());
    ensure!(covered == pieces, "{columns} columns cannot be in {pieces} pieces");
    if is_searched {
        indices.expect_dtype(&[DType::I32])?;
        pieces = columns.div_ceil(SEARCHED_PIECE);
    }
    // With few vectors, nothing hides the wait for a search.
    let least_run = if is_searched {
        LEAST_SEARCHED_RUN.max(4 * LEAST_SEARCHED_RUN / vectors)
    } else {
        LEAST_RUN
    };
    if !(least_entries > 0 && indices.is_aligned() && (4..=MAX_AXIS).contains(&entries)) {
        return Ok(None);
    }
    let capacity = gpu.most_shared_bytes().saturating_sub(OTHER_SHARED_BYTES).min(MOST_TILE_BYTES);
    let most_width = (capacity / column_bytes).saturating_sub(64);
    Ok(choose(structure, pieces, most_width, [least_run, least_entries], gpu.multiprocessors())
        .map(|shape| {
            let tiling = Tiling {
                csr: structure.on_device(),
                spikes: spikes.on_device(),
                columns: indices.pointer(),
                tile_starts: tile_starts.pointer(),
                pieces: pieces as u32,
                pieces_per_tile: shape.pieces_per_tile as u32,
                width: shape.width as u32,
                parts: shape.parts as u32,
                is_regrouped: false,
                is_searched,
            };
            let bytes = (shape.width.next_multiple_of(32) + 32) * column_bytes;
            let grid = Grid::new(vectors * shape.tiles * shape.parts, THREADS).sharing(bytes);
            (tiling, grid)
        }))
}
