//! Launches the CUDA kernels of the one-bit product.

use super::matmul::{Arguments, Mode, Shape};
use crate::cuda::{Gpu, Grid, Kernel, Start, Tier, TileMap, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Input};

const THREADS: usize = 256;
/// That a team of the popcount kernel takes.
const COLUMNS: usize = 4;

const TILE_ROWS: usize = 128;
/// Of a tile's row, which is also what its start must be aligned to, in rows of eight.
const ROW_BYTES: usize = 128;
const HOPPER_THREADS: usize = 384;
/// The columns of a tile, and the slots of the ring. The narrow one keeps more blocks busy.
const HOPPER_TILES: [(usize, usize); 2] = [(64, 8), (256, 4)];

/// `Operand` in `kernels/bits/matmul.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    words: DevicePointer,
    ones: DevicePointer,
    rows: u32,
    stride: u32,
}

/// `BitMatmul` in the same header.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    operands: [Operand; 2],
    result: DevicePointer,
    batches: u32,
    k: u32,
    mode: Mode,
    team: u32,
}

/// `Survey` in its kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct SurveyParameters {
    given: Parameters,
    copies: [DevicePointer; 2],
    rows: [u32; 2],
}

/// `Hopper` in its kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct HopperParameters {
    maps: [TileMap; 2],
    matmul: Parameters,
    slots: u32,
}

fn popcount(rows: usize, words: usize) -> Kernel {
    Kernel::new(source!("bits/popcount.cu"), "popcount", &[]).with_sizes(&[rows, words])
}

fn survey() -> Kernel {
    Kernel::new(source!("bits/survey.cu"), "survey", &[])
}

fn ampere_tiles() -> Kernel {
    Kernel::new(source!("bits/ampere_tiles.cu"), "ampere_tiles", &[]).needing(Tier::Ampere)
}

fn hopper_tiles(columns: usize) -> Kernel {
    Kernel::new(source!("bits/hopper_tiles.cu"), "hopper_tiles", &[])
        .with_sizes(&[columns])
        .needing(Tier::Hopper)
}

pub fn kernels() -> Vec<Kernel> {
    let counting = [1, 4].into_iter().flat_map(|rows| [popcount(rows, 1), popcount(rows, 4)]);
    let hopper = HOPPER_TILES.map(|(columns, _)| hopper_tiles(columns));
    counting.chain([survey(), ampere_tiles()]).chain(hopper).collect()
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let Arguments { a, b, shape, .. } = *arguments;
    let operand = |words: Input<Device>, rows| Operand {
        words: words.pointer(),
        ones: DevicePointer::NULL,
        rows: rows as u32,
        stride: shape.stride as u32,
    };
    let given = Parameters {
        operands: [operand(a, shape.rows), operand(b, shape.columns)],
        result: arguments.result.pointer(),
        batches: shape.batches as u32,
        k: shape.k as u32,
        mode: arguments.mode,
        team: 1,
    };
    let tier = Tier::FORCED[arguments.tier].unwrap_or(Tier::Hopper).min(gpu.tier_for_bits());
    let starts_aligned = a.is_aligned() && b.is_aligned();
    if tier == Tier::Plain || arguments.ones.len() == 0 || !starts_aligned {
        return count(given, shape, starts_aligned && shape.stride % 4 == 0, gpu);
    }
    let (matmul, start) = make_ready(given, arguments, gpu)?;
    let tiles =
        |columns| shape.batches * shape.rows.div_ceil(TILE_ROWS) * shape.columns.div_ceil(columns);
    // With room to align the first slot, and for the barriers of each.
    let shared_bytes =
        |columns, slots| slots * ((TILE_ROWS + columns) * ROW_BYTES + 16) + 8 * ROW_BYTES;
    if tier == Tier::Ampere {
        let grid = Grid::new(tiles(TILE_ROWS), THREADS).sharing(shared_bytes(TILE_ROWS, 2));
        return gpu.launch_with(start, ampere_tiles(), grid, &matmul);
    }

    // A step takes as long as its rows take to arrive.
    let time =
        |&(columns, _): &_| tiles(columns).div_ceil(gpu.multiprocessors()) * (TILE_ROWS + columns);
    let (columns, slots) = HOPPER_TILES.into_iter().min_by_key(time).expect("there are two");
    let map = |Operand { words, rows, stride, .. }, tile_rows| {
        gpu.map_tiles(words, [shape.batches * rows as usize, 4 * stride as usize], tile_rows)
    };
    let maps = [map(matmul.operands[0], TILE_ROWS)?, map(matmul.operands[1], columns)?];
    let blocks = tiles(columns).min(gpu.multiprocessors());
    let grid = Grid::new(blocks, HOPPER_THREADS).sharing(shared_bytes(columns, slots));
    gpu.launch_with(
        start,
        hopper_tiles(columns),
        grid,
        &HopperParameters { maps, matmul, slots: slots as u32 },
    )
}

