//! Chooses and launches the CUDA kernels of the INT8 layer.

use super::linear::{Arguments, INPUTS, Shape};
use crate::cuda::{Gpu, Grid, Kernel, Start, Tier, TileMap, source};
use crate::dtype::DType::{self, BF16, F16, F32, F64, I8, I16, I32};
use crate::error::Result;
use crate::ops::encode::team;
use crate::xla::{Device, DevicePointer};

const BLOCK: usize = 128;
const THREADS: usize = 256;
const TILE_ALIGNMENT: usize = 1024;
/// The largest count that two signed bytes hold.
const MOST_NARROW: usize = 127 * 256 + 127;

const PLAIN_OUTPUTS: usize = 32;
const STREAM_OUTPUTS: usize = 32;
/// How many the registers of a multiprocessor hold.
const STREAM_WARPS: usize = 16;
const AMPERE_SIDE: usize = 128;
const HOPPER_GROUPS: usize = 3;
const HOPPER_OUTPUTS: usize = 64 * HOPPER_GROUPS;
const HOPPER_ROWS: usize = 128;
const HOPPER_SLOTS: usize = 5;

const SPANS: [usize; 3] = [128, 64, 32];
const NARROWED: [DType; 5] = [I16, I32, F16, BF16, F32];

/// `Linear` in `kernels/quant/linear.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    input: DevicePointer,
    k: DevicePointer,
    values: DevicePointer,
    scales: DevicePointer,
    bias: DevicePointer,
    result: DevicePointer,
    thresholds: DevicePointer,
    low: DevicePointer,
    high: DevicePointer,
    marks: DevicePointer,
    rows: u32,
    marked_rows: u32,
    outputs: u32,
    width: u32,
    group: u32,
    groups: u32,
    limit: u32,
    team: u32,
    format: u32,
}

/// `Hopper` in `kernels/quant/hopper.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct HopperParameters {
    maps: [TileMap; 3],
    linear: Parameters,
}

impl Parameters {
    fn new(arguments: &Arguments<Device>) -> Self {
        let Shape { rows, outputs, width, group, groups } = arguments.shape;
        let (input, counts) = (arguments.input.pointer(), arguments.counts.pointer());
        let (low, high) = match arguments.needs_narrowing() {
            true => (counts, counts.plus(rows * width)),
            false => (input, input),
        };
        Self {
            input,
            k: arguments.k.pointer(),
            thresholds: arguments.thresholds.pointer(),
            values: arguments.values.pointer(),
            scales: arguments.scales.pointer(),
            bias: arguments.bias.pointer(),
            result: arguments.result.pointer(),
            low,
            high,
            marks: arguments.marks.pointer(),
            rows: rows as u32,
            marked_rows: rows.next_multiple_of(4) as u32,
            outputs: outputs as u32,
            width: width as u32,
            group: group as u32,
            groups: groups as u32,
            limit: arguments.limit as u32,
            team: team(width, arguments.scales.dtype()) as u32,
            format: match arguments.result.dtype() {
                F16 => 1,
                BF16 => 2,
                _ => 0,
            },
        }
    }
}

impl HopperParameters {
    fn new(shape: Shape, linear: Parameters, gpu: &Gpu) -> Result<Self> {
        let counts = |bytes| gpu.map_tiles(bytes, [shape.rows, shape.width], HOPPER_ROWS);
        let values = gpu.map_tiles(linear.values, [shape.outputs, shape.width], HOPPER_OUTPUTS)?;
        Ok(Self { maps: [values, counts(linear.low)?, counts(linear.high)?], linear })
    }
}

fn with_real(input: DType) -> [DType; 2] {
    [input, if input == F64 { F64 } else { F32 }]
}

fn plain(input: DType, rows: usize) -> Kernel {
    Kernel::new(source!("quant/plain.cu"), "plain", &with_real(input)).with_sizes(&[rows])
}

fn find_thresholds(input: DType) -> Kernel {
    Kernel::new(source!("quant/split.cu"), "find_thresholds", &with_real(input))
}

fn redo(input: DType) -> Kernel {
    Kernel::new(source!("quant/plain.cu"), "redo_large_rows", &[input])
}

fn split(input: DType) -> Kernel {
    Kernel::new(source!("quant/split.cu"), "split", &[input]).needing(Tier::Ampere)
}

fn stream(span: usize, fragments: usize) -> Kernel {
    let kernel = Kernel::new(source!("quant/stream.cu"), "stream", &[]);
    kernel.with_sizes(&[span, fragments]).needing(Tier::Ampere)
}

fn ampere(span: usize) -> Kernel {
    Kernel::new(source!("quant/ampere.cu"), "ampere", &[]).with_sizes(&[span]).needing(Tier::Ampere)
}

fn hopper(span: usize) -> Kernel {
    Kernel::new(source!("quant/hopper.cu"), "hopper", &[]).with_sizes(&[span]).needing(Tier::Hopper)
}

pub fn kernels() -> Vec<Kernel> {
    let plains = INPUTS.into_iter().flat_map(|input| [plain(input, 1), plain(input, 8)]);
    let narrowing = NARROWED.into_iter().flat_map(|input| [split(input), redo(input)]);
    let streams = SPANS.into_iter().flat_map(|span| [1, 2, 4].map(|count| stream(span, count)));
    let tiled = SPANS.into_iter().flat_map(|span| [ampere(span), hopper(span)]);
    let thresholds = [F16, BF16, F32, F64].map(find_thresholds);
    plains.chain(thresholds).chain(narrowing).chain(streams).chain(tiled).collect()
}

