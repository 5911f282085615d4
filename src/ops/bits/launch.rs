//! Launches the CUDA kernels of the one-bit product.

use super::arguments::{Arguments, Mode, Shape};
use crate::cuda::layout::bit_matmul::THREADS;
use crate::cuda::layout::bit_tiles::TILE_ROWS;
use crate::cuda::layout::popcount::COLUMNS;
use crate::cuda::layout::tensor::{ROW_BYTES, TILE_ALIGNMENT};
use crate::cuda::{Gpu, Grid, Kernel, Start, Tier, TileMap, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Input};

const HOPPER_THREADS: usize = 128 * (TILE_ROWS / 64 + 1);
/// The columns of a tile, and the slots of the ring. The narrow one keeps more blocks busy.
const HOPPER_TILES: [(usize, usize); 2] = [(64, 8), (256, 4)];

#[apply(twin)]
struct Operand {
    words: DevicePointer,
    ones: DevicePointer,
    rows: u32,
    stride: u32,
}

#[apply(twin)]
struct Parameters {
    a: Operand,
    b: Operand,
    result: DevicePointer,
    batches: u32,
    k: u32,
    mode: Mode,
    team: u32,
}

#[apply(twin)]
struct CountParameters {
    given: Parameters,
    copies: [DevicePointer; 2],
    rows: [u32; 2],
}

#[apply(twin)]
struct HopperParameters {
    a: TileMap,
    b: TileMap,
    matmul: Parameters,
    slots: u32,
}

fn popcount(rows: usize, words: usize) -> Kernel {
    Kernel::new::<Parameters>(source!("bits/popcount.cu"), "popcount", &[])
        .with_sizes(&[rows, words])
}

fn count_ones() -> Kernel {
    Kernel::new::<CountParameters>(source!("bits/count_ones.cu"), "count_ones", &[])
}

fn ampere_tiles() -> Kernel {
    Kernel::new::<Parameters>(source!("bits/ampere_tiles.cu"), "ampere_tiles", &[])
        .needing(Tier::Ampere)
}

fn hopper_tiles(columns: usize) -> Kernel {
    Kernel::new::<HopperParameters>(source!("bits/hopper_tiles.cu"), "hopper_tiles", &[])
        .with_sizes(&[columns])
        .needing(Tier::Hopper)
}

pub fn kernels() -> Vec<Kernel> {
    let counting = [1, 4].into_iter().flat_map(|rows| [popcount(rows, 1), popcount(rows, 4)]);
    let hopper = HOPPER_TILES.map(|(columns, _)| hopper_tiles(columns));
    counting.chain([count_ones(), ampere_tiles()]).chain(hopper).collect()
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
        a: operand(a, shape.rows),
        b: operand(b, shape.columns),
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
        |columns, slots| slots * ((TILE_ROWS + columns) * ROW_BYTES + 16) + TILE_ALIGNMENT;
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
    let (a, b) = (map(matmul.a, TILE_ROWS)?, map(matmul.b, columns)?);
    let blocks = tiles(columns).min(gpu.multiprocessors());
    let grid = Grid::new(blocks, HOPPER_THREADS).sharing(shared_bytes(columns, slots));
    gpu.launch_with(
        start,
        hopper_tiles(columns),
        grid,
        &HopperParameters { a, b, matmul, slots: slots as u32 },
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

    let (mut ready, mut counted) = (given, [0; 2]);
    let operands = [
        (&mut given.a, &mut ready.a, *mode != Mode::And),
        (&mut given.b, &mut ready.b, *mode == Mode::Xnor),
    ];
    for (i, (given, ready, is_counted)) in operands.into_iter().enumerate() {
        if is_counted {
            given.ones = ones.pointer().plus(4 * i * rows[0]);
            (*ready, counted[i]) = (*given, rows[i]);
        }
        if copies[i].len() > 0 {
            copies[i].expect(DType::U32, 4 * quads * rows[i])?;
            ready.words = copies[i].pointer();
            (ready.stride, counted[i]) = (4 * quads as u32, rows[i]);
        }
    }
    let tasks = counted[0] + counted[1];
    if tasks == 0 {
        return Ok((ready, Start::InOrder));
    }
    let team = team(quads, tasks, gpu);
    let parameters = CountParameters {
        given: Parameters { team: team as u32, ..given },
        copies: copies.each_ref().map(|copy| copy.pointer()),
        rows: counted.map(|rows| rows as u32),
    };
    gpu.launch(count_ones(), Grid::covering(tasks * team, THREADS), &parameters)?;
    Ok((ready, Start::Early))
}