/// Lanes for each of `tasks`, which take `reads` each. Fewer lanes spend less on adding up.
fn team(reads: usize, tasks: usize, gpu: &Gpu) -> usize {
    let to_fill_gpu = gpu.multiprocessors() * 4 * THREADS / tasks;
    (reads / 8).max(to_fill_gpu).clamp(4, 32).min(reads).next_power_of_two()
}

fn count(given: Parameters, shape: Shape, is_aligned: bool, gpu: &Gpu) -> Result<()> {
    let (rows, words) = (if shape.rows == 1 { 1 } else { 4 }, if is_aligned { 4 } else { 1 });
    let tasks = shape.batches * shape.rows.div_ceil(rows) * shape.columns.div_ceil(COLUMNS);
    let team = team(shape.k.div_ceil(32 * words), tasks, gpu);
    let grid = Grid::covering(tasks * team, THREADS);
    gpu.launch(popcount(rows, words), grid, &Parameters { team: team as u32, ..given })
}

/// Gives the operands as tensor cores need them, and how their kernel may start.
fn make_ready(
    mut given: Parameters,
    arguments: &Arguments<Device>,
    gpu: &Gpu,
) -> Result<(Parameters, Start)> {
    let Arguments { ones, copies, shape, mode, .. } = arguments;
    let (rows, quads) =
        ([shape.rows, shape.columns].map(|rows| shape.batches * rows), shape.k.div_ceil(128));
    ones.expect(DType::I32, rows[0] + rows[1])?;
    // Once one operand's padding is clear, AND clears the other's.
    let copied = copies.iter().filter(|copy| copy.len() > 0).count();
    let needed = if shape.stride % 4 != 0 { 2 } else { usize::from(shape.k < 32 * shape.stride) };
    ensure!(copied >= needed, "{needed} operands must be copied, but there is room for {copied}");

    let (mut ready, mut surveyed) = (given, [0; 2]);
    for (i, is_counted) in [*mode != Mode::And, *mode == Mode::Xnor].into_iter().enumerate() {
        if is_counted {
            given.operands[i].ones = ones.pointer().plus(4 * i * rows[0]);
            (ready.operands[i], surveyed[i]) = (given.operands[i], rows[i]);
        }
        if copies[i].len() > 0 {
            copies[i].expect(DType::U32, 4 * quads * rows[i])?;
            ready.operands[i].words = copies[i].pointer();
            (ready.operands[i].stride, surveyed[i]) = (4 * quads as u32, rows[i]);
        }
    }
    let tasks = surveyed[0] + surveyed[1];
    if tasks == 0 {
        return Ok((ready, Start::InOrder));
    }
    let team = team(quads, tasks, gpu);
    let parameters = SurveyParameters {
        given: Parameters { team: team as u32, ..given },
        copies: copies.each_ref().map(|copy| copy.pointer()),
        rows: surveyed.map(|rows| rows as u32),
    };
    gpu.launch(survey(), Grid::covering(tasks * team, THREADS), &parameters)?;
    Ok((ready, Start::Early))
}