/// A kernel, and how to launch it.
type Plan = (Kernel, Grid);

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let (shape, input, parameters) =
        (arguments.shape, arguments.input.dtype(), Parameters::new(arguments));
    let tier = arguments.forced.map_or(gpu.tier(), |forced| forced.min(gpu.tier()));
    let each_row = Grid { blocks: shape.rows, threads: parameters.team.max(32), shared_bytes: 0 };
    let is_split = arguments.needs_narrowing();

    // How many neighbouring counts always share a scale.
    let span = SPANS.into_iter().find(|span| shape.groups == 1 || shape.group % span == 0);
    let Some(span) = span.filter(|_| (input == I8 || is_split) && tier > Tier::Plain) else {
        if arguments.k.len() > 0 {
            gpu.launch(find_thresholds(input), each_row, &parameters)?;
        }
        let rows = if shape.rows == 1 { 1 } else { 8 };
        let blocks = shape.rows.div_ceil(rows) * shape.outputs.div_ceil(PLAIN_OUTPUTS);
        return gpu.launch(
            plain(input, rows),
            Grid::covering(blocks * THREADS, THREADS),
            &parameters,
        );
    };

    if is_split {
        gpu.launch(split(input), each_row, &parameters)?;
    }
    let start = if is_split { Start::Early } else { Start::InOrder };
    if shape.width % 16 != 0 || !tiles_are_quicker(arguments, tier, gpu) {
        let (kernel, grid) = plan_stream(shape, if shape.width % 16 == 0 { span } else { 32 }, gpu);
        gpu.launch_with(start, kernel, grid, &parameters)?;
    } else if tier == Tier::Hopper {
        let (kernel, grid) = plan_hopper(shape, span, gpu);
        gpu.launch_with(start, kernel, grid, &HopperParameters::new(shape, parameters, gpu)?)?;
    } else {
        let (kernel, grid) = plan_ampere(shape, span);
        gpu.launch_with(start, kernel, grid, &parameters)?;
    }
    if is_split && arguments.limit > MOST_NARROW {
        let ranges = shape.rows.div_ceil(THREADS);
        let each =
            shape.outputs.div_ceil(PLAIN_OUTPUTS).min(gpu.multiprocessors().div_ceil(ranges));
        let grid = Grid::covering(ranges * each * THREADS, THREADS);
        gpu.launch_with(Start::Early, redo(input), grid, &parameters)?;
    }
    Ok(())
}

/// A block walks the whole width of its tile, so a few tiles leave most of the GPU idle.
fn tiles_are_quicker(arguments: &Arguments<Device>, tier: Tier, gpu: &Gpu) -> bool {
    let Shape { rows, outputs, .. } = arguments.shape;
    if arguments.forced.is_some() {
        return rows > 32;
    }
    let stream_blocks = rows.div_ceil(32) * outputs.div_ceil(STREAM_OUTPUTS);
    rows > 16 && stream_blocks > gpu.multiprocessors() * if tier == Tier::Hopper { 3 } else { 6 }
}

fn plan_stream(shape: Shape, span: usize, gpu: &Gpu) -> Plan {
    let fragments = shape.rows.div_ceil(8).next_power_of_two().min(4);
    let blocks = shape.rows.div_ceil(8 * fragments) * shape.outputs.div_ceil(STREAM_OUTPUTS);
    // As many warps as can all run at once.
    let room = if fragments > 2 { STREAM_WARPS * 3 / 4 } else { STREAM_WARPS };
    let most = if fragments > 2 { 8 } else { 16 }.min(shape.width.div_ceil(BLOCK));
    let warps = (room / blocks.div_ceil(gpu.multiprocessors())).clamp(1, most);
    let shared_bytes = warps * STREAM_OUTPUTS * 8 * fragments * size_of::<f32>();
    (stream(span, fragments), Grid { blocks, threads: 32 * warps as u32, shared_bytes })
}

fn plan_ampere(shape: Shape, span: usize) -> Plan {
    let blocks = shape.rows.div_ceil(AMPERE_SIDE) * shape.outputs.div_ceil(AMPERE_SIDE);
    let shared_bytes = 6 * AMPERE_SIDE * BLOCK + TILE_ALIGNMENT;
    (ampere(span), Grid { blocks, threads: THREADS as u32, shared_bytes })
}

fn plan_hopper(shape: Shape, span: usize, gpu: &Gpu) -> Plan {
    let tiles = shape.rows.div_ceil(HOPPER_ROWS) * shape.outputs.div_ceil(HOPPER_OUTPUTS);
    let grid = Grid {
        blocks: tiles.min(gpu.multiprocessors()),
        threads: 128 * (HOPPER_GROUPS as u32 + 1),
        // A slot also has two barriers.
        shared_bytes: HOPPER_SLOTS * ((HOPPER_OUTPUTS + HOPPER_ROWS) * BLOCK + 16) + TILE_ALIGNMENT,
    };
    (hopper(span), grid)
}
