//! Plans the persistent kernel's launch: a team of blocks for each member that runs at a time.

use std::iter;

use super::arguments::Arguments;
use super::codegen::{Routine, generate, sample_program};
use super::tables::{Array, Tables};
use crate::cuda::{Gpu, Grid, Kernel, Start, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer};

// Also in kernels/sim/tables.cuh and jax_ops/_sim/engine.py.
const MAX_TEAMS: usize = 256;
const TASK: usize = 128;
const LONGEST_LOCAL_ROW: usize = 256;
const BARRIER_BYTES: usize = 256;

const WARP: usize = 32;
const MAX_WARPS: usize = 32;
/// What the kernel declares, and a margin.
const FIXED_SHARED_BYTES: usize = 10 << 10;
/// In `kernels/sim/write.cu`.
const WRITTEN_WORDS: usize = 480;

/// `Run` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    integers: Array,
    scalars: Array,
    rows: Array,
    units: Array,
    variables: Array,
    pending: Array,
    remainder: Array,
    tables: DevicePointer,
    barriers: DevicePointer,
    scratch: DevicePointer,
    team_bytes: u64,
    board_at: u64,
    queue_at: u64,
    queue_room: u32,
    table_words: u32,
    table_starts: [u32; 4],
    populations: u32,
    rings: u32,
    scalar_count: u32,
    tiles: u32,
    fan_log2: u32,
    members: u32,
    team_size: u32,
    lanes_log2: u32,
    cached_variables: u32,
}

/// `Words` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Words {
    to: DevicePointer,
    count: u64,
    words: [u64; WRITTEN_WORDS],
}

/// How much lives in shared memory: nothing, the tables and scalars, or the variables too.
fn kernel(real: DType, [cached, width, warps]: [usize; 3], routines: &[Routine]) -> Kernel {
    let kernel = Kernel::new(source!("sim/simulate.cu"), "simulate", &[real]);
    kernel
        .with_sizes(&[cached, width, warps.next_multiple_of(8)])
        .with_generated(generate(routines))
}

fn writer() -> Kernel {
    Kernel::new(source!("sim/write.cu"), "write_words", &[])
}

pub fn kernels() -> Vec<Kernel> {
    let routines = [(&sample_program(), 1)];
    let variants = [(DType::F32, [2, 1, 16]), (DType::F64, [1, 4, 24]), (DType::F32, [0, 4, 32])];
    variants.iter().map(|&(real, sizes)| kernel(real, sizes, &routines)).chain([writer()]).collect()
}

/// Room for every task of a step in which all neurons fire.
fn queue_room(arguments: &Arguments<Device>) -> usize {
    let room = iter::zip(&arguments.plan.projections, &arguments.inputs.matrices);
    room.map(|(projection, matrix)| {
        let entries = matrix.rows.indices.width;
        match projection.changes {
            Some(_) => 2 * (entries / TASK) + projection.source.count + projection.target.count,
            None => entries / TASK + entries / LONGEST_LOCAL_ROW,
        }
    })
    .sum()
}

/// How a team shares out its work.
struct Shape {
    blocks: usize,
    warps: usize,
    /// The neurons of a thread.
    width: usize,
    /// That share a short row.
    lanes: usize,
}

