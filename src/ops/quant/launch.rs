//! Chooses and launches the CUDA kernels of the INT8 layer.

use super::linear::{Arguments, INPUTS, SECTION, Shape};
use crate::cuda::{Gpu, Grid, Kernel, Tier, TileMap, source};
use crate::dtype::DType::{self, BF16, F16, F32, F64, I8, I16, I32};
use crate::error::Result;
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
/// Above this, reading the weights again costs more than a tile's unused rows.
const MOST_STREAM_ROWS: usize = 32;
const AMPERE_SIDE: usize = 128;
const HOPPER_GROUPS: usize = 3;
const HOPPER_ROWS: usize = 128;
const HOPPER_SLOTS: usize = 5;

const SPANS: [usize; 3] = [128, 64, 32];
const NARROWED: [DType; 5] = [I16, I32, F16, BF16, F32];

/// `Linear` in `kernels/quant/linear.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    input: DevicePointer,
    thresholds: DevicePointer,
    values: DevicePointer,
    scales: DevicePointer,
    bias: DevicePointer,
    result: DevicePointer,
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
            format: match arguments.result.dtype() {
                F16 => 1,
                BF16 => 2,
                _ => 0,
            },
        }
    }
}

fn plain(input: DType, rows: usize) -> Kernel {
    let real = if input == F64 { F64 } else { F32 };
    Kernel::new(source!("quant/plain.cu"), "plain", &[input, real]).with_sizes(&[rows])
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
    plains.chain(narrowing).chain(streams).chain(tiled).collect()
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let (shape, parameters) = (arguments.shape, Parameters::new(arguments));
    let (input, tier) = (arguments.input.dtype(), arguments.tier.min(gpu.tier()));
    let has_counts = input == I8 || arguments.needs_narrowing();
    // How many neighbouring counts always share a scale.
    let span = SPANS.into_iter().find(|span| shape.groups == 1 || shape.group % span == 0);
    let Some(span) = span.filter(|_| has_counts && tier > Tier::Plain) else {
        let rows = if shape.rows == 1 { 1 } else { 8 };
        let blocks = shape.rows.div_ceil(rows) * shape.outputs.div_ceil(PLAIN_OUTPUTS);
        return gpu.launch(
            plain(input, rows),
            Grid::covering(blocks * THREADS, THREADS),
            &parameters,
        );
    };

    if arguments.needs_narrowing() {
        let warps = shape.rows * shape.width.div_ceil(SECTION);
        gpu.launch(split(input), Grid::covering(32 * warps, THREADS), &parameters)?;
    }
    if shape.width % 16 != 0 {
        run_stream(shape, 32, &parameters, gpu)?;
    } else if shape.rows <= MOST_STREAM_ROWS {
        run_stream(shape, span, &parameters, gpu)?;
    } else if tier == Tier::Hopper {
        run_hopper(shape, span, &parameters, gpu)?;
    } else {
        let blocks = shape.rows.div_ceil(AMPERE_SIDE) * shape.outputs.div_ceil(AMPERE_SIDE);
        let shared_bytes = 6 * AMPERE_SIDE * BLOCK + TILE_ALIGNMENT;
        gpu.launch(
            ampere(span),
            Grid { blocks, threads: THREADS as u32, shared_bytes },
            &parameters,
        )?;
    }
    if arguments.needs_narrowing() && arguments.limit > MOST_NARROW {
        let ranges = shape.rows.div_ceil(THREADS);
        let each =
            shape.outputs.div_ceil(PLAIN_OUTPUTS).min((2 * gpu.multiprocessors()).div_ceil(ranges));
        gpu.launch(redo(input), Grid::covering(ranges * each * THREADS, THREADS), &parameters)?;
    }
    Ok(())
}

fn run_stream(shape: Shape, span: usize, parameters: &Parameters, gpu: &Gpu) -> Result<()> {
    let fragments = shape.rows.div_ceil(8).next_power_of_two().min(4);
    let blocks = shape.rows.div_ceil(8 * fragments) * shape.outputs.div_ceil(STREAM_OUTPUTS);
    // As many warps as can all run at once.
    let most = if fragments > 2 { 8 } else { 16 }.min(shape.width.div_ceil(BLOCK));
    let warps = (STREAM_WARPS / blocks.div_ceil(gpu.multiprocessors())).clamp(1, most);
    let shared_bytes = warps * STREAM_OUTPUTS * 8 * fragments * size_of::<f32>();
    let grid = Grid { blocks, threads: 32 * warps as u32, shared_bytes };
    gpu.launch(stream(span, fragments), grid, parameters)
}

fn run_hopper(shape: Shape, span: usize, linear: &Parameters, gpu: &Gpu) -> Result<()> {
    let outputs = 64 * HOPPER_GROUPS;
    let counts = |bytes| gpu.map_tiles(bytes, [shape.rows, shape.width], HOPPER_ROWS);
    let values = gpu.map_tiles(linear.values, [shape.outputs, shape.width], outputs)?;
    let maps = [values, counts(linear.low)?, counts(linear.high)?];
    let tiles = shape.rows.div_ceil(HOPPER_ROWS) * shape.outputs.div_ceil(outputs);
    let grid = Grid {
        blocks: tiles.min(gpu.multiprocessors()),
        threads: 128 * (HOPPER_GROUPS as u32 + 1),
        // A slot also has two barriers.
        shared_bytes: HOPPER_SLOTS * ((outputs + HOPPER_ROWS) * BLOCK + 16) + TILE_ALIGNMENT,
    };
    gpu.launch(hopper(span), grid, &HopperParameters { maps, linear: *linear })
}