impl Shape {
    fn new(arguments: &Arguments<Device>, most_blocks: usize) -> Self {
        const NEURONS_FOR_A_BLOCK: usize = 128;
        const ENTRIES_FOR_A_BLOCK: usize = 1 << 15;
        const ENTRIES_FOR_A_LANE: usize = 4;
        let (populations, matrices) = (&arguments.plan.populations, &arguments.inputs.matrices);
        let tiles = |tile| populations.iter().map(|each| each.size.div_ceil(tile)).sum::<usize>();
        let entries: usize = matrices.iter().map(|matrix| matrix.rows.indices.width).sum();
        let rows: usize = matrices.iter().map(|matrix| matrix.rows.indptr.width - 1).sum();

        let wanted = if tiles(WARP) <= MAX_WARPS { 1 } else { tiles(NEURONS_FOR_A_BLOCK) };
        let blocks = wanted.max(entries / ENTRIES_FOR_A_BLOCK).min(most_blocks);
        let width = if tiles(WARP) <= blocks * MAX_WARPS { 1 } else { 4 };
        // Spare warps deliver spikes while the others record them.
        let warps = (tiles(WARP * width).div_ceil(blocks) + 1).next_multiple_of(8).min(MAX_WARPS);
        let row = entries.div_ceil(rows.max(1));
        let lanes = row.div_ceil(ENTRIES_FOR_A_LANE).next_power_of_two().clamp(2, WARP);
        Self { blocks, warps, width, lanes }
    }
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let Arguments { plan, real, members, inputs, scratch, barriers, .. } = arguments;
    let teams = MAX_TEAMS.min(*members);
    let Shape { blocks: team_size, warps, width, lanes } =
        Shape::new(arguments, (gpu.multiprocessors() / teams).max(1));
    let (tables, totals) = (Tables::new(arguments, WARP * width), plan.totals());

    let (table_bytes, room) = (size_of_val(&tables.words[..]), queue_room(arguments));
    let board_at = totals.pending * size_of::<i64>();
    let queue_at = board_at + tables.board * real.size();
    let team_bytes = queue_at + room * 16;
    ensure!(scratch.bytes() >= table_bytes + teams * team_bytes, "scratch is too small");
    ensure!(barriers.bytes() == teams * BARRIER_BYTES, "barriers must have a row for each team");
    ensure!(inputs.units.width == totals.rings, "units must have one value for each ring");
    ensure!(room.max(tables.tiles) < 1 << 31, "the network is too large for one GPU");

    let most_variables = plan.populations.iter().map(|each| each.variables()).max().unwrap_or(0);
    let constants = (totals.scalars + totals.rings).next_multiple_of(4) * real.size();
    let variables = tables.tiles.div_ceil(team_size) * most_variables * WARP * width * real.size();
    let sizes = [0, table_bytes + constants, table_bytes + constants + variables];
    let fits = |bytes: &usize| FIXED_SHARED_BYTES + bytes <= gpu.most_shared_bytes();
    let cached = sizes.iter().rposition(fits).unwrap_or(0);

    for (k, some) in tables.words.chunks(WRITTEN_WORDS).enumerate() {
        let to = scratch.pointer().plus(k * WRITTEN_WORDS * size_of::<u64>());
        let mut words = Words { to, count: some.len() as u64, words: [0; WRITTEN_WORDS] };
        words.words[..some.len()].copy_from_slice(some);
        gpu.launch(writer(), Grid::new(1, WRITTEN_WORDS), &words)?;
    }
    arguments.records.iter().chain([barriers]).try_for_each(|array| gpu.clear(array))?;

    let parameters = Parameters {
        integers: Array::input(&inputs.integers),
        scalars: Array::input(&inputs.scalars),
        rows: Array::input(&inputs.rows),
        units: Array::input(&inputs.units),
        variables: Array::output(&arguments.variables, *members),
        pending: Array::output(&arguments.pending, *members),
        remainder: Array::output(&arguments.remainder, *members),
        tables: scratch.pointer(),
        barriers: barriers.pointer(),
        scratch: scratch.pointer().plus(table_bytes),
        team_bytes: team_bytes as u64,
        board_at: board_at as u64,
        queue_at: queue_at as u64,
        queue_room: room as u32,
        table_words: tables.words.len() as u32,
        table_starts: tables.starts,
        populations: plan.populations.len() as u32,
        rings: totals.rings as u32,
        scalar_count: totals.scalars as u32,
        tiles: tables.tiles as u32,
        fan_log2: tables.fan.next_power_of_two().ilog2(),
        members: *members as u32,
        team_size: team_size as u32,
        lanes_log2: lanes.ilog2(),
        cached_variables: most_variables as u32,
    };
    let grid = Grid::new(teams * team_size, WARP * warps).sharing(sizes[cached]);
    let start = if team_size > 1 { Start::Together } else { Start::InOrder };
    gpu.launch_with(
        start,
        kernel(*real, [cached, width, warps], &tables.routines),
        grid,
        &parameters,
    )
}
